import pytest
import torch

from fp8pass.formats import E4M3, E5M2, INT4, INT8, Cast
from fp8pass.kernels.matmul import packed
from fp8pass.kernels.quantize_rows import quantize_rows, quantize_rows_reference
from tests.harness import error
from tests.kernels.cases import BF16, F32, WEIGHT_CASTS, assert_same_bits, int8_input, outliers_of, stored_weight


@pytest.fixture(params=[True, False], ids=["with e4m3", "as on Ampere"])
def any_card(request, monkeypatch):
    monkeypatch.setattr(packed, "has_e4m3", lambda device: request.param)


@pytest.mark.parametrize("format", [E4M3, E5M2, INT8, INT4], ids=str)
def test_every_byte_decodes_exactly(kernel_device, any_card, format):
    data = torch.arange(256, dtype=torch.uint8, device=kernel_device).view(8, 32)
    data = data.view(torch.int8) if format == INT8 else data
    weight = packed.PackedWeight(data, torch.ones((), device=kernel_device), None, str(format), [0, 0])
    width = 64 if format == INT4 else 32
    assert_same_bits([packed.dequantize(weight, width, BF16)], [packed.dequantize_reference(weight, width, BF16)])


@pytest.mark.parametrize("name", WEIGHT_CASTS)
def test_widening_matches_the_reference(kernel_device, name):
    weight = stored_weight(WEIGHT_CASTS[name], 131, 601, kernel_device)
    assert error(packed.dequantize(weight, 601, F32), packed.dequantize_reference(weight, 601, F32)) < 1e-6


@pytest.mark.parametrize("name", WEIGHT_CASTS)
@pytest.mark.parametrize(("rows", "width", "splits", "dtype"), [(1, 1024, 2, BF16), (37, 301, 1, torch.float16)])
def test_weight_only_matmul(kernel_device, name, rows, width, splits, dtype):
    if kernel_device == "cpu" and dtype == BF16:
        dtype = F32  # the interpreter cannot compute in bf16
    weight = stored_weight(WEIGHT_CASTS[name], 150, width, kernel_device)
    x, bias = torch.randn(rows, width, device=kernel_device).to(dtype), torch.randn(150, device=kernel_device).to(dtype)
    arguments = (weight, x, None, bias, [], F32, 16, splits)
    got, want = packed.packed_matmul(*arguments), packed.packed_matmul_reference(*arguments)
    assert got.shape == want.shape and error(got.sum(0), want.sum(0)) < (4e-3 if dtype == BF16 else 1e-3)


@pytest.mark.parametrize("format", [INT8, INT4], ids=str)
@pytest.mark.parametrize(
    ("rows", "width", "tokens", "splits"), [(3, 1024, 16, 2), (1100, 256, 128, 1), (70, 77, 64, 1)]
)
def test_int8_matmul_is_exact(kernel_device, format, rows, width, tokens, splits):
    weight = stored_weight(Cast(format), 300, width, kernel_device)
    arguments = (weight, *int8_input(rows, width, kernel_device), None, [], F32, tokens, splits)
    assert error(packed.packed_matmul(*arguments).sum(0), packed.packed_matmul_reference(*arguments).sum(0)) < 1e-5


@pytest.mark.parametrize(("rows", "width", "tokens", "splits"), [(1, 1024, 16, 2), (19, 304, 32, 1)])
def test_fp8_matmul(kernel_device, rows, width, tokens, splits):
    weight = stored_weight(Cast(E4M3), 150, width, kernel_device)
    x, scale = quantize_rows([torch.randn(rows, width, device=kernel_device)], E4M3.dtype)
    arguments = (weight, x, scale, torch.randn(150, device=kernel_device), [], F32, tokens, splits)
    assert error(packed.packed_matmul(*arguments).sum(0), packed.packed_matmul_reference(*arguments).sum(0)) < 1e-3


