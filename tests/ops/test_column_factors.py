import pytest
import torch
import torch.nn.functional as F

from fp8pass.frozen.weights import freeze
from fp8pass.ops.library import encode_recipe
from fp8pass.ops.linear.frozen import FROZEN_LINEAR, FROZEN_WEIGHT
from fp8pass.recipes import get_recipe
from tests.harness import error


def stored(name, device="cpu"):
    recipe = get_recipe(name)
    tensors = freeze(torch.randn(48, 64, device=device), recipe).tensors
    factors = torch.randn(64, device=device).exp().bfloat16()
    return (tensors["data"], tensors["scale"], tensors.get("offset")), encode_recipe(recipe), factors


@pytest.mark.parametrize("rows", [3, 100, 200])
@pytest.mark.parametrize("name", ["int4_wo", "int8_wo"])
def test_factors_multiply_the_columns_both_ways(device, name, rows):
    weight, recipe, factors = stored(name, device)
    want = FROZEN_WEIGHT(*weight, 64, torch.float32, recipe) * factors
    assert error(FROZEN_WEIGHT(*weight, 64, torch.float32, recipe, factors), want) < 1e-6
    x = torch.randn(rows, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    y = FROZEN_LINEAR(x, *weight, None, None, x.dtype, recipe, factors)
    y.backward(grad := torch.randn_like(y))
    assert error(y, F.linear(x.float(), want)) < 0.01 and error(x.grad, grad.float() @ want) < 0.01


def test_a_recipe_that_quantizes_its_input_takes_no_factors():
    weight, recipe, factors = stored("int8")
    with pytest.raises(ValueError, match="need a weight-only recipe"):
        FROZEN_LINEAR(torch.randn(3, 64), *weight, None, None, torch.float32, recipe, factors)
