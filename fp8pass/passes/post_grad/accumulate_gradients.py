"""Post-grad: let a matmul whose result only leaves the backward, as weights' gradients, add to their `.grad` itself."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import fx

from fp8pass._torch import inductor
from fp8pass._torch.tensors import SCALED_MM, call, fake_value, static_size
from fp8pass.formats import ALIGNMENT
from fp8pass.ops.matmul.scaled_mm import RESCALE
from fp8pass.ops.matmul.weight_gradient import WEIGHT_GRADIENT
from fp8pass.passes import editing
from fp8pass.passes.producers import CONVERT, aten
from fp8pass.report import log

# Adding a smaller gradient in a pass of its own costs the GPU less than the op's Python costs the host.
LEAST_VALUES = 1 << 22


def _operands(matmul: Any) -> tuple[Any, ...] | None:
    """Return the result, operands and scales of a precise matmul with one scale on each side and no bias."""
    names = ("a", "b", "a_scale", "b_scale", "bias", "scale_result", "out_dtype", "use_fast_accum")
    given = dict(zip(names, matmul.args, strict=False)) | matmul.kwargs
    result, scales, bias = matmul, (given["a_scale"], given["b_scale"]), given.get("bias")
    if len(matmul.users) == 1 and (user := next(iter(matmul.users))).target == RESCALE:
        result, scales, bias = user, user.args[1:3], user.args[3]
    if bias is not None or given.get("use_fast_accum") or any(fake_value(scale).dim() for scale in scales):
        return None
    return result, given["a"], given["b"], *scales


def _with_added_rows(result: Any) -> tuple[Any, Any, Any]:
    """Match the head's `result[rows] = result[rows] + values`, and return the last node, the rows and the values."""
    users = {user.target: user for user in result.users}
    if len(result.users) == 2 and users.keys() == {aten.index.Tensor, aten.index_put.default}:
        read, write = users[aten.index.Tensor], users[aten.index_put.default]
        total = write.args[2].args[0] if write.args[2].target == CONVERT else write.args[2]
        adds = total.target == aten.add.Tensor and total.args[0] is read and not total.kwargs
        same_rows = len(read.args[1]) == 1 and read.args == write.args[:2] and not any(write.args[3:])
        unshared = all(len(node.users) == 1 for node in (read, total, write.args[2]))
        if adds and same_rows and unshared and isinstance(total.args[1], fx.Node):
            return write, read.args[1][0], total.args[1]
    return result, None, None


def _runs_of_rows(result: fx.Node) -> tuple[list[int], list[int]] | None:
    """If a matrix is cut into runs of rows that are only returned, give their heights and positions as outputs."""
    output, whole = result.graph.output_node(), fake_value(result)
    views = editing.reachable([result], lambda node: node.users) - {output}
    if not all(node is result or getattr(node.target, "is_view", False) for node in views):
        return None
    runs = []
    for position, node in enumerate(output.args[0]):  # type: ignore[arg-type]
        if node in views:
            part = fake_value(node)
            if part.shape[1:] != whole.shape[1:] or part.dtype != whole.dtype or not part.is_contiguous():
                return None
            runs.append((int(part.storage_offset()), int(part.shape[0]), position))
    runs.sort()
    heights = [height for _, height, _ in runs]
    bounds = [rows * int(whole.shape[1]) for rows in itertools.accumulate(heights, initial=0)]
    is_whole = [*(offset for offset, _, _ in runs), whole.numel()] == bounds
    is_aligned = not any(height % ALIGNMENT for height in heights[:-1])
    return (heights, [position for *_, position in runs]) if is_whole and is_aligned else None


def accumulate_gradients(graph: fx.Graph) -> None:
    if not any(map(inductor.is_incoming_gradient, graph.find_nodes(op="placeholder"))):
        return
    count = len(graph.output_node().args[0])  # type: ignore[arg-type]
    for matmul in graph.find_nodes(op="call_function", target=SCALED_MM):
        if (static_size(fake_value(matmul).numel()) or 0) < LEAST_VALUES or not (found := _operands(matmul)):
            continue
        product, a, b, *scales = found
        result, rows, values = _with_added_rows(product)
        if (runs := _runs_of_rows(result)) and (rows is None or len(runs[0]) == 1):
            log.debug("%s may add to .grad itself", matmul)
            dtype: torch.dtype = fake_value(result).dtype
            with graph.inserting_before(result):
                by_rows = call(graph, aten.permute.default, b, [1, 0])
                gradient = call(graph, WEIGHT_GRADIENT, a, by_rows, *scales, dtype, rows, values, *runs, count)
            result.replace_all_uses_with(gradient)
            editing.erase_unused(graph, editing.ancestors([result], matmul))
    graph.lint()
