"""Decide what one fused kernel takes in: producers, further outputs, and other work on its inputs. Edits nothing."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fp8pass._torch.tensors import fake_value
from fp8pass.formats import is_fp8
from fp8pass.kernels.codegen.program import Output
from fp8pass.kernels.quantize_rows import MOST_HELD, WIDEST_COLUMN_SUM, held_width
from fp8pass.ops.matmul.low_rank import ADAPTER_GRADS
from fp8pass.ops.quantize import QUANTIZE_ROWS, QUANTIZE_ROWS_EXACT, TRANSPOSE_CAST
from fp8pass.passes import editing
from fp8pass.passes.producers import (
    COPIES,
    POINTWISE,
    ROW_SUMS,
    Producers,
    aten,
    is_elementwise,
    keeps_rows,
    readers,
    side_by_side,
    width_of,
    without_views,
)
from fp8pass.report import log

QUANTIZES = (QUANTIZE_ROWS, QUANTIZE_ROWS_EXACT)
AFTER_WRITE = "it stands after a write in place"


def _operands(sink: Any) -> list[fx.Node]:
    return [sink.args[0]] if sink.target == aten.sum.dim_IntList else list(sink.args[0])


def _is_column_sum(node: Any) -> bool:
    """Return whether a node sums over all tokens, as does the gradient of a bias or of a norm's weight."""
    if node.target != aten.sum.dim_IntList or not node.args[1] or node.kwargs.get("dtype") not in (None, torch.float32):
        return False
    source = fake_value(node.args[0])
    over_rows = source.dim() > 1 and {axis % source.dim() for axis in node.args[1]} == set(range(source.dim() - 1))
    return over_rows and source.is_floating_point() and 1 < (width_of(node.args[0]) or 0) <= WIDEST_COLUMN_SUM


def is_bare_cast(node: Any) -> bool:
    """Return whether a node is a transposing cast that `expose_cast_factors` has left without its factors."""
    return node.target == TRANSPOSE_CAST and not node.args[1] and not is_fp8(fake_value(node.args[0][0]).dtype)


def _is_alias(node: Any, producers: Producers) -> bool:
    return keeps_rows(node) or (node.target == aten.expand.default and node.args[0] in producers.inputs.values())


class Kernel:
    """A planned kernel: the sinks that it replaces (quantizes, casts, column sums), and the values it stores.

    It also computes the `extras`, which none of its sinks needs.
    """

    def __init__(
        self, sinks: Sequence[Any], barrier: Collection[fx.Node], row_sums: bool = True, extras: Sequence[fx.Node] = ()
    ) -> None:
        self.sinks, self.extras = list(sinks), list(extras)
        self.producers = producers = Producers(_operands(sinks[0])[0], barrier, row_sums)
        self.outputs = [self._output(sink) for sink in sinks]
        for node in extras:
            producers.add(node)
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
        if sink.target not in QUANTIZES:
            return Output("column_sum", (self.producers.add(operands[0]),), torch.float32)
        steps = []
        for operand in operands:
            pieces = side_by_side(operand)
            if pieces != [operand]:
                self.producers.absorbed |= editing.ancestors([operand], without_views(operand))
            steps += [self.producers.add(piece) for piece in pieces]
        return Output("quantize", tuple(steps), sink.args[1], sink.target == QUANTIZE_ROWS_EXACT)

    def obstacles(self) -> set[fx.Node]:
        """Return the results that this kernel cannot give: its inputs need them, or their shape cannot be spelled."""
        results = [*self.sinks, *self.stored]
        needed_first = editing.ancestors(self.inputs, min(results)).intersection(results)
        return needed_first | {node for node in self.stored if editing.shape_sources(node, self.inputs) is None}

    def saves_work(self) -> bool:
        return "input" in self.program.loads() and (
            len(self.outputs) > 1 or not all(map(keeps_rows, self.producers.absorbed))
        )


