import itertools
import math

import pytest
import torch
from torch._subclasses import FakeTensorMode

from fp8pass.kernels import expert_wgrad
from fp8pass.ops.experts import grouped_matmul
from fp8pass.ops.experts import stacks as linear_experts
from fp8pass.ops.experts.stacks import GROUPED_LINEAR
from fp8pass.ops.library import encode_recipe
from fp8pass.ops.matmul import dispatch
from fp8pass.ops.quantize import quantize
from fp8pass.recipes import RECIPES, ROW, ROWWISE_FP8_WGRAD
from tests.experts import on_each_device
from tests.harness import ONE_MATMUL, QUANTIZED, error

ENDS = [0, 37, 37, 170, 171, 300]


def operands(device, rows=300, by_rows=True, dtype=torch.bfloat16):
    x, grad, stack = (torch.randn(shape, device=device).to(dtype) for shape in ((rows, 64), (rows, 48), (6, 48, 64)))
    return x, stack.mT if by_rows else stack.mT.contiguous(), grad


def run(x, stack, grad, recipe=ROWWISE_FP8_WGRAD):
    """The output and both gradients in FP8, or in float64 if there is no recipe."""
    x, stack = ((t if recipe else t.double()).detach().requires_grad_() for t in (x, stack))
    if recipe:
        y = GROUPED_LINEAR(x, stack, torch.tensor(ENDS, dtype=torch.int32, device=x.device), encode_recipe(recipe))
    else:
        y = torch.cat([x[a:b] @ weight for weight, (a, b) in zip(stack, itertools.pairwise([0, *ENDS]), strict=True)])
    d_input, d_stack = torch.autograd.grad(y, [x, stack], grad[: len(y)].to(y.dtype))
    return y[: ENDS[-1]], d_input[: ENDS[-1]], d_stack


@pytest.mark.parametrize("name", ["rowwise_fp8_wgrad", "rowwise"])
@pytest.mark.parametrize(("by_rows", "dtype"), [(True, torch.bfloat16), (False, torch.bfloat16), (True, torch.float32)])
@on_each_device
def test_each_matmul_is_within_its_budget_with_uneven_and_empty_experts(device, name, by_rows, dtype):
    x, stack, grad = operands(device, 320, by_rows, dtype)
    x[300:] = grad[300:] = math.nan  # what expert parallelism leaves past the last offset
    got, want = run(x, stack, grad, RECIPES[name]), run(x, stack, grad, None)
    output, d_input, d_stack = map(error, got, want)
    assert QUANTIZED < output < ONE_MATMUL and QUANTIZED < d_input < ONE_MATMUL
    assert d_stack < 0.005 if name == "rowwise" else QUANTIZED < d_stack < ONE_MATMUL
    assert not got[2][[0, 2]].any() and got[2].stride() == stack.stride() and {t.dtype for t in got} == {dtype}


@on_each_device
def test_experts_do_not_share_a_scale_or_an_overflow(device):
    x, stack, grad = operands(device)
    stack[1] *= 2.0**-20
    grad[:37] *= 2.0**-40
    grad[170] = math.inf
    got, want = run(x, stack, grad), run(x, stack, grad, None)
    assert error(got[1][:37], want[1][:37]) < ONE_MATMUL and error(got[2][1], want[2][1]) < ONE_MATMUL
    assert got[2][4].isnan().all() and got[2][[0, 1, 2, 3, 5]].isfinite().all()


@pytest.mark.parametrize(("rows", "by_rows"), [(1, True), (50, True), (50, False)])
def test_the_operands_meet_the_rules_of_the_cuda_kernel(monkeypatch, rows, by_rows):
    """torch checks layouts and scales on fake CUDA tensors as it does on real ones."""
    monkeypatch.setattr(dispatch, "GROUPED_MATMUL", grouped_matmul.grouped_matmul)
    recipe = ROWWISE_FP8_WGRAD
    with FakeTensorMode():
        shapes = (rows, 64), (rows, 48), (6, 48, 64) if by_rows else (6, 64, 48)
        x, grad, stack = (torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes)
        stack, offsets = stack.mT if by_rows else stack, torch.empty(6, dtype=torch.int32, device="cuda")
        (y, x_scale, scale), g = linear_experts.forward(x, stack, offsets, recipe.forward), quantize([grad], ROW)
        assert (
            y.shape == grad.shape
            and linear_experts.grad_input(g, stack, scale, offsets, recipe.grad_input).shape == x.shape
        )
        d_stack = linear_experts.grad_weight(g, x, x_scale, offsets, recipe.grad_weight, stack)
        assert (d_stack.shape, d_stack.stride()) == (stack.shape, stack.stride())


@pytest.mark.parametrize("capability", [89, 90])
def test_the_kernels_compile_and_move_sixteen_bytes_at_a_time(capability):
    pytest.importorskip("triton")
    from tests.kernels.test_builds import AheadOfTime

    runtime, scale = AheadOfTime(capability), torch.ones(300, 1)
    spans = expert_wgrad.plan_groups(scale, scale, torch.tensor(ENDS, dtype=torch.int32), 48, 64, runtime)[4]
    for dtype in (torch.bfloat16, torch.float8_e4m3fn):
        expert_wgrad.transpose_groups(torch.empty(300, 144, dtype=dtype), scale, spans, runtime)
        assert "ld.global.v4" in runtime.compiled.asm["ptx"] and "st.global.v4" in runtime.compiled.asm["ptx"]
    assert len(runtime.cubins) == 2


@on_each_device
def test_the_probe_passes(device):
    assert linear_experts.probe(torch.empty(0, device=device).device) is None


@pytest.mark.parametrize("broken", range(3))
def test_the_probe_notices_a_wrong_matmul_and_a_failing_one(monkeypatch, broken):
    calls, probe, cpu = itertools.count(), linear_experts.probe.__wrapped__, torch.device("cpu")

    def mix_up_scales(a, b, a_scale, b_scale, *rest):
        b_scale = b_scale.flip(0) if next(calls) == broken else b_scale
        return grouped_matmul.GROUPED_MATMUL(a, b, a_scale, b_scale, *rest)

    def fail(*args):
        raise RuntimeError("no kernel image\nand a trace")

    for replacement, reason in ((mix_up_scales, "it returns wrong values"), (fail, "no kernel image")):
        monkeypatch.setattr(dispatch, "GROUPED_MATMUL", replacement)
        assert probe(cpu) == reason
