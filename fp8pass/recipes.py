"""Recipes: how each operand of a linear layer's three matmuls is quantized."""

from __future__ import annotations

import difflib
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

_DTYPES = {(4, 3): torch.float8_e4m3fn, (5, 2): torch.float8_e5m2}
_ROW = (1, None)
_TENSOR = (None, None)


@dataclass(frozen=True)
class Format:
    """A floating-point format, by the widths of its fields."""

    exponent_bits: int
    mantissa_bits: int

    def __post_init__(self) -> None:
        if (self.exponent_bits, self.mantissa_bits) not in _DTYPES:
            raise ValueError(f"unsupported format e{self.exponent_bits}m{self.mantissa_bits}; use E4M3 or E5M2")

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.exponent_bits, self.mantissa_bits]


@dataclass(frozen=True)
class Cast:
    """One operand's format, and the block of values that share a scale (None spans the axis).

    A row is a token of an activation or gradient, and an output channel of a weight.
    """

    format: Format
    block: tuple[int | None, int | None] = _ROW

    def __post_init__(self) -> None:
        _require("Cast", "format", self.format, Format)
        if self.block not in (_ROW, _TENSOR):
            raise ValueError(f"unsupported block {self.block!r}; use {_ROW} for rows or {_TENSOR} for the tensor")

    @property
    def per_row(self) -> bool:
        return self.block == _ROW


@dataclass(frozen=True)
class Matmul:
    """The casts of a matmul's operands, and whether the tensor cores may keep their short accumulator."""

    lhs: Cast
    rhs: Cast
    fast_accumulation: bool = False

    def __post_init__(self) -> None:
        _require("Matmul", "lhs", self.lhs, Cast)
        _require("Matmul", "rhs", self.rhs, Cast)
        if self.rhs.format == E5M2 and (self.lhs.format == E5M2 or self.lhs.per_row or self.rhs.per_row):
            raise ValueError("no GPU kernel takes an E5M2 rhs beside an E5M2 lhs or with row scales; make rhs E4M3")


@dataclass(frozen=True)
class Recipe:
    """A linear layer's matmuls: X by W, G by W, and G by X. None keeps one in the model's precision."""

    forward: Matmul
    grad_input: Matmul | None = None
    grad_weight: Matmul | None = None

    def __post_init__(self) -> None:
        _require("Recipe", "forward", self.forward, Matmul)
        for name in ("grad_input", "grad_weight"):
            if getattr(self, name) is not None:
                _require("Recipe", name, getattr(self, name), Matmul)
        if self.grad_input is not None and self.grad_input.rhs.per_row:
            raise ValueError(
                f"grad_input sums over the weight's rows, so its rhs cannot have block {_ROW}; use block={_TENSOR}"
            )

    @property
    def name(self) -> str:
        """The name of the equal built-in recipe, or "custom"."""
        return next((name for name, recipe in RECIPES.items() if recipe == self), "custom")

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Recipe:
        def cast(saved: dict[str, Any]) -> Cast:
            return Cast(Format(**saved["format"]), tuple(saved["block"]))

        return cls(
            **{
                role: Matmul(cast(saved["lhs"]), cast(saved["rhs"]), saved["fast_accumulation"])
                for role, saved in fields.items()
                if saved is not None
            }
        )


def _require(owner: str, name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{owner}.{name} must be a {kind.__name__}, not {value!r}")


E4M3 = Format(4, 3)
E5M2 = Format(5, 2)
ROW = Cast(E4M3, _ROW)
TENSOR = Cast(E4M3, _TENSOR)
TENSOR_E5M2 = Cast(E5M2, _TENSOR)

ROWWISE = Recipe(Matmul(ROW, ROW, fast_accumulation=True), Matmul(ROW, TENSOR, fast_accumulation=True))
# The weight gradient sums over every token, where the short accumulator's error grows to 17% at 65536 tokens.
ROWWISE_FP8_WGRAD = replace(ROWWISE, grad_weight=Matmul(ROW, ROW))
TENSORWISE = Recipe(
    Matmul(TENSOR, TENSOR, fast_accumulation=True), Matmul(TENSOR_E5M2, TENSOR), Matmul(TENSOR_E5M2, TENSOR)
)

RECIPES = {
    "rowwise_fp8_wgrad": ROWWISE_FP8_WGRAD,
    "rowwise": ROWWISE,
    "rowwise_with_gw_hp": ROWWISE,
    "tensorwise": TENSORWISE,
}


def get_recipe(recipe: str | Recipe) -> Recipe:
    """Look a recipe up by its case-insensitive name; a Recipe is returned as it is."""
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str):
        raise TypeError(f"recipe must be a name, a Recipe or a {{regex: recipe}} dict, not {recipe!r}")
    if recipe.lower() in RECIPES:
        return RECIPES[recipe.lower()]
    nearest = difflib.get_close_matches(recipe.lower(), RECIPES, n=1, cutoff=0.4)
    hint = f"; did you mean {nearest[0]!r}?" if nearest else "."
    raise ValueError(f"unknown recipe {recipe!r}{hint} Choose from {', '.join(map(repr, RECIPES))}")
