"""The pass before autograd: walk a graph and its bodies, and replace the accepted sites with the FP8 op."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import fx

from fp8pass._torch import dynamo
from fp8pass._torch.tensors import fake_value
from fp8pass.layers.selection import Selection
from fp8pass.layers.structure import Layer, Owner
from fp8pass.ops.head.returned_logits import ReturnedLogits
from fp8pass.ops.library import encode_recipe
from fp8pass.ops.linear.expanded import EXPANDED_LINEAR
from fp8pass.ops.linear.trained import LINEAR
from fp8pass.ops.matmul.dispatch import plain_calls
from fp8pass.passes.editing import ancestors, copy_graph
from fp8pass.passes.pre_grad.attention import (
    AttentionCall,
    arguments_of,
    decide_attention,
    is_attention,
    replace_attention,
)
from fp8pass.passes.pre_grad.decide import Policy, decide
from fp8pass.passes.pre_grad.expand import Expansion, expand
from fp8pass.passes.pre_grad.experts import join_layers, replace_layer, replace_stack
from fp8pass.passes.pre_grad.group import Candidate, SharedInput, rule_out_overwritten
from fp8pass.passes.pre_grad.head import OnReturn, decide_heads, replace_head
from fp8pass.passes.pre_grad.match import Origin, Origins, match, propagate
from fp8pass.passes.pre_grad.match_head import loss_trails, match_called_op
from fp8pass.passes.pre_grad.match_stored import erase_stored, gemm_in_function
from fp8pass.passes.pre_grad.writes import copy_overwritten_operands
from fp8pass.report import Decision


class Namer(Protocol):
    """Names a graph's inputs and layers, which is done differently for Dynamo's graphs and for exported ones."""

    def origin(self, node: fx.Node) -> Origin | None:
        """The origin of an input or attribute of a graph."""

    def identify(self, node: fx.Node, matrix: fx.Node) -> tuple[Owner, Layer]:
        """The layer that `node` computes, given the input or attribute behind its weight."""

    def identify_attention(self, node: fx.Node) -> tuple[Owner, Layer]:
        """The module that calls attention at `node`, and that call as a layer."""


class Outcome(NamedTuple):
    verdicts: list[tuple[Candidate, Decision]]
    changed: bool
    checkpointed: bool
    returned_logits: Sequence[ReturnedLogits] = ()  # the caller must pass these to `reattaching`
    attention: Sequence[tuple[AttentionCall, Decision]] = ()


class _Body(NamedTuple):
    """One call's private copy of a higher-order op's body. Blocks that share a body may differ in their verdicts."""

    parent: fx.GraphModule
    call: fx.Node
    position: int
    copy: fx.GraphModule


class _Survey:
    def __init__(self, namer: Namer, selection: Selection) -> None:
        self.namer, self.selection = namer, selection
        self.candidates: list[Candidate] = []
        self.attention: list[AttentionCall] = []
        self.expansions: list[Expansion] = []
        self.bodies: list[_Body] = []  # innermost first

    def visit(self, gm: fx.GraphModule, outer: dict[fx.Node, fx.Node], origins: Origins, obstacle: str | None) -> None:
        """Survey a graph. `outer` maps a body's inputs to the same values in the outermost graph that has them."""
        for node in list(gm.graph.nodes):
            if node.op in ("placeholder", "get_attr"):
                if origin := origins.get(outer[node]) if node in outer else self.namer.origin(node):
                    origins[node] = origin
                continue
            if obstacle is None and (expansion := expand(node, origins)):
                self.expansions.append(expansion)
                for inner in expansion.nodes:
                    self._consider(inner, outer, origins, obstacle)
            self._consider(node, outer, origins, obstacle)
            if (name := dynamo.region_name(node)) and not gemm_in_function(node):
                self._enter(gm, node, name, outer, origins, obstacle)

    def _consider(self, node: fx.Node, outer: dict[fx.Node, fx.Node], origins: Origins, obstacle: str | None) -> None:
        propagate(node, origins)
        if self.selection.covers_attention and is_attention(node):
            owner, layer = self.namer.identify_attention(node)
            choice = self.selection.choose(layer)
            self.attention.append(AttentionCall(node, arguments_of(node), owner, layer, choice, obstacle))
        if site := match(node, origins) or match_called_op(node):
            matrix = (origins[site.weight].matrix if site.weight in origins else None) or outer.get(
                site.weight, site.weight
            )
            if matrix.op in ("placeholder", "get_attr"):
                owner, layer = self.namer.identify(node, matrix)
                if not site.stacked or site.offsets or layer.role == "experts":  # not every bmm is a layer
                    self.candidates.append(Candidate(site, owner, layer, self.selection.choose(layer), obstacle))

    def _enter(
        self,
        gm: fx.GraphModule,
        call: fx.Node,
        name: str,
        outer: dict[fx.Node, fx.Node],
        origins: Origins,
        obstacle: str | None,
    ) -> None:
        operands = {id(fake_value(node)): outer.get(node, node) for node in call.all_input_nodes}
        for position, arg in enumerate(call.args):
            body = getattr(gm, str(arg.target), None) if isinstance(arg, fx.Node) and arg.op == "get_attr" else None
            if not isinstance(body, fx.GraphModule):
                continue
            if name in dynamo.PLAIN_REGIONS and obstacle is None:
                body = _copy(body)
                given = zip(
                    body.graph.find_nodes(op="placeholder"), call.args[dynamo.PLAIN_REGIONS[name][1] :], strict=False
                )
                self.visit(
                    body,
                    {inner: outer.get(node, node) for inner, node in given if isinstance(node, fx.Node)},
                    origins,
                    None,
                )
                self.bodies.append(_Body(gm, call, position, body))
            else:
                inputs = body.graph.find_nodes(op="placeholder")
                bound = {node: operands[id(fake_value(node))] for node in inputs if id(fake_value(node)) in operands}
                self.visit(
                    body, bound, origins, obstacle or f"it is inside {name}, which has its own backward; move it out"
                )


