"""The ops that find scales and cast, and the functions that choose among them for a Cast."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8pass._torch.tensors import count_rows, static_size, statically_known_true
from fp8pass.formats import ALIGNMENT, E4M3, INT8, Cast
from fp8pass.kernels import (
    cast_strided,
    column_sums,
    common_scale,
    quantize_blocks,
    quantize_rows,
    reference,
    transpose_cast,
    wgrad_scales,
)
from fp8pass.kernels._scaling import cast_reference, scale_reference
from fp8pass.kernels.codegen.program import Program, decode
from fp8pass.ops.library import define
from fp8pass.recipes import SQUARE, STRIP


class Quantized(NamedTuple):
    """x ≈ data * scale + offset. A scale has one entry per block, such as a row, and no dimensions for the tensor."""

    data: Tensor
    scale: Tensor
    offset: Tensor | None = None


def _decoding(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda program, *args: function(decode(program), *args)


def _fake_rows(program: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
    specs = quantize_rows.output_specs(program, program.rows(inputs))
    return [inputs[0].new_empty(shape, dtype=dtype) for shape, dtype in specs]


def _fake_transposed(like: Tensor, heights: Iterable[Any], width: int, dtype: torch.dtype) -> Tensor:
    return like.new_empty((width, sum(map(transpose_cast.count_aligned_units, heights)) * ALIGNMENT), dtype=dtype)


def _fake_fused_transpose(program: Program, inputs: Sequence[Tensor]) -> Tensor:
    (output,) = program.outputs
    return _fake_transposed(inputs[0], [program.rows(inputs)], program.width(output), output.dtype)


QUANTIZE_ROWS = define(
    "quantize_rows(Tensor[] parts, ScalarType dtype) -> Tensor[]",
    quantize_rows.quantize_rows_reference,
    quantize_rows.quantize_rows,
    lambda parts, dtype: _fake_rows(quantize_rows.quantize_program(parts, dtype), parts),
)
QUANTIZE_ROWS_EXACT = define(
    "quantize_rows_exact(Tensor[] parts, ScalarType dtype) -> Tensor[]",
    functools.partial(quantize_rows.quantize_rows_reference, exact=True),
    functools.partial(quantize_rows.quantize_rows, exact=True),
    lambda parts, dtype: _fake_rows(quantize_rows.quantize_program(parts, dtype), parts),
)
QUANTIZE_STRIPS = define(
    "quantize_strips(Tensor x, bool square) -> Tensor[]",
    quantize_blocks.quantize_strips_reference,
    quantize_blocks.quantize_strips,
    lambda x, square: [
        x.new_empty(x.shape, dtype=E4M3.dtype),
        x.new_empty(quantize_blocks.scale_shape(x, square), dtype=torch.float32),
    ],
)
CAST_STRIDED = define(
    "cast_strided(Tensor x, Tensor scale, ScalarType dtype) -> Tensor",
    cast_strided.cast_strided_reference,
    cast_strided.cast_strided,
    lambda x, scale, dtype: x.new_empty(x.shape, dtype=dtype),
)
TRANSPOSE_CAST = define(
    "transpose_cast(Tensor[] parts, Tensor[] factors, ScalarType dtype) -> Tensor",
    transpose_cast.transpose_cast_reference,
    transpose_cast.transpose_cast,
    lambda parts, factors, dtype: _fake_transposed(parts[0], map(count_rows, parts), int(parts[0].shape[-1]), dtype),
)
BALANCE = define(
    "balance(Tensor g_scale, Tensor x_scale) -> Tensor[]",
    wgrad_scales.balance_reference,
    wgrad_scales.balance,
    lambda g_scale, x_scale: [g_scale.new_empty(shape) for shape in wgrad_scales.balance_shapes(g_scale)],
)
COMMON_SCALE = define(
    "common_scale(Tensor[] scales, int length) -> Tensor[]",
    common_scale.common_scale_reference,
    common_scale.common_scale,
    lambda scales, length: [scales[0].new_empty(1), scales[0].new_empty((length, 1))],
)
# The quantizes and the cast again, with their producers folded in as an encoded Program.
FUSED_ROWS = define(
    "fused_rows(str program, Tensor[] inputs) -> Tensor[]",
    _decoding(quantize_rows.run_rows_reference),
    _decoding(quantize_rows.run_rows),
    _decoding(_fake_rows),
)
FUSED_TRANSPOSE = define(
    "fused_transpose(str program, Tensor[] inputs) -> Tensor",
    _decoding(transpose_cast.run_transposed_reference),
    _decoding(transpose_cast.run_transposed),
    _decoding(_fake_fused_transpose),
)
ADD_PARTIALS = define(
    "add_partials(Tensor[] partials, ScalarType dtype) -> Tensor[]",
    column_sums.add_partials_reference,
    column_sums.add_partials,
    lambda partials, dtype: [partial.new_empty(partial.shape[1], dtype=dtype) for partial in partials],
    torch.Tag.needs_contiguous_strides,
)


def _quantize_each(matrices: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    return [part for x, dtype in zip(matrices, dtypes, strict=True) for part in QUANTIZE_ROWS([x], dtype)]


# The partitioner may move any node that the forward does not need into the backward. So until it has run, the quantize
# of an activation and those of its inputs are one op, which a later pass takes apart.
QUANTIZE_EACH = define(
    "quantize_each(Tensor[] matrices, ScalarType[] dtypes) -> Tensor[]", _quantize_each, fake=_quantize_each
)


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
    """Quantize a matrix under any Cast, with a given scale if there is one. Integers are not packed."""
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
    """Return the FP8 data of each `(part * factor).T`, side by side, with zero columns up to a multiple of 16."""
    return TRANSPOSE_CAST(list(parts), [factor.expand(part.shape[0], 1) for part in parts], cast.format.dtype)
