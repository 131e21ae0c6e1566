import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from fp8pass import E4M3, E5M2, Cast, Matmul, Recipe
from fp8pass.cost.cards import named_gpu
from fp8pass.ops import support
from fp8pass.ops.library import encode_recipe
from fp8pass.ops.linear import trained as linear
from fp8pass.ops.linear.trained import LINEAR
from fp8pass.ops.quantize import quantize
from fp8pass.recipes import RECIPES, ROW, ROWWISE_FP8_WGRAD, TENSOR
from tests.harness import ONE_MATMUL, ONE_MATMUL_E5M2, QUANTIZED, error
from tests.kernels.cases import LAYOUTS

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def run(x, weight, bias, grad, recipe=ROWWISE_FP8_WGRAD):
    """The output and the three gradients in FP8, or in float64 if there is no recipe."""
    leaves = [t if t is None else (t if recipe else t.double()).detach().requires_grad_() for t in (x, weight, bias)]
    x, weight, bias = leaves
    y = LINEAR(x, [weight], [bias], x.dtype, encode_recipe(recipe))[0] if recipe else F.linear(x, weight, bias)
    return [y, *torch.autograd.grad(y, [t for t in leaves if t is not None], grad.to(y.dtype))]


def errors(x, weight, bias, grad, recipe=ROWWISE_FP8_WGRAD):
    got, want = run(x, weight, bias, grad, recipe), run(x, weight, bias, grad, None)
    assert [(t.dtype, t.shape) for t in got] == [(x.dtype, t.shape) for t in want]
    return [error(a, b) for a, b in zip(got, want, strict=True)]


def operands(device, lead=(96,), inputs=256, outputs=128, dtype=torch.bfloat16):
    shapes = (*lead, inputs), (outputs, inputs), (outputs,), (*lead, outputs)
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.name().partition("::")[2])
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["rowwise_fp8_wgrad", "rowwise", "tensorwise"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("biased", [False, True])
def test_each_matmul_is_within_its_budget_in_every_dtype(device, name, dtype, biased):
    x, weight, bias, grad = operands(device, (3, 11), dtype=dtype)
    output, d_input, d_weight, *d_bias = errors(x, weight, bias if biased else None, grad, RECIPES[name])
    backward_budget = ONE_MATMUL_E5M2 if name == "tensorwise" else ONE_MATMUL
    assert QUANTIZED < output < ONE_MATMUL
    assert QUANTIZED < d_input < backward_budget
    assert d_weight < 0.004 if name == "rowwise" else QUANTIZED < d_weight < backward_budget
    assert all(value < 0.004 for value in d_bias)


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe(Matmul(ROW, ROW)),
        Recipe(Matmul(TENSOR, ROW), None, Matmul(ROW, ROW)),
        Recipe(Matmul(ROW, TENSOR), Matmul(Cast(E5M2), TENSOR), Matmul(TENSOR, ROW)),
        Recipe(Matmul(TENSOR, Cast(E5M2, (None, None))), Matmul(TENSOR, TENSOR), Matmul(Cast(E4M3), TENSOR)),
    ],
)
def test_custom_recipes_mix_formats_and_granularities(device, recipe):
    found = errors(*operands(device), recipe)[:3]
    assert max(found) < ONE_MATMUL_E5M2
    assert [value > QUANTIZED for value in found] == [True, bool(recipe.grad_input), bool(recipe.grad_weight)]


@given(
    lead=st.sampled_from([(), (1,), (17,), (3, 11), (2, 1, 16), (130,)]),
    widths=st.sampled_from([(64, 64), (100, 48), (48, 72)]),
    dtype=st.sampled_from([torch.bfloat16, torch.float32]),
    exponents=st.tuples(st.integers(-40, 30), st.integers(-30, 20), st.integers(-60, 30)),
    layout=st.sampled_from(["contiguous", "transposed"]),
)
def test_any_shape_stride_and_magnitude(device, lead, widths, dtype, exponents, layout):
    torch.manual_seed(0)
    x, weight, _, grad = operands(device, lead, *widths, dtype)
    x, weight, grad = (t * 2.0**exponent for t, exponent in zip((x, weight, grad), exponents, strict=True))
    assert all(QUANTIZED < value < 1.3 * ONE_MATMUL for value in errors(x, LAYOUTS[layout](weight), None, grad))


