"""A tensor that is yet to be read, plain or quantized. Rows are cut and joined together with their scales, exactly."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fp8pass.checkpoint.files import FileTensor
from fp8pass.formats import INT4, Cast
from fp8pass.frozen.modules import Shape
from fp8pass.frozen.weights import FrozenWeight, layout
from fp8pass.ptq.columns import unchanged
from fp8pass.recipes import Recipe

BY_ROWS = ("data", "scale", "offset")  # the other fields of a FrozenWeight describe its inputs


@dataclass(frozen=True, eq=False)
class Entry:
    """A tensor that is yet to be read. `read` gives a FrozenWeight if there is a `recipe`, and otherwise a tensor.

    Args:
        origin: The file and key, for messages.
        dtype: For a quantized weight, the one that it was computed in, if the file tells.
        transposed: As in `Shape`. None for a matrix of (outputs, inputs), however its module lays it out.
        remark: For one that was quantized in the file and is plain here, what the report should say of that.
        notes: For a quantized one, how it differs from what the file describes.
    """

    origin: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Any]
    recipe: Recipe | None = None
    transposed: bool | None = None
    remark: str = ""
    notes: tuple[str, ...] = ()

    @classmethod
    def plain(cls, stored: FileTensor) -> Entry:
        return cls(str(stored), stored.shape, stored.dtype, stored.read)

    @property
    def laid_out(self) -> Shape:
        return Shape(self.shape, bool(self.transposed))

    def values(self) -> Tensor:
        if self.recipe is None:
            return self.read()
        return self.laid_out.from_matrix(self.read().dequantize(torch.float32))

    def dequantized(self, why: str) -> Entry:
        if self.recipe is None:
            return self
        return Entry(self.origin, self.shape, torch.float32, self.values, remark=f"dequantized: {why}")


def _with_height(recipe: Recipe, height: int) -> Recipe:
    cast = recipe.forward.rhs
    finer = replace(cast, block=(height, cast.block[1]), scaling="dynamic")
    return replace(recipe, forward=replace(recipe.forward, rhs=finer))


def keeps_values(old: Cast, new: Cast) -> bool:
    """Return whether a weight goes from one cast to the other by repeating its scales."""
    (height, width), (new_height, new_width) = old.block, new.block
    same = (old.format, old.levels, old.scale_dtype, width) == (new.format, new.levels, new.scale_dtype, new_width)
    nested = height is None or (new_height is not None and height % new_height == 0)
    same &= old.columns == new.columns or (old.columns, new.columns) == ("plain", "balanced")
    return same and nested and (new.scaling != "unit" or old.scaling == "unit")


def recast(weight: FrozenWeight, recipe: Recipe, start: int = 0, stop: int | None = None) -> FrozenWeight:
    """Return some rows of a weight under a recipe for which `keeps_values` holds, with any calibration that fits."""
    old, new, total = weight.recipe.forward, recipe.forward, weight.shape[0]
    shape = ((total if stop is None else stop) - start, weight.shape[1])
    tensors = {}
    for field, spec in layout(shape, recipe).items():
        value = weight.tensors.get(field)
        if field == "columns":
            value = unchanged(new.rhs.columns, shape[1], torch.device("cpu")) if value is None else value
        elif value is None or (field not in BY_ROWS and old.lhs != new.lhs):
            value = torch.zeros(spec.shape, dtype=spec.dtype, device="cpu")
        elif field == "data":
            value = value[start:stop]
        elif field in BY_ROWS and spec.shape:
            firsts = torch.arange(start, start + shape[0], new.rhs.block[0] or total, device=value.device)
            value = value.reshape(-1, spec.shape[1])[firsts // (old.rhs.block[0] or total)]
        tensors[field] = value
    return FrozenWeight(recipe, shape, tensors)


def rows(entry: Entry, start: int, stop: int) -> Entry:
    """Return a range of the rows of a plain tensor, or of a quantized one's matrix."""
    if entry.recipe is None:
        return replace(entry, shape=(stop - start, *entry.shape[1:]), read=lambda: entry.read()[start:stop])
    aligned = start % (entry.recipe.forward.rhs.block[0] or 1) == 0
    recipe = entry.recipe if aligned else _with_height(entry.recipe, 1)
    shape = (stop - start, entry.shape[-1])
    return replace(entry, shape=shape, recipe=recipe, read=lambda: recast(entry.read(), recipe, start, stop))


