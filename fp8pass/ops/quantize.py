"""A tensor and a Cast to Quantized(data, scale)."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8pass._torch.tensors import static_size, statically_known_true
from fp8pass.formats import INT8, Cast
from fp8pass.kernels import reference
from fp8pass.kernels._scaling import cast_reference, scale_reference
from fp8pass.ops.library import CAST_STRIDED, QUANTIZE_ROWS, QUANTIZE_ROWS_EXACT, QUANTIZE_STRIPS, TRANSPOSE_CAST
from fp8pass.recipes import SQUARE, STRIP


class Quantized(NamedTuple):
    """x ≈ data * scale + offset. A scale has one entry per block, such as a row, and no dimensions for the tensor."""

    data: Tensor
    scale: Tensor
    offset: Tensor | None = None


def quantize(parts: Sequence[Tensor], cast: Cast) -> Quantized:
    """Quantize matrices that have the same rows, laid side by side, to FP8 by rows or as a tensor."""
    dtype = cast.format.dtype
    if cast.per_row:
        return Quantized(*QUANTIZE_ROWS(list(parts), dtype))
    # One scale for the tensor takes two passes whoever writes the kernel, so this is left to Inductor.
    scale = scale_reference(functools.reduce(torch.maximum, [part.abs().amax() for part in parts]), dtype)
    casts = [cast_reference(part.float() * scale.reciprocal(), dtype) for part in parts]
    return Quantized(casts[0] if len(casts) == 1 else torch.cat(casts, dim=1), scale)


def quantize_matrix(x: Tensor, cast: Cast, scale: Tensor | None = None) -> Quantized:
    """Under any Cast, and with a given scale if there is one. Integers are not packed."""
    has_kernel = cast.per_row and cast.levels == "symmetric" and (cast.format.is_fp8 or cast.format == INT8)
    if has_kernel and statically_known_true(x.stride(1) == 1) and static_size(x.shape[1]) is not None:
        return Quantized(*(QUANTIZE_ROWS if cast.power_of_two else QUANTIZE_ROWS_EXACT)([x], cast.format.dtype))
    if has_kernel:
        scale = reference.scale_for(x.abs().amax(1, keepdim=True), cast)
        return Quantized(CAST_STRIDED(x, scale, cast.format.dtype), scale)
    if cast in (STRIP, SQUARE):
        data, transposed = QUANTIZE_STRIPS(x, cast == SQUARE)
        return Quantized(data, transposed.t())
    scale, offset = reference.find_scales(x, cast) if scale is None else (scale, None)
    return Quantized(reference.encode(x, scale, offset, cast), scale, offset)


def transpose(parts: Sequence[Tensor], factor: Tensor, cast: Cast) -> Tensor:
    """The data of `(part * factor).T` for each part, side by side, with zero columns up to a multiple of 16."""
    return TRANSPOSE_CAST(list(parts), [factor.expand(part.shape[0], 1) for part in parts], cast.format.dtype)
