"""The steps that the forward and backward kernels share, and the arguments that all of them take."""

from __future__ import annotations

import math
from typing import Any

from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.launch import next_power_of_two
from fp8pass.kernels.range_attention.ranges import with_strides
from fp8pass.kernels.range_attention.tiles import Tile


@jit
def load_tile(
    base: tl.tensor, lines: tl.tensor, inside: tl.tensor, stride: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    """Load the vectors that start at `base + lines`, with zeros for those not `inside` and beyond their SIZE."""
    columns = tl.arange(0, PADDED)[None, :]
    mask = inside[:, None]
    if SIZE < PADDED:
        mask = mask & (columns < SIZE)
    return tl.load(base + (lines[:, None] + columns * stride), mask=mask, other=0.0)


@jit
def store_tile(
    base: tl.tensor, vectors: tl.tensor, inside: tl.tensor, tile: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr
) -> None:
    """Store a tile as the given `vectors` of a contiguous tensor."""
    columns = tl.arange(0, PADDED)[None, :]
    mask = inside[:, None]
    if SIZE < PADDED:
        mask = mask & (columns < SIZE)
    tl.store(base + vectors[:, None] * SIZE + columns, tile.to(base.dtype.element_ty), mask=mask)


@jit
def tile_bounds(first: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the bounds of what any of the ranges holds, and then of what all of them hold."""
    high = tl.max(end, 0)
    return tl.minimum(tl.min(tl.where(first < end, first, 0x7FFFFFFF), 0), high), high, tl.max(first, 0), tl.min(end, 0)


@jit
def loop_end(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Return an end that gives a loop at least one step, which is wholly masked if the range is empty.

    If the loop could be skipped, ptxas would often make every wgmma in it wait for the one before (its warning C7515).
    """
    stop = tl.maximum(high, low + 1)
    tl.assume(stop > low)
    return stop


@jit
def mask_scores(scores: tl.tensor, start: tl.tensor, first: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Keep `count` columns from `first` on each line, where column 0 is `start`. One unsigned test checks both ends."""
    places = tl.arange(0, scores.shape[1])[None, :] + (start - first)
    return tl.where(places.to(tl.uint32) < count.to(tl.uint32), scores, float("-inf"))


@jit
def place_rows(
    length: tl.tensor, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's batch index, key head and rows. Later rows run first, since causal ones take longer."""
    tiles = (length * GROUP + ROWS - 1) // ROWS
    tile = tl.program_id(0) // KEY_HEADS
    rows = (tiles - 1 - tile % tiles) * ROWS + tl.arange(0, ROWS)
    return (tile // tiles).to(tl.int64), (tl.program_id(0) % KEY_HEADS).to(tl.int64), rows


@jit
def dropout_factors(
    seed: tl.tensor, stream: tl.tensor, rows: tl.tensor, start: tl.tensor, DROPOUT: tl.constexpr, KEYS: tl.constexpr
) -> tl.tensor:
    """Return 0 or 1 / (1 - DROPOUT) for each of `rows` and each key from `start`, which is a multiple of four."""
    zeros = tl.zeros((rows.shape[0], KEYS // 4), tl.int32)
    quads = zeros + start // 4 + tl.arange(0, KEYS // 4)[None, :]
    a, b, c, d = tl.philox(
        tl.load(seed),
        quads.to(tl.uint32),
        (zeros + rows[:, None]).to(tl.uint32),
        (zeros + stream).to(tl.uint32),
        zeros.to(tl.uint32),
    )
    bits = tl.interleave(tl.interleave(a, b), tl.interleave(c, d))
    return tl.where((bits >> 8).to(tl.float32) >= DROPOUT * 16777216.0, 1.0 / (1.0 - DROPOUT), 0.0)


def shared_arguments(
    q: Any, k: Any, v: Any, ranges: Any, seed: Any, scale: float, dropout: float, tile: Tile
) -> dict[str, Any]:
    size, value_size, key_heads = int(q.shape[3]), int(v.shape[3]), int(k.shape[1])
    return {
        **with_strides("q", q, "bhsd"),
        **with_strides("k", k, "bhsd"),
        **with_strides("v", v, "bhsd"),
        **with_strides("ranges", ranges, "bls"),
        "seed": ranges if seed is None else seed,  # it is not read without dropout
        "length": q.shape[2],
        "KEY_HEADS": key_heads,
        "GROUP": int(q.shape[1]) // key_heads,
        "D": size,
        "D_PADDED": next_power_of_two(max(size, 16)),
        "DV": value_size,
        "DV_PADDED": next_power_of_two(max(value_size, 16)),
        "LOG2_SCALE": scale / math.log(2),
        "DROPOUT": float(dropout),
        "ROWS": tile.rows,
        "KEYS": tile.keys,
    }