def _inputs(recipe: Recipe | None) -> Recipe | None:
    return recipe and _with_height(recipe, 1)


def concatenate(parts: Sequence[Entry]) -> Entry:
    """Join entries along their rows. Parts that are quantized unalike, or have their own `columns`, are dequantized."""
    first, heights = parts[0], [part.shape[0] for part in parts]
    if odd := [part for part in parts if part.shape[1:] != first.shape[1:]]:
        raise ValueError(
            f"{odd[0].origin} has shape {odd[0].shape}, and cannot be joined to {first.origin} of shape {first.shape}; "
            "check that the files belong together"
        )
    if len(parts) == 1:
        return first
    shape = (sum(heights), *first.shape[1:])
    alike = len({_inputs(part.recipe) for part in parts}) == 1
    if first.recipe is None or not alike or first.recipe.forward.rhs.columns != "plain":
        parts = [part.dequantized("it is joined from parts that are quantized in different ways") for part in parts]
        dtype = first.dtype if all(part.dtype == first.dtype for part in parts) else torch.float32
        remark = max(part.remark for part in parts)
        return Entry(first.origin, shape, dtype, lambda: torch.cat([p.read().to(dtype) for p in parts]), remark=remark)
    height, width = first.recipe.forward.rhs.block
    if height is None and width is not None:  # scales by column would otherwise grow to one for each value
        height = math.gcd(*heights)
    elif height is None or any(size % height for size in heights[:-1]) or any(p.recipe != first.recipe for p in parts):
        height = 1
    recipe = _with_height(first.recipe, height)

    def read() -> FrozenWeight:
        weights = [recast(part.read(), recipe).tensors for part in parts]
        joined = {field: [weight[field] for weight in weights] for field in weights[0]}
        tensors = {f: torch.cat(v) if f in BY_ROWS else torch.stack(v).amax(0) for f, v in joined.items()}
        return FrozenWeight(recipe, (shape[0], shape[1]), tensors)

    notes = tuple(dict.fromkeys(note for part in parts for note in part.notes))
    return replace(first, shape=shape, recipe=recipe, read=read, notes=notes)


def stack(parts: Sequence[Entry], experts: int) -> Entry:
    """Join matrices, expert after expert, into one weight of (experts, rows, columns)."""
    whole = concatenate(parts)
    shape = (experts, whole.shape[0] // experts, *whole.shape[1:])
    read = whole.read if whole.recipe else lambda: whole.read().view(shape)
    return replace(whole, shape=shape, read=read, transposed=False)


def transposed(entry: Entry) -> Entry:
    """Return a stack of experts with each matrix transposed, exactly.

    Square blocks of scales are transposed along with the values. Any other quantized stack keeps its matrix, and
    only its `transposed` flag changes.
    """
    count, height, width = entry.shape
    shape, recipe = (count, width, height), entry.recipe
    if recipe is None:
        return replace(entry, shape=shape, read=lambda: entry.read().mT)
    size, other = recipe.forward.rhs.block
    if (
        entry.transposed
        or recipe.forward.rhs.format == INT4
        or recipe.forward.rhs.columns != "plain"
        or not size
        or size != other
        or height % size
        or width % size
    ):
        return replace(entry, shape=shape, transposed=not entry.transposed)

    def read() -> FrozenWeight:
        tensors = {
            field: value.unflatten(0, (count, -1)).mT.contiguous().flatten(0, 1) if field in BY_ROWS else value
            for field, value in entry.read().tensors.items()
        }
        return FrozenWeight(recipe, (count * width, height), tensors)

    return replace(entry, shape=shape, read=read)
