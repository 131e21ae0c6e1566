"""The predicted time of an ATen graph: matmuls and attention by their arithmetic, and all else by its bytes.

The rates are the cost model's. Only those of attention and of decoding are added here.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fp8pass._torch.tensors import fake_value
from fp8pass.cost import attention, linears
from fp8pass.cost.cards import Rates
from fp8pass.diagnosis.forecast.lowering import base_of, is_view
from fp8pass.diagnosis.sandbox import tensors_in
from fp8pass.formats import is_fp8
from fp8pass.kernels.experts.wgrad import HEIGHT
from fp8pass.ops.attention import ATTEND
from fp8pass.ops.experts.primitives import EXPERT_MATMUL, EXPERT_WGRAD
from fp8pass.ops.head.softmax_gradient import SOFTMAX_GRADIENT, chunk_tokens
from fp8pass.ops.matmul.dispatch import MATMUL_OPS
from fp8pass.ops.matmul.packed import PACKED_MATMUL, PackedMatmulArgs
from fp8pass.ops.matmul.plan import DECODED_TOKENS, FEW_TOKENS
from fp8pass.ops.matmul.scaled_mm import BLOCK_MATMUL, RESCALE
from fp8pass.ops.quantize import FUSED_ROWS

# cuDNN's attention on an H200 reaches 0.60 of the matmul rate with heads of 128, and 0.42 with heads of 64. Its
# backward takes 3.1 times as long as its forward with either.
_HALF_RATE_HEAD, _ATTENTION_BACKWARD = 90, 3.1
_SMALL_KERNEL_SECONDS = 1.7e-6  # the least for a kernel that has no pipeline to fill
_STREAMING_SHARE = 0.9  # of the data sheet's bandwidth, for a matmul that is bound by reading its weight
_ROW_BANDWIDTH = 4.5e10  # of the one multiprocessor that quantizes a row, which bounds a kernel with few rows
_ONE_PROGRAM_VALUES = 16384  # Inductor splits a longer reduction over two kernels
# A matmul that must unpack its weight takes as long as this many FLOPs a weight, and so many more a token. The keys
# are how the weight is stored, and the kernel of a quantized input.
_UNPACKING = {
    ("bytes", None): (62, 4.2),
    ("bytes in groups", None): (140, 2.8),
    ("int4", None): (70, 7),
    ("int4", "int8"): (300, 3),
}
_DECODING_OPERAND = (68, 1.15)  # the same for an 8-bit input and weight, in the small tiles of a few tokens
_PRECISE_RATE, _LAUNCHES_PER_CHUNK = 1.7, 5  # of a head: FP8 without fast accumulation, times bf16's
# Arithmetic and reading overlap only in part when they take about as long, so their times combine as a p-norm.
_CUBLAS_OVERLAP, _UNPACKING_OVERLAP = 2, 4
# The position of the left operand of a matmul that is not in MATMUL_OPS, by the op's name less its underscores.
_MATMULS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "grouped_mm": 0, "adapted_matmul": 0}


class Time(NamedTuple):
    gpu: float
    host: float


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0].strip("_")


def is_matmul(node: fx.Node) -> bool:
    return _name(node) in _MATMULS or node.target in MATMUL_OPS or node.target == EXPERT_WGRAD


def count_bytes(value: Any) -> int:
    """Return the bytes of the tensors in a value, in which broadcast axes take no memory."""
    return sum(
        math.prod(size for size, stride in zip(t.shape, t.stride(), strict=True) if stride) * t.dtype.itemsize
        for t in tensors_in(value)
    )


def _operand_bytes(node: fx.Node) -> int:
    return count_bytes([fake_value(source) for source in node.all_input_nodes])


def _unpacking(node: Any, kernel: str | None) -> tuple[float, float] | None:
    args = PackedMatmulArgs(*node.args)
    storage = "int4" if args.format == "int4" else "bytes in groups" if args.block[1] else "bytes"
    return _UNPACKING.get((storage, kernel), _DECODING_OPERAND if args.tokens <= DECODED_TOKENS else None)


def _matmul(node: Any, card: Rates) -> Time:
    results = list(tensors_in(fake_value(node)))  # an adapted matmul has one for each layer on its input
    columns, values = sum(result.shape[-1] for result in results), sum(result.numel() for result in results)
    left = fake_value(node.args[MATMUL_OPS[node.target].lhs if node.target in MATMUL_OPS else _MATMULS[_name(node)]])
    if node.target == PACKED_MATMUL:
        kernel = "int8" if left.dtype == torch.int8 else "fp8" if is_fp8(left.dtype) else None
    else:
        kernel = "fp8_block" if node.target == BLOCK_MATMUL else "fp8" if is_fp8(left.dtype) else None
    ramp = linears.HALF_RATE_K_FP8 if kernel else linears.HALF_RATE_K
    operations = 2 * math.prod(left.shape[:-1]) * columns * (left.shape[-1] + ramp)
    rate = linears.RATES[kernel] if kernel else 1
    if "grouped" in _name(node):
        rate = linears.GROUPED_SHARE
    arithmetic = operations / (card.flops * rate)
    overlap = _UNPACKING_OVERLAP if node.target == PACKED_MATMUL else _CUBLAS_OVERLAP
    if node.target == PACKED_MATMUL and (unpacking := _unpacking(node, kernel)):
        tokens = max(left.shape[0], PackedMatmulArgs(*node.args).tokens)  # a tile's, if there are fewer
        arithmetic = columns * left.shape[-1] * (unpacking[0] + unpacking[1] * tokens) / card.flops
    traffic = (_operand_bytes(node) + 2 * values) / (card.bandwidth * _STREAMING_SHARE)
    host = linears.FP8_MATMUL_LAUNCH_SECONDS if is_fp8(left.dtype) else linears.MATMUL_LAUNCH_SECONDS
    return Time((arithmetic**overlap + traffic**overlap) ** (1 / overlap) + linears.KERNEL_SECONDS, host)


def _expert_matmul(node: Any, card: Rates) -> Time:
    """Time an experts' matmul. Buffers have a spare tile for each expert, of which half is used on average."""
    result, tiled = fake_value(node), fake_value(node.args[0 if node.target == EXPERT_WGRAD else 2])
    if node.target == EXPERT_WGRAD:
        k = tiled.numel() / result.shape[1] / len(result) - HEIGHT / 2
        values = result.numel()
    else:
        k, values = tiled.shape[-1], (len(result) - len(tiled) * HEIGHT / 2) * result.shape[1]
    rate = card.flops * linears.GROUPED_SHARE * linears.EXPERT_LAYER_RATE
    traffic = (_operand_bytes(node) + count_bytes(result)) / (card.bandwidth * _STREAMING_SHARE)
    seconds = max(2 * values * (k + linears.HALF_RATE_K_FP8) / rate, traffic)
    return Time(seconds + linears.KERNEL_SECONDS, linears.FP8_MATMUL_LAUNCH_SECONDS)


