"""Compiled CUDA code launches our kernels itself, and calls the plain ops if it cannot."""

from __future__ import annotations

from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import lowering

import fp8pass
from fp8pass._torch import wrapper
from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.launch import EAGER, ceil_div
from fp8pass.ops import library
from tests.experts import Mixture
from tests.harness import Module, assert_fp8, compile_and_run, error, fp8_warnings

WIDTH = 128


@pytest.fixture(autouse=True)
def no_failure_told_yet():
    wrapper._warn_once.cache_clear()


def swiglu():
    def forward(m, x):
        h = m.norm(x)
        return m.down(F.silu(m.gate(h)) * m.up(h))

    linears = {name: nn.Linear(WIDTH, WIDTH, bias=False) for name in ("gate", "up", "down")}
    return Module(forward, norm=nn.RMSNorm(WIDTH), **linears).bfloat16()


def tokens(count, device="cpu"):
    return torch.randn(count, WIDTH, dtype=torch.bfloat16, device=device)


def test_a_training_graph_launches_our_kernels_from_the_wrapper(fake_cuda):
    with fp8_warnings() as messages:
        got, want, _ = compile_and_run(swiglu(), tokens(256), compile_options={"dynamic": True})
    assert_fp8(got, want)
    for stage in ("forward", "backward"):
        assert fake_cuda.launches(stage) and not fake_cuda.python_calls(stage)
        assert fake_cuda.matmuls(stage).keys() == {"_scaled_mm"}
    assert not messages


@pytest.mark.parametrize(("recipe", "count"), [("float8", 256), ("int4_wo", 4)])
def test_a_frozen_graph_launches_our_kernels_from_the_wrapper(fake_cuda, recipe, count):
    model, x = swiglu(), tokens(count)
    with torch.no_grad(), fp8_warnings() as messages:
        want = model(x)
        fp8pass.quantize_(model, recipe, filter="", progress=False)
        got = torch.compile(model, backend=fp8pass.fp8_backend())(x)
    assert 0.01 < error(got, want) < 0.25
    assert fake_cuda.launches("forward") and not fake_cuda.python_calls("forward") and not messages
    assert ("packed_matmul" in fake_cuda.launches("forward")) == (recipe == "int4_wo")


@torch.no_grad()
def test_one_token_of_int4_shares_launches_of_the_vector_kernel(fake_cuda):
    model, x = swiglu(), tokens(1)
    fp8pass.quantize_(model, "int4_wo", filter="", progress=False)
    with fp8_warnings() as messages:
        got = torch.compile(model, backend=fp8pass.fp8_backend())(x)
    assert error(got, model(x)) < 0.02 and not messages
    assert fake_cuda.launches("forward") == {"vector_matmul": 2} and not fake_cuda.python_calls("forward")


def chain(recipes):
    """A layer named for each recipe, and the dict that gives it that recipe."""
    layers = {name: nn.Linear(WIDTH, WIDTH) for name in recipes}
    return nn.Sequential(OrderedDict(layers)).bfloat16(), {f"^{name}$": name for name in recipes}


def launched(fake_cuda):
    """The kernels of both directions. Only torch's own matmuls may be reached through one of our ops."""
    calls = fake_cuda.python_calls("forward") + fake_cuda.python_calls("backward")
    assert all(name.endswith("matmul") and name != "packed_matmul" for name in calls), calls
    return (fake_cuda.launches("forward") + fake_cuda.launches("backward")).keys()


@pytest.mark.slow
def test_the_other_training_recipes_are_lowered(fake_cuda):
    fake_cuda.build = False  # tests/kernels/test_builds.py builds these kernels
    model, recipes = chain(["tensorwise", "blockwise", "int8_training"])
    got, want, report = compile_and_run(model, tokens(256), recipe=recipes)
    assert_fp8(got, want)
    assert len(report.converted) == 3 and {"quantize_strips", "cast_strided"} <= launched(fake_cuda)


@pytest.mark.slow
def test_experts_are_lowered(fake_cuda):
    fake_cuda.build = False
    report = compile_and_run(Mixture().bfloat16(), torch.randn(64, 32, dtype=torch.bfloat16))[2]
    assert len(report.converted) == 2 and {"expert_matmul", "expert_wgrad"} <= launched(fake_cuda)


