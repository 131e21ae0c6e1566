import math

import pytest
import torch

from fp8pass.kernels.column_sums import add_partials, add_partials_reference
from tests.kernels.cases import assert_same_bits


@pytest.mark.parametrize("rows", [0, 1, 1100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_partial_sums_of_several_widths_add_up_exactly(kernel_device, rows, dtype):
    partials = [torch.randint(-99, 99, (rows, width), device=kernel_device).float() for width in (21, 8, 2)]
    partials[0][-1:, 3] = math.inf
    assert_same_bits(add_partials(partials, dtype), add_partials_reference(partials, dtype))
