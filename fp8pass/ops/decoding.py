"""The attention of a decoding step as a torch op. It has no backward."""

from __future__ import annotations

from torch import Tensor

from fp8pass.kernels.decoding.attention import attend, attend_reference
from fp8pass.ops.library import define


def _fake(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    return q.new_empty((*q.shape[:3], v.shape[3]))


DECODING_ATTENTION = define(
    "decoding_attention(Tensor q, Tensor k, Tensor v, Tensor mask, float scale) -> Tensor",
    attend_reference,
    attend,
    _fake,
)
