"""The operands of the experts' weight gradients, which each sum over one expert's tokens.

A grouped matmul wants every group to start on a 16-byte boundary of the summed axis, and some builds refuse an empty
one. So each expert's tokens are laid out in whole blocks, at least one, filled up with zeros. There is room for the
worst case, and the host never learns the counts. Token scales are folded in as in wgrad_scales.py, expert by expert.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from fp8pass.kernels._scaling import cast_reference, inf_to_nan, power_of_two
from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.launch import EAGER, Runtime, ceil_div, next_power_of_two
from fp8pass.kernels.wgrad_scales import balance_reference, largest_product, store_factors

TOKEN_BLOCK = 128  # the matmul sums over this many tokens a step, so a smaller block would save it nothing
_LANES, _PLAN_WARPS = 2048, 8
_TILE_ROWS, _TILE_COLUMNS, _TILE_WARPS = 64, 128, 4  # as in transpose_cast.py


def plan_specs(rows: Any, experts: int, g_width: int, x_width: int) -> list[tuple[tuple[Any, ...], torch.dtype]]:
    """What a plan holds: the row factors of G and X, the scales of their transposes for each expert, the first and
    the end row of each block, and where each expert's blocks end. Rows past the last offset are in no block.
    """
    floats = [(rows, 1), (rows, 1), (experts, g_width), (experts, x_width)]
    integers = [(rows // TOKEN_BLOCK + experts, 2), (experts,)]
    return [*((shape, torch.float32) for shape in floats), *((shape, torch.int32) for shape in integers)]


def plan_groups_reference(
    g_scale: Tensor, x_scale: Tensor, offsets: Tensor, g_width: int, x_width: int
) -> list[Tensor]:
    specs = plan_specs(len(g_scale), len(offsets), g_width, x_width)
    results = [g_scale.new_zeros(shape, dtype=dtype) for shape, dtype in specs]
    g_factor, x_factor, first, second, spans, ends = results
    block = 0
    for expert, (start, end) in enumerate(itertools.pairwise([0, *offsets.tolist()])):
        balanced = balance_reference(g_scale[start:end], x_scale[start:end])
        g_factor[start:end], x_factor[start:end], first[expert], second[expert] = balanced
        for top in range(start, max(end, start + 1), TOKEN_BLOCK):
            spans[block, 0], spans[block, 1] = top, end
            block += 1
        ends[expert] = block * TOKEN_BLOCK
    return results


@jit
def fp8pass_plan_groups(
    g_scale: tl.tensor,
    x_scale: tl.tensor,
    offsets: tl.tensor,
    g_factor: tl.tensor,
    x_factor: tl.tensor,
    first_half: tl.tensor,
    second_half: tl.tensor,
    spans: tl.tensor,
    ends: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    G_WIDTH: tl.constexpr,
    X_WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    expert, lane, other = tl.program_id(0), tl.arange(0, LANES), tl.arange(0, EXPERTS)
    stops = tl.minimum(tl.load(offsets + other, mask=other <= expert, other=0), rows).to(tl.int32)
    starts = tl.maximum(tl.load(offsets + other - 1, mask=(other > 0) & (other <= expert), other=0), 0)
    sizes = tl.maximum((stops - starts + TOKEN_BLOCK - 1) // TOKEN_BLOCK, 1)
    start, end = tl.sum(tl.where(other == expert, starts, 0), 0), tl.sum(tl.where(other == expert, stops, 0), 0)
    first_block = tl.sum(tl.where(other < expert, sizes, 0), 0)
    end_block = tl.sum(tl.where(other <= expert, sizes, 0), 0)
    tl.store(ends + expert, end_block * TOKEN_BLOCK)
    last = tl.minimum(tl.where(expert == tl.num_programs(0) - 1, blocks, end_block), blocks).to(tl.int32)
    for at in range(first_block, last, LANES):  # the last expert marks the spare blocks as empty
        block = at + lane
        used = block < end_block
        tl.store(spans + 2 * block, tl.where(used, start + (block - first_block) * TOKEN_BLOCK, 0), mask=block < last)
        tl.store(spans + 2 * block + 1, tl.where(used, end, 0), mask=block < last)

    top = largest_product(g_scale, x_scale, 1, 1, start, end, lane)
    for at in range(start, end, LANES):
        store_factors(g_scale, x_scale, 1, 1, g_factor, x_factor, at + lane, end, top)
    for at in range(0, G_WIDTH, LANES):
        tl.store(first_half + expert * G_WIDTH + at + lane, power_of_two(top >> 1), mask=at + lane < G_WIDTH)
    for at in range(0, X_WIDTH, LANES):
        tl.store(second_half + expert * X_WIDTH + at + lane, power_of_two(top - (top >> 1)), mask=at + lane < X_WIDTH)


def plan_groups(
    g_scale: Any, x_scale: Any, offsets: Any, g_width: int, x_width: int, runtime: Runtime = EAGER
) -> list[Any]:
    """Takes contiguous tensors. `offsets` holds the row at which each expert's tokens end."""
    rows, experts = g_scale.shape[0], int(offsets.shape[0])
    results = [runtime.empty(*spec, g_scale.device) for spec in plan_specs(rows, experts, g_width, x_width)]
    arguments = {
        "g_scale": g_scale,
        "x_scale": x_scale,
        "offsets": offsets,
        **dict(zip(("g_factor", "x_factor", "first_half", "second_half", "spans", "ends"), results, strict=True)),
        "rows": rows,
        "blocks": results[4].shape[0],
        "G_WIDTH": g_width,
        "X_WIDTH": x_width,
        "EXPERTS": next_power_of_two(max(experts, 2)),
        "TOKEN_BLOCK": TOKEN_BLOCK,
        "LANES": _LANES,
    }
    runtime.launch(fp8pass_plan_groups, experts, _PLAN_WARPS, arguments)
    return results


