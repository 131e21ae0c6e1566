"""Kernels that read a weight as it is stored, in FP8, int8 or int4: a matmul, and a dequantize for another matmul.

Every tensor that they take is contiguous.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8pass.formats import E4M3, E5M2, INT4, INT8, Matmul
from fp8pass.kernels import reference
from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.launch import EAGER, Runtime, ceil_div
from fp8pass.kernels.matmul.codebooks import OUR_NF4, look_up_reference
from fp8pass.kernels.matmul.configs import MatmulConfig, choose_config, choose_vector_config
from fp8pass.kernels.matmul.prologue import cast_input, constants, find_scales, load_input
from fp8pass.kernels.matmul.unpack import load_weights, times_factors
from fp8pass.kernels.matmul.vector import STRIP, choose, fp8pass_vector_matmul

_FORMATS = {str(format): format for format in (E4M3, E5M2, INT8, INT4)}
MOST_INT32_TERMS = 1 << 17  # of int8 products, before their sum can overflow
MOST_EXTRA_WEIGHTS = 2


class PackedWeight(NamedTuple):
    """A weight as an op takes it. The data is int8 or raw bytes, and a 0 in the block spans that axis."""

    data: Tensor
    scale: Tensor
    offset: Tensor | None
    format: str
    block: Sequence[int]
    factors: Tensor | None = None  # one for each column, and only for a matmul whose input is not quantized


ExtraWeight = tuple[PackedWeight, Tensor | None]  # another weight in the same format, and its bias


def dequantize_reference(weight: PackedWeight, width: int, dtype: torch.dtype) -> Tensor:
    if weight.format == OUR_NF4:
        values = look_up_reference(weight.data, weight.format, torch.float32)[:, :width]
    else:
        values = reference.unpack(weight.data.view(_FORMATS[weight.format].dtype), width)
    block = (weight.block[0] or None, weight.block[1] or None)
    values = reference.decode(values, weight.scale, weight.offset, block)
    return (values if weight.factors is None else values * weight.factors).to(dtype).contiguous()


def packed_matmul_reference(
    weight: PackedWeight,
    x: Tensor,
    x_scale: Tensor | None,
    bias: Tensor | None,
    outliers: Sequence[Tensor],
    dtype: torch.dtype,
    tokens: int,
    splits: int,
    extra_weights: Sequence[ExtraWeight] = (),
) -> Tensor:
    if extra_weights:
        layers = [(weight, bias), *extra_weights]
        return torch.cat([packed_matmul_reference(w, x, x_scale, b, [], dtype, tokens, splits) for w, b in layers], 2)
    with torch.autocast(x.device.type, enabled=False):
        wide = dequantize_reference(weight, x.shape[1], torch.float32)
        result = (x.float() if x_scale is None else x.float() * x_scale) @ wide.t()
        if outliers:
            unquantized, columns, count = outliers
            chosen = columns[: int(count)].long()
            result += unquantized[:, chosen].float() @ wide[:, chosen].t()
    parts = result.new_zeros(splits, *result.shape, dtype=dtype)
    parts[0] = result if bias is None else result + bias
    return parts


@jit
def fp8pass_packed_matmul(
    out: tl.tensor,
    x: tl.tensor,
    x_scale: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,
    data1: tl.tensor,
    scale1: tl.tensor,
    offset1: tl.tensor,
    factors1: tl.tensor,
    bias1: tl.tensor,
    start1: tl.tensor,
    data2: tl.tensor,
    scale2: tl.tensor,
    offset2: tl.tensor,
    factors2: tl.tensor,
    bias2: tl.tensor,
    start2: tl.tensor,
    unquantized: tl.tensor,
    columns: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    row_bytes: tl.tensor,
    row_scales: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    OFFSET: tl.constexpr,
    FACTORS: tl.constexpr,
    HAS_FP8: tl.constexpr,
    X_SCALE: tl.constexpr,
    BIAS: tl.constexpr,
    OUTLIERS: tl.constexpr,
    EXTRA_WEIGHTS: tl.constexpr,
    SCALING: tl.constexpr,
    LARGEST: tl.constexpr,
    REACH: tl.constexpr,
    THRESHOLD: tl.constexpr,
    FIXED: tl.constexpr,
    LIVE: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    PROLOGUE: tl.constexpr = SCALING != "given"  # `x_scale` then holds the calibration, if there is any
    # With these scalings the input is rounded and widened again, since the weight's scales change along the sum.
    WIDE: tl.constexpr = SCALING == "none" or (SCALING == "strips" or SCALING == "asymmetric")
    FLOAT: tl.constexpr = out.dtype.element_ty
    NARROW: tl.constexpr = tl.float8e4nv if FORMAT == "e4m3" else tl.int8
    DTYPE: tl.constexpr = (FLOAT if WIDE else NARROW) if PROLOGUE else x.dtype.element_ty
    SUM: tl.constexpr = tl.int32 if tl.int8 == DTYPE else tl.float32
    SCALED: tl.constexpr = GROUP != 0 or OFFSET
    split, tile = tl.program_id(0) % splits, tl.program_id(0) // splits
    if PROLOGUE:
        token, leftmost = tl.arange(0, TOKENS), tile.to(tl.int64) * OUTPUTS
        scales = find_scales(x, x_scale, rows, width, SCALING, LARGEST, REACH, THRESHOLD, FIXED, LIVE, TOKENS)
    else:  # programs that run together share bands of eight token tiles, which stay in L2
        per_band = 8 * tl.cdiv(outputs, OUTPUTS)
        first = tile // per_band * 8
        height = tl.minimum(tl.cdiv(rows, TOKENS) - first, 8)
        token = (first + tile % per_band % height).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
        leftmost = (tile % per_band // height).to(tl.int64) * OUTPUTS
    output = leftmost + tl.arange(0, OUTPUTS)
    m, n = tl.minimum(token, rows - 1), tl.minimum(output, outputs - 1)[:, None]
    if EXTRA_WEIGHTS:
        which = (leftmost >= start1).to(tl.int32) + (leftmost >= start2).to(tl.int32)
        data, scale = choose(which, data, data1, data2), choose(which, scale, scale1, scale2)
        offset, bias = choose(which, offset, offset1, offset2), choose(which, bias, bias1, bias2)
        if FACTORS:
            factors = choose(which, factors, factors1, factors2)
        n -= choose(which, start1 * 0, start1, start2)
    first_scale = n * 0 if BLOCK_ROWS == 0 else n // BLOCK_ROWS * row_scales

    # The result is computed transposed: only a tensor core's left operand can come from registers.
    total, outlier_total = tl.zeros((OUTPUTS, TOKENS), SUM), tl.zeros((OUTPUTS, TOKENS), tl.float32)
    steps = tl.cdiv(width, BLOCK_K)
    for step in tl.range(steps * split // splits, steps * (split + 1) // splits, num_stages=STAGES):
        k = (step * BLOCK_K + tl.arange(0, BLOCK_K))[None, :]
        row, live = x + token[:, None] * width, token[:, None] < rows
        if PROLOGUE:
            values, outliers = load_input(row, x_scale, k, live, width, THRESHOLD, FIXED)
            values = cast_input(values, k < width, scales, SCALING, LARGEST, REACH, DTYPE)
        else:
            values = tl.load(row + k, mask=live & (k < width), other=0.0)
        weights = load_weights(
            data + n * row_bytes, row_bytes, scale + first_scale, offset + first_scale, step, row_scales,
            FORMAT, GROUP, SCALED, OFFSET, DTYPE, BLOCK_K, HAS_FP8,
        )  # fmt: skip
        if FACTORS:
            if tl.float16 != DTYPE:  # the input's tile is the smaller one, but in fp16 it could overflow
                # For these tiles, factors that are loaded as one row would get a layout that reads x value by value.
                AS_TILE: tl.constexpr = FORMAT == "int4" and not PROLOGUE and (TOKENS == 32 or TOKENS == 64)
                values = times_factors(values, factors, tl.broadcast_to(k, values.shape) if AS_TILE else k, width)
            else:
                weights = times_factors(weights, factors, k, width)
        total = tl.dot(weights, tl.trans(values), total, out_dtype=SUM)
        if THRESHOLD > 0:
            outlier_total = tl.dot(weights.to(FLOAT), tl.trans(outliers.to(FLOAT)), outlier_total)
    result = total.to(tl.float32)
    if PROLOGUE:
        if not WIDE:
            result = result * tl.trans(scales[0]) + outlier_total
    elif X_SCALE:
        result *= tl.load(x_scale + m)[None, :]
    if OUTLIERS:
        found = tl.where(split == 0, tl.load(count), 0)
        for start in tl.range(0, found, 16, num_stages=1):
            lane = (start + tl.arange(0, 16))[None, :]
            column = tl.load(columns + lane, mask=lane < found, other=0)
            large = tl.load(unquantized + m[:, None] * width + column, mask=lane < found, other=0)
            theirs = tl.load(data + n * row_bytes + column).to(large.dtype)
            result = tl.dot(theirs, tl.trans(large), result)
    if not SCALED:
        result *= tl.load(scale + first_scale).to(tl.float32)
    if BIAS:
        result += tl.where(split == 0, tl.load(bias + n).to(tl.float32), 0.0)
    address = out + (split.to(tl.int64) * rows + token[:, None]) * outputs + output[None, :]
    inside = (token[:, None] < rows) & (output[None, :] < outputs)
    tl.store(address, tl.trans(result.to(FLOAT)), mask=inside)


@jit
def fp8pass_widen(
    out: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    factors: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    row_bytes: tl.tensor,
    row_scales: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    OFFSET: tl.constexpr,
    FACTORS: tl.constexpr,
    HAS_FP8: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    steps = tl.cdiv(width, BLOCK_K)
    step = tl.program_id(0) % steps
    output = ((tl.program_id(0) // steps).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS))[:, None]
    n = tl.minimum(output, outputs - 1)
    first_scale = n * 0 if BLOCK_ROWS == 0 else n // BLOCK_ROWS * row_scales
    weights = load_weights(
        data + n * row_bytes, row_bytes, scale + first_scale, offset + first_scale, step, row_scales,
        FORMAT, GROUP, True, OFFSET, tl.float32 if FACTORS else out.dtype.element_ty, BLOCK_K, HAS_FP8,
    )  # fmt: skip
    k = (step * BLOCK_K + tl.arange(0, BLOCK_K))[None, :]
    if FACTORS:
        weights = times_factors(weights, factors, k, width).to(out.dtype.element_ty)
    tl.store(out + output * width + k, weights, mask=(output < outputs) & (k < width))


def has_e4m3(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


def _pointers(weight: PackedWeight) -> dict[str, Any]:
    """Triton needs a pointer for every argument, so `data` stands for a missing offset or factors. It is not read.

    Passing the scale there instead would cost the host a dtype view at each launch.
    """
    return {
        "data": weight.data,
        "scale": weight.scale,
        "offset": weight.data if weight.offset is None else weight.offset,
        "factors": weight.data if weight.factors is None else weight.factors,
    }


def _weight_arguments(weight: PackedWeight, width: Any) -> dict[str, Any]:
    return {
        **_pointers(weight),
        "outputs": weight.data.shape[0],
        "width": width,
        "row_bytes": weight.data.shape[1],
        "row_scales": weight.scale.shape[1] if weight.scale.shape else 1,
        "FORMAT": weight.format,
        "BLOCK_ROWS": weight.block[0],
        "GROUP": weight.block[1],
        "OFFSET": weight.offset is not None,
        "FACTORS": weight.factors is not None,
        "HAS_FP8": has_e4m3(weight.data.device),
    }


def _extra_arguments(
    weight: PackedWeight, x: Tensor, bias: Tensor | None, extra_weights: Sequence[ExtraWeight]
) -> dict[str, Any]:
    """Return the bias, the weights that follow the first, and the number of outputs of them all."""
    outputs = weight.data.shape[0]
    others: dict[str, Any] = {"bias": x if bias is None else bias, "BIAS": bias is not None}
    # The kernel chooses among the three weights' pointers only if there are extra ones. Their types must then agree.
    unread = weight if extra_weights else weight._replace(scale=weight.data, offset=None, factors=None)
    for index in range(MOST_EXTRA_WEIGHTS):
        other, other_bias = extra_weights[index] if index < len(extra_weights) else (unread, bias)
        pointers = {**_pointers(other), "bias": x if other_bias is None else other_bias, "start": outputs}
        others |= {f"{name}{index + 1}": value for name, value in pointers.items()}
        outputs += other.data.shape[0] if index < len(extra_weights) else 0
    return {**others, "outputs": outputs, "EXTRA_WEIGHTS": bool(extra_weights)}


def dequantize(weight: PackedWeight, width: int, dtype: torch.dtype, runtime: Runtime = EAGER) -> Tensor:
    outputs, rows, block_k = weight.data.shape[0], 8, 512
    out = runtime.empty((outputs, width), dtype, weight.data.device)
    arguments = {"out": out, **_weight_arguments(weight, width), "OUTPUTS": rows, "BLOCK_K": block_k}
    runtime.launch(fp8pass_widen, ceil_div(outputs, rows) * ceil_div(width, block_k), 4, arguments)
    return out


def packed_matmul(
    weight: PackedWeight,
    x: Tensor,
    x_scale: Tensor | None,
    bias: Tensor | None,
    outliers: Sequence[Tensor],
    dtype: torch.dtype,
    tokens: int,
    splits: int,
    runtime: Runtime = EAGER,
    extra_weights: Sequence[ExtraWeight] = (),
) -> Tensor:
    """Return `splits` partial sums of `x @ weight.T + bias`. `x` is in floats, or in 8 bits with a column of scales.

    `outliers` is empty, or holds the unquantized x, the indices of the columns left out of x, and their count.
    The results of `extra_weights` follow on the right. Every weight but the last must then fill its tiles.
    With `tokens` of 1, x is one row of floats, there is one sum, and the weight is one that `vector.covers`.
    """
    outputs = weight.data.shape[0] + sum(other.data.shape[0] for other, _ in extra_weights)
    out = runtime.empty((splits, x.shape[0], outputs), dtype, x.device)
    stored = [weight.data, *(other.data for other, _ in extra_weights)]
    if tokens == 1 and not any(isinstance(data, Tensor) and data.storage_offset() % 4 for data in stored):
        launch_vector(runtime, choose_vector_config(int(outputs), int(x.shape[1])), out, weight, x, bias, extra_weights)
    else:
        tile = choose_config(max(tokens, 8), x.dtype, weight.format)
        launch(runtime, tile, out, weight, x, x_scale, bias, outliers, splits, extra_weights)
    return out


def launch_vector(
    runtime: Runtime,
    tile: MatmulConfig,
    out: Tensor,
    weight: PackedWeight,
    x: Tensor,
    bias: Tensor | None,
    extra_weights: Sequence[ExtraWeight] = (),
) -> None:
    """Fill `out` for one token. The kernel reads the weights in words, so they must start on a multiple of 4 bytes."""
    width, others = int(x.shape[1]), _extra_arguments(weight, x, bias, extra_weights)
    outputs = int(others["outputs"])
    arguments = {
        "out": out,
        "x": x,
        **_pointers(weight),
        **others,
        "WIDTH": width,
        "GROUP": weight.block[1] or width,
        "OFFSET": weight.offset is not None,
        "FACTORS": weight.factors is not None,
        "RAGGED": outputs % tile.outputs != 0,
        "OUTPUTS": tile.outputs,
        "THREADS": tile.block_k // STRIP,
    }
    runtime.launch(fp8pass_vector_matmul, ceil_div(outputs, tile.outputs), tile.warps, arguments)


def launch(
    runtime: Runtime,
    tile: MatmulConfig,
    out: Tensor,
    weight: PackedWeight,
    x: Tensor,
    x_scale: Tensor | None,
    bias: Tensor | None,
    outliers: Sequence[Tensor] = (),
    splits: int = 1,
    extra_weights: Sequence[ExtraWeight] = (),
    quantizing: Matmul | None = None,
) -> None:
    """Fill `out` as `packed_matmul` describes. With `quantizing`, the kernel casts `x` for that matmul itself."""
    rows, width = x.shape
    others = _extra_arguments(weight, x, bias, extra_weights)
    arguments = {
        "out": out,
        "x": x,
        "x_scale": x if x_scale is None else x_scale,
        **dict(zip(("unquantized", "columns", "count"), outliers or (x, x, x), strict=True)),
        "splits": splits,
        "rows": rows,
        **_weight_arguments(weight, width),
        **others,
        "X_SCALE": x_scale is not None,
        "OUTLIERS": bool(outliers),
        **constants(quantizing, 1 if quantizing and rows == 1 else tile.tokens),
        "TOKENS": tile.tokens,
        "OUTPUTS": tile.outputs,
        "BLOCK_K": tile.block_k,
        "STAGES": tile.stages,
    }
    grid = splits * ceil_div(rows, tile.tokens) * ceil_div(others["outputs"], tile.outputs)
    runtime.launch(fp8pass_packed_matmul, grid, tile.warps, arguments)
