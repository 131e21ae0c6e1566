"""Low-precision attention as a torch op. It has no backward.

Compiled code calls it through Python, as Inductor cannot launch a Gluon kernel. It is used only where the GPU then
works for much longer than that takes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8pass._torch import replay, tensors
from fp8pass.kernels.attention import forward, portable
from fp8pass.kernels.attention.steps import attention_reference
from fp8pass.ops import support
from fp8pass.ops.library import define
from fp8pass.report import warn

SDPA = (
    F.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention.default,
)
HEAD_SIZES = (64, 128)


class Arguments(NamedTuple):
    """The arguments of `scaled_dot_product_attention`, as values or as nodes."""

    query: Any
    key: Any
    value: Any
    attn_mask: Any = None
    dropout_p: Any = 0.0
    is_causal: Any = False
    scale: Any = None
    enable_gqa: Any = False


def why_unsupported(call: Arguments) -> str | None:
    """Return why the op cannot compute a call, if it cannot. A symbolic head size or dropout becomes a constant."""
    q, k, v = operands = call[:3]
    if call.attn_mask is not None:
        return (
            "it has an attn_mask, and only is_causal=True is supported. transformers builds a mask for padding, for a "
            "sliding window and whenever its whole forward is traced, which compile_(model) avoids"
        )
    if call.dropout_p != 0:
        return "it has dropout; call model.eval()"
    for x in operands:
        if not tensors.is_plain(x):
            return f"an operand is a {type(x).__name__} that is a subclass, sparse, nested or under torch.func"
        if x.dtype not in support.MODEL_DTYPES:
            return f"an operand is {x.dtype}; only bfloat16, float16 and float32 are converted"
        if x.dim() != 4:
            return f"an operand has {x.dim()} dimensions; give it 4, as (batch, heads, tokens, head size)"
        if None in map(tensors.size_hint, x.shape):
            return "a size of it depends on the data"
    if 0 in (*q.shape, *k.shape):
        return "it is empty"
    if int(q.shape[3]) not in HEAD_SIZES:
        return f"its head size is {int(q.shape[3])}; only {' and '.join(map(str, HEAD_SIZES))} are supported"
    if k.shape != v.shape or q.shape[0] != k.shape[0] or q.shape[1] % k.shape[1] != 0:
        return "its keys and values differ in shape, or an operand is broadcast; expand it first"
    return None


def memory_order(result: Tensor) -> list[int]:
    """Return a result's axes from the outermost in memory. The model may view it in ways that need this order."""
    return sorted(range(4), key=lambda axis: -tensors.size_hint(result.stride(axis)))


def _record(operands: Sequence[Tensor], kernel: forward.Kernel, scale: float, causal: bool) -> replay.Recording:
    q, k, v, out = operands
    return replay.Recording(
        lambda runtime: list(forward.attention(q, k, v, out, scale, causal, runtime, kernel=kernel)), operands
    )


def _launch(kernel: forward.Kernel, q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float, causal: bool) -> None:
    """Repeat an earlier call's launches where that is possible, which takes the host far less time."""
    on_current_gpu = q.get_device() == torch.cuda.current_device()
    if not on_current_gpu or replay.run(_record, (q, k, v, out), kernel, scale, causal) is None:
        forward.attention(q, k, v, out, scale, causal, kernel=kernel)


def _hopper_kernel_works(device: torch.device, dtype: torch.dtype, width: int, group: int, causal: bool) -> bool:
    from fp8pass.kernels.attention import hopper

    random = torch.Generator(device).manual_seed(0)
    shapes = [(1, heads, 700, width) for heads in (group, 1, 1, group)]
    q, k, v, out = (torch.randn(shape, generator=random, device=device, dtype=dtype) for shape in shapes)
    _launch(hopper.launch, q, k, v, out, 0.1, causal)
    want = F.scaled_dot_product_attention(q, k.expand_as(q), v.expand_as(q), is_causal=causal, scale=0.1)
    return support.rows_agree(out, want, 0.2)


@functools.cache
def choose_kernel(device: torch.device, dtype: torch.dtype, width: int, group: int, causal: bool) -> forward.Kernel:
    """Gluon is experimental, so its kernel is used only once this Triton has built it and it has computed a sample."""
    if not support.describe(device).is_hopper:
        return portable.launch
    if failure := support.probe(_hopper_kernel_works)(device, dtype, width, group, causal):
        warn(
            f"the attention kernel for Hopper fails with this version of Triton ({failure}). A slower one with the "
            "same arithmetic is used instead. Upgrade fp8pass, or report this"
        )
        return portable.launch
    from fp8pass.kernels.attention import hopper

    return hopper.launch


def _on_cpu(q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float, causal: bool) -> None:
    with torch.autocast("cpu", enabled=False):
        attention_reference(q, k, v, out, scale, causal)


def _on_cuda(q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float, causal: bool) -> None:
    kernel = choose_kernel(q.device, q.dtype, q.shape[3], q.shape[1] // k.shape[1], causal)
    q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
    target = out if out.stride(3) == 1 else q.new_empty(q.shape)
    _launch(kernel, q, k, v, target, scale, causal)
    if target is not out:
        out.copy_(target)


def _allocate(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, order: Sequence[int]) -> Tensor:
    return torch.empty_permuted(q.shape, list(order), dtype=q.dtype, device=q.device)


def _run(
    fill: Callable[..., None], q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, order: Sequence[int]
) -> Tensor:
    out = _allocate(q, k, v, scale, causal, order)
    if causal and k.shape[2] > q.shape[2]:  # the rest of a cache is never read, and may hold anything
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    fill(q, k, v, out, scale, causal)
    return out


def _attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, causal: bool, dtype: torch.dtype, order: Sequence[int]
) -> Tensor:
    """Cast the operands as autocast would, which Inductor fuses into their producers, and attend."""
    scale = int(q.shape[3]) ** -0.5 if scale is None else scale
    return ATTEND(q.to(dtype), k.to(dtype), v.to(dtype), scale, causal, order)


ATTEND = define(
    "attend(Tensor q, Tensor k, Tensor v, float scale, bool causal, int[] order) -> Tensor",
    functools.partial(_run, _on_cpu),
    None,
    _allocate,
    torch.Tag.needs_fixed_stride_order,
    cuda=functools.partial(_run, _on_cuda),
)
ATTENTION = define(
    "attention(Tensor q, Tensor k, Tensor v, float? scale, bool causal, ScalarType dtype, int[] order) -> Tensor",
    _attention,
)
