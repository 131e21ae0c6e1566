import itertools
import math

import pytest
import torch

from fp8pass.kernels.experts import matmul, wgrad
from fp8pass.ops import support
from fp8pass.ops.experts.stacks import GROUPED_LINEAR
from fp8pass.ops.library import encode_recipe
from fp8pass.recipes import RECIPES, ROWWISE_FP8_WGRAD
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


@on_each_device
def test_rows_that_no_expert_takes_give_zeros(device):
    x, stack, grad = operands(device, 320)
    offsets = torch.tensor(ENDS, dtype=torch.int32, device=device)
    y = GROUPED_LINEAR(x.requires_grad_(), stack, offsets, encode_recipe(ROWWISE_FP8_WGRAD))
    (d_input,) = torch.autograd.grad(y, x, grad)
    assert y[:300].any(1).all() and not y[300:].any() and not d_input[300:].any()


@on_each_device
def test_the_probe_passes(device, monkeypatch):
    if device == "cpu":
        use_references(monkeypatch)
    assert support.probe_expert_matmuls.__wrapped__(torch.empty(0, device=device).device) is None


def use_references(monkeypatch):
    monkeypatch.setattr(matmul, "expert_matmul", matmul.expert_matmul_reference)
    monkeypatch.setattr(wgrad, "expert_wgrad", wgrad.expert_wgrad_reference)


@pytest.mark.parametrize(("module", "name"), [(matmul, "expert_matmul"), (wgrad, "expert_wgrad")])
def test_the_probe_notices_a_wrong_matmul_and_a_failing_one(monkeypatch, module, name):
    use_references(monkeypatch)
    right = getattr(module, name)

    def fail(*args):
        raise RuntimeError("no kernel image\nand a trace")

    for wrong, reason in ((lambda *args: right(*args).flip(-1), "it returns wrong values"), (fail, "no kernel image")):
        monkeypatch.setattr(module, name, wrong)
        assert support.probe_expert_matmuls.__wrapped__(torch.device("cpu")) == reason
