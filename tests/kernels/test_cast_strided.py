import pytest
import torch

from fp8pass.kernels._scaling import exact_scale_reference
from fp8pass.kernels.cast_strided import cast_strided, cast_strided_reference
from fp8pass.kernels.quantize_rows import quantize_rows_reference
from tests.kernels.cases import BF16, E4M3, LAYOUTS, assert_same_bits


@pytest.mark.parametrize("dtype", [torch.int8, E4M3], ids=str)
def test_a_transposed_matrix_gets_the_bits_of_the_row_kernel(kernel_device, dtype):
    x = (torch.randn(150, 77) * torch.logspace(-30, 30, 150)[:, None]).to(BF16)
    x[0], x[1, 5], x[2, 5] = 0, torch.nan, torch.inf
    want, scale = quantize_rows_reference([x], dtype, exact=True)
    got = cast_strided(LAYOUTS["transposed"](x.to(kernel_device)), scale.to(kernel_device), dtype).cpu()
    assert_same_bits([got, cast_strided_reference(x, scale, dtype)], [want, want])


def test_values_past_the_scale_saturate(kernel_device):
    x = torch.tensor([[1.0, -1.02, 1.02, 0.0]], device=kernel_device)
    scale = exact_scale_reference(x[:, :1], torch.int8)
    for cast in (cast_strided, cast_strided_reference):
        assert cast(x, scale, torch.int8).tolist() == [[127, -127, 127, 0]]
