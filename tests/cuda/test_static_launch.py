"""Our kernels get Inductor's static launcher, also when worker processes compile them."""

import gc
import types

import pytest
import torch
from torch import nn
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile, shutdown_compile_workers
from torch._inductor.compile_worker.subproc_pool import SubprocPool
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from fp8pass._torch import patches, torch_release
from tests.harness import assert_fp8, compile_and_run


class Sent(Exception):
    pass


@pytest.mark.parametrize(
    ("name", "source", "static"),
    [("fp8pass_cast", "", True), ("fp8pass_matmul", "'tensordesc<bf16[8, 8]>'", False), ("theirs", "", False)],
)
def test_a_compile_worker_is_told_to_launch_our_kernels_statically(monkeypatch, name, source, static):
    def send(job):
        raise Sent(job.args[2])

    pool = object.__new__(SubprocPool)
    pool.pickler = types.SimpleNamespace(dumps=send)
    monkeypatch.setattr(AsyncCompile, "process_pool", staticmethod(lambda: pool))
    monkeypatch.setattr(AsyncCompile, "use_process_pool", staticmethod(lambda: True))
    patches.apply("kernels")
    with config.patch({patches.STATIC_LAUNCH: True}), pytest.raises(Sent) as sent:
        AsyncCompile().triton(name, f"# {name} {source}")
    assert sent.value.args[0].get(patches.STATIC_LAUNCH, False) == (static or torch_release() >= (2, 16))


@pytest.mark.gpu
def test_kernels_from_compile_workers_are_launched_statically():
    def kernels():
        return [found for found in gc.get_objects() if type(found) is CachingAutotuner and found.custom_kernel]

    earlier, layer = kernels(), nn.Linear(208, 208).cuda().bfloat16()
    with config.patch(compile_threads=2), torch.compiler.config.patch(force_disable_caches=True):
        try:
            AsyncCompile.warm_pool()
            AsyncCompile.use_process_pool()
            AsyncCompile.wait_pool_ready()
            assert AsyncCompile.use_process_pool()
            got, want, _ = compile_and_run(layer, torch.randn(96, 208, device="cuda", dtype=torch.bfloat16))
        finally:
            shutdown_compile_workers()
    assert_fp8(got, want, 0.07)
    ours = [kernel for kernel in kernels() if kernel.launchers and kernel not in earlier]
    assert ours and all(kernel.is_statically_launchable() for kernel in ours)