@pytest.mark.slow
@pytest.mark.parametrize(("card", "count"), [("H100", 256), ("A100", 4)])
def test_the_other_frozen_recipes_are_lowered(fake_cuda, card, count):
    fake_cuda.card, fake_cuda.build = card, False
    model, recipes = chain(["float8_blockwise", "float8_weight_only", "int8_w8a8_dq", "int4_w4a8_dq", "llm_int8"])
    x = tokens(count)
    with torch.no_grad():
        want = model(x)
        fp8pass.quantize_(model, recipes, filter="", progress=False)
        got = torch.compile(model, backend=fp8pass.fp8_backend())(x)
    assert 0.01 < error(got, want) < 0.15 and "packed_matmul" in launched(fake_cuda)


@pytest.fixture
def broken_lowering(monkeypatch):
    """Inductor's entry point fails as if its signature had changed, after it has added a kernel to the graph."""
    original = lowering.triton_kernel_wrap_

    def changed(**options):
        original(**options)
        raise TypeError("missing 1 required keyword-only argument")

    monkeypatch.setattr(lowering, "triton_kernel_wrap_", changed)


def check_fallback(device):
    with pytest.warns(fp8pass.Fp8Warning, match="could not launch") as caught:
        got, want, _ = compile_and_run(swiglu().to(device), tokens(256, device))
    assert_fp8(got, want)
    (message,) = [str(warning.message) for warning in caught if "could not launch" in str(warning.message)]
    assert "TypeError: missing 1 required" in message


def test_a_broken_lowering_falls_back_to_the_ops_with_one_warning(fake_cuda, broken_lowering):
    check_fallback("cpu")
    for stage in ("forward", "backward"):
        assert fake_cuda.python_calls(stage) and not fake_cuda.launches(stage)


@pytest.mark.gpu
def test_a_broken_lowering_gives_right_results_on_the_gpu(broken_lowering):
    with torch.compiler.config.patch(force_disable_caches=True):
        check_fallback("cuda")


@jit
def fp8pass_test_double(x, out, ROWS: tl.constexpr):
    out.store([tl.program_id(0) * ROWS, 0], x.load([tl.program_id(0) * ROWS, 0]) * 2)


def double(x, runtime=EAGER):
    out = runtime.empty(x.shape, x.dtype, x.device)
    arguments = {name: runtime.descriptor(tensor, (32, WIDTH)) for name, tensor in (("x", x), ("out", out))}
    runtime.launch(fp8pass_test_double, ceil_div(x.shape[0], 32), 4, {**arguments, "ROWS": 32}, num_stages=5)
    return out


@pytest.fixture(scope="module")
def double_op():
    return library.define("test_double(Tensor x) -> Tensor", lambda x: x * 2, double, lambda x: x.new_empty(x.shape))


def check_descriptors(op, device):
    layer, x = nn.Linear(WIDTH, WIDTH, device=device, dtype=torch.bfloat16), tokens(100, device)
    model = Module(lambda m, x: (m.layer(x), op(op(x + 1)) - 1), layer=layer)
    with torch.no_grad():
        _, got = torch.compile(model, backend=fp8pass.fp8_backend("", when="always"), dynamic=True)(x)
    assert torch.equal(got, (x + 1) * 4 - 1)
    assert torch.equal(op(x), x * 2) and op(x[:0]).shape == (0, WIDTH)


def test_the_wrapper_passes_descriptors_and_stages(fake_cuda, double_op):
    check_descriptors(double_op, "cpu")
    (code,) = fake_cuda.code["forward"]
    assert fake_cuda.launches("forward")["test_double"] == 2
    assert "TensorDescriptor.from_tensor(" in code and "'num_stages': 5" in code


def test_a_card_without_tma_calls_the_op(fake_cuda, double_op):
    """Inductor would take the kernel for dead code there."""
    fake_cuda.card = "L40S"
    with pytest.warns(fp8pass.Fp8Warning, match="TMA descriptors only on"):
        check_descriptors(double_op, "cpu")
    assert fake_cuda.python_calls("forward") == {"test_double": 2}


@pytest.mark.gpu
def test_descriptors_run_on_the_gpu(double_op):
    check_descriptors(double_op, "cuda")
