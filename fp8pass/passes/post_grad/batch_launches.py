"""Launch together the casts whose inputs are all there already: a block's weights, and both operands of a matmul."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field

from torch import Tensor, fx

from fp8pass._torch.tensors import call, fake_value, size_hint
from fp8pass.ops.batch import BATCH, encode_calls
from fp8pass.ops.matmul.expand import ROW_SCALES
from fp8pass.ops.matmul.low_rank import PACK_ADAPTERS
from fp8pass.ops.quantize import COMMON_SCALE, FUSED_TRANSPOSE, QUANTIZE_ROWS, TRANSPOSE_CAST
from fp8pass.passes import editing
from fp8pass.report import log

# Each entry's ops may share a launch. A later entry's often read an earlier one's results, which have moved up by then.
_KINDS = ((PACK_ADAPTERS,), (QUANTIZE_ROWS, ROW_SCALES), (COMMON_SCALE,), (TRANSPOSE_CAST, FUSED_TRANSPOSE))
# A cast that moves up holds its result for longer. These limits cover one block of an 8B model; for larger weights
# the launch no longer counts.
MOST_CALLS, MOST_EARLY_BYTES = 8, 256 << 20


@dataclass
class _Launches:
    calls: list[fx.Node]
    views: list[fx.Node] = field(default_factory=list)  # of earlier tensors; they move up with the calls
    early_bytes: int = 0


def _is_view(node: fx.Node) -> bool:
    return node.target is operator.getitem or getattr(node.target, "is_view", False)


def _views_to_move(node: fx.Node, first: fx.Node) -> list[fx.Node] | None:
    """Return what must move with a node for it to stand at `first`, or None if that includes any computation."""
    found, pending = [], list(node.all_input_nodes)
    while pending:
        source = pending.pop()
        if source >= first:
            if not _is_view(source):
                return None
            found.append(source)
            pending += source.all_input_nodes
    return found


def _result_bytes(node: fx.Node) -> int | None:
    value = fake_value(node)
    sizes = [size_hint(t.numel() * t.dtype.itemsize) for t in ([value] if isinstance(value, Tensor) else value)]
    return None if None in sizes else sum(sizes)


def _find_batches(graph: fx.Graph, kind: tuple[object, ...]) -> list[_Launches]:
    batches: list[_Launches] = []
    unfilled: list[_Launches] = []
    for node in graph.nodes:
        if node.op == "call_function" and node.is_impure(impure_random=False):
            unfilled.clear()
        elif node.target in kind and node.users and (size := _result_bytes(node)) is not None:
            for batch in unfilled:
                room = len(batch.calls) < MOST_CALLS and batch.early_bytes + size <= MOST_EARLY_BYTES
                if room and (views := _views_to_move(node, batch.calls[0])) is not None:
                    batch.calls.append(node)
                    batch.views += views
                    batch.early_bytes += size
                    break
            else:
                batches.append(_Launches([node]))
                unfilled = [*unfilled[-MOST_CALLS:], batches[-1]]
    return [batch for batch in batches if len(batch.calls) > 1]


def _emit(graph: fx.Graph, batch: _Launches) -> None:
    first = batch.calls[0]
    for view in sorted(set(batch.views)):
        if view > first:
            first.prepend(view)
    with graph.inserting_before(first):
        results = editing.items(graph, call(graph, BATCH, *encode_calls(batch.calls)))
    for node in batch.calls:
        if isinstance(fake_value(node), Tensor):
            node.replace_all_uses_with(results.pop(0))
        else:
            taken = [results.pop(0) for _ in fake_value(node)]
            for item in list(node.users):
                item.replace_all_uses_with(taken[item.args[1]])  # type: ignore[index]
                graph.erase_node(item)
        graph.erase_node(node)


def batch_launches(graph: fx.Graph) -> None:
    for kind in _KINDS:
        for batch in reversed(_find_batches(graph, kind)):  # last first, as a batch's views may read an earlier one
            log.debug("launched together: %s", ", ".join(node.name for node in batch.calls))
            _emit(graph, batch)
    graph.lint()
