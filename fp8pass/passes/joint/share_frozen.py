"""On the joint graph: let frozen layers that read one tensor quantize it once, and share a launch for few tokens."""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from fp8pass._torch import inductor
from fp8pass._torch.tensors import call, fake_value, size_hint, static_size, statically_known_true
from fp8pass.kernels.matmul import configs, packed
from fp8pass.ops.linear.frozen import FROZEN_LINEAR
from fp8pass.ops.matmul.dispatch import MATMUL_OPS
from fp8pass.ops.matmul.packed import DEQUANTIZE, DEQUANTIZE_REFERENCE, PACKED_MATMUL, PackedMatmulArgs
from fp8pass.ops.matmul.plan import FEW_TOKENS
from fp8pass.passes import editing
from fp8pass.passes.producers import CONVERT, aten

# A dequantized weight would live from a layer's first call to its last, and two results must not become one tensor.
_NEVER = (DEQUANTIZE, DEQUANTIZE_REFERENCE, *MATMUL_OPS)


def _has_backward(graph: fx.Graph) -> bool:
    return len(inductor.forward_outputs(graph)) < len(graph.output_node().all_input_nodes)


def share_quantizes(graph: fx.Graph) -> None:
    """Merge frozen layers' equal nodes. The partitioner does so only in a graph that has a backward."""
    if _has_backward(graph):
        return
    first: dict[Any, fx.Node] = {}
    for node in list(graph.nodes):
        if node.op == "call_function" and inductor.traced_from(node) == FROZEN_LINEAR and node.target not in _NEVER:
            earlier = first.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)
            if earlier is not node:
                node.replace_all_uses_with(earlier)
                graph.erase_node(node)
    graph.lint()


class _Product(PackedMatmulArgs):
    """A PACKED_MATMUL in a graph, whose tensors are nodes."""

    @property
    def tensors(self) -> list[Any]:
        return [self.data, self.scale, self.offset, self.factors, self.bias]

    @property
    def outputs(self) -> Any:
        return static_size(fake_value(self.data).shape[0])

    @property
    def tile(self) -> configs.MatmulConfig:
        return configs.choose_config(self.tokens, fake_value(self.x).dtype, self.format)


def _may_share(node: Any) -> bool:
    """Whether a matmul may share a launch. For few tokens, a launch costs as much as reading 12 MB of weights."""
    product = _Product(*node.args)
    few = product.tokens < FEW_TOKENS or fake_value(product.x).dtype.itemsize > 1  # as `dispatch` chose the tile
    if not few or product.outliers or product.extra_weights or not product.outputs or not node.users:
        return False
    sources = editing.ancestors(filter(None, product.tensors))
    stored = not any(source.target == PACKED_MATMUL for source in sources)
    short = statically_known_true(fake_value(product.x).shape[1] <= packed.MOST_INT32_TERMS)
    return stored and short and product.outputs % product.tile.outputs == 0


def _up_to_total(node: Any) -> list[fx.Node]:
    """Return a matmul, and the nodes that add up its partial sums if it has several."""
    chain = [node]
    while _Product(*node.args).splits > 1 and fake_value(chain[-1]).dim() > 2:
        (user,) = chain[-1].users
        chain.append(user)
    return chain


def _launch_together(graph: fx.Graph, nodes: list[Any]) -> None:
    first, *others = products = [_Product(*node.args) for node in nodes]
    bounds = list(itertools.accumulate((product.outputs for product in products), initial=0))
    splits = configs.count_splits(first.tile, bounds[-1], size_hint(fake_value(first.x).shape[1]))
    dtype = first.dtype if splits == 1 and all(other.dtype == first.dtype for other in others) else torch.float32
    with graph.inserting_before(nodes[0]):
        extra_weights = [tensor for other in others for tensor in other.tensors]
        parts = call(graph, PACKED_MATMUL, *first._replace(dtype=dtype, splits=splits, extra_weights=extra_weights))
        for node, (start, end) in zip(nodes, itertools.pairwise(bounds), strict=True):
            *replaced, total = _up_to_total(node)
            columns = call(graph, aten.slice.Tensor, parts, 2, start, end)
            if splits > 1 or replaced:
                columns = call(graph, aten.sum.dim_IntList, columns, [0], not replaced)
            if fake_value(total).dtype != dtype:
                columns = call(graph, CONVERT, columns, fake_value(total).dtype)
            total.replace_all_uses_with(call(graph, aten.clone.default, columns, memory_format=torch.contiguous_format))
    editing.erase_unused(graph, [step for node in nodes for step in _up_to_total(node)])


def share_launches(graph: fx.Graph) -> None:
    if _has_backward(graph):
        return
    groups: dict[str, list[fx.Node]] = defaultdict(list)
    node: Any
    for node in graph.find_nodes(op="call_function", target=PACKED_MATMUL):
        if _may_share(node):
            product = _Product(*node.args)
            dtypes = [tensor and fake_value(tensor).dtype for tensor in product.tensors]
            groups[repr((product.x, product.x_scale, product.format, product.block, dtypes))].append(node)
    for group in groups.values():
        for start in range(0, len(group) - 1, packed.MOST_EXTRA_WEIGHTS + 1):
            _launch_together(graph, group[start : start + packed.MOST_EXTRA_WEIGHTS + 1])
    inductor.sort_topologically(graph)
    graph.lint()
