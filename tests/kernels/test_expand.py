import pytest
import torch

from fp8pass.formats import INT4, INT8, Cast
from fp8pass.kernels.matmul import expand, packed
from fp8pass.kernels.matmul.codebooks import OUR_NF4
from fp8pass.kernels.matmul.stored import Storage, StoredWeight
from tests.harness import error
from tests.kernels.cases import BF16, F32, assert_same_bits, stored_weight

CASTS = {"int4": Cast(INT4, (1, 32), levels="asymmetric"), "int4 rows": Cast(INT4), "int8": Cast(INT8)}
KINDS = [*CASTS, "nf4", "nf4 nested", "fp4 nested", "nf4 ours"]


def weight_of(kind, outputs, width, device):
    """A stored weight, how to read it, and its values as the code that stored it gives them."""
    if kind in CASTS:
        factors = None if kind == "int4 rows" else (torch.randn(width, device=device) / 2).exp().to(BF16)
        weight = stored_weight(CASTS[kind], outputs, width, device)._replace(factors=factors)
        values = packed.dequantize_reference(weight, width, F32)
        return StoredWeight(*weight[:3], factors), Storage(weight.format, weight.block[1], width), values
    functional = pytest.importorskip("bitsandbytes.functional")
    plain = torch.randn(outputs, width) * torch.logspace(-1, 0, outputs)[:, None]
    data, state = functional.quantize_4bit(plain, quant_type=kind[:3], compress_statistics="nested" in kind)
    values = functional.dequantize_4bit(data, state).to(device)
    if kind == "nf4 ours":
        data, scale = (data << 4 | data >> 4).view(outputs, -1).to(device), state.absmax.view(outputs, -1).to(device)
        ours = packed.PackedWeight(data, scale, None, OUR_NF4, [1, 64])
        assert torch.equal(packed.dequantize_reference(ours, width, F32), values)
        return StoredWeight(data, scale), Storage(OUR_NF4, 64, width), values
    nested = (state.state2.code, state.state2.absmax, state.offset) if state.nested else ()
    parts = [None if part is None else part.to(device) for part in (data, state.absmax, None, None, *nested)]
    return StoredWeight(*parts), Storage(kind[:3], 64, width), values


@pytest.mark.parametrize("heights", [(128,), (144, 16, 32)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_an_expanded_weight_is_the_stored_one_in_fp8(kernel_device, kind, heights):
    width = 1024 if len(heights) == 1 else 592 if kind in CASTS else 576
    weights, (storage, *_), values = zip(*(weight_of(kind, n, width, kernel_device) for n in heights), strict=True)
    scales = [expand.row_scales(weight, storage) for weight in weights]
    assert_same_bits(scales, [expand.row_scales_reference(weight, storage) for weight in weights])
    got = torch.cat([data.float() for data in expand.expand(weights, scales, storage, False)])
    want = torch.cat([data.float() for data in expand.expand_reference(weights, scales, storage, False)])
    assert (got != want).float().mean() < 2e-3  # a fused multiply-add, or Ada's cast, may break a tie the other way
    assert 0.01 < error(got * torch.cat(scales), torch.cat(values)) < 0.03
    assert (torch.cat(values).abs() <= 448 * torch.cat(scales)).all()
    assert torch.equal(expand.expand(weights, scales, storage, True)[0].float(), got.t())
    assert torch.equal(expand.expand_reference(weights, scales, storage, True)[0].float(), want.t())


def test_a_zero_row_stays_zero_and_a_nan_stays_in_its_row(kernel_device):
    weight, storage, _ = weight_of("int4", 16, 64, kernel_device)
    weight.scale[0], weight.offset[0], weight.scale[1, 1] = 0, 0, torch.nan
    scale = expand.row_scales(weight, storage)
    values = expand.expand([weight], [scale], storage, False)[0].float() * scale
    assert not values[0].any() and values[1].isnan().all() and values[2:].isfinite().all()
