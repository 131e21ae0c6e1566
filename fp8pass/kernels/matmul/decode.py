"""A whole frozen linear in one launch, for a few tokens: quantize the input, multiply by the stored weight, and scale.

Eager code is bound by the host, so it pays to repeat the input's reduction in every program and to leave the sum
unsplit. Compiled code fuses the quantize with its producer instead, and uses `packed`. Every tensor is contiguous.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fp8pass.formats import E4M3, INT8, PER_ROW, PER_TENSOR, Cast, Matmul
from fp8pass.kernels import _scaling, reference
from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.launch import EAGER, Runtime, ceil_div
from fp8pass.kernels.matmul import packed
from fp8pass.kernels.matmul.configs import MatmulConfig, choose_decode_config
from fp8pass.kernels.matmul.unpack import load_weights
from fp8pass.recipes import STRIP

MOST_TOKENS = 32
_ASYMMETRIC_INT8 = Cast(INT8, levels="asymmetric")


def input_scaling(step: Matmul) -> str | None:
    """Return the kernel's name for how a matmul's input is scaled, or None if the kernel cannot compute that matmul."""
    lhs = step.lhs
    if lhs is None:
        return "none"
    if lhs in (STRIP, _ASYMMETRIC_INT8):
        return "strips" if lhs == STRIP else "asymmetric"
    if step.kernel != "int8" and not (step.fast_accumulation and step.kernel and lhs.format == step.rhs.format == E4M3):
        return None
    if lhs.scaling != "dynamic":
        return lhs.scaling
    names: dict[Any, str] = {PER_ROW: "rows", PER_TENSOR: "tensor"}
    return None if lhs.power_of_two else names.get(lhs.block)


def decode_linear_reference(
    weight: packed.PackedWeight,
    x: Tensor,
    bias: Tensor | None,
    calibration: Tensor | None,
    step: Matmul,
    dtype: torch.dtype,
) -> Tensor:
    x = rounded = x.float()
    if step.lhs is not None and step.outlier_threshold is not None:
        large = (x.abs().amax(0) if calibration is None else calibration) >= step.outlier_threshold
        rounded = torch.where(large, x, reference.simulate(x.masked_fill(large, 0), step.lhs))
    elif step.lhs is not None:
        rounded = reference.simulate(x, step.lhs, calibration)
    result = rounded @ packed.dequantize_reference(weight, x.shape[1], torch.float32).t()
    return (result if bias is None else result + bias).to(dtype)


@jit
def _load_input(
    x: tl.tensor,
    column_amax: tl.tensor,
    k: tl.tensor,
    live: tl.tensor,
    width: tl.tensor,
    THRESHOLD: tl.constexpr,
    FIXED: tl.constexpr,
) -> tuple:
    """Return columns `k` of the input in fp32, as the part to quantize and the outlier columns."""
    values = tl.load(x + k, mask=live & (k < width), other=0.0).to(tl.float32)
    outliers = values * 0
    if THRESHOLD > 0:
        if FIXED:
            large = tl.load(column_amax + k, mask=k < width, other=0.0) >= THRESHOLD
        else:
            large = tl.max(_scaling.magnitude(values), 0)[None, :].to(tl.float32, bitcast=True) >= THRESHOLD
        values, outliers = tl.where(large, 0.0, values), tl.where(large, values, 0.0)
    return values, outliers


@jit
def _to_e4m3(values: tl.tensor) -> tl.tensor:
    return _scaling.inf_to_nan(values).to(tl.float8e4nv)


@jit
def fp8pass_decode_linear(
    out: tl.tensor,
    x: tl.tensor,
    calibration: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    row_bytes: tl.tensor,
    row_scales: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    OFFSET: tl.constexpr,
    HAS_FP8: tl.constexpr,
    SCALING: tl.constexpr,
    LARGEST: tl.constexpr,
    REACH: tl.constexpr,
    THRESHOLD: tl.constexpr,
    FIXED: tl.constexpr,
    BIAS: tl.constexpr,
    LIVE: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    # With these scalings the input is rounded and widened again, since the weight's scales change along the sum.
    WIDE: tl.constexpr = SCALING == "none" or (SCALING == "strips" or SCALING == "asymmetric")
    FLOAT: tl.constexpr = out.dtype.element_ty
    DTYPE: tl.constexpr = FLOAT if WIDE else (tl.float8e4nv if FORMAT == "e4m3" else tl.int8)
    SUM: tl.constexpr = tl.int32 if tl.int8 == DTYPE else tl.float32
    SCALED: tl.constexpr = GROUP != 0 or OFFSET
    SWEEP: tl.constexpr = 4096
    token = tl.arange(0, TOKENS)[:, None]
    output = tl.program_id(0).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    n = tl.minimum(output, outputs - 1)[:, None]
    first_scale = n * 0 if BLOCK_ROWS == 0 else n // BLOCK_ROWS * row_scales

    x_scale = tl.full((TOKENS, 1), 1.0, tl.float32)
    inverse, middle = x_scale, x_scale * 0
    if SCALING == "static":
        x_scale *= tl.load(calibration)
        inverse = tl.div_rn(inverse, x_scale)
    elif SCALING == "rows" or (SCALING == "tensor" or SCALING == "asymmetric"):
        # The reduction covers LIVE rows, which may be fewer than the matmul instruction takes.
        row = tl.arange(0, LIVE)[:, None]
        amax = tl.zeros((LIVE, SWEEP // LIVE), tl.int32)
        low, high = tl.full(amax.shape, float("inf"), tl.float32), tl.full(amax.shape, float("-inf"), tl.float32)
        for start in tl.range(0, width, SWEEP // LIVE, loop_unroll_factor=4):
            column = (start + tl.arange(0, SWEEP // LIVE))[None, :]
            seen, _ = _load_input(x + row * width, calibration, column, row < rows, width, THRESHOLD, FIXED)
            amax = tl.maximum(amax, _scaling.magnitude(seen))
            if SCALING == "asymmetric":
                low = tl.minimum(low, tl.where(column < width, seen, float("inf")))
                high = tl.maximum(high, tl.where(column < width, seen, float("-inf")))
        own = (token == tl.arange(0, LIVE)[None, :]) | (SCALING == "tensor")
        largest = tl.max(tl.where(own, tl.max(amax, 1)[None, :], 0), 1)[:, None]
        if SCALING == "asymmetric":
            least = tl.sum(tl.where(own, tl.min(low, 1)[None, :], 0.0), 1)[:, None]
            most = tl.sum(tl.where(own, tl.max(high, 1)[None, :], 0.0), 1)[:, None]
            middle = (least * LARGEST + most * (LARGEST + 1)) / (2 * LARGEST + 1)
            largest = tl.where(largest < 0x7F800000, _scaling.magnitude(most - middle), largest)
        x_scale, inverse = _scaling.exact_scale_and_inverse(largest, REACH)
        if REACH != LARGEST:  # with so few levels ties are common, so this divides exactly as the reference does
            divided = tl.div_rn(largest.to(tl.float32, bitcast=True), tl.full(x_scale.shape, REACH, tl.float32))
            x_scale = tl.where(divided > 2.0**-126, divided + 0 * x_scale, x_scale)

    # The result is computed transposed: only a tensor core's left operand can come from registers.
    total, unquantized = tl.zeros((OUTPUTS, TOKENS), SUM), tl.zeros((OUTPUTS, TOKENS), tl.float32)
    for step in tl.range(0, tl.cdiv(width, BLOCK_K), num_stages=STAGES):
        k = (step * BLOCK_K + tl.arange(0, BLOCK_K))[None, :]
        values, outliers = _load_input(x + token * width, calibration, k, token < rows, width, THRESHOLD, FIXED)
        if SCALING == "strips":
            strips = tl.reshape(values, (TOKENS, BLOCK_K // 128, 128))
            strip_amax = tl.max(_scaling.magnitude(strips), 2)[:, :, None]
            strip_scale, strip_inverse = _scaling.exact_scale_and_inverse(strip_amax, REACH)
            values = tl.reshape(_to_e4m3(strips * strip_inverse).to(tl.float32) * strip_scale, (TOKENS, BLOCK_K))
        elif SCALING == "asymmetric":
            levels = _scaling.nearest_integer((values - middle) * inverse).to(tl.float32)
            values = tl.where(k < width, levels * x_scale + middle, 0.0)
        elif tl.int8 == DTYPE:
            values = values * inverse if REACH == LARGEST else tl.div_rn(values, x_scale + tl.zeros_like(values))
            values = _scaling.nearest_integer(tl.clamp(values, -LARGEST, LARGEST))
        elif SCALING != "none":
            values = _to_e4m3(values * inverse)
        weights = load_weights(
            data + n * row_bytes, row_bytes, scale + first_scale, offset + first_scale, step, row_scales,
            FORMAT, GROUP, SCALED, OFFSET, DTYPE, BLOCK_K, HAS_FP8,
        )  # fmt: skip
        total = tl.dot(weights, tl.trans(values.to(DTYPE)), total, out_dtype=SUM)
        if THRESHOLD > 0:
            unquantized = tl.dot(weights.to(FLOAT), tl.trans(outliers.to(FLOAT)), unquantized)
    result = total.to(tl.float32)
    if not WIDE:
        result = result * tl.trans(x_scale) + unquantized
    if not SCALED:
        result *= tl.load(scale + first_scale).to(tl.float32)
    if BIAS:
        result += tl.load(bias + n).to(tl.float32)
    inside = (token < rows) & (output[None, :] < outputs)
    tl.store(out + token * outputs + output[None, :], tl.trans(result.to(FLOAT)), mask=inside)


def decode_linear(
    weight: packed.PackedWeight,
    x: Any,
    bias: Any,
    calibration: Any,
    step: Matmul,
    dtype: torch.dtype,
    runtime: Runtime = EAGER,
    tile: MatmulConfig | None = None,
) -> Any:
    """Return `x @ weight.T + bias` for at most MOST_TOKENS rows, and a `step` that `input_scaling` knows.

    `calibration` is x's static scale, or with fixed outliers the amax of each of its columns.
    """
    (rows, width), outputs, lhs = x.shape, weight.data.shape[0], step.lhs
    tile = tile or choose_decode_config(rows, max(x.dtype.itemsize, dtype.itemsize), weight.format)
    out = runtime.empty((rows, outputs), dtype, x.device)
    largest = lhs.format.largest if lhs else 0.0
    arguments = {
        "out": out,
        "x": x,
        "calibration": x if calibration is None else calibration,
        "bias": x if bias is None else bias,
        "rows": rows,
        **packed.weight_arguments(weight, width),
        "SCALING": input_scaling(step),
        "LARGEST": largest,
        "REACH": largest + (0.5 if lhs and lhs.levels == "tight" else 0.0),
        "THRESHOLD": float(step.outlier_threshold or 0),
        "FIXED": step.fixed_outliers,
        "BIAS": bias is not None,
        "LIVE": 1 if rows == 1 else tile.tokens,
        "TOKENS": tile.tokens,
        "OUTPUTS": tile.outputs,
        "BLOCK_K": tile.block_k,
        "STAGES": tile.stages,
    }
    runtime.launch(fp8pass_decode_linear, ceil_div(outputs, tile.outputs), tile.warps, arguments)
    return out


@jit
def fp8pass_add_splits(out: tl.tensor, parts: tl.tensor, size: tl.tensor, SPLITS: tl.constexpr) -> None:
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    total = tl.zeros((1024,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + split * size + index, mask=index < size, other=0.0)
    tl.store(out + index, total.to(out.dtype.element_ty), mask=index < size)


def add_splits(parts: Any, dtype: torch.dtype, runtime: Runtime = EAGER) -> Any:
    """Return `parts.sum(0).to(dtype)` for the partial sums of a `packed_matmul` of few tokens."""
    splits, rows, outputs = parts.shape
    out = runtime.empty((rows, outputs), dtype, parts.device)
    arguments = {"out": out, "parts": parts, "size": rows * outputs, "SPLITS": splits}
    runtime.launch(fp8pass_add_splits, ceil_div(rows * outputs, 1024), 4, arguments)
    return out
