import pytest
import torch
import torch.nn.functional as F

from fp8pass.kernels.decoding import attention


@pytest.mark.parametrize(
    ("programs", "heads", "sizes", "length", "cache_dtype"),
    [
        (40, (8, 2), (32, 32), 1100, torch.half),
        (1, (6, 2), (24, 40), 150, torch.half),
        (12, (1, 1), (16, 16), 70, torch.float),
        (512, (32, 8), (128, 128), 2304, torch.half),
    ],
)
def test_it_attends_to_just_the_allowed_keys(kernel_device, monkeypatch, programs, heads, sizes, length, cache_dtype):
    device = kernel_device
    monkeypatch.setattr(attention, "_PROGRAMS", programs if device == "cuda" else min(programs, 40))
    q = torch.randn(4, 1, heads[0], sizes[0], device=device).half().transpose(1, 2)
    k, v = (torch.randn(4, heads[1], length, size, device=device).to(cache_dtype) for size in sizes)
    places = torch.arange(length, device=device)
    spans = [places >= length - 130, places == 3, (places > 5) & (places < 60) & (places % 7 > 1), places < 0]
    mask = torch.stack(spans)[:, None, None]
    want = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), mask, scale=0.3, enable_gqa=True)
    want[3] = 0
    torch.testing.assert_close(attention.attend_reference(q, k, v, mask, 0.3)[:3].float(), want[:3], atol=6e-3, rtol=0)
    k[1:, :, 60:] = v[1:, :, 60:] = k[2, :, :6] = v[2, :, :6] = torch.nan  # outside a row's span, nothing is read
    torch.testing.assert_close(attention.attend(q, k, v, mask, 0.3).float(), want, atol=6e-3, rtol=0)
