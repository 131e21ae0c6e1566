"""Four-bit formats whose codes index a table of 16 values: bitsandbytes' two, and NF4 as we store it."""

from __future__ import annotations

import functools
import struct

import torch
from torch import Tensor

from fp8pass.formats import Cast
from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.reference import NF4

_FP4 = [twelfths / 12 for twelfths in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
OUR_NF4 = "nf4_low_first"  # bitsandbytes puts a byte's first code in its high half, and we put it in the low one
CODEBOOKS = {"nf4": NF4, OUR_NF4: NF4, "fp4": (*_FP4, *(-value for value in _FP4))}


def format_of(cast: Cast) -> str:
    """Return the name by which the kernels know a stored weight's format."""
    return OUR_NF4 if cast.levels == "nf4" else str(cast.format)


def look_up_reference(data: Tensor, format: str, dtype: torch.dtype = torch.float16) -> Tensor:
    """Return two fp32 values for each byte. The kernel's table is in fp16, which rounds a hundredth as much as FP8."""
    table = torch.tensor(CODEBOOKS[format], dtype=dtype, device=data.device).float()
    halves = [data & 15, data >> 4] if format == OUR_NF4 else [data >> 4, data & 15]
    return table[torch.stack(halves, dim=2).flatten(1).int()]


@functools.cache
def look_up_ptx(format: str) -> str:
    """Return PTX that turns the four bytes of $4 into four pairs of fp16 values, in $0 to $3.

    `prmt` picks four bytes out of eight by four nibbles. So the table's low bytes and its high bytes are each held in
    four immediates. A code's low three bits pick from both halves of the table, and its top bit then picks the half.
    That is three instructions for each value, where a tree of selects would take twenty.
    """
    table = struct.pack("<16e", *CODEBOOKS[format])
    lines = [".reg .b32 codes, within, half, a, b, low, high"]
    orders = ("0x5140", "0x7362") if format == OUR_NF4 else ("0x4051", "0x6273")
    for pair in range(2):
        lines += [f"shr.u32 codes, $4, {16 * pair}", "and.b32 within, codes, 0x7777", "shr.u32 half, codes, 1"]
        lines += ["and.b32 half, half, 0x4444", "or.b32 half, half, 0x3210"]
        for name, plane in (("low", table[0::2]), ("high", table[1::2])):
            words = [f"0x{word:08X}" for word in struct.unpack("<4I", plane)]
            lines += [f"prmt.b32 a, {words[0]}, {words[1]}, within", f"prmt.b32 b, {words[2]}, {words[3]}, within"]
            lines.append(f"prmt.b32 {name}, a, b, half")
        lines += [f"prmt.b32 ${2 * pair + byte}, low, high, {order}" for byte, order in enumerate(orders)]
    return f"{{ {'; '.join(lines)}; }}"


@jit
def look_up(raw: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    pairs = tl.inline_asm_elementwise(PTX, "=&r,=&r,=&r,=&r,r", [raw], tl.uint32, is_pure=True, pack=4)
    first, second = tl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.float16, tl.float16), is_pure=True, pack=1
    )
    return tl.interleave(first, second).to(tl.float32)
