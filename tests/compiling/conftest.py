import pytest

from fp8pass._torch import inductor


@pytest.fixture
def captured(monkeypatch):
    """Dynamo's graphs after our rewrite, which then run as they are. This is several times quicker than `graphs`."""
    found = []

    def run_as_is(gm, example_inputs, settings):
        found.append(gm)
        return gm.forward

    monkeypatch.setattr(inductor, "compile_graph", run_as_is)
    return found
