import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp8pass.kernels.codegen.program import Output, Program, Step
from fp8pass.kernels.quantize_rows import quantize_rows, quantize_rows_reference
from fp8pass.kernels.transpose_cast import (
    TransposeTile,
    run_transposed,
    run_transposed_reference,
    transpose_cast,
    transpose_cast_reference,
)
from tests.kernels.cases import BF16, E4M3, E5M2, assert_same_bits, matrices


def test_reference_scales_saturates_transposes_and_pads():
    x = torch.tensor([[1, 1000, math.inf], [3, -1e4, math.nan]])
    got = transpose_cast_reference([x], [torch.tensor([[1.0], [0.5]])], E4M3).float()
    assert got.shape == (3, 16)
    assert got[:2, :2].tolist() == [[1, 1.5], [448, -448]]
    assert got[2, :2].isnan().all()
    assert not got[:, 2:].any()


@given(make=matrices(widths=(1, 7, 16, 100, 300)), dtype=st.sampled_from([E4M3, E5M2]))
def test_kernel_matches_reference_by_bits(kernel_device, make, dtype):
    x = make(kernel_device)
    factor = 4 / quantize_rows_reference([x], dtype)[1].clamp(min=1e-37)  # large enough to saturate
    assert_same_bits([transpose_cast([x], [factor], dtype)], [transpose_cast_reference([x], [factor], dtype)])


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("scaled", [False, True])
def test_kernel_lays_fp8_parts_side_by_side(kernel_device, dtype, scaled):
    parts = [torch.randint(256, (rows, 144), device=kernel_device).byte().view(dtype) for rows in (160, 16, 35)]
    factors = [2.0 ** -torch.randint(12, (len(part), 1), device=kernel_device) for part in parts] if scaled else []
    assert_same_bits([transpose_cast(parts, factors, dtype)], [transpose_cast_reference(parts, factors, dtype)])


@pytest.mark.parametrize(
    "tile",
    [None, TransposeTile(64, 64, 4), TransposeTile(128, 64, 4), TransposeTile(128, 128, 8), TransposeTile(256, 64, 8)],
    ids=str,
)
def test_nan_and_inf_stay_in_place_under_every_tile(kernel_device, tile):
    x = torch.randn((4096, 4096) if kernel_device == "cuda" else (150, 200), device=kernel_device, dtype=BF16)
    x[3, 5], x[-1, -1] = math.nan, math.inf
    program = Program((Step("input", (), x.shape[1], BF16),), (Output("store", (0,), E4M3),))
    got = run_transposed(program, [x], tile=tile)
    assert_same_bits([got], [run_transposed_reference(program, [x])])
    assert got.float().isnan().sum() == 2


@pytest.mark.gpu
def test_offsets_past_two_to_the_31_reach_the_last_rows():
    x = torch.randn(524304, 4096, device="cuda", dtype=BF16)
    data, scale = quantize_rows([x], E4M3)
    assert_same_bits([data[-32:], scale[-32:]], quantize_rows_reference([x[-32:]], E4M3))
    transposed = transpose_cast([x], [1 / scale], E4M3)
    assert torch.equal(transposed[-40:].view(torch.uint8), data[:, -40:].t().view(torch.uint8))
    assert torch.equal(transposed[:, -40:].view(torch.uint8), data[-40:].t().view(torch.uint8))


@pytest.mark.parametrize("width", [64, 256])
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_single_row_is_padded_with_zeros_whatever_ran_before(kernel_device, source, width):
    """A miscompiled cast once filled the padding from registers that earlier kernels had left."""
    x, factor = torch.randn(1, width, device=kernel_device).to(source), torch.ones(1, 1, device=kernel_device)
    noise = torch.full((2048 if x.is_cuda else 1, 2048), torch.nan, device=kernel_device)
    for _ in range(5):
        noise @ noise.t()
        data = transpose_cast([x], [factor], torch.float8_e4m3fn).view(torch.uint8)
        assert not data[:, 1:].any() and torch.equal(data[:, 0], x[0].to(torch.float8_e4m3fn).view(torch.uint8))
