"""Trained stacks of experts: their casts and weight gradients, and the ops for a stack that is converted alone.

A stack is (experts, in, out). A lone stack is run as a layer in which each row has chosen one expert.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8pass._torch.tensors import grouped_mm, statically_known_true
from fp8pass.formats import ALIGNMENT, E4M3
from fp8pass.kernels._scaling import cast_reference, scale_reference
from fp8pass.kernels.experts.routing import MOST_EXPERTS
from fp8pass.kernels.experts.wgrad import HEIGHT
from fp8pass.ops import support
from fp8pass.ops.autograd import backward_recipe
from fp8pass.ops.experts import primitives
from fp8pass.ops.experts.routed import Routed, choices_from_offsets
from fp8pass.ops.library import decode_recipe, define
from fp8pass.ops.quantize import quantize
from fp8pass.recipes import ROW, ROWWISE_FP8_WGRAD, Recipe


def stored_by_rows(stack: Tensor) -> bool:
    """Whether a stack is a view of (experts, out, in), as it usually is."""
    return statically_known_true(stack.stride(1) == 1)


def cast_for_forward(stack: Tensor) -> tuple[Tensor, Tensor]:
    """Return (experts, out, in) in e4m3, and a scale for each output channel."""
    experts, inputs, outputs = map(int, stack.shape)
    if stored_by_rows(stack):
        data, scale, _ = quantize([stack.mT.reshape(experts * outputs, inputs)], ROW)
        return data.view(experts, outputs, inputs), scale.view(experts, outputs)
    scale = scale_reference(stack.abs().amax(1), E4M3.dtype)
    return primitives.TRANSPOSE_STACK(stack.contiguous(), scale.reciprocal()), scale


def cast_for_backward(stack: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return (experts, in, out) in e4m3, and a scale for each expert."""
    common = scale.amax(1, keepdim=True)
    if stored_by_rows(stack):
        return primitives.TRANSPOSE_STACK(stack.mT.contiguous(), common.reciprocal()), common
    return cast_reference(stack.float() * common.reciprocal()[:, None], E4M3.dtype).contiguous(), common


def fp8_outer(
    routed: Routed,
    tokens: Sequence[Tensor],
    rows: Sequence[Tensor],
    tokens_first: bool,
    dtype: torch.dtype,
    gather: bool = False,
) -> Tensor:
    """Return `tokens.T @ rows` for each expert, or its transpose. Each operand is data and scale.

    `rows` is laid out by the routing, or with `gather` has a row for each pair.
    """
    pairs, chosen = routed.pairs, routed.chosen
    row_scale = F.pad(rows[1], (0, 0, 0, 1))[pairs.flatten()] if gather else rows[1]  # padding, at -1, reads the zero
    for_tokens, for_rows, scales = primitives.BALANCE_EXPERTS(tokens[1], row_scale, pairs, routed.ends, chosen)
    operands = [
        (primitives.TRANSPOSE_TILES(tokens[0], for_tokens, pairs, chosen), int(tokens[0].shape[1])),
        (primitives.TRANSPOSE_TILES(rows[0], for_rows, pairs, int(gather)), int(rows[0].shape[1])),
    ]
    (a, m), (b, n) = operands if tokens_first else operands[::-1]
    return primitives.EXPERT_WGRAD(a, b, scales, routed.ends, m, n, dtype, routed.processors)


