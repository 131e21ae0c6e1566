import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.fake_cuda import fake_cuda  # noqa: F401
from tests.harness import Graphs

HAS_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    torch.set_num_threads(1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU of compute capability 8.9 or newer"))


def pytest_collection_finish():
    """Tracing makes millions of objects, and each full collection would walk all of torch and transformers."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def graphs(monkeypatch):
    return Graphs(monkeypatch)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
