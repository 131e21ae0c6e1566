"""Sort tokens by expert on the device, into tiles that the matmuls take whole.

A pair is one token with one of its chosen experts, numbered as in the flattened (tokens, chosen) matrix of choices.
Each expert's pairs get consecutive rows, in their own order, and are padded up to a whole number of tiles. Every buffer
has room for the worst case, so the host never learns the counts. A choice past the last expert, which is how expert
parallelism marks another rank's, gets no row. A negative choice goes to the first expert, as it does in a model that
sorts its choices and searches them for offsets, or that clamps them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8pass._torch.tensors import Size, statically_known_true
from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.launch import EAGER, Runtime, ceil_div, next_power_of_two

MOST_EXPERTS = 1024
_STEP, _SHORT_STEP = 1024, 128  # the pairs that a program sorts at once
_MOST_PROGRAMS, _WARPS, _COMBINED_COLUMNS = 128, 4, 1024


class RowLayout(NamedTuple):
    """Where each pair's row lies among the tiles, and which expert each tile belongs to. All four are int32."""

    rows: Tensor  # (pairs,): each pair's row, or -1
    pairs: Tensor  # (tiles, height): each row's pair, or -1
    owners: Tensor  # (tiles,): each tile's expert; the last expert for a spare tile
    ends: Tensor  # (experts,): where each expert's tiles end


def layout_shapes(pairs: Any, experts: int, height: int) -> list[tuple[Any, ...]]:
    tiles = pairs // height + (pairs if statically_known_true(pairs < experts) else experts)
    return [(pairs,), (tiles, height), (tiles,), (experts,)]


def route_reference(choices: Tensor, experts: int, height: int) -> list[Tensor]:
    shapes = layout_shapes(len(choices), experts, height)
    rows, pairs, owners, ends = (choices.new_full(shape, -1, dtype=torch.int32) for shape in shapes)
    owners.fill_(experts - 1)
    tile = 0
    for expert in range(experts):
        (taken,) = (choices.clamp(min=0) == expert).nonzero(as_tuple=True)
        places = tile * height + torch.arange(len(taken), device=choices.device)
        rows[taken], pairs.view(-1)[places] = places.int(), taken.int()
        start, tile = tile, tile + ceil_div(len(taken), height)
        owners[start:tile], ends[expert] = expert, tile
    return [rows, pairs, owners, ends]


