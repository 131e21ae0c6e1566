"""The tensors that a weight is stored in."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fp8pass.kernels.launch import ceil_div


class StoredWeight(NamedTuple):
    """The weight is `(data * scale + offset) * factors`, with a scale for each block and a factor for each column.

    bitsandbytes may quantize the scales in turn. They are then bytes, and each stands for
    `nested_table[byte] * nested_scale + nested_offset`, with one nested scale for every NESTED_GROUP of them.
    """

    data: Tensor
    scale: Tensor
    offset: Tensor | None = None
    factors: Tensor | None = None
    nested_table: Tensor | None = None
    nested_scale: Tensor | None = None
    nested_offset: Tensor | None = None


class Storage(NamedTuple):
    """How to read weights that are expanded to FP8."""

    format: str  # "int4", "int8", or one of bitsandbytes' codebooks
    group: int  # the neighbours in a row that share a scale, or 0 for the whole row
    width: int

    @property
    def groups(self) -> int:
        return ceil_div(self.width, self.group or self.width)

    def count_outputs(self, data: Tensor) -> int:
        """Return a weight's rows. bitsandbytes holds them all in one column."""
        return int(math.prod(data.shape)) * (1 if self.format == "int8" else 2) // self.width

    def expanded_shapes(self, outputs: Sequence[int], transposed: bool) -> list[tuple[int, int]]:
        return [(self.width, sum(outputs))] if transposed else [(rows, self.width) for rows in outputs]


NESTED_GROUP = 256
PARTS = len(StoredWeight._fields)


def unflatten(parts: Sequence[Any]) -> list[StoredWeight]:
    """Return the weights whose fields an op takes as one flat list."""
    return [StoredWeight(*parts[start : start + PARTS]) for start in range(0, len(parts), PARTS)]
