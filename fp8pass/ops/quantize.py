"""A tensor and a Cast to Quantized(data, scale)."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8pass.kernels._scaling import cast_reference, scale_reference
from fp8pass.ops.primitives import QUANTIZE_ROWS, TRANSPOSE_CAST
from fp8pass.recipes import Cast


class Quantized(NamedTuple):
    """x ≈ data * scale. The fp32 scale is a column with one entry per row, or has no dimensions."""

    data: Tensor
    scale: Tensor


def quantize(parts: Sequence[Tensor], cast: Cast) -> Quantized:
    """Quantize matrices that have the same rows, laid side by side."""
    dtype = cast.format.dtype
    if cast.per_row:
        return Quantized(*QUANTIZE_ROWS(list(parts), dtype))
    # One scale for the tensor takes two passes whoever writes the kernel, so this is left to Inductor.
    scale = scale_reference(functools.reduce(torch.maximum, [part.abs().amax() for part in parts]), dtype)
    casts = [cast_reference(part.float() * scale.reciprocal(), dtype) for part in parts]
    return Quantized(casts[0] if len(casts) == 1 else torch.cat(casts, dim=1), scale)


def transpose(parts: Sequence[Tensor], factor: Tensor, cast: Cast) -> Tensor:
    """The data of `(part * factor).T` for each part, side by side, with zero columns up to a multiple of 16."""
    return TRANSPOSE_CAST(list(parts), [factor.expand(part.shape[0], 1) for part in parts], cast.format.dtype)
