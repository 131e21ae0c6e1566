"""The attention kernel for any card with FP8, in plain Triton."""

from __future__ import annotations

from typing import Any

from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.attention import steps
from fp8pass.kernels.attention.casts import head_start
from fp8pass.kernels.launch import Runtime, ceil_div

ROWS, WARPS, STAGES = 64, 4, 2


@jit
def add_tile(
    x: tl.tensor,
    scale: tl.tensor,
    sums: tl.tuple,
    tiles: tl.tuple,
    tile: tl.tensor,
    mask: tl.tensor,
    TILE: tl.constexpr,
) -> tuple:
    D: tl.constexpr = x.shape[1]
    result, total, levels = sums
    token, channel, start = tl.arange(0, TILE), tl.arange(0, D), tl.cast(tile, tl.int64) * (TILE * D)
    tile_scales = tiles[2] + tl.cast(tile, tl.int64) * (2 + TILE)
    key_scale, exponent = tl.load(tile_scales), tl.load(tile_scales + 1)
    k = tl.load(tiles[0] + start + (token[None, :] * D + channel[:, None]))
    logits = steps.apply_multiples(tl.dot(x, k), key_scale, tile_scales, token)
    codes, largest = steps.unrounded_codes(logits, mask, scale * tl.abs(key_scale))
    p = steps.to_e4m3(codes)
    carry, result_carry, levels = steps.next_levels(levels, largest, exponent)
    v = tl.load(tiles[1] + start + (channel[None, :] * TILE + token[:, None]))
    ones = tl.full((TILE, 16), 0x38, tl.int8).to(tl.float8e4nv, bitcast=True)  # ptxas 12.8 converts 1.0 wrongly
    # Written as a sum, the first would be folded into the matmul's accumulator.
    return tl.fma(result, result_carry[:, None], tl.dot(p, v)), total * carry + tl.max(tl.dot(p, ones), 1), levels


@jit
def fp8pass_attention(
    out: tl.tensor,
    q: tl.tensor,
    key_tiles: tl.tensor,
    value_tiles: tl.tensor,
    scales: tl.tensor,
    smoothing: tl.tensor,
    out_strides: tl.tuple,
    q_strides: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    CAUSAL: tl.constexpr,
    D: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    head, first = steps.place(tl.program_id(0), queries, GROUP, ROWS)
    row, channel = first + tl.arange(0, ROWS), tl.arange(0, D)
    offset, inside = row.to(tl.int64)[:, None], row[:, None] < queries
    x = tl.load(head_start(q, q_strides, head, heads) + offset * q_strides[2] + channel[None, :], inside, other=0.0)
    x, x_scale = steps.quantize_queries(x, tl.load(smoothing + (head // GROUP * 2 + 1) * D + channel) * scale)
    sums = tl.zeros((ROWS, D), tl.float32), tl.zeros((ROWS,), tl.float32), steps.first_levels(x_scale)
    tiles, start = (key_tiles, value_tiles, scales), head // GROUP * tl.cdiv(keys, TILE)
    last = steps.count_tiles(first + ROWS, keys, CAUSAL, TILE) - 1  # the only one that may be masked
    for tile in range(start, start + last):
        sums = add_tile(x, x_scale, sums, tiles, tile, None, TILE)
    mask = steps.visible(row, last * TILE + tl.arange(0, TILE), keys, CAUSAL)
    result, total, levels = add_tile(x, x_scale, sums, tiles, start + last, mask, TILE)
    target = head_start(out, out_strides, head, heads) + offset * out_strides[2] + channel[None, :]
    tl.store(target, steps.normalize(result, total, levels).to(out.dtype.element_ty), inside)


def launch(arguments: dict[str, Any], runtime: Runtime) -> None:
    batch, heads, queries, _ = arguments["q"].shape
    grid = batch * heads * ceil_div(queries, ROWS)
    runtime.launch(fp8pass_attention, grid, WARPS, {**arguments, "ROWS": ROWS}, num_stages=STAGES)
