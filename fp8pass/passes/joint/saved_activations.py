"""Before the partitioner: steer what the forward keeps for the backward."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from fp8pass._torch import inductor
from fp8pass._torch.tensors import call, fake_value
from fp8pass.ops.dispatch import MATMUL_OPS
from fp8pass.ops.library import BALANCE, QUANTIZE_EACH, QUANTIZE_ROWS, TRANSPOSE_CAST
from fp8pass.ops.scaled_mm import RESCALE
from fp8pass.passes import editing
from fp8pass.passes.producers import CONVERT, VIEWS, Producers, aten, keeps_rows, readers

SLICES = (operator.getitem, aten.split.Tensor, aten.split_with_sizes.default, aten.slice.Tensor, *VIEWS)


def expose_cast_factors(graph: fx.Graph) -> None:
    """Spell out the multiplication of X by its row factors, so that X is recomputed rather than saved.

    The partitioner never recomputes a value that an opaque op of the backward reads, but it does for a multiplication.
    `fuse_producers` folds it back into the cast, along with the norm or activation that was recomputed.
    """
    cast: Any
    for cast in graph.find_nodes(op="call_function", target=TRANSPOSE_CAST):
        parts, factors, dtype = cast.args
        if not factors:  # a nested region's graph comes by twice
            continue
        factor = factors[0].args[0] if factors[0].target == aten.expand.default else factors[0]
        if factor.target is operator.getitem and factor.args[0].target == BALANCE and factor.args[1] == 1:
            with graph.inserting_before(cast):
                cast.args = ([call(graph, aten.mul.Tensor, parts[0], factor)], [], dtype)


def _forward_producers(graph: fx.Graph) -> tuple[set[fx.Node], list[tuple[fx.Node, Producers]]]:
    """The forward's nodes, and the producers of each activation that it quantizes outside a checkpoint."""
    forward = editing.forward_nodes(graph)
    found = []
    if not forward.issuperset(graph.output_node().all_input_nodes):  # otherwise there is no backward
        quantize: Any
        for quantize in graph.find_nodes(op="call_function", target=QUANTIZE_ROWS):
            if quantize in forward and not inductor.is_checkpointed(quantize):
                (operand,) = quantize.args[0]
                found.append((quantize, Producers(operand)))
                found[-1][1].add(operand)
    return forward, found


def keep_norm_inputs(graph: fx.Graph) -> None:
    """Save the residual stream itself. Saving its addends takes as much memory, and backward reads them all."""
    for _, producers in _forward_producers(graph)[1]:
        sources = producers.cheapest_sources()
        summed = {source for step in producers.steps if step.op == "sum" for source in sources[step.args[0]]}
        for node, index in producers.computed.items():
            sixteen_bits = producers.steps[index].width > 1 and fake_value(node).dtype.itemsize == 2
            if index in summed and sixteen_bits and not keeps_rows(node) and not inductor.is_checkpointed(node):
                inductor.forbid_recompute(node)


def _comes_from_fp8_matmul(node: Any) -> bool:
    while node.target in SLICES:
        node = node.args[0]
    return node.target in MATMUL_OPS or node.target == RESCALE


def _replace_items(node: fx.Node, results: list[fx.Node]) -> None:
    user: Any
    for user in list(node.users):
        user.replace_all_uses_with(results[user.args[1]])
        node.graph.erase_node(user)
    node.graph.erase_node(node)


def store_activations_in_fp8(graph: fx.Graph) -> None:
    """Between two converted linears, let the backward see the activation function's inputs through FP8."""
    forward, found = _forward_producers(graph)
    quantize: Any
    for quantize, producers in found:
        if any(step.op == "sum" for step in producers.steps) or all(map(keeps_rows, producers.absorbed)):
            continue
        shapes = {
            node: shape
            for node in producers.matrices()
            if _comes_from_fp8_matmul(node)
            and all(reader in producers.absorbed for reader in readers(node) if reader in forward)
            and (shape := editing.shape_sources(node, []))
        }
        if not shapes:
            continue
        copies: dict[fx.Node, fx.Node] = {}
        with graph.inserting_before(quantize):
            dtypes = [quantize.args[1], *[torch.float8_e4m3fn] * len(shapes)]
            together = call(graph, QUANTIZE_EACH, [*quantize.args[0], *shapes], dtypes)
            results = editing.items(graph, together)
            for (node, shape), data, scale in zip(shapes.items(), results[2::2], results[3::2], strict=True):
                value = call(graph, aten.mul.Tensor, call(graph, CONVERT, data, torch.float32), scale)
                copies[node] = editing.reshape(graph, call(graph, CONVERT, value, fake_value(node).dtype), shape)
            for node in sorted(producers.absorbed):
                if not copies.keys().isdisjoint(node.all_input_nodes):
                    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda arg, new=copies: new.get(arg, arg))  # type: ignore[misc]
                    copies[node] = call(graph, node.target, *args, **kwargs)  # type: ignore[arg-type]
        _replace_items(quantize, results)
        forward.add(together)
        for node, copy in copies.items():
            node.replace_all_uses_with(copy, lambda user: user not in forward)
        editing.erase_unused(graph, copies.values())
    inductor.sort_topologically(graph)
    graph.lint()


def separate_quantizes(graph: fx.Graph) -> None:
    """After the partitioner: take apart what `store_activations_in_fp8` tied together."""
    together: Any
    for together in graph.find_nodes(op="call_function", target=QUANTIZE_EACH):
        with graph.inserting_before(together):
            quantizes = [
                call(graph, QUANTIZE_ROWS, [matrix], dtype) for matrix, dtype in zip(*together.args, strict=True)
            ]
            results = [item for quantize in quantizes for item in editing.items(graph, quantize)]
        _replace_items(together, results)
