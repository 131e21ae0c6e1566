"""The low-rank matmuls of up to four LoRA adapters of one rank, a launch for each step.

Adapter i computes `scale_i * (X_i @ A_i.T) @ B_i.T`. `pack_adapters` casts every A and B to the dtype of the matmuls,
pads the rank to a power of two from 16, and lays them end to end, each as (rank, width): the As, then the Bs.
`project` takes activations or gradients down to the rank, and `adapter_grads` sums over the tokens.

The last two take contiguous tensors, and every width is a multiple of 16. No sum is split, so results repeat exactly.
`shared_memory` is how many bytes of it a program may fill with tiles.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.codegen.batch import Batch
from fp8pass.kernels.codegen.emit import build_kernel
from fp8pass.kernels.launch import EAGER, Runtime, ceil_div, next_power_of_two

MOST_ADAPTERS = 4
HIGHEST_RANK = 128
_PACK_COLUMNS = 64


class LowRankTile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


def padded_rank(rank: int) -> int:
    return max(16, next_power_of_two(rank))


def slots(name: str, values: Sequence[Any], spare: Any = None) -> dict[str, Any]:
    """Spread a list over a kernel's four arguments for it. Those left over repeat the first value, or hold `spare`."""
    filler = values[0] if spare is None else spare
    return {f"{name}{i}": values[i] if i < len(values) else filler for i in range(MOST_ADAPTERS)}


def _widths(matrices: Sequence[Tensor]) -> list[int]:
    return [int(matrix.shape[1]) for matrix in matrices]


def _ranks_at_once(matrices: Sequence[Tensor], adapters: int, rank: int) -> int:
    """Return the ranks that a program handles. Adapters on one matrix share its tiles, up to 64 ranks in all."""
    return max(rank, min(next_power_of_two(adapters) * rank, 64)) if len(matrices) == 1 else rank