def _copy(body: fx.GraphModule) -> fx.GraphModule:
    copy = fx.GraphModule(body, copy_graph(body.graph))
    copy.meta = dict(body.meta)
    return copy


def _fingerprint(body: fx.GraphModule) -> tuple[str, ...]:
    return tuple(module.code for module in body.modules() if isinstance(module, fx.GraphModule))


def _install(body: _Body, installed: dict[Any, str]) -> None:
    """Point a call at its rewritten body. Calls whose bodies came out alike still share one."""
    parent, call, position, copy = body
    original: Any = call.args[position]
    key = (parent, original.target, _fingerprint(copy))
    if key not in installed:
        installed[key] = f"{original.target}_fp8_{len(installed)}"
        dynamo.show_policy_plain_matmuls(copy, plain_calls)
        parent.add_submodule(installed[key], copy)
    with parent.graph.inserting_before(call):
        attribute = parent.graph.get_attr(installed[key])
    attribute.meta = dict(original.meta)
    call.update_arg(position, attribute)
    if dynamo.region_name(call) == "invoke_subgraph":
        call.update_arg(position + 1, installed[key])
    if not original.users:
        parent.graph.erase_node(original)
        if not parent.graph.find_nodes(op="get_attr", target=original.target):
            delattr(parent, original.target)


def _replace(group: SharedInput) -> None:
    sites = [member.site for member in group]
    leader, recipe = sites[0].node, group[0].recipe
    graph, key = leader.graph, "example_value" if "example_value" in leader.meta else "val"
    assert recipe is not None

    def add(like: fx.Node, value: Any, target: Callable[..., Any], *args: Any) -> fx.Node:
        node = graph.call_function(target, args)
        node.meta = {**like.meta, key: value}
        return node

    for node in sorted(ancestors([operand for site in sites for operand in site.operands], leader)):
        if node > leader:
            leader.prepend(node)
    with graph.inserting_before(leader):
        weights = [
            add(leader, fake_value(site.weight).t(), torch.ops.aten.t.default, site.weight)
            if site.transposed
            else site.weight
            for site in sites
        ]
        values = [fake_value(site.node) for site in sites]
        rest = ([site.bias for site in sites], values[0].dtype, encode_recipe(recipe))
        if stored := [site.stored for site in sites if site.stored]:
            parts = [part for linear in stored for part in linear.weight]
            call = add(leader, values, EXPANDED_LINEAR, sites[0].x, parts, *rest, *stored[0].storage)
        else:
            call = add(leader, values, LINEAR, sites[0].x, weights, *rest)
        results = [add(site.node, values[index], operator.getitem, call, index) for index, site in enumerate(sites)]
    for site, result in zip(sites, results, strict=True):
        earlier_call: Any = site.node.args[0] if site.fixed_recipe else None
        site.node.replace_all_uses_with(result)
        (erase_stored if site.stored else graph.erase_node)(site.node)
        if earlier_call:
            graph.erase_node(earlier_call)


