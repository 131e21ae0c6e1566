"""Attention of one query for each row and head over a cache, under any boolean mask.

A program serves all the query heads of one key head, so each key is read once. It finds the span that its row's mask
allows and reads only its share of that, so the unused part of a cache costs nothing. With few rows the span is split
among many programs, and a second kernel merges their results.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.launch import EAGER, Runtime, next_power_of_two
from fp8pass.kernels.range_attention.ranges import with_strides
from fp8pass.kernels.range_attention.steps import load_tile, store_tile

_PROGRAMS, _MOST_SPLITS = 512, 32  # about four programs for each of an H100's processors
_TILE_BYTES = 16384  # of keys, and as many of values, so that those four fit in shared memory together


def attend_reference(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    grouped = q.reshape(q.shape[0], k.shape[1], -1, q.shape[3])
    result = F.scaled_dot_product_attention(grouped, k.to(q.dtype), v.to(q.dtype), mask, scale=scale)
    return result.reshape(*q.shape[:3], v.shape[3]).contiguous()


@jit
def fp8pass_decoding_attention(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, mask: tl.tensor, out: tl.tensor, log_sum: tl.tensor, length: tl.tensor,
    splits: tl.tensor, q_b: tl.tensor, q_h: tl.tensor, q_d: tl.tensor, k_b: tl.tensor, k_h: tl.tensor, k_s: tl.tensor,
    k_d: tl.tensor, v_b: tl.tensor, v_h: tl.tensor, v_s: tl.tensor, v_d: tl.tensor, mask_b: tl.tensor,
    mask_s: tl.tensor, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, D_PADDED: tl.constexpr,
    DV: tl.constexpr, DV_PADDED: tl.constexpr, LOG2_SCALE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    length, splits = tl.cast(length, tl.int32), tl.cast(splits, tl.int32)
    split, stream = tl.program_id(0) % splits, (tl.program_id(0) // splits).to(tl.int64)
    batch, key_head, rows = stream // KEY_HEADS, stream % KEY_HEADS, tl.arange(0, ROWS)
    queries = load_tile(q + batch * q_b, (key_head * GROUP + rows) * q_h, rows < GROUP, q_d, D, D_PADDED)
    mask += batch * mask_b
    k += batch * k_b + key_head * k_h
    v += batch * v_b + key_head * v_h

    lows, highs = tl.full((1024,), 0x7FFFFFFF, tl.int32), tl.zeros((1024,), tl.int32)
    for offset in range(0, length, 1024):
        places = offset + tl.arange(0, 1024)
        seen = tl.load(mask + places * mask_s, mask=places < length, other=0) != 0
        lows, highs = tl.where(seen, tl.minimum(lows, places), lows), tl.where(seen, places + 1, highs)
    high = tl.max(highs, 0)
    low = tl.minimum(tl.min(lows, 0), high)
    share = (high - low + 16 * splits - 1) // (16 * splits) * 16
    first = low + split * share
    end, lanes = tl.minimum(first + share, high), tl.arange(0, KEYS)

    peak = tl.full((ROWS,), -3e38, tl.float32)  # finite, so that a row with no key yet gives no NaN
    total = tl.zeros((ROWS,), tl.float32)
    result = tl.zeros((ROWS, DV_PADDED), tl.float32)
    for start in range(first, end, KEYS):
        inside = lanes < end - start
        keys = load_tile(k + tl.cast(start, tl.int64) * k_s, lanes * k_s, inside, k_d, D, D_PADDED)
        values = load_tile(v + tl.cast(start, tl.int64) * v_s, lanes * v_s, inside, v_d, DV, DV_PADDED)
        allowed = tl.load(mask + (start + lanes) * mask_s, mask=inside, other=0) != 0
        scores = tl.dot(queries, tl.trans(keys.to(queries.dtype))) * LOG2_SCALE
        scores = tl.where(allowed[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak
        result = tl.dot(weights.to(queries.dtype), values.to(queries.dtype), result * decay[:, None])

    divisor = tl.where(total == 0, 1.0, total)
    vectors = (stream * GROUP + rows) * splits + split
    store_tile(out, vectors, rows < GROUP, result * (1.0 / divisor)[:, None], DV, DV_PADDED)
    tl.store(log_sum + vectors, peak + tl.log2(divisor), mask=rows < GROUP)


@jit
def fp8pass_decoding_merge(
    parts: tl.tensor, log_sum: tl.tensor, out: tl.tensor, splits: tl.tensor, DV: tl.constexpr, DV_PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    head, lanes, columns = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), tl.arange(0, DV_PADDED)
    logs = tl.load(log_sum + head * splits + lanes, mask=lanes < splits, other=float("-inf"))
    results = load_tile(parts + head * splits * DV, lanes * DV, lanes < splits, 1, DV, DV_PADDED)
    weights = tl.exp2(logs - tl.max(logs, 0))
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + head * DV + columns, merged.to(out.dtype.element_ty), mask=columns < DV)


def attend(q: Any, k: Any, v: Any, mask: Any, scale: float, runtime: Runtime = EAGER) -> Any:
    """Take q (B, H, 1, D), k (B, Hk, S, D), v (B, Hk, S, Dv) and a mask (B, 1, 1, S), and return (B, H, 1, Dv).

    Keys and values are rounded to the queries' dtype as they are read.
    """
    batch, heads, key_heads = q.shape[0], int(q.shape[1]), int(k.shape[1])
    size, value_size = int(q.shape[3]), int(v.shape[3])
    padded, value_padded = (next_power_of_two(max(each, 16)) for each in (size, value_size))
    key_bytes = max(padded * k.dtype.itemsize, value_padded * v.dtype.itemsize)
    splits = torch.sym_max(1, torch.sym_min(_MOST_SPLITS, _PROGRAMS // (batch * key_heads)))
    merges = not isinstance(splits, int) or splits > 1
    out = runtime.empty((batch, heads, 1, value_size), q.dtype, q.device)
    parts = runtime.empty((batch, heads, splits, value_size), torch.float32, q.device) if merges else out
    log_sum = runtime.empty((batch, heads, splits), torch.float32, q.device)
    shared = {"log_sum": log_sum, "splits": splits, "DV": value_size, "DV_PADDED": value_padded}
    arguments = {
        **{"q": q, "q_b": q.stride()[0], "q_h": q.stride()[1], "q_d": q.stride()[3]},
        **with_strides("k", k, "bhsd"),
        **with_strides("v", v, "bhsd"),
        **{"mask": mask, "mask_b": mask.stride()[0], "mask_s": mask.stride()[3]},
        **shared,
        "out": parts,
        "length": k.shape[2],
        "KEY_HEADS": key_heads,
        "GROUP": heads // key_heads,
        "D": size,
        "D_PADDED": padded,
        "LOG2_SCALE": scale / math.log(2),
        "ROWS": next_power_of_two(max(heads // key_heads, 16)),
        "KEYS": min(max(_TILE_BYTES // key_bytes, 16), 64),
    }
    runtime.launch(fp8pass_decoding_attention, batch * key_heads * splits, 4, arguments, 2)
    if merges:
        arguments = {"parts": parts, "out": out, **shared, "SPLITS": _MOST_SPLITS}
        runtime.launch(fp8pass_decoding_merge, batch * heads, 4, arguments)
    return out
