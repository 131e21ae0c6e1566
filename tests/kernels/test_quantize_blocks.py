import pytest
import torch

from fp8pass.kernels import reference
from fp8pass.kernels.quantize_blocks import quantize_strips, quantize_strips_reference
from fp8pass.recipes import SQUARE, STRIP
from tests.harness import error
from tests.kernels.cases import BF16, F32, LAYOUTS, assert_same_bits


def ragged(dtype):
    x = torch.randn(150, 300) * torch.logspace(-30, 30, 150)[:, None] * torch.linspace(0.1, 9, 300)
    x[0] = 0
    return x.to(dtype)


@pytest.mark.parametrize("square", [False, True], ids=["strips", "squares"])
@pytest.mark.parametrize(
    ("layout", "dtype"), [("contiguous", BF16), ("transposed", BF16), ("columns of a wider matrix", F32)]
)
def test_the_kernel_matches_the_reference_by_bits(kernel_device, square, layout, dtype):
    x = ragged(dtype)
    x[1, 5], x[140, 299] = torch.nan, torch.inf
    data, scale = (tensor.cpu() for tensor in quantize_strips(LAYOUTS[layout](x.to(kernel_device)), square))
    assert_same_bits((data, scale), quantize_strips_reference(x, square))
    assert scale.isnan().nonzero().tolist() == ([[0, 0], [2, 1]] if square else [[0, 1], [2, 140]])


@pytest.mark.parametrize("cast", [STRIP, SQUARE], ids=["strips", "squares"])
def test_the_reference_means_what_the_cast_says(cast):
    x = ragged(F32)
    data, scale = quantize_strips_reference(x, cast == SQUARE)
    torch.testing.assert_close(scale.t(), reference.find_scales(x, cast)[0], atol=0, rtol=1e-6)
    assert error(reference.decode(data, scale.t(), None, cast.block), reference.simulate(x, cast)) < 1e-3
