"""Spell out the ops that hide linear layers: attention, the encoder layer's fast path, and einsum."""

from __future__ import annotations

import math
import operator
import string
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fp8pass._torch import tensors
from fp8pass._torch.tensors import fake_value
from fp8pass.passes.pre_grad.match import Origins, is_applied_parameter

_KEY_PADDING_MASK = 1


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Spell out nn.MultiheadAttention's fast path, which is only for self-attention and takes any mask as boolean."""
    q, k, v = F.linear(query, in_weight, in_bias).unflatten(-1, (3, heads, width // heads)).permute(2, 0, 3, 1, 4)
    if mask is not None:
        mask = (mask[:, None, None, :] if mask_type == _KEY_PADDING_MASK else mask).bool()
    if need_weights:
        scores = q @ k.transpose(-1, -2) / math.sqrt(width // heads)
        weights = (scores if mask is None else scores.masked_fill(mask, -math.inf)).softmax(-1)
        mixed, returned = weights @ v, weights.mean(1) if average_attn_weights else weights
    else:
        mixed, returned = F.scaled_dot_product_attention(q, k, v, None if mask is None else ~mask), None
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), returned


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (use_gelu, norm_first, eps), norms, mlp = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return _attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(x, *mlp[:2])), *mlp[2:])  # type: ignore[operator]

    for sublayer, (scale, shift) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = x + sublayer(F.layer_norm(x, (width,), scale, shift, eps))
        else:
            x = F.layer_norm(x + sublayer(x), (width,), scale, shift, eps)
    return x


def _arranged(tensor: Tensor, labels: str, order: str) -> Tensor:
    return tensor if labels == order else tensor.permute([labels.index(label) for label in order])


def _linear_einsum(node: Any, origins: Origins) -> Callable[..., Tensor] | None:
    """Spell out an einsum of the batch and a Parameter that share no axis but the summed ones."""
    equation, *operands = node.args
    operands = list(operands[0]) if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    if not isinstance(equation, str) or len(operands) != 2 or "->" not in equation:
        return None
    first = int(is_applied_parameter(operands[1], operands[0], origins))  # the position of the batch
    inputs, _, result = equation.replace(" ", "").partition("->")
    x_labels, w_labels = inputs.split(",")[first], inputs.split(",")[1 - first]
    if not is_applied_parameter(operands[first], operands[1 - first], origins) or "..." in w_labels:
        return None
    x_value, w_value = fake_value(operands[first]), fake_value(operands[1 - first])
    spare = "".join(label for label in string.ascii_letters if label not in equation)
    hidden = spare[: x_value.dim() - len(x_labels.replace("...", ""))]
    x_labels, result = x_labels.replace("...", hidden), result.replace("...", hidden)
    summed = "".join(label for label in w_labels if label in x_labels)
    features = "".join(label for label in result if label in w_labels)
    tokens = "".join(label for label in x_labels if label not in summed)
    plain = len(set(x_labels)) == len(x_labels) and sorted(w_labels) == sorted(set(summed + features))
    if not (plain and summed and features and sorted(result) == sorted(tokens + features)) or set(summed) & set(result):
        return None
    if not all(
        tensors.statically_known_true(x_value.shape[x_labels.index(a)] == w_value.shape[w_labels.index(a)])
        for a in summed
    ):
        return None  # einsum broadcasts, and a linear does not

    def spelled(equation: str, *pair: Any, **options: Any) -> Tensor:
        pair = pair[0] if len(pair) == 1 else pair
        x = _arranged(pair[first], x_labels, tokens + summed)
        weight = _arranged(pair[1 - first], w_labels, features + summed)
        if weight.dim() == 2:
            return _arranged(F.linear(x, weight), tokens + features, result).contiguous()
        y = F.linear(x.flatten(len(tokens)), weight.flatten(len(features)).flatten(0, -2))
        return _arranged(y.unflatten(-1, weight.shape[: len(features)]), tokens + features, result).contiguous()

    return spelled


SPELLINGS: dict[Any, Callable[[fx.Node, Origins], Callable[..., Any] | None]] = {
    F.multi_head_attention_forward: lambda node, origins: F.multi_head_attention_forward,
    **dict.fromkeys(
        tensors.FUSED_ATTENTION, lambda node, origins: _attention if len(set(node.args[:3])) == 1 else None
    ),
    **dict.fromkeys(tensors.FUSED_ENCODER_LAYER, lambda node, origins: None if node.kwargs else _encoder_layer),
    **dict.fromkeys([torch.einsum, torch.ops.aten.einsum.default], _linear_einsum),
}


class Expansion(NamedTuple):
    """Nodes that stand before `original` and compute the same. Nothing uses them until `adopt`."""

    original: fx.Node
    nodes: list[fx.Node]
    result: Any

    def adopt(self) -> None:
        graph = self.original.graph
        if isinstance(self.result, fx.Node):
            self.original.replace_all_uses_with(self.result)
        for user in list(self.original.users):
            user.replace_all_uses_with(self.result[user.args[1]])
            graph.erase_node(user)
        graph.erase_node(self.original)

    def discard(self) -> None:
        for node in reversed(self.nodes):
            node.graph.erase_node(node)


def expand(node: fx.Node, origins: Origins) -> Expansion | None:
    function = (
        SPELLINGS[node.target](node, origins) if node.op == "call_function" and node.target in SPELLINGS else None
    )
    inputs, value = node.all_input_nodes, fake_value(node)
    if function is None or not all(tensors.is_plain(v) for v in map(fake_value, inputs) if isinstance(v, Tensor)):
        return None
    if not isinstance(value, Tensor) and any(user.target is not operator.getitem for user in node.users):
        return None

    def run(*values: Any) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), dict(zip(inputs, values, strict=True)).__getitem__)
        return function(*args, **kwargs)

    # The graph may switch autocast and grad mode as it runs; the node's own result shows how they stood.
    output = value if isinstance(value, Tensor) else value[0]
    dtypes = {v.dtype for v in map(fake_value, inputs) if isinstance(v, Tensor) and v.is_floating_point()}
    narrowed = output.dtype.itemsize == 2 and dtypes != {output.dtype}
    autocast = torch.autocast(output.device.type, output.dtype if narrowed else None, narrowed, cache_enabled=False)
    with autocast, torch.set_grad_enabled(output.requires_grad):
        traced = tensors.trace_before_autograd(run, [fake_value(source) for source in inputs])

    copies = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
    with node.graph.inserting_before(node):
        result = node.graph.graph_copy(traced, copies)
    nodes = list(copies.values())[len(inputs) :]
    key = "example_value" if "example_value" in node.meta else "val"
    for copy in nodes:
        copy.meta = {**node.meta, key: copy.meta.get("val")}
    return Expansion(node, nodes, result)
