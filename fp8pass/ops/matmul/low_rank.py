"""LoRA's kernels as torch ops, and the FP8 matmul that has a low-rank term added to its result."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8pass.kernels import low_rank
from fp8pass.kernels.matmul import adapted
from fp8pass.kernels.matmul.adapted import Weight
from fp8pass.kernels.matmul.configs import MatmulConfig
from fp8pass.ops.library import define
from fp8pass.ops.matmul.plan import MatmulPlan
from fp8pass.ops.quantize import Quantized

_CONTIGUOUS = torch.Tag.needs_contiguous_strides

PACK_ADAPTERS = define(
    "pack_adapters(Tensor[] downs, Tensor[] ups, ScalarType dtype) -> Tensor",
    low_rank.pack_adapters_reference,
    low_rank.pack_adapters,
    lambda downs, ups, dtype: downs[0].new_empty(low_rank.packed_size(downs, ups), dtype=dtype),
)
PROJECT = define(
    "project(Tensor[] matrices, Tensor packed, int start, int rank, float[] scales, int shared_memory) -> Tensor",
    low_rank.project_reference,
    low_rank.project,
    lambda matrices, packed, start, rank, scales, _: packed.new_empty((len(scales), matrices[0].shape[0], rank)),
    _CONTIGUOUS,
)
ADAPTER_GRADS = define(
    "adapter_grads(Tensor[] inputs, Tensor[] grads, Tensor projected, Tensor d_projected, int rank, ScalarType dtype, "
    "int shared_memory) -> Tensor",
    low_rank.adapter_grads_reference,
    low_rank.adapter_grads,
    lambda xs, gs, projected, d_projected, rank, dtype, _: projected.new_empty(
        low_rank.grads_size(xs, gs, rank), dtype=dtype
    ),
    _CONTIGUOUS,
)


def _with_weights(function: Callable[..., Any]) -> Callable[..., Any]:
    """The op takes its first weight where every matmul does, and each extra weight's data, scale and bias in a list."""

    def spread(a: Any, b: Any, a_scale: Any, b_scale: Any, bias: Any, extra_weights: Sequence[Any], *rest: Any) -> Any:
        flat = [b, b_scale, bias, *extra_weights]
        weights = [Weight(*flat[i : i + 3]) for i in range(0, len(flat), 3)]
        projected, packed, start, dtype, tile, *runtime = rest
        return function(a, a_scale, weights, projected, packed, start, dtype, *runtime, tile=MatmulConfig(*tile))

    return spread


ADAPTED_MATMUL = define(
    "adapted_matmul(Tensor a, Tensor b, Tensor a_scale, Tensor? b_scale, Tensor? bias, Tensor?[] extra_weights, "
    "Tensor projected, Tensor packed, int start, ScalarType dtype, int[] tile) -> Tensor[]",
    _with_weights(adapted.adapted_matmul_reference),
    _with_weights(adapted.adapted_matmul),
    _with_weights(
        lambda a, _, ws, *rest, tile: [a.new_empty((a.shape[0], w.data.shape[0]), dtype=rest[-1]) for w in ws]
    ),
    _CONTIGUOUS,
)


class LowRank(NamedTuple):
    """The products `projected[i] @ P_i`. `projected` is (adapters, M, rank), and the Ps start at `packed[start]`."""

    projected: Tensor
    packed: Tensor
    start: int

    def factors(self, widths: Sequence[int]) -> list[tuple[Tensor, Tensor]]:
        """Deal the adapters out to results of these widths, and return the two factors of each result's term."""
        count = self.projected.shape[0] // len(widths)
        ranks = count * self.projected.shape[2]
        wide = self.packed[self.start : self.start + ranks * sum(widths)].split([ranks * width for width in widths])
        pairs = zip(self.projected.split(count), wide, strict=True)
        return [(projected.transpose(0, 1).flatten(1), part.view(ranks, -1)) for projected, part in pairs]


def add_low_rank(results: Sequence[Tensor], term: LowRank | None) -> list[Tensor]:
    """Add the term in a pass of its own, for the matmuls that have no epilogue of ours."""
    if term is None:
        return list(results)
    factors = term.factors([int(result.shape[1]) for result in results])
    return [
        torch.addmm(result, projected, wide)
        if projected.dtype == result.dtype
        else (result + projected @ wide).to(result.dtype)
        for result, (projected, wide) in zip(results, factors, strict=True)
    ]


def adapted_matmul(plan: MatmulPlan, a: Quantized, weights: Sequence[Weight], term: LowRank) -> list[Tensor]:
    """Return `a @ weight.T + bias + term` for each weight, from one launch."""
    dtypes = [bias.dtype for _, _, bias in weights if bias is not None]
    flat = []
    for data, scale, bias in weights:
        bias = None if bias is None else bias.to(functools.reduce(torch.promote_types, dtypes))
        flat += [data, None if scale is None else scale.reshape(-1, 1), bias]
    return ADAPTED_MATMUL(a.data, flat[0], a.scale.reshape(-1, 1), *flat[1:3], flat[3:], *term, plan.dtype, plan.tile)
