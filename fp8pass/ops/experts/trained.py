"""Forward and backward of a layer of gated experts, from its tokens and their choices to the weighted sum.

The scales are those of the dense row-wise recipes, with one for each expert where those have one for the tensor. The
backward keeps the tokens and the activation in FP8 and the first matmul's result in bf16. It keeps no gathered copy of
the tokens, no expert's result and no FP8 weight.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8pass._torch.tensors import grouped_mm
from fp8pass.kernels.experts.rows import POWER_OF_TWO, UNQUANTIZED
from fp8pass.kernels.experts.wgrad import HEIGHT
from fp8pass.ops.autograd import first_order_only
from fp8pass.ops.experts import primitives
from fp8pass.ops.experts.routed import Routed, add_bias, choices_from_offsets
from fp8pass.ops.experts.stacks import cast_for_backward, cast_for_forward, fp8_outer, stored_by_rows
from fp8pass.ops.library import decode_recipe, define
from fp8pass.ops.quantize import quantize
from fp8pass.recipes import ROW, ROWWISE, ROWWISE_FP8_WGRAD

RECIPES = (ROWWISE_FP8_WGRAD, ROWWISE)


def _bf16_outer(routed: Routed, tokens: Tensor, rows: Tensor, tokens_first: bool, dtype: torch.dtype) -> Tensor:
    """Return what `fp8_outer` does, from unquantized operands. `rows` has zeros for padding."""
    gathered = routed.without_padding(tokens.bfloat16()[routed.pairs.flatten().clamp(min=0) // routed.chosen])
    a, b = (gathered, rows) if tokens_first else (rows, gathered)
    return grouped_mm(a.t(), b, routed.ends * HEIGHT).to(dtype)


def _grad_stack(routed: Routed, tokens: Any, rows: Any, stack: Tensor, reads_tokens: bool) -> Tensor:
    """Return a stack's gradient, laid out as the stack is stored so that accumulating it copies nothing."""
    outer: Any = _bf16_outer if isinstance(tokens, Tensor) else fp8_outer
    by_rows = stored_by_rows(stack)
    result = outer(routed, tokens, rows, reads_tokens != by_rows, stack.dtype)
    return result.mT if by_rows else result


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor | None,
        up: Tensor,
        down: Tensor,
        bias: Tensor | None,
        routed: Routed,
        gate: Sequence[float],
        dtype: torch.dtype,
        fp8_wgrad: bool,
    ) -> Tensor:
        x_q, (up_q, up_scale) = quantize([x], ROW)[:2], cast_for_forward(up)
        h = routed.matmul(x_q, up_q, up_scale, bias, gather=True)
        a_q, (down_q, down_scale) = (
            primitives.ACTIVATE(h, weights, routed.pairs, gate, POWER_OF_TWO),
            cast_for_forward(down),
        )
        y = routed.matmul(a_q, down_q, down_scale, gather=False)
        ctx.chosen, ctx.gate, ctx.fp8_wgrad = routed.chosen, gate, fp8_wgrad
        ctx.save_for_backward(x, weights, up, down, bias, h, up_scale, down_scale, *x_q, *a_q, *routed[:4])
        return routed.combine(y, dtype)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, up, down, bias, h, up_scale, down_scale, *rest = ctx.saved_tensors
        x_q, a_q, routed = rest[:2], rest[2:4], Routed._make([*rest[4:], ctx.chosen])
        needs_x, needs_weights, needs_up, needs_down, needs_bias = ctx.needs_input_grad[:5]
        d_x = d_weights = d_up = d_down = d_bias = None
        with torch.autocast(grad.device.type, enabled=False):
            g_q = quantize([grad], ROW)[:2]
            if needs_down and ctx.fp8_wgrad:
                d_down = _grad_stack(routed, g_q, a_q, down, reads_tokens=False)
            elif needs_down:
                a = routed.without_padding(primitives.ACTIVATE(h, weights, routed.pairs, ctx.gate, UNQUANTIZED)[0])
                d_down = _grad_stack(routed, grad, a, down, reads_tokens=False)
            d_a = routed.matmul(g_q, *cast_for_backward(down, down_scale), gather=True)
            plan = (routed.pairs, routed.owners)
            *d_h, by_row = primitives.ACTIVATE_BACKWARD(h, d_a, weights, None, *plan, ctx.gate, POWER_OF_TWO)
            unquantized = functools.cache(lambda: routed.unquantized_gradient(h, d_a, weights, ctx.gate))
            if needs_weights:
                d_weights = routed.by_pair(by_row, weights.dtype)
            if needs_bias:
                d_bias = routed.sum_by_expert(unquantized()).to(bias.dtype)
            if needs_x:
                d_x = routed.combine(routed.matmul(d_h, *cast_for_backward(up, up_scale), gather=False), x.dtype)
            if needs_up:
                tokens, rows = (x_q, d_h) if ctx.fp8_wgrad else (x, unquantized())
                d_up = _grad_stack(routed, tokens, rows, up, reads_tokens=True)
        return d_x, d_weights, d_up, d_down, d_bias, None, None, None, None


def _experts(
    x: Tensor,  # (tokens, width), or (experts, tokens, width) with neither choices nor offsets
    choices: Tensor | None,  # (tokens * chosen,): each token's experts
    offsets: Tensor | None,  # or, for rows that are sorted by expert already, where each expert's end
    weights: Tensor | None,  # one for each choice, in any shape
    up: Tensor,  # (experts, width, 2 * hidden)
    up_bias: Tensor | None,
    down: Tensor,  # (experts, hidden, outputs)
    down_bias: Tensor | None,
    chosen: int,
    gate: Sequence[float],
    dtype: torch.dtype,
    recipe: str,
) -> Tensor:
    experts, tokens = int(up.shape[0]), x.flatten(0, -2)
    fp8_wgrad = decode_recipe(recipe).grad_weight is not None
    with torch.autocast(x.device.type, enabled=False):
        choices = choices_from_offsets(tokens, offsets, experts) if choices is None else choices.contiguous()
        weights = None if weights is None else weights.flatten().contiguous()
        up_bias = None if up_bias is None else up_bias.contiguous()
        routed = Routed.of(choices, experts, HEIGHT, chosen)
        result = _Experts.apply(tokens, weights, up, down, up_bias, routed, gate, dtype, fp8_wgrad)
        return add_bias(result, choices, weights, down_bias, chosen).view(*x.shape[:-1], down.shape[2])


EXPERTS = define(
    "experts(Tensor x, Tensor? choices, Tensor? offsets, Tensor? weights, Tensor up, Tensor? up_bias, Tensor down, "
    "Tensor? down_bias, int chosen, float[] gate, ScalarType dtype, str recipe) -> Tensor",
    _experts,
)
