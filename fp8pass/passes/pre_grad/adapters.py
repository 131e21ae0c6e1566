"""Before autograd, once the linears are converted: make one op of neighbouring linears and their LoRA adapters."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from fp8pass._torch import dynamo
from fp8pass._torch.tensors import count_rows, fake_value, is_plain, size_hint
from fp8pass.formats import ALIGNMENT, E4M3
from fp8pass.kernels.low_rank import MOST_ADAPTERS
from fp8pass.ops import support
from fp8pass.ops.library import decode_recipe
from fp8pass.ops.linear.adapted import ADAPTED_LINEAR
from fp8pass.ops.matmul.dispatch import plain_calls
from fp8pass.ops.matmul.plan import FEW_TOKENS
from fp8pass.ops.support import MODEL_DTYPES
from fp8pass.passes import editing
from fp8pass.passes.pre_grad.match_adapters import Adapter, Base, Mismatch, find_bases, match_adapter
from fp8pass.passes.pre_grad.writes import Writes, state_change_between
from fp8pass.report import log


class _Member(NamedTuple):
    base: Base
    adapter: Adapter | None

    @property
    def result(self) -> fx.Node:
        return self.adapter.result if self.adapter else self.base.node

    @property
    def operands(self) -> list[fx.Node]:
        base, adapter = self
        nodes: list[Any] = [base.x, *base.weight, base.bias, base.calibration]
        nodes += [adapter.down, adapter.up, adapter.input, *adapter.multipliers] if adapter else []
        return [node for node in nodes if node is not None]


def _why_not_base(base: Base) -> str | None:
    """Return why the op cannot compute a linear, or would be slower at it."""
    x, weight, result = map(fake_value, (base.x, base.weight.data, base.node))
    recipe, device, tokens = decode_recipe(base.recipe), support.describe(x.device), size_hint(count_rows(x))
    if not all(is_plain(fake_value(node)) for node in _Member(base, None).operands) or base.dtype not in MODEL_DTYPES:
        return "an operand is a tensor subclass or has no kernel for its dtype"
    if weight.requires_grad:
        return "the base's weight trains"
    if int(x.shape[-1]) % ALIGNMENT or int(result.shape[-1]) % ALIGNMENT or not weight.numel():
        return f"a width is not a multiple of {ALIGNMENT}"
    if not tokens or (tokens <= FEW_TOKENS and not result.requires_grad and not _feeds_training(base.node)):
        return "its token count is small or depends on the data"
    if base.weight.scale is not None:
        return device.why_no_kernels
    if not recipe.reuses_rows or any(spec.rhs.format != E4M3 for spec in recipe.steps[:2]):
        return f"the recipe {recipe.name!r} does not scale its weights by rows"
    return device.why_not(recipe)


def _feeds_training(node: fx.Node) -> bool:
    """Whether a reader needs gradients. A model's first adapted layer has none, but its sum with the adapter has."""
    return any(
        getattr(fake_value(user), "requires_grad", False) or (user.target in ("to", "clone") and _feeds_training(user))
        for user in node.users
    )


def _why_not_at(position: fx.Node, member: _Member, writes: Writes) -> str | None:
    """Return why a linear and its adapter cannot be computed just before `position`, or None if they can.

    An adapter may stand before its base, so its nodes can move down as well as up. Nothing that they pass either way
    may change a value that they read, or the state in which they run.
    """
    steps = member.adapter.nodes if member.adapter else ()
    start = min([position, *steps])
    moved_up = [node for node in editing.ancestors(member.operands, position) if node >= position]
    for node in moved_up:
        movable = node.op == "placeholder" or node.target in ("item", torch.ops.aten.t.default)
        if not (movable or node in steps or isinstance(fake_value(node), torch.SymFloat)):
            return f"its operand {node} is computed in between"
    read = [*member.operands, *(source for node in moved_up for source in node.all_input_nodes)]
    overwrites = writes.to(read, after=start)
    overwrites += [write for write in writes.to(steps, after=start) if write.node < member.result]
    if found := [write.node for write in overwrites if write.node not in steps]:
        return f"{found[0]} may write to an operand"
    if change := state_change_between(start, member.result):
        return f"{change} has a side effect in between, such as entering autocast"
    return None


