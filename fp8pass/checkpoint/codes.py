"""The quantized values in other libraries' files, plain or packed, in the form that a frozen weight holds them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fp8pass.checkpoint.files import FileTensor
from fp8pass.checkpoint.schemes import WAY_OUT, Scheme
from fp8pass.formats import E2M1, E4M3, E5M2, INT4, INT8, Format
from fp8pass.kernels import reference
from fp8pass.kernels.launch import ceil_div

Zeros = Callable[[], Tensor]
FORMATS = {format.dtype: format for format in (E4M3, E5M2, INT8)}
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_WIDENED = "MXFP4 values are held exactly, but in e4m3, which takes twice the memory"


class Codes(NamedTuple):
    """A weight's values without their scales.

    Args:
        shape: Of the weight: a matrix, a stack of them, or the kernel of a convolution.
        unpack: From the stored tensor, or one expert's part of it, to `format.dtype`.
        note: What the report should say of them.
    """

    stored: FileTensor
    shape: tuple[int, ...]
    format: Format
    unpack: Callable[[Tensor], Tensor]
    note: str = ""

    def read(self, expert: int | None = None) -> Tensor:
        return self.unpack(self.stored.read() if expert is None else self.stored.read()[expert])


def plain(stored: FileTensor, scheme: Scheme) -> Codes | None:
    """One value to a byte. ComfyUI may store FP8 as uint8."""
    format = FORMATS.get(stored.dtype) or scheme.format
    return Codes(stored, stored.shape, format, lambda data: data.view(format.dtype)) if format else None


def _from_e2m1(data: Tensor) -> Tensor:
    """Bytes of [N, ...] with two values each, the even column in the low half, as e4m3 of [N, K]."""
    magnitudes = torch.tensor(_E2M1_MAGNITUDES, device="cpu")
    table = torch.cat([magnitudes, -magnitudes]).to(E4M3.dtype).view(torch.uint8)
    return table[torch.stack([data & 15, data >> 4], dim=-1).flatten(1).int()].view(E4M3.dtype)


def mxfp4_stack(stored: FileTensor) -> Codes:
    """gpt-oss's `*_blocks`, of [E, N, K / 32, 16]."""
    if stored.dtype != torch.uint8 or len(stored.shape) != 4 or stored.shape[3] != 16:
        raise ValueError(
            f"{stored} is {stored.dtype} of shape {stored.shape}, not MXFP4's blocks of 16 bytes; {WAY_OUT}"
        )
    return Codes(stored, (*stored.shape[:2], stored.shape[2] * 32), E4M3, _from_e2m1, _WIDENED)


def integers(words: Tensor, format: Format, width: int) -> Tensor:
    """Signed values from rows of int32, which hold each plus 2 ** (bits - 1), the first in the lowest bits."""
    data = words.contiguous().view(torch.uint8)
    return reference.unpack(data, width) if format == INT4 else (data[:, :width] ^ 128).view(torch.int8)


def _words(count: int, format: Format) -> int:
    return ceil_div(count, 8 if format == INT4 else 4)


def packed(stored: FileTensor, start: str, scheme: Scheme, left: dict[str, FileTensor]) -> Codes:
    """compressed-tensors' `weight_packed`. This takes its `weight_shape` out of `left`."""
    format, sizes = scheme.packed, left.pop(start + "weight_shape", None)
    if format is None or len(stored.shape) != 2 or stored.dtype != (torch.uint8 if format == E2M1 else torch.int32):
        raise ValueError(
            f"{stored} is {stored.dtype} of shape {stored.shape}, and no config says how that is packed; check that "
            f"the checkpoint's config.json lies beside it, or {WAY_OUT}"
        )
    if format == E2M1:
        return Codes(stored, (stored.shape[0], stored.shape[1] * 2), E4M3, _from_e2m1, _WIDENED)
    if sizes is None or sizes.shape != (2,) or sizes.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{stored} has no 'weight_shape' of two integers beside it; fetch the checkpoint again")
    rows, columns = sizes.read().tolist()
    if stored.shape != (rows, _words(columns, format)):
        raise ValueError(
            f"{stored} has shape {stored.shape}, which is not that of {rows} by {columns} values of {format}; "
            "check that the config belongs to these weights"
        )
    return Codes(stored, (rows, columns), format, lambda data: reference.pack(integers(data, format, columns), format))


def zero_points(stored: FileTensor, codes: Codes, shape: tuple[int, ...]) -> Zeros:
    """Return a function that reads an fp32 zero point for each scale. Packed codes have them packed by column."""
    is_packed = codes.stored.dtype == torch.int32 and len(shape) == 2 and stored.dtype == torch.int32
    wanted = (_words(shape[0], codes.format), shape[1]) if is_packed else shape
    if stored.shape != wanted or stored.dtype not in (torch.int8, torch.int32):
        raise ValueError(f"{stored} is {stored.dtype} of shape {stored.shape}, not integers of {wanted}; {WAY_OUT}")
    if is_packed:
        return lambda: integers(stored.read().t(), codes.format, shape[0]).t().float()
    return lambda: stored.read().float()


def pack_words(values: Tensor, format: Format) -> Tensor:
    """Signed values of [N, K] as compressed-tensors' `weight_packed`."""
    width = _words(values.shape[1], format) * (8 if format == INT4 else 4)
    values = torch.nn.functional.pad(values, (0, width - values.shape[1]))
    data = reference.pack(values, format) if format == INT4 else values.view(torch.uint8) ^ 128
    return data.reshape(-1).view(torch.int32).view(len(data), -1)