@pytest.mark.parametrize("tokens", [1, 33, 5743])
def test_any_token_count_trains(device, tokens):
    assert max(errors(*operands(device, (tokens,), 256, 512))) < ONE_MATMUL


@pytest.mark.parametrize("widths", [(712, 896), (256, 8), (256, 50257)])
def test_widths_that_are_no_multiple_of_16_are_padded(device, widths):
    assert QUANTIZED < max(errors(*operands(device, (20,), *widths))) < ONE_MATMUL


@pytest.mark.parametrize("lead", [(0,), (2, 0)])
def test_empty_batches_give_empty_outputs_and_zero_gradients(device, lead):
    y, d_input, d_weight, d_bias = run(*operands(device, lead))
    assert (y.shape, d_input.shape) == ((*lead, 128), (*lead, 256))
    assert not d_weight.any() and not d_bias.any()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_operands_give_the_bits_of_contiguous_ones(device, layout):
    x, weight, bias, grad = operands(device)
    x, grad = LAYOUTS[layout](x), LAYOUTS[layout](grad)
    got, want = run(x, weight, bias, grad), run(x.contiguous(), weight, bias, grad.contiguous())
    assert all(map(torch.equal, got[:3], want[:3]))


def test_zero_rows_yield_just_the_bias(device):
    x, weight, bias, grad = operands(device, (512,))
    x[112:], weight[3], grad[100:300], grad[:, 7] = 0, 0, 0, 0
    y, *_ = run(x, weight, bias, grad)
    assert torch.equal(y[112:], bias.expand(400, -1))
    assert max(errors(x, weight, bias, grad)) < ONE_MATMUL
    y, d_input, *_ = run(x, weight * 0, bias, grad)
    assert torch.equal(y, bias.expand(512, -1)) and not d_input.any()


@pytest.mark.parametrize("name", ["rowwise_fp8_wgrad", "tensorwise"])
def test_an_all_zero_gradient_gives_zero_gradients(device, name):
    x, weight, bias, grad = operands(device)
    assert not any(t.any() for t in run(x, weight, bias, grad * 0, RECIPES[name])[1:])


def test_tokens_that_are_zero_in_one_operand_do_not_drown_the_others(device):
    x, weight, bias, grad = operands(device)
    x[0], grad[0], x[1], grad[1], x[2], grad[2] = 0, 1e30, 1e30, 0, 0, 0
    assert errors(x, weight, bias, grad)[2] < ONE_MATMUL


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_row_stays_so_and_spares_the_others(device, poison):
    x, weight, bias, grad = operands(device)
    clean = run(x, weight, bias, grad)
    others = torch.arange(len(x), device=device) != 5
    for position, operand in enumerate((x, grad)):
        saved, operand[5, 9] = operand[5, 9].clone(), poison
        got = run(x, weight, bias, grad)
        assert not got[position][5].isfinite().any() and not got[2].isfinite().all()
        assert torch.equal(got[position][others], clean[position][others])
        operand[5, 9] = saved


def test_an_outlier_token_affects_only_its_own_row(device):
    x, weight, bias, grad = operands(device)
    x = x * torch.linspace(1, 30, len(x), device=device).bfloat16()[:, None]
    x[0, 3] = 6e4
    got, want = run(x, weight, bias, grad), run(x, weight, bias, grad, None)
    assert max(error(a, b) for a, b in zip(got[0][1:], want[0][1:], strict=True)) < 1.3 * ONE_MATMUL
    assert max(error(a, b) for a, b in zip(got[2].t(), want[2].t(), strict=True)) < 2 * ONE_MATMUL  # per channel


