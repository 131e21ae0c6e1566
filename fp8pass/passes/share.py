"""After autograd: let frozen layers that read one tensor quantize it once.

The partitioner merges equal nodes in a graph that has a backward, but nothing does so in one that has none.
"""

from __future__ import annotations

from typing import Any

from torch import fx

from fp8pass._torch import inductor
from fp8pass._torch.tensors import SCALED_MM
from fp8pass.ops.blockwise import BLOCK_MATMUL
from fp8pass.ops.frozen import FROZEN_LINEAR
from fp8pass.ops.primitives import PACKED_MATMUL, WIDEN, WIDEN_SLOWLY

# A widened weight would live from a layer's first call to its last, and two results must not become one tensor.
_NEVER = (WIDEN, WIDEN_SLOWLY, SCALED_MM, PACKED_MATMUL, BLOCK_MATMUL)


def share_quantizes(graph: fx.Graph) -> None:
    if len(inductor.forward_outputs(graph)) < len(graph.output_node().all_input_nodes):
        return
    first: dict[Any, fx.Node] = {}
    for node in list(graph.nodes):
        if node.op == "call_function" and inductor.traced_from(node) == FROZEN_LINEAR and node.target not in _NEVER:
            earlier = first.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)
            if earlier is not node:
                node.replace_all_uses_with(earlier)
                graph.erase_node(node)
    graph.lint()
