import pytest
import torch
from torch import nn

from fp8pass import dequantize_, quantize_
from fp8pass.recipes import FROZEN
from tests.harness import error


@pytest.mark.parametrize("name", FROZEN)
@pytest.mark.parametrize("tokens", [8, 200])
def test_an_output_can_be_changed_in_place(name, tokens):
    model, grads = nn.Sequential(nn.Linear(32, 64), nn.ReLU()), []
    quantize_(model, name, filter="")
    x = torch.randn(2, tokens // 2, 32, requires_grad=True)
    for model[1].inplace in (False, True):
        grads.append(torch.autograd.grad(model(x).square().sum(), [x, model[0].bias]))
    assert all(plain.any() and torch.equal(plain, in_place) for plain, in_place in zip(*grads, strict=True))


def test_second_derivatives_are_those_of_the_rounded_weights():
    def derivatives(model):
        hessian = torch.autograd.functional.hessian(lambda v: model(v[None]).square().sum(), x[0].detach())
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return hessian, *torch.autograd.grad(slope.square().sum(), model[0].bias)

    model, x = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 16)), torch.randn(9, 32, requires_grad=True)
    quantize_(model, "int8_wo", filter="")
    got, want = derivatives(model), derivatives(dequantize_(model))
    assert all(error(*pair) < 1e-4 for pair in zip(got, want, strict=True))
