"""The backward kernels. Each gradient is summed by one program, so there are no atomics and results repeat.

The queries' kernel runs first. It also stores `delta`, each row's dot product of the result and its gradient.
"""

from __future__ import annotations

from typing import Any

import torch

from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.launch import EAGER, Runtime, ceil_div
from fp8pass.kernels.range_attention.ranges import with_strides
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
def fp8pass_range_queries(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, ranges: tl.tensor, seed: tl.tensor, grad: tl.tensor, out: tl.tensor,
    log_sum: tl.tensor, delta: tl.tensor, grad_q: tl.tensor, length: tl.tensor, grad_b: tl.tensor, grad_s: tl.tensor,
    grad_h: tl.tensor, grad_d: tl.tensor, q_b: tl.tensor, q_h: tl.tensor, q_s: tl.tensor, q_d: tl.tensor,
    k_b: tl.tensor, k_h: tl.tensor, k_s: tl.tensor, k_d: tl.tensor, v_b: tl.tensor, v_h: tl.tensor, v_s: tl.tensor,
    v_d: tl.tensor, ranges_b: tl.tensor, ranges_l: tl.tensor, ranges_s: tl.tensor, KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr, D: tl.constexpr, D_PADDED: tl.constexpr, DV: tl.constexpr, DV_PADDED: tl.constexpr,
    LOG2_SCALE: tl.constexpr, DROPOUT: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, SCALE: tl.constexpr,
) -> None:  # fmt: skip
    length = tl.cast(length, tl.int32)
    batch, key_head, rows = place_rows(length, KEY_HEADS, GROUP, ROWS)
    inside = rows < length * GROUP
    tokens, heads = (rows // GROUP).to(tl.int64), key_head * GROUP + rows % GROUP
    vectors = (batch * length + tokens) * (KEY_HEADS * GROUP) + heads
    stream, lanes = batch * KEY_HEADS + key_head, tl.arange(0, KEYS)
    first = tl.load(ranges + batch * ranges_b + tokens * ranges_s, mask=inside, other=0)
    end = tl.load(ranges + batch * ranges_b + tokens * ranges_s + ranges_l, mask=inside, other=0)
    logs = tl.load(log_sum + stream * length * GROUP + rows, mask=inside, other=0.0)
    queries = load_tile(q + batch * q_b, tokens * q_s + heads * q_h, inside, q_d, D, D_PADDED)
    grads = load_tile(grad + batch * grad_b, tokens * grad_s + heads * grad_h, inside, grad_d, DV, DV_PADDED)
    deltas = tl.sum(load_tile(out, vectors * DV, inside, 1, DV, DV_PADDED).to(tl.float32) * grads.to(tl.float32), 1)
    tl.store(delta + stream * length * GROUP + rows, deltas, mask=inside)
    low, high, common_low, common_high = tile_bounds(first, end)
    first, count = first[:, None], (end - first)[:, None]
    if DROPOUT > 0:
        low = low // 4 * 4
    k += batch * k_b + key_head * k_h
    v += batch * v_b + key_head * v_h

    result = tl.zeros((ROWS, D_PADDED), tl.float32)
    for start in range(low, loop_end(low, high), KEYS):
        wanted = lanes < high - start
        keys = load_tile(k + tl.cast(start, tl.int64) * k_s, lanes * k_s, wanted, k_d, D, D_PADDED)
        values = load_tile(v + tl.cast(start, tl.int64) * v_s, lanes * v_s, wanted, v_d, DV, DV_PADDED)
        scores = tl.dot(queries, tl.trans(keys))
        if (start < common_low) | (start + KEYS > common_high):
            scores = mask_scores(scores, start, first, count)
        weights = tl.exp2(scores * LOG2_SCALE - logs[:, None])
        grad_weights = tl.dot(grads, tl.trans(values))
        if DROPOUT > 0:
            grad_weights *= dropout_factors(seed, stream, rows, start, DROPOUT, KEYS)
        result = tl.dot((weights * (grad_weights - deltas[:, None])).to(keys.dtype), keys, result)
    store_tile(grad_q, vectors, inside, result * SCALE, D, D_PADDED)


@jit
def _work_class(first: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Estimate a tile's work from its first key, in classes of half an octave: a float's exponent and one more bit.

    The caller loads the bounds. If this function did, Inductor would take `ranges` for a tensor that is written.
    """
    return (end - tl.maximum(first, -1 - first)).to(tl.float32).to(tl.int32, bitcast=True) >> 22


@jit
def fp8pass_range_order(
    ranges: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    tiles: tl.tensor,
    ranges_b: tl.tensor,
    ranges_l: tl.tensor,
    ranges_s: tl.tensor,
    KEYS: tl.constexpr,
) -> None:
    """Sort the tiles of keys so that the longest run first. Within a class, neighbours stay together for the cache."""
    count = tl.cast(count, tl.int32)
    own = tl.program_id(0) * 16 + tl.arange(0, 16)
    bounds = ranges + (own // tiles).to(tl.int64) * ranges_b + own % tiles * KEYS * ranges_s + 2 * ranges_l
    work = _work_class(tl.load(bounds, own < count, 0), tl.load(bounds + ranges_l, own < count, 0))[:, None]
    place = tl.zeros((16,), tl.int32)
    for start in range(0, count, 256):
        others = start + tl.arange(0, 256)
        theirs = ranges + (others // tiles).to(tl.int64) * ranges_b + others % tiles * KEYS * ranges_s + 2 * ranges_l
        theirs = _work_class(tl.load(theirs, others < count, 0), tl.load(theirs + ranges_l, others < count, 0))[None, :]
        place += tl.sum(((theirs > work) | ((theirs == work) & (others[None, :] < own[:, None]))).to(tl.int32), 1)
    tl.store(order + place, own, mask=own < count)


@jit
def fp8pass_range_keys(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, ranges: tl.tensor, seed: tl.tensor, grad: tl.tensor, log_sum: tl.tensor,
    delta: tl.tensor, order: tl.tensor, grad_k: tl.tensor, grad_v: tl.tensor, length: tl.tensor, grad_b: tl.tensor,
    grad_s: tl.tensor, grad_h: tl.tensor, grad_d: tl.tensor, q_b: tl.tensor, q_h: tl.tensor, q_s: tl.tensor,
    q_d: tl.tensor, k_b: tl.tensor, k_h: tl.tensor, k_s: tl.tensor, k_d: tl.tensor, v_b: tl.tensor, v_h: tl.tensor,
    v_s: tl.tensor, v_d: tl.tensor, ranges_b: tl.tensor, ranges_l: tl.tensor, ranges_s: tl.tensor,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, D_PADDED: tl.constexpr, DV: tl.constexpr,
    DV_PADDED: tl.constexpr, LOG2_SCALE: tl.constexpr, DROPOUT: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    SCALE: tl.constexpr, FOR_KEYS: tl.constexpr, FOR_VALUES: tl.constexpr,
) -> None:  # fmt: skip
    length = tl.cast(length, tl.int32)
    tile, tiles = tl.load(order + tl.program_id(0) // KEY_HEADS), (length + KEYS - 1) // KEYS
    batch, key_head = (tile // tiles).to(tl.int64), (tl.program_id(0) % KEY_HEADS).to(tl.int64)
    first_key = tile % tiles * KEYS
    positions = first_key + tl.arange(0, KEYS)
    inside, tokens = positions < length, positions.to(tl.int64)
    ranges += batch * ranges_b
    marked = tl.load(ranges + 2 * ranges_l + tokens * ranges_s, mask=inside, other=0)
    end = tl.load(ranges + 3 * ranges_l + tokens * ranges_s, mask=inside, other=0)
    keys = load_tile(k + batch * k_b + key_head * k_h, tokens * k_s, inside, k_d, D, D_PADDED)
    values = load_tile(v + batch * v_b + key_head * v_h, tokens * v_s, inside, v_d, DV, DV_PADDED)
    first, has_gaps = tl.maximum(marked, -1 - marked), tl.min(marked, 0) < 0
    low, high, common_low, common_high = tile_bounds(first, end)
    # From here on the bounds count rows. Multiplying last lets the compiler see that they are aligned.
    low, high, common_low, common_high = low * GROUP, high * GROUP, common_low * GROUP, common_high * GROUP
    first, count = first[:, None] * GROUP, (end - first)[:, None] * GROUP
    stream, lanes = batch * KEY_HEADS + key_head, tl.arange(0, ROWS)
    q += batch * q_b + key_head * GROUP * q_h
    grad += batch * grad_b + key_head * GROUP * grad_h
    log_sum += stream * length * GROUP
    delta += stream * length * GROUP

    key_sums = tl.zeros((KEYS, D_PADDED), tl.float32)
    value_sums = tl.zeros((KEYS, DV_PADDED), tl.float32)
    for start in range(low, loop_end(low, high), ROWS):
        wanted, token = lanes < high - start, tl.cast(start // GROUP, tl.int64)
        # Rows are counted from the tile's first token. If every tile starts at a token, the offsets never change.
        rows = lanes if ROWS % GROUP == 0 else lanes + start % GROUP
        queries = load_tile(q + token * q_s, rows // GROUP * q_s + rows % GROUP * q_h, wanted, q_d, D, D_PADDED)
        lines = rows // GROUP * grad_s + rows % GROUP * grad_h
        grads = load_tile(grad + token * grad_s, lines, wanted, grad_d, DV, DV_PADDED)
        logs = tl.load(log_sum + start + lanes, mask=wanted, other=0.0)
        scores = tl.dot(keys, tl.trans(queries))
        if (start < common_low) | (start + ROWS > common_high):
            scores = mask_scores(scores, start, first, count)
        if has_gaps:
            bounds = ranges + tl.minimum((start + lanes[None, :]) // GROUP, length - 1) * ranges_s
            scores = tl.where(tl.load(bounds) <= positions[:, None], scores, float("-inf"))
            scores = tl.where(positions[:, None] < tl.load(bounds + ranges_l), scores, float("-inf"))
        weights = tl.exp2(scores * LOG2_SCALE - logs[None, :])
        kept = weights
        if DROPOUT > 0:
            factors = tl.trans(dropout_factors(seed, stream, start + lanes, first_key, DROPOUT, KEYS))
            kept = weights * factors
        if FOR_KEYS:
            deltas = tl.load(delta + start + lanes, mask=wanted, other=0.0)
            grad_weights = tl.dot(values, tl.trans(grads))
            if DROPOUT > 0:
                grad_weights *= factors
            grad_scores = (weights * (grad_weights - deltas[None, :])).to(queries.dtype)
        # Both sums come last, when the fp32 tiles have given up their registers.
        if FOR_VALUES:
            value_sums = tl.dot(kept.to(grads.dtype), grads, value_sums)
        if FOR_KEYS:
            key_sums = tl.dot(grad_scores, queries, key_sums)

    vectors = (batch * length + tokens) * KEY_HEADS + key_head
    if FOR_KEYS:
        store_tile(grad_k, vectors, inside, key_sums * SCALE, D, D_PADDED)
    if FOR_VALUES:
        store_tile(grad_v, vectors, inside, value_sums, DV, DV_PADDED)


def _order_of_tiles(ranges: Any, keys: int, runtime: Runtime) -> Any:
    tiles = ceil_div(ranges.shape[2], keys)
    count = ranges.shape[0] * tiles
    order = runtime.empty((count,), torch.int32, ranges.device)
    arguments = with_strides("ranges", ranges, "bls") | {"order": order, "count": count, "tiles": tiles, "KEYS": keys}
    runtime.launch(fp8pass_range_order, ceil_div(count, 16), 4, arguments)
    return order


def backward(
    grad: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    log_sum: Any,
    ranges: Any,
    seed: Any,
    scale: float,
    dropout: float,
    tiles: Tiles,
    runtime: Runtime = EAGER,
) -> tuple[Any, Any, Any]:
    """Return the gradients of q, k and v. They are shaped (B, S, heads, size), as `grad` and `out` are."""
    batch, key_heads, rows = log_sum.shape
    grad_q, grad_k, grad_v = (
        runtime.empty((batch, x.shape[2], x.shape[1], x.shape[3]), x.dtype, x.device) for x in (q, k, v)
    )
    delta = runtime.empty(log_sum.shape, torch.float32, q.device)
    both = with_strides("grad", grad, "bshd") | {"log_sum": log_sum, "delta": delta, "SCALE": float(scale)}

    tile = tiles.queries
    arguments = shared_arguments(q, k, v, ranges, seed, scale, dropout, tile) | both | {"out": out, "grad_q": grad_q}
    runtime.launch(
        fp8pass_range_queries, batch * key_heads * ceil_div(rows, tile.rows), tile.warps, arguments, tile.stages
    )

    tile = tiles.keys
    order = _order_of_tiles(ranges, tile.keys, runtime)
    arguments = shared_arguments(q, k, v, ranges, seed, scale, dropout, tile) | both | {"order": order}
    for for_keys, for_values in [(True, False), (False, True)] if tile.split else [(True, True)]:
        parts = {"grad_k": grad_k, "grad_v": grad_v, "FOR_KEYS": for_keys, "FOR_VALUES": for_values}
        runtime.launch(fp8pass_range_keys, order.shape[0] * key_heads, tile.warps, arguments | parts, tile.stages)
    return grad_q, grad_k, grad_v
