"""The tiles of the three attention kernels, by card and head size."""

from __future__ import annotations

from typing import NamedTuple


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    split: bool = False  # whether the keys' and the values' gradients take a launch each, which halves the accumulators


class Tiles(NamedTuple):
    forward: Tile
    queries: Tile
    keys: Tile


# Each entry serves the head sizes up to its key.
HOPPER = {
    64: Tiles(Tile(64, 64, 4, 3), Tile(64, 64, 4, 3), Tile(64, 64, 4, 3)),
    128: Tiles(Tile(64, 32, 4, 3), Tile(128, 64, 8, 3), Tile(64, 128, 8, 3)),
    256: Tiles(Tile(128, 64, 8, 2), Tile(128, 32, 8, 3), Tile(32, 128, 8, 3, split=True)),
}
# These fit the 99 KB of shared memory that the smallest supported cards have.
OTHERS = {
    64: Tiles(Tile(128, 64, 4, 3), Tile(64, 64, 4, 3), Tile(32, 64, 4, 3)),
    128: Tiles(Tile(128, 32, 8, 3), Tile(64, 32, 4, 3), Tile(32, 64, 4, 2)),
    256: Tiles(Tile(64, 32, 4, 2), Tile(64, 16, 4, 2), Tile(16, 64, 4, 2, split=True)),
}
LARGEST_HEAD = max(HOPPER)


def choose_tiles(capability: tuple[int, int], head_size: int, dropout: float = 0.0) -> Tiles:
    table = HOPPER if capability[0] == 9 else OTHERS
    tiles = next(tiles for size, tiles in table.items() if head_size <= size)
    # Dropout's mask passes through shared memory, which leaves room for fewer stages.
    return Tiles(*(tile._replace(stages=2) for tile in tiles)) if dropout else tiles
