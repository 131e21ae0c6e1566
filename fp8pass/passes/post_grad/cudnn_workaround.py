"""After the partitioner: keep cuDNN's attention backward from misreading its incoming gradient.

torch 2.11 caches that op's plan by the strides of q, k and v, and not by those of the gradient. Flux gives it a slice
of a wider matrix in its single blocks and a dense tensor in its double ones, so the latter is read out of bounds. This
can go once the oldest supported torch has `do_stride` in that cache's key.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fp8pass._torch.tensors import CUDNN_ATTENTION_BACKWARD, call, fake_value, is_dense


def copy_sliced_attention_gradients(graph: fx.Graph) -> None:
    backward: Any
    for backward in graph.find_nodes(op="call_function", target=CUDNN_ATTENTION_BACKWARD):
        if not is_dense(fake_value(backward.args[0])):
            with graph.inserting_before(backward):
                backward.update_arg(0, call(graph, torch.ops.aten.clone.default, backward.args[0]))
