"""Expand a weight that is stored in four or eight bits to e4m3 with a scale per row, as it lies or transposed.

A row's scale comes from a bound on its values, which its groups' scales give, so the data is read only once. The bound
may be a few times too high. That costs nothing, as e4m3 is equally precise over fourteen powers of two.

Every tensor is contiguous, and both sizes of a weight are multiples of 16.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8pass.formats import ALIGNMENT, E4M3
from fp8pass.kernels import reference
from fp8pass.kernels._scaling import (
    cast_reference,
    magnitude,
    power_of_two,
    scale_and_inverse,
    scale_reference,
    top_exponent,
)
from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.codegen.batch import Batch
from fp8pass.kernels.codegen.emit import build_kernel
from fp8pass.kernels.launch import EAGER, Runtime, ceil_div, next_power_of_two
from fp8pass.kernels.matmul.codebooks import CODEBOOKS, look_up, look_up_ptx, look_up_reference
from fp8pass.kernels.matmul.stored import NESTED_GROUP, Storage, StoredWeight
from fp8pass.kernels.matmul.unpack import decode_bytes

_LARGEST_CODE = {"int8": 128.0, "int4": 8.0, **dict.fromkeys(CODEBOOKS, 1.0)}
# Rows, columns and warps. These are chosen from the sm_90 code, for wide accesses and at least three resident programs.
_TILE, _TRANSPOSED_TILE, _TRANSPOSED_CODEBOOK_TILE = (16, 256, 4), (64, 128, 8), (128, 128, 8)


def _group_scales_reference(weight: StoredWeight, storage: Storage) -> Tensor:
    scale = weight.scale.flatten()
    if weight.nested_table is not None:
        assert weight.nested_scale is not None and weight.nested_offset is not None
        nested_scale = weight.nested_scale.repeat_interleave(NESTED_GROUP)[: len(scale)]
        scale = weight.nested_table[scale.int()] * nested_scale + weight.nested_offset
    return scale.float().view(-1, storage.groups)


def row_scales_reference(weight: StoredWeight, storage: Storage) -> Tensor:
    bound = _group_scales_reference(weight, storage).abs() * _LARGEST_CODE[storage.format]
    bound = (bound if weight.offset is None else bound + weight.offset.abs()).amax(1, keepdim=True)
    return scale_reference(bound if weight.factors is None else bound * weight.factors.abs().amax().float(), E4M3.dtype)


def expand_reference(
    weights: Sequence[StoredWeight], scales: Sequence[Tensor], storage: Storage, transposed: bool
) -> list[Tensor]:
    results = []
    for weight, scale in zip(weights, scales, strict=True):
        data = weight.data.view(len(scale), -1)
        is_coded = storage.format in CODEBOOKS
        codes = look_up_reference(data, storage.format) if is_coded else reference.unpack(data, storage.width)
        offset = None if weight.offset is None else weight.offset / scale
        steps = _group_scales_reference(weight, storage) / scale
        values = reference.decode(codes, steps, offset, (1, storage.group or None))
        results.append(cast_reference(values if weight.factors is None else values * weight.factors, E4M3.dtype))
    if not transposed:
        return results
    return [torch.cat([result.view(torch.uint8) for result in results]).t().contiguous().view(E4M3.dtype)]


@jit
def _group_scales(
    index: tl.tensor,
    scale: tl.tensor,
    nested_table: tl.tensor,
    nested_scale: tl.tensor,
    nested_offset: tl.tensor,
    NESTED_GROUP: tl.constexpr,
) -> tl.tensor:
    found = tl.load(scale + index)
    if nested_table is not None:
        found = tl.load(nested_table + found.to(tl.int32)) * tl.load(nested_scale + index // NESTED_GROUP)
        found += tl.load(nested_offset)
    return found.to(tl.float32)


@jit
def _within(index: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Clamp the indices of a block. Where blocks fill the size they stay as they are, so that loads stay wide."""
    return index if SIZE % BLOCK == 0 else tl.minimum(index, SIZE - 1)


