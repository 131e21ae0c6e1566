"""Forward and backward of the linear layers that read one tensor, under a Recipe."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8pass._torch.distributed import is_dtensor
from fp8pass._torch.tensors import count_rows, statically_known_true
from fp8pass.formats import ALIGNMENT, Matmul
from fp8pass.ops import support
from fp8pass.ops.autograd import backward_recipe
from fp8pass.ops.library import decode_recipe, define
from fp8pass.ops.linear.gathered import gathered_rows
from fp8pass.ops.linear.generic import GenericLinear
from fp8pass.ops.linear.grad_input import grad_input, plain_grad_input
from fp8pass.ops.linear.sharding import on_shards
from fp8pass.ops.matmul.dispatch import matmul
from fp8pass.ops.quantize import BALANCE, Quantized, quantize, transpose
from fp8pass.ops.support import MODEL_DTYPES
from fp8pass.recipes import Recipe


def _by_rows(weight: Tensor) -> Tensor:
    """Make a weight's rows contiguous. On one stored as (in, out), the kernel would touch a cache line per value."""
    return weight if statically_known_true(weight.stride(1) == 1) else weight.contiguous()


def grad_weight(g: Quantized, x: Tensor, x_scale: Tensor, spec: Matmul, dtype: torch.dtype, like: Tensor) -> Tensor:
    """Return G.T @ X, laid out as the weight `like`, from G's FP8 rows and X's row scales from the forward."""
    rows, (g_cast, x_cast) = x.shape[0], spec.casts
    g_factor, x_factor, first, second = BALANCE(g.scale.expand(rows, 1), x_scale.expand(rows, 1))
    g_t = Quantized(transpose([g.data], g_factor, g_cast), first[0])
    x_t = Quantized(transpose([x], x_factor, x_cast), second[0])
    if statically_known_true(like.stride(0) == 1):
        return matmul(x_t, g_t, spec, dtype).t()
    return matmul(g_t, x_t, spec, dtype)


class _RowScaledLinears(torch.autograd.Function):
    """Takes a 2-D input, then the weights, then the biases. Every width is a multiple of 16."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, dtype: torch.dtype, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        count, spec = len(parameters) // 2, recipe.forward
        weights, biases = parameters[:count], parameters[count:]
        x_q = quantize([x], spec.casts[0])
        weights_q = [gathered_rows(weight, spec.rhs) or quantize([_by_rows(weight)], spec.rhs) for weight in weights]
        ctx.set_materialize_grads(False)
        ctx.recipe, ctx.dtype, ctx.x_dtype = recipe, dtype, x.dtype
        ctx.bias_dtypes = [None if bias is None else bias.dtype for bias in biases]
        needs_x = any(ctx.needs_input_grad[3 : 3 + count])
        ctx.save_for_backward(x if needs_x else None, x_q.scale, *weights, *(weight.scale for weight in weights_q))
        # Separate matmuls: a slice of a merged result, such as attention's v, would keep all of it for backward.
        pairs = zip(weights_q, biases, strict=True)
        return tuple(matmul(x_q, weight, spec, dtype, bias) for weight, bias in pairs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        recipe, dtype, count = backward_recipe(ctx.recipe), ctx.dtype, len(grads)
        x, x_scale, *saved = ctx.saved_tensors
        weights, scales = saved[:count], saved[count:]
        _, _, needs_input, *needs = ctx.needs_input_grad
        used = [index for index, grad in enumerate(grads) if grad is not None]
        trained = [index for index in used if needs[index]]
        quantized = functools.cache(lambda indices, cast: quantize([grads[index] for index in indices], cast))
        d_input = None
        d_parameters: list[Tensor | None] = [None] * (2 * count)

        with torch.autocast(x_scale.device.type, enabled=False):
            if needs_input and used:
                if spec := recipe.grad_input:
                    if spec.rhs.format != recipe.forward.rhs.format:
                        scales = [quantize([weight], spec.rhs).scale for weight in weights]
                    g = quantized(tuple(used), spec.lhs)
                    d_input = grad_input(g, [weights[i] for i in used], [scales[i] for i in used], spec, dtype)
                else:
                    d_input = plain_grad_input([grads[i] for i in used], [weights[i] for i in used])
                d_input = d_input.to(ctx.x_dtype)

            if trained and (spec := recipe.grad_weight):
                if spec.rhs != recipe.forward.lhs:
                    x_scale = quantize([x], spec.rhs).scale
                first = weights[trained[0]]
                merged = grad_weight(quantized(tuple(trained), spec.lhs), x, x_scale, spec, first.dtype, first)
                bounds = itertools.pairwise([0, *itertools.accumulate(weights[i].shape[0] for i in trained)])
                for index, (start, end) in zip(trained, bounds, strict=True):
                    d_parameters[index] = merged[start:end].to(weights[index].dtype)
            else:
                for index in trained:
                    d_parameters[index] = (grads[index].t() @ x.to(dtype)).to(weights[index].dtype)

            for index in used:
                if needs[count + index]:
                    d_parameters[count + index] = grads[index].sum(0, dtype=torch.float32).to(ctx.bias_dtypes[index])
        return None, None, d_input, *d_parameters


def _aligned(tensor: Any, dimensions: int) -> Any:
    """Pad the last `dimensions` axes to multiples of 16. Zeros change no scale or sum, and autograd slices them off."""
    if tensor is None:
        return None
    padding = [amount for axis in range(dimensions) for amount in (0, -int(tensor.shape[-1 - axis]) % ALIGNMENT)]
    return F.pad(tensor, padding) if any(padding) else tensor


def _linear(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], dtype: torch.dtype, recipe: str
) -> list[Tensor]:
    """`[F.linear(x, weight, bias) ...]` with results in `dtype`, which under autocast is not that of the operands."""
    if is_dtensor(x) or any(map(is_dtensor, weights)):
        return on_shards(functools.partial(_linear, dtype=dtype, recipe=recipe), x, weights, biases)
    rows, pairs = count_rows(x), list(zip(weights, biases, strict=True))
    empty = statically_known_true(rows == 0) or any(statically_known_true(weight.numel() == 0) for weight in weights)
    decoded = decode_recipe(recipe)
    if empty or dtype not in MODEL_DTYPES or support.describe(x.device).why_not(decoded):
        return [F.linear(x, weight, bias) for weight, bias in pairs]
    x = x.to(dtype)  # as autocast does: the backward keeps this copy, so `h += linear(h)` is allowed
    with torch.autocast(x.device.type, enabled=False):
        if not decoded.reuses_rows:
            flat = x.reshape(rows, x.shape[-1])
            return [GenericLinear.apply(decoded, dtype, flat, w, b).view(*x.shape[:-1], w.shape[0]) for w, b in pairs]
        results = _RowScaledLinears.apply(
            decoded,
            dtype,
            _aligned(x.reshape(rows, x.shape[-1]), 1),
            *(_aligned(weight, 2) for weight in weights),
            *(_aligned(bias, 1) for bias in biases),
        )
    outputs = []
    for result, weight in zip(results, weights, strict=True):
        width = int(weight.shape[0])
        unpadded = result if width % ALIGNMENT == 0 else result[:, :width].contiguous()
        outputs.append(unpadded.view(*x.shape[:-1], width))
    return outputs


LINEAR = define(
    "linear(Tensor x, Tensor[] weights, Tensor?[] biases, ScalarType dtype, str recipe) -> Tensor[]", _linear
)
