"""Decide which heads run with their cross-entropy, and replace each such loss with `linear_cross_entropy`.

A head that feeds a cross-entropy is never converted as an ordinary linear, even where this route is closed to it: FP8
logits raise a pretrained model's loss, and a row-wise gradient leaves up to a third of the vocabulary without any.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, fx

from fp8pass._torch import tensors
from fp8pass._torch.distributed import is_dtensor
from fp8pass._torch.tensors import fake_value
from fp8pass.cost import cards
from fp8pass.cost import head as cost
from fp8pass.layers.selection import Choice, Selection
from fp8pass.ops.head.cross_entropy import LINEAR_CROSS_ENTROPY, why_no_fp8_gradients
from fp8pass.ops.head.returned_logits import ReturnedLogits
from fp8pass.ops.library import source_hash
from fp8pass.passes.editing import erase_unused
from fp8pass.passes.pre_grad.group import Candidate
from fp8pass.passes.pre_grad.match import Site
from fp8pass.passes.pre_grad.match_head import Head, is_differentiable, losses_by_head, match_head, op_in_the_way
from fp8pass.passes.pre_grad.thresholds import Policy
from fp8pass.recipes import ROWWISE_FP8_WGRAD, Recipe
from fp8pass.report import Decision, log

aten = torch.ops.aten
# What to do if a graph returns its logits. With "reattach" the caller wraps the graph in `reattaching`, with "drop"
# they are replaced by None, and with "decline" their head is left alone.
OnReturn = Literal["reattach", "drop", "decline"]


class HeadVerdict(NamedTuple):
    candidate: Candidate
    decision: Decision
    head: Head | None = None  # set if its loss is to be replaced


def _decision(candidate: Candidate, reason: str | None) -> Decision:
    site, tokens = candidate.site, tensors.static_size(candidate.site.tokens)
    shape = " x ".join(map(str, ("any" if tokens is None else tokens, *site.widths)))
    recipe = candidate.recipe or ROWWISE_FP8_WGRAD
    return Decision(candidate.layer.name, reason is None, reason or "", recipe, shape, site.training, with_loss=True)


def _why_unfit(site: Site, policy: Policy) -> str | None:
    for value in map(fake_value, site.operands):
        if is_dtensor(value):
            return "it feeds a cross-entropy and is a DTensor, for which there is no vocabulary-parallel loss"
        if not tensors.is_plain(value):
            return f"an operand is a {type(value).__name__} that is a subclass, sparse, nested or under torch.func"
    return why_no_fp8_gradients(fake_value(site.x), fake_value(site.node).dtype, policy.device_of(site))


def _work(site: Site) -> cost.HeadWork:
    needs = [node is not None and is_differentiable(node) for node in (site.x, site.weight, site.bias)]
    return cost.HeadWork(*site.widths, needs[0], needs[1] or needs[2])


def why_recipe_declines(recipe: Recipe, work: cost.HeadWork) -> str | None:
    """Return why a recipe rules out FP8 for a gradient that the head needs, if it does."""
    if (
        not recipe.needs_fp8
        or (work.grad_input and not recipe.grad_input)
        or (work.grad_weight and not recipe.grad_weight)
    ):
        return f"it feeds a cross-entropy, and the recipe {recipe.name!r} keeps one of its gradients out of FP8"
    return None


def _why_ruled_out(candidate: Candidate, head: Head, outermost: fx.Graph, on_return: OnReturn) -> str | None:
    assert candidate.recipe is not None
    if head.node.graph is not outermost:
        return "it feeds a cross-entropy inside a checkpoint or another nested graph; call linear_cross_entropy there"
    if reason := why_recipe_declines(candidate.recipe, _work(head.site)):
        return reason
    if head.returned and on_return == "decline":
        return "the graph returns its logits, which then need the plain gradient too; detach them or leave them out"
    return None


def apply_threshold(
    decision: Decision, choice: Choice, rates: cards.Rates | None, work: cost.HeadWork, tokens: int, always: bool
) -> Decision:
    """Return `decision` as the plan or else the cost model settles it. A symbolic token count gets a guard."""
    pinned = dict(choice.pinned)
    least: int | None = 0
    if pinned:
        least = pinned.get(True, pinned.get(False))
    elif rates and not always:
        least = cost.break_even(rates, work)
    reason = ""
    if least is None:
        reason = "not converted in the plan" if pinned else "FP8 is predicted to lose at any token count"
    elif least and tokens < least:
        reason = f"{'the plan uses FP8' if pinned else 'FP8 is predicted to win'} only from {least} tokens"
    if reason and not pinned:
        reason += "; when='always' converts it"
    return replace(decision, converted=not reason, reason=reason, min_tokens=least)


def _weighed(candidate: Candidate, policy: Policy, always: bool) -> Decision:
    site = candidate.site
    rates, work, count = cards.rates_of(policy.device_of(site)), _work(site), tensors.size_hint(site.tokens)
    speedup = round(cost.speedup(rates, work, count), 2) if rates else None
    decision = replace(_decision(candidate, None), predicted_speedup=speedup)
    return apply_threshold(decision, candidate.choice, rates, work, site.tokens if policy.may_guard else count, always)


def _verdict(
    candidate: Candidate, losses: Sequence[fx.Node], outermost: fx.Graph, policy: Policy, on_return: OnReturn
) -> HeadVerdict:
    head = candidate.obstacle or _why_unfit(candidate.site, policy) or match_head(candidate.site, losses)
    if isinstance(head, str):
        return HeadVerdict(candidate, _decision(candidate, head))
    if reason := _why_ruled_out(candidate, head, outermost, on_return):
        return HeadVerdict(candidate, _decision(candidate, reason))
    # Dropping is asked for to save memory, and whether a model returns logits must not depend on the batch's size.
    decision = _weighed(candidate, policy, always=policy.always or on_return == "drop")
    return HeadVerdict(candidate, decision, head if decision.converted else None)


def _makes_logits(candidate: Candidate, losses: Sequence[fx.Node]) -> bool:
    """Return whether a linear counts as a head: either it reaches a loss through known ops, or its role says so."""
    return candidate.layer.role == "head" or not all(op_in_the_way(candidate.site, loss) for loss in losses)


def decide_heads(
    candidates: Sequence[Candidate], outermost: fx.Graph, selection: Selection, policy: Policy, on_return: OnReturn
) -> dict[Site, HeadVerdict]:
    """Return a verdict on each selected candidate that feeds a cross-entropy. The others are ordinary linears."""
    losses, verdicts = losses_by_head([candidate.site for candidate in candidates]), {}
    for candidate in candidates:
        site = candidate.site
        called = site.node.target is LINEAR_CROSS_ENTROPY
        if not called and (
            site not in losses or site.fixed_recipe or site.stacked or site.stored or candidate.gathered
        ):
            continue
        candidate = candidate._replace(choice=selection.choose(candidate.layer, with_loss=True))
        if called:  # the model asked for it, whatever the filter says
            reason = _why_unfit(site, policy) if site.training else "its loss needs no gradient"
            verdicts[site] = HeadVerdict(candidate, replace(_decision(candidate, reason), min_tokens=0))
        elif candidate.recipe and candidate.recipe.needs_fp8 and _makes_logits(candidate, losses[site]):
            verdicts[site] = _verdict(candidate, losses[site], outermost, policy, on_return)
    for _, decision, _ in verdicts.values():
        log.debug("%s (%s): %s", decision.name, decision.shape, decision.reason or decision.precision)
    return verdicts


def _add(like: fx.Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
    """Add a call at the graph's insertion point, with its fake value and the rest of another node's metadata."""
    node = tensors.call(like.graph, target, *args, **kwargs)
    node.meta = {**like.meta, "example_value" if "example_value" in like.meta else "val": node.meta["val"]}
    return node


def _token_sizes(like: fx.Node, tensor: fx.Node) -> list[Any]:
    sizes = map(tensors.static_size, fake_value(tensor).shape[:-1])
    return [_add(like, aten.sym_size.int, tensor, axis) if size is None else size for axis, size in enumerate(sizes)]


def _selected_rows(head: Head) -> fx.Node | None:
    """Return the numbers of the tokens that reach the loss, by slicing all numbers as the model slices its logits."""
    if not head.selections:
        return None
    like, x = head.node, head.site.x
    ones = _add(like, aten.new_ones.default, head.target, _token_sizes(like, x))
    rows = _add(like, aten.sub.Tensor, _add(like, aten.cumsum.default, _add(like, aten.view.default, ones, [-1]), 0), 1)
    for selection in head.selections:
        source: Any = selection.args[0]
        rows = _add(like, aten.reshape.default, rows, [*_token_sizes(like, source), 1])
        target: Any = getattr(aten, str(selection.target)) if selection.op == "call_method" else selection.target
        rows = _add(like, target, rows, *selection.args[1:], **selection.kwargs)
    return rows


def _detach_returned(head: Head, on_return: OnReturn) -> list[ReturnedLogits]:
    site, returned, output = head.site, head.returned, head.node.graph.output_node()
    outputs: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    found = []
    for position, node in enumerate(outputs[:]):
        if node in returned and on_return == "drop":
            outputs[position] = None
        elif node in returned:
            with node.graph.inserting_before(output):
                outputs[position] = _add(node, aten.detach.default, node)
            at, form = len(outputs), head.forms[node]
            layout = (at, at + 1, None if site.bias is None else at + 2, site.transposed, fake_value(site.node).dtype)
            found.append(ReturnedLogits(position, *layout, form.logit_scale, form.softcap))
    output.args = ((*outputs, *(site.operands if found else ())),)
    return found


def replace_head(head: Head, on_return: OnReturn) -> list[ReturnedLogits]:
    """Replace a head's loss with the op, and return the outputs that `reattaching` must restore.

    If anything else needs the logits, the graph still computes them and the op reads them. Otherwise the op computes
    them itself, a chunk at a time.
    """
    site, node, graph = head.site, head.node, head.node.graph
    returned = _detach_returned(head, on_return) if head.returned else []
    leave = not head.forms.keys().isdisjoint(graph.output_node().all_input_nodes)
    needed = leave or any(read.users and isinstance(fake_value(read), Tensor | list | tuple) for read in head.readers)
    with graph.inserting_before(node):
        weight = _add(node, aten.t.default, site.weight) if site.transposed else site.weight
        operands = (site.x, weight, site.bias, head.target, site.node if needed else None, _selected_rows(head))
        options = (fake_value(site.node).dtype, head.reduction, *head.loss, source_hash())
        result = graph.call_function(LINEAR_CROSS_ENTROPY, (*operands, *options))
        value = fake_value(node)
        result.meta = {**node.meta, "example_value" if "example_value" in node.meta else "val": value.float()}
        if head.negated:
            result = _add(node, aten.neg.default, result)
        if value.dtype != torch.float32:
            result = _add(node, aten.to.dtype, result, value.dtype)
    node.replace_all_uses_with(result)
    erase_unused(graph, [node, *head.forms])
    return returned
