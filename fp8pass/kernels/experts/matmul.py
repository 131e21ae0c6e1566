"""The experts' FP8 matmul. It gathers tokens in its loads, and can apply the gated activation before it stores.

Each tile of rows belongs to one expert, so the kernel is a dense matmul that looks its weights up for each tile. A tile
of the result is handled as two halves, which under a gate are the gate's columns and the up projection's.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8pass._torch.tensors import statically_known_true
from fp8pass.formats import BLOCK
from fp8pass.kernels._scaling import reciprocal
from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.experts.gates import Gate, gate_terms
from fp8pass.kernels.launch import EAGER, Runtime, ceil_div

_BAND = 8  # tiles of rows that are worked on together


class ExpertTile(NamedTuple):
    columns: int
    warps: int
    stages: int
    depth: int = 128  # along K
    tma: bool = False  # for the weights, and for rows that need no gather
    persistent: bool = False  # one program on each multiprocessor, whose stores overlap the next tile's loads


def expert_matmul_reference(
    a: Tensor,  # (tokens, K) if `chosen`, otherwise (rows, K); e4m3
    a_scale: Tensor,  # (len(a), 1), or (K / 128, len(a)) if `blocked`
    w: Tensor,  # (experts, parts, N / parts, K); e4m3. It has two parts under a gate that is not interleaved.
    w_scale: Tensor | None,  # (experts, N) or (experts, 1), or (experts, N / 128, K / 128) if `blocked`
    bias: Tensor | None,  # (experts, N)
    pairs: Tensor,  # this and the next two are a RowLayout's
    owners: Tensor,
    ends: Tensor,
    chosen: int,  # the pairs of each token, or 0 if `a` is laid out by the RowLayout
    gate: Sequence[float],  # a Gate, or nothing
    blocked: bool,
    processors: int,
) -> Tensor:
    w, height = w.flatten(1, 2), pairs.shape[1]
    values = a.float() * (a_scale.t().repeat_interleave(BLOCK, 1) if blocked else a_scale)
    out = a.new_zeros((pairs.numel(), w.shape[1] // (2 if gate else 1)), dtype=torch.bfloat16)
    with torch.autocast(a.device.type, enabled=False):
        for expert, (start, end) in enumerate(zip([0, *ends.tolist()], ends.tolist(), strict=False)):
            rows = start * height + (pairs[start:end].flatten() >= 0).nonzero()[:, 0]
            if not len(rows):
                continue
            matrix = w[expert].float()
            if w_scale is not None:
                scale = w_scale[expert]
                matrix *= scale.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1) if blocked else scale[:, None]
            result = values[pairs.flatten()[rows] // chosen if chosen else rows] @ matrix.t()
            result = result if bias is None else result + bias[expert].float()
            out[rows] = (Gate(*gate)(result) if gate else result).to(out.dtype)
    return out


@jit
def halves(x: tl.tensor) -> tuple:
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@jit
def _block_scales(a_scale: tl.tensor, a_rows: tl.tensor, squares: tl.tuple, step: tl.tensor) -> tuple:
    """Return the rows' scales for a step along K, and those of the two blocks of weights that a tile can span."""
    return tl.load(a_scale + step * a_rows), tl.load(squares[0] + step), tl.load(squares[1] + step)


@jit
def _next_unit(units: tl.tuple, scale: tl.tensor) -> tuple:
    """Return the factor that brings a sum into the units of a step with this scale, and the new `units`.

    They are the sum's unit and the largest so far. The unit falls only so far below that one that the sum cannot
    overflow. A step with a still smaller scale gets too much weight, but too little to show. A NaN is kept.
    """
    unit, largest = units
    largest = tl.maximum(largest, tl.abs(scale))
    scale = tl.where(tl.abs(scale) < largest * 2.0**-48, largest * 2.0**-48, scale)
    return unit * reciprocal(scale), (scale, largest)


@jit
def _finish(
    total: tl.tensor,
    w_scale: tl.tensor,
    bias: tl.tensor,
    expert: tl.tensor,
    channel: tl.tensor,
    N: tl.constexpr,
    CHANNEL_SCALES: tl.constexpr,
    HAS_BIAS: tl.constexpr,
) -> tl.tensor:
    if CHANNEL_SCALES:
        total *= tl.load(w_scale + expert * N + channel, mask=channel < N, other=0.0)[None, :]
    if HAS_BIAS:
        total += tl.load(bias + expert * N + channel, mask=channel < N, other=0.0).to(tl.float32)[None, :]
    return total


