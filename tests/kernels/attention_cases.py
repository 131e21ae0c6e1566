"""Inputs for attention's kernels."""

from typing import NamedTuple

import torch
import torch.nn.functional as F


class Case(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    width: int
    causal: bool
    dtype: torch.dtype = torch.bfloat16

    def inputs(self, device):
        """The queries and values are laid out as a projection leaves them, and the keys are a slice of a cache."""
        generator = torch.Generator().manual_seed(0)

        def draw(*shape):
            return torch.randn(self.batch, *shape, self.width, generator=generator).to(device, self.dtype)

        q, v = draw(self.queries, self.heads).transpose(1, 2), draw(self.keys, self.key_heads).transpose(1, 2)
        return q * 2, (draw(self.key_heads, self.keys + 3) + 1)[:, :, : self.keys], v + 0.5


RAGGED = [
    Case(2, 2, 1, 70, 261, 64, False),
    Case(1, 2, 1, 333, 333, 128, True),
    Case(1, 1, 1, 200, 131, 64, True, torch.float16),
    Case(1, 1, 1, 1, 1, 128, False, torch.float32),
]


def run(function, q, k, v, causal, scale=None, **options):
    out = torch.full_like(q, torch.nan)
    function(q, k, v, out, q.shape[3] ** -0.5 if scale is None else scale, causal, **options)
    return out


def exact(q, k, v, causal, scale=None):
    return F.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), is_causal=causal, scale=scale, enable_gqa=True
    )


def worst_row(got, want):
    """The largest relative error of any query, which one wrong row cannot hide in. It is NaN if any value is."""
    return ((got.float() - want.float()).norm(dim=-1) / want.float().norm(dim=-1)).max().item()
