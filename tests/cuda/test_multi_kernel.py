"""Multi-kernels stay off wherever they are unsafe, and deterministic mode repeats bit for bit."""

import re

import pytest
import torch
from torch import fx, nn
from torch._inductor import config
from torch.utils.checkpoint import checkpoint

import fp8pass
from fp8pass._torch import multi_kernel, torch_release
from tests.harness import Module, assert_fp8, results

WIDTH = 2048  # Inductor has two forms of a reduction this long
OLD = torch_release() < multi_kernel.NAMES_UNIQUE_FROM


@pytest.fixture(autouse=True)
def restore_settings(monkeypatch):
    monkeypatch.setattr(multi_kernel.PROCESS, "_ours", False)
    with config.patch({multi_kernel.OPTION: 0, "bundle_triton_into_fx_graph_cache": True}):
        yield
    torch.use_deterministic_algorithms(False)


def classifier():
    return Module(lambda m, x: m.layer(x).softmax(-1), layer=nn.Linear(32, WIDTH, bias=False)).bfloat16()


def multi_kernels(fake_cuda, model, backend):
    with torch.no_grad():
        torch.compile(model, backend=backend)(torch.randn(64, 32, dtype=torch.bfloat16))
    assert "_scaled_mm" in fake_cuda.code["forward"][-1]
    return fake_cuda.code["forward"][-1].count("async_compile.multi_kernel(")


@pytest.mark.parametrize("route", ["backend", "backend after conversion", "plain compile after conversion"])
def test_deterministic_mode_gets_no_multi_kernel(fake_cuda, route):
    model = classifier()
    if "conversion" in route:
        fp8pass.convert_linears_to_fp8(classifier() if "backend" in route else model, filter="")
    backend = fp8pass.fp8_backend("", when="always") if "backend" in route else fake_cuda.inductor
    assert multi_kernels(fake_cuda, model, backend) == 1
    torch.use_deterministic_algorithms(True)
    assert multi_kernels(fake_cuda, model, backend) == 0


def test_conversion_in_deterministic_mode_changes_no_setting():
    torch.use_deterministic_algorithms(True)
    fp8pass.convert_linears_to_fp8(classifier(), filter="")
    assert not config.triton.multi_kernel and config.bundle_triton_into_fx_graph_cache


def test_cuda_graphs_override_the_processs_setting_where_torch_mixes_kernels_up():
    fp8pass.convert_linears_to_fp8(classifier(), filter="")
    gm, graphed = fx.symbolic_trace(nn.ReLU()), {"triton.cudagraphs": True}
    assert multi_kernel.for_graph(gm, graphed, wanted=False).get(multi_kernel.OPTION, 1) == (0 if OLD else 1)
    assert multi_kernel.for_graph(gm, {**graphed, multi_kernel.OPTION: 1}, wanted=True)[multi_kernel.OPTION] == 1
    assert multi_kernel.for_graph(gm, {}, wanted=False) == {} and config.triton.multi_kernel


def test_only_bodies_that_become_functions_count_as_unsafe():
    class Doubled(torch.autograd.Function):
        forward = backward = staticmethod(lambda context, x: x * 2)

    def is_safe(function):
        found = []
        compiled = torch.compile(function, backend=lambda gm, _: found.append(multi_kernel.is_safe(gm, {})) or gm)
        compiled(torch.ones(2, requires_grad=True))
        return found == [True]

    assert is_safe(lambda x: Doubled.apply(checkpoint(torch.sin, x, use_reentrant=False)))
    assert is_safe(lambda x: torch.cond(x[0] > 0, torch.sin, torch.cos, (x,))) == (not OLD)


def test_torch_gives_two_multi_kernels_one_name_only_in_the_releases_that_we_avoid(fake_cuda):
    def branches(x):
        return torch.cond(x[0, 0] > 0, lambda x: x.sum(-1), lambda x: x.amax(-1), (x,))

    compiled = torch.compile(branches, backend=fake_cuda.inductor, options=multi_kernel.SETTINGS)
    compiled(torch.randn(4096, WIDTH))
    names = re.findall(r"(\w+) = async_compile\.multi_kernel\(", fake_cuda.code["forward"][0])
    assert len(names) == 2 and len(set(names)) == (1 if OLD else 2)


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["backend", "conversion"])
def test_deterministic_mode_repeats_bit_for_bit(route, monkeypatch):
    def forward(m, x):
        h = m.norm(x)
        return m.down(nn.functional.silu(m.gate(h)) * m.up(h)).log_softmax(-1)

    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    layers = {name: nn.Linear(WIDTH, WIDTH) for name in ("gate", "up", "down")}
    model = Module(forward, norm=nn.LayerNorm(WIDTH), **layers).cuda().bfloat16()
    x = torch.randn(3000, WIDTH, device="cuda", dtype=torch.bfloat16)
    want, runs = results(model, x), []
    if route == "conversion":
        fp8pass.convert_linears_to_fp8(model, filter="")
    torch.use_deterministic_algorithms(True)
    for _ in range(2):  # a second compile must choose the same kernels
        torch.compiler.reset()
        backend = fp8pass.fp8_backend("", when="always") if route == "backend" else "inductor"
        with torch.compiler.config.patch(force_disable_caches=True):
            compiled = torch.compile(model, backend=backend)
            runs += [results(model, x, call=compiled) for _ in range(3)]
    assert_fp8(runs[0], want)
    assert all(torch.equal(run[name], runs[0][name]) for run in runs for name in want)
    if route == "conversion":
        eager, again = results(model, x), results(model, x)
        assert all(torch.equal(eager[name], again[name]) for name in want)
