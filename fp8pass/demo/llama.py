"""A plain Llama-style model that knows nothing about FP8."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Shape:
    """The sizes of a transformer and of one batch."""

    width: int
    ffn: int
    heads: int
    kv_heads: int
    layers: int
    batch: int
    sequence: int
    vocabulary: int = 256

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def tokens(self) -> int:
        return self.batch * self.sequence


def rotary_tables(shape: Shape) -> tuple[Tensor, Tensor]:
    """The fp32 cosines and sines of the rotary embedding, each (sequence, head size)."""
    frequencies = 10000.0 ** -(torch.arange(0, shape.head_size, 2, dtype=torch.float32) / shape.head_size)
    angles = torch.outer(torch.arange(shape.sequence, dtype=torch.float32), frequencies).repeat(1, 2)
    return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return (x * cos + torch.cat((-second, first), dim=-1) * sin).to(x.dtype)


def split_heads(x: Tensor, head_size: int) -> Tensor:
    return x.unflatten(-1, (-1, head_size)).transpose(1, 2)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention, with the heads joined again."""
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape[1] != k.shape[1])
    return out.transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_size = shape.head_size
        self.attention_norm = nn.RMSNorm(shape.width, eps=1e-5)
        self.q_proj = nn.Linear(shape.width, shape.width, bias=False)
        self.k_proj = nn.Linear(shape.width, shape.kv_heads * shape.head_size, bias=False)
        self.v_proj = nn.Linear(shape.width, shape.kv_heads * shape.head_size, bias=False)
        self.o_proj = nn.Linear(shape.width, shape.width, bias=False)
        self.ffn_norm = nn.RMSNorm(shape.width, eps=1e-5)
        self.gate_proj = nn.Linear(shape.width, shape.ffn, bias=False)
        self.up_proj = nn.Linear(shape.width, shape.ffn, bias=False)
        self.down_proj = nn.Linear(shape.ffn, shape.width, bias=False)

    def forward(self, x: Tensor, position_embeddings: tuple[Tensor, Tensor]) -> Tensor:
        h = self.attention_norm(x)
        q = rotate(split_heads(self.q_proj(h), self.head_size), *position_embeddings)
        k = rotate(split_heads(self.k_proj(h), self.head_size), *position_embeddings)
        v = split_heads(self.v_proj(h), self.head_size)
        x = x + self.o_proj(attend(q, k, v))
        h = self.ffn_norm(x)
        return x + self.down_proj(F.silu(self.gate_proj(h)) * self.up_proj(h))


class Stack(nn.Module):
    """Blocks in a row, from hidden states to hidden states."""

    cos: Tensor
    sin: Tensor

    def __init__(self, shape: Shape, block: Callable[[Shape], nn.Module] = Block) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(block(shape) for _ in range(shape.layers))
        cos, sin = rotary_tables(shape)
        self.register_buffer("cos", cos, persistent=False)
        self.register_buffer("sin", sin, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, position_embeddings=(self.cos, self.sin))
        return x


class Head(nn.Module):
    """From hidden states to the mean cross-entropy of the targets."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(shape.width, eps=1e-5)
        self.logits = nn.Linear(shape.width, shape.vocabulary, bias=False)

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.logits(self.norm(x)).float().flatten(0, 1), targets.flatten())


class Llama(Stack):
    """A language model, from tokens and targets to the loss."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.head = Head(shape)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:  # type: ignore[override]
        return self.head(super().forward(self.embedding(tokens)), targets)


def initialise_(model: Stack, seed: int) -> None:
    """GPT-2's scheme: N(0, 0.02), and less for the layers that write to the residual stream."""
    generator = torch.Generator(model.cos.device).manual_seed(seed)
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            depth = 2 * len(model.blocks) if name.endswith(("o_proj", "down_proj")) else 1
            for parameter in module.parameters():
                nn.init.normal_(parameter, std=0.02 / depth**0.5, generator=generator)


def block_linears(model: nn.Module) -> dict[str, nn.Linear]:
    """The linear layers inside the blocks, by name."""
    return {name: m for name, m in model.named_modules() if name.startswith("blocks.") and isinstance(m, nn.Linear)}
