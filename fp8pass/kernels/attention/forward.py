"""Attention's launcher: the casts, then the kernel that suits the card."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fp8pass.kernels.attention import portable
from fp8pass.kernels.attention.casts import TILE, Tiles, cast_tiles
from fp8pass.kernels.attention.steps import LOG2_E
from fp8pass.kernels.launch import EAGER, Runtime

Kernel = Callable[[dict[str, Any], Runtime], None]


def kernel_arguments(q: Tensor, tiles: Tiles, out: Tensor, keys: int, scale: float, causal: bool) -> dict[str, Any]:
    batch, heads, queries, width = q.shape
    return {
        "out": out,
        "q": q,
        "key_tiles": tiles.keys,
        "value_tiles": tiles.values,
        "scales": tiles.scales,
        "smoothing": tiles.smoothing,
        "out_strides": out.stride()[:3],
        "q_strides": q.stride()[:3],
        "queries": queries,
        "keys": keys,
        "heads": heads,
        "scale": scale * LOG2_E,
        "GROUP": batch * heads // tiles.smoothing.shape[0],
        "CAUSAL": causal,
        "D": width,
        "TILE": TILE,
    }


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    scale: float,
    causal: bool,
    runtime: Runtime = EAGER,
    kernel: Kernel = portable.launch,
) -> Tiles:
    """Fill `out`. The shapes are those of `attention_reference`; no tensor is empty, and each is contiguous along D."""
    tiles = cast_tiles(q, k, v, runtime)
    kernel(kernel_arguments(q, tiles, out, k.shape[2], scale, causal), runtime)
    return tiles
