"""Post-grad: fold each quantize's producers into its kernel, with any other work on the same inputs."""

from __future__ import annotations

import logging
import operator

from torch import fx

from fp8pass._torch.tensors import call, fake_value, module_path
from fp8pass.ops.quantize import ADD_PARTIALS, FUSED_ROWS, FUSED_TRANSPOSE, TRANSPOSE_CAST
from fp8pass.ops.support import MODEL_DTYPES
from fp8pass.passes import editing
from fp8pass.passes.post_grad.fusion_plan import AFTER_WRITE, QUANTIZES, Kernel, is_bare_cast, plan_rows
from fp8pass.passes.producers import (
    CONVERT,
    VIEWS,
    keeps_rows,
)
from fp8pass.report import log


def _log_plan(kernel: Kernel) -> None:
    if not log.isEnabledFor(logging.DEBUG):
        return
    producers, (sink, *others) = kernel.producers, kernel.sinks
    fused = [node.name for node in [*sorted(producers.absorbed), *others] if not keeps_rows(node)]
    outcome = f"is fused with {', '.join(fused)}" if kernel.saves_work() else "is not fused"
    reads = "".join(f"; it reads {node} because {producers.why_read(node)}" for node in producers.matrices())
    log.debug("%s (%s) %s%s", sink, module_path(sink), outcome, reads)


def _with_final_casts(column_sum: fx.Node) -> list[fx.Node]:
    """Return a sum, then the views and casts that nothing else reads. Left to Inductor, a cast would be a launch."""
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
    """Add up the partial sums, in one launch for each dtype, and return the replacement for each total."""
    replacements = {}
    for dtype in dict.fromkeys(fake_value(total).dtype for total in partials):
        totals = [total for total in partials if fake_value(total).dtype == dtype]
        sums = editing.items(graph, call(graph, ADD_PARTIALS, [partials[total] for total in totals], dtype))
        for total, flat in zip(totals, sums, strict=True):
            replacements[total] = editing.reshape(graph, flat, [int(size) for size in fake_value(total).shape])
    return replacements


def _emit_rows(graph: fx.Graph, kernel: Kernel) -> None:
    """Put a planned kernel in the graph after its last input, and erase the nodes that it has made unnecessary."""
    anchor = max(kernel.sinks[0], *kernel.inputs).next
    replacements: dict[fx.Node, fx.Node] = {}
    partials: dict[fx.Node, fx.Node] = {}
    replaced = [*kernel.sinks, *kernel.producers.absorbed]
    with graph.inserting_before(anchor):
        results = iter(editing.items(graph, call(graph, FUSED_ROWS, kernel.program.encode(), kernel.inputs)))
        for sink in kernel.sinks:
            if sink.target in QUANTIZES:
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
    """Fold a transposing cast's producers into it. It sees a tile at a time, so it sums no rows, and stores nothing."""
    kernel = Kernel([cast], (), row_sums=False)
    kernel = Kernel([cast], kernel.materialized | kernel.producers.detours(), row_sums=False)
    _log_plan(kernel)
    if kernel.saves_work():
        with graph.inserting_before(cast):
            program = kernel.producers.program(kernel.outputs[:1])
            cast.replace_all_uses_with(call(graph, FUSED_TRANSPOSE, program.encode(), kernel.inputs))
        editing.erase_unused(graph, [cast, *kernel.producers.absorbed])


def fuse_producers(graph: fx.Graph) -> None:
    """Replace each quantize, and then each remaining bare cast, by one kernel that also computes its operand.

    Fusing moves reads, so it ends at the graph's first write. AOTAutograd puts all of those last.
    """
    end = min(editing.writes(graph), default=graph.output_node())
    taken: set[fx.Node] = set()
    for quantize in [node for node in graph.nodes if node.target in QUANTIZES and node.users]:
        if quantize in taken:
            continue
        if quantize > end:
            log.debug("%s is not fused: %s", quantize, AFTER_WRITE)
            continue
        kernel = plan_rows(quantize, end)
        _log_plan(kernel)
        if kernel.saves_work():
            _emit_rows(graph, kernel)
            taken.update(kernel.sinks)
    for cast in graph.find_nodes(op="call_function", target=TRANSPOSE_CAST):
        if is_bare_cast(cast) and cast < end:
            _fuse_cast(graph, cast)
    graph.lint()
