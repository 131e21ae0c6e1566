"""The tiles of our dense matmuls, fitted to sweeps of Llama-8B's shapes on an H100 and an H200.

Every tile of `packed` fits the 99 KB of shared memory of a consumer card.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fp8pass._torch.tensors import Size
from fp8pass.kernels.launch import ceil_div, next_power_of_two

_MULTIPROCESSORS = 132  # of a Hopper card
MOST_SPLITS = 8


class MatmulConfig(NamedTuple):
    tokens: int
    outputs: int
    block_k: int
    warps: int
    stages: int
    resident: int = 0  # the summed axis is split until each multiprocessor has up to this many programs


# For a 16-bit input. With two warps Triton takes Ampere's matmul instruction, which is the faster one for
# few tokens: Hopper's needs up to twice the instructions to feed it.
_BYTE_TILES = (
    MatmulConfig(8, 64, 128, 2, 5, 2),
    MatmulConfig(16, 64, 128, 2, 5, 2),
    MatmulConfig(32, 64, 128, 2, 4, 4),
    MatmulConfig(64, 128, 128, 8, 3, 1),
    MatmulConfig(128, 128, 64, 8, 4, 1),
)
_INT4_TILES = (
    MatmulConfig(8, 64, 256, 2, 3, 4),
    MatmulConfig(16, 64, 256, 2, 3, 4),
    MatmulConfig(32, 128, 128, 4, 3, 2),
    MatmulConfig(64, 64, 64, 2, 4, 4),
    MatmulConfig(128, 128, 64, 4, 4, 2),
)
# For `vector`: the outputs and warps of a program for a small weight, for many outputs, and for long rows. Of about ten
# tried on an H100 these were fastest: 8.1, 6.3, 26.4 and 15.9 us for Llama-8B's four launches, where `packed` takes
# 10.4, 7.3, 31.3 and 17.1.
_VECTOR_TILES = ((8, 2), (8, 4), (4, 2))


# For `adapted`, which runs only on Hopper.
WIDE, NARROW = MatmulConfig(128, 256, 128, 8, 4), MatmulConfig(128, 128, 128, 4, 3)
_NARROW_TIME = 0.56  # of a wide tile's: on an H100, 4096 x 4096 x 28672 takes 915 us against 815


def count_tiles(tile: MatmulConfig, rows: Size, widths: Sequence[int]) -> Size:
    return ceil_div(rows, tile.tokens) * sum(ceil_div(width, tile.outputs) for width in widths)


def choose_adapted_config(rows: int, widths: Sequence[int], processors: int) -> MatmulConfig:
    """The wide tile does more in a second, but the narrow one may leave fewer multiprocessors idle at the end."""
    wide, narrow = (ceil_div(count_tiles(tile, rows, widths), processors) for tile in (WIDE, NARROW))
    return WIDE if wide <= narrow * _NARROW_TIME else NARROW


def choose_config(tokens: int, dtype: torch.dtype, format: str) -> MatmulConfig:
    """Return the tile for `tokens`, a power of two from 8 to 128. For an 8-bit input, 128 stands for any number.

    One token means the `vector` kernel, which is never split. Each of its tiles divides the one returned here.
    """
    if tokens == 1:
        return choose_config(8, dtype, format)._replace(tokens=1, resident=0)
    if dtype.itemsize == 1:
        # Two of the large tile fit a multiprocessor, which is 15% faster than one of 128 x 256.
        return MatmulConfig(128, 128, 128, 4, 3) if tokens == 128 else MatmulConfig(max(tokens, 16), 64, 256, 4, 3, 2)
    tile = next(tile for tile in (_INT4_TILES if format == "int4" else _BYTE_TILES) if tile.tokens >= tokens)
    return tile._replace(block_k=tile.block_k * 2 // dtype.itemsize)


def choose_vector_config(outputs: int, width: int) -> MatmulConfig:
    """Return the tile for one token. A warp takes 1024 columns in a step, so short rows get fewer warps."""
    rows, warps = _VECTOR_TILES[2 if width > 8192 else 1 if outputs > 8192 else 0]
    warps = min(warps, next_power_of_two(ceil_div(width, 1024)))
    return MatmulConfig(1, rows, 1024 * warps, warps, 1)


def count_splits(tile: MatmulConfig, outputs: int, width: int) -> int:
    """Return how many partial sums suit one tile of tokens. Powers of two load the multiprocessors most evenly."""
    most = min(tile.resident * _MULTIPROCESSORS // ceil_div(outputs, tile.outputs), width // (2 * tile.block_k))
    return 1 << (max(1, min(most, MOST_SPLITS)).bit_length() - 1)


def choose_decode_config(rows: int, itemsize: int, format: str) -> MatmulConfig:
    """Return the tile of a matmul with a prologue, whose input and result have at most `itemsize` bytes a value.

    Of nine tiles tried on an H100 with Llama-8B's shapes, these were fastest or within a tenth of it. With 8 tokens
    the FP8 one takes 11, 12, 27 and 37 us for the key, query, gate and down projections, and bf16 8, 16, 43 and 45.
    """
    tokens = max(8, next_power_of_two(rows))
    block_k = (512 if format == "int4" and tokens < 32 else 256) * 2 // itemsize
    return MatmulConfig(tokens, 64, block_k, 4, {8: 4 if format == "int4" else 5, 16: 3, 32: 3}[tokens])
