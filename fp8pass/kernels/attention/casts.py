"""The casts that come before attention: keys to int8 and values to e4m3, with one scale per tile of 128 tokens.

Two changes that leave the softmax as it is make the keys suit int8. Their mean over tokens is subtracted, which shifts
all logits of a query alike. And each channel of the keys is divided by a factor that the queries are multiplied by, so
that an outlier channel of one is shared between the two. Both are exact whatever mean and factors are used, so these
are estimated from a sample of tokens, and the keys and values are read only once. Outlier tokens are left out of the
sample, so that one query or key cannot change how all the others are rounded.

An outlier key would leave the other keys of its tile only a few of int8's levels. In such a tile, each key's scale is
its own whole multiple of the tile's scale. That keeps the logits integers, and only these tiles pay for the multiply.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8pass.kernels._scaling import magnitude, power_of_two, scale_reference
from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.launch import EAGER, Runtime, ceil_div

TILE = 128  # tokens
SAMPLES = 128  # tokens; their mean is off by a tenth of the keys' deviation
E4M3 = torch.float8_e4m3fn
LARGEST_MULTIPLE = 1024  # a logit is below 127 * 127 * 128, so this many times as much still fits in int32


class Tiles(NamedTuple):
    """Keys and values as the attention kernels read them. Each head is padded with zeros to whole tiles."""

    keys: Tensor  # (tiles * TILE, D), int8
    values: Tensor  # (tiles * D, TILE), e4m3: each tile is transposed, and its tokens are in `operand_order`
    # (tiles, 2 + TILE): the keys' scale, the base-2 logarithm of the values' scale, and each key's multiple of the
    # keys' scale. That scale is negated if the tile has an outlier. Otherwise every multiple is 1.
    scales: Tensor
    smoothing: Tensor  # (batch * key heads, 2, D): the keys' mean, and the factor of each channel


def int8_reference(x: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(dims, keepdim=True).clamp(min=2.0**-100) * (1 / 127)
    return (x / scale).nan_to_num(0.0).round(), scale


def outliers_reference(x: Tensor) -> Tensor:
    """Take fp32 tokens as (..., tokens, D), and return the result of `outliers` as (..., tokens, 1)."""
    size = x.abs().amax(-1, keepdim=True).view(torch.int32).bitwise_and(0x7FFFFFFF) >> 16
    counted = (size > 0) & (size < 0x7F80)
    return size > (size * counted).sum(-2, keepdim=True) // counted.sum(-2, keepdim=True).clamp(min=1) + (2 << 7)


def smoothing_reference(q: Tensor, k: Tensor) -> Tensor:
    sample, group = torch.arange(SAMPLES, device=q.device), q.shape[1] // k.shape[1]
    q_rows, k_rows = ((2 * sample + 1) * x.shape[2] // (2 * SAMPLES) for x in (q, k))
    queries, keys = q.unflatten(1, (-1, group))[:, :, sample % group, q_rows].float(), k[:, :, k_rows].float()
    kept = ~outliers_reference(keys)
    mean = keys.where(kept, 0).sum(2, keepdim=True) / kept.sum(2, keepdim=True).clamp(min=1)
    samples = (keys - mean).where(kept, 0), queries.where(~outliers_reference(queries), 0)
    sizes = [x.abs().sum(2, keepdim=True) for x in samples]
    of_keys, of_queries = ((size / (size.mean(3, keepdim=True) + 1e-30)).clamp(min=1) for size in sizes)
    return torch.cat([mean, (of_keys / of_queries).sqrt()], 2).flatten(0, 1)


def cast_tiles_reference(q: Tensor, k: Tensor, v: Tensor) -> Tiles:
    smoothing, width = smoothing_reference(q, k), k.shape[3]
    smoothed = (k.flatten(0, 1).float() - smoothing[:, :1]) / smoothing[:, 1:]
    k, v = (F.pad(x, (0, 0, 0, -k.shape[2] % TILE)).reshape(-1, TILE, width) for x in (smoothed, v.float()))
    uneven, own_scale = outliers_reference(k).any(1, keepdim=True), int8_reference(k, (2,))[1]
    key_scale = own_scale.amax(1, keepdim=True) / torch.where(uneven, LARGEST_MULTIPLE, 1)
    multiples = (own_scale / key_scale).ceil().clamp(1, LARGEST_MULTIPLE).where(uneven, 1)
    keys = (k / (key_scale * multiples)).nan_to_num(0.0).round()
    value_scale = scale_reference(v.abs().amax((1, 2), keepdim=True), E4M3)
    values = (v / value_scale).view(-1, TILE // 16, 2, 4, 2, width).permute(0, 5, 1, 3, 2, 4).to(E4M3)
    scales = torch.cat([key_scale.where(~uneven, -key_scale), value_scale.log2().round(), multiples], 1).squeeze(2)
    return Tiles(keys.to(torch.int8).view(-1, width), values.reshape(-1, TILE), scales, smoothing)


def values_in_token_order(values: Tensor, width: int) -> Tensor:
    """Undo the layout of `Tiles.values`: return (tiles, TILE, D)."""
    return values.view(-1, width, TILE // 16, 4, 2, 2).permute(0, 2, 4, 3, 5, 1).reshape(-1, TILE, width)


@jit
def operand_order(x: tl.tensor) -> tl.tensor:
    """Reorder the columns so that a matmul's result is the next one's 8-bit operand with no exchange between threads.

    Of each 16 columns of a result, thread t holds 2t, 2t + 1, 2t + 8 and 2t + 9. Of an operand it must hold 4t to
    4t + 3. A sum over tokens is the same in any order, so the probabilities and the values are both given this one.
    """
    split = tl.reshape(x, (x.shape[0], x.shape[1] // 16, 2, 4, 2))
    return tl.reshape(tl.permute(split, (0, 1, 3, 2, 4)), (x.shape[0], x.shape[1]))


@jit
def int8_scale(amax_bits: tl.tensor) -> tl.tensor:
    """Return a scale of at least 2^-100 / 127. If a value is not finite, neither is the scale or the result."""
    return tl.maximum(amax_bits, 27 << 23).to(tl.float32, bitcast=True) * (1 / 127)


@jit
def to_int8(x: tl.tensor) -> tl.tensor:
    """Adding 1.5 * 2^23 rounds to the nearest integer, and leaves that in the lowest bits."""
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@jit
def head_start(x: tl.tensor, strides: tl.tuple, head: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """Return the address of a head's first token. `head` counts through the whole batch."""
    return x + (head // heads).to(tl.int64) * strides[0] + (head % heads).to(tl.int64) * strides[1]


@jit
def outliers(amax_bits: tl.tensor) -> tl.tensor:
    """Take each token's largest magnitude, and return which are not finite or over four times the typical one.

    A float's bits are close to its logarithm, so their average stands for the geometric mean, which a few huge tokens
    hardly move. Tokens that are zero or not finite, as padding may be, do not count toward it.
    """
    size = amax_bits >> 16  # a factor of two is 1 << 7
    total = tl.sum(tl.where((size > 0) & (size < 0x7F80), size + (1 << 23), 0), 0)  # the count is above the sum
    return size > (total & 0x7FFFFF) // tl.maximum(total >> 23, 1) + (2 << 7)


@jit
def excess(x: tl.tensor) -> tl.tensor:
    """Return each channel's size over the average channel's, but at least 1, since a sample may miss a rare value."""
    size = tl.sum(tl.abs(x), 0)
    return tl.maximum(size / (tl.sum(size, 0) / x.shape[1] + 1e-30), 1.0)


@jit
def fp8pass_attention_smoothing(
    smoothing: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    key_heads: tl.tensor,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    head, sample, channel = tl.program_id(0), tl.arange(0, SAMPLES).to(tl.int64)[:, None], tl.arange(0, D)
    q_rows = (2 * sample + 1) * queries // (2 * SAMPLES) * q_strides[2] + sample % GROUP * q_strides[1]
    k_rows = (2 * sample + 1) * keys // (2 * SAMPLES) * k_strides[2]
    x = tl.load(head_start(q, q_strides, head * GROUP, key_heads * GROUP) + q_rows + channel[None, :]).to(tl.float32)
    y = tl.load(head_start(k, k_strides, head, key_heads) + k_rows + channel[None, :]).to(tl.float32)
    x = tl.where(outliers(tl.max(magnitude(x), 1))[:, None], 0.0, x)
    kept = outliers(tl.max(magnitude(y), 1)) == 0
    mean = tl.sum(tl.where(kept[:, None], y, 0.0), 0) / tl.maximum(tl.sum(kept.to(tl.float32), 0), 1.0)
    y = tl.where(kept[:, None], y - mean[None, :], 0.0)
    tl.store(smoothing + 2 * head * D + channel, mean)
    tl.store(smoothing + (2 * head + 1) * D + channel, tl.sqrt(excess(y) / excess(x)))


@jit
def fp8pass_attention_cast(
    key_tiles: tl.tensor,
    value_tiles: tl.tensor,
    scales: tl.tensor,
    smoothing: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    keys: tl.tensor,
    key_heads: tl.tensor,
    D: tl.constexpr,
    TILE: tl.constexpr,
    LARGEST_MULTIPLE: tl.constexpr,
) -> None:
    """Even programs cast a tile of keys, and odd ones a tile of values."""
    tile, tiles = (tl.program_id(0) // 2).to(tl.int64), tl.cdiv(keys, TILE)
    head, row, channel = tile // tiles, tl.arange(0, TILE), tl.arange(0, D)
    token, tile_scales = tile % tiles * TILE + row[:, None], scales + tile * (2 + TILE)
    if tl.program_id(0) % 2 == 0:
        x = tl.load(head_start(k, k_strides, head, key_heads) + token * k_strides[2] + channel[None, :], token < keys)
        mean, factor = tl.load(smoothing + 2 * head * D + channel), tl.load(smoothing + (2 * head + 1) * D + channel)
        smoothed = tl.where(token < keys, (x.to(tl.float32) - mean[None, :]) * (1 / factor)[None, :], 0.0)
        sizes = tl.max(magnitude(smoothed), 1)
        # The largest key is an outlier if any is, so one reduction finds both. The lowest bit carries the answer.
        largest = tl.max(sizes & -2 | outliers(sizes).to(tl.int32), 0)
        uneven = (largest & 1) == 1
        scale = int8_scale(largest) * tl.where(uneven, 1 / LARGEST_MULTIPLE, 1.0)
        multiples = tl.where(uneven, tl.minimum(tl.ceil(int8_scale(sizes) * (1 / scale)), LARGEST_MULTIPLE), 1.0)
        codes = to_int8(smoothed * (1 / (scale * multiples))[:, None])
        tl.store(key_tiles + (tile * TILE + row[:, None]) * D + channel[None, :], codes)
        tl.store(tile_scales, tl.where(uneven, -scale, scale))
        tl.store(tile_scales + 2 + row, multiples)
    else:
        source = head_start(v, v_strides, head, key_heads) + token * v_strides[2] + channel[None, :]
        y = tl.load(source, token < keys, other=0.0).to(tl.float32)
        amax = tl.max(magnitude(y))
        exponent = tl.maximum(((amax + 0x1FFFFF) >> 23) - 8, 1)  # as in scale_and_inverse
        data = operand_order(tl.trans((y * power_of_two(254 - exponent)).to(tl.float8e4nv)))
        tl.store(value_tiles + (tile * D + channel[:, None]) * TILE + row[None, :], data)
        tl.store(tile_scales + 1, tl.where(amax < 0x7F800000, exponent - 127.0, float("inf")))


def cast_tiles(q: Tensor, k: Tensor, v: Tensor, runtime: Runtime = EAGER, warps: int = 8) -> Tiles:
    """Cast the keys and values. All three operands are (batch, heads, tokens, D), and contiguous along D."""
    (batch, key_heads, keys, width), device = k.shape, k.device
    tiles = batch * key_heads * ceil_div(keys, TILE)
    result = Tiles(
        runtime.empty((tiles * TILE, width), torch.int8, device),
        runtime.empty((tiles * width, TILE), E4M3, device),
        runtime.empty((tiles, 2 + TILE), torch.float32, device),
        runtime.empty((batch * key_heads, 2, width), torch.float32, device),
    )
    shared = {"smoothing": result.smoothing, "k": k, "k_strides": k.stride()[:3]}
    shared |= {"keys": keys, "key_heads": key_heads, "D": width}
    sampling = {"q": q, "q_strides": q.stride()[:3], "queries": q.shape[2], "GROUP": q.shape[1] // key_heads}
    runtime.launch(fp8pass_attention_smoothing, batch * key_heads, 8, {**shared, **sampling, "SAMPLES": SAMPLES})
    outputs = {"key_tiles": result.keys, "value_tiles": result.values, "scales": result.scales}
    arguments = {**shared, **outputs, "v": v, "v_strides": v.stride()[:3]}
    arguments |= {"TILE": TILE, "LARGEST_MULTIPLE": LARGEST_MULTIPLE}
    runtime.launch(fp8pass_attention_cast, 2 * tiles, warps, arguments)
    return result