@jit
def _checked(choice: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """Return each pair's expert, or EXPERTS, which sorts last, for a pair that has none.

    The caller loads the choices. If a helper took their pointer and its result went into a store's address, Inductor
    would count them as written, and would not record a graph that has them as an input.
    """
    return tl.minimum(tl.maximum(choice, 0), EXPERTS).to(tl.int32)


@jit
def _count(choice: tl.tensor, EXPERTS: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    return tl.histogram(tl.minimum(choice, LANES - 1), LANES, choice < EXPERTS)


@jit
def _own_pairs(total: tl.tensor) -> tuple:
    share = tl.cdiv(total, tl.num_programs(0))
    start = (tl.program_id(0) * share).to(tl.int32)
    return start, tl.minimum(start + share, total).to(tl.int32)


@jit
def fp8pass_count_choices(
    counts: tl.tensor,
    choices: tl.tensor,
    total: tl.tensor,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    start, end = _own_pairs(total)
    found = tl.zeros((LANES,), tl.int32)
    for at in range(start, end, STEP):
        pair = at + tl.arange(0, STEP)
        found += _count(_checked(tl.load(choices + pair, pair < end, EXPERTS), EXPERTS), EXPERTS, LANES)
    tl.store(counts + tl.program_id(0) * LANES + tl.arange(0, LANES), found)


@jit
def fp8pass_route(
    rows: tl.tensor,
    pairs: tl.tensor,
    owners: tl.tensor,
    ends: tl.tensor,
    choices: tl.tensor,
    counts: tl.tensor,
    total: tl.tensor,
    tiles: tl.tensor,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
    STEP: tl.constexpr,
    HEIGHT: tl.constexpr,
    ALONE: tl.constexpr,
) -> None:
    program, programs, expert, step = tl.program_id(0), tl.num_programs(0), tl.arange(0, LANES), tl.arange(0, STEP)
    start, end = _own_pairs(total)
    sizes, earlier = tl.zeros((LANES,), tl.int32), tl.zeros((LANES,), tl.int32)
    if ALONE:
        sizes = _count(_checked(tl.load(choices + step, step < end, EXPERTS), EXPERTS), EXPERTS, LANES)
    else:
        for first in range(0, programs, 32):
            other = (first + tl.arange(0, 32))[:, None]
            counted = tl.load(counts + other * LANES + expert[None, :], mask=other < programs, other=0)
            sizes += tl.sum(counted, 0)
            earlier += tl.sum(tl.where(other < program, counted, 0), 0)
    spans = (sizes + HEIGHT - 1) // HEIGHT
    stops = tl.cumsum(spans, 0)
    tops = (stops - spans) * HEIGHT
    tl.store(ends + expert, stops, mask=(expert < EXPERTS) & (program == 0))

    free = tops + earlier
    for at in range(start, end, STEP):
        choice = _checked(tl.load(choices + at + step, at + step < end, EXPERTS), EXPERTS)
        found, keys = _count(choice, EXPERTS, LANES), tl.sort(choice * STEP + step)
        owner, pair = keys // STEP, at + keys % STEP
        row = step + tl.gather(free - tl.cumsum(found, 0) + found, tl.minimum(owner, LANES - 1), 0)
        tl.store(rows + pair, tl.where(owner < EXPERTS, row, -1), mask=pair < end)
        tl.store(pairs + row, pair, mask=owner < EXPERTS)
        tl.store(owners + row // HEIGHT, owner, mask=(owner < EXPERTS) & (row % HEIGHT == 0))
        free += found

    for extra in range(program, HEIGHT, programs):  # the padding, and then the spare tiles
        tl.store(pairs + tops + sizes + extra, -1, mask=sizes + extra < spans * HEIGHT)
    for at in range(tl.max(stops, 0) * HEIGHT + program * STEP, tiles * HEIGHT, programs * STEP):
        spare = at + step
        tl.store(pairs + spare, -1, mask=spare < tiles * HEIGHT)
        tl.store(owners + spare // HEIGHT, EXPERTS - 1, mask=(spare < tiles * HEIGHT) & (spare % HEIGHT == 0))


def route(choices: Tensor, experts: int, height: int, runtime: Runtime = EAGER) -> list[Tensor]:
    """Return the fields of a RowLayout, for a contiguous vector of each pair's expert. It is a stable counting sort."""
    total, lanes = choices.shape[0], next_power_of_two(max(experts, 32))
    plan = [runtime.empty(shape, torch.int32, choices.device) for shape in layout_shapes(total, experts, height)]
    step = _SHORT_STEP if statically_known_true(total <= _SHORT_STEP) else _STEP
    shared = {"choices": choices, "total": total, "EXPERTS": experts, "LANES": lanes, "STEP": step}
    alone = statically_known_true(total <= step)
    programs: Size = 1
    counts = choices
    if not alone:
        programs = torch.sym_min(total // step + 1, _MOST_PROGRAMS)
        counts = runtime.empty((_MOST_PROGRAMS, lanes), torch.int32, choices.device)
        runtime.launch(fp8pass_count_choices, programs, _WARPS, {"counts": counts, **shared})
    arguments = {**dict(zip(RowLayout._fields, plan, strict=True)), **shared, "counts": counts}
    arguments |= {"tiles": plan[2].shape[0], "HEIGHT": height, "ALONE": alone}
    runtime.launch(fp8pass_route, programs, _WARPS, arguments)
    return plan


def combine_reference(y: Tensor, rows: Tensor, weights: Tensor | None, chosen: int, dtype: torch.dtype) -> Tensor:
    terms = y[rows.clamp(min=0)].float()
    terms = terms if weights is None else terms * weights.view(-1, 1).float()
    return torch.where(rows[:, None] >= 0, terms, 0.0).unflatten(0, (-1, chosen)).sum(1).to(dtype)


@jit
def fp8pass_combine(
    out: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    WEIGHTED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    token = (tl.program_id(0) // across).to(tl.int64)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for choice in tl.static_range(CHOSEN):
        row = tl.load(rows + token * CHOSEN + choice).to(tl.int64)
        term = tl.load(y + row * WIDTH + column, mask=(column < WIDTH) & (row >= 0), other=0.0).to(tl.float32)
        if WEIGHTED:
            term *= tl.where(row >= 0, tl.load(weights + token * CHOSEN + choice).to(tl.float32), 0.0)
        total += term
    tl.store(out + token * WIDTH + column, total.to(out.dtype.element_ty), mask=column < WIDTH)


def combine(
    y: Tensor,  # (rows, width)
    rows: Tensor,  # a RowLayout's
    weights: Tensor | None,  # one for each pair, or None
    chosen: int,  # the pairs of each token
    dtype: torch.dtype,
    runtime: Runtime = EAGER,
) -> Tensor:
    """Add up each token's rows in fp32. It gathers where a scatter would need atomics, so the order is fixed."""
    tokens, width, columns = rows.shape[0] // chosen, int(y.shape[1]), _COMBINED_COLUMNS
    out = runtime.empty((tokens, width), dtype, y.device)
    arguments = {"out": out, "y": y, "rows": rows, "weights": y if weights is None else weights}
    arguments |= {"WIDTH": width, "CHOSEN": chosen, "WEIGHTED": weights is not None, "COLUMNS": columns}
    runtime.launch(fp8pass_combine, tokens * ceil_div(width, columns), _WARPS, arguments)
    return out
