"""Compile a block's graph for the kept tokens of a padded batch, with ranges of keys in place of its dense mask.

Dynamo has traced the block on the padded batch, so its guards and the block's Python have seen the true sizes. If the
graph treats each token by itself apart from masked attention, it is just as valid for one row of any length. It is
compiled for that, and each call packs its inputs and unpacks its outputs. Otherwise only the mask is replaced.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fp8pass._torch import dynamo, symbols
from fp8pass._torch.tensors import fake_value, static_size
from fp8pass.ops import range_attention
from fp8pass.ops.attention import Arguments
from fp8pass.ops.packing import GRANULE, HINTS, Axes, Hints, Packing
from fp8pass.passes.pre_grad.attention import arguments_of, is_attention
from fp8pass.passes.pre_grad.tokenwise import MixesTokens, Tokens, check_tokenwise

Compile = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]
_OTHER_USE = "a block uses its mask other than in scaled_dot_product_attention over its own positions"


def take_hints(gm: fx.GraphModule) -> Hints | None:
    """Remove the call of `HINTS` from a graph, and return its arguments, in which the tensors are nodes."""
    for node in gm.graph.find_nodes(op="call_function", target=HINTS):
        hints = Hints(*node.args)  # type: ignore[arg-type]
        gm.graph.erase_node(node)
        gm.recompile()
        return hints
    return None


def _attention_on(mask: fx.Node, hidden: Tensor) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Yield each call of attention that reads a mask, with the mask's node in that call's graph."""
    for user in mask.users:
        region = dynamo.region_name(user)
        if region in dynamo.PLAIN_REGIONS and region != "invoke_subgraph":
            position, first = dynamo.PLAIN_REGIONS[region]
            body = getattr(mask.graph.owning_module, user.args[position].target)  # type: ignore[union-attr, arg-type]
            inner = body.graph.find_nodes(op="placeholder")[user.args.index(mask) - first]
            yield from _attention_on(inner, hidden)
        elif is_attention(user) and Arguments(*user.args, **user.kwargs).attn_mask is mask:
            values = arguments_of(user)
            sizes = [(x.shape[0], x.shape[2]) for x in values[:3] if x.dim() == 4]
            fits = len(sizes) == 3 and all(all(map(symbols.are_same, pair, hidden.shape[:2])) for pair in sizes)
            if not fits or values.is_causal or symbols.free_symbols([values.dropout_p, values.scale]):
                raise MixesTokens(_OTHER_USE)
            dtype = fake_value(user).dtype
            if reason := range_attention.why_unsupported(*(x.to(dtype) for x in values[:3])):
                raise MixesTokens(reason)
            yield user, mask
        elif user.users or isinstance(fake_value(user), Tensor) or user.op == "output":  # reading a size is no use
            raise MixesTokens(_OTHER_USE)


def _before_repeat(node: fx.Node) -> fx.Node | None:
    """If a node repeats each head, as transformers' `repeat_kv` does, return the 5-D node that it expands."""
    if node.target not in ("reshape", torch.reshape) or not isinstance(expanded := node.args[0], fx.Node):
        return None
    if expanded.target != "expand" or not isinstance(source := expanded.args[0], fx.Node):
        return None
    repeated, wide, narrow = (fake_value(each).shape for each in (node, expanded, source))
    if len(wide) != 5 or len(narrow) != 5 or static_size(narrow[2]) != 1:
        return None
    expected = [(wide[0], wide[1] * wide[2], *wide[3:]), (*wide[:2], 1, *wide[3:])]
    fits = all(all(map(symbols.are_same, *pair)) for pair in zip((repeated, narrow), expected, strict=True))
    return source if fits else None


def unrepeated_operands(call: fx.Node) -> list[fx.Node]:
    """Return attention's queries, and its keys and values before any repeat of their heads. This may insert nodes."""
    operands: list[Any] = list(Arguments(*call.args, **call.kwargs)[:3])
    sources = [_before_repeat(node) for node in operands[1:]]
    if all(sources) and symbols.are_same(*(fake_value(source).shape[1] for source in sources)):
        operands[1:] = [call.graph.call_method("squeeze", (source, 2)) for source in sources]
    return operands


def _use_ranges(call: fx.Node, ranges: fx.Node) -> None:
    graph, values = call.graph, arguments_of(call)
    scale = static_size(values.query.shape[-1]) ** -0.5 if values.scale is None else values.scale  # type: ignore[operator]
    with graph.inserting_before(call):
        operands = [graph.call_method("to", (each, fake_value(call).dtype)) for each in unrepeated_operands(call)]
    call.target, call.kwargs = range_attention.RANGE_ATTENTION, {}
    call.args = (*operands, ranges, float(scale), float(values.dropout_p))
    graph.owning_module.recompile()  # type: ignore[union-attr]


