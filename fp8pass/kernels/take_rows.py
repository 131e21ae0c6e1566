"""Gather rows, with zeros for negative indices. The kernel takes no height, so one build serves every batch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.launch import EAGER, Runtime, ceil_div, next_power_of_two

WARPS = 4
BLOCK_BYTES = 8192  # four loads of 16 bytes are in flight for each thread
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


def take_rows_reference(x: Tensor, index: Tensor) -> Tensor:
    return torch.cat([x.new_zeros((1, x.shape[1])), x.detach()])[index.clamp(min=-1) + 1]


@jit
def fp8pass_take_rows(
    x: tl.tensor, index: tl.tensor, out: tl.tensor, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    blocks = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(index + row).to(tl.int64)
    words = tl.load(x + source * STRIDE + columns, mask=(columns < WIDTH) & (source >= 0), other=0)
    tl.store(out + row * WIDTH + columns, words, mask=columns < WIDTH)


def take_rows(x: Tensor, index: Tensor, runtime: Runtime = EAGER) -> Tensor:
    """The index and the last dimension of `x` are contiguous. Values move as integers, so any dtype will do."""
    words = x.detach().view(_WORDS[x.itemsize])
    height, width = index.shape[0], words.shape[1]
    out = runtime.empty((height, width), words.dtype, x.device)
    block = min(next_power_of_two(width), BLOCK_BYTES // words.itemsize)
    arguments: dict[str, Any] = {"x": words, "index": index, "out": out}
    arguments |= {"STRIDE": words.stride(0), "WIDTH": width, "BLOCK": block}
    runtime.launch(fp8pass_take_rows, height * ceil_div(width, block), WARPS, arguments)
    return out.view(x.dtype)