def _arithmetic(node: Any) -> float:
    """Return the matmul FLOPs that take as long as an attention or a convolution does, or zero for other ops."""
    name, backward = _name(node), "backward" in _name(node)
    if name.startswith("scaled_dot_product") or node.target == ATTEND:
        query, key = map(fake_value, node.args[backward : backward + 2])
        causal = any(arg is True for arg in (*node.args, node.kwargs.get("is_causal")))
        scores = math.prod(query.shape[:-1]) * key.shape[-2] / (2 if causal else 1)
        return 4 * scores * (query.shape[-1] + _HALF_RATE_HEAD) * (_ATTENTION_BACKWARD if backward else 1)
    if name.startswith("convolution"):
        result, weight = (
            (fake_value(node.args[0]), fake_value(node.args[2])) if backward else map(fake_value, (node, node.args[1]))
        )
        passes = sum(node.args[-1][:2]) if backward else 1
        return 2 * result.numel() * (math.prod(weight.shape[1:]) + linears.HALF_RATE_K) * passes
    return 0


def _kernels(card: Rates, launches: int, traffic: float, arithmetic: float = 0) -> Time:
    seconds = max(traffic / (card.bandwidth * linears.BANDWIDTH_SHARE), arithmetic / card.flops)
    return Time(seconds + launches * _SMALL_KERNEL_SECONDS, launches * linears.LAUNCH_SECONDS)


def _is_opaque(node: Any) -> bool:
    """Whether Inductor calls a kernel for it, rather than generate code that it can fuse."""
    if node.target is operator.getitem:
        return _is_opaque(node.args[0])
    foreign = getattr(node.target, "namespace", "aten") not in ("aten", "prims")
    return node.op == "call_function" and (foreign or is_matmul(node) or _arithmetic(node) > 0)


