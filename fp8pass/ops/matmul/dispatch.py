"""The one place that chooses a matmul's kernel, and the table by which the passes recognise one.

`matmul` takes two quantized operands. `multiply` takes a plain input and a stored weight, and quantizes the input.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8pass._torch import dynamo
from fp8pass._torch.tensors import GROUPED_MM, SCALED_MM, size_hint, static_size, statically_known_true
from fp8pass.formats import E4M3, PER_TENSOR, Cast, Matmul
from fp8pass.kernels import reference
from fp8pass.kernels.launch import ceil_div, next_power_of_two
from fp8pass.kernels.matmul import configs, packed
from fp8pass.kernels.transpose_cast import ALIGNMENT
from fp8pass.ops import support
from fp8pass.ops.experts.grouped_matmul import GROUPED_MATMUL
from fp8pass.ops.experts.primitives import EXPERT_MATMUL
from fp8pass.ops.library import DEQUANTIZE, DEQUANTIZE_REFERENCE, PACKED_MATMUL
from fp8pass.ops.linear.low_rank import ADAPTED_MATMUL
from fp8pass.ops.matmul.block_matmul import BLOCK_MATMUL
from fp8pass.ops.matmul.scaled_mm import scaled_matmul
from fp8pass.ops.quantize import Quantized, quantize_matrix

FEW_TOKENS = 128  # up to here a matmul's time goes on reading the weight
DECODED_TOKENS = 32  # up to here our matmul reads it faster than cuBLAS's FP8 ones


class MatmulOp(NamedTuple):
    """The positions of an op's operands among its arguments. `rhs` is the weight, where there is one."""

    lhs: int
    rhs: int
    offsets: int | None = None


# A matmul that is missing here loses FP8 activations, selective checkpointing and the rule for sharded weights.
MATMUL_OPS = {
    SCALED_MM: MatmulOp(0, 1),
    ADAPTED_MATMUL: MatmulOp(0, 1),
    BLOCK_MATMUL: MatmulOp(0, 2),
    GROUPED_MATMUL: MatmulOp(0, 1, offsets=4),
    EXPERT_MATMUL: MatmulOp(0, 2, offsets=7),
    PACKED_MATMUL: MatmulOp(5, 0),
}


