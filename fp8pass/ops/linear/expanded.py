"""Linears on one input whose weights are stored in four or eight bits, and are expanded to FP8 for each matmul.

Only the pre-grad pass makes this op, and it checks what the op assumes: widths that are multiples of 16, and a recipe
that scales weights by rows. The backward keeps the stored weights, and neither the input nor an expanded weight.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8pass._torch.tensors import count_rows
from fp8pass.kernels.matmul.adapted import Weight
from fp8pass.kernels.matmul.stored import PARTS, Storage, unflatten
from fp8pass.ops.autograd import first_order_only
from fp8pass.ops.library import decode_recipe, define
from fp8pass.ops.linear.grad_input import expanded_grad_input
from fp8pass.ops.matmul.dispatch import matmul_each
from fp8pass.ops.matmul.expand import STORAGE, expand_rows
from fp8pass.ops.quantize import quantize
from fp8pass.recipes import Recipe


class _ExpandedLinears(torch.autograd.Function):
    """Takes a 2-D input, then the biases, then the fields of the weights."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, storage: Storage, dtype: torch.dtype, x: Tensor, *flat: Any) -> Any:
        count = len(flat) // (PARTS + 1)
        biases, parts = flat[:count], flat[count:]
        ctx.set_materialize_grads(False)
        ctx.recipe, ctx.storage, ctx.dtypes = recipe, storage, [getattr(each, "dtype", None) for each in (x, *biases)]
        ctx.save_for_backward(*parts)
        pairs = zip(expand_rows(unflatten(parts), storage), biases, strict=True)
        weights = [Weight(weight.data, weight.scale, bias) for weight, bias in pairs]
        return tuple(matmul_each(quantize([x], recipe.forward.casts[0]), weights, recipe.forward, dtype))

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        weights, (x_dtype, *bias_dtypes) = unflatten(ctx.saved_tensors), ctx.dtypes
        used, d_x = [index for index, grad in enumerate(grads) if grad is not None], None
        with torch.autocast(weights[0].data.device.type, enabled=False):
            if ctx.needs_input_grad[3] and used:
                pairs = [grads[index] for index in used], [weights[index] for index in used]
                d_x = expanded_grad_input(*pairs, ctx.storage, ctx.recipe).to(x_dtype)
            d_biases = [
                grad.sum(0, dtype=torch.float32).to(dtype) if needed and grad is not None else None
                for grad, dtype, needed in zip(grads, bias_dtypes, ctx.needs_input_grad[4:], strict=False)
            ]
        return None, None, None, d_x, *d_biases, *[None] * (PARTS * len(grads))


def _expanded_linear(
    x: Tensor,
    parts: Sequence[Tensor | None],
    biases: Sequence[Tensor | None],
    dtype: torch.dtype,
    recipe: str,
    format: str,
    group: int,
    width: int,
) -> list[Tensor]:
    x = x.to(dtype) if dtype.itemsize < x.dtype.itemsize else x  # as autocast does
    storage, flat = Storage(format, group, width), x.reshape(count_rows(x), int(x.shape[-1]))
    with torch.autocast(x.device.type, enabled=False):
        results = _ExpandedLinears.apply(decode_recipe(recipe), storage, dtype, flat, *biases, *parts)
    return [result.view(*x.shape[:-1], result.shape[1]) for result in results]


EXPANDED_LINEAR = define(
    "expanded_linear(Tensor x, Tensor?[] parts, Tensor?[] biases, ScalarType dtype, str recipe, "
    f"{STORAGE}) -> Tensor[]",
    _expanded_linear,
)
