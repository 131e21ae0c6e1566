"""The table of ranges that the attention kernels read, and the ranges of a dense mask.

The table is int32, shaped (B, 4, S). Lines 0 and 1 hold each query's first key and one past its last. Lines 2 and 3
hold each key's first query and one past its last. An empty range is (0, 0). If some query between those bounds does not
read the key, line 2 holds `-1 - first`, and the kernels then look at lines 0 and 1 too.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.launch import EAGER, Runtime, ceil_div

LINES, COLUMNS, WARPS = 8, 512, 4


def allowed_keys(first: Tensor, end: Tensor) -> Tensor:
    """Return the boolean (B, S, S) mask of two (B, S) bounds."""
    keys = torch.arange(first.shape[1], device=first.device)
    return (first[:, :, None] <= keys) & (keys < end[:, :, None])


def mask_spans_reference(mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    count = mask[:, 0].sum(2, dtype=torch.int32)
    if mask.numel() == 0:
        return count, count, count
    first, from_end = (side[:, 0].max(2).indices.int() for side in (mask, mask.flip(3)))
    return first, torch.where(count > 0, mask.shape[3] - from_end, 0), count


def make_ranges_reference(first: Tensor, end: Tensor) -> Tensor:
    allowed = allowed_keys(first, end)[:, None]
    first_key, end_key, _ = mask_spans_reference(allowed)
    first_query, end_query, count = mask_spans_reference(allowed.mT)
    first_query = torch.where(count == end_query - first_query, first_query, -1 - first_query)
    return torch.stack([first_key, end_key, first_query, end_query], 1)


@jit
def _no_spans(LINES: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    zeros = tl.zeros((LINES, COLUMNS), tl.int32)
    return zeros + 0x7FFFFFFF, zeros, zeros


@jit
def _widen_spans(
    first: tl.tensor, end: tl.tensor, count: tl.tensor, allowed: tl.tensor, columns: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    first = tl.where(allowed, tl.minimum(first, columns), first)
    return first, tl.where(allowed, columns + 1, end), count + allowed.to(tl.int32)


@jit
def _finish_spans(first: tl.tensor, end: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    last = tl.max(end, 1)
    return tl.minimum(tl.min(first, 1), last), last, tl.sum(count, 1)


@jit
def fp8pass_mask_spans(
    mask: tl.tensor,
    firsts: tl.tensor,
    ends: tl.tensor,
    counts: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    mask_b: tl.tensor,
    mask_q: tl.tensor,
    mask_k: tl.tensor,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tiles = (height + LINES - 1) // LINES
    batch = (tl.program_id(0) // tiles).to(tl.int64)
    queries = (tl.program_id(0) % tiles * LINES + tl.arange(0, LINES)).to(tl.int64)
    lines = mask + batch * mask_b + queries[:, None] * mask_q
    first, end, count = _no_spans(LINES, COLUMNS)
    for start in range(0, width, COLUMNS):
        keys = start + tl.arange(0, COLUMNS)[None, :]
        inside = (queries < height)[:, None] & (keys < width)
        allowed = tl.load(lines + keys.to(tl.int64) * mask_k, mask=inside, other=0) != 0
        first, end, count = _widen_spans(first, end, count, allowed, keys)
    first_key, end_key, total = _finish_spans(first, end, count)
    tl.store(firsts + batch * height + queries, first_key, mask=queries < height)
    tl.store(ends + batch * height + queries, end_key, mask=queries < height)
    tl.store(counts + batch * height + queries, total, mask=queries < height)


@jit
def _load_clamped(pointers: tl.tensor, inside: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(pointers, mask=inside, other=0).to(tl.int64), 0), length).to(tl.int32)


@jit
def fp8pass_make_ranges(
    firsts: tl.tensor,
    ends: tl.tensor,
    ranges: tl.tensor,
    length: tl.tensor,
    firsts_b: tl.tensor,
    firsts_s: tl.tensor,
    ends_b: tl.tensor,
    ends_s: tl.tensor,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tiles = (length + LINES - 1) // LINES
    batch = (tl.program_id(0) // tiles).to(tl.int64)
    tokens = tl.program_id(0) % tiles * LINES + tl.arange(0, LINES)
    firsts += batch * firsts_b
    ends += batch * ends_b
    first, end, count = _no_spans(LINES, COLUMNS)
    for start in range(0, length, COLUMNS):
        queries = start + tl.arange(0, COLUMNS)[None, :]
        low = _load_clamped(firsts + queries * firsts_s, queries < length, length)
        high = _load_clamped(ends + queries * ends_s, queries < length, length)
        allowed = (low <= tokens[:, None]) & (tokens[:, None] < high)
        first, end, count = _widen_spans(first, end, count, allowed, queries)
    first_query, end_query, total = _finish_spans(first, end, count)
    inside = tokens < length
    first_key = _load_clamped(firsts + tokens * firsts_s, inside, length)
    end_key = _load_clamped(ends + tokens * ends_s, inside, length)
    line = ranges + batch * 4 * length + tokens
    tl.store(line, tl.where(first_key < end_key, first_key, 0), mask=inside)
    tl.store(line + length, tl.where(first_key < end_key, end_key, 0), mask=inside)
    tl.store(line + 2 * length, tl.where(total == end_query - first_query, first_query, -1 - first_query), mask=inside)
    tl.store(line + 3 * length, end_query, mask=inside)


def with_strides(name: str, tensor: Any, axes: str) -> dict[str, Any]:
    """Return the kernel arguments for a tensor: itself as `name`, and each stride as `name_axis`."""
    return {name: tensor} | {f"{name}_{axis}": stride for axis, stride in zip(axes, tensor.stride(), strict=True)}


def mask_spans(mask: Tensor, runtime: Runtime = EAGER) -> tuple[Tensor, Tensor, Tensor]:
    batch, _, height, width = mask.shape
    first, end, count = (runtime.empty((batch, height), torch.int32, mask.device) for _ in range(3))
    arguments = with_strides("mask", mask[:, 0].view(torch.uint8), "bqk")
    arguments |= {"firsts": first, "ends": end, "counts": count, "height": height, "width": width}
    arguments |= {"LINES": LINES, "COLUMNS": COLUMNS}
    runtime.launch(fp8pass_mask_spans, batch * ceil_div(height, LINES), WARPS, arguments)
    return first, end, count


def make_ranges(first: Tensor, end: Tensor, runtime: Runtime = EAGER) -> Tensor:
    batch, length = first.shape
    ranges = runtime.empty((batch, 4, length), torch.int32, first.device)
    arguments = with_strides("firsts", first, "bs") | with_strides("ends", end, "bs")
    arguments |= {"ranges": ranges, "length": length, "LINES": LINES, "COLUMNS": COLUMNS}
    runtime.launch(fp8pass_make_ranges, batch * ceil_div(length, LINES), WARPS, arguments)
    return ranges
