"""The input gradient of linears whose weights are stored quantized, from the stored bytes.

G @ W sums over W's rows, so W's row scales cannot be applied after the matmul. They are folded into G's columns before
G is quantized, and W's bytes are only transposed. W is therefore never rounded a second time.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fp8pass.formats import E4M3, INT8, PER_TENSOR, Cast, Matmul
from fp8pass.kernels.matmul.adapted import Weight
from fp8pass.kernels.transpose_cast import ALIGNMENT
from fp8pass.ops import support
from fp8pass.ops.library import TRANSPOSE_CAST
from fp8pass.ops.linear.low_rank import LowRank, add_low_rank, matmuls_plus
from fp8pass.ops.matmul.dispatch import dequantize, multiply
from fp8pass.ops.quantize import Quantized, quantize
from fp8pass.recipes import ROW, ROW_INT8, SQUARE, Recipe

_INT8_STEP = Matmul(ROW_INT8, Cast(INT8, PER_TENSOR))


def _uses_stored_bytes(recipe: Recipe, weights: Sequence[Quantized]) -> bool:
    """Only a recipe whose forward has a low-precision matmul gets one in the backward.

    Under `create_graph=True` the gradient will be differentiated in turn, and a quantize has no derivative.
    """
    step = recipe.forward
    transposable = step.rhs == SQUARE if step.kernel == "fp8_block" else step.rhs.format in (E4M3, INT8)
    return (
        step.kernel is not None
        and transposable
        and not (recipe.dequantized_backward or torch.is_grad_enabled())
        and not support.describe(weights[0].data.device).why_not(recipe)
        and all(int(size) % ALIGNMENT == 0 for weight in weights for size in weight.data.shape)
    )


def _transposed(weights: Sequence[Quantized]) -> Tensor:
    return TRANSPOSE_CAST([weight.data for weight in weights], [], weights[0].data.dtype)


def _folded(grads: Sequence[Tensor], weights: Sequence[Quantized]) -> list[Tensor]:
    return [grad * weight.scale.reshape(1, -1) for grad, weight in zip(grads, weights, strict=True)]


def fp8_grad_input(
    grads: Sequence[Tensor], weights: Sequence[Quantized], step: Matmul, term: LowRank | None = None
) -> Tensor:
    """One matmul for all the weights, which are e4m3 with a scale per row or per tensor."""
    g = quantize(_folded(grads, weights), step.casts[0])
    return matmuls_plus(g, [Weight(_transposed(weights), None, None)], step, grads[0].dtype, term)[0]


def frozen_grad_input(
    grads: Sequence[Tensor], weights: Sequence[Quantized], recipe: Recipe, width: int, term: LowRank | None = None
) -> Tensor:
    """Return the sum of `grad @ weight` over linears that read one input of `width` features, plus `term`."""
    step, dtype, pairs = recipe.forward, grads[0].dtype, list(zip(grads, weights, strict=True))
    if not _uses_stored_bytes(recipe, weights):
        parts = [grad @ dequantize(weight, step.rhs, width, dtype, "backward") for grad, weight in pairs]
    elif step.kernel == "fp8":
        return fp8_grad_input(grads, weights, Matmul(ROW, ROW, step.fast_accumulation), term)
    elif step.kernel == "fp8_block":  # a square block's transpose is a square block
        parts = [multiply(grad, Quantized(_transposed([w]), w.scale.t()), step, dtype) for grad, w in pairs]
    else:
        transposed = Quantized(_transposed(weights), weights[0].scale.new_ones(()))
        parts = [multiply(torch.cat(_folded(grads, weights), 1), transposed, _INT8_STEP, dtype)]
    return add_low_rank([functools.reduce(torch.add, parts)], term)[0]