def _needs_no_matrix(node: fx.Node, producers: Producers, depth: int = 3) -> bool:
    """Return whether a value has one column or fewer rows than the kernel, or is computed from such values alone."""
    if not isinstance(fake_value(node), Tensor):
        return not isinstance(fake_value(node), list | tuple)
    if width_of(node) == 1 or not producers.has_all_rows(node):
        return True
    computable = depth > 0 and (node.target in POINTWISE or node.target in COPIES or keeps_rows(node))
    return computable and all(_needs_no_matrix(source, producers, depth - 1) for source in node.all_input_nodes)


def _is_adapter_input(node: fx.Node) -> bool:
    """Return whether a node is an activation that an adapter's gradient reads, which a checkpoint computes again."""
    return node.target in POINTWISE and any(reader.target == ADAPTER_GRADS for reader in readers(node))


def _sinks_on_same_inputs(kernel: Kernel) -> list[fx.Node]:
    """Return the other sinks and adapter inputs that are computed, value by value, from a kernel's matrices.

    The search visits nodes in the graph's order, and ends at any node that needs a further matrix. That keeps it from
    following the residual stream through every later block.
    """
    producers = kernel.producers
    derived = {*producers.matrices(), *producers.absorbed}
    seen = {user for node in derived if not _needs_no_matrix(node, producers, 0) for user in node.users}
    pending, sinks = sorted(seen), []
    while pending:
        node = heapq.heappop(pending)
        if node.target in QUANTIZES or _is_column_sum(node) or is_bare_cast(node):
            if node not in kernel.sinks and all(map(producers.has_all_rows, _operands(node))):
                sinks.append(node)
            continue
        by_value = keeps_rows(node) or (is_elementwise(node) and node.target not in ROW_SUMS)
        if by_value and all(arg in derived or _needs_no_matrix(arg, producers) for arg in node.all_input_nodes):
            if node not in derived and _is_adapter_input(node) and producers.has_all_rows(node):
                sinks.append(node)
            derived.add(node)
            for user in node.users.keys() - seen:
                seen.add(user)
                heapq.heappush(pending, user)
    return sinks


def _why_not_join(kernel: Kernel, larger: Kernel, sink: fx.Node) -> str | None:
    """Return why `kernel` should not take on a sink and so become `larger`, or None if it should."""
    if not larger.producers.matrices().keys() <= kernel.producers.matrices().keys():
        return "it reads a further matrix"
    if larger.obstacles():
        return "the kernel's inputs depend on one of its results, or a result's shape cannot be spelled"
    if held_width(larger.program) > MOST_HELD and (larger.program.has("sum") or larger.program.has("column_sum")):
        return "the rows would not fit in registers"
    if sink.target == TRANSPOSE_CAST:
        # Casting here writes a byte per value that the transpose reads back. That must beat reading the inputs again.
        alone = Kernel([sink], larger.producers.barrier, row_sums=False)
        if sum(alone.producers.matrices().values()) <= 2 * alone.program.width(alone.outputs[0]):
            return "reading its inputs again takes fewer bytes"
    return None


def plan_rows(quantize: fx.Node, end: fx.Node) -> Kernel:
    """Return the largest worthwhile kernel around a quantize, made of nodes that stand before `end`.

    The first plan takes in every producer that it can. Each node that it should not have taken joins a barrier, and
    the plan is made again until none is left. Other work on the same inputs is then added, one sink at a time.
    """
    barrier: set[fx.Node] = set()
    kernel = Kernel([quantize], barrier)
    while obstacles := kernel.producers.detours() or kernel.obstacles():
        barrier |= obstacles
        kernel = Kernel([quantize], barrier)
    for sink in _sinks_on_same_inputs(kernel):
        if _is_adapter_input(sink):
            larger = Kernel(kernel.sinks, barrier, extras=[*kernel.extras, sink])
        else:
            larger = Kernel([*kernel.sinks, sink], barrier, extras=kernel.extras)
        if reason := AFTER_WRITE if sink > end else _why_not_join(kernel, larger, sink):
            log.debug("%s does not join the kernel of %s: %s", sink, quantize, reason)
        else:
            kernel = larger
    return kernel
