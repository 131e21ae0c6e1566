"""Find whole layers of gated experts: two grouped matmuls, the activation between them, and the routing around them.

If the routing is spelled in a way that expert_flow.py does not know, the layer is the two matmuls and the activation.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from fp8pass._torch import mutation
from fp8pass._torch.tensors import fake_value, outside_tracing, static_size, statically_known_true
from fp8pass.kernels.experts.gates import identify, probe_input
from fp8pass.passes.editing import ancestors, reachable
from fp8pass.passes.pre_grad.expert_flow import (
    CASTS,
    RULES,
    Kind,
    Role,
    RoleCall,
    derive,
    has_kind,
    op_name,
    same_shape,
)
from fp8pass.passes.pre_grad.match import ExpertLayer, Site
from fp8pass.passes.pre_grad.writes import Writes, certainly_written, state_change_between

# These are run on the probe. None of them moves a value to another row.
_ACTIVATION_OPS = {"chunk", "split", "slice", "getitem", "silu", "gelu", "sigmoid", "mul", "add"}
_ACTIVATION_OPS |= {"clamp", "clamp_max", "clamp_min", "clip"}
_LONGEST_GATHER = 8  # in nodes, from the sort to the first matmul


def _leaves(arguments: Any) -> list[Any]:
    found: list[Any] = []
    fx.node.map_aggregate(arguments, found.append)
    return found


class _Flow:
    """The roles of the nodes that follow `start`, up to the layer's last."""

    def __init__(self, up: Site, down: Site, start: fx.Node | None) -> None:
        self.up, self.down, self.routed = up, down, start is not None
        self.roles: dict[fx.Node, Role] = {} if start is None else {start: Role(Kind.CHOICES, {})}
        self.members: list[fx.Node] = []  # every node that has had a role
        self.probe, self.constants = probe_input(up.widths[1]), set[float]()
        self.last = self._follow(up.node if start is None else start.next)

    def _follow(self, node: fx.Node) -> fx.Node | None:
        waiting = {self.up.node}
        while waiting or node < self.up.node:
            if node is self.up.node or not self.roles.keys().isdisjoint(node.all_input_nodes):
                role = self._role(node) if node.op in ("call_function", "call_method") else None
                self._record(node, role)
                if role and role.kind == (Kind.OUTPUT if self.routed else Kind.RESULTS) and "chunk" not in role.facts:
                    return node
                if role is not None and node >= self.up.node:
                    waiting.update(
                        user for known in (node, *certainly_written(node)) for user in known.users if user > node
                    )
            waiting.discard(node)
            node = node.next
        return None

    def _record(self, node: fx.Node, role: Role | None) -> None:
        """A write changes the role of the tensor that it is made to, and ends that of its other views."""
        for target in certainly_written(node):
            memory = mutation.memory_of(fake_value(target))
            self.roles = {n: r for n, r in self.roles.items() if mutation.memory_of(fake_value(n)) != memory}
            self.roles |= {} if role is None else {target: role}
        if role is not None:
            self.roles[node] = role
            self.members.append(node)

    def _role(self, node: fx.Node) -> Role | None:
        if node is self.up.node or node is self.down.node:
            return self._matmul(self.up if node is self.up.node else self.down)
        if not node.args or "out" in node.kwargs:
            return None
        name = op_name(node)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda source: self.roles.get(source, source))  # type: ignore[arg-type,return-value]
        operands = [self.roles.get(source) for source in node.all_input_nodes]
        if name in _ACTIVATION_OPS and all(has_kind(role, Kind.PROJECTED, Kind.ACTIVATED) for role in operands):
            return None if certainly_written(node) else self._activation(node)
        return RULES[name](RoleCall(node, args, kwargs)) if name in RULES else None

    def _activation(self, node: Any) -> Role | None:
        if op_name(node) == "getitem" and isinstance(fake_value(node.args[0]), Tensor):
            index = node.args[1]
            if not (isinstance(index, tuple) and all(part in (..., slice(None)) for part in index[:-1])):
                return None
        rows = fake_value(self.up.node).shape[:-1]
        if not all(isinstance(t, Tensor) and same_shape(t.shape[:-1], rows) for t in _leaves(fake_value(node))):
            return None
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda source: self.roles[source].value)
        self.constants.update(value for value in _leaves((node.args, node.kwargs)) if type(value) in (int, float))
        function = getattr(Tensor, node.target) if node.op == "call_method" else node.target
        sources = [self.roles[source] for source in node.all_input_nodes]
        settled = [role._replace(facts={"up_bias": None, **role.facts}) for role in sources]
        return derive(Kind.ACTIVATED, *settled, value=function(*args, **kwargs))

    def _matmul(self, site: Site) -> Role | None:
        x, offsets = self.roles.get(site.x), self.roles.get(site.offsets) if site.offsets else None
        if self.routed and not has_kind(offsets, Kind.OFFSETS):
            return None
        sources = [role for role in (x, offsets) if role is not None]
        if site is self.up:
            probe = self.probe.view(*[1] * (fake_value(site.node).dim() - 2), *self.probe.shape)
            fits = has_kind(x, Kind.GATHERED) or not self.routed
            return derive(Kind.PROJECTED, *sources, value=probe, experts=site.experts) if fits else None
        if x is None or x.kind != Kind.ACTIVATED or not (self.routed or site.offsets is self.up.offsets):
            return None
        gate = identify(self.probe, x.value.flatten(0, -2), self.constants)
        return gate and derive(Kind.RESULTS, *sources, gate=gate, experts=site.experts)

    def removable(self, result: fx.Node, writes: Writes) -> set[fx.Node]:
        """Return the members that nothing outside the layer needs. Whoever needs a tensor needs the writes to it."""
        members = set(self.members)
        shared = [node for node in members - {result} if not members.issuperset(node.users)]

        def needs(node: fx.Node) -> list[fx.Node]:
            return [n for n in (*node.all_input_nodes, *(w.node for w in writes.to([node]))) if n in members]

        return members - reachable(shared, needs)