@jit
def bound_rows(
    program: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    factors: tl.tensor,
    nested_table: tl.tensor,
    nested_scale: tl.tensor,
    nested_offset: tl.tensor,
    NESTED_GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    LARGEST_CODE: tl.constexpr,
    TOP: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = program.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    bounds = tl.zeros((ROWS, BLOCK), tl.int32)
    for start in range(0, GROUPS, BLOCK):
        index = row[:, None] * GROUPS + _within(start + tl.arange(0, BLOCK), GROUPS, BLOCK)[None, :]
        bound = tl.abs(_group_scales(index, scale, nested_table, nested_scale, nested_offset, NESTED_GROUP))
        bound *= LARGEST_CODE
        if offset is not None:
            bound += tl.abs(tl.load(offset + index).to(tl.float32))
        bounds = tl.maximum(bounds, magnitude(bound))
    amax = tl.max(bounds, 1)
    if factors is not None:
        largest = tl.zeros((4096,), tl.int32)
        for start in range(0, WIDTH, 4096):
            k = start + tl.arange(0, 4096)
            largest = tl.maximum(largest, magnitude(tl.load(factors + k, mask=k < WIDTH, other=0.0).to(tl.float32)))
        amax = magnitude(amax.to(tl.float32, bitcast=True) * tl.max(largest, 0).to(tl.float32, bitcast=True))
    tl.store(out + row, scale_and_inverse(amax, TOP)[0])


@jit
def _spread(values: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    """Repeat each group's value for its columns."""
    repeated = tl.broadcast_to(values[:, :, None], (values.shape[0], values.shape[1], BLOCK_K // values.shape[1]))
    return tl.reshape(repeated, (values.shape[0], BLOCK_K))


@jit
def expand_tile(
    program: tl.tensor,
    out: tl.tensor,
    row_scale: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    factors: tl.tensor,
    nested_table: tl.tensor,
    nested_scale: tl.tensor,
    nested_offset: tl.tensor,
    NESTED_GROUP: tl.constexpr,
    FORMAT: tl.constexpr,
    LOOK_UP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    START: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = (WIDTH + BLOCK_K - 1) // BLOCK_K
    GROUPS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    PER_TILE: tl.constexpr = (BLOCK_K + GROUP - 1) // GROUP
    PER_BYTE: tl.constexpr = 1 if FORMAT == "int8" else 2
    step = program % STEPS
    row = ((program // STEPS).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    n, k = _within(row, OUTPUTS, ROWS), (step * BLOCK_K + tl.arange(0, BLOCK_K))[None, :]
    # A thread stores 16 values at once. If it loads the bytes of those same values, no thread passes any to another.
    byte = tl.max_contiguous(step * (BLOCK_K // PER_BYTE) + tl.arange(0, BLOCK_K // PER_BYTE), 16 // PER_BYTE)[None, :]
    index = n * GROUPS + _within(step * BLOCK_K // GROUP + tl.arange(0, PER_TILE), GROUPS, PER_TILE)[None, :]

    # Every load is issued before the first result is needed.
    raw = tl.load(data + n * (WIDTH // PER_BYTE) + byte, mask=byte < WIDTH // PER_BYTE, other=0)
    divisor = tl.load(row_scale + n)
    if offset is not None:
        offsets = tl.load(offset + index).to(tl.float32)
    if factors is not None:
        multipliers = tl.load(factors + k, mask=k < WIDTH, other=0.0).to(tl.float32)
    steps = _group_scales(index, scale, nested_table, nested_scale, nested_offset, NESTED_GROUP)

    inverse = power_of_two(254 - (divisor.to(tl.int32, bitcast=True) >> 23))  # a row of NaN has that in its scale
    value = decode_bytes(raw, FORMAT, tl.float32, True) if LOOK_UP is None else look_up(raw, LOOK_UP)
    value *= _spread(steps * inverse, BLOCK_K)
    if offset is not None:
        value += _spread(offsets * inverse, BLOCK_K)
    if factors is not None:
        value *= multipliers
    address = out + START + row * ROW_STRIDE + k.to(tl.int64) * COLUMN_STRIDE
    tl.store(address, value.to(tl.float8e4nv), mask=(row < OUTPUTS) & (k < WIDTH))


@functools.cache
def _kernel(name: str, function: Any, parameters: tuple[str, ...], arguments: str) -> Any:
    call = f"{function.__name__}(tl.program_id(0), {arguments})"
    return build_kernel(name, parameters, [call], {function.__name__: function})


def _launch(runtime: Runtime, name: str, function: Any, grid: int, warps: int, tensors: dict, *constants: Any) -> None:
    """Launch a device function with its constants written into a kernel, which a Batch can merge with others."""
    given = {key: tensor for key, tensor in tensors.items() if tensor is not None}
    arguments = ", ".join([*(key if key in given else "None" for key in tensors), *map(repr, constants)])
    runtime.launch(_kernel(name, function, tuple(given), arguments), grid, warps, given)


def row_scales(weight: StoredWeight, storage: Storage, runtime: Runtime = EAGER) -> Tensor:
    """Return a column of powers of two, each of which brings a row of the weight within e4m3's range."""
    outputs, block = storage.count_outputs(weight.data), min(next_power_of_two(storage.groups), 64)
    out = runtime.empty((outputs, 1), torch.float32, weight.data.device)
    tensors = {"out": out, **weight._asdict()}
    del tensors["data"]
    sizes = (NESTED_GROUP, storage.width, storage.groups, _LARGEST_CODE[storage.format], top_exponent(E4M3.dtype))
    _launch(runtime, "fp8pass_row_scales", bound_rows, outputs // ALIGNMENT, 4, tensors, *sizes, ALIGNMENT, block)
    return out


def expand(
    weights: Sequence[StoredWeight],
    scales: Sequence[Tensor],
    storage: Storage,
    transposed: bool,
    runtime: Runtime = EAGER,
) -> list[Tensor]:
    """Return each weight over its row scales in e4m3, or one matrix of their transposes side by side, in one launch."""
    batch, device, start = Batch(runtime), weights[0].data.device, 0
    heights = [storage.count_outputs(weight.data) for weight in weights]
    results = [runtime.empty(shape, E4M3.dtype, device) for shape in storage.expanded_shapes(heights, transposed)]
    is_coded = storage.format in CODEBOOKS
    rows, block_k, warps = (_TRANSPOSED_CODEBOOK_TILE if is_coded else _TRANSPOSED_TILE) if transposed else _TILE
    decoding = (NESTED_GROUP, storage.format, look_up_ptx(storage.format) if is_coded else None)
    group = storage.group or max(next_power_of_two(storage.width), block_k)
    for index, (weight, scale, height) in enumerate(zip(weights, scales, heights, strict=True)):
        tensors = {"out": results[0 if transposed else index], "row_scale": scale, **weight._asdict()}
        place = (start, 1, sum(heights)) if transposed else (0, storage.width, 1)
        constants = (*decoding, height, storage.width, group, *place, rows, block_k)
        grid = ceil_div(height, rows) * ceil_div(storage.width, block_k)
        _launch(batch, "fp8pass_expand", expand_tile, grid, warps, tensors, *constants)
        start += height
    batch.flush()
    return results
