"""Decide on the calls of `scaled_dot_product_attention`, and replace the accepted ones with the low-precision op."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import fx

from fp8pass._torch import tensors, thread_state
from fp8pass._torch.tensors import fake_value
from fp8pass.cost import attention as cost
from fp8pass.cost import cards
from fp8pass.layers.selection import Choice
from fp8pass.layers.structure import Layer, Owner
from fp8pass.ops import support
from fp8pass.ops.attention import ATTENTION, SDPA, Arguments, memory_order, why_unsupported
from fp8pass.passes.pre_grad.thresholds import Policy
from fp8pass.recipes import AttentionRecipe
from fp8pass.report import Decision, log


class AttentionCall(NamedTuple):
    node: fx.Node
    values: Arguments  # with fake tensors
    owner: Owner  # the module that makes the call
    layer: Layer
    choice: Choice
    obstacle: str | None = None  # why the place where it stands rules it out

    @property
    def multiply_adds(self) -> int:
        query, key = self.values[:2]
        return query.numel() * key.shape[-2] * (1 if self.values.is_causal else 2)


def arguments_of(node: fx.Node) -> Arguments:
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), fake_value)
    return Arguments(*args, **kwargs)


def is_attention(node: fx.Node) -> bool:
    return node.op == "call_function" and node.target in SDPA


def _why_not(call: AttentionCall, device: support.Device) -> str | None:
    if call.choice.attention is None or call.obstacle:
        return call.choice.reason or call.obstacle
    if fake_value(call.node).requires_grad:
        return "it needs a gradient, and low-precision attention has no backward; for inference, use torch.no_grad()"
    if thread_state.is_in_function_forward():
        return "it runs inside an autograd Function, such as a reentrant checkpoint, whose backward may recompute it"
    return why_unsupported(call.values) or device.why_no_fp8


def _work(values: Arguments, batch: int) -> cost.AttentionWork:
    heads, key_heads = (batch * tensors.size_hint(x.shape[1]) for x in values[:2])
    return cost.AttentionWork(heads, key_heads, int(values.query.shape[3]), bool(values.is_causal))


def _threshold(call: AttentionCall, recipe: AttentionRecipe, device: support.Device, always: bool) -> tuple:
    """Return how many queries and keys the call needs, or None if no number will do, and the reason for fewer.

    The cost model is asked about one sequence, so that a sequence's result does not depend on the batch around it.
    """
    if call.choice.pinned:
        tokens = dict(call.choice.pinned).get(False)
        return (
            tokens,
            f"the plan uses FP8 only from {tokens} queries and keys" if tokens else "not converted in the plan",
        )
    if not always and device.capability[0] in cost.SLOWER_ON:
        return None, f"on {device.name} only the plain kernel runs, which is expected to lose; when='always' uses it"
    card = cards.rates_of(device)
    tokens = 0 if always or card is None else cost.break_even(card, _work(call.values, 1))
    if tokens is not None and tokens <= recipe.min_tokens:
        return recipe.min_tokens, f"it has fewer than {recipe.min_tokens} queries or keys"
    verdict = f"win only from {tokens} queries and keys" if tokens else "lose at any length"
    return tokens, f"FP8 is predicted to {verdict}; when='always' converts it from {recipe.min_tokens}"


def decide_attention(call: AttentionCall, policy: Policy) -> Decision:
    """A dynamic length gets a guard."""
    result, values, recipe = fake_value(call.node), call.values, call.choice.attention
    device = policy.device or support.describe(result.device)
    reason, shape, min_tokens, speedup = _why_not(call, device), "", None, None
    if reason is None and recipe is not None:
        card, lengths = cards.rates_of(device), [x.shape[2] for x in values[:2]]
        hints = list(map(tensors.size_hint, lengths))
        min_tokens, too_short = _threshold(call, recipe, device, policy.always)
        if min_tokens is None or not all(n >= min_tokens for n in (lengths if policy.may_guard else hints)):
            reason = too_short
        if card is not None and device.capability[0] not in cost.SLOWER_ON:
            speedup = round(cost.speedup(card, _work(values, tensors.size_hint(result.shape[0])), *hints), 2)
        queries, keys = (tensors.static_size(length) or "any" for length in lengths)
        shape = f"{queries} queries x {keys} keys"
    log.debug("%s (%s): %s", call.layer.name, shape, reason or "converted")
    return Decision(
        name=call.layer.name,
        converted=reason is None,
        reason=reason or "",
        shape=shape,
        training=result.requires_grad,
        min_tokens=min_tokens,
        predicted_speedup=speedup,
        is_attention=True,
        attention=recipe,
    )


def replace_attention(call: AttentionCall) -> None:
    """The node itself changes, so whatever else refers to it stays valid."""
    node, values, result = call.node, call.values, fake_value(call.node)
    operands = Arguments(*node.args, **node.kwargs)[:3]
    scale = None if values.scale is None else float(values.scale)
    args: Any = (*operands, scale, bool(values.is_causal), result.dtype, memory_order(result))
    node.target, node.args, node.kwargs = ATTENTION, args, {}