class _LoneStack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: Recipe, x: Tensor, stack: Tensor, offsets: Tensor) -> Tensor:
        experts = int(stack.shape[0])
        routed = Routed.of(choices_from_offsets(x, offsets, experts), experts, HEIGHT, chosen=1)
        x_q, (data, scale) = quantize([x], ROW)[:2], cast_for_forward(stack)
        ctx.recipe = recipe
        ctx.save_for_backward(
            *((x, *x_q) if ctx.needs_input_grad[2] else [None] * 3), stack, scale, offsets, *routed[:4]
        )
        return routed.combine(routed.matmul(x_q, data, scale, gather=True), x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, x_data, x_scale, stack, scale, offsets, *layout = ctx.saved_tensors
        (_, needs_input, needs_weight, _), routed = ctx.needs_input_grad, Routed._make([*layout, 1])
        quantized = functools.cache(lambda: quantize([grad], ROW)[:2])
        narrowed = functools.cache(lambda: grad.bfloat16().contiguous())  # compiled grouped matmuls take only bf16
        recipe, by_rows, d_input, d_stack = backward_recipe(ctx.recipe), stored_by_rows(stack), None, None
        with torch.autocast(grad.device.type, enabled=False):
            if needs_input and recipe.grad_input:
                d_input = routed.combine(
                    routed.matmul(quantized(), *cast_for_backward(stack, scale), gather=True), grad.dtype
                )
            elif needs_input:
                d_input = grouped_mm(narrowed(), stack.mT.bfloat16(), offsets).to(grad.dtype)
            if needs_weight:
                if recipe.grad_weight:
                    d_stack = fp8_outer(routed, (x_data, x_scale), quantized(), not by_rows, stack.dtype, gather=True)
                else:
                    first, second = (narrowed(), x.bfloat16()) if by_rows else (x.bfloat16(), narrowed())
                    d_stack = grouped_mm(first.t(), second, offsets).to(stack.dtype)
                d_stack = d_stack.mT if by_rows else d_stack  # laid out as the stack is, so accumulating copies nothing
        return None, d_input, d_stack, None


def why_not_grouped(stack: Tensor, recipe: Recipe, device: support.Device | None = None) -> str | None:
    """Return why a lone stack cannot run under a recipe, if it cannot. `device` may name another card."""
    experts, inputs, outputs = map(int, stack.shape)
    ours, theirs = ROWWISE_FP8_WGRAD.along_rows(), recipe.along_rows()
    if any(theirs[role] not in (None, ours[role]) for role in ours):
        return (
            f"grouped matmuls take only row-wise e4m3, not the recipe {recipe.name!r}; "
            "give the experts 'rowwise_fp8_wgrad' or 'rowwise' in a {regex: recipe} dict"
        )
    if inputs % ALIGNMENT or outputs % ALIGNMENT or not (inputs and outputs):
        return f"its experts are {inputs} x {outputs}, and a grouped FP8 matmul needs multiples of {ALIGNMENT}"
    if not 0 < experts <= MOST_EXPERTS:
        return f"it has {experts} experts, and a grouped FP8 matmul takes from 1 to {MOST_EXPERTS}"
    return (device or support.describe(stack.device)).why_no_grouped_matmul


def _grouped_linear(x: Tensor, stack: Tensor, offsets: Tensor, recipe: str) -> Tensor:
    """`F.grouped_mm(x, stack, offs=offsets)` for a 2-D input and a 3-D stack."""
    decoded = decode_recipe(recipe)
    if statically_known_true(x.shape[0] == 0) or why_not_grouped(stack, decoded):
        return grouped_mm(x, stack, offsets)
    with torch.autocast(x.device.type, enabled=False):
        return _LoneStack.apply(decoded, x, stack, offsets.int().contiguous())


def _batched_linear(x: Tensor, stack: Tensor, dtype: torch.dtype, recipe: str) -> Tensor:
    """`torch.bmm(x, stack)`, with its result in `dtype`."""
    if statically_known_true(x.shape[1] == 0) or why_not_grouped(stack, decode_recipe(recipe)):
        return torch.bmm(x.to(dtype), stack.to(dtype))
    offsets = torch.arange(1, stack.shape[0] + 1, device=x.device) * x.shape[1]
    return _grouped_linear(x.flatten(0, 1).to(dtype), stack, offsets, recipe).unflatten(0, x.shape[:2])


GROUPED_LINEAR = define("grouped_linear(Tensor x, Tensor stack, Tensor offsets, str recipe) -> Tensor", _grouped_linear)
BATCHED_LINEAR = define(
    "batched_linear(Tensor x, Tensor stack, ScalarType dtype, str recipe) -> Tensor", _batched_linear
)
