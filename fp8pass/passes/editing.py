"""Edits to an ATen graph that keep it in order and keep a fake value on every node."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx

from fp8pass._torch import inductor, mutation
from fp8pass._torch.tensors import call, fake_value, static_size, statically_known_true

aten = torch.ops.aten


def reachable(start: Iterable[fx.Node], neighbours: Callable[[fx.Node], Iterable[fx.Node]]) -> set[fx.Node]:
    found = set(start)
    pending = list(found)
    while pending:
        for node in neighbours(pending.pop()):
            if node not in found:
                found.add(node)
                pending.append(node)
    return found


def ancestors(nodes: Iterable[fx.Node], earliest: fx.Node | None = None) -> set[fx.Node]:
    """Return the nodes and all that they depend on, back to `earliest`."""
    return reachable(nodes, lambda node: node.all_input_nodes if earliest is None or node > earliest else ())


def writes(graph: fx.Graph) -> list[fx.Node]:
    """Return the nodes of an ATen graph that write in place. After AOTAutograd they update the graph's inputs."""
    return [node for node in graph.nodes if node.op == "call_function" and mutation.written_by_schema(node)]


def forward_nodes(joint_graph: fx.Graph) -> set[fx.Node]:
    """Return the nodes that the forward must compute: for its outputs, or for the inputs that it updates."""
    updates = [node for node in writes(joint_graph) if not mutation.is_backward_write(node)]
    return ancestors([*inductor.forward_outputs(joint_graph), *updates])


def copy_graph(graph: fx.Graph) -> fx.Graph:
    result = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        copies[node] = result.node_copy(node, copies.__getitem__)
    return result


def items(graph: fx.Graph, node: fx.Node) -> list[fx.Node]:
    return [call(graph, operator.getitem, node, index) for index in range(len(fake_value(node)))]


def _size_source(size: Any, graph: fx.Graph, tensors: Iterable[fx.Node]) -> Any:
    """Return a size as an int, as a symbolic input of the graph, or as a tensor and its axis; else return None."""
    if static_size(size) is not None:
        return static_size(size)
    for node in itertools.chain(tensors, itertools.takewhile(lambda node: node.op == "placeholder", graph.nodes)):
        value = fake_value(node)
        if isinstance(value, torch.SymInt) and statically_known_true(value == size):
            return node
        for axis, length in enumerate(value.shape if isinstance(value, Tensor) else ()):
            if isinstance(length, torch.SymInt) and statically_known_true(length == size):
                return node, axis
    return None


def shape_sources(like: fx.Node, tensors: Iterable[fx.Node]) -> list[Any] | None:
    """Return where `reshape` can find each size of `like` without depending on it, or None if it cannot."""
    sources = [_size_source(size, like.graph, tensors) for size in fake_value(like).shape]
    return [-1 if source is None else source for source in sources] if sources.count(None) <= 1 else None


def reshape(graph: fx.Graph, node: fx.Node, sources: list[Any]) -> fx.Node:
    sizes = [call(graph, aten.sym_size.int, *source) if isinstance(source, tuple) else source for source in sources]
    return call(graph, aten.reshape.default, node, sizes)


def replace(replacements: dict[fx.Node, fx.Node], anchor: fx.Node) -> None:
    """Swap in nodes that stand just before `anchor`. Users that stood earlier move down to it."""
    for old, new in replacements.items():
        old.replace_all_uses_with(new)
    first = min(replacements.values())

    def earlier_users(node: fx.Node) -> list[fx.Node]:
        return [user for user in node.users if user < first]

    for node in sorted(reachable(replacements.values(), earlier_users)):
        if node < first:
            anchor.prepend(node)


def erase_unused(graph: fx.Graph, nodes: Iterable[fx.Node]) -> None:
    for node in sorted(set(nodes), reverse=True):
        if not node.users:
            graph.erase_node(node)
