"""The input gradient of linears that read one tensor, with LoRA's term if they have one.

G @ W sums over W's rows, so W's row scales cannot be applied after the matmul. A trained weight is therefore cast again
with one scale. A stored weight's scales are folded into G's columns before G is quantized, and its bytes are only
transposed, so it is never rounded a second time.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fp8pass.formats import ALIGNMENT, E4M3, INT8, PER_TENSOR, Cast, Matmul
from fp8pass.kernels.matmul.adapted import Weight
from fp8pass.kernels.matmul.stored import Storage, StoredWeight
from fp8pass.ops import support
from fp8pass.ops.linear.gathered import transpose_gathered
from fp8pass.ops.matmul.dispatch import matmul_each, multiply
from fp8pass.ops.matmul.expand import expand_transposed
from fp8pass.ops.matmul.low_rank import LowRank, add_low_rank
from fp8pass.ops.matmul.packed import dequantize
from fp8pass.ops.quantize import COMMON_SCALE, TRANSPOSE_CAST, Quantized, quantize, transpose
from fp8pass.recipes import ROW, ROW_INT8, SQUARE, Recipe

_INT8_MATMUL = Matmul(ROW_INT8, Cast(INT8, PER_TENSOR))


def grad_input(
    g: Quantized,
    weights: Sequence[Tensor],
    scales: Sequence[Tensor],
    spec: Matmul,
    dtype: torch.dtype,
    term: LowRank | None = None,
) -> Tensor:
    """Return `g @ cat(weights) + term` from one matmul, for plain weights and their scales from the forward."""
    per_row = g.scale.dim() > 0
    inverse, column = COMMON_SCALE(
        [scale.reshape(-1, 1) for scale in scales], int(weights[0].shape[1]) if per_row else 1
    )
    if (data := transpose_gathered(weights, inverse, spec.rhs)) is None:
        data = transpose(weights, inverse, spec.rhs)
    return matmul_each(g, [Weight(data, column if per_row else column.view(()), None)], spec, dtype, term)[0]


def plain_grad_input(grads: Sequence[Tensor], weights: Sequence[Tensor], term: LowRank | None = None) -> Tensor:
    """Return the same sum in the gradients' precision."""
    parts = [grad @ weight.to(grad.dtype) for grad, weight in zip(grads, weights, strict=True)]
    return add_low_rank([functools.reduce(torch.add, parts)], term)[0]


def _uses_stored_bytes(recipe: Recipe, weights: Sequence[StoredWeight]) -> bool:
    """Whether dX is a low-precision matmul on the stored bytes, which it is only if the forward is one.

    Under `create_graph=True` the gradient will be differentiated in turn, and a quantize has no derivative.
    """
    spec = recipe.forward
    transposable = spec.rhs == SQUARE if spec.kernel == "fp8_block" else spec.rhs.format in (E4M3, INT8)
    return (
        spec.kernel is not None
        and transposable
        and not (recipe.dequantized_backward or torch.is_grad_enabled())
        and not support.describe(weights[0].data.device).why_not(recipe)
        and all(int(size) % ALIGNMENT == 0 for weight in weights for size in weight.data.shape)
    )


def _transposed(weights: Sequence[StoredWeight]) -> Tensor:
    return TRANSPOSE_CAST([weight.data for weight in weights], [], weights[0].data.dtype)


def _folded(grads: Sequence[Tensor], scales: Sequence[Tensor]) -> list[Tensor]:
    return [grad * scale.reshape(1, -1) for grad, scale in zip(grads, scales, strict=True)]


def _from_transposed(
    grads: Sequence[Tensor], transposed: Tensor, scales: Sequence[Tensor], spec: Matmul, term: LowRank | None
) -> Tensor:
    g = quantize(_folded(grads, scales), spec.casts[0])
    return matmul_each(g, [Weight(transposed, None, None)], spec, grads[0].dtype, term)[0]


def fp8_grad_input(
    grads: Sequence[Tensor], weights: Sequence[StoredWeight], spec: Matmul, term: LowRank | None = None
) -> Tensor:
    """Return the sum from one matmul, for weights in e4m3 with a scale per row or per tensor."""
    return _from_transposed(grads, _transposed(weights), [weight.scale for weight in weights], spec, term)


def expanded_grad_input(
    grads: Sequence[Tensor],
    weights: Sequence[StoredWeight],
    storage: Storage,
    recipe: Recipe,
    term: LowRank | None = None,
) -> Tensor:
    """Return the sum from one matmul, on the very FP8 values that the forward expanded the weights to."""
    assert recipe.grad_input is not None
    return _from_transposed(grads, *expand_transposed(weights, storage), recipe.grad_input, term)


def frozen_grad_input(
    grads: Sequence[Tensor], weights: Sequence[StoredWeight], recipe: Recipe, width: int, term: LowRank | None = None
) -> Tensor:
    """Return the sum of `grad @ weight` over linears that read one input of `width` features, plus `term`."""
    spec, dtype, pairs = recipe.forward, grads[0].dtype, list(zip(grads, weights, strict=True))
    if not _uses_stored_bytes(recipe, weights):
        parts = [grad @ dequantize(weight, spec.rhs, width, dtype, "backward") for grad, weight in pairs]
    elif spec.kernel == "fp8":
        return fp8_grad_input(grads, weights, Matmul(ROW, ROW, spec.fast_accumulation), term)
    elif spec.kernel == "fp8_block":  # a square block's transpose is a square block
        parts = [multiply(grad, Quantized(_transposed([w]), w.scale.t()), spec, dtype) for grad, w in pairs]
    else:
        transposed = Quantized(_transposed(weights), weights[0].scale.new_ones(()))
        parts = [multiply(torch.cat(_folded(grads, [w.scale for w in weights]), 1), transposed, _INT8_MATMUL, dtype)]
    return add_low_rank([functools.reduce(torch.add, parts)], term)[0]
