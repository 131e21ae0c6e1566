"""Dense matmuls as ops, each run as `plan` chooses, and the table by which the passes recognise a matmul.

`matmul` and `matmul_each` take operands that are in FP8 already. `multiply` takes a plain input and a stored weight.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8pass._torch.tensors import GROUPED_MM, SCALED_MM, Op
from fp8pass.formats import Matmul
from fp8pass.kernels import reference
from fp8pass.kernels.matmul.adapted import Weight
from fp8pass.kernels.matmul.stored import StoredWeight
from fp8pass.ops import support
from fp8pass.ops.experts.primitives import EXPERT_MATMUL
from fp8pass.ops.matmul.low_rank import ADAPTED_MATMUL, LowRank, adapted_matmul, add_low_rank
from fp8pass.ops.matmul.packed import PACKED_MATMUL, as_stored, dequantize, packed_matmul
from fp8pass.ops.matmul.plan import Problem, for_fp8_operands, for_stored_weight
from fp8pass.ops.matmul.scaled_mm import BLOCK_MATMUL, block_matmul, scaled_matmul
from fp8pass.ops.quantize import Quantized, quantize_matrix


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
    EXPERT_MATMUL: MatmulOp(0, 2, offsets=7),
    PACKED_MATMUL: MatmulOp(6, 0),
}


def plain_calls(op: Op, args: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Return the ATen calls, each an op and its arguments, that a call of one of MATMUL_OPS may have replaced."""
    if op not in MATMUL_OPS:
        return []
    lhs, rhs, offsets = MATMUL_OPS[op]
    a, b = args[lhs], args[rhs]
    if offsets is not None:
        return [(GROUPED_MM, a, b, args[offsets])]
    return [(torch.ops.aten.mm.default, a, b), (torch.ops.aten.addmm.default, b, a, b)]


def _problem(x: Tensor, weights: Sequence[Tensor], spec: Matmul, dtype: torch.dtype) -> Problem:
    return Problem(spec, support.describe(x.device), x.shape[0], x.shape[1], [w.shape[0] for w in weights], dtype)


def matmul_each(
    a: Quantized, weights: Sequence[Weight], spec: Matmul, dtype: torch.dtype, term: LowRank | None = None
) -> list[Tensor]:
    """Return `a @ weight.T + bias + term` for each weight.

    The operands are FP8 matrices of (M, K) and (N, K) that are contiguous along K, with a scale per row or per tensor.
    """
    row_scales = any(scale is not None and scale.dim() for scale in (a.scale, *(w.scale for w in weights)))
    plan = for_fp8_operands(_problem(a.data, [w.data for w in weights], spec, dtype), row_scales, term is not None)
    if term is not None and plan.kernel == "adapted":
        return adapted_matmul(plan, a, weights, term)
    results = []
    for data, scale, bias in weights:
        weight = Quantized(data, a.scale.new_ones(()) if scale is None else scale)
        results.append(scaled_matmul(plan, a, weight, spec.fast_accumulation, bias))
    return add_low_rank(results, term)


def matmul(a: Quantized, b: Quantized, spec: Matmul, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    """Return `a @ b.T + bias`, for operands as `matmul_each` takes them."""
    return matmul_each(a, [Weight(b.data, b.scale, bias)], spec, dtype)[0]


def _split_outliers(x: Tensor, threshold: float, column_amax: Tensor | None, dtype: torch.dtype) -> list[Tensor]:
    """Return `x` without its outlier columns, followed by what our matmul needs to add those back.

    The host never learns how many there are, as the kernel reads their count and a list of them.
    """
    large = (x.abs().amax(0) if column_amax is None else column_amax) >= threshold
    columns = torch.searchsorted(large.cumsum(0), torch.arange(1, x.shape[1] + 1, device=x.device), out_int32=True)
    return [x.masked_fill(large, 0), x.to(dtype).contiguous(), columns, large.sum(0, keepdim=True, dtype=torch.int32)]


def multiply(
    x: Tensor,
    w: Quantized | StoredWeight,
    spec: Matmul,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    calibration: Tensor | None = None,
) -> Tensor:
    """Return `x @ w.T + bias`. `calibration` is x's static scale, or with fixed outliers each column's amax."""
    plan, cast = for_stored_weight(_problem(x, [w.data], spec, dtype)), spec.casts[0]
    if plan.input != "quantized":
        x = (reference.simulate(x, cast, calibration) if plan.input == "rounded" else x).to(dtype)
        if plan.kernel == "packed":
            return packed_matmul(plan, x, None, as_stored(w, spec.rhs), bias, [])
        return F.linear(x, dequantize(w, spec.rhs, x.shape[1], dtype), None if bias is None else bias.to(dtype))
    outliers: list[Tensor] = []
    if spec.outlier_threshold is not None:
        x, *outliers = _split_outliers(x, spec.outlier_threshold, calibration, dtype)
    a = quantize_matrix(x, cast, calibration if spec.kernel == "fp8" else None)
    if plan.kernel == "packed":
        return packed_matmul(plan, a.data, a.scale, as_stored(w, spec.rhs), bias, outliers)
    b = Quantized(w.data, w.scale)
    if plan.kernel == "blocks":
        return block_matmul(plan, a, b, spec.rhs.block[0] != 1, bias)
    return scaled_matmul(plan, a, b, spec.fast_accumulation, bias)