def _sorted_tensors(up: Site) -> Iterator[fx.Node]:
    """Yield the vectors of integers whose sort may have ordered the first matmul's rows, nearest first."""
    level = [up.x]
    for _ in range(_LONGEST_GATHER):
        for node in level:
            source: Any = node.args[0] if op_name(node) in ("sort", "argsort") and node.args else None
            value = fake_value(source)
            if isinstance(value, Tensor) and value.dim() == 1 and value.dtype in (torch.int32, torch.int64):
                yield source
        level = list(dict.fromkeys(source for node in level for source in node.all_input_nodes))


def _final_cast(result: fx.Node) -> fx.Node | None:
    """Return the only reader of a layer's sum if it is a cast, as after routing weights in fp32."""
    cast, *others = result.users or [result]
    if others or op_name(cast) not in CASTS or cast.all_input_nodes != [result]:
        return None
    return cast if RULES["to"](RoleCall(cast, (Role(Kind.OUTPUT, {}),), {})) else None


def _layer(up: Site, down: Site, choices: fx.Node | None, writes: Writes) -> ExpertLayer | None:
    flow = _Flow(up, down, choices)
    if (result := flow.last) is None:
        return None
    facts = flow.roles[result].facts
    if choices is not None and (cast := _final_cast(result)):
        flow.members.append(result := cast)
    x, weights, chosen = facts.get("x", up.x), facts.get("weights"), facts.get("chosen", 1)
    if choices is not None:
        tokens, pairs = fake_value(x).shape[0], fake_value(choices).shape[0]
        sizes = (
            tokens * chosen,
            fake_value(result).shape[0],
            pairs if weights is None else fake_value(weights).numel(),
        )
        if not same_shape(sizes, (pairs, tokens, pairs)):
            return None
    nodes = sorted(flow.removable(result, writes))
    offsets = up.offsets if choices is None else None
    operands = (x, choices, offsets, weights, up.weight, facts.get("up_bias"), down.weight, facts.get("down_bias"))
    if not {up.node, down.node} <= set(nodes) or state_change_between(nodes[0], nodes[-1], set(nodes)):
        return None
    for operand in filter(None, operands):  # the op reads them where the result stands, and again in the backward
        first_reader = min((user for user in operand.users if user in flow.members), default=nodes[0])
        if operand in nodes or writes.to([operand], after=first_reader.prev):
            return None
    return ExpertLayer(operands, chosen, facts["gate"], result, tuple(nodes))


def match_layer(up: Site, down: Site, writes: Writes) -> ExpertLayer | None:
    """Return the layer whose two projections these sites are, if they are that."""
    sizes = [static_size(size) for site in (up, down) for size in fake_value(site.weight).shape]
    if None in sizes or up.widths[1] != 2 * down.widths[0] or statically_known_true(up.tokens == 0):
        return None
    if up.node not in ancestors([down.x], up.node):
        return None
    attempt = functools.partial(_layer, up, down, writes=writes)
    with outside_tracing():
        return next(filter(None, map(attempt, [*_sorted_tensors(up), None])), None)
