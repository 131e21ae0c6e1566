"""Attention in which each query reads one range of keys, as a differentiable torch op.

Ranges describe causal, windowed, packed, bidirectional and padded attention without a dense mask.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fp8pass._torch import tensors
from fp8pass.kernels import _triton
from fp8pass.kernels.launch import EAGER, Runtime
from fp8pass.kernels.range_attention import ranges as range_kernels
from fp8pass.kernels.range_attention.backward import backward
from fp8pass.kernels.range_attention.forward import forward
from fp8pass.kernels.range_attention.reference import backward_reference, forward_reference
from fp8pass.kernels.range_attention.tiles import LARGEST_HEAD, Tiles, choose_tiles
from fp8pass.ops import support
from fp8pass.ops.autograd import first_order_only
from fp8pass.ops.library import LIBRARY, define


def make_ranges(first: Tensor, end: Tensor) -> Tensor:
    """Return the op's int32 (B, 4, S) table, in which query i of row b reads the keys first[b, i] <= j < end[b, i]."""
    if first.dim() != 2 or first.shape != end.shape:
        raise ValueError(f"first and end must both be (batch, tokens), not {tuple(first.shape)} and {tuple(end.shape)}")
    return (range_kernels.make_ranges if first.is_cuda else range_kernels.make_ranges_reference)(first, end)


def mask_spans(mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each query's first allowed key, one past its last, and their count. All are 0 if it has none."""
    if mask.dtype != torch.bool or mask.dim() != 4 or mask.shape[1] != 1:
        raise ValueError(f"the mask must be boolean (batch, 1, queries, keys), not {mask.dtype} {tuple(mask.shape)}")
    return (range_kernels.mask_spans if mask.is_cuda else range_kernels.mask_spans_reference)(mask)


def why_unsupported(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    """Return why the op cannot take these operands, if it cannot. Symbolic head counts and sizes become constants."""
    if not all(tensors.is_plain(x) and x.dim() == 4 for x in (q, k, v)):
        return "an operand is not a plain tensor shaped (batch, heads, tokens, head size)"
    if not q.dtype == k.dtype == v.dtype:
        return f"its operands are {q.dtype}, {k.dtype} and {v.dtype}, and they must have one dtype"
    if len({(tensors.size_hint(x.shape[0]), tensors.size_hint(x.shape[2])) for x in (q, k, v)}) > 1:
        return "its queries, keys and values differ in batch size or length"
    if k.shape[1] != v.shape[1] or k.shape[1] == 0 or q.shape[1] % k.shape[1] != 0 or q.shape[3] != k.shape[3]:
        return "the heads of its keys do not match those of its queries or values"
    if q.device.type == "cpu":
        return None
    device = support.describe(q.device)
    if device.type != "cuda" or device.capability < (8, 0) or not _triton.AVAILABLE:
        return f"it needs Triton and an NVIDIA GPU of compute capability 8.0 or newer, and runs on {device.name}"
    if q.dtype not in (torch.bfloat16, torch.float16):
        return f"its operands are {q.dtype}; only bfloat16 and float16 are supported"
    for size in (int(q.shape[3]), int(v.shape[3])):
        if not 16 <= size <= LARGEST_HEAD:
            return f"its head size is {size}; only 16 to {LARGEST_HEAD} are supported"
    return None


def _tiles(q: Any, v: Any, dropout: float) -> Tiles:
    return choose_tiles(support.describe(q.device).capability, max(int(q.shape[3]), int(v.shape[3])), dropout)


def _launch_forward(
    q: Any, k: Any, v: Any, ranges: Any, seed: Any, scale: float, dropout: float, runtime: Runtime = EAGER
) -> tuple[Any, Any]:
    return forward(q, k, v, ranges, seed, scale, dropout, _tiles(q, v, dropout), runtime)


def _launch_backward(
    grad: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    log_sum: Any,
    ranges: Any,
    seed: Any,
    scale: float,
    dropout: float,
    runtime: Runtime = EAGER,
) -> tuple[Any, Any, Any]:
    return backward(grad, q, k, v, out, log_sum, ranges, seed, scale, dropout, _tiles(q, v, dropout), runtime)


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    (batch, heads, length, _), key_heads = q.shape, int(k.shape[1])
    log_sum = q.new_empty((batch, key_heads, length * (int(heads) // key_heads)), dtype=torch.float32)
    return q.new_empty((batch, length, heads, v.shape[3])), log_sum


def _fake_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty((q.shape[0], x.shape[2], x.shape[1], x.shape[3])) for x in (q, k, v))


_SETTINGS = "Tensor ranges, Tensor? seed, float scale, float dropout"
RANGE_FORWARD = define(
    f"range_forward(Tensor q, Tensor k, Tensor v, {_SETTINGS}) -> (Tensor, Tensor)",
    forward_reference,
    _launch_forward,
    _fake_forward,
)
RANGE_BACKWARD = define(
    f"range_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor log_sum, {_SETTINGS}) "
    "-> (Tensor, Tensor, Tensor)",
    backward_reference,
    _launch_backward,
    _fake_backward,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, ranges, seed, *ctx.settings = inputs
    ctx.save_for_backward(q, k, v, *output, ranges, seed)
    ctx.mark_non_differentiable(output[1])


@first_order_only
def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    grads = RANGE_BACKWARD(grad, *ctx.saved_tensors, *ctx.settings)
    return *(x.transpose(1, 2) for x in grads), None, None, None, None


def _range_attention(q: Tensor, k: Tensor, v: Tensor, ranges: Tensor, scale: float, dropout: float) -> Tensor:
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be between 0 and 1, not {dropout}")
    shapes = [tuple(map(tensors.size_hint, shape)) for shape in (ranges.shape, (q.shape[0], 4, q.shape[2]))]
    if ranges.dtype != torch.int32 or shapes[0] != shapes[1]:
        raise ValueError(f"ranges must be int32 {shapes[1]}, from make_ranges, not {ranges.dtype} {shapes[0]}")
    if scale <= 0:  # the kernels take the largest score before they scale it
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    if dropout == 1:
        v, dropout = v * 0, 0.0
    seed = torch.randint(2**31 - 1, (1,), device=q.device) if dropout else None
    return RANGE_FORWARD(q, k, v, ranges, seed, scale, dropout)[0].transpose(1, 2)


torch.library.register_autograd(RANGE_FORWARD, _differentiate, setup_context=_save, lib=LIBRARY)
RANGE_ATTENTION = define(
    "range_attention(Tensor q, Tensor k, Tensor v, Tensor ranges, float scale, float dropout) -> Tensor",
    _range_attention,
)