def plain_calls(op: Any, args: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Return the ATen calls, each an op and its arguments, that a call of one of MATMUL_OPS may have replaced."""
    if op not in MATMUL_OPS:
        return []
    lhs, rhs, offsets = MATMUL_OPS[op]
    a, b = args[lhs], args[rhs]
    if offsets is not None:
        return [(GROUPED_MM, a, b, args[offsets])]
    return [(torch.ops.aten.mm.default, a, b), (torch.ops.aten.addmm.default, b, a, b)]


def matmul(
    a: Quantized,
    b: Quantized,
    step: Matmul,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    offsets: Tensor | None = None,
) -> Tensor:
    """Return `a @ b.T + bias` for FP8 operands of shapes (M, K) and (N, K), which are contiguous along K.

    With `offsets` it is one matmul per expert, with the shapes that `grouped_matmul` describes and no bias.
    """
    if offsets is not None:
        return GROUPED_MATMUL(a.data, b.data, a.scale, b.scale, offsets, step.fast_accumulation).to(dtype)
    if step.kernel == "fp8_block":
        result = BLOCK_MATMUL(a.data, a.scale.t().contiguous(), b.data, b.scale, step.rhs.block[0] != 1, dtype)
        return result if bias is None else (result + bias).to(dtype)
    return scaled_matmul(a, b, dtype, step.fast_accumulation, bias)


def as_stored(w: Quantized, cast: Cast) -> packed.PackedWeight:
    offset = None if w.offset is None else w.offset.contiguous()
    block = [size or 0 for size in cast.block]
    data = w.data.view(torch.uint8) if cast.format.is_fp8 else w.data
    return packed.PackedWeight(data.contiguous(), w.scale.contiguous(), offset, str(cast.format), block)


def dequantize(w: Quantized, cast: Cast, width: Any, dtype: torch.dtype, stage: str = "forward") -> Tensor:
    op = DEQUANTIZE_REFERENCE if support.describe(w.data.device).why_no_kernels else DEQUANTIZE
    return op(*as_stored(w, cast), stage, width, dtype)


def at_most(rows: Any, limit: int) -> bool:
    """Whether a token count is within a limit. For a dynamic count this is a guard, the only one that these ops add.

    An exported program, or a range given to mark_dynamic, promises one graph for all counts. There the answer is no
    unless the whole range is within the limit.
    """
    if statically_known_true(rows <= limit):
        return True
    if static_size(rows) is not None or size_hint(rows) is None or torch.compiler.is_exporting():
        return False
    return dynamo.is_compiling_a_frame() and dynamo.may_guard_on_sizes() and bool(rows <= limit)


def divide_work(x: Tensor, outputs: int, format: str, few: bool) -> tuple[int, int]:
    """Return the tokens per tile and the number of partial sums for a PACKED_MATMUL of `x`."""
    (rows, width), tokens, splits = x.shape, 128, 1
    if few:
        tokens = min(64 if x.dtype.itemsize == 1 else 128, max(8, next_power_of_two(static_size(rows) or 32)))
        splits = configs.count_splits(configs.choose_config(tokens, x.dtype, format), outputs, size_hint(width))
    if x.dtype == torch.int8:
        splits = max(splits, int(ceil_div(width, packed.MOST_INT32_TERMS)))
    return tokens, splits


def _packed_matmul(
    x: Tensor,
    x_scale: Tensor | None,
    w: Quantized,
    cast: Cast,
    dtype: torch.dtype,
    bias: Tensor | None,
    outliers: Sequence[Tensor] = (),
) -> Tensor:
    rows = x.shape[0]
    tokens, splits = divide_work(x, int(w.data.shape[0]), str(cast.format), at_most(rows, FEW_TOKENS))
    x_scale, bias = (None if tensor is None else tensor.contiguous() for tensor in (x_scale, bias))
    partial = dtype if splits == 1 else torch.float32
    operands = (*as_stored(w, cast), x.contiguous(), x_scale, bias, list(outliers))
    parts = PACKED_MATMUL(*operands, partial, tokens, splits, [])
    # Inductor adds up to seven terms inside the next kernel, and more in one of their own.
    if splits == configs.MOST_SPLITS:
        parts = parts.unflatten(0, (2, -1)).sum(1)
    return parts.view(rows, parts.shape[2]) if splits == 1 else parts.sum(0).to(dtype)


def _weight_only(x: Tensor, w: Quantized, cast: Cast, bias: Tensor | None) -> Tensor:
    if not support.describe(x.device).why_no_kernels and at_most(x.shape[0], FEW_TOKENS):
        return _packed_matmul(x, None, w, cast, x.dtype, bias)
    return F.linear(x, dequantize(w, cast, x.shape[1], x.dtype), None if bias is None else bias.to(x.dtype))


def _int8(
    x: Tensor, w: Quantized, step: Matmul, dtype: torch.dtype, bias: Tensor | None, column_amax: Tensor | None
) -> Tensor:
    assert step.lhs is not None
    outliers = []
    if step.outlier_threshold is not None:
        # The host never learns how many outliers there are: the kernel reads their count, and a list of them.
        large = (x.abs().amax(0) if column_amax is None else column_amax) >= step.outlier_threshold
        ranks = large.cumsum(0)
        columns = torch.searchsorted(ranks, torch.arange(1, x.shape[1] + 1, device=x.device), out_int32=True)
        outliers = [x.to(dtype).contiguous(), columns, large.sum(0, keepdim=True, dtype=torch.int32)]
        x = x.masked_fill(large, 0)
    data, scale, _ = quantize_matrix(x, step.lhs)
    return _packed_matmul(data, scale.expand(x.shape[0], 1), w, step.rhs, dtype, bias, outliers)


def _fp8(x: Quantized, w: Quantized, step: Matmul, dtype: torch.dtype, bias: Tensor | None) -> Tensor:
    rows = x.data.shape[0]
    if step.fast_accumulation and all(cast.format == E4M3 for cast in step.casts) and at_most(rows, DECODED_TOKENS):
        return _packed_matmul(x.data, x.scale.expand(rows, 1), w, step.rhs, dtype, bias)
    # For few tokens the row-wise kernel takes a quarter longer than the per-tensor one.
    after = any(cast.block != PER_TENSOR for cast in step.casts) and statically_known_true(rows <= FEW_TOKENS)
    return scaled_matmul(x, w, dtype, step.fast_accumulation, bias, after)


def multiply(
    x: Tensor,
    w: Quantized,
    step: Matmul,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    calibration: Tensor | None = None,
) -> Tensor:
    """x @ w.T + bias. `calibration` is x's static scale, or with fixed outliers the amax of each of its columns."""
    lhs, kernel, device = step.lhs, step.kernel, support.describe(x.device)
    if lhs is None or (device.why_no_fp8 if lhs.format.is_fp8 else device.why_no_kernels):
        return _weight_only(x.to(dtype), w, step.rhs, bias)
    if kernel == "int8":
        return _int8(x, w, step, dtype, bias, calibration)
    if kernel == "fp8" and all(statically_known_true(size % ALIGNMENT == 0) for size in w.data.shape):
        return _fp8(quantize_matrix(x, lhs, calibration), w, step, dtype, bias)
    if kernel == "fp8_block" and not device.why_no_block_matmul and not at_most(x.shape[0], DECODED_TOKENS):
        return matmul(quantize_matrix(x, lhs), w, step, dtype, bias)
    return _weight_only(reference.simulate(x, lhs, calibration).to(dtype), w, step.rhs, bias)
