import math

import pytest
import torch

from fp8pass.kernels import expert_wgrad
from tests.kernels.cases import BF16, E4M3, assert_same_bits

# Rows, and where each expert's rows end.
ROUTINGS = [(300, [0, 1, 129, 129, 257]), (2500, [2400, 2500]), (5, [5]), (40, [0, 0, 0]), (0, [0, 0])]


def scales(rows):
    values = 2.0 ** torch.randint(-70, -50, (rows, 1))
    values[3::17], values[200:201] = 2.0**-126, math.nan  # zero rows, and a broken one
    return values


@pytest.mark.parametrize(("rows", "ends"), ROUTINGS)
def test_plans_match_the_reference(kernel_device, rows, ends):
    arguments = [scales(rows), scales(rows).flip(0), torch.tensor(ends, dtype=torch.int32)]
    got = expert_wgrad.plan_groups(*(tensor.to(kernel_device) for tensor in arguments), 2064, 16)
    want = expert_wgrad.plan_groups_reference(*arguments, 2064, 16)
    got[:2], want[:2] = ([factor[: ends[-1]] for factor in found[:2]] for found in (got, want))
    assert_same_bits([tensor.cpu() for tensor in got], want)
    sizes = want[-1].diff(prepend=torch.zeros(1, dtype=torch.int32))
    assert (sizes > 0).all() and not (sizes % 16).any() and want[-1][-1] <= len(want[-2]) * expert_wgrad.TOKEN_BLOCK


@pytest.mark.parametrize(("dtype", "width"), [(BF16, 144), (E4M3, 16), (torch.float32, 128)])
def test_transposes_match_the_reference_and_skip_rows_that_no_expert_takes(kernel_device, dtype, width):
    rows, ends = ROUTINGS[0]
    x, factor = torch.randn(rows, width).bfloat16().to(dtype), 2.0 ** torch.randint(-4, 6, (rows, 1))
    x[ends[-1] :] = factor[ends[-1] :] = math.nan
    spans = expert_wgrad.plan_groups_reference(factor, factor, torch.tensor(ends), 16, 16)[4]
    got = expert_wgrad.transpose_groups(*(tensor.to(kernel_device) for tensor in (x, factor, spans)))
    assert_same_bits([got.cpu()], [expert_wgrad.transpose_groups_reference(x, factor, spans)])
    assert got.float().isfinite().all() and got.float().any(0).sum() == ends[-1]
