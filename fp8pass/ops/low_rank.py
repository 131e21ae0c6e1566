"""LoRA's kernels as torch ops, and the FP8 matmul that has a low-rank term added to its result."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fp8pass._torch.tensors import size_hint
from fp8pass.formats import E4M3, Matmul
from fp8pass.kernels import low_rank
from fp8pass.kernels.matmul import adapted
from fp8pass.ops import support
from fp8pass.ops.library import define
from fp8pass.ops.quantize import Quantized
from fp8pass.ops.scaled_mm import scaled_matmul

_CONTIGUOUS = torch.Tag.needs_contiguous_strides

PACK_ADAPTERS = define(
    "pack_adapters(Tensor[] downs, Tensor[] ups, ScalarType dtype) -> Tensor",
    low_rank.pack_adapters_reference,
    low_rank.pack_adapters,
    lambda downs, ups, dtype: downs[0].new_empty(low_rank.packed_size(downs, ups), dtype=dtype),
    _CONTIGUOUS,
)
PROJECT = define(
    "project(Tensor[] matrices, Tensor packed, int start, int rank, float[] scales) -> Tensor",
    low_rank.project_reference,
    low_rank.project,
    lambda matrices, packed, start, rank, scales: packed.new_empty((len(scales), matrices[0].shape[0], rank)),
    _CONTIGUOUS,
)
ADAPTER_GRADS = define(
    "adapter_grads(Tensor[] inputs, Tensor[] grads, Tensor thin, Tensor d_thin, int rank, ScalarType dtype) -> Tensor",
    low_rank.adapter_grads_reference,
    low_rank.adapter_grads,
    lambda inputs, grads, thin, _, rank, dtype: thin.new_empty(low_rank.grads_size(inputs, grads, rank), dtype=dtype),
    _CONTIGUOUS,
)
ADAPTED_MATMUL = define(
    "adapted_matmul(Tensor a, Tensor b, Tensor a_scale, Tensor? b_scale, Tensor? bias, Tensor thin, Tensor wide, "
    "ScalarType dtype, int processors) -> Tensor",
    adapted.adapted_matmul_reference,
    adapted.adapted_matmul,
    lambda a, b, *rest: a.new_empty((a.shape[0], b.shape[0]), dtype=rest[-2]),
    _CONTIGUOUS,
)


class LowRank(NamedTuple):
    """The sum of `thin[i] @ wide[i]`, for shapes (adapters, M, rank) and (adapters, rank, N)."""

    thin: Tensor
    wide: Tensor


def add_low_rank(result: Tensor, term: LowRank | None) -> Tensor:
    """Add the term in a pass of its own, for the matmuls that have no epilogue of ours."""
    if term is None:
        return result
    thin, wide = term.thin.transpose(0, 1).flatten(1), term.wide.flatten(0, 1)
    return torch.addmm(result, thin, wide) if thin.dtype == result.dtype else (result + thin @ wide).to(result.dtype)


def has_epilogue(step: Matmul, rows: int, device: support.Device) -> bool:
    """Whether our matmul suits. It is tuned for Hopper, needs a full tile of rows, and accumulates as FP8 cores do."""
    suits = step.fast_accumulation and all(cast.format == E4M3 for cast in step.casts)
    hopper = device.capability[0] == adapted.CAPABILITY and (size_hint(rows) or 0) >= adapted.FEWEST_ROWS
    return suits and (device.type == "cpu" or hopper)


def matmul_plus(
    a: Quantized,
    b: Tensor,
    b_scale: Tensor | None,
    step: Matmul,
    dtype: torch.dtype,
    bias: Tensor | None,
    term: LowRank | None,
) -> Tensor:
    """Return `a @ (b * b_scale).T + bias + term`, for FP8 operands with a scale per row or per tensor."""
    device = support.describe(b.device)
    if term is not None and has_epilogue(step, a.data.shape[0], device):
        scales = (None if scale is None else scale.reshape(-1, 1) for scale in (a.scale, b_scale))
        return ADAPTED_MATMUL(a.data, b, *scales, bias, *term, dtype, device.processors)
    weight = Quantized(b, a.scale.new_ones(()) if b_scale is None else b_scale)
    return add_low_rank(scaled_matmul(a, weight, dtype, step.fast_accumulation, bias), term)