@pytest.mark.parametrize("tokens", [8, 32, 64, 128])
@pytest.mark.parametrize("name", ["e4m3 squares", "int4 groups"])
def test_every_tile_with_weights_side_by_side(kernel_device, name, tokens):
    dtype, sizes = F32 if kernel_device == "cpu" else BF16, (128, 256, 70) if tokens < 64 else (256, 33)
    x = torch.randn(tokens - 3, 1024, device=kernel_device).to(dtype)
    layers = [(stored_weight(WEIGHT_CASTS[name], n, 1024, kernel_device), torch.randn(n).to(x)) for n in sizes]
    arguments = (layers[0][0], x, None, layers[0][1], [], F32, tokens, 2)
    got = packed.packed_matmul(*arguments, extra_weights=layers[1:]).sum(0)
    want = torch.cat([x.float() @ packed.dequantize_reference(w, 1024, F32).t() + bias for w, bias in layers], 1)
    assert error(got, want) < 4e-3
    assert error(packed.packed_matmul_reference(*arguments, extra_weights=layers[1:]).sum(0), want) < 1e-5


@pytest.mark.parametrize(("tokens", "stored"), [(8, BF16), (8, F32), (64, BF16)])
@pytest.mark.parametrize("name", ["int8 rows", "int4 groups"])
def test_each_weight_has_its_own_column_factors(kernel_device, name, tokens, stored):
    x = torch.randn(tokens - 3, 600, device=kernel_device).to(F32 if kernel_device == "cpu" else BF16)
    plain = [stored_weight(WEIGHT_CASTS[name], n, 600, kernel_device) for n in (128, 128, 70)]
    weights = [w._replace(factors=torch.randn(600, device=kernel_device).exp().to(stored)) for w in plain]
    want = [packed.dequantize_reference(w._replace(factors=None), 600, F32) * w.factors for w in weights]
    extra_weights = [(weight, None) for weight in weights[1:]]
    got = packed.packed_matmul(weights[0], x, None, None, [], F32, tokens, 2, extra_weights=extra_weights).sum(0)
    assert error(got, x.float() @ torch.cat(want).t()) < 5e-3
    assert error(packed.dequantize(weights[2], 600, F32), want[2]) < 1e-6


@pytest.mark.parametrize("count", [0, 3, 40])
@pytest.mark.parametrize(("tokens", "splits"), [(16, 2), (128, 1)])
def test_outlier_columns_are_added_once(kernel_device, count, tokens, splits):
    weight = stored_weight(Cast(INT8), 70, 512, kernel_device)
    outliers = outliers_of(20, 512, count, kernel_device)
    arguments = (weight, *int8_input(20, 512, kernel_device), None, outliers, F32, tokens, splits)
    assert error(packed.packed_matmul(*arguments).sum(0), packed.packed_matmul_reference(*arguments).sum(0)) < 1e-5


@pytest.mark.parametrize(
    ("dtype", "ties", "rounded"),
    [(torch.int8, [127, 0.5, 1.5, -2.5], [127, 0, 2, -2]), (E4M3.dtype, [896, 34, 38, -42], [448, 16, 20, -20])],
)
def test_rows_take_exact_scales_bit_for_bit(kernel_device, dtype, ties, rounded):
    x = (torch.randn(33, 777) * torch.logspace(-30, 30, 33)[:, None]).to(BF16)
    x[0], x[1, 5], x[2, 5], x[3] = 0, torch.nan, torch.inf, 0
    x[3, :4] = torch.tensor(ties)
    data, scale = (tensor.cpu() for tensor in quantize_rows([x.to(kernel_device)], dtype, exact=True))
    assert_same_bits((data, scale), quantize_rows_reference([x], dtype, exact=True))
    assert data[3, :4].float().tolist() == rounded and (data[3:].float().abs().amax(1) == rounded[0]).all()
    assert scale[:4].isnan().flatten().tolist() == [False, True, True, False]
