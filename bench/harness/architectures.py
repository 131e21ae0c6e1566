"""The stacks of blocks that are measured, besides the demo's Llama."""

import importlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp8pass.demo.llama import Shape, Stack, attend, split_heads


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


def transformers_module(family: str) -> str:
    return f"transformers.models.{family.lower()}.modeling_{family.lower()}"


def transformers_stack(family: str, shape: Shape) -> Stack:
    """The unmodified decoder layers of a `transformers` family such as "Llama". With no mask they are causal."""
    module: Any = importlib.import_module(transformers_module(family))
    config = getattr(module, f"{family}Config")(
        hidden_size=shape.width,
        intermediate_size=shape.ffn,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        num_hidden_layers=shape.layers,
        max_position_embeddings=shape.sequence,
        attn_implementation="sdpa",
    )
    indices = iter(range(shape.layers))
    stack = Stack(shape, lambda _: getattr(module, f"{family}DecoderLayer")(config, next(indices)))
    # The library's own rotary embedding has a batch dimension, and the model's dtype.
    stack.cos, stack.sin = (table[None].to(torch.get_default_dtype()) for table in (stack.cos, stack.sin))
    return stack
