import pytest
import torch

from fp8pass.kernels.take_rows import take_rows, take_rows_reference


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.int64, torch.complex128])
@pytest.mark.parametrize("width", [1, 4100])
def test_rows_match_their_reference(kernel_device, dtype, width):
    x = torch.randint(0, 9, (5, width + 3), device=kernel_device).to(dtype)[:, 3:]
    index = torch.tensor([4, -1, 0, 4, -7], dtype=torch.int32, device=kernel_device)
    assert torch.equal(take_rows(x, index), take_rows_reference(x, index))
