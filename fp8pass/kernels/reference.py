"""Any Cast in plain PyTorch: every format, block and kind of scale. Inductor generates the kernels.

A matrix is seen as (row blocks, rows in one, column blocks, columns in one). Edge blocks may be partial.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8pass._torch.tensors import Size, statically_known_true
from fp8pass.formats import INT4, PER_TENSOR, Cast, Format
from fp8pass.kernels._scaling import SMALLEST_SCALE, power_of_two_reference, power_scale_reference
from fp8pass.kernels.launch import ceil_div, next_power_of_two

Block = tuple[int | None, int | None]
# The values of NormalFloat's sixteen codes, as bitsandbytes' files hold them. Each is exact in fp32.
NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


def scale_shape(shape: Sequence[Size], block: Block) -> tuple[Any, ...]:
    counts = (1 if size is None else ceil_div(length, size) for length, size in zip(shape, block, strict=True))
    return () if block == PER_TENSOR else tuple(counts)


def blocked(x: Tensor, block: Block, repeat_edge: bool = False) -> Tensor:
    counts = scale_shape(x.shape, block) or (1, 1)
    sizes = [size or length for length, size in zip(x.shape, block, strict=True)]
    rows, columns = (count * size - length for count, size, length in zip(counts, sizes, x.shape, strict=True))
    if not (statically_known_true(rows == 0) and statically_known_true(columns == 0)):
        x = F.pad(x[None], (0, columns, 0, rows), "replicate" if repeat_edge else "constant")[0]
    return x.reshape(counts[0], sizes[0], counts[1], sizes[1])


def _lined_up(x: Tensor, scale: Tensor, offset: Tensor | None, block: Block) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the values, scale and offset in fp32, in shapes that broadcast. Padding would guard on a dynamic size."""
    whole = all(
        size is None or statically_known_true(length % size == 0) for length, size in zip(x.shape, block, strict=True)
    )

    def spread(values: Tensor) -> Tensor:
        if whole:
            return values.float()[:, None, :, None] if values.dim() else values.float()
        for axis, size in enumerate(block):
            if size not in (None, 1):
                values = values.index_select(axis, torch.arange(x.shape[axis], device=x.device) // size)
        return values.float()

    return (blocked(x, block) if whole else x).float(), spread(scale), None if offset is None else spread(offset)


def _rounded_up(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round positive values up to bf16. It works on bits, as Inductor drops a cast whose result it widens again."""
    return x if dtype == torch.float32 else ((x.view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32)


def scale_for(amax: Tensor, cast: Cast) -> Tensor:
    """Return the fp32 scale of a symmetric cast. It is NaN for a block with a NaN or inf, and never zero."""
    if cast.power_of_two:
        return power_scale_reference(amax, cast.format.largest)
    top = 1 if cast.levels == "nf4" else cast.format.largest + (0.5 if cast.levels == "tight" else 0)
    scale = _rounded_up((amax.float() / top).clamp(min=SMALLEST_SCALE), cast.scale_dtype)
    return torch.where(amax.isfinite(), scale, math.nan)


def _scale_and_offset(low: Tensor, high: Tensor, cast: Cast) -> tuple[Tensor, Tensor]:
    """The offset is rounded first, and the scale then stretched to reach both ends."""
    top = cast.format.largest
    offset = (low * top + high * (top + 1)) / (2 * top + 1)
    offset = _rounded_up(offset.abs(), cast.scale_dtype) * offset.sign()
    scale = torch.maximum((high - offset) / top, (offset - low) / (top + 1)).clamp(min=SMALLEST_SCALE)
    return torch.where((high - low).isfinite(), _rounded_up(scale, cast.scale_dtype), math.nan), offset


def _scale_and_zero_point(low: Tensor, high: Tensor, cast: Cast) -> tuple[Tensor, Tensor]:
    """Zero is one of the levels. The scale is a bf16 value, since the readers of an export keep it in 16 bits."""
    top, low, high = cast.format.largest, low.clamp(max=0), high.clamp(min=0)
    scale = _rounded_up(((high - low) / (2 * top + 1)).clamp(min=SMALLEST_SCALE), torch.bfloat16)
    return torch.where((high - low).isfinite(), scale, math.nan), ((low / scale).round() + top + 1) * scale


def find_scales(x: Tensor, cast: Cast) -> tuple[Tensor, Tensor | None]:
    """Return each block's scale, and its offset if the cast has one."""
    shape, offset = scale_shape(x.shape, cast.block), None
    if cast.scaling == "unit":
        scale = x.new_ones(())
    elif cast.has_offset:
        blocks = blocked(x, cast.block, repeat_edge=True)
        find = _scale_and_offset if cast.levels == "asymmetric" else _scale_and_zero_point
        scale, offset = find(blocks.amin((1, 3)).float(), blocks.amax((1, 3)).float(), cast)
        offset = offset.reshape(shape).to(cast.scale_dtype)
    else:
        scale = scale_for(blocked(x, cast.block).abs().amax((1, 3)), cast)
    return scale.reshape(shape).to(cast.scale_dtype), offset


def widen(codes: Tensor, levels: str) -> Tensor:
    """Return what unpacked codes stand for, in units of their scale. That is the codes themselves, but for NF4."""
    return torch.tensor(NF4, dtype=torch.float32, device=codes.device)[codes.int() + 8] if levels == "nf4" else codes


def to_codes(values: Tensor, cast: Cast) -> Tensor:
    """Round fp32 values, which are in units of their scale and within `reach`, to FP8 or to whole numbers."""
    if cast.levels == "nf4":
        table = torch.tensor(NF4, dtype=torch.float32, device=values.device)
        return torch.bucketize(values.contiguous(), (table[1:] + table[:-1]) / 2) - 8
    return values.round() if cast.format.is_integer else values.to(cast.format.dtype)


def reach(cast: Cast) -> tuple[float, float]:
    """Return the least and the greatest value of a cast, in units of its scale."""
    return (-1, 1) if cast.levels == "nf4" else (-cast.format.largest - cast.has_offset, cast.format.largest)


def _round_to(x: Tensor, cast: Cast) -> Tensor:
    format = cast.format
    if format.is_integer:
        return widen(to_codes(x, cast), cast.levels)
    exponent = ((x.view(torch.int32) >> 23) & 0xFF).clamp(min=128 - format.bias)
    step = power_of_two_reference(exponent - format.mantissa_bits)
    return (x / step).round() * step


def _scaled(x: Tensor, scale: Tensor, offset: Tensor | None, cast: Cast) -> Tensor:
    """Return `x` in fp32, in units of the scale and within the format's range. Finite values saturate; inf is NaN."""
    blocks, scale, offset = _lined_up(x, scale, offset, cast.block)
    values = (blocks if offset is None else blocks - offset) / scale
    return torch.where(blocks.isfinite(), values.clamp(*reach(cast)), math.nan).reshape(x.shape)


def encode(x: Tensor, scale: Tensor, offset: Tensor | None, cast: Cast) -> Tensor:
    """Round a matrix to contiguous FP8, or to int8 for either integer format."""
    values = _scaled(x, scale, offset, cast)
    if cast.format.is_integer:  # the scale carries a NaN
        return to_codes(values.nan_to_num(0.0), cast).to(torch.int8).contiguous()
    return to_codes(values, cast).contiguous()


def decode(values: Tensor, scale: Tensor, offset: Tensor | None, block: Block) -> Tensor:
    """Return `values * scale + offset` in fp32."""
    blocks, scale, offset = _lined_up(values, scale, offset, block)
    return (blocks * scale if offset is None else blocks * scale + offset).reshape(values.shape)


def simulate(x: Tensor, cast: Cast, scale: Tensor | None = None, offset: Tensor | None = None) -> Tensor:
    """Round a matrix as a cast would, and return it in fp32. No FP8 dtype is involved, so any device will do."""
    shape = x.shape
    if cast.flattened:
        run = min(max(next_power_of_two(int(shape[1])), 64), 4096)
        x = blocked(x.reshape(1, -1), (1, run)).reshape(-1, run)
    if scale is None:
        scale, offset = find_scales(x, cast)
    result = decode(_round_to(_scaled(x, scale, offset, cast), cast), scale, offset, cast.block)
    return result.reshape(-1).narrow(0, 0, shape[0] * shape[1]).view(shape) if cast.flattened else result


def pack(values: Tensor, format: Format) -> Tensor:
    """Store the result of `encode` as `format.dtype`, which puts two int4 values in each byte."""
    if format != INT4:
        return values
    codes = (F.pad(values, (0, values.shape[1] % 2)) + 8).to(torch.uint8)
    return codes[:, 0::2] | (codes[:, 1::2] << 4)


def unpack(data: Tensor, width: Any) -> Tensor:
    if data.dtype != INT4.dtype:
        return data
    return torch.stack([data & 15, data >> 4], dim=2).flatten(1)[:, :width].to(torch.int8) - 8
