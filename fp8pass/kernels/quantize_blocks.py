"""Quantize to e4m3 with an exact scale for every 128 columns of one row (a strip) or of 128 rows (a square).

The input may have any strides, so the same pass transposes the operands of a backward matmul.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8pass.formats import BLOCK, E4M3
from fp8pass.kernels._scaling import cast_reference, exact_scale_and_inverse, exact_scale_reference, magnitude
from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.launch import EAGER, Runtime, ceil_div


def scale_shape(x: Tensor, square: bool) -> tuple[Any, Any]:
    """Return the shape of the scales, which are transposed because cuBLAS takes a strip's scales that way."""
    rows, width = x.shape
    return ceil_div(width, BLOCK), ceil_div(rows, BLOCK) if square else rows


def quantize_strips_reference(x: Tensor, square: bool) -> list[Tensor]:
    (rows, width), (across, down), height = x.shape, scale_shape(x, square), BLOCK if square else 1
    padded = F.pad(x.float(), (0, -width % BLOCK, 0, -rows % height))
    blocks = padded.reshape(down, height, across, BLOCK)
    scale = exact_scale_reference(blocks.abs().amax((1, 3), keepdim=True), E4M3.dtype)
    data = cast_reference((blocks * scale.reciprocal()).reshape(padded.shape)[:rows, :width], E4M3.dtype)
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in (data, scale.view(down, across).t())]


@jit
def fp8pass_quantize_strips(
    data: tl.tensor,
    scale: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    SQUARE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:
    across = tl.cdiv(width, COLUMNS)
    band, strip = (tl.program_id(0) // across).to(tl.int64), (tl.program_id(0) % across).to(tl.int64)
    row, column = (band * ROWS + tl.arange(0, ROWS))[:, None], (strip * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (row < rows) & (column < width)
    values = tl.load(x + row * row_stride + column * column_stride, mask=inside, other=0.0).to(tl.float32)
    if SQUARE:
        found, inverse = exact_scale_and_inverse(tl.max(magnitude(values)), LARGEST)
        tl.store(scale + strip * tl.cdiv(rows, ROWS) + band, found)
    else:
        found, inverse = exact_scale_and_inverse(tl.max(magnitude(values), 1)[:, None], LARGEST)
        tl.store(scale + strip * rows + row, found, mask=row < rows)
    tl.store(data + row * width + column, (values * inverse).to(tl.float8e4nv), mask=inside)


def quantize_strips(x: Tensor, square: bool, runtime: Runtime = EAGER) -> list[Tensor]:
    """Return the data and the transposed scales."""
    (rows, width), (height, warps) = x.shape, (BLOCK, 8) if square else (64, 4)
    data = runtime.empty((rows, width), E4M3.dtype, x.device)
    scale = runtime.empty(scale_shape(x, square), torch.float32, x.device)
    arguments = {
        "data": data,
        "scale": scale,
        "x": x,
        "rows": rows,
        "width": width,
        **dict(zip(("row_stride", "column_stride"), x.stride(), strict=True)),
        "SQUARE": square,
        "ROWS": height,
        "COLUMNS": BLOCK,
        "LARGEST": E4M3.largest,
    }
    runtime.launch(fp8pass_quantize_strips, ceil_div(rows, height) * ceil_div(width, BLOCK), warps, arguments)
    return [data, scale]
