"""A layer of gated experts whose weights are stored in FP8. Gradients reach its tokens, routing weights and biases.

Both matmuls of either direction read the stored bytes. As in ops/linear/grad_input.py, the backward folds
a weight's row scales into the gradient and only transposes the bytes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8pass._torch import replay
from fp8pass._torch.tensors import static_size
from fp8pass.formats import BLOCK, E4M3
from fp8pass.kernels.experts import inference
from fp8pass.kernels.experts.gates import Gate
from fp8pass.kernels.experts.rows import EXACT, POWER_OF_TWO, UNQUANTIZED
from fp8pass.ops import support
from fp8pass.ops.autograd import first_order_only
from fp8pass.ops.experts import primitives
from fp8pass.ops.experts.routed import Routed, add_bias
from fp8pass.ops.library import define
from fp8pass.ops.matmul.plan import at_most
from fp8pass.ops.quantize import QUANTIZE_ROWS_EXACT, QUANTIZE_STRIPS
from fp8pass.recipes import FROZEN, Recipe

_SHORT, _MEDIUM, _TALL = 16, 64, 128  # the heights of a tile


def why_not_frozen(recipe: Recipe, experts: int, width: int, hidden: int) -> str | None:
    """Return why experts of these sizes cannot multiply in FP8 under a frozen recipe, if they cannot."""
    if recipe == FROZEN["float8"]:
        return primitives.why_not_sizes(experts, width, hidden)
    if recipe == FROZEN["float8_blockwise"]:
        return primitives.why_not_sizes(experts, width, hidden, BLOCK)
    return "only 'float8' and 'float8_blockwise' quantize the experts' inputs"


def _height(pairs: Any, experts: int) -> int:
    """Return the tiles' height. With few pairs for each expert, reading weights sets the pace and short tiles win."""
    if at_most(pairs, _SHORT * experts):
        return _SHORT
    count = static_size(pairs)
    return _MEDIUM if count is not None and count <= _MEDIUM * experts else _TALL


def _transposed(w: Tensor, scale: Tensor) -> tuple[Tensor, Tensor | None]:
    return primitives.TRANSPOSE_STACK(w, None), scale.mT.contiguous() if scale.dim() == 3 else None


class _FrozenExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor | None, bias: Tensor | None, routed: Routed, gate: Any, *stored: Tensor
    ) -> Tensor:
        up, up_scale, down, down_scale = stored
        blocked = up_scale.dim() == 3
        x_q = QUANTIZE_STRIPS(x, False) if blocked else QUANTIZE_ROWS_EXACT([x], E4M3.dtype)
        h = routed.matmul(x_q, up, up_scale, bias, gather=True)
        a_q = primitives.ACTIVATE(h, weights, routed.pairs, gate, UNQUANTIZED if blocked else EXACT)
        y = routed.matmul(QUANTIZE_STRIPS(a_q[0], False) if blocked else a_q, down, down_scale, gather=False)
        ctx.chosen, ctx.gate = routed.chosen, gate
        ctx.save_for_backward(x, weights, bias, h, *stored, *routed[:4])
        return routed.combine(y, x.dtype)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, bias, h, up, up_scale, down, down_scale, *plan = ctx.saved_tensors
        routed, blocked, (needs_x, needs_weights, needs_bias) = (
            Routed._make([*plan, ctx.chosen]),
            up_scale.dim() == 3,
            ctx.needs_input_grad[:3],
        )
        tiles, d_x, d_weights, d_bias = (routed.pairs, routed.owners), None, None, None
        with torch.autocast(grad.device.type, enabled=False):
            if blocked:
                g_q, folded, scaling = QUANTIZE_STRIPS(grad, False), None, UNQUANTIZED
            else:
                g_q = primitives.SPREAD(grad.contiguous(), down_scale, *tiles, ctx.chosen)
                folded, scaling = up_scale, POWER_OF_TWO
            d_a = routed.matmul(g_q, *_transposed(down, down_scale), gather=blocked)
            *d_h, by_row = primitives.ACTIVATE_BACKWARD(h, d_a, weights, folded, *tiles, ctx.gate, scaling)
            if needs_x:
                d_h = QUANTIZE_STRIPS(d_h[0], False) if blocked else d_h
                d_x = routed.combine(routed.matmul(d_h, *_transposed(up, up_scale), gather=False), x.dtype)
            if needs_weights:
                d_weights = routed.by_pair(by_row, weights.dtype)
            if needs_bias:
                d_bias = routed.sum_by_expert(routed.unquantized_gradient(h, d_a, weights, ctx.gate)).to(bias.dtype)
        return d_x, d_weights, d_bias, *[None] * 6


