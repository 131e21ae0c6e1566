"""A row-wise FP8 matmul that adds low-rank products to its result before it stores it.

A LoRA layer's output is X @ W.T + T @ B.T, and its input gradient is G @ W + dT @ A. Added afterwards, the second term
would read and write the whole result again.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8pass._torch.tensors import size_hint
from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.launch import EAGER, Runtime, ceil_div


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    resident: int  # programs on each multiprocessor
    tma: bool = True
    halves: bool = False
    hoist: bool = False
    outer: int = 1
    block_k: int = 128


CAPABILITY = 9
FEWEST_ROWS = 128
WIDE, NARROW = Tile(128, 256, 8, 3, 1), Tile(128, 128, 8, 4, 1)


def adapted_matmul_reference(
    a: Tensor,  # (M, K), FP8
    b: Tensor,  # (N, K), FP8
    a_scale: Tensor,  # (M, 1) or (1, 1)
    b_scale: Tensor | None,  # (N, 1) or (1, 1)
    bias: Tensor | None,  # (N,)
    thin: Tensor,  # (adapters, M, rank), where the rank is a power of two from 16
    wide: Tensor,  # (adapters, rank, N)
    dtype: torch.dtype,
    processors: int,
) -> Tensor:
    result = a.float() @ b.float().t() * a_scale
    result = result if b_scale is None else result * b_scale.t()
    result = result if bias is None else result + bias.float()
    return (result + torch.einsum("amr,arn->mn", thin.float(), wide.float())).to(dtype)


@jit
def low_rank_operands(
    thin: tl.tensor,
    wide: tl.tensor,
    first: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    RANK: tl.constexpr,
    STEP: tl.constexpr,
) -> tuple:
    rank = tl.arange(0, STEP)
    t = tl.load(thin + (first // RANK * M + row[:, None]) * RANK + first % RANK + rank[None, :])
    return t, tl.load(wide + (first + rank[:, None]) * N + column[None, :], mask=column[None, :] < N, other=0.0)


@jit
def fp8pass_adapted_matmul(
    out: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    bias: tl.tensor,
    thin: tl.tensor,
    wide: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    A_STEP: tl.constexpr,
    B_STEP: tl.constexpr,
    HAS_B_SCALE: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    ADAPTERS: tl.constexpr,
    RANK: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    TMA: tl.constexpr,
    HALVES: tl.constexpr,
    HOIST: tl.constexpr,
    OUTER: tl.constexpr,
) -> None:
    down, across = tl.cdiv(M, ROWS), tl.cdiv(N, COLUMNS)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), num_stages=OUTER):
        band = tile // (8 * across) * 8
        height = tl.minimum(down - band, 8)
        top = ((band + tile % (8 * across) % height) * ROWS).to(tl.int32)
        left = (tile % (8 * across) // height * COLUMNS).to(tl.int32)
        row, column = tl.minimum(top + tl.arange(0, ROWS), M - 1), left + tl.arange(0, COLUMNS)
        if HOIST:
            t, u = low_rank_operands(thin, wide, 0, row, column, M, N, RANK, STEP)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for k in tl.range(0, K, BLOCK_K, num_stages=STAGES):
            if TMA:
                total = tl.dot(a.load([top, k]), b.load([left, k]).T, total)
            else:
                ks = k + tl.arange(0, BLOCK_K)
                x = tl.load(a + row[:, None].to(tl.int64) * K + ks[None, :])
                total = tl.dot(x, tl.load(b + column[None, :].to(tl.int64) * K + ks[:, None]), total)
        total *= tl.load(a_scale + row * A_STEP)[:, None]
        if HAS_B_SCALE:
            total *= tl.load(b_scale + column * B_STEP, mask=column < N, other=0.0)[None, :]
        if HAS_BIAS:
            total += tl.load(bias + column, mask=column < N, other=0.0).to(tl.float32)[None, :]
        if HOIST:
            total = tl.dot(t, u, total, input_precision="tf32")
        for first in tl.static_range(STEP * HOIST, ADAPTERS * RANK, STEP):
            t2, u2 = low_rank_operands(thin, wide, first, row, column, M, N, RANK, STEP)
            total = tl.dot(t2, u2, total, input_precision="tf32")
        if not TMA:
            tl.store(out + row[:, None].to(tl.int64) * N + column[None, :], total.to(out.dtype.element_ty))
        elif HALVES:
            one, two = tl.split(tl.permute(tl.reshape(total, (ROWS, 2, COLUMNS // 2)), (0, 2, 1)))
            out.store([top, left], one.to(out.dtype))
            out.store([top, left + COLUMNS // 2], two.to(out.dtype))
        else:
            out.store([top, left], total.to(out.dtype))


def choose_tile(rows: int, columns: int, dtype: torch.dtype, processors: int) -> Tile:
    return WIDE if dtype.itemsize == 2 else NARROW


def adapted_matmul(
    a: Any,
    b: Any,
    a_scale: Any,
    b_scale: Any,
    bias: Any,
    thin: Any,
    wide: Any,
    dtype: torch.dtype,
    processors: int,
    runtime: Runtime = EAGER,
    tile: Tile | None = None,
) -> Any:
    """All operands are contiguous, and N and K are multiples of 16. `processors` is the card's count of them."""
    rows, (columns, k), (adapters, rank, _) = a.shape[0], map(int, b.shape), map(int, wide.shape)
    tile = tile or choose_tile(size_hint(rows), columns, dtype, processors)
    out = runtime.empty((rows, columns), dtype, a.device)
    describe = runtime.descriptor if tile.tma else lambda tensor, _: tensor
    arguments = {
        "out": describe(out, (tile.rows, tile.columns // (1 + tile.halves))),
        "a": describe(a, (tile.rows, tile.block_k)),
        "b": describe(b, (tile.columns, tile.block_k)),
        "a_scale": a_scale,
        "b_scale": a_scale if b_scale is None else b_scale,
        "bias": a_scale if bias is None else bias,
        "thin": thin,
        "wide": wide,
        "M": rows,
        "N": columns,
        "K": k,
        "A_STEP": int(size_hint(a_scale.shape[0]) != 1),
        "B_STEP": int(b_scale is not None and size_hint(b_scale.shape[0]) != 1),
        "HAS_B_SCALE": b_scale is not None,
        "HAS_BIAS": bias is not None,
        "ADAPTERS": adapters,
        "RANK": rank,
        "STEP": min(rank, 128 // wide.dtype.itemsize),
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "BLOCK_K": tile.block_k,
        "STAGES": tile.stages,
        "TMA": tile.tma,
        "OUTER": tile.outer,
        "HALVES": tile.halves,
        "HOIST": int(tile.hoist),
    }
    tiles = ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
    runtime.launch(fp8pass_adapted_matmul, torch.sym_min(tiles, tile.resident * processors), tile.warps, arguments)
    return out
