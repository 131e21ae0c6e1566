"""Find the in-place writes of a graph from before autograd, and keep them from changing what a linear reads.

Version counters cannot tell: they miss writes through `.data`, and say nothing of where in the graph a write stands.
"""

from __future__ import annotations

import inspect
import operator
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

from fp8pass._torch import dynamo, mutation
from fp8pass._torch.tensors import fake_value, is_plain
from fp8pass.ops.linear.trained import LINEAR
from fp8pass.report import log

_OPERATORS = "setitem iadd isub imul itruediv ifloordiv imod ipow imatmul iand ior ixor ilshift irshift".split()  # noqa: SIM905
_IN_PLACE_NAMES = {*_OPERATORS, *(f"__{name}__" for name in _OPERATORS)}
# Methods with an in-place name that leave the values alone.
_METADATA_ONLY = {"requires_grad_", "detach_", "share_memory_"}
# Functions that write without saying so in their names: the argument that makes them write, and those written.
_QUIET_WRITERS: dict[Any, tuple[str, tuple[str, ...]]] = {
    F.embedding: ("max_norm", ("weight",)),
    F.embedding_bag: ("max_norm", ("weight",)),
    F.batch_norm: ("training", ("running_mean", "running_var")),
    F.instance_norm: ("running_mean", ("running_mean", "running_var")),
}
# Any other function in a graph was let in by `allow_in_graph`, and may do anything to its arguments.
_KNOWN_PACKAGES = {"torch", "_operator", "builtins", "math", "einops"}


class Write(NamedTuple):
    node: fx.Node
    certain: bool  # otherwise the node is a function or a region that we cannot see into


def _nodes_in(arguments: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.node.map_arg(arguments, found.append)
    return found


def _named_arguments(node: Any) -> dict[str, Any]:
    """Return a call's keyword arguments, and its positional ones too if the function is written in Python."""
    if not inspect.isfunction(node.target):
        return dict(node.kwargs)
    return {**dict(zip(node.target.__code__.co_varnames, node.args, strict=False)), **node.kwargs}


def certainly_written(node: Any) -> list[fx.Node]:
    if (by_schema := mutation.written_by_schema(node)) is not None:
        return _nodes_in(by_schema)
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    arguments = _named_arguments(node)
    written = [node.kwargs.get("out")]
    underscored = name.endswith("_") and not name.endswith("__") and node.target not in (operator.and_, operator.or_)
    if (underscored and name not in _METADATA_ONLY) or name in _IN_PLACE_NAMES or arguments.get("inplace"):
        written.append(node.args[0] if node.args else list(node.kwargs.values()))
    if node.target in _QUIET_WRITERS:
        switch, slots = _QUIET_WRITERS[node.target]
        written += [arguments.get(slot) for slot in slots if arguments.get(switch)]
    return _nodes_in(written)


def _is_opaque(node: Any) -> bool:
    """Return whether a node may write to any of its inputs, for all that we can tell."""
    if dynamo.region_name(node):
        owner = node.graph.owning_module
        found = [getattr(owner, arg.target, None) for arg in node.all_input_nodes if arg.op == "get_attr"]
        bodies = [body.graph for body in found if isinstance(body, fx.GraphModule)]
        return not bodies or any(Writes(body).to(body.find_nodes(op="placeholder")) for body in bodies)
    if node.op == "call_function" and mutation.written_by_schema(node) is None:
        return (getattr(node.target, "__module__", None) or "torch").partition(".")[0] not in _KNOWN_PACKAGES
    return node.op == "call_module"


class Writes:
    """The writes of one graph, by the memory that they change, so that a write to any alias of a tensor is found."""

    def __init__(self, graph: fx.Graph) -> None:
        self._by_memory: dict[Hashable, list[Write]] = defaultdict(list)
        for node in graph.nodes:
            if node.op.startswith("call"):
                for memory in _memories(certainly_written(node)):
                    self._by_memory[memory].append(Write(node, certain=True))
                for memory in _memories(node.all_input_nodes if _is_opaque(node) else ()):
                    self._by_memory[memory].append(Write(node, certain=False))

    def to(self, tensors: Iterable[fx.Node], after: fx.Node | None = None) -> list[Write]:
        """Return the writes to these tensors, in the graph's order, leaving out those up to `after`."""
        found = [write for memory in _memories(tensors) for write in self._by_memory.get(memory, ())]
        return sorted((write for write in found if after is None or write.node > after), key=lambda write: write.node)


def _memories(nodes: Iterable[fx.Node]) -> set[Hashable]:
    values = [fake_value(node) for node in nodes]
    flat = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
    return set(map(mutation.memory_of, flat)) - {None}


def state_change_between(first: fx.Node, last: fx.Node, ignored: Container[fx.Node] = ()) -> fx.Node | None:
    """Return a node from `first` up to `last` past which no op may be moved, such as entering autocast or `no_grad`."""
    node = first
    while node < last:
        changes_state = node.op.startswith("call") and (fake_value(node) is None or node.target in _METADATA_ONLY)
        if changes_state and node not in ignored:
            return node
        node = node.next
    return None


def why_overwritten(node: fx.Node, x: fx.Node, weight: fx.Node, writes: Writes) -> str | None:
    """Return why a linear must stay as it is because an operand that its backward reads is overwritten later.

    Autograd raises for such a program, unless the write goes through `.data`. Then the plain backward multiplies by
    the new values, as binarized networks intend. Ours cannot, since it casts them with the scales of the old ones.
    """
    for name, kept, other in (("input", x, weight), ("weight", weight, x)):
        read_again = fake_value(node).requires_grad and fake_value(other).requires_grad
        uncopied = fake_value(kept).dtype == fake_value(node).dtype
        if read_again and uncopied and (found := [write for write in writes.to([kept], node) if write.certain]):
            spelling = getattr(found[0].node.target, "__name__", found[0].node.target)
            return f"its {name} is overwritten by {spelling} before the backward reads it; write to a copy instead"
    return None


def copy_overwritten_operands(graph: fx.Graph) -> None:
    """Give each FP8 linear its own copy of any operand that is overwritten later.

    The op keeps its operands for the backward in cases where a plain linear keeps a copy, as under autocast, or keeps
    nothing. The clone only satisfies autograd: Inductor removes it once the graph is functional.
    """
    calls = graph.find_nodes(op="call_function", target=LINEAR)
    if not calls:
        return
    writes = Writes(graph)
    for call in calls:
        trains = any(result.requires_grad for result in fake_value(call))
        for operand in dict.fromkeys(_nodes_in(call.args[:2]) if trains else ()):
            if is_plain(fake_value(operand)) and (found := writes.to([operand], call)):
                with graph.inserting_before(call):
                    copy = graph.call_function(torch.ops.aten.clone.default, (operand,))
                key = "example_value" if "example_value" in call.meta else "val"
                copy.meta = {**call.meta, key: fake_value(operand).clone()}
                call.replace_input_with(operand, copy)
                log.debug("%s reads a copy of %s, which %s may overwrite", call, operand, found[0].node)
