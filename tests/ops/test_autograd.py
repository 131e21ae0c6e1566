"""Second derivatives are right or raise, and results may be changed in place."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8pass
from fp8pass.ops.autograd import first_order_only
from fp8pass.ops.experts.stacks import GROUPED_LINEAR
from fp8pass.ops.library import encode_recipe
from fp8pass.recipes import ROWWISE_FP8_WGRAD, SIMULATED, TRAINING
from tests.harness import A_FEW_LAYERS, QUANTIZED, eager_fp8, error, results

RECIPES = [*TRAINING, next(iter(SIMULATED))]


def mlp(activation=None):
    return nn.Sequential(nn.Linear(32, 40), activation or nn.Tanh(), nn.Linear(40, 16))


def penalty_gradients(call, x, weights):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(call(x).sum(), x, create_graph=True)
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(slope.square().sum(), [x, *weights])])


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_gradient_penalty_reaches_the_weights(device, recipe):
    model, x = mlp().to(device), torch.randn(64, 32, device=device)
    got, want = (penalty_gradients(m, x, [m[0].weight, m[2].weight]) for m in (eager_fp8(model, "02", recipe), model))
    assert 1e-4 < error(got, want) < A_FEW_LAYERS


def test_a_hessian_is_right_in_converted_and_in_rewritten_models():
    model, x = mlp(), torch.randn(1, 32)
    rewritten = fp8pass.rewrite(torch.export.export(model, (x,)).module(), "", when="always")
    want, *found = (
        torch.autograd.functional.hessian(lambda v, m=m: m(v).square().sum(), x)
        for m in (model, eager_fp8(model, "02"), rewritten)
    )
    assert all(QUANTIZED < error(got, want) < A_FEW_LAYERS for got in found)


def test_experts_have_second_derivatives():
    x, stack = torch.randn(64, 32).bfloat16(), (torch.randn(2, 48, 32) / 8).bfloat16().requires_grad_()
    offsets, recipe = torch.tensor([16, 64], dtype=torch.int32), encode_recipe(ROWWISE_FP8_WGRAD)
    got = penalty_gradients(lambda x: GROUPED_LINEAR(x, stack.mT, offsets, recipe).tanh(), x, [stack])
    want = penalty_gradients(lambda x: torch.cat([x[:16] @ stack[0].t(), x[16:] @ stack[1].t()]).tanh(), x, [stack])
    assert QUANTIZED < error(got, want) < A_FEW_LAYERS


def test_a_compiled_model_refuses_a_second_derivative(graphs):
    model = mlp()
    compiled = torch.compile(model, backend=fp8pass.fp8_backend("", when="always"))
    with pytest.raises(RuntimeError, match=r"double backward|create_graph=False"):
        penalty_gradients(compiled, torch.randn(64, 32), [model[0].weight])
    assert graphs.forward["_scaled_mm"] == 2


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    @first_order_only
    def backward(ctx, grad):
        return (2 * ctx.saved_tensors[0] * grad,)


@pytest.mark.parametrize("call", [Square.apply, lambda x: checkpoint(Square.apply, x, use_reentrant=False)])
def test_an_op_without_a_second_derivative_raises_only_when_one_is_taken(call):
    x = torch.randn(4, requires_grad=True)
    (slope,) = torch.autograd.grad(call(x).sum(), x, create_graph=True)
    assert torch.equal(slope, 2 * x)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad((slope + x).sum(), x)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("tokens", [8, 200])
def test_a_result_may_be_changed_in_place(device, recipe, tokens):
    model, x = mlp(nn.SiLU(inplace=True)).to(device), torch.randn(tokens, 32, device=device)
    got, want = results(eager_fp8(model, "02", recipe), x), results(model, x)
    assert all(1e-3 < error(got[name], want[name]) < A_FEW_LAYERS for name in ("output", "0.weight"))
