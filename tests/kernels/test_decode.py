import pytest
import torch

from fp8pass import E5M2, Cast, Matmul, get_recipe
from fp8pass.formats import E4M3
from fp8pass.kernels.matmul import decode, prologue
from fp8pass.kernels.matmul.configs import choose_decode_config
from fp8pass.recipes import FROZEN
from tests.harness import error
from tests.kernels.cases import BF16, F32, stored_weight


def operands(name, rows, width, device):
    step, dtype = get_recipe(name).forward, F32 if device == "cpu" else BF16  # the interpreter cannot compute in bf16
    x = (torch.randn(rows, width, device=device) * torch.rand(rows, 1, device=device) + 0.2).to(dtype)
    x[0, 7] = 9
    calibration = None
    if step.calibrated:  # a static scale that the largest value saturates
        calibration = x.abs().amax(0).float().roll(1) if step.fixed_outliers else x.new_tensor(5 / 448).float()
    return stored_weight(step.rhs, 70, width, device), x, torch.randn(70).to(x), calibration, step, dtype


def in_one_launch(weight, x, *rest, **runtime):
    return decode.decode_linear(weight, x, *rest, choose_decode_config(len(x), x.itemsize, weight.format), **runtime)


@pytest.mark.parametrize("name", [name.replace("w4a4_dq", "w4a4_v1") for name in FROZEN])
@pytest.mark.parametrize(("rows", "width"), [(1, 1024), (19, 301)])
def test_one_launch_computes_every_frozen_recipe(kernel_device, name, rows, width):
    arguments = operands(name, rows, width, kernel_device)
    got, want = in_one_launch(*arguments), decode.decode_linear_reference(*arguments)
    assert got.dtype == want.dtype and error(got, want) < (5e-3 if got.dtype == BF16 else 1e-3)


@pytest.mark.parametrize("name", ["float8", "float8_blockwise", "int8_w8a8_dq", "int4_w4a8_dq"])
def test_a_zero_row_gives_the_bias_and_a_poisoned_row_spoils_only_itself(kernel_device, name):
    weight, x, bias, *rest = operands(name, 4, 200, kernel_device)
    x[1], x[2, 3], x[3, 199] = 0, torch.nan, torch.inf
    got = in_one_launch(weight, x, bias, *rest)
    assert torch.equal(got[1], bias) and got.isfinite().all(1).tolist() == [True, True, False, False]


def test_casts_that_the_kernel_lacks_are_declined():
    others = [get_recipe("float8", input_format=E5M2).forward, Matmul(Cast(E4M3), Cast(E4M3), fast_accumulation=True)]
    assert [prologue.input_scaling(step) for step in (*others, get_recipe("int4_w4a4").forward)] == [None] * 3


def test_splits_add_up(kernel_device):
    parts = torch.randn(4, 19, 70, device=kernel_device)
    assert error(decode.add_splits(parts, F32), parts.sum(0)) < 1e-6
