"""The transforms of a weight's columns that `Cast.columns` names.

A layer computes `x @ W.T`. It stores `to_stored(W)`, and multiplies that by `transform_input(x)`, which gives the same
product. `columns` is one vector along the inputs: a factor for each, or for "reordered" their order.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fp8pass.formats import Columns, Matmul
from fp8pass.kernels.launch import ceil_div
from fp8pass.ptq.feedback import damped_diagonal

RUN = 64  # the columns that a rotation mixes; stored weights depend on it
_SAMPLED_ROWS = 512  # enough to know each column's size to within a few percent
_MOST_FACTOR = 16.0  # the FP8 expansion has room for factors that lie 256 apart


def dtype_of(kind: Columns) -> torch.dtype:
    return torch.int32 if kind == "reordered" else torch.bfloat16


def _rotated(x: Tensor) -> Tensor:
    """Multiply each whole run of the last axis by the orthonormal Hadamard matrix, which is its own inverse."""
    whole = x.shape[-1] // RUN * RUN
    runs = x[..., :whole].unflatten(-1, (whole // RUN, RUN))
    for _ in range(RUN.bit_length() - 1):
        even, odd = runs[..., 0::2], runs[..., 1::2]
        runs = torch.cat([even + odd, even - odd], -1)
    return torch.cat([runs.flatten(-2) * RUN**-0.5, x[..., whole:]], -1)


def transform_input(x: Tensor, kind: Columns, columns: Tensor | None) -> Tensor:
    if columns is None:
        return x
    if kind == "reordered":
        return x.index_select(-1, columns)
    scaled = x * columns.float()  # it stays in fp32, so that an input is rounded only by its cast
    return _rotated(scaled) if kind == "rotated" else scaled


def transform_of(step: Matmul) -> Columns | None:
    """Return what must be done to a layer's input first. A weight-only matmul applies plain factors itself."""
    kind = step.rhs.columns
    return None if kind == "plain" or (kind == "balanced" and step.lhs is None) else kind


def for_matmul(x: Tensor, transform: Columns | None, columns: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return the input and the factors for `fp8pass::frozen_linear`. `transform` comes from `transform_of`."""
    return (x, columns) if transform is None else (transform_input(x, transform, columns), None)


def to_stored(matrix: Tensor, kind: Columns, columns: Tensor | None) -> Tensor:
    inverse = columns if columns is None or kind == "reordered" else columns.float().reciprocal()
    return transform_input(matrix, kind, inverse)


def from_stored(matrix: Tensor, kind: Columns, columns: Tensor | None) -> Tensor:
    if columns is None:
        return matrix
    if kind == "reordered":
        return matrix.index_select(-1, columns.argsort())
    return (_rotated(matrix) if kind == "rotated" else matrix) * columns


def stored_moment(moment: Tensor, kind: Columns, columns: Tensor | None) -> Tensor:
    """Turn the sum of `x.T @ x` into that of the transformed inputs, in place and a slab at a time."""
    for side in (moment, moment.T) if columns is not None else ():
        for slab in side.split(1024):
            slab.copy_(transform_input(slab, kind, columns))
    return moment


def unchanged(kind: Columns, width: int, device: torch.device) -> Tensor:
    """Return the `columns` that scale and move nothing."""
    make = torch.arange if kind == "reordered" else torch.ones
    return make(width, dtype=dtype_of(kind), device=device)


def choose(matrix: Tensor, kind: Columns, device: torch.device, moment: Tensor | None = None) -> Tensor:
    """Return the `columns` for a matrix of (outputs, inputs). `moment` is the sum of `x.T @ x`, if there is data.

    A column's rounding error is in proportion to its factor. Small columns tend to meet large inputs, so with no data
    each factor is its column's size against the median's, after rows and columns have been evened out in turn. Large
    columns do not reliably meet small inputs, so no factor exceeds 1. That takes GPT-2's KL divergence from 1.5 times
    that of plain columns to 0.9. With data, the root of a column's size over its input's gives the least error.
    """
    if kind == "reordered":
        return unchanged(kind, matrix.shape[1], device)
    sample = matrix[:: ceil_div(len(matrix), _SAMPLED_ROWS)].to(device).float().square().nan_to_num_(0.0, 0.0)
    squares = sample.new_ones(sample.shape[1])
    for _ in range(4):
        rows = (sample / squares).mean(1, keepdim=True).clamp(min=1e-30)
        squares = (sample / rows).mean(0).clamp(min=1e-12)
    if moment is not None:
        squares = (squares / damped_diagonal(moment)).sqrt()
    factors = (squares / squares.median()).sqrt().nan_to_num(1.0)
    return factors.clamp(1 / _MOST_FACTOR, 1 if moment is None else _MOST_FACTOR).bfloat16()
