"""Transposes in e4m3, since FP8 tensor cores want the summed axis contiguous: of weights, and of tiles of tokens."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8pass.kernels._scaling import cast_reference, inf_to_nan
from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.launch import EAGER, Runtime, ceil_div

_E4M3 = torch.float8_e4m3fn
# Rows, columns and warps; and columns and warps. On an H100 the tiles around these are within 5%.
_STACK_TILE, _TOKENS_TILE = (64, 128, 4), (128, 4)


def transpose_stack_reference(
    stack: Tensor,  # (experts, rows, columns)
    factor: Tensor | None,  # (experts, 1) or (experts, columns); None for a stack that is already e4m3
) -> Tensor:
    cast = stack if factor is None else cast_reference(stack.float() * factor[:, None], _E4M3)
    return cast.mT.clone(memory_format=torch.contiguous_format)


@jit
def fp8pass_transpose_stack(
    out: tl.tensor,
    stack: tl.tensor,
    factor: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    FACTORS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    down: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    expert = (tl.program_id(0) // (down * across)).to(tl.int64)
    row = (tl.program_id(0) // across % down * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (row < HEIGHT) & (column < WIDTH)
    value = tl.load(stack + expert * HEIGHT * WIDTH + (row * WIDTH + column), mask=inside)
    if FACTORS == 1:
        value = inf_to_nan(value.to(tl.float32) * tl.load(factor + expert))
    elif FACTORS > 1:
        value = inf_to_nan(value.to(tl.float32) * tl.load(factor + expert * WIDTH + column, mask=column < WIDTH))
    tl.store(out + expert * HEIGHT * WIDTH + (column * HEIGHT + row), value.to(tl.float8e4nv), mask=inside)


def transpose_stack(stack: Tensor, factor: Tensor | None, runtime: Runtime = EAGER) -> Tensor:
    """Return each expert's `(matrix * factor).T`. The operands are contiguous."""
    (experts, height, width), (rows, columns, warps) = map(int, stack.shape), _STACK_TILE
    out = runtime.empty((experts, width, height), _E4M3, stack.device)
    arguments = {"out": out, "stack": stack, "factor": stack if factor is None else factor}
    arguments |= {"HEIGHT": height, "WIDTH": width, "FACTORS": 0 if factor is None else int(factor.shape[1])}
    grid = experts * ceil_div(height, rows) * ceil_div(width, columns)
    runtime.launch(fp8pass_transpose_stack, grid, warps, arguments | {"ROWS": rows, "COLUMNS": columns})
    return out


def transpose_tiles_reference(
    x: Tensor,  # (tokens, width) if `chosen`, otherwise (rows, width); e4m3
    factor: Tensor,  # (tiles, height): powers of two, up to 1
    pairs: Tensor,
    chosen: int,
) -> Tensor:
    values = F.pad(x.float(), (0, 0, 0, 1))[pairs // chosen] if chosen else x.float().unflatten(0, pairs.shape)
    values = torch.where(pairs[..., None] >= 0, values * factor[..., None], 0.0)
    return cast_reference(values, _E4M3).mT.contiguous().flatten(0, 1)


@jit
def fp8pass_transpose_tiles(
    out: tl.tensor,
    x: tl.tensor,
    factor: tl.tensor,
    pairs: tl.tensor,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tile, lane = (tl.program_id(0) // across).to(tl.int64), tl.arange(0, HEIGHT)[:, None]
    column = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    row = tile * HEIGHT + lane
    pair = tl.load(pairs + row)
    if tl.load(pairs + tile * HEIGHT) >= 0:
        source = (pair // CHOSEN).to(tl.int64) if CHOSEN > 0 else row
        value = tl.load(x + source * WIDTH + column, mask=(pair >= 0) & (column < WIDTH), other=0.0)
        # fp16 converts to and from e4m3 in one instruction, and holds every product that e4m3 does not round to zero.
        value = value.to(tl.float16) * tl.load(factor + row).to(tl.float16)
        tl.store(out + tile * WIDTH * HEIGHT + (column * HEIGHT + lane), value.to(tl.float8e4nv), mask=column < WIDTH)


def transpose_tiles(x: Tensor, factor: Tensor, pairs: Tensor, chosen: int, runtime: Runtime = EAGER) -> Tensor:
    """Return `(rows * factor).T` for one tile below the other. Padding becomes zeros; spare tiles are not written."""
    tiles, height, width, (columns, warps) = pairs.shape[0], int(pairs.shape[1]), int(x.shape[1]), _TOKENS_TILE
    out = runtime.empty((tiles * width, height), _E4M3, x.device)
    arguments = {"out": out, "x": x, "factor": factor, "pairs": pairs}
    arguments |= {"CHOSEN": chosen, "WIDTH": width, "HEIGHT": height, "COLUMNS": columns}
    runtime.launch(fp8pass_transpose_tiles, tiles * ceil_div(width, columns), warps, arguments)
    return out