@jit
def _store(
    out: tl.tensor, top: tl.tensor, left: tl.tensor, value: tl.tensor, WIDTH: tl.constexpr, TMA: tl.constexpr
) -> None:
    if TMA:
        out.store([top, left], value.to(tl.bfloat16))
    else:
        row, column = top.to(tl.int64) + tl.arange(0, value.shape[0]), left + tl.arange(0, value.shape[1])
        tl.store(out + row[:, None] * WIDTH + column[None, :], value.to(tl.bfloat16), mask=column[None, :] < WIDTH)


@jit
def fp8pass_expert_matmul(
    out: tl.tensor,
    a: tl.tensor,
    a_scale: tl.tensor,
    w: tl.tensor,
    w_scale: tl.tensor,
    bias: tl.tensor,
    pairs: tl.tensor,
    owners: tl.tensor,
    ends: tl.tensor,
    a_rows: tl.tensor,
    EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    CHOSEN: tl.constexpr,
    BLOCKED: tl.constexpr,
    CHANNEL_SCALES: tl.constexpr,
    EXPERT_SCALES: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    GATED: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    HALF: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
    TMA_A: tl.constexpr,
    TMA_W: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:
    # Column j of a tile's half h is the weight's row (left + j) * spacing + h * apart.
    width: tl.constexpr = N // 2 if GATED else N
    stride: tl.constexpr = HALF if GATED else 2 * HALF
    spacing: tl.constexpr = 2 if INTERLEAVED else 1
    apart: tl.constexpr = 1 if INTERLEAVED else width if GATED else HALF
    across: tl.constexpr = (width + stride - 1) // stride
    down = tl.load(ends + EXPERTS - 1)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=PERSISTENT):
        band = tile // (BAND * across) * BAND  # neighbouring programs share rows and weights in the L2 cache
        height = tl.minimum(down - band, BAND)
        index, left = band + tile % (BAND * across) % height, tile % (BAND * across) // height * stride
        expert, top = tl.load(owners + index), index * ROWS
        row, lane, depth = top + tl.arange(0, ROWS), tl.arange(0, 2 * HALF), tl.arange(0, DEPTH)
        if CHOSEN > 0:
            row = tl.maximum(tl.load(pairs + row), 0) // CHOSEN
        channel = tl.minimum((left + lane % HALF) * spacing + lane // HALF * apart, N - 1)
        total = tl.zeros((ROWS, 2 * HALF), tl.float32)
        if BLOCKED:
            # Rescaling the one accumulator before each step leaves registers for twice the columns that adding each
            # step's product to a second one would.
            steps: tl.constexpr = K // DEPTH
            is_far = (lane % HALF >= DEPTH // 2 if INTERLEAVED else lane >= HALF)[None, :]
            last = tl.minimum((left + HALF - 1) * spacing + apart, N - 1)
            expert_scales = w_scale + expert * (N // DEPTH * steps)
            squares = expert_scales + left * spacing // DEPTH * steps, expert_scales + last // DEPTH * steps
            near = tl.zeros((ROWS,), tl.float32), tl.full((ROWS,), 2.0**-78, tl.float32)  # so that no unit is subnormal
            far = near
            strip, near_square, far_square = _block_scales(a_scale + row, a_rows, squares, 0)
        for k in range(0, K, DEPTH):
            if TMA_A:
                x = a.load([top, k])
            elif K % DEPTH == 0:
                x = tl.load(a + row[:, None].to(tl.int64) * K + depth[None, :] + k)
            else:
                x = tl.load(a + row[:, None].to(tl.int64) * K + depth[None, :] + k, depth[None, :] < K - k, 0.0)
            if TMA_W:
                y = w.load([expert, 0, left, k]).reshape(2 * HALF, DEPTH).T
            else:
                address = w + expert.to(tl.int64) * N * K + (channel[None, :] * K + depth[:, None]) + k
                y = tl.load(address) if K % DEPTH == 0 else tl.load(address, depth[:, None] < K - k, 0.0)
            if BLOCKED:
                near_factor, near = _next_unit(near, strip * near_square)
                far_factor, far = _next_unit(far, strip * far_square)
                total *= tl.where(is_far, far_factor[:, None], near_factor[:, None])
                ahead = tl.minimum(k // DEPTH + 1, steps - 1)  # the matmul hides these loads
                strip, near_square, far_square = _block_scales(a_scale + row, a_rows, squares, ahead)
            total = tl.dot(x, y, total)
        if BLOCKED:
            one, two = halves(total * tl.where(is_far, far[0][:, None], near[0][:, None]))
        else:
            scale = tl.load(a_scale + row)
            if EXPERT_SCALES:
                scale *= tl.load(w_scale + expert)
            one, two = halves(total * scale[:, None])
        column = (left + tl.arange(0, HALF)) * spacing
        one = _finish(one, w_scale, bias, expert, column, N, CHANNEL_SCALES, HAS_BIAS)
        if not GATED:
            _store(out, top, left, one, width, PERSISTENT)
        two = _finish(two, w_scale, bias, expert, column + apart, N, CHANNEL_SCALES, HAS_BIAS)
        if GATED:
            g, s, u = gate_terms(one, two, SLOPE, CUBIC, LIMIT, SHIFT)
            _store(out, top, left, g * s * u, width, PERSISTENT)
        else:
            _store(out, top, left + HALF, two, width, PERSISTENT)


def choose_tile(height: int, tiles: Any, blocked: bool) -> ExpertTile:
    """Return the tile that won a sweep of Qwen3-30B-A3B's experts on an H100.

    Persistence takes the down projection from 760 to 930 TFLOP/s. Short tiles use no descriptor, since making one
    takes the host longer than they take the GPU.
    """
    if height < 64:
        return (
            ExpertTile(128, 4, 4) if blocked or statically_known_true(tiles <= 16) else ExpertTile(64, 4, 3, depth=256)
        )
    if height < 128:
        return ExpertTile(128, 4, 3 if blocked else 4, tma=True)
    return ExpertTile(256, 8, 4, tma=True, persistent=True)


def result_shape(w: Tensor, pairs: Tensor, gate: Sequence[float]) -> tuple[Any, int]:
    return pairs.shape[0] * pairs.shape[1], int(w.shape[1]) * int(w.shape[2]) // (2 if gate else 1)


def expert_matmul(
    a: Tensor,
    a_scale: Tensor,
    w: Tensor,
    w_scale: Tensor | None,
    bias: Tensor | None,
    pairs: Tensor,
    owners: Tensor,
    ends: Tensor,
    chosen: int,
    gate: Sequence[float],
    blocked: bool,
    processors: int,
    runtime: Runtime = EAGER,
) -> Tensor:
    """Return bf16 rows as the RowLayout lays them out, with arbitrary values in its padding.

    All operands are contiguous. N and K are multiples of 16, or of 128 if `blocked`.
    """
    (experts, parts, length, k), (tiles, height) = map(int, w.shape), (pairs.shape[0], int(pairs.shape[1]))
    n, activation = parts * length, Gate(*gate)
    tile = choose_tile(height, tiles, blocked)
    out = runtime.empty(result_shape(w, pairs, gate), torch.bfloat16, a.device)
    tma_a = tile.tma and not chosen
    tma_w = tile.tma and not activation.interleaved  # parting the columns after the matmul instead is slower
    has_scales = w_scale is not None and not blocked
    by_channel = w_scale is not None and not blocked and int(w_scale.shape[1]) > 1
    arguments = {
        "out": runtime.descriptor(out, (height, tile.columns // 2)) if tile.persistent else out,
        "a": runtime.descriptor(a, (height, tile.depth)) if tma_a else a,
        "a_scale": a_scale,
        "w": runtime.descriptor(w, (1, parts, tile.columns // parts, tile.depth)) if tma_w else w,
        "w_scale": a_scale if w_scale is None else w_scale,
        "bias": a_scale if bias is None else bias,
        "pairs": pairs,
        "owners": owners,
        "ends": ends,
        "a_rows": a.shape[0] if blocked else 0,
        "EXPERTS": experts,
        "N": n,
        "K": k,
        "CHOSEN": chosen,
        "BLOCKED": blocked,
        "CHANNEL_SCALES": by_channel,
        "EXPERT_SCALES": has_scales and not by_channel,
        "HAS_BIAS": bias is not None,
        "GATED": bool(gate),
        **activation.constants,
        "ROWS": height,
        "HALF": tile.columns // 2,
        "DEPTH": tile.depth,
        "BAND": _BAND,
        "TMA_A": tma_a,
        "TMA_W": tma_w,
        "PERSISTENT": tile.persistent,
    }
    programs = tiles * ceil_div(n, tile.columns)
    programs = torch.sym_min(programs, processors) if tile.persistent else programs
    runtime.launch(fp8pass_expert_matmul, programs, tile.warps, arguments, num_stages=tile.stages)
    return out
