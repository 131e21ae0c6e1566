"""A frozen weight as a value: the tensors that a module holds for it and that a checkpoint stores."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8pass.formats import INT4
from fp8pass.kernels import reference
from fp8pass.kernels.launch import ceil_div
from fp8pass.ptq import columns, feedback
from fp8pass.recipes import Recipe

CALIBRATION = ("input_scale", "input_amax")  # the fields that describe a layer's input
_CHUNK = 1 << 21  # values that are converted at once, so that the fp32 temporaries stay near 50 MB


class Shape(NamedTuple):
    """How a module lays a weight out. A stack of experts is frozen as one matrix, expert after expert."""

    sizes: tuple[int, ...]
    transposed: bool = False  # (inputs, outputs), as in GPT-2's Conv1D and each of Llama 4's experts

    @property
    def matrix(self) -> tuple[int, int]:
        *stack, rows, width = self.sizes
        return (math.prod(stack) * width, rows) if self.transposed else (math.prod(stack) * rows, width)

    def to_matrix(self, weight: Tensor) -> Tensor:
        return (weight.mT if self.transposed else weight).flatten(0, -2)

    def from_matrix(self, matrix: Tensor) -> Tensor:
        *stack, rows, width = self.sizes
        return matrix.view(*stack, width, rows).mT.contiguous() if self.transposed else matrix.view(self.sizes)


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def layout(shape: Sequence[int], recipe: Recipe) -> dict[str, Spec]:
    """Return the shape and dtype of each field of a FrozenWeight, for a matrix of (outputs, inputs)."""
    (outputs, inputs), step, cast = shape, recipe.forward, recipe.forward.rhs
    specs = {
        "data": Spec((outputs, ceil_div(inputs, 2) if cast.format == INT4 else inputs), cast.format.dtype),
        "scale": Spec(reference.scale_shape(shape, cast.block), cast.scale_dtype),
    }
    if cast.has_offset:
        specs["offset"] = specs["scale"]
    if cast.columns != "plain":
        specs["columns"] = Spec((inputs,), columns.dtype_of(cast.columns))
    if step.calibrated:
        specs["input_amax" if step.fixed_outliers else "input_scale"] = Spec(
            (inputs,) if step.fixed_outliers else (), torch.float32
        )
    return specs


def stored_bytes(specs: Iterable[Any]) -> int:
    """Return the total size in bytes of objects that have a `shape` and a `dtype`."""
    return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)


@dataclass(frozen=True)
class FrozenWeight:
    """weight ≈ data * scale + offset, for a matrix of `shape` (outputs, inputs). `tensors` follows `layout`.

    If the cast transforms the columns, that sum is the transformed matrix, and `columns` has their factors or order.
    Calibration gives `input_scale`, or for fixed outliers each column's `input_amax`. They are all zero before it.
    """

    recipe: Recipe
    shape: tuple[int, int]
    tensors: dict[str, Tensor]

    def __post_init__(self) -> None:
        found = {field: Spec(tuple(tensor.shape), tensor.dtype) for field, tensor in self.tensors.items()}
        assert found == layout(self.shape, self.recipe), (found, layout(self.shape, self.recipe))

    def to(self, device: torch.device | str) -> FrozenWeight:
        return FrozenWeight(self.recipe, self.shape, {field: value.to(device) for field, value in self.tensors.items()})

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        cast, tensors = self.recipe.forward.rhs, self.tensors
        values = reference.widen(reference.unpack(tensors["data"], self.shape[1]), cast.levels)
        stored = reference.decode(values, tensors["scale"], tensors.get("offset"), cast.block)
        return columns.from_stored(stored, cast.columns, tensors.get("columns")).to(dtype).contiguous()


def blank(shape: tuple[int, int], recipe: Recipe, device: torch.device) -> FrozenWeight:
    specs = layout(shape, recipe)
    return FrozenWeight(
        recipe, shape, {f: torch.zeros(s.shape, dtype=s.dtype, device=device) for f, s in specs.items()}
    )


def freeze(
    matrix: Tensor,
    recipe: Recipe,
    device: torch.device | str | None = None,
    moment: Tensor | None = None,
    given_columns: Tensor | None = None,
) -> FrozenWeight:
    """Quantize a matrix of (outputs, inputs) on `device`, a few rows at a time, so that it never has to fit there.

    Args:
        moment: The sum of `x.T @ x` over typical inputs. With it the matrix is rounded whole, for the
            least error on those inputs. It is overwritten.
        given_columns: The field `columns`, if it is not to be chosen here.
    """
    outputs, inputs = matrix.shape
    cast, device = recipe.forward.rhs, torch.device(matrix.device if device is None or matrix.is_meta else device)
    tensors = blank((outputs, inputs), recipe, device).tensors
    if matrix.is_meta:
        return FrozenWeight(recipe, (outputs, inputs), tensors)
    if (
        matrix.dtype == cast.format.dtype and cast.columns == "plain"
    ):  # a plain cast, which other scales would round a second time
        tensors["data"].copy_(matrix.detach())
        tensors["scale"].fill_(1)
        return FrozenWeight(recipe, (outputs, inputs), tensors)
    rows_per_scale = cast.block[0]
    height = math.lcm(rows_per_scale or 1, 16) * max(1, _CHUNK // (inputs * math.lcm(rows_per_scale or 1, 16)))
    matrix = matrix.detach()
    if moment is not None:
        moment, height = moment.to(device), outputs
    if "columns" in tensors:
        chosen = columns.choose(matrix, cast.columns, device, moment) if given_columns is None else given_columns
        tensors["columns"].copy_(chosen)

    def chunks() -> Iterator[tuple[int, Tensor]]:
        for start in range(0, outputs, height):
            values = matrix[start : start + height].to(device).float()
            yield start, columns.to_stored(values, cast.columns, tensors.get("columns"))

    if rows_per_scale is None:  # the extremes have the same scale as the whole
        extremes = torch.stack([torch.stack(values.aminmax()) for _, values in chunks()])
        scale, offset = reference.find_scales(extremes, cast)
    for start, values in chunks():
        if moment is not None:
            moment = columns.stored_moment(moment, cast.columns, tensors.get("columns"))
            codes, scale, offset = feedback.round_with(moment, values, cast)
        else:
            if rows_per_scale is not None:
                scale, offset = reference.find_scales(values, cast)
            codes = reference.encode(values, scale, offset, cast)
        tensors["data"][start : start + height] = reference.pack(codes, cast.format)
        for field, value in {"scale": scale, "offset": offset}.items():
            if value is not None:
                whole = tensors[field]
                (whole.narrow(0, start // rows_per_scale, len(value)) if rows_per_scale else whole).copy_(value)
    return FrozenWeight(recipe, (outputs, inputs), tensors)
