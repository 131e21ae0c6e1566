"""Row-wise FP8 matmuls of one input, in one launch, that add low-rank products to their results before storing them.

A LoRA layer's output is X @ W.T + T @ B.T, and its input gradient is G @ W + dT @ A. Added afterwards, the second term
would read and write the whole result again.

The kernel takes plain pointers. TMA descriptors make it a few percent faster, but torch 2.11's static launcher refuses
them, and a LoRA step is sooner limited by the host than by the GPU.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8pass._torch.tensors import statically_known_true
from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.launch import EAGER, Runtime
from fp8pass.kernels.low_rank import find_columns, pick, slots
from fp8pass.kernels.matmul.configs import MatmulConfig, count_tiles

_BAND = 8  # this many tiles of rows run together, so that they share the weights in L2


class Weight(NamedTuple):
    data: Tensor  # (N, K), FP8
    scale: Any  # (N, 1) or (1, 1); None for all of a launch's weights or for none
    bias: Tensor | None  # (N,) or None


def _as_float(data: Tensor) -> Tensor:
    """The same as `data.float()`, which on the CPU takes longer than the matmul does."""
    values = torch.arange(256, dtype=torch.uint8, device=data.device).view(data.dtype).float()
    return values.index_select(0, data.view(torch.uint8).flatten().int()).view(data.shape)


def adapted_matmul_reference(
    a: Tensor,  # (M, K), FP8
    a_scale: Tensor,  # (M, 1) or (1, 1)
    weights: Sequence[Weight],
    projected: Tensor,  # (adapters, M, rank), where the rank is a power of two from 16
    packed: Tensor,
    start: int,
    dtype: torch.dtype,
    tile: MatmulConfig | None = None,
) -> list[Tensor]:
    """Return `a @ weight.T + bias + sum(projected[i] @ P_i)` for each weight.

    The adapters are dealt out to the weights in equal runs. Their Ps, each (rank, N), follow from `packed[start]`.
    """
    results = []
    for (data, scale, bias), terms in zip(weights, projected.float().chunk(len(weights)), strict=True):
        wide = packed[start : (start := start + len(terms) * terms.shape[2] * len(data))].view(
            len(terms), -1, len(data)
        )
        result = _as_float(a) @ _as_float(data).t() * a_scale
        result = result if scale is None else result * scale.t()
        result = result if bias is None else result + bias.float()
        results.append((result + torch.einsum("amr,arn->mn", terms, wide.float())).to(dtype))
    return results


@jit
def fp8pass_adapted_matmul(
    out0: tl.tensor,
    out1: tl.tensor,
    out2: tl.tensor,
    out3: tl.tensor,
    a: tl.tensor,
    a_scale: tl.tensor,
    b0: tl.tensor,
    b1: tl.tensor,
    b2: tl.tensor,
    b3: tl.tensor,
    scale0: tl.tensor,
    scale1: tl.tensor,
    scale2: tl.tensor,
    scale3: tl.tensor,
    bias0: tl.tensor,
    bias1: tl.tensor,
    bias2: tl.tensor,
    bias3: tl.tensor,
    projected: tl.tensor,
    packed: tl.tensor,
    start: tl.tensor,
    M: tl.tensor,
    N0: tl.tensor,
    N1: tl.tensor,
    N2: tl.tensor,
    N3: tl.tensor,
    K: tl.constexpr,  # if the loop might not run, ptxas waits for each tensor-core instruction, and loses a quarter
    A_STEP: tl.constexpr,
    B_STEP: tl.constexpr,
    HAS_SCALES: tl.constexpr,
    BIASES: tl.constexpr,
    TERMS: tl.constexpr,
    RANK: tl.constexpr,
    RANK_STEP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BAND: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    down = tl.cdiv(M, ROWS).to(tl.int32)
    in_band = tl.num_programs(0) // down * BAND
    band, tile = tl.program_id(0) // in_band * BAND, tl.program_id(0) % in_band
    height = tl.minimum(down - band, BAND)
    top = (band + tile % height).to(tl.int64) * ROWS
    index, N, before, left = find_columns(tile // height, N0, N1, N2, N3, COLUMNS)

    # Rows and columns past the edge read the last one again, which is cheaper than a mask in the loop.
    row, column, k = tl.arange(0, ROWS), left + tl.arange(0, COLUMNS), tl.arange(0, BLOCK_K)
    held_row = tl.minimum(row, (M - 1 - top).to(tl.int32))
    held_column = tl.minimum(tl.arange(0, COLUMNS), N - 1 - left)
    x = a + top * K + (held_row[:, None] * K + k[None, :])
    w = pick(index, b0, b1, b2, b3) + left.to(tl.int64) * K + (held_column[None, :] * K + k[:, None])
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in tl.range(0, K, BLOCK_K, num_stages=STAGES):
        if K % BLOCK_K == 0:
            total = tl.dot(tl.load(x), tl.load(w), total)
        else:
            inside = k < K - done
            values = tl.load(x, mask=inside[None, :], other=0.0)
            total = tl.dot(values, tl.load(w, mask=inside[:, None], other=0.0), total)
        x += BLOCK_K
        w += BLOCK_K

    total *= tl.load(a_scale + (top + held_row) * A_STEP)[:, None]
    if HAS_SCALES:
        total *= tl.load(pick(index, scale0, scale1, scale2, scale3) + column * B_STEP, mask=column < N)[None, :]
    if BIASES:  # one bit for each weight that has a bias
        biased = column < N * pick(index, BIASES & 1, BIASES >> 1 & 1, BIASES >> 2 & 1, BIASES >> 3)
        bias = tl.load(pick(index, bias0, bias1, bias2, bias3) + column, mask=biased, other=0.0)
        total += bias.to(tl.float32)[None, :]
    rank, wide = tl.arange(0, RANK_STEP), packed + start + before * (TERMS * RANK) + column[None, :]
    for first in tl.static_range(0, TERMS * RANK, RANK_STEP):
        terms = projected + ((index * TERMS + first // RANK).to(tl.int64) * M + top) * RANK + first % RANK
        t = tl.load(terms + (held_row[:, None] * RANK + rank[None, :]))
        u = tl.load(wide + (first + rank[:, None]) * N, mask=column[None, :] < N, other=0.0)
        total = tl.dot(t, u, total, input_precision="tf32")
    out = pick(index, out0, out1, out2, out3) + top * N + (row[:, None] * N + column[None, :])
    tl.store(out, total.to(out0.dtype.element_ty), mask=(top + row[:, None] < M) & (column[None, :] < N))


def adapted_matmul(
    a: Tensor,
    a_scale: Tensor,
    weights: Sequence[Weight],
    projected: Tensor,
    packed: Tensor,
    start: int,
    dtype: torch.dtype,
    runtime: Runtime = EAGER,
    *,
    tile: MatmulConfig,
) -> list[Tensor]:
    """Launch the matmul. Every operand is contiguous, and every width is a multiple of 16."""
    rows, k, rank = a.shape[0], int(a.shape[1]), int(projected.shape[2])
    data, scales, biases = zip(*weights, strict=True)
    widths = [int(matrix.shape[0]) for matrix in data]
    results = [runtime.empty((rows, width), dtype, a.device) for width in widths]
    unread = next((bias for bias in biases if bias is not None), a_scale)
    arguments = {
        **slots("out", results),
        "a": a,
        "a_scale": a_scale,
        **slots("b", data, a),
        **slots("scale", [] if scales[0] is None else scales, a_scale),
        **slots("bias", [unread if bias is None else bias for bias in biases], unread),
        "projected": projected,
        "packed": packed,
        "start": start,
        "M": rows,
        **slots("N", widths, 0),
        "K": k,
        "A_STEP": int(not statically_known_true(a_scale.shape[0] == 1)),
        "B_STEP": int(scales[0] is not None and int(scales[0].shape[0]) > 1),
        "HAS_SCALES": scales[0] is not None,
        "BIASES": sum(1 << index for index, bias in enumerate(biases) if bias is not None),
        "TERMS": int(projected.shape[0]) // len(weights),
        "RANK": rank,
        "RANK_STEP": min(rank, 128 // packed.dtype.itemsize),
        "ROWS": tile.tokens,
        "COLUMNS": tile.outputs,
        "BAND": _BAND,
        "BLOCK_K": tile.block_k,
        "STAGES": tile.stages,
    }
    runtime.launch(fp8pass_adapted_matmul, count_tiles(tile, rows, widths), tile.warps, arguments)
    return results