@pytest.mark.gpu
def test_the_weight_gradient_accumulates_precisely_over_many_tokens():
    x, weight, bias, grad = operands("cuda", (65536,))
    assert errors(x + 1, weight, bias, grad + 1)[2] < 0.005


@pytest.mark.parametrize(("needs_input", "needs_weight"), [(True, False), (False, True), (False, False)])
def test_a_gradient_that_nobody_needs_is_not_computed(needs_input, needs_weight):
    x, weight, bias, grad = operands("cpu")
    leaves = x.requires_grad_(needs_input), weight.requires_grad_(needs_weight), bias.requires_grad_()
    (y,) = LINEAR(x, [weight], [bias], x.dtype, encode_recipe(ROWWISE_FP8_WGRAD))
    with Ops() as ops:
        y.backward(grad)
    assert ops.names.count("_scaled_mm") == needs_input + needs_weight
    assert ops.names.count("quantize_rows") == (needs_input or needs_weight)
    assert [leaf.grad is not None for leaf in leaves] == [needs_input, needs_weight, True]


def test_a_group_takes_frozen_weights_and_unused_outputs(device):
    x = torch.randn(40, 64, device=device, requires_grad=True)
    weights = [torch.randn(n, 64, device=device, requires_grad=n != 32) for n in (16, 32, 48, 24)]
    found = []
    for outputs in (
        LINEAR(x, weights, [None] * 4, x.dtype, encode_recipe(ROWWISE_FP8_WGRAD)),
        [x @ w.t() for w in weights],
    ):
        loss = sum(outputs[index].square().sum() for index in (0, 1, 3))
        found.append(torch.autograd.grad(loss, [x, weights[0], weights[3], weights[2]], allow_unused=True))
    assert all(QUANTIZED < error(a, b) < ONE_MATMUL_E5M2 for a, b in zip(found[0][:3], found[1][:3], strict=True))
    assert found[0][3] is None


@pytest.mark.parametrize("name", ["rowwise_fp8_wgrad", "tensorwise"])
def test_backward_operands_obey_cudas_layout_rules(monkeypatch, name):
    """Fake CUDA tensors enforce them with no GPU: 50 tokens must be padded, and the second operand column-major."""
    monkeypatch.setattr(support, "probe_rowwise_matmul", lambda *args: None)
    monkeypatch.setattr(support, "describe", lambda device: named_gpu("H100"))
    recipe = RECIPES[name]
    with FakeTensorMode():
        x, grad, weight = (torch.empty(shape, device="cuda") for shape in ((50, 64), (50, 32), (32, 64)))
        g = quantize([grad], recipe.grad_input.lhs)
        scale = quantize([weight], recipe.forward.rhs).scale
        assert linear.grad_input(g, [weight], [scale], recipe.grad_input, x.dtype).shape == x.shape
        scale = quantize([x], recipe.forward.lhs).scale
        assert linear.grad_weight(g, x, scale, recipe.grad_weight, x.dtype, weight).shape == weight.shape


@pytest.mark.gpu
def test_outputs_past_two_to_the_31_elements_reach_the_last_rows():
    x, weight, _, _ = operands("cuda", (1,), 256, 28672)
    x = torch.randn(80000, 256, device="cuda", dtype=x.dtype)
    grad = torch.randn(80000, 28672, device="cuda", dtype=x.dtype)
    y, d_input, d_weight = run(x, weight, None, grad)
    assert error(y[-64:], x[-64:] @ weight.t()) < ONE_MATMUL
    assert error(d_input[-64:], grad[-64:] @ weight) < ONE_MATMUL
    assert error(d_weight[-64:], grad[:, -64:].t() @ x) < ONE_MATMUL
