"""Move what a training graph computes from its weights alone into one op, which keeps it for the next micro-batch.

Only the joint graph shows that a scale which the backward reads came from a weight, so the nodes are marked there. They
are moved once the graph is split, so that the option changes nothing about what the backward keeps.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, fx

from fp8pass._torch import inductor, mutation
from fp8pass._torch.tensors import GROUPED_MM, SCALED_MM, call, fake_value, static_size
from fp8pass.ops.weight_casts import WEIGHT_CASTS, encode_program
from fp8pass.passes import editing
from fp8pass.passes.producers import aten, is_elementwise
from fp8pass.report import log

_MARK = "fp8pass_from_weights"  # its value says whether the node is a weight itself
_MATMULS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default, SCALED_MM, GROUPED_MM)


def _is_view(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False)


def _is_repeatable(node: fx.Node) -> bool:
    """Whether a node is one of torch's ops or ours, with no side effect and no size that varies."""
    values = fake_value(node) if isinstance(fake_value(node), list | tuple) else [fake_value(node)]
    static = all(isinstance(x, Tensor) and None not in map(static_size, x.shape) for x in values)
    known = getattr(node.target, "namespace", "aten") in ("aten", "prims", "fp8pass")
    seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return node.op == "call_function" and static and known and not seeded and not node.is_impure()


def _is_write(node: fx.Node) -> bool:
    return bool(mutation.written_by_schema(node))


def _only_reads(node: Any) -> bool:
    """Whether a user of a kept value neither hands it to the caller nor can be turned into a write in place."""
    if _is_view(node):
        return all(map(_only_reads, node.users))
    ours = getattr(node.target, "namespace", None) == "fp8pass"
    return ours or node.target in _MATMULS or is_elementwise(node)


def mark_weight_casts(graph: fx.Graph, parameters: Collection[int]) -> None:
    """Joint: `parameters` are the positions of the inputs that are `nn.Parameter`s."""
    inputs = graph.find_nodes(op="placeholder")
    if not any(map(inductor.is_incoming_gradient, inputs)):
        return
    trained = mutation.inputs_with_gradients(graph).intersection(inputs[position] for position in parameters)
    from_weights = {node for node in trained if fake_value(node).dim() > 1 and not any(map(_is_write, node.users))}
    computed: set[fx.Node] = set()
    constants: set[fx.Node] = set()
    for node in graph.nodes:
        sources = set(node.all_input_nodes) - constants
        if sources <= from_weights and _is_repeatable(node):
            (from_weights if sources else constants).add(node)
            if sources and (not _is_view(node) or sources & computed):
                computed.add(node)
    unfit = [node for node in computed if not all(user in from_weights or _only_reads(user) for user in node.users)]
    # Inductor may yet drop a copy that stands between such a user and its source, so all of that work stays.
    staying = editing.reachable(unfit, lambda node: computed.intersection([*node.users, *node.all_input_nodes]))
    for node in from_weights - staying:
        node.meta[_MARK] = node.op == "placeholder"


def _extract(nodes: Collection[fx.Node], results: list[fx.Node]) -> tuple[fx.Graph, list[fx.Node]]:
    """Return some nodes as a graph, and its inputs. Equal work gets equal names, and so shares its results."""
    program, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    inputs = [node for node in sorted(nodes) if node.op == "placeholder"]
    for node in sorted(nodes):
        args: Any
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
        if node.op == "placeholder":
            copies[node] = program.placeholder(f"v{len(copies)}")
            continue
        target: Any = node.target
        is_amax = target == aten.amax.default and args[0].target == aten.abs.default
        if is_amax and fake_value(node).is_floating_point():  # run eagerly, abs would copy the weight
            target, args = aten.linalg_vector_norm.default, (args[0].args[0], math.inf, *args[1:])
        copies[node] = program.create_node(node.op, target, args, kwargs, f"v{len(copies)}")
    program.output([copies[node] for node in results])
    program.eliminate_dead_code()
    return program, inputs


def _may_move(node: fx.Node) -> bool:
    """Inductor's own passes may have put views and constants between the marked nodes."""
    if node.op == "placeholder":
        return _MARK in node.meta
    return _is_repeatable(node) and (_MARK in node.meta or _is_view(node) or not node.all_input_nodes)


def reuse_weight_casts(graph: fx.Graph) -> None:
    """Post-grad: replace the marked nodes."""
    movable: set[fx.Node] = set()
    for node in graph.nodes:
        if movable.issuperset(node.all_input_nodes) and _may_move(node):
            movable.add(node)

    def leaves(node: fx.Node) -> bool:
        return any(user not in movable or (_is_view(user) and leaves(user)) for user in node.users)

    computed = (node for node in sorted(movable) if node.op != "placeholder" and not _is_view(node))
    results = [node for node in computed if _MARK in node.meta and leaves(node)]
    moved = editing.ancestors(results)
    if not any(node.meta.get(_MARK) for node in moved):  # arithmetic on saved scales alone is best left fused
        return
    program, inputs = _extract(moved, results)
    log.debug("kept between micro-batches: %s", results)
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        kept = editing.items(graph, call(graph, WEIGHT_CASTS, encode_program(program), inputs))
    for node, replacement in zip(results, kept, strict=True):
        node.replace_all_uses_with(replacement)
    editing.erase_unused(graph, moved.difference(inputs))
    graph.lint()
