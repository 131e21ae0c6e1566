"""Attention's arithmetic: the reference, and the steps that both kernels share.

The logits of a tile of keys are exact in int32. Each query's probabilities are taken relative to its largest logit in
that tile, not to the largest so far, so a tile keeps e4m3's whole range however far it lies below an attention sink.

No exponential is computed for them. Read as an integer, the code of an e4m3 number is eight times its base-2 logarithm
plus a constant, give or take 0.4, so it is a linear function of the logit. A probability then errs by 3.1% rather than
the 2.6% of rounding alone, and the softmax no longer takes twice as long as the matmuls. The largest gets code 126,
which is off that line by the average amount. The result is divided by the sum of these same probabilities.

Each tile's product with the values starts from zero and is added to the result in fp32. The tensor cores' own FP8
accumulator is shorter, and loses a tenth of a sum over 32,768 values that have a mean.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fp8pass.kernels._scaling import magnitude
from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.attention import casts
from fp8pass.kernels.attention.casts import E4M3, TILE, int8_scale, operand_order, to_int8

LOG2_E = math.log2(math.e)
_MOST_LOGITS = 2**22  # that the reference holds at once


def attention_reference(
    q: Tensor,  # (batch, heads, queries, D)
    k: Tensor,  # (batch, key heads, keys, D), where the key heads divide the heads
    v: Tensor,  # like k
    out: Tensor,  # like q
    scale: float,
    causal: bool,
) -> None:
    (batch, heads, queries, width), (_, key_heads, keys, _) = q.shape, k.shape
    tiles, group = casts.cast_tiles_reference(q, k, v), heads // key_heads
    data = (tiles.keys * tiles.scales[:, 2:].reshape(-1, 1)).view(batch, key_heads, -1, width)
    key_scale, exponent = tiles.scales[:, :2].view(batch, key_heads, 1, -1, 2, 1).unbind(4)
    values = casts.values_in_token_order(tiles.values, width).float().view(batch, key_heads, -1, TILE, width)
    values = (values * exponent.squeeze(2).unsqueeze(3).exp2()).flatten(2, 3)
    factor = tiles.smoothing[:, 1].view(batch, key_heads, 1, 1, width) * (scale * LOG2_E)
    step = max(16, _MOST_LOGITS // (batch * heads * keys))
    for first in range(0, queries, step):
        last = min(first + step, queries)
        count = -(-(min(last, keys) if causal else keys) // TILE)
        x, query_scale = casts.int8_reference(q[:, :, first:last].unflatten(1, (-1, group)).float() * factor, (4,))
        logits = (x.flatten(2, 3) @ data[:, :, : count * TILE].mT).unflatten(3, (count, TILE))
        row, column = torch.arange(first, last, device=q.device), torch.arange(count * TILE, device=q.device)
        limit = row.clamp(max=keys - 1) if causal else torch.full_like(row, keys - 1)
        logits.masked_fill_((column > limit.repeat(group)[:, None]).view(-1, count, TILE), -math.inf)
        largest, unit = (
            logits.amax(4, keepdim=True),
            query_scale.flatten(2, 3).unsqueeze(4) * key_scale[:, :, :, :count].abs(),
        )
        codes = logits.sub_(largest).mul_(8 * unit).add_(126.5).nan_to_num_(0.0).clamp_(min=0).to(torch.uint8)
        level = largest * unit
        p = codes.view(E4M3).float().mul_((level - level.amax(3, keepdim=True)).exp2()).flatten(3)
        result = p @ values[:, :, : count * TILE] / p.sum(3, keepdim=True)
        out[:, :, first:last] = result.view(batch, heads, -1, width)


@jit
def place(block: tl.tensor, queries: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr) -> tuple:
    """Return a block's head, counted through the whole batch, and its first query.

    Neighbouring blocks read the same keys, which the L2 cache then holds. The last queries come first, since under
    a causal mask they take longest.
    """
    blocks = (queries + ROWS - 1) // ROWS
    return block // (blocks * GROUP) * GROUP + block % GROUP, (blocks - 1 - block // GROUP % blocks) * ROWS


@jit
def count_tiles(end: tl.tensor, keys: tl.tensor, CAUSAL: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Return how many tiles the queries before `end` attend to."""
    if CAUSAL:
        return (tl.minimum(end, keys) + TILE - 1) // TILE
    else:
        return (keys + TILE - 1) // TILE


