"""The experts' weight gradients in FP8, from the operands that the other matmuls have already quantized.

One operand has a row for each token and the other a row for each pair. Their scales are balanced as in
wgrad_scales.py, expert by expert, and both are then transposed tile by tile.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fp8pass.kernels._scaling import power_of_two
from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.experts.matmul import halves
from fp8pass.kernels.launch import EAGER, Runtime, ceil_div, next_power_of_two
from fp8pass.kernels.wgrad_scales import balance_reference

HEIGHT = 128  # of the RowLayout's tiles
# The tensor cores' short accumulator errs by 0.8% over 4096 terms of one sign, and by 17% over 65536. An expert with
# more tiles than this is therefore summed in equal pieces.
LONGEST_SUM = 48
_ROWS, _COLUMNS, _LANES, _WARPS = 128, 256, 2048, 8


def balanced_shapes(pairs: Tensor, ends: Tensor) -> list[tuple[Any, ...]]:
    """Return the shapes of the tokens' factors, the rows' factors, and the two halves of each expert's scale."""
    return [tuple(pairs.shape), tuple(pairs.shape), (ends.shape[0], 2)]


def balance_experts_reference(
    token_scale: Tensor, row_scale: Tensor, pairs: Tensor, ends: Tensor, chosen: int
) -> list[Tensor]:
    for_tokens, for_rows, scales = (token_scale.new_zeros(shape) for shape in balanced_shapes(pairs, ends))
    for expert, (start, end) in enumerate(zip([0, *ends.tolist()], ends.tolist(), strict=False)):
        rows = start * pairs.shape[1] + (pairs[start:end].flatten() >= 0).nonzero()[:, 0]
        first, second, *both = balance_reference(token_scale[pairs.flatten()[rows] // chosen], row_scale[rows])
        for_tokens.view(-1, 1)[rows], for_rows.view(-1, 1)[rows] = first, second * row_scale[rows]
        scales[expert] = torch.cat(both)
    return [for_tokens, for_rows, scales]


@jit
def _span(ends: tl.tensor, expert: tl.tensor) -> tuple:
    return tl.load(ends + expert - 1, mask=expert > 0, other=0), tl.load(ends + expert)


@jit
def _row_exponents(
    token_scale: tl.tensor, row_scale: tl.tensor, pairs: tl.tensor, row: tl.tensor, end: tl.tensor, CHOSEN: tl.constexpr
) -> tuple:
    pair = tl.load(pairs + row, mask=row < end, other=-1)
    t = tl.load(token_scale + pair // CHOSEN, mask=pair >= 0, other=0.0).to(tl.int32, bitcast=True) >> 23 & 0xFF
    r = tl.load(row_scale + row, mask=pair >= 0, other=0.0).to(tl.int32, bitcast=True) >> 23 & 0xFF
    broken = (t == 255) | (r == 255)
    return t + r, (t > 1) & (r > 1) & ~broken, broken


@jit
def fp8pass_balance_experts(
    for_tokens: tl.tensor,
    for_rows: tl.tensor,
    scales: tl.tensor,
    token_scale: tl.tensor,
    row_scale: tl.tensor,
    pairs: tl.tensor,
    ends: tl.tensor,
    CHOSEN: tl.constexpr,
    HEIGHT: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    expert, lane = tl.program_id(0), tl.arange(0, LANES)
    start, end = _span(ends, expert)
    tops = tl.zeros((LANES,), tl.int32)
    for at in range(start * HEIGHT, end * HEIGHT, LANES):
        exponent, live, broken = _row_exponents(token_scale, row_scale, pairs, at + lane, end * HEIGHT, CHOSEN)
        tops = tl.maximum(tops, tl.where(live, exponent, 0))
    top = tl.max(tops, 0)
    top = tl.where(top == 0, 254, top)
    tl.store(scales + 2 * expert, power_of_two(top >> 1))
    tl.store(scales + 2 * expert + 1, power_of_two(top - (top >> 1)))
    for at in range(start * HEIGHT, end * HEIGHT, LANES):
        exponent, live, broken = _row_exponents(token_scale, row_scale, pairs, at + lane, end * HEIGHT, CHOSEN)
        shift, inside = top - exponent, at + lane < end * HEIGHT
        first = power_of_two(tl.where(live, tl.maximum(127 - (shift >> 1), 0), 0))
        second = power_of_two(tl.where(live, tl.maximum(127 - (shift - (shift >> 1)), 0), 0))
        tl.store(for_tokens + at + lane, tl.where(broken, float("nan"), first), mask=inside)
        tl.store(for_rows + at + lane, tl.where(broken, float("nan"), second), mask=inside)


def balance_experts(
    token_scale: Tensor, row_scale: Tensor, pairs: Tensor, ends: Tensor, chosen: int, runtime: Runtime = EAGER
) -> list[Tensor]:
    """Both scales are contiguous columns of powers of two. Spare tiles' factors are not written."""
    results = [runtime.empty(shape, torch.float32, pairs.device) for shape in balanced_shapes(pairs, ends)]
    arguments = dict(zip(("for_tokens", "for_rows", "scales"), results, strict=True))
    arguments |= {"token_scale": token_scale, "row_scale": row_scale, "pairs": pairs, "ends": ends}
    arguments |= {"CHOSEN": chosen, "HEIGHT": int(pairs.shape[1]), "LANES": _LANES}
    runtime.launch(fp8pass_balance_experts, int(ends.shape[0]), _WARPS, arguments)
    return results


def expert_wgrad_reference(
    a: Tensor,  # (tiles * m, height), from transpose_tiles
    b: Tensor,  # (tiles * n, height)
    scales: Tensor,  # (experts, 2)
    ends: Tensor,
    m: int,
    n: int,
    dtype: torch.dtype,
    processors: int,
) -> Tensor:
    out = a.new_empty((len(ends), m, n), dtype=dtype)
    a, b = a.unflatten(0, (-1, m)), b.unflatten(0, (-1, n))
    with torch.autocast(a.device.type, enabled=False):
        for expert, (start, end) in enumerate(zip([0, *ends.tolist()], ends.tolist(), strict=False)):
            product = torch.einsum("tmk,tnk->mn", a[start:end].float(), b[start:end].float())
            out[expert] = product * scales[expert, 0] * scales[expert, 1]
    return out


@jit
def _piece(start: tl.tensor, end: tl.tensor, LONGEST: tl.constexpr) -> tl.tensor:
    """Return how many of an expert's tiles of tokens are summed at once."""
    return tl.cdiv(end - start, tl.maximum(tl.cdiv(end - start, LONGEST), 1))


@jit
def _locate(
    tile: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple:
    """Return a tile's expert and its corner in that expert's result."""
    down: tl.constexpr = (M + ROWS - 1) // ROWS
    across: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    expert, within = tile // (down * across), tile % (down * across)
    band = within // (16 * across) * 16
    height = tl.minimum(down - band, 16)
    top, left = (band + within % (16 * across) % height) * ROWS, within % (16 * across) // height * COLUMNS
    return expert, top, left


@jit
def fp8pass_expert_wgrad(
    out: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    ends: tl.tensor,
    EXPERTS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LONGEST: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Stores the sum over each expert's first piece.

    One loop runs over all of a program's steps, so that a tile's store overlaps the next one's loads. That is 14%
    faster than nested loops, which Triton flattens itself only if the inner one's length is not loaded. It pipelines
    this loop only if the counters advance before the loads and the accumulator is cleared after the store.
    """
    each: tl.constexpr = ((M + ROWS - 1) // ROWS) * ((N + COLUMNS - 1) // COLUMNS)
    program, programs, every = tl.program_id(0), tl.num_programs(0), tl.arange(0, LANES)
    starts, stops = _span(ends, tl.minimum(every, EXPERTS - 1))
    taken = tl.cdiv((every + 1) * each - program, programs) - tl.cdiv(every * each - program, programs)
    steps = tl.sum(tl.where(every < EXPERTS, taken * tl.maximum(_piece(starts, stops, LONGEST), 1), 0), 0)
    tile, expert, top, left, k, stop, end = program - programs, 0, 0, 0, -1, 0, 0
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for _ in range(steps):
        k += 1
        if k == stop:
            tile += programs
            expert, top, left = _locate(tile, M, N, ROWS, COLUMNS)
            k, end = _span(ends, expert)
            stop = k + tl.maximum(_piece(k, end, LONGEST), 1)
        column = tl.where(k < end, 0, 128)  # an empty expert reads beyond the operands, which gives zeros
        total = tl.dot(a.load([k * M + top, column]), b.load([k * N + left, column]).T, total)
        if k + 1 == stop:
            one, two = halves(total * tl.load(scales + 2 * expert) * tl.load(scales + 2 * expert + 1))
            out.store([expert, top, left], one.to(out.dtype).reshape(1, ROWS, COLUMNS // 2))
            out.store([expert, top, left + COLUMNS // 2], two.to(out.dtype).reshape(1, ROWS, COLUMNS // 2))
            total = tl.zeros((ROWS, COLUMNS), tl.float32)


@jit
def fp8pass_expert_wgrad_rest(
    out: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    ends: tl.tensor,
    EXPERTS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LONGEST: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Adds the other pieces, which few experts have, in fp32."""
    tiles: tl.constexpr = EXPERTS * ((M + ROWS - 1) // ROWS) * ((N + COLUMNS - 1) // COLUMNS)
    starts, stops = _span(ends, tl.minimum(tl.arange(0, LANES), EXPERTS - 1))
    for tile in range(tl.program_id(0), tl.where(tl.max(stops - starts, 0) > LONGEST, tiles, 0), tl.num_programs(0)):
        expert, top, left = _locate(tile, M, N, ROWS, COLUMNS)
        start, end = _span(ends, expert)
        piece = _piece(start, end, LONGEST)
        if start + piece < end:
            total = tl.zeros((ROWS, COLUMNS), tl.float32)
            for first in range(start + piece, end, piece):
                part = tl.zeros((ROWS, COLUMNS), tl.float32)
                for k in range(first, tl.minimum(first + piece, end)):
                    part = tl.dot(a.load([k * M + top, 0]), b.load([k * N + left, 0]).T, part)
                total += part
            total = total * tl.load(scales + 2 * expert) * tl.load(scales + 2 * expert + 1)
            row, column = (top + tl.arange(0, ROWS))[:, None], (left + tl.arange(0, COLUMNS))[None, :]
            at, inside = out + tl.cast(expert, tl.int64) * M * N + (row * N + column), (row < M) & (column < N)
            tl.store(at, (total + tl.load(at, mask=inside).to(tl.float32)).to(out.dtype.element_ty), mask=inside)


def expert_wgrad(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    ends: Tensor,
    m: int,
    n: int,
    dtype: torch.dtype,
    processors: int,
    runtime: Runtime = EAGER,
) -> Tensor:
    """Return (experts, m, n): each expert's sum of `a @ b.T` over its tiles, which is zero if it has none."""
    experts = int(ends.shape[0])
    out = runtime.empty((experts, m, n), dtype, a.device)
    stages = 4 if dtype.itemsize == 2 else 3  # the result's half tile takes shared memory too
    for kernel, target, columns in (
        (fp8pass_expert_wgrad, runtime.descriptor(out, (1, _ROWS, _COLUMNS // 2)), _COLUMNS),
        (fp8pass_expert_wgrad_rest, out, _COLUMNS // 2),
    ):
        arguments = {"out": target, "a": runtime.descriptor(a, (_ROWS, HEIGHT))}
        arguments |= {"b": runtime.descriptor(b, (columns, HEIGHT)), "scales": scales, "ends": ends}
        arguments |= {"EXPERTS": experts, "M": m, "N": n, "ROWS": _ROWS, "COLUMNS": columns}
        arguments |= {"LONGEST": LONGEST_SUM, "LANES": next_power_of_two(max(experts, 2))}
        tiles = experts * ceil_div(m, _ROWS) * ceil_div(n, columns)
        runtime.launch(kernel, min(tiles, processors), _WARPS, arguments, num_stages=stages)
    return out
