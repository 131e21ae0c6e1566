"""Cast a matrix of any strides with given row scales, such as the transposed operand of an int8 backward matmul.

Inductor finds those scales at the speed of a copy, but its own transposing cast takes up to ten times as long.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fp8pass.kernels._scaling import cast_reference, largest, nearest_integer
from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.launch import EAGER, Runtime, ceil_div

_ROWS, _COLUMNS, _WARPS = 128, 64, 4  # as in transpose_cast.py


def cast_strided_reference(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    values = (x.float() * scale.reciprocal()).clamp(-largest(dtype), largest(dtype))
    return cast_reference(values, dtype).clone(memory_format=torch.contiguous_format)


@jit
def fp8pass_cast_strided(
    data: tl.tensor,
    x: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    scale_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    down = tl.cdiv(rows, ROWS)
    row = ((tl.program_id(0) % down).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = ((tl.program_id(0) // down).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (row < rows) & (column < width)
    found = tl.load(scale + row * scale_stride, mask=row < rows, other=1.0)
    values = tl.load(x + row * row_stride + column * column_stride, mask=inside, other=0.0).to(tl.float32)
    values *= tl.div_rn(tl.full(found.shape, 1.0, tl.float32), found)
    if tl.int8 == data.dtype.element_ty:  # the FP8 casts saturate by themselves
        result = tl.minimum(tl.maximum(nearest_integer(values), -127), 127).to(tl.int8)
    else:
        result = values.to(data.dtype.element_ty)
    tl.store(data + row * width + column, result, mask=inside)


def cast_strided(x: Tensor, scale: Tensor, dtype: torch.dtype, runtime: Runtime = EAGER) -> Tensor:
    """Return `x / scale` as contiguous int8 or FP8. `scale` is a column, and NaN for a row that is not finite."""
    rows, width = x.shape
    data = runtime.empty((rows, width), dtype, x.device)
    strides = zip(("row_stride", "column_stride", "scale_stride"), (*x.stride(), scale.stride()[0]), strict=True)
    arguments = {"data": data, "x": x, "scale": scale, "rows": rows, "width": width, **dict(strides)}
    grid = ceil_div(rows, _ROWS) * ceil_div(width, _COLUMNS)
    runtime.launch(fp8pass_cast_strided, grid, _WARPS, {**arguments, "ROWS": _ROWS, "COLUMNS": _COLUMNS})
    return data