def _member(base: Base, writes: Writes) -> _Member:
    try:
        member = _Member(base, match_adapter(base))
        if member.adapter and (reason := _why_not_at(base.call, member, writes)):
            raise Mismatch(reason)
    except Mismatch as reason:
        log.debug("what is added to %s is not fused as an adapter: %s", base.node, reason)
        return _Member(base, None)
    return member


def _may_join(member: _Member, group: list[_Member], writes: Writes) -> bool:
    ours, theirs = (
        (base.x, base.calibration, base.dtype, base.recipe, base.storage) for base in (member.base, group[0].base)
    )
    adapters = [adapter for _, adapter in (*group, member) if adapter]
    return (
        ours == theirs
        and len(adapters) <= MOST_ADAPTERS
        and len({adapter.kind for adapter in adapters}) <= 1
        and _why_not_at(group[0].base.call, member, writes) is None
    )


def _find_groups(graph: fx.Graph, share: bool) -> list[list[_Member]]:
    """Group neighbouring linears as `group_by_input` does, and return the groups that have an adapter."""
    groups: list[list[_Member]] = []
    writes = Writes(graph)
    for base in find_bases(graph):
        if reason := _why_not_base(base):
            log.debug("%s takes no fused adapter: %s", base.node, reason)
            continue
        member = _member(base, writes)
        if share and groups and _may_join(member, groups[-1], writes):
            groups[-1].append(member)
        elif _why_not_at(base.call, member, writes) is None:
            groups.append([member])
    return [group for group in groups if any(adapter for _, adapter in group)]


def _replace(group: list[_Member], checkpointed: bool) -> None:
    bases = [base for base, _ in group]
    adapters = {index: adapter for index, (_, adapter) in enumerate(group) if adapter}
    first = bases[0]
    position, graph = first.call, first.call.graph

    def add(like: fx.Node, value: Any, target: Callable[..., Any], *args: Any) -> fx.Node:
        node = graph.call_function(target, args)
        node.meta = {**like.meta, "example_value": value}
        return node

    def scaled_up(adapter: Adapter) -> fx.Node:
        up = adapter.up
        for multiplier in adapter.multipliers:
            up = add(adapter.result, fake_value(up), operator.mul, up, multiplier)
        return up

    for node in sorted(editing.ancestors([node for member in group for node in member.operands], position)):
        if node > position:
            position.prepend(node)
    with graph.inserting_before(position):
        values = [fake_value(member.result).to(first.dtype) for member in group]
        call = add(
            position,
            values,
            ADAPTED_LINEAR,
            first.x,
            [part for base in bases for part in base.weight],
            [base.bias for base in bases],
            [adapter.down for adapter in adapters.values()],
            [scaled_up(adapter) for adapter in adapters.values()],
            [adapter.input for adapter in adapters.values() if adapter.input],
            first.calibration,
            list(adapters),
            [adapter.factor for adapter in adapters.values()],
            first.dtype,
            next(iter(adapters.values())).dtype,
            checkpointed,
            first.recipe,
            *(first.storage or ())[:2],
        )
        for index, member in enumerate(group):
            result, wanted = add(member.result, values[index], operator.getitem, call, index), fake_value(member.result)
            if wanted.dtype != first.dtype:
                result = add(member.result, wanted, torch.ops.aten.to.dtype, result, wanted.dtype)
            member.result.replace_all_uses_with(result)
    replaced = [node for adapter in adapters.values() for node in adapter.nodes]
    editing.erase_unused(graph, [*replaced, *(node for base in bases for node in (base.node, base.call))])


def fuse_adapters(gm: fx.GraphModule, share: bool = True, checkpointed: bool = False) -> None:
    """Fuse the adapters in a graph of Dynamo's, and in the bodies of its checkpoints and other plain regions."""
    for node in gm.graph.nodes:
        if (name := dynamo.region_name(node)) in dynamo.PLAIN_REGIONS:
            body = getattr(gm, node.args[dynamo.PLAIN_REGIONS[name][0]].target)
            fuse_adapters(body, share, checkpointed or name == "tag_activation_checkpoint")
    groups = _find_groups(gm.graph, share)
    for group in reversed(groups):  # last first, since a group's input may be the result of the one before it
        log.debug("fused with their adapters: %s", ", ".join(base.node.name for base, _ in group))
        _replace(group, checkpointed)
    if groups:
        dynamo.show_policy_plain_matmuls(gm, plain_calls)
        gm.graph.lint()
        gm.recompile()