@jit
def visible(row: tl.tensor, column: tl.tensor, keys: tl.tensor, CAUSAL: tl.constexpr) -> tl.tensor:
    if CAUSAL:
        return column[None, :] <= tl.minimum(row, keys - 1)[:, None]
    else:
        return column[None, :] < keys


@jit
def quantize_queries(x: tl.tensor, factor: tl.tensor) -> tuple:
    """Return the queries in int8 and their scales, which are positive since `factor` includes the softmax's scale."""
    smoothed = x.to(tl.float32) * factor[None, :]
    scale = int8_scale(tl.max(magnitude(smoothed), 1))
    return to_int8(smoothed * (1 / scale)[:, None]), scale


@jit
def apply_multiples(logits: tl.tensor, key_scale: tl.tensor, tile_scales: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Bring the logits of a tile that has an outlier key to the tile's one scale. See `Tiles.scales`."""
    if key_scale < 0:
        logits *= tl.load(tile_scales + 2 + column).to(tl.int32)[None, :]
    return logits


@jit
def unrounded_codes(logits: tl.tensor, mask: tl.tensor, scale: tl.tensor) -> tuple:
    """Return the probabilities' codes in `operand_order`, times 2^-24, and the largest logit of each query."""
    if mask is not None:
        logits = tl.where(mask, logits, -0x7FFFFFFF)
    largest, slope = tl.max(logits, 1).to(tl.float32), scale * (8 / (1 << 24))
    codes = logits.to(tl.float32) * slope[:, None] + (126 / (1 << 24) - largest * slope)[:, None]
    if mask is not None:
        codes = tl.where(mask, codes, 0.0)
    return operand_order(codes), largest * scale


@jit
def to_e4m3(codes: tl.tensor) -> tl.tensor:
    """fp16's subnormals are the multiples of 2^-24, so converting to it leaves the rounded code in the low byte."""
    return tl.inline_asm_elementwise(
        "{ .reg .b32 a, b; cvt.rn.relu.f16x2.f32 a, $2, $1; cvt.rn.relu.f16x2.f32 b, $4, $3; "
        "prmt.b32 $0, a, b, 0x6420; }",
        "=r,f,f,f,f",
        [codes],
        tl.int8,
        is_pure=True,
        pack=4,
    ).to(tl.float8e4nv, bitcast=True)


@jit
def first_levels(scale: tl.tensor) -> tuple:
    """Return the levels before any tile, laid out as the queries' scale is."""
    lowest = (scale.to(tl.int32, bitcast=True) & 0).to(tl.float32) - float("inf")
    return lowest, lowest, tl.cast(-127.0, tl.float32), tl.cast(-127.0, tl.float32)


@jit
def next_levels(levels: tl.tuple, logit: tl.tensor, exponent: tl.tensor) -> tuple:
    """Return the factors that bring the sums of probabilities and of products into a tile's units, and its levels.

    The levels are each query's largest logit so far and the logit that its sums are relative to, then the largest
    exponent of the values' scales so far and the one that the products are relative to. The units follow a tile down
    only so far that the sums cannot overflow. A tile that lies further down gets too much weight, but too little to
    show in fp32.
    """
    top, level, top_exponent, unit = levels
    top, top_exponent = tl.maximum(top, logit), tl.maximum(top_exponent, exponent)
    new_level = tl.maximum(logit, top - 44) + logit * 0.0  # the maximum would drop a NaN
    new_unit = tl.maximum(exponent, top_exponent - 36)
    carry = tl.exp2(level - new_level)
    return carry, carry * tl.exp2(unit - new_unit), (top, new_level, top_exponent, new_unit)


@jit
def normalize(result: tl.tensor, total: tl.tensor, levels: tl.tuple) -> tl.tensor:
    return result * (1 / total)[:, None] * tl.exp2(levels[3])
