import math

import pytest
import torch

from fp8pass.kernels.common_scale import common_scale, common_scale_reference
from fp8pass.kernels.wgrad_scales import balance, balance_reference
from tests.kernels.cases import assert_same_bits

FLOOR = 2.0**-126


def column(*values):
    return torch.tensor(values).reshape(-1, 1)


def test_balanced_factors_restore_each_tokens_weight_without_underflow():
    g, x = column(2.0**-100, 2.0**-103, 2.0**-110), column(2.0**-60, 2.0**-62, 2.0**-58)
    g_factor, x_factor, first, second = (value.double() for value in balance_reference(g, x))
    assert torch.equal(g_factor * x_factor * first * second, g.double())
    assert g_factor.flatten().tolist() == [1, 2**-2, 2**-4]


def test_zero_tokens_have_no_say_and_nan_is_carried():
    g_factor, x_factor, first, second = balance_reference(column(FLOOR, 2.0**-40, math.nan), column(2.0**100, 1.0, 1.0))
    assert first * second == 2.0**-40
    assert g_factor[:2].flatten().tolist() == [0, 1]
    assert g_factor[2].isnan() and x_factor[2].isnan()
    assert balance_reference(column(FLOOR), column(1.0))[2:] == [1, 1]


def random_scales(rows, device):
    return torch.ldexp(torch.ones(rows, 1), torch.randint(-126, 120, (rows, 1))).to(device)


@pytest.mark.parametrize("rows", [0, 1, 37, 20000])
@pytest.mark.parametrize("kind", ["rows", "tensor", "all zero", "nan"])
def test_balance_kernel_matches_reference_by_bits(kernel_device, rows, kind):
    g, x = random_scales(rows, kernel_device), random_scales(rows, kernel_device)
    if kind == "tensor":
        g = g[:1].expand(rows, 1)
    elif kind == "all zero":
        g.fill_(FLOOR)
    elif kind == "nan":
        x[-1:] = math.nan
    assert_same_bits(balance(g, x), balance_reference(g, x))


@pytest.mark.parametrize(("heights", "nan"), [((1,), False), ((9000, 16, 48), False), ((16, 16), True)])
def test_common_scale_kernel_matches_reference_by_bits(kernel_device, heights, nan):
    scales = [random_scales(rows, kernel_device) for rows in heights]
    if nan:
        scales[-1][-1] = math.nan
    assert_same_bits(common_scale(scales, 8208), common_scale_reference(scales, 8208))
