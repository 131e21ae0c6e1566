"""On torch 2.11, a converted graph's kernels skip Inductor's Python launchers and get the same arguments."""

import contextlib
import sys
import types

import pytest
import torch
from torch import nn
from torch._inductor import config
from torch._inductor.async_compile import CompiledTritonKernels
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.multi_kernel import MultiKernelCall
from torch._inductor.runtime.static_triton_launcher import StaticallyLaunchedCudaKernel
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

import fp8pass
from fp8pass._torch import direct_launch, torch_release
from fp8pass._torch.direct_launch import DirectKernel
from tests.harness import Module, assert_fp8, results

pytestmark = pytest.mark.skipif(torch_release() != (2, 11), reason="later releases have their own fast path")


@contextlib.contextmanager
def long_ways():
    """The launches that go through `CachingAutotuner.run` on this thread."""
    found = []
    sys.setprofile(
        lambda frame, event, _: event == "call" and frame.f_code is CachingAutotuner.run.__code__ and found.append(1)
    )
    try:
        yield found
    finally:
        sys.setprofile(None)


def generated(fake_cuda, filter):
    """The globals of the module that Inductor generates for a layer and a softmax."""
    model = Module(lambda m, x: m.layer(x).softmax(-1), layer=nn.Linear(48, 64)).bfloat16()
    with torch.no_grad():
        torch.compile(model, backend=fp8pass.fp8_backend(filter, when="always"))(torch.ones(16, 48).bfloat16())
    return vars(sys.modules[f"torch._inductor.runtime.compile_tasks.{fake_cuda.compiled[-1].cache_key}"])


@pytest.fixture
def loaded(fake_cuda, monkeypatch):
    """One of our kernels with a static launcher, arguments for it, and the calls that reach the driver."""
    calls = []

    def launch(*args):
        calls.append((*args[:7], [a.data_ptr() if torch.is_tensor(a) else a for a in args[7]], args[8]))

    driver = types.SimpleNamespace(_load_kernel=lambda *args: (1234, 32, 0), _launch_kernel=launch)
    monkeypatch.setattr(StaticallyLaunchedCudaKernel, "C_impl", driver)
    kernel = next(value.kernel for name, value in generated(fake_cuda, "").items() if name.startswith("fp8pass_"))
    monkeypatch.setattr(kernel, "launchers", [result.make_launcher() for result in kernel.compile_results])
    kinds = kernel.triton_meta["signature"]
    names = kernel.launchers[0].__code__.co_varnames[: kernel.launchers[0].__code__.co_argcount - 1]
    args = [torch.ones(1) if kinds.get(name, "i32")[0] == "*" else 2 + index for index, name in enumerate(names)]
    return kernel, args, calls


@pytest.mark.parametrize("multi", [False, True])
def test_the_driver_gets_the_same_call_by_the_short_way(loaded, multi):
    kernel, args, calls = loaded
    if multi:
        with config.patch({"triton.multi_kernel": 2}):  # which picks the first
            kernel = MultiKernelCall("multi", [kernel], {0: [slice(0, len(args))]})
    direct = DirectKernel(kernel)
    with long_ways() as long:
        for _ in range(3):
            direct.run(*args, stream=77)
    assert len(long) == 1 and calls == [calls[0]] * 3 and (calls[0][0], calls[0][-1]) == (1234, 77)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        direct.run(*args, stream=77)
    assert any(event.name.startswith("fp8pass_") for event in profile.events())


def test_a_kernel_that_is_not_understood_keeps_the_long_way(loaded, monkeypatch):
    kernel, args, calls = loaded
    monkeypatch.setattr(direct_launch, "_runner", lambda kernel: kernel.renamed)
    direct = DirectKernel(kernel)
    with long_ways() as long:
        for _ in range(2):
            direct.run(*args, stream=77)
    assert len(long) == len(calls) == 2


@pytest.mark.filterwarnings("ignore:.*selects no layer")
def test_only_a_converted_graphs_kernels_are_replaced(fake_cuda):
    def kinds(filter):
        scope = generated(fake_cuda, filter)
        return {(name[:6], type(scope[name])) for name in scope if name.startswith(("triton_p", "fp8pass_"))}

    assert kinds("") == {("fp8pas", DirectKernel), ("triton", DirectKernel)}
    assert kinds("no layer") == {("triton", CachingAutotuner)}


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_later_steps_launch_directly_and_change_no_bit_even_from_the_cache(mode):
    layers = {"norm": nn.LayerNorm(2048), "layer": nn.Linear(2048, 2048)}
    model = Module(lambda m, x: m.layer(m.norm(x)).log_softmax(-1), **layers).cuda().bfloat16()
    x = torch.randn(512, 2048, device="cuda", dtype=torch.bfloat16)
    want = results(model, x)
    for _ in range(2):
        torch.compiler.reset()
        PyCodeCache.cache_clear()
        CompiledTritonKernels.cache_clear()
        torch._dynamo.utils.counters.clear()
        compiled = torch.compile(model, backend=fp8pass.fp8_backend("", when="always"), mode=mode)
        with torch.autograd.set_multithreading_enabled(False):
            first = results(model, x, call=compiled)
            with long_ways() as long:
                later = [results(model, x, call=compiled) for _ in range(3)]
        assert_fp8(first, want)
        assert not long and all(torch.equal(run[name], first[name]) for run in later for name in want)
    assert torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]
