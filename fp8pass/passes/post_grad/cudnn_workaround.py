"""Post-grad: keep cuDNN's attention backward from misreading its incoming gradient.

torch 2.11 caches that op's plan by the strides of q, k and v, and not by those of the gradient (`MHAParams` in
aten/src/ATen/native/cudnn/MHA.cpp). A second gradient with other strides is then read as if it had the first one's.
Flux, for one, gives it a slice of a wider matrix in its single blocks and a dense tensor in its double ones. So our
graphs give all gradients one layout, and share no plan with eager code, whose gradients may have another.

https://github.com/pytorch/pytorch/pull/191576 adds the gradient's strides to the key, and torch 2.16 has that change.
"""

from __future__ import annotations

import struct
from typing import Any

import torch
from torch import Tensor, fx

from fp8pass._torch.tensors import CUDNN_ATTENTION, CUDNN_ATTENTION_BACKWARD, call, fake_value, statically_known_true
from fp8pass.passes.editing import aten

FIXED_IN = (2, 16)
# The permutation between (batch, heads, tokens, features) and the order in which an output projection leaves
# its input's gradient.
_SWAP = [0, 2, 1, 3]
_DROPOUT_POSITIONS = {CUDNN_ATTENTION: 5, CUDNN_ATTENTION_BACKWARD: 13}


def _is_by_tokens(gradient: Tensor) -> bool:
    """Return whether a gradient is dense in the order batch, tokens, heads, features. Adds no guard."""
    expected = 1
    for axis in reversed(_SWAP):
        if not (
            statically_known_true(gradient.shape[axis] == 1) or statically_known_true(gradient.stride(axis) == expected)
        ):
            return False
        expected = expected * gradient.shape[axis]
    return True


def copy_sliced_attention_gradients(graph: fx.Graph) -> None:
    """Give every such gradient one layout. It is the one that most have already, and those are not copied."""
    backward: Any
    for backward in graph.find_nodes(op="call_function", target=CUDNN_ATTENTION_BACKWARD):
        if not _is_by_tokens(fake_value(backward.args[0])):
            with graph.inserting_before(backward):
                by_tokens = call(graph, aten.permute.default, backward.args[0], _SWAP)
                copy = call(graph, aten.clone.default, by_tokens, memory_format=torch.contiguous_format)
                backward.update_arg(0, call(graph, aten.permute.default, copy, _SWAP))


def _with_other_bits(probability: float) -> float:
    """Return minus zero for zero, and otherwise the next smaller fp32 number."""
    (bits,) = struct.unpack("i", struct.pack("f", probability))
    return struct.unpack("f", struct.pack("i", bits - 1))[0] if probability else -0.0


def separate_attention_plans(graph: fx.Graph) -> None:
    """Keep our graphs from sharing a cached plan with eager code, by changing a bit of the dropout probability.

    The cache's key is compared byte by byte, and that is its only part that is free to change. The forward gets
    the same probability, so that both draw the same mask.
    """
    node: Any
    for op, position in _DROPOUT_POSITIONS.items():
        for node in graph.find_nodes(op="call_function", target=op):
            if position < len(node.args):  # a forward may leave out its default, which is zero
                node.update_arg(position, _with_other_bits(node.args[position]))
