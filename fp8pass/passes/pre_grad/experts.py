"""Which pairs of expert stacks are computed as one layer, and the rewrite of those and of lone stacks."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

from fp8pass._torch.tensors import fake_value, is_plain
from fp8pass.ops.experts import primitives
from fp8pass.ops.experts.stacks import BATCHED_LINEAR, GROUPED_LINEAR
from fp8pass.ops.experts.trained import EXPERTS, RECIPES
from fp8pass.ops.library import encode_recipe
from fp8pass.ops.support import MODEL_DTYPES, Device
from fp8pass.passes.pre_grad.group import Candidate, SharedInput
from fp8pass.passes.pre_grad.match_experts import match_layer
from fp8pass.passes.pre_grad.thresholds import Policy
from fp8pass.passes.pre_grad.writes import Writes
from fp8pass.report import log


def _why_apart(up: Candidate, down: Candidate, device: Device) -> str | None:
    if up.obstacle or down.obstacle or (up.recipe, up.choice.pinned) != (down.recipe, down.choice.pinned):
        return "they are not selected alike"
    if up.recipe not in RECIPES:
        return "the layer's kernels take only the recipes 'rowwise_fp8_wgrad' and 'rowwise'"
    if any(fake_value(node).dtype not in MODEL_DTYPES for node in (*up.site.operands, *down.site.operands)):
        return "an operand is not bfloat16, float16 or float32"
    width, hidden = up.site.widths[0], down.site.widths[0]
    for size in (width, down.site.widths[1]):
        if reason := primitives.why_not_sizes(up.site.experts or 0, size, hidden):
            return reason
    return device.why_no_grouped_matmul


def join_layers(candidates: Sequence[Candidate], policy: Policy) -> list[Candidate]:
    """Return the candidates, with `expert_layer` set on the sites of each pair of stacks that can run as one layer."""
    joined, writes = list(candidates), functools.cache(Writes)
    stacks = [index for index, candidate in enumerate(candidates) if candidate.site.stacked and candidate.recipe]
    for first, second in itertools.pairwise(stacks):
        up, down = joined[first], joined[second]
        if up.site.expert_layer or up.site.node.graph is not down.site.node.graph:
            continue
        layer = match_layer(up.site, down.site, writes(up.site.node.graph))
        if layer is None or not all(is_plain(fake_value(node)) for node in layer.operands if node):
            continue
        if reason := _why_apart(up, down, policy.device_of(up.site)):
            log.debug("%s and %s are not computed as one layer: %s", up.layer.name, down.layer.name, reason)
            continue
        routing = "with" if layer.routed else "without"
        log.debug("%s and %s are one layer, %s its routing", up.layer.name, down.layer.name, routing)
        joined[first], joined[second] = (c._replace(site=replace(c.site, expert_layer=layer)) for c in (up, down))
    return joined


def replace_layer(group: SharedInput) -> None:
    """Turn the layer's last node into the op, so that its readers need no change. Call this before any other edit."""
    layer, recipe = group[0].site.expert_layer, group[0].recipe
    assert layer is not None and recipe is not None
    call, options = layer.result, (layer.chosen, list(layer.gate), fake_value(layer.result).dtype)
    call.op, call.target, call.kwargs = "call_function", EXPERTS, {}
    call.args = (*layer.operands, *options, encode_recipe(recipe))
    for node in sorted(set(call.graph.nodes).intersection(layer.nodes[:-1]), reverse=True):  # layers may share a sort
        call.graph.erase_node(node)


def replace_stack(group: SharedInput) -> None:
    site, recipe, graph = group[0].site, group[0].recipe, group[0].site.node.graph
    assert recipe is not None
    op, extra = (GROUPED_LINEAR, site.offsets) if site.offsets else (BATCHED_LINEAR, fake_value(site.node).dtype)
    with graph.inserting_before(site.node):
        call = graph.call_function(op, (site.x, site.weight, extra, encode_recipe(recipe)))
    call.meta = dict(site.node.meta)
    site.node.replace_all_uses_with(call)
    graph.erase_node(site.node)
