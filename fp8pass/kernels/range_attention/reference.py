"""The attention in plain PyTorch, in chunks. Its dropout draws another mask from a seed than the kernels do."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

_CHUNK = 128


def _widen(heads: int, *operands: Tensor) -> list[Tensor]:
    """Give each operand at least fp32, and as many heads as the queries have."""
    return [
        x.to(torch.promote_types(x.dtype, torch.float32)).repeat_interleave(heads // x.shape[1], 1) for x in operands
    ]


def _chunks(
    q: Tensor, k: Tensor, ranges: Tensor, seed: Tensor | None, scale: float, dropout: float
) -> Iterator[tuple[slice, slice, Tensor, Tensor, Tensor]]:
    """Yield some queries, the keys that they reach, their weights before and after dropout, and their log sums."""
    random = None if seed is None else torch.Generator(q.device).manual_seed(int(seed))
    for start in range(0, q.shape[2], _CHUNK):
        queries = slice(start, start + _CHUNK)
        first, end = ranges[:, 0, queries, None], ranges[:, 1, queries, None]
        keys = slice(int(first.masked_fill(first >= end, k.shape[2] - 1).min()), int(end.max()))
        own = torch.arange(k.shape[2], device=q.device)[keys]
        allowed = ((first <= own) & (own < end))[:, None]
        scores = (q[:, :, queries] @ k[:, :, keys].mT * scale).masked_fill(~allowed, -math.inf)
        log_sum = scores.logsumexp(3).masked_fill(~allowed.any(3), math.inf)
        weights = kept = (scores - log_sum[..., None]).exp()
        if random is not None:
            kept = weights * (torch.rand(weights.shape, generator=random, device=q.device) >= dropout) / (1 - dropout)
        yield queries, keys, weights, kept, log_sum


def _tokens_first(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.transpose(1, 2).shape, dtype=dtype).copy_(x.transpose(1, 2))


def forward_reference(
    q: Tensor, k: Tensor, v: Tensor, ranges: Tensor, seed: Tensor | None, scale: float, dropout: float
) -> tuple[Tensor, Tensor]:
    dtype, key_heads = q.dtype, k.shape[1]
    with torch.autocast(q.device.type, enabled=False):
        q, k, v = _widen(q.shape[1], q, k, v)
        out, log_sum = v.new_empty(v.shape), q.new_empty(q.shape[:3])
        for queries, keys, _, kept, sums in _chunks(q, k, ranges, seed, scale, dropout):
            out[:, :, queries], log_sum[:, :, queries] = kept @ v[:, :, keys], sums
    return _tokens_first(out, dtype), (log_sum.unflatten(1, (key_heads, -1)).mT.flatten(2) / math.log(2)).float()


def backward_reference(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sum: Tensor,
    ranges: Tensor,
    seed: Tensor | None,
    scale: float,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    dtype, key_heads = q.dtype, k.shape[1]
    with torch.autocast(q.device.type, enabled=False):
        grad, q, k, v = _widen(q.shape[1], grad.transpose(1, 2), q, k, v)
        grad_q, grad_k, grad_v = map(torch.zeros_like, (q, k, v))
        for queries, keys, weights, kept, _ in _chunks(q, k, ranges, seed, scale, dropout):
            products = kept * (grad[:, :, queries] @ v[:, :, keys].mT)
            grad_scores = (products - weights * products.sum(3, keepdim=True)) * scale
            grad_q[:, :, queries] = grad_scores @ k[:, :, keys]
            grad_k[:, :, keys] += grad_scores.mT @ q[:, :, queries]
            grad_v[:, :, keys] += kept.mT @ grad[:, :, queries]
        grad_k, grad_v = (x.unflatten(1, (key_heads, -1)).sum(2) for x in (grad_k, grad_v))
        return _tokens_first(grad_q, dtype), _tokens_first(grad_k, dtype), _tokens_first(grad_v, dtype)
