"""The attention in plain PyTorch, with dense scores. Its dropout draws another mask from a seed than the kernels do."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fp8pass.kernels.range_attention.ranges import allowed_keys


def _widen(heads: int, *operands: Tensor) -> list[Tensor]:
    """Give each operand at least fp32, and as many heads as the queries have."""
    return [
        x.to(torch.promote_types(x.dtype, torch.float32)).repeat_interleave(heads // x.shape[1], 1) for x in operands
    ]


def _weights(q: Tensor, k: Tensor, ranges: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    allowed = allowed_keys(ranges[:, 0], ranges[:, 1])[:, None]
    scores = (q @ k.mT * scale).masked_fill(~allowed, -math.inf)
    log_sum = scores.logsumexp(3).masked_fill(~allowed.any(3), math.inf)
    return (scores - log_sum[..., None]).exp(), log_sum


def _dropout_factors(weights: Tensor, seed: Tensor | None, dropout: float) -> Tensor | float:
    if seed is None:
        return 1.0
    random = torch.Generator(weights.device).manual_seed(int(seed))
    return (torch.rand(weights.shape, generator=random, device=weights.device) >= dropout) / (1 - dropout)


def _tokens_first(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.transpose(1, 2).shape, dtype=dtype).copy_(x.transpose(1, 2))


def forward_reference(
    q: Tensor, k: Tensor, v: Tensor, ranges: Tensor, seed: Tensor | None, scale: float, dropout: float
) -> tuple[Tensor, Tensor]:
    dtype, key_heads = q.dtype, k.shape[1]
    with torch.autocast(q.device.type, enabled=False):
        q, k, v = _widen(q.shape[1], q, k, v)
        weights, log_sum = _weights(q, k, ranges, scale)
        out = (weights * _dropout_factors(weights, seed, dropout)) @ v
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
        weights, _ = _weights(q, k, ranges, scale)
        kept = weights * _dropout_factors(weights, seed, dropout)
        products = kept * (grad @ v.mT)
        grad_scores = (products - weights * products.sum(3, keepdim=True)) * scale
        grad_k, grad_v = (x.unflatten(1, (key_heads, -1)).sum(2) for x in (grad_scores.mT @ q, kept.mT @ grad))
        return _tokens_first(grad_scores @ k, dtype), _tokens_first(grad_k, dtype), _tokens_first(grad_v, dtype)