def _adopt(expansion: Expansion) -> dict[fx.Node, fx.Node]:
    """Put an expansion to use, and return the nodes that it erases with those that take their places."""
    original, _, result = expansion
    users: list[Any] = list(original.users)
    moved = {original: result} if isinstance(result, fx.Node) else {user: result[user.args[1]] for user in users}
    expansion.adopt()
    return moved


def _following(candidates: Sequence[Candidate], moved: dict[fx.Node, fx.Node]) -> list[Candidate]:
    return [c._replace(site=replace(c.site, x=moved[c.site.x])) if c.site.x in moved else c for c in candidates]


def _adopt_heads(survey: _Survey, graph: fx.Graph) -> None:
    """Spell out a head that is written as an einsum, since only then can it be followed to its loss."""
    sites = {candidate.site.node for candidate in survey.candidates}
    spelled = {expansion.original: expansion for expansion in survey.expansions}
    for _, nodes in list(loss_trails(graph)) if spelled else ():
        source = next((node for node in nodes if node in sites or node in spelled), None)
        if source is not None and (expansion := spelled.pop(source, None)):
            survey.expansions.remove(expansion)
            survey.candidates = _following(survey.candidates, _adopt(expansion))


def rewrite_graph(
    gm: fx.GraphModule, namer: Namer, selection: Selection, policy: Policy, on_return: OnReturn = "decline"
) -> Outcome:
    """Convert a graph's selected linears in place, and return a verdict on every linear in it.

    The survey finds the linears, also in the bodies of checkpoints and other regions, and inside ops such as attention,
    which it spells out on trial. Then everything is decided: first the heads that feed a cross-entropy, then the other
    linears, in groups that share an input. Only then is the graph edited. A trial spelling or a body's private copy is
    kept only if it holds a converted layer, so a graph with none compiles as it would have.

    `on_return` says what to do with a head whose logits are among the graph's outputs.
    """
    survey = _Survey(namer, selection)
    survey.visit(gm, {}, {}, None)
    _adopt_heads(survey, gm.graph)
    candidates = join_layers(rule_out_overwritten(survey.candidates), policy)
    heads = decide_heads(candidates, gm.graph, selection, policy, on_return)
    linears = [candidate for candidate in candidates if candidate.site not in heads]
    groups, decisions = decide(linears, policy)
    verdicts = {pair[0].site: pair for pair in zip(linears, decisions, strict=True)}
    verdicts |= {site: (verdict.candidate, verdict.decision) for site, verdict in heads.items()}

    for group in groups:
        if group[0].site.expert_layer:
            replace_layer(group)
    # Last first, since a head's input may be an earlier head's logits.
    fused = [verdict.head for verdict in reversed(heads.values()) if verdict.head]
    returned = [output for head in fused for output in replace_head(head, on_return)]
    accepted = {member.site.node for group in groups for member in group}
    attention = [(call, decide_attention(call, policy)) for call in survey.attention]
    for call in (call for call, decision in attention if decision.converted):
        replace_attention(call)
        accepted.add(call.node)
    moved: dict[fx.Node, fx.Node] = {}
    for expansion in survey.expansions:
        if accepted.isdisjoint(expansion.nodes):
            expansion.discard()
        else:
            moved |= _adopt(expansion)
    changed = {node.graph for node in accepted}
    for group in reversed(groups):  # last first, since a site's input may be the site before it
        if not group[0].site.expert_layer:
            (replace_stack if group[0].site.stacked else _replace)(_following(group, moved))
    for graph in changed:
        copy_overwritten_operands(graph)
    installed: dict[Any, str] = {}
    checkpointed = False
    for body in survey.bodies:
        if body.copy.graph in changed:
            body.copy.graph.lint()
            body.copy.recompile()
            _install(body, installed)
            changed.add(body.parent.graph)
            checkpointed |= dynamo.region_name(body.call) == "tag_activation_checkpoint"
    gm.graph.lint()
    gm.recompile()
    converted = bool(changed) or any(verdict.decision.converted for verdict in heads.values())
    return Outcome([verdicts[candidate.site] for candidate in candidates], converted, checkpointed, returned, attention)
