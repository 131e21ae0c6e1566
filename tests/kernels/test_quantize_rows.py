import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp8pass.kernels.codegen.program import OPERATIONS, Output, Program, Step
from fp8pass.kernels.quantize_rows import (
    Tiling,
    quantize_program,
    quantize_rows,
    quantize_rows_reference,
    run_rows,
    run_rows_reference,
)
from tests.harness import error
from tests.kernels.cases import BF16, E4M3, E5M2, F32, assert_same_bits, gated, inputs_for, matrices, modulated_norm


def test_reference_rounds_ties_to_even_and_scales_by_a_power_of_two():
    x = torch.tensor([[448, 1.0625, 1.1875, 1.97, 31.5, 2**-10, 3 * 2**-10, -0.0], [449, 0, 0, 0, 0, 0, 0, 1]])
    data, scale = quantize_rows_reference([x], E4M3)
    assert scale.flatten().tolist() == [1, 2]
    assert data.float().tolist() == [[448, 1, 1.25, 2, 32, 0, 2**-8, 0], [224, 0, 0, 0, 0, 0, 0, 0.5]]


@given(matrices())
def test_reference_is_within_half_a_step_at_any_magnitude(make):
    x = make("cpu")
    data, scale = quantize_rows_reference([x], E4M3)
    assert (torch.frexp(scale).mantissa == 0.5).all()
    assert ((data.double() * scale - x).abs() <= torch.maximum(x.double().abs() / 16, scale.double() / 1024)).all()
    assert ((data.float().abs().amax(1, keepdim=True) >= 224) | (scale == 2**-126)).all()


def awkward_rows(device):
    x = torch.randn(7, 100, device=device)
    x[1], x[2, 99], x[3, 0], x[4], x[5, 5] = 0, math.nan, -math.inf, x[4] * 1e-30, torch.finfo(F32).max
    return x


def test_reference_keeps_zero_rows_finite_and_lets_nan_and_inf_through():
    data, scale = quantize_rows_reference([awkward_rows("cpu")], E4M3)
    assert data.float().isfinite().all(1).tolist() == scale.isfinite().flatten().tolist() == [1, 1, 0, 0, 1, 1, 1]
    assert not data[1].float().any()


@given(make=matrices(), dtype=st.sampled_from([E4M3, E5M2]))
def test_kernel_matches_reference_by_bits(kernel_device, make, dtype):
    x = make(kernel_device)
    assert_same_bits(quantize_rows([x], dtype), quantize_rows_reference([x], dtype))


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_kernel_rounds_every_bf16_value_like_the_reference(kernel_device, dtype):
    values = torch.arange(-(2**15), 2**15, device=kernel_device).short().view(BF16)
    limit = torch.finfo(dtype).max
    x = (
        torch.where(values.abs() <= limit, values, 0)
        .view(32, -1)
        .index_fill(1, torch.tensor(0, device=kernel_device), limit)
    )
    assert_same_bits(quantize_rows([x], dtype), quantize_rows_reference([x], dtype))


@pytest.mark.parametrize("tiling", [None, Tiling(1, 32, 4), Tiling(4, 128, 8), Tiling(2, 32, 4, twice=True)], ids=str)
def test_kernel_handles_zero_nan_and_inf_under_every_tiling(kernel_device, tiling):
    parts = [awkward_rows(kernel_device), torch.zeros(7, 48, device=kernel_device)]
    program = quantize_program(parts, E4M3)
    assert_same_bits(run_rows(program, parts, tiling=tiling), run_rows_reference(program, parts))


@pytest.mark.parametrize("shape", [(0, 64), (3, 14336), (2, 50257)])
def test_kernel_takes_no_rows_and_very_wide_ones(kernel_device, shape):
    x = torch.randn(shape, device=kernel_device, dtype=BF16)
    assert_same_bits(quantize_rows([x], E4M3), quantize_rows_reference([x], E4M3))


@pytest.mark.parametrize("case", [gated(96), gated(3072), gated(20000), modulated_norm(100), modulated_norm(5120)])
def test_fused_kernels_match_their_reference(kernel_device, case):
    program, inputs = case[0], inputs_for(case, kernel_device)
    got, want = run_rows(program, inputs), run_rows_reference(program, inputs)
    assert error(got[0].float() * got[1], want[0].float() * want[1]) < 2e-3
    for output, a, b in zip(program.outputs[1:], got[2:], want[2:], strict=True):
        assert error(*((a.sum(0), b.sum(0)) if output.kind == "column_sum" else (a, b))) < (
            2e-3 if a.itemsize == 1 else 1e-5
        )


def test_column_sums_cover_more_rows_than_programs(kernel_device):
    x = torch.randn(203, 40, device=kernel_device)
    program = Program((Step("input", (), 40, F32),), (Output("quantize", (0,), E4M3), Output("column_sum", (0,), F32)))
    *quantized, partial = run_rows(program, [x], tiling=Tiling(2, 64, 4, grid=5))
    assert_same_bits(quantized, quantize_rows_reference([x], E4M3))
    assert error(partial.sum(0), x.sum(0)) < 1e-6


def test_every_operation_matches_torch(kernel_device):
    inputs = [
        torch.randn(5, 200, device=kernel_device) * 10.0 ** torch.arange(-3, 2, device=kernel_device)[:, None]
        for _ in range(3)
    ]
    inputs[0][:, :4] = torch.tensor([0, math.nan, math.inf, -math.inf])
    steps = [Step("input", (), 200, F32)] * 3
    for op, operation in OPERATIONS.items():
        arity = 1 + ("{1}" in operation.triton) + ("{2}" in operation.triton)
        steps.append(Step(op, tuple(range(arity)), 200, torch.bool if op in ("le", "gt") else F32))
    program = Program(tuple(steps), tuple(Output("store", (i,), steps[i].dtype) for i in range(3, len(steps))))
    for op, got, want in zip(OPERATIONS, run_rows(program, inputs), run_rows_reference(program, inputs), strict=True):
        torch.testing.assert_close(
            got, want, rtol=2e-5, atol=1e-30, equal_nan=True, msg=lambda text, op=op: f"{op}: {text}"
        )