def _fitted(tile: LowRankTile, bytes_per_stage: int, shared_memory: int) -> LowRankTile:
    """Give a tile as many stages as fit, since these kernels wait on memory and have few programs."""
    return tile._replace(stages=max(2, min(tile.stages, shared_memory // bytes_per_stage)))


@jit
def pick(index: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    return tl.where(index < 2, tl.where(index == 0, first, second), tl.where(index == 2, third, fourth))


@jit
def find_columns(
    tile: tl.tensor, N0: tl.tensor, N1: tl.tensor, N2: tl.tensor, N3: tl.tensor, COLUMNS: tl.constexpr
) -> tuple:
    """Return a tile's matrix, its width, the total width of those before it, and the tile's first column."""
    end0 = tl.cdiv(N0, COLUMNS)
    end1 = end0 + tl.cdiv(N1, COLUMNS)
    end2 = end1 + tl.cdiv(N2, COLUMNS)
    index = (tile >= end0).to(tl.int32) + (tile >= end1).to(tl.int32) + (tile >= end2).to(tl.int32)
    left = (tile - pick(index, 0, end0, end1, end2)) * COLUMNS
    return index, pick(index, N0, N1, N2, N3), pick(index, 0, N0, N0 + N1, N0 + N1 + N2), left


def pack_adapters_reference(downs: Sequence[Tensor], ups: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Lay the adapters end to end. `downs` are the As, of (rank, K), and `ups` the Bs, of (N_i, rank)."""
    padding = (0, 0, 0, padded_rank(len(downs[0])) - len(downs[0]))
    return torch.cat([F.pad(matrix, padding).flatten() for matrix in (*downs, *(up.t() for up in ups))]).to(dtype)


@functools.cache
def _pack_kernel(rank: int, width: int, strides: tuple[int, ...], start: int) -> Any:
    """Copies one matrix, seen as (rank, width). It is generated so that a block's copies can share a launch."""
    lines = [
        f"r = tl.arange(0, {padded_rank(rank)})[:, None]",
        f"n = tl.program_id(0) * {_PACK_COLUMNS} + tl.arange(0, {_PACK_COLUMNS})[None, :]",
        f"x = tl.load(source + r * {strides[0]} + n * {strides[1]}, mask=(r < {rank}) & (n < {width}), other=0.0)",
        f"tl.store(out + {start} + r * {width} + n, x.to(out.dtype.element_ty), mask=n < {width})",
    ]
    return build_kernel("fp8pass_pack_adapters", ("out", "source"), lines)


def packed_size(downs: Sequence[Tensor], ups: Sequence[Tensor]) -> int:
    return padded_rank(int(downs[0].shape[0])) * (sum(_widths(downs)) + sum(int(up.shape[0]) for up in ups))


def pack_adapters(
    downs: Sequence[Tensor], ups: Sequence[Tensor], dtype: torch.dtype, runtime: Runtime = EAGER
) -> Tensor:
    out, start = runtime.empty((packed_size(downs, ups),), dtype, downs[0].device), 0
    batch = runtime if isinstance(runtime, Batch) else Batch(runtime)
    for matrix, order in [*((down, 1) for down in downs), *((up, -1) for up in ups)]:
        (rank, width), strides = map(int, matrix.shape[::order]), tuple(map(int, matrix.stride()[::order]))
        kernel = _pack_kernel(rank, width, strides, start)
        batch.launch(kernel, ceil_div(width, _PACK_COLUMNS), 4, {"out": out, "source": matrix})
        start += padded_rank(rank) * width
    if batch is not runtime:
        batch.flush()
    return out


def project_reference(
    matrices: Sequence[Tensor], packed: Tensor, start: int, rank: int, scales: Sequence[float], shared_memory: int
) -> Tensor:
    """Return `scale_i * matrix_i @ P_i.T` as (adapters, M, rank), where the Ps follow each other from `packed[start]`.

    There is a matrix for each scale, or one for all.
    """
    matrices = list(matrices) * (len(scales) // len(matrices))
    sizes = [rank * width for width in _widths(matrices)]
    parts = packed[start : start + sum(sizes)].float().split(sizes)
    products = [s * (x.float() @ part.view(rank, -1).t()) for x, part, s in zip(matrices, parts, scales, strict=True)]
    return torch.stack(products).to(packed.dtype)


@jit
def fp8pass_project(
    out: tl.tensor,
    x0: tl.tensor,
    x1: tl.tensor,
    x2: tl.tensor,
    x3: tl.tensor,
    packed: tl.tensor,
    M: tl.tensor,
    START: tl.tensor,
    N0: tl.tensor,
    N1: tl.tensor,
    N2: tl.tensor,
    N3: tl.tensor,
    SCALE0: tl.constexpr,
    SCALE1: tl.constexpr,
    SCALE2: tl.constexpr,
    SCALE3: tl.constexpr,
    ADAPTERS: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    jobs = tl.cdiv(ADAPTERS * RANK, RANKS)
    first = tl.program_id(0) % jobs * RANKS
    index, rank = first // RANK, tl.arange(0, RANKS)[None, :]
    row = ((tl.program_id(0) // jobs).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    width, before = pick(index, N0, N1, N2, N3), pick(index, 0, N0, N0 + N1, N0 + N1 + N2)
    x, weight = pick(index, x0, x1, x2, x3) + row * width, packed + START + before * RANK + rank * width
    real = first + rank < ADAPTERS * RANK
    total = tl.zeros((ROWS, RANKS), tl.float32)
    for left in tl.range(0, tl.cdiv(width, COLUMNS), num_stages=STAGES):
        k = left * COLUMNS + tl.arange(0, COLUMNS)
        values = tl.load(x + k[None, :], mask=(row < M) & (k[None, :] < width), other=0.0)
        weights = tl.load(weight + k[:, None], mask=real & (k[:, None] < width), other=0.0)
        total = tl.dot(values.to(weights.dtype), weights, total, input_precision="tf32x3")
    adapter = ((first + rank) // RANK).to(tl.int64)
    total *= pick(adapter, SCALE0, SCALE1, SCALE2, SCALE3)
    tl.store(out + (adapter * M + row) * RANK + rank % RANK, total.to(out.dtype.element_ty), mask=(row < M) & real)


def choose_project_tile(ranks: int, dtype: torch.dtype, shared_memory: int) -> LowRankTile:
    """On an H100 this reads Llama-8B's activations within 10% of the card's bandwidth, at ranks 16 and 64."""
    row_bytes = 256 if ranks <= 64 and dtype.itemsize == 2 else 128
    return _fitted(LowRankTile(64, row_bytes // dtype.itemsize, 4, 6), (64 + ranks) * row_bytes, shared_memory)


def project(
    matrices: Sequence[Tensor],
    packed: Tensor,
    start: int,
    rank: int,
    scales: Sequence[float],
    shared_memory: int,
    runtime: Runtime = EAGER,
) -> Tensor:
    rows, adapters = matrices[0].shape[0], len(scales)
    ranks = _ranks_at_once(matrices, adapters, rank)
    tile = choose_project_tile(ranks, packed.dtype, shared_memory)
    out = runtime.empty((adapters, rows, rank), packed.dtype, packed.device)
    arguments = {"out": out, **slots("x", matrices), "packed": packed, "M": rows, "START": start}
    arguments |= slots("N", _widths(matrices)) | slots("SCALE", [float(scale) for scale in scales])
    arguments.update(ADAPTERS=adapters, RANK=rank, RANKS=ranks, ROWS=tile.rows, COLUMNS=tile.columns)
    grid = ceil_div(rows, tile.rows) * ceil_div(adapters * rank, ranks)
    runtime.launch(fp8pass_project, grid, tile.warps, {**arguments, "STAGES": tile.stages})
    return out


def adapter_grads_reference(
    inputs: Sequence[Tensor],
    grads: Sequence[Tensor],
    projected: Tensor,
    d_projected: Tensor,
    rank: int,
    dtype: torch.dtype,
    shared_memory: int,
) -> Tensor:
    """Return each A's gradient, `d_projected[i].T @ inputs[i]`, then each B's, `grads[i].T @ projected[i]`.

    There is an input for each adapter, or one for all. The results lie end to end, each with the true `rank`.
    """
    inputs = list(inputs) * (len(grads) // len(inputs))
    downs = [d[:, :rank].float().t() @ x.float() for d, x in zip(d_projected, inputs, strict=True)]
    ups = [g.float().t() @ t[:, :rank].float() for g, t in zip(grads, projected, strict=True)]
    return torch.cat([matrix.flatten() for matrix in (*downs, *ups)]).to(dtype)


@jit
def sum_over_tokens(
    columns: tl.tensor,
    real_columns: tl.tensor,
    width: tl.tensor,
    ranks: tl.tensor,
    real_ranks: tl.tensor,
    M: tl.tensor,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Return `matrix.T @ projection`. `columns` and `ranks` point into the first rows of the two."""
    total = tl.zeros((columns.shape[0], ranks.shape[1]), tl.float32)
    for step in tl.range(0, tl.cdiv(M, ROWS), num_stages=STAGES):
        row = step * ROWS + tl.arange(0, ROWS).to(tl.int64)
        values = tl.load(columns + row[None, :] * width, mask=real_columns & (row[None, :] < M), other=0.0)
        projected = tl.load(ranks + row[:, None] * RANK, mask=real_ranks & (row[:, None] < M), other=0.0)
        total = tl.dot(values.to(projected.dtype), projected, total, input_precision="tf32x3")
    return total


@jit
def fp8pass_adapter_grads(
    out: tl.tensor,
    x0: tl.tensor,
    x1: tl.tensor,
    x2: tl.tensor,
    x3: tl.tensor,
    g0: tl.tensor,
    g1: tl.tensor,
    g2: tl.tensor,
    g3: tl.tensor,
    projected: tl.tensor,
    d_projected: tl.tensor,
    M: tl.tensor,
    K: tl.tensor,
    N0: tl.tensor,
    N1: tl.tensor,
    N2: tl.tensor,
    N3: tl.tensor,
    ADAPTERS: tl.constexpr,
    TRUE_RANK: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    tile, across = tl.program_id(0), tl.cdiv(K, COLUMNS)
    down_tiles = tl.cdiv(ADAPTERS * RANK, RANKS) * across
    if tile < down_tiles:
        first, k = tile // across * RANKS, tile % across * COLUMNS + tl.arange(0, COLUMNS)[:, None]
        adapter = ((first + tl.arange(0, RANKS)[None, :]) // RANK).to(tl.int64)
        r = tl.arange(0, RANKS)[None, :] % RANK
        x, d_t = pick(first // RANK, x0, x1, x2, x3) + k, d_projected + adapter * M * RANK + r
        d_a = sum_over_tokens(x, k < K, K, d_t, adapter < ADAPTERS, M, RANK, ROWS, STAGES).to(out.dtype.element_ty)
        tl.store(out + (adapter * TRUE_RANK + r) * K + k, d_a, mask=(k < K) & (r < TRUE_RANK) & (adapter < ADAPTERS))
    else:
        index, width, before, left = find_columns(tile - down_tiles, N0, N1, N2, N3, COLUMNS)
        n, rank = left + tl.arange(0, COLUMNS)[:, None], tl.arange(0, RANK)[None, :]
        g, t = pick(index, g0, g1, g2, g3) + n, projected + index.to(tl.int64) * M * RANK + rank
        d_b = sum_over_tokens(g, n < width, width, t, rank < RANK, M, RANK, ROWS, STAGES).to(out.dtype.element_ty)
        tl.store(out + (ADAPTERS * K + before + n) * TRUE_RANK + rank, d_b, mask=(n < width) & (rank < TRUE_RANK))


def choose_grads_tile(ranks: int, dtype: torch.dtype, width: int, shared_memory: int) -> LowRankTile:
    """Wide tiles read the projections less often, but need a total `width` that gives the card enough programs."""
    columns = 128 if width >= 10_000 else 64
    return _fitted(
        LowRankTile(128 // dtype.itemsize, columns, 4, 512 // columns), (columns + ranks) * 128, shared_memory
    )


def grads_size(inputs: Sequence[Tensor], grads: Sequence[Tensor], rank: int) -> int:
    return rank * (len(grads) * _widths(inputs)[0] + sum(_widths(grads)))


def adapter_grads(
    inputs: Sequence[Tensor],
    grads: Sequence[Tensor],
    projected: Tensor,
    d_projected: Tensor,
    rank: int,
    dtype: torch.dtype,
    shared_memory: int,
    runtime: Runtime = EAGER,
) -> Tensor:
    adapters, padded, k, widths = len(grads), padded_rank(rank), _widths(inputs)[0], _widths(grads)
    ranks = _ranks_at_once(inputs, adapters, padded)
    tile = choose_grads_tile(ranks, projected.dtype, k + sum(widths), shared_memory)
    out = runtime.empty((grads_size(inputs, grads, rank),), dtype, projected.device)
    arguments = {
        "out": out,
        **slots("x", inputs),
        **slots("g", grads),
        "projected": projected,
        "d_projected": d_projected,
    }
    arguments |= {"M": projected.shape[1], "K": k, **slots("N", widths, 0), "ADAPTERS": adapters, "TRUE_RANK": rank}
    arguments.update(RANK=padded, RANKS=ranks, ROWS=tile.rows, COLUMNS=tile.columns, STAGES=tile.stages)
    grid = sum(ceil_div(width, tile.columns) for width in [k] * ceil_div(adapters * padded, ranks) + widths)
    runtime.launch(fp8pass_adapter_grads, grid, tile.warps, arguments)
    return out