def transpose_groups_reference(x: Tensor, factor: Tensor, spans: Tensor) -> Tensor:
    values = x.new_zeros((len(spans), TOKEN_BLOCK, x.shape[1]), dtype=torch.float32)
    for block, (start, end) in zip(values, spans.tolist(), strict=True):
        rows = slice(start, min(end, start + TOKEN_BLOCK))
        block[: len(x[rows])] = x[rows].float() * factor[rows]
    return cast_reference(values.flatten(0, 1), torch.float8_e4m3fn).t().contiguous()


@jit
def fp8pass_transpose_groups(
    x: tl.tensor,
    factor: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    blocks: tl.tensor,
    WIDTH: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    top = (tl.program_id(0) // across).to(tl.int64) * ROWS
    span, lane = spans + top // TOKEN_BLOCK * 2, tl.arange(0, ROWS)[:, None]
    row = tl.load(span) + top % TOKEN_BLOCK + lane
    live = row < tl.load(span + 1)
    columns = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    value = tl.load(x + row * WIDTH + columns, mask=live & (columns < WIDTH)).to(tl.float32)
    value = tl.where(live, value * tl.load(factor + row, mask=live), 0.0)
    address = out + columns.to(tl.int64) * blocks * TOKEN_BLOCK + top + lane
    tl.store(address, inf_to_nan(value).to(tl.float8e4nv), mask=columns < WIDTH)


def transpose_groups(x: Any, factor: Any, spans: Any, runtime: Runtime = EAGER) -> Any:
    """`(x * factor).T` in e4m3, block by block. Takes contiguous tensors."""
    blocks, width = spans.shape[0], int(x.shape[1])
    out = runtime.empty((width, blocks * TOKEN_BLOCK), torch.float8_e4m3fn, x.device)
    arguments = {"x": x, "factor": factor, "spans": spans, "out": out, "blocks": blocks}
    arguments |= {"WIDTH": width, "TOKEN_BLOCK": TOKEN_BLOCK, "ROWS": _TILE_ROWS, "COLUMNS": _TILE_COLUMNS}
    grid = blocks * (TOKEN_BLOCK // _TILE_ROWS) * ceil_div(width, _TILE_COLUMNS)
    runtime.launch(fp8pass_transpose_groups, grid, _TILE_WARPS, arguments)
    return out
