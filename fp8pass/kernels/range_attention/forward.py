"""The forward kernel: one program for each tile of rows and key head.

There is one loop, with a branch around the mask. Separate loops for masked and unmasked tiles would each fill and drain
the pipeline of loads, and a short sequence has only a few tiles.
"""

from __future__ import annotations

from typing import Any

import torch

from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.launch import EAGER, Runtime, ceil_div
from fp8pass.kernels.range_attention.steps import (
    dropout_factors,
    load_tile,
    loop_end,
    mask_scores,
    place_rows,
    shared_arguments,
    store_tile,
    tile_bounds,
)
from fp8pass.kernels.range_attention.tiles import Tiles


@jit
def fp8pass_range_forward(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, ranges: tl.tensor, seed: tl.tensor, out: tl.tensor, log_sum: tl.tensor,
    length: tl.tensor, q_b: tl.tensor, q_h: tl.tensor, q_s: tl.tensor, q_d: tl.tensor, k_b: tl.tensor, k_h: tl.tensor,
    k_s: tl.tensor, k_d: tl.tensor, v_b: tl.tensor, v_h: tl.tensor, v_s: tl.tensor, v_d: tl.tensor, ranges_b: tl.tensor,
    ranges_l: tl.tensor, ranges_s: tl.tensor, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr,
    D_PADDED: tl.constexpr, DV: tl.constexpr, DV_PADDED: tl.constexpr, LOG2_SCALE: tl.constexpr, DROPOUT: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    length = tl.cast(length, tl.int32)
    batch, key_head, rows = place_rows(length, KEY_HEADS, GROUP, ROWS)
    inside = rows < length * GROUP
    tokens, heads = (rows // GROUP).to(tl.int64), key_head * GROUP + rows % GROUP
    first = tl.load(ranges + batch * ranges_b + tokens * ranges_s, mask=inside, other=0)
    end = tl.load(ranges + batch * ranges_b + tokens * ranges_s + ranges_l, mask=inside, other=0)
    queries = load_tile(q + batch * q_b, tokens * q_s + heads * q_h, inside, q_d, D, D_PADDED)
    low, high, common_low, common_high = tile_bounds(first, end)
    first, count = first[:, None], (end - first)[:, None]
    if DROPOUT > 0:
        low = low // 4 * 4
    k += batch * k_b + key_head * k_h
    v += batch * v_b + key_head * v_h
    stream, lanes = batch * KEY_HEADS + key_head, tl.arange(0, KEYS)

    peak = tl.full((ROWS,), -3e38, tl.float32)  # finite, so that a row with no key yet gives no NaN
    total = tl.zeros((ROWS,), tl.float32)
    result = tl.zeros((ROWS, DV_PADDED), tl.float32)
    for start in range(low, loop_end(low, high), KEYS):
        wanted = lanes < high - start
        keys = load_tile(k + tl.cast(start, tl.int64) * k_s, lanes * k_s, wanted, k_d, D, D_PADDED)
        scores = tl.dot(queries, tl.trans(keys))
        if (start < common_low) | (start + KEYS > common_high):
            scores = mask_scores(scores, start, first, count)
        new_peak = tl.maximum(peak, tl.max(scores, 1) * LOG2_SCALE)
        weights = tl.exp2(scores * LOG2_SCALE - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak
        if DROPOUT > 0:
            weights *= dropout_factors(seed, stream, rows, start, DROPOUT, KEYS)
        values = load_tile(v + tl.cast(start, tl.int64) * v_s, lanes * v_s, wanted, v_d, DV, DV_PADDED)
        result = tl.dot(weights.to(values.dtype), values, result * decay[:, None])

    divisor = tl.where(total == 0, 1.0, total)
    vectors = (batch * length + tokens) * (KEY_HEADS * GROUP) + heads
    store_tile(out, vectors, inside, result * (1.0 / divisor)[:, None], DV, DV_PADDED)
    logs = tl.where(total == 0, float("inf"), peak + tl.log2(divisor))
    tl.store(log_sum + stream * length * GROUP + rows, logs, mask=inside)


def forward(
    q: Any, k: Any, v: Any, ranges: Any, seed: Any, scale: float, dropout: float, tiles: Tiles, runtime: Runtime = EAGER
) -> tuple[Any, Any]:
    """Return the result, shaped (B, S, H, Dv), and the rows' log-sum-exp. The scale must be positive."""
    tile, (batch, heads, length, _) = tiles.forward, q.shape
    arguments = shared_arguments(q, k, v, ranges, seed, scale, dropout, tile)
    key_heads, rows = arguments["KEY_HEADS"], length * arguments["GROUP"]
    out = runtime.empty((batch, length, heads, v.shape[3]), q.dtype, q.device)
    log_sum = runtime.empty((batch, key_heads, rows), torch.float32, q.device)
    grid = batch * key_heads * ceil_div(rows, tile.rows)
    runtime.launch(fp8pass_range_forward, grid, tile.warps, arguments | {"out": out, "log_sum": log_sum}, tile.stages)
    return out, log_sum
