"""Give the masked attention of a decoding step the kernel that reads each cached key once."""

from __future__ import annotations

import torch
from torch import Tensor, fx

from fp8pass._torch import symbols
from fp8pass._torch.tensors import fake_value, static_size
from fp8pass.ops import range_attention
from fp8pass.ops.attention import Arguments
from fp8pass.ops.decoding import DECODING_ATTENTION
from fp8pass.passes.pre_grad.attention import arguments_of, is_attention
from fp8pass.passes.pre_grad.packing import unrepeated_operands


def _is_decoding(call: fx.Node) -> bool:
    values, result = arguments_of(call), fake_value(call)
    q, k, v, mask = values[:4]
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or any(x.dim() != 4 for x in (q, k, v, mask)):
        return False
    if symbols.free_symbols([values.dropout_p, values.scale]) or values.dropout_p or values.is_causal:
        return False
    if result.requires_grad or any(static_size(size) != 1 for size in (q.shape[2], *mask.shape[1:3])):
        return False
    return range_attention.why_unsupported(*(x[:, :, :1].to(result.dtype) for x in (q, k, v))) is None


def use_decoding_attention(gm: fx.GraphModule) -> bool:
    """Return whether the graph had any such attention."""
    graph = gm.graph
    calls = [node for node in graph.nodes if is_attention(node) and _is_decoding(node)]
    for call in calls:
        values, mask = arguments_of(call), Arguments(*call.args, **call.kwargs).attn_mask
        scale = int(values.query.shape[-1]) ** -0.5 if values.scale is None else values.scale
        with graph.inserting_before(call):
            q, k, v = unrepeated_operands(call)
            q = graph.call_method("to", (q, fake_value(call).dtype))
            rows, keys = graph.call_method("size", (q, 0)), graph.call_method("size", (k, 2))
            mask = graph.call_method("expand", (mask, rows, 1, 1, keys))
        call.target, call.args, call.kwargs = DECODING_ATTENTION, (q, k, v, mask, float(scale)), {}
    gm.recompile()
    return bool(calls)