class _Layout:
    """What each input and output of a graph becomes."""

    def __init__(self, gm: fx.GraphModule, hints: Hints) -> None:
        self.inputs = gm.graph.find_nodes(op="placeholder")
        self.handle = self.inputs.index(hints.handle)
        self.masks = [self.inputs.index(mask) for mask in hints.masks if mask.users]  # type: ignore[attr-defined]
        self.axes: dict[int, Axes] = {}  # of the inputs that are packed
        self.outputs: list[Axes | None] = []
        self.tokens: Tokens | None = None

    def pack(self, gm: fx.GraphModule, tokens: Tokens, calls: list[fx.Node]) -> None:
        """Find the tokens in the inputs and outputs, or raise `MixesTokens` and change nothing."""
        values = {n: fake_value(node) for n, node in enumerate(self.inputs) if node.users and n not in self.masks}
        tensors = {n: value for n, value in values.items() if isinstance(value, Tensor)}
        check_tokenwise(gm, tokens, calls, [value for value in tensors.values() if tokens.occur_in(value)])
        results = [fake_value(node) for node in gm.graph.output_node().args[0]]  # type: ignore[union-attr]
        outputs = [tokens.axes(value.shape) if isinstance(value, Tensor) else None for value in results]
        for value, axes in zip(results, outputs, strict=True):
            if tokens.occur_in(value) and (axes is None or (axes.row is None and not axes.merged)):
                raise MixesTokens("a block returns something that depends on the batch's length but not on its rows")
        self.axes = {n: axes for n, value in tensors.items() if (axes := tokens.axes(value.shape))}
        self.outputs, self.tokens = outputs, tokens


def _inner_graph(
    gm: fx.GraphModule, example_inputs: Sequence[Any], hints: Hints, layout: _Layout
) -> tuple[fx.GraphModule, list[int], list[Any]]:
    """Return the graph to compile, the positions of the inputs that it takes after `granules`, and its examples."""
    tokens, granules = layout.tokens, fake_value(hints.handle).shape[0]
    rows, length = fake_value(hints.hidden).shape[:2] if tokens is None else (1, granules * GRANULE)
    graph, taken, examples = fx.Graph(), [], [0 if tokens is None else granules]
    needed = symbols.free_symbols([fake_value(n) for n in layout.inputs if n.users and n not in hints.masks])
    count, copies, lengths = graph.placeholder("granules"), dict[fx.Node, Any](), []
    for position, node in enumerate(layout.inputs):
        value, example = fake_value(node), example_inputs[position]
        if tokens is not None and isinstance(value, torch.SymInt) and tokens.occur_in(value):
            copies[node] = 1
            lengths += [node] if symbols.are_same(value, tokens.length) else []
            continue
        if not node.users and not (isinstance(value, torch.SymInt) and symbols.free_symbols(value) <= needed):
            continue
        if position in layout.masks:
            with symbols.faking(example_inputs):
                example = torch.empty(rows, 4, length, dtype=torch.int32, device=value.device)
        elif position in layout.axes:
            with symbols.faking(example_inputs):
                example = layout.axes[position].empty_packed(value, length)
        copies[node] = graph.placeholder(node.name)
        taken.append(position)
        examples.append(example)
    if lengths:
        copies |= dict.fromkeys(lengths, graph.call_function(operator.mul, (count, GRANULE)))
    for node in gm.graph.nodes:
        if node.op != "placeholder":
            copies[node] = graph.node_copy(node, copies.__getitem__)
    return fx.GraphModule(gm, graph), taken, examples


def compile_packed(
    gm: fx.GraphModule, example_inputs: Sequence[Any], hints: Hints, compile_graph: Compile
) -> Callable[..., Any]:
    """Compile a whole block's graph. Each call tells its `Packing` why it ran on the padded batch, if it did."""
    hidden, layout, obstacle = fake_value(hints.hidden), _Layout(gm, hints), None
    calls: list[tuple[fx.Node, fx.Node]] = []
    try:
        calls = [call for mask in hints.masks for call in _attention_on(mask, hidden)]  # type: ignore[arg-type]
        layout.pack(gm, Tokens(hidden), [call for call, _ in calls])
    except MixesTokens as reason:
        obstacle = str(reason)
    if obstacle is not None and not calls:
        return _reporting(compile_graph(gm, example_inputs), layout.handle, obstacle)
    for call, mask in calls:
        _use_ranges(call, mask)
    inner, taken, examples = _inner_graph(gm, example_inputs, hints, layout)
    compiled, packs = compile_graph(inner, examples), obstacle is None
    handle, masks, packed_inputs, outputs = layout.handle, layout.masks, list(layout.axes.items()), layout.outputs

    def run(*given: Any) -> Any:
        args, packing = list(given), given[handle].packing
        packed = packing.pack_all([(args[position], axes) for position, axes in packed_inputs])
        for (position, _), value in zip(packed_inputs, packed, strict=True):
            args[position] = value
        for position in masks:
            args[position] = packing.ranges(args[position], packs)
        results = compiled(packing.size // GRANULE if packs else 0, *[args[position] for position in taken])
        if not packs:
            return results
        return [x if axes is None else packing.unpack(x, axes) for x, axes in zip(results, outputs, strict=True)]

    return _reporting(run, handle, obstacle)


def _reporting(compiled: Callable[..., Any], handle: int, obstacle: str | None) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        packing: Packing = args[handle].packing
        packing.obstacle = obstacle
        return compiled(*args)

    return run
