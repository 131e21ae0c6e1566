"""Each kernel of a compiled graph is launched repeatedly through the launchers of the installed torch.

Only the driver's calls are replaced: loading, launching and encoding a tensor map. The fast launcher of torch 2.16 is
the real one. It gets an empty grid, so it checks its arguments and returns.
"""

import ast
import sys
import types

import pytest
import torch
from torch import nn
from torch._inductor.runtime.static_triton_launcher import StaticallyLaunchedCudaKernel
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

import fp8pass
from fp8pass._torch import torch_release
from fp8pass.kernels.launch import EAGER
from tests.experts import Routed, family, routed_batch
from tests.fake_cuda import _pretend

triton = pytest.importorskip("triton")
HAS_FAST_LAUNCHER = hasattr(CachingAutotuner, "_build_fast_launcher")


def trained_experts():
    backend = fp8pass.fp8_backend("", when="always")
    torch.compile(Routed().bfloat16(), backend=backend, fullgraph=True)(*routed_batch(150)).sum().backward()


@torch.no_grad()
def frozen_experts():
    fp8pass.quantize_(model := family("Mixtral", 128, 128), "float8", filter="experts")
    torch.compile(model, backend=fp8pass.fp8_backend(), fullgraph=True)(torch.randn(1, 200, 128).bfloat16())


def trained_linear():
    compiled = torch.compile(nn.Linear(64, 64).bfloat16(), backend=fp8pass.fp8_backend("", when="always"))
    compiled(torch.randn(48, 64, dtype=torch.bfloat16, requires_grad=True)).sum().backward()


@torch.no_grad()
def frozen_linear():
    fp8pass.quantize_(model := nn.Sequential(nn.Linear(1024, 1024)).bfloat16(), "int4_wo", filter="")
    torch.compile(model, backend=fp8pass.fp8_backend())(torch.randn(2, 1024).bfloat16())


def our_kernels(fake_cuda):
    for graph in fake_cuda.compiled:
        scope = vars(sys.modules[f"torch._inductor.runtime.compile_tasks.{graph.cache_key}"])
        yield from (kernel for name, kernel in scope.items() if name.startswith("fp8pass_"))


def argument(kind):
    from triton.tools.tensor_descriptor import TensorDescriptor

    if kind.startswith("tensordesc<"):
        block = ast.literal_eval(kind[kind.index("[") : kind.index("]") + 1])
        return TensorDescriptor.from_tensor(torch.empty([max(size, 16) for size in block], dtype=torch.uint8), block)
    return torch.ones(1) if kind.startswith("*") else 0


@pytest.fixture
def launches(monkeypatch):
    """The arguments of each launch that reaches the driver through the static launcher or through Triton's."""
    found = []

    def launch_statically(function, x, y, z, warps, shared, kinds, arguments, *rest):
        assert len(kinds) == len(arguments)
        found.append(arguments)

    def load_into_triton(kernel):
        def launch(*arguments):
            assert len(arguments[9:]) == len(kernel.src.signature)
            found.append(arguments)

        kernel._run = launch

    loaded = (1, 1234, 32, 0) if hasattr(StaticallyLaunchedCudaKernel, "close") else (1234, 32, 0)
    driver = types.SimpleNamespace(_load_kernel=lambda *args: loaded, _launch_kernel=launch_statically)
    driver._unload_kernel = lambda module: None
    monkeypatch.setattr(StaticallyLaunchedCudaKernel, "C_impl", driver)
    monkeypatch.setattr(triton.compiler.CompiledKernel, "_init_handles", load_into_triton)
    return found


@pytest.mark.parametrize("compile_model", [trained_experts, frozen_experts, trained_linear, frozen_linear])
def test_every_kernel_can_be_launched_again(fake_cuda, launches, compile_model):
    compile_model()
    with_descriptors = []
    with _pretend(fake_cuda._device, build=True):
        triton.runtime.driver.active.utils.fill_tma_descriptor_tiled = lambda *args: object()
        for kernel in our_kernels(fake_cuda):
            autotuner = getattr(kernel, "kernel", kernel)
            kinds = autotuner.triton_meta["signature"]
            if torch_release() >= (2, 16):
                assert autotuner.triton_meta["backend_options"] == {"enable_fp_fusion": True}
            autotuner.launchers = [result.make_launcher() for result in autotuner.compile_results]
            code = autotuner.launchers[0].__code__
            arguments = [argument(kinds.get(name, "i32")) for name in code.co_varnames[: code.co_argcount - 1]]
            launches.clear()
            for _ in range(3):
                kernel.run(*arguments, stream=0)
            with_descriptors.append(any(kind.startswith("tensordesc<") for kind in kinds.values()))
            assert len(launches) == (1 if HAS_FAST_LAUNCHER and not with_descriptors[-1] else 3)
            for result in autotuner.compile_results:  # or it would be unloaded through the real driver
                getattr(result.kernel, "close", lambda: None)()
    assert with_descriptors and (any(with_descriptors) or "experts" not in compile_model.__name__)


def test_an_eager_launch_asks_for_fused_multiply_adds():
    given = {}
    EAGER.launch({(1,): lambda **arguments: given.update(arguments)}, 1, 4, {"x": torch.ones(1)})
    assert given["enable_fp_fusion"] is True
