import pytest

from fp8pass.diagnosis import explaining


@pytest.fixture
def no_forecast(monkeypatch):
    """Tracing takes a second or two a model, and tests of decisions and errors read nothing from it."""
    monkeypatch.setattr(explaining._Study, "forecast", lambda study: None)
