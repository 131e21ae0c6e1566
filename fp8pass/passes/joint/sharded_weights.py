"""On the joint graph: keep no copy of a weight for the backward, where FSDP2 gathers it again.

The partitioner counts parameters as free to save, and so casts them in the backward unasked. But it loses track of them
beside tensor subclasses, and then prefers to cast in the forward and keep the result. It also keeps a padded weight.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fp8pass._torch import distributed, inductor
from fp8pass.ops.matmul.dispatch import MATMUL_OPS
from fp8pass.passes import editing


def cast_weights_in_backward(graph: fx.Graph) -> None:
    """Pin to the backward every node that prepares a weight for one of the backward's matmuls."""
    forward = editing.forward_nodes(graph)
    inputs = [node for node in graph.nodes if inductor.is_incoming_gradient(node)]
    after_gradients = editing.reachable(inputs, lambda node: node.users)
    matmul: Any
    for matmul in graph.nodes:
        if matmul.target not in MATMUL_OPS or matmul in forward:
            continue
        weight = matmul.args[MATMUL_OPS[matmul.target].rhs]
        if weight in after_gradients:
            continue
        for node in editing.reachable([weight], lambda node: () if node in forward else node.all_input_nodes):
            if node.op == "call_function" and node not in forward:
                distributed.keep_in_backward(node)
            elif node.target == torch.ops.aten.constant_pad_nd.default and not inductor.is_checkpointed(node):
                distributed.recompute_in_backward(node)
