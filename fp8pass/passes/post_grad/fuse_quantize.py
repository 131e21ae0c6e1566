"""After the partitioner: fold each quantize's producers into its kernel, with any other work on the same inputs."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from fp8pass._torch.tensors import call, fake_value
from fp8pass.kernels.codegen.program import Output, is_fp8
from fp8pass.kernels.quantize_rows import MOST_HELD, WIDEST_COLUMN_SUM, held_width
from fp8pass.ops.library import (
    ADD_PARTIALS,
    FUSED_ROWS,
    FUSED_TRANSPOSE,
    QUANTIZE_ROWS,
    QUANTIZE_ROWS_EXACT,
    TRANSPOSE_CAST,
)
from fp8pass.ops.support import MODEL_DTYPES
from fp8pass.passes import editing
from fp8pass.passes.producers import (
    CONVERT,
    ROW_SUMS,
    VIEWS,
    Producers,
    aten,
    is_elementwise,
    keeps_rows,
    readers,
    side_by_side,
    width_of,
    without_views,
)

_QUANTIZES = (QUANTIZE_ROWS, QUANTIZE_ROWS_EXACT)


def _operands(sink: Any) -> list[fx.Node]:
    return [sink.args[0]] if sink.target == aten.sum.dim_IntList else list(sink.args[0])


def _is_column_sum(node: Any) -> bool:
    """A sum over all tokens: the gradient of a bias or of a norm's weight."""
    if node.target != aten.sum.dim_IntList or not node.args[1] or node.kwargs.get("dtype") not in (None, torch.float32):
        return False
    source = fake_value(node.args[0])
    over_rows = source.dim() > 1 and {axis % source.dim() for axis in node.args[1]} == set(range(source.dim() - 1))
    return over_rows and source.is_floating_point() and 1 < (width_of(node.args[0]) or 0) <= WIDEST_COLUMN_SUM


def _is_bare_cast(node: Any) -> bool:
    """A transposing cast whose scaling is spelled out in the graph, as `expose_cast_factors` leaves it."""
    return node.target == TRANSPOSE_CAST and not node.args[1] and not is_fp8(fake_value(node.args[0][0]).dtype)


def _is_alias(node: Any, producers: Producers) -> bool:
    return keeps_rows(node) or (node.target == aten.expand.default and node.args[0] in producers.inputs.values())


class _Kernel:
    """A planned kernel: the sinks that it replaces (quantizes, casts, column sums), and the values it stores."""

    def __init__(self, sinks: Sequence[Any], barrier: Collection[fx.Node], row_sums: bool = True) -> None:
        self.sinks = list(sinks)
        self.producers = producers = Producers(_operands(sinks[0])[0], barrier, row_sums)
        self.outputs = [self._output(sink) for sink in sinks]
        self.inputs = list(producers.inputs.values())

        nodes = {index: node for node, index in producers.computed.items() if not _is_alias(node, producers)}
        sources = producers.cheapest_sources()
        self.materialized: set[fx.Node] = set()  # needed in memory by an op such as a matmul
        wanted: set[int] = set()
        for index, node in nodes.items():
            outside = [reader for reader in readers(node) if reader not in producers.absorbed and reader not in sinks]
            if not all(map(is_elementwise, outside)) and fake_value(node).is_contiguous():
                self.materialized.add(node)
                wanted.add(index)
            elif outside:
                wanted |= sources[index]
        self.stored = [nodes[index] for index in sorted(wanted) if index in nodes]
        self.outputs += [Output("store", (producers.computed[node],), fake_value(node).dtype) for node in self.stored]
        self.program = producers.program(self.outputs)

    def _output(self, sink: Any) -> Output:
        operands = _operands(sink)
        if sink.target == TRANSPOSE_CAST:
            return Output("store", (self.producers.add(operands[0]),), sink.args[2])
        if sink.target not in _QUANTIZES:
            return Output("column_sum", (self.producers.add(operands[0]),), torch.float32)
        steps = []
        for operand in operands:
            pieces = side_by_side(operand)
            if pieces != [operand]:
                self.producers.absorbed |= editing.ancestors([operand], without_views(operand))
            steps += [self.producers.add(piece) for piece in pieces]
        return Output("quantize", tuple(steps), sink.args[1], sink.target == QUANTIZE_ROWS_EXACT)

    def obstacles(self) -> set[fx.Node]:
        """Results that cannot come from this kernel: its own inputs need them, or their shape cannot be spelled."""
        results = [*self.sinks, *self.stored]
        needed_first = editing.ancestors(self.inputs, min(results)).intersection(results)
        return needed_first | {node for node in self.stored if editing.shape_sources(node, self.inputs) is None}

    def saves_work(self) -> bool:
        return "input" in self.program.loads() and (
            len(self.outputs) > 1 or not all(map(keeps_rows, self.producers.absorbed))
        )