def _generated(graph: fx.Graph, card: Rates) -> dict[fx.Node, Time]:
    """Time Inductor's own kernels. They fuse all that is ready, and write only what opaque ops or the caller read."""
    written = {
        base_of(source)
        for node in graph.nodes
        if node.op == "output" or (_is_opaque(node) and node.target is not operator.getitem) or _name(node) == "copy"
        for source in node.all_input_nodes
    }
    # For each node, how many opaque ops must run before it, and the bytes that it needs of each value in memory.
    level: dict[fx.Node, int] = {}
    needs: dict[fx.Node, dict[tuple[fx.Node, Any], int]] = {}
    stages: dict[int, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        level[node] = max((level[source] for source in node.all_input_nodes), default=0) + _is_opaque(node)
        if node.op != "call_function" or _is_opaque(node) or (is_view(node) and base_of(node) not in needs):
            continue
        needs[node] = {}
        for source in node.all_input_nodes:
            base, value = base_of(source), fake_value(source)
            if base in needs and base not in written:
                needs[node] |= needs[base]
            elif isinstance(value, Tensor):
                gathered = (
                    count_bytes(fake_value(node)) if _name(node) in ("embedding", "index", "gather") else math.inf
                )
                needs[node][base, value.storage_offset()] = int(min(count_bytes(value), gathered))
        if node in written:
            stages[level[node]].append(node)
    times = {}
    for stage in stages.values():
        reads: dict[fx.Node, int] = defaultdict(int)
        for (base, _), size in {key: size for node in stage for key, size in needs[node].items()}.items():
            reads[base] = 0 if base in stage else min(reads[base] + size, count_bytes(fake_value(base)))
        results = [fake_value(node) for node in stage]
        sizes = {value.shape[-1:] and value.numel() for value in tensors_in(results) if value.shape[-1:] != (1,)}
        times[stage[0]] = _kernels(card, max(1, len(sizes)), sum(reads.values()) + count_bytes(results))
    return times


def _own_pass(node: Any, card: Rates) -> Time:
    """Time a maximum, a scan or a search, which must finish before the kernel that reads it starts."""
    values = fake_value(node.args[0]).numel()
    single = _name(node) == "amax" and values <= _ONE_PROGRAM_VALUES * fake_value(node).numel()
    return _kernels(card, 1 if single else 2, values)  # half of its 16-bit input is still in L2, or read anyway


def _rescaling(node: Any, card: Rates) -> Time:
    """Time applying the scales. A GPU's matmul does it for free, except for few tokens with row scales."""
    product, scale = map(fake_value, node.args[:2])
    apart = len(product) <= FEW_TOKENS and scale.dim() > 0
    return _kernels(card, 0, count_bytes(product) if apart else 0)


def _softmax_gradient(node: Any, card: Rates) -> Time:
    """Time a head's chunks: the logits unless they are given, two passes over them, and the input's gradient."""
    x, weight, _, _, weight_t, by_class, classes = map(fake_value, node.args[:7])
    logits, seconds = len(x) * classes, 0.0
    if weight is not None:
        seconds += 2 * logits * (weight.shape[1] + linears.HALF_RATE_K) / card.flops
    if weight_t is not None:
        seconds += 2 * len(x) * len(weight_t) * (classes + linears.HALF_RATE_K_FP8) / (card.flops * _PRECISE_RATE)
    launches = _LAUNCHES_PER_CHUNK * math.ceil(len(x) / chunk_tokens(classes))
    passes = _kernels(card, launches, logits * (4 + by_class + (weight_t is not None)))
    return passes._replace(gpu=passes.gpu + seconds)


def _attention(node: Any, card: Rates) -> Time:
    """Time FP8 attention as its bf16 time from `_arithmetic`, divided by the cost model's speed-up."""
    (batch, heads, queries, width), (_, key_heads, keys, _) = (fake_value(arg).shape for arg in node.args[:2])
    work = attention.AttentionWork(batch * heads, batch * key_heads, width, node.args[4])
    seconds = _arithmetic(node) / card.flops / attention.speedup(card, work, queries, keys)
    return Time(seconds, attention.HOST_SECONDS)


def _opaque_kernel(node: fx.Node, card: Rates) -> Time:
    traffic = _operand_bytes(node) + count_bytes(fake_value(node))
    time = _kernels(card, 1, traffic, _arithmetic(node))
    if node.target != FUSED_ROWS:
        return time
    one_row = traffic / max(1, fake_value(node)[0].shape[0]) / _ROW_BANDWIDTH
    return time._replace(gpu=max(time.gpu, _SMALL_KERNEL_SECONDS + one_row))


def node_times(graph: fx.Graph, card: Rates) -> dict[fx.Node, Time]:
    times = _generated(graph, card)
    for node in graph.nodes:
        if node.target in (EXPERT_MATMUL, EXPERT_WGRAD):
            times[node] = _expert_matmul(node, card)
        elif is_matmul(node):
            times[node] = _matmul(node, card)
        elif node.target == SOFTMAX_GRADIENT:
            times[node] = _softmax_gradient(node, card)
        elif node.target == ATTEND:
            times[node] = _attention(node, card)
        elif node.target == RESCALE:
            times[node] = _rescaling(node, card)
        elif _is_opaque(node) and node.target is not operator.getitem:
            times[node] = _opaque_kernel(node, card)
        elif _name(node) in ("amax", "cumsum", "searchsorted") and node not in times:
            times[node] = _own_pass(node, card)
    return times
