"""The ops that expand stored weights to row-wise FP8 for one matmul. Each takes a weight's fields as a flat list."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8pass.formats import E4M3
from fp8pass.kernels.matmul import expand
from fp8pass.kernels.matmul.stored import Storage, StoredWeight, unflatten
from fp8pass.ops.library import define

STORAGE = "str format, int group, int width"


def _for_one(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda parts, *args: function(StoredWeight(*parts), Storage(*args[:3]), *args[3:])


def _for_each(function: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
    return lambda parts, scales, *args: function(unflatten(parts), scales, Storage(*args[:3]), *args[3:])


def _fake_row_scales(weight: StoredWeight, storage: Storage) -> Tensor:
    return weight.data.new_empty((storage.count_outputs(weight.data), 1), dtype=torch.float32)


def _fake_expand(weights: Any, scales: Sequence[Tensor], storage: Storage, transposed: bool) -> list[Tensor]:
    shapes = storage.expanded_shapes([scale.shape[0] for scale in scales], transposed)
    return [scales[0].new_empty(shape, dtype=E4M3.dtype) for shape in shapes]


# The scales are an op of their own, so that a backward that needs only them does not repeat the forward's expansion.
ROW_SCALES = define(
    f"row_scales(Tensor?[] parts, {STORAGE}) -> Tensor",
    _for_one(expand.row_scales_reference),
    _for_one(expand.row_scales),
    _for_one(_fake_row_scales),
)
EXPAND = define(
    f"expand(Tensor?[] parts, Tensor[] scales, {STORAGE}, bool transposed) -> Tensor[]",
    _for_each(expand.expand_reference),
    _for_each(expand.expand),
    _for_each(_fake_expand),
)


def _expanded(weights: Sequence[StoredWeight], storage: Storage, transposed: bool) -> tuple[list[Tensor], list[Tensor]]:
    fields = [[None if part is None else part.contiguous() for part in weight] for weight in weights]
    scales = [ROW_SCALES(parts, *storage) for parts in fields]
    return EXPAND([*itertools.chain(*fields)], scales, *storage, transposed), scales


def expand_rows(weights: Sequence[StoredWeight], storage: Storage) -> list[StoredWeight]:
    """Return the weights in e4m3 with a scale per row."""
    return list(map(StoredWeight, *_expanded(weights, storage, transposed=False)))


def expand_transposed(weights: Sequence[StoredWeight], storage: Storage) -> tuple[Tensor, list[Tensor]]:
    """Return the transposes of the data that `expand_rows` gives, side by side, and each weight's row scales."""
    (data,), scales = _expanded(weights, storage, transposed=True)
    return data, scales