def _siblings(kernel: _Kernel) -> list[fx.Node]:
    """Other sinks that are computed, value by value, from what the kernel reads."""
    producers = kernel.producers
    start = set(producers.matrices())

    def onward(node: fx.Node) -> Collection[fx.Node]:
        elementwise = is_elementwise(node) and node.target not in ROW_SUMS
        return node.users if node in start or node in producers.absorbed or elementwise or keeps_rows(node) else ()

    return [
        node
        for node in sorted(editing.reachable(start, onward))
        if node not in kernel.sinks
        and (node.target in _QUANTIZES or _is_column_sum(node) or _is_bare_cast(node))
        and all(map(producers.has_all_rows, _operands(node)))
    ]


def _pays(kernel: _Kernel, larger: _Kernel, sibling: fx.Node) -> bool:
    if not larger.producers.matrices().keys() <= kernel.producers.matrices().keys() or larger.obstacles():
        return False
    if held_width(larger.program) > MOST_HELD and (larger.program.has("sum") or larger.program.has("column_sum")):
        return False
    if sibling.target != TRANSPOSE_CAST:
        return True
    # Casting here writes a byte per value that the transpose reads back. That must beat reading the inputs again.
    alone = _Kernel([sibling], larger.producers.barrier, row_sums=False)
    return sum(alone.producers.matrices().values()) > 2 * alone.program.width(alone.outputs[0])


def _plan_rows(quantize: fx.Node) -> _Kernel:
    barrier: set[fx.Node] = set()
    kernel = _Kernel([quantize], barrier)
    while obstacles := kernel.producers.detours() or kernel.obstacles():
        barrier |= obstacles
        kernel = _Kernel([quantize], barrier)
    for sibling in _siblings(kernel):
        larger = _Kernel([*kernel.sinks, sibling], barrier)
        if _pays(kernel, larger, sibling):
            kernel = larger
    return kernel


def _with_final_casts(column_sum: fx.Node) -> list[fx.Node]:
    """A sum, then the views and casts that nothing else reads. Left to Inductor, a cast would be a launch."""
    chain = [column_sum]
    while len(chain[-1].users) == 1 and (user := next(iter(chain[-1].users))).target in (CONVERT, *VIEWS):
        if (
            fake_value(user).dtype not in MODEL_DTYPES
            or fake_value(user).dtype.itemsize > fake_value(chain[-1]).dtype.itemsize
        ):
            break
        chain.append(user)
    return chain


def _add_partials(graph: fx.Graph, partials: dict[fx.Node, fx.Node]) -> dict[fx.Node, fx.Node]:
    """The replacement for each total, from its partial sums."""
    replacements = {}
    for dtype in dict.fromkeys(fake_value(total).dtype for total in partials):
        totals = [total for total in partials if fake_value(total).dtype == dtype]
        sums = editing.items(graph, call(graph, ADD_PARTIALS, [partials[total] for total in totals], dtype))
        for total, flat in zip(totals, sums, strict=True):
            replacements[total] = editing.reshape(graph, flat, [int(size) for size in fake_value(total).shape])
    return replacements


def _emit_rows(graph: fx.Graph, kernel: _Kernel) -> None:
    anchor = max(kernel.sinks[0], *kernel.inputs).next
    replacements: dict[fx.Node, fx.Node] = {}
    partials: dict[fx.Node, fx.Node] = {}
    replaced = [*kernel.sinks, *kernel.producers.absorbed]
    with graph.inserting_before(anchor):
        results = iter(editing.items(graph, call(graph, FUSED_ROWS, kernel.program.encode(), kernel.inputs)))
        for sink in kernel.sinks:
            if sink.target in _QUANTIZES:
                pair = next(results), next(results)
                replacements |= {user: pair[user.args[1]] for user in sink.users if user.target is operator.getitem}
            elif sink.target == TRANSPOSE_CAST:
                replacements[sink] = call(graph, TRANSPOSE_CAST, [next(results)], [], sink.args[2])
            else:
                chain = _with_final_casts(sink)
                partials[chain[-1]] = next(results)
                replaced += chain
        replacements |= _add_partials(graph, partials)
        for node in kernel.stored:
            replacements[node] = editing.reshape(graph, next(results), editing.shape_sources(node, kernel.inputs) or [])
    editing.replace(replacements, anchor)
    editing.erase_unused(graph, [*replacements, *replaced])


def _fuse_cast(graph: fx.Graph, cast: fx.Node) -> None:
    kernel = _Kernel([cast], (), row_sums=False)
    kernel = _Kernel([cast], kernel.materialized | kernel.producers.detours(), row_sums=False)
    if kernel.saves_work():
        with graph.inserting_before(cast):
            program = kernel.producers.program(kernel.outputs[:1])
            cast.replace_all_uses_with(call(graph, FUSED_TRANSPOSE, program.encode(), kernel.inputs))
        editing.erase_unused(graph, [cast, *kernel.producers.absorbed])


def fuse_producers(graph: fx.Graph) -> None:
    taken: set[fx.Node] = set()
    for quantize in [node for node in graph.nodes if node.target in _QUANTIZES]:
        if quantize not in taken and quantize.users and (kernel := _plan_rows(quantize)).saves_work():
            _emit_rows(graph, kernel)
            taken.update(kernel.sinks)
    for cast in graph.find_nodes(op="call_function", target=TRANSPOSE_CAST):
        if _is_bare_cast(cast):
            _fuse_cast(graph, cast)
    graph.lint()