def _stacked(codes: Tensor, scale: Tensor, experts: int, blocked: bool) -> tuple[Tensor, Tensor]:
    """View a frozen stack, which is stored as one matrix of bytes, as a matrix and scales for each expert."""
    scale = scale.unflatten(0, (experts, -1)) if blocked else scale.view(experts, -1)
    return codes.view(E4M3.dtype).unflatten(0, (experts, -1)), scale


def _inference_operands(
    tensors: Sequence[Any], experts: int, gate: Sequence[float], blocked: bool, height: int
) -> list[Any]:
    x, choices, weights, up, up_scale, up_bias, down, down_scale, down_bias = tensors
    up, up_scale = _stacked(up, up_scale, experts, blocked)
    down, down_scale = _stacked(down, down_scale, experts, blocked)
    up = up.unflatten(1, (1 if Gate(*gate).interleaved else 2, -1))
    stacks = (up, up_scale, up_bias, down[:, None], down_scale, down_bias)
    options = (int(choices.shape[1]), gate, height, x.dtype, support.describe(x.device).processors)
    return [x, choices.flatten(), None if weights is None else weights.flatten(), *stacks, *options]


def _record(
    tensors: Sequence[Any], experts: int, gate: Sequence[float], blocked: bool, height: int
) -> replay.Recording:
    """Record an eager call's launches. The host sets the pace of such calls up to thousands of tokens."""
    operands = _inference_operands(tensors, experts, gate, blocked, height)
    return replay.Recording(lambda runtime: [inference.run_experts(*operands, runtime)], operands[: len(tensors)])


def _frozen_experts(
    x: Tensor,  # (tokens, width)
    choices: Tensor,  # (tokens, chosen)
    weights: Tensor | None,  # (tokens, chosen)
    up: Tensor,  # this and its scale are the parts of a FrozenTensor, as are `down` and its scale
    up_scale: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_scale: Tensor,
    down_bias: Tensor | None,
    experts: int,
    gate: Sequence[float],
    blocked: bool,
    source: str,  # `source_hash()`, for torch's compile caches
) -> Tensor:
    given = (x, choices, weights, up, up_scale, up_bias, down, down_scale, down_bias)
    tensors: list[Any] = [None if tensor is None else tensor.contiguous() for tensor in given]
    height = _height(choices.numel(), experts)
    if not (torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in given)):
        options = (experts, tuple(gate), blocked, height)
        if replay.runs_eagerly(x) and (results := replay.run(_record, tensors, *options)):
            return results[0]
        return primitives.RUN_EXPERTS(*_inference_operands(tensors, *options))
    chosen, choices = int(choices.shape[1]), tensors[1].flatten()
    weights = None if weights is None else tensors[2].flatten()
    stored = (*_stacked(up, up_scale, experts, blocked), *_stacked(down, down_scale, experts, blocked))
    with torch.autocast(x.device.type, enabled=False):
        routed = Routed.of(choices, experts, height, chosen)
        result = _FrozenExperts.apply(tensors[0], weights, tensors[5], routed, gate, *stored)
        return add_bias(result, choices, weights, down_bias, chosen)


FROZEN_EXPERTS = define(
    "frozen_experts(Tensor x, Tensor choices, Tensor? weights, Tensor up, Tensor up_scale, Tensor? up_bias, "
    "Tensor down, Tensor down_scale, Tensor? down_bias, int experts, float[] gate, bool blocked, str source) -> Tensor",
    _frozen_experts,
)
