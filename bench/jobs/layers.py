"""Layers without a model around them, which show what the passes gain where they apply."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.jobs.models import Batch, Size, creating_on
from fp8pass.demo.llama import Block, Shape, Stack, attend, initialise_, split_heads

EXPERTS = 8


class Gpt2Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_size = shape.head_size
        self.attention_norm = nn.LayerNorm(shape.width)
        self.qkv_proj = nn.Linear(shape.width, 3 * shape.width)
        self.o_proj = nn.Linear(shape.width, shape.width)
        self.ffn_norm = nn.LayerNorm(shape.width)
        self.up_proj = nn.Linear(shape.width, shape.ffn)
        self.down_proj = nn.Linear(shape.ffn, shape.width)

    def forward(self, x: Tensor, position_embeddings: tuple[Tensor, Tensor]) -> Tensor:
        """GPT-2 adds its positions before the first block, so it has no use for the rotary tables."""
        q, k, v = self.qkv_proj(self.attention_norm(x)).chunk(3, dim=-1)
        size = self.head_size
        x = x + self.o_proj(attend(split_heads(q, size), split_heads(k, size), split_heads(v, size)))
        return x + self.down_proj(F.gelu(self.up_proj(self.ffn_norm(x)), approximate="tanh"))


class Mlp(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(shape.width, shape.ffn, bias=False) for _ in range(2))
        self.down = nn.Linear(shape.ffn, shape.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class ExpertStacks(nn.Module):
    """The two grouped matmuls of a mixture of experts. They have no router, so each is converted alone."""

    ends: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.randn(EXPERTS, 2 * shape.ffn, shape.width) * shape.width**-0.5)
        self.down_proj = nn.Parameter(torch.randn(EXPERTS, shape.width, shape.ffn) * shape.ffn**-0.5)
        loads = torch.linspace(0.7, 1.3, EXPERTS, dtype=torch.float64).cumsum(0)
        self.register_buffer("ends", (loads / loads[-1] * shape.tokens).round().int())

    def forward(self, x: Tensor, position_embeddings: tuple[Tensor, Tensor]) -> Tensor:
        gate, up = F.grouped_mm(x.flatten(0, 1), self.gate_up_proj.mT, offs=self.ends).chunk(2, dim=-1)
        return F.grouped_mm(F.silu(gate) * up, self.down_proj.mT, offs=self.ends).view_as(x)


@dataclass(frozen=True)
class Blocks:
    """A stack of blocks, from hidden states to hidden states. A batch's size is (rows, length)."""

    shape: Shape
    block: Callable[[Shape], nn.Module] = Block
    imports: ClassVar[tuple[str, ...]] = ()

    def build(self, device: str) -> Stack:
        with creating_on(device):
            model = Stack(self.shape, self.block)
        if device != "meta":
            initialise_(model, seed=0)
        return model

    def batch(self, size: Size, device: str) -> Batch:
        with creating_on(device):
            x, gradient = torch.randn(2, *size, self.shape.width)
        return {"x": x, "gradient": gradient}

    def output(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(batch["x"].detach().requires_grad_())

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return torch.dot(self.output(model, batch).flatten(), batch["gradient"].flatten())

    def tiny(self) -> "Blocks":
        kv_heads = 2 if self.shape.kv_heads == self.shape.heads else 1
        return replace(self, shape=Shape(128, 256, 2, kv_heads, min(2, self.shape.layers), batch=2, sequence=32))

    def tiny_size(self, size: Size) -> Size:
        return 2, 32

    @property
    def size(self) -> Size:
        return self.shape.batch, self.shape.sequence


LLAMA_8B = Blocks(Shape(width=4096, ffn=14336, heads=32, kv_heads=8, layers=4, batch=2, sequence=4096))
LLAMA_1B = Blocks(Shape(width=2048, ffn=8192, heads=32, kv_heads=8, layers=4, batch=8, sequence=2048))
QWEN_7B = Blocks(Shape(width=3584, ffn=18944, heads=28, kv_heads=4, layers=4, batch=4, sequence=2048))
GPT2 = Blocks(Shape(width=768, ffn=3072, heads=12, kv_heads=12, layers=4, batch=32, sequence=1024), Gpt2Block)
MIXTRAL_STACKS = Blocks(replace(LLAMA_8B.shape, layers=1, batch=8), ExpertStacks)  # 16,384 tokens, each routed twice
