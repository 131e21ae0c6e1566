"""An input by an operand that is already quantized, under any Matmul, with the kernel that suits the token count."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8pass._torch.tensors import constant, current_value, known
from fp8pass.formats import E4M3, PER_TENSOR, Cast, Matmul
from fp8pass.kernels import reference
from fp8pass.kernels.launch import ceil_div, next_power_of_two
from fp8pass.kernels.matmul import configs, packed
from fp8pass.kernels.transpose_cast import ALIGNMENT
from fp8pass.ops.block_matmul import BLOCK_MATMUL, why_no_block_matmul
from fp8pass.ops.library import PACKED_MATMUL, WIDEN, WIDEN_SLOWLY
from fp8pass.ops.quantize import Quantized, quantize_matrix
from fp8pass.ops.scaled_mm import matmul, why_no_kernels, why_unsupported

FEW_TOKENS = 128  # up to here a matmul's time goes on reading the weight
DECODED_TOKENS = 32  # up to here our matmul reads it faster than cuBLAS's FP8 ones


def _as_stored(w: Quantized, cast: Cast) -> packed.Weight:
    offset = None if w.offset is None else w.offset.contiguous()
    block = [size or 0 for size in cast.block]
    data = w.data.view(torch.uint8) if cast.format.is_fp8 else w.data
    return packed.Weight(data.contiguous(), w.scale.contiguous(), offset, str(cast.format), block)


def widen(w: Quantized, cast: Cast, width: Any, dtype: torch.dtype, stage: str = "forward") -> Tensor:
    op = WIDEN_SLOWLY if why_no_kernels(w.data.device) else WIDEN
    return op(*_as_stored(w, cast), stage, width, dtype)


def _is_few(rows: Any) -> bool:
    """With dynamic shapes this is a guard, the only one that these ops add on the token count."""
    return current_value(rows) is not None and bool(rows <= FEW_TOKENS)


def _packed_matmul(
    x: Tensor,
    x_scale: Tensor | None,
    w: Quantized,
    cast: Cast,
    dtype: torch.dtype,
    bias: Tensor | None,
    outliers: Sequence[Tensor] = (),
) -> Tensor:
    (rows, width), tokens, splits = x.shape, 128, 1
    if _is_few(rows):
        tokens = min(64 if x.dtype.itemsize == 1 else 128, max(8, next_power_of_two(constant(rows) or 32)))
        tile = configs.choose_tile(tokens, x.dtype, str(cast.format))
        splits = configs.count_splits(tile, int(w.data.shape[0]), current_value(width))
    if x.dtype == torch.int8:
        splits = max(splits, int(ceil_div(width, packed.MOST_INT32_TERMS)))
    x_scale, bias = (None if tensor is None else tensor.contiguous() for tensor in (x_scale, bias))
    partial = dtype if splits == 1 else torch.float32
    operands = (*_as_stored(w, cast), x.contiguous(), x_scale, bias, list(outliers))
    parts = PACKED_MATMUL(*operands, partial, tokens, splits, [])
    if (
        splits == configs.MOST_SPLITS
    ):  # Inductor adds up to seven terms inside the next kernel, and more in one of their own
        parts = parts.unflatten(0, (2, -1)).sum(1)
    return parts.view(rows, parts.shape[2]) if splits == 1 else parts.sum(0).to(dtype)


def _weight_only(x: Tensor, w: Quantized, cast: Cast, bias: Tensor | None) -> Tensor:
    if not why_no_kernels(x.device) and _is_few(x.shape[0]):
        return _packed_matmul(x, None, w, cast, x.dtype, bias)
    return F.linear(x, widen(w, cast, x.shape[1], x.dtype), None if bias is None else bias.to(x.dtype))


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
    if known(rows <= DECODED_TOKENS) and step.fast_accumulation and all(cast.format == E4M3 for cast in step.casts):
        return _packed_matmul(x.data, x.scale.expand(rows, 1), w, step.rhs, dtype, bias)
    # For few tokens the row-wise kernel takes a quarter longer than the per-tensor one.
    after = any(cast.block != PER_TENSOR for cast in step.casts) and known(rows <= FEW_TOKENS)
    return matmul(x, w, dtype, step.fast_accumulation, bias, after)


def multiply(
    x: Tensor,
    w: Quantized,
    step: Matmul,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    calibration: Tensor | None = None,
) -> Tensor:
    """x @ w.T + bias. `calibration` is x's static scale, or with fixed outliers the amax of each of its columns."""
    lhs, kernel, device = step.lhs, step.kernel, x.device
    if lhs is None or (why_unsupported(device) if lhs.format.is_fp8 else why_no_kernels(device)):
        return _weight_only(x.to(dtype), w, step.rhs, bias)
    if kernel == "int8":
        return _int8(x, w, step, dtype, bias, calibration)
    if kernel == "fp8" and all(known(size % ALIGNMENT == 0) for size in w.data.shape):
        return _fp8(quantize_matrix(x, lhs, calibration), w, step, dtype, bias)
    if kernel == "fp8_block" and not known(x.shape[0] <= DECODED_TOKENS) and not why_no_block_matmul(device):
        data, scale, _ = quantize_matrix(x, lhs)
        result = BLOCK_MATMUL(data, scale.t().contiguous(), w.data, w.scale, step.rhs.block[0] != 1, dtype)
        return result if bias is None else (result + bias).to(dtype)
    return _weight_only(reference.simulate(x, lhs, calibration).to(dtype), w, step.rhs, bias)
