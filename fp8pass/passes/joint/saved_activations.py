"""On the joint graph: steer what the forward keeps for the backward."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx

from fp8pass._torch import inductor, mutation
from fp8pass._torch.tensors import call, fake_value, static_size
from fp8pass.ops.experts.primitives import COMBINE
from fp8pass.ops.matmul.dispatch import MATMUL_OPS
from fp8pass.ops.matmul.scaled_mm import RESCALE
from fp8pass.ops.quantize import BALANCE, QUANTIZE_EACH, QUANTIZE_ROWS, TRANSPOSE_CAST
from fp8pass.passes import editing
from fp8pass.passes.producers import CONVERT, VIEWS, Producers, aten, is_elementwise, keeps_rows, readers, without_views
from fp8pass.recipes import Recipe
from fp8pass.report import log

SLICES = (operator.getitem, aten.split.Tensor, aten.split_with_sizes.default, aten.slice.Tensor, *VIEWS)


def _is_recomputable(node: fx.Node) -> bool:
    """Return whether a node is of the cheap kinds that the partitioner repeats in the backward."""
    return node.target in SLICES or is_elementwise(node) or getattr(node.target, "is_view", False)


def _reading_further_inputs(graph: fx.Graph, activations: set[fx.Node]) -> set[fx.Node]:
    """Return the values that only a graph input which the backward otherwise leaves alone could bring back.

    The caller may overwrite such an input once the graph returns, as `h += block(h)` or a running mean does. A trained
    vector, such as a norm's bias, changes only after the backward.
    """
    forward = editing.forward_nodes(graph)

    def sources(node: fx.Node) -> list[fx.Node]:
        repeated = node not in forward or (_is_recomputable(node) and node not in activations)
        return node.all_input_nodes if repeated else []

    def onward(node: fx.Node) -> list[fx.Node]:
        return [] if node in activations else [user for user in node.users if _is_recomputable(user)]

    held = editing.reachable([node for node in graph.nodes if node not in forward and node.op != "output"], sources)
    trained = {node for node in mutation.inputs_with_gradients(graph) if _is_vector(fake_value(node))}
    inputs = {node for node in graph.find_nodes(op="placeholder") if isinstance(fake_value(node), Tensor)}
    return editing.reachable(inputs - held - trained, onward)


def _is_vector(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.dim() < 2 or static_size(value.shape[-2]) == 1)


def _scales_activation(cast: Any) -> bool:
    """Return whether a cast is that of X in `grad_weight`, which takes the second result of BALANCE as its factor."""
    if not (factors := cast.args[1]):  # a nested region's graph comes by twice
        return False
    factor = _unexpanded(factors[0])
    return factor.target is operator.getitem and factor.args[0].target == BALANCE and factor.args[1] == 1


def _unexpanded(node: Any) -> Any:
    return node.args[0] if node.target == aten.expand.default else node


def expose_cast_factors(graph: fx.Graph) -> None:
    """Spell out the multiplication of X by its row factors, so that X is recomputed rather than saved.

    The partitioner never recomputes a value that an opaque op of the backward reads, but it does for a multiplication.
    `fuse_producers` finds such a cast by its empty list of factors, and folds the multiplication back into it, along
    with the norm or activation that was recomputed.
    """
    casts: list[Any] = list(filter(_scales_activation, graph.find_nodes(op="call_function", target=TRANSPOSE_CAST)))
    if not casts:
        return
    must_be_saved = _reading_further_inputs(graph, {without_views(cast.args[0][0]) for cast in casts})
    for cast in casts:
        (x,), (factor,), dtype = cast.args
        if without_views(x) in must_be_saved:
            log.debug("%s is saved: recomputing it would read an input that the caller may overwrite", without_views(x))
            continue
        with graph.inserting_before(cast):
            cast.args = ([call(graph, aten.mul.Tensor, x, _unexpanded(factor))], [], dtype)


def _summed(producers: Producers) -> list[fx.Node]:
    """Return the computed nodes from which a backward would most cheaply get the values that a norm sums."""
    sources = producers.cheapest_sources()
    summed = {source for step in producers.steps if step.op == "sum" for source in sources[step.args[0]]}
    return [node for node, index in producers.computed.items() if index in summed and producers.steps[index].width > 1]


def _forward_producers(graph: fx.Graph) -> tuple[set[fx.Node], list[tuple[fx.Node, Producers]]]:
    """Return the forward's nodes, and the producers of each activation that it quantizes outside a checkpoint.

    Each walk stops at the activations and norm inputs of earlier ones, so none follows the residual stream far.
    """
    forward = editing.forward_nodes(graph)
    found = []
    if not forward.issuperset(graph.output_node().all_input_nodes):  # otherwise there is no backward
        earlier: set[fx.Node] = set()
        quantize: Any
        for quantize in graph.find_nodes(op="call_function", target=QUANTIZE_ROWS):
            if quantize in forward and not inductor.is_checkpointed(quantize):
                (operand,) = quantize.args[0]
                producers = Producers(operand, earlier)
                producers.add(operand)
                earlier.update([without_views(operand), *_summed(producers)])
                found.append((quantize, producers))
    return forward, found


def keep_norm_inputs(graph: fx.Graph) -> None:
    """Save the residual stream itself. Saving its addends takes as much memory, and backward reads them all."""
    for _, producers in _forward_producers(graph)[1]:
        for node in _summed(producers):
            if fake_value(node).dtype.itemsize == 2 and not keeps_rows(node) and not inductor.is_checkpointed(node):
                inductor.forbid_recompute(node)


def activation_notices(recipes: Iterable[Recipe | None]) -> list[str]:
    """Return a warning for each recipe in use for which `store_activations_in_fp8` finds no quantize to join."""
    unserved = [r for r in dict.fromkeys(recipes) if r and not (r.reuses_rows and r.forward.casts[0].per_row)]
    return [
        f"activations='fp8' saves no memory with the recipe {recipe.name!r}, since it extends the kernel that "
        "quantizes an activation to FP8 by rows; use recipe='rowwise_fp8_wgrad' or 'rowwise', or a checkpoint"
        for recipe in unserved
    ]


def _comes_from_fp8_matmul(node: Any) -> bool:
    while node.target in SLICES:
        node = node.args[0]
    return node.target in MATMUL_OPS or node.target in (RESCALE, COMBINE)


def _replace_items(node: fx.Node, results: list[fx.Node]) -> None:
    user: Any
    for user in list(node.users):
        user.replace_all_uses_with(results[user.args[1]])
        node.graph.erase_node(user)
    node.graph.erase_node(node)


def store_activations_in_fp8(graph: fx.Graph) -> None:
    """Between two converted linears, let the backward see the activation function's inputs through FP8.

    Those inputs are quantized by the op that quantizes the activation, which keeps the partitioner from moving their
    quantizes into the backward. The backward then reads a copy of the activation that starts from the FP8 values.
    """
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
        log.debug("kept in FP8 for the backward: %s", list(shapes))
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
    """Post-grad: take apart what `store_activations_in_fp8` tied together."""
    together: Any
    for together in graph.find_nodes(op="call_function", target=QUANTIZE_EACH):
        with graph.inserting_before(together):
            quantizes = [
                call(graph, QUANTIZE_ROWS, [matrix], dtype) for matrix, dtype in zip(*together.args, strict=True)
            ]
            results = [item for quantize in quantizes for item in editing.items(graph, quantize)]
        _replace_items(together, results)
