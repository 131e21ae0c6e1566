"""Embeddings that train stably beside low-precision layers and 8-bit optimizers."""

from __future__ import annotations

import importlib.util
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def use_32bit_optimizer_state(embedding: nn.Module) -> bool:
    """Make bitsandbytes' optimizers keep 32-bit state for an embedding's weight. False if it is not installed.

    Call it before the optimizer's first step.
    """
    if not isinstance(getattr(embedding, "weight", None), nn.Parameter):
        raise TypeError(f"a {type(embedding).__name__} has no `weight` parameter; pass the embedding module itself")
    if importlib.util.find_spec("bitsandbytes") is None:
        return False
    from bitsandbytes.optim import GlobalOptimManager

    GlobalOptimManager.get_instance().register_module_override(embedding, "weight", {"optim_bits": 32})
    return True


class StableEmbedding(nn.Embedding):
    """nn.Embedding with Xavier-uniform weights, followed by a LayerNorm that computes in fp32."""

    def __init__(self, num_embeddings: int, embedding_dim: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(num_embeddings, embedding_dim, *args, **kwargs)
        self.norm = nn.LayerNorm(embedding_dim, device=self.weight.device, dtype=self.weight.dtype)
        use_32bit_optimizer_state(self)

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)
        if self.padding_idx is not None:
            with torch.no_grad():
                self.weight[self.padding_idx] = 0

    def forward(self, input: Tensor) -> Tensor:
        vectors, norm = super().forward(input), self.norm
        normed = F.layer_norm(vectors.float(), norm.normalized_shape, norm.weight.float(), norm.bias.float(), norm.eps)
        return normed.to(vectors.dtype)
