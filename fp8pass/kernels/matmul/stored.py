"""The tensors that a weight is stored in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor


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


NESTED_GROUP = 256
PARTS = len(StoredWeight._fields)


def unflatten(parts: Sequence[Any]) -> list[StoredWeight]:
    """Return the weights whose fields an op takes as one flat list."""
    return [StoredWeight(*parts[start : start + PARTS]) for start in range(0, len(parts), PARTS)]
