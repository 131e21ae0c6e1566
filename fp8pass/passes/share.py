"""After autograd: quantize a tensor once for all the layers that read it.

The first pass groups only the layers that it rewrites. This one serves frozen layers, and recipes with no shared
backward.
"""

from __future__ import annotations

from typing import Any

from torch import fx

from fp8pass._torch import inductor
from fp8pass._torch.tensors import example
from fp8pass.ops.primitives import QUANTIZE_ROWS
from fp8pass.passes import editing
from fp8pass.passes.producers import keeps_rows


def share_quantizes(graph: fx.Graph) -> None:
    forward = editing.ancestors(inductor.forward_outputs(graph))
    first: dict[Any, fx.Node] = {}
    quantize: Any
    for quantize in graph.find_nodes(op="call_function", target=QUANTIZE_ROWS):
        operand, *others = quantize.args[0]
        source = operand
        while keeps_rows(source):
            source = source.args[0]
        # A weight that several layers use is quantized by each, or its copy would live from the first to the last.
        if others or quantize not in forward or (source.op == "placeholder" and source is operand):
            continue
        key = (source, str(example(operand).shape), quantize.args[1], inductor.checkpoint_of(quantize))
        if first.setdefault(key, quantize) is not quantize:
            results = {item.args[1]: item for item in first[key].users}
            for item in list(quantize.users):
                item.replace_input_with(quantize, first[key])
                if item.args[1] in results:
                    item.replace_all_uses_with(results[item.args[1]])
                    graph.erase_node(item)
            editing.erase_unused(graph, editing.ancestors([quantize], source) - {source})
    graph.lint()
