"""Recipes: how each operand of a linear layer's three matmuls is quantized, and how attention is."""

from __future__ import annotations

import difflib
import functools
from dataclasses import asdict, dataclass, replace
from typing import Any

from fp8pass.formats import (
    BLOCK,
    E2M1,
    E3M0,
    E4M3,
    E5M2,
    INT4,
    INT8,
    PER_COLUMN,
    PER_ROW,
    PER_TENSOR,
    Cast,
    Format,
    Matmul,
    require,
)

_ROLES = ("forward", "grad_input", "grad_weight")


@dataclass(frozen=True)
class Recipe:
    """A linear layer's matmuls: X by W, G by W, and G by X. None keeps one in the model's precision.

    If the forward needs calibration and `calibrate` is not used, the first `calibration_calls` calls provide it.

    A frozen weight's input gradient is a low-precision matmul on the stored bytes wherever its forward is one. With
    `dequantized_backward` the weight is dequantized for it instead, and G keeps the model's precision.
    """

    forward: Matmul
    grad_input: Matmul | None = None
    grad_weight: Matmul | None = None
    calibration_calls: int = 24
    dequantized_backward: bool = False

    def __post_init__(self) -> None:
        require("Recipe", "forward", self.forward, Matmul)
        for role in _ROLES[1:]:
            if (spec := getattr(self, role)) is not None:
                require("Recipe", role, spec, Matmul)
                if spec.lhs is None or spec.calibrated or spec.outlier_threshold:
                    raise ValueError(f"Recipe.{role} needs two dynamic casts; calibration and outliers are for forward")
        if not isinstance(self.calibration_calls, int) or self.calibration_calls < 1:
            raise ValueError(f"calibration_calls must be a whole number above zero, not {self.calibration_calls!r}")
        require("Recipe", "dequantized_backward", self.dequantized_backward, bool)
        if self.dequantized_backward and len(self.steps) > 1:
            raise ValueError("dequantized_backward is for frozen weights; in a training recipe set grad_input=None")
        if (self.grad_input or self.grad_weight) and (reason := self.why_not_trainable()):
            raise ValueError(reason)

    @property
    def name(self) -> str:
        """The name of the equal built-in recipe, or "custom"."""
        return next((name for name, recipe in RECIPES.items() if recipe == self), "custom")

    @property
    def steps(self) -> list[Matmul]:
        return [spec for spec in (self.forward, self.grad_input, self.grad_weight) if spec is not None]

    @property
    def simulated(self) -> bool:
        return any(spec.simulated for spec in self.steps)

    @property
    def needs_fp8(self) -> bool:
        return any(spec.lhs and spec.lhs.format.is_fp8 and not spec.simulated for spec in self.steps)

    @functools.cached_property
    def reuses_rows(self) -> bool:
        """Whether the backward can be derived from row scales, so that no operand is reduced along its columns."""
        casts = [cast for spec in self.steps for cast in spec.casts]
        return (
            all(spec.kernel == "fp8" for spec in self.steps)
            and all(cast.power_of_two and cast.scaling == "dynamic" for cast in casts)
            and not (self.grad_input and self.grad_input.rhs.per_row)
        )

    def along_rows(self) -> dict[str, Matmul | None]:
        """Return each matmul in the form `lhs @ rhs.T`. The operands are X and W, G and W.T, and G.T and X.T."""
        return {
            "forward": self.forward,
            "grad_input": self.grad_input and self.grad_input.transposed(lhs=False),
            "grad_weight": self.grad_weight and self.grad_weight.transposed(lhs=True),
        }

    def why_not_trainable(self) -> str | None:
        if self.forward.calibrated or (self.forward.lhs is None and not self.forward.simulated):
            return "a weight-only or calibrated forward is for frozen weights; pass it to quantize_"
        if any(spec.rhs.columns != "plain" for spec in self.steps):
            return "only a frozen weight can have its columns transformed; pass this recipe to quantize_"
        if self.reuses_rows:
            return None
        for role, spec in self.along_rows().items():
            if spec is not None and spec.kernel is None and not spec.simulated:
                casts = " by ".join(f"{cast.format} in blocks of {cast.block}" for cast in getattr(self, role).casts)
                return (
                    f"no GPU kernel computes {role} from {casts}. A scale must not change along the summed axis, "
                    f"except in E4M3 blocks of {BLOCK}, and an E5M2 rhs needs an E4M3 lhs and tensor scales. "
                    "Change the casts, or pass simulated=True to the Matmul"
                )
        return None

    def why_not_storable(self) -> str | None:
        weight, (rows, group) = self.forward.rhs, self.forward.rhs.block
        if len(self.steps) > 1 or self.simulated:
            return "it is for training with fp8_backend; for frozen weights choose from " + _listed(FROZEN)
        if (rows is None and group) or (group and (group < 16 or group & (group - 1))):
            return f"no kernel reads blocks of {weight.block}; groups lie along rows and are a power of two from 16"
        return None

    def weight_only(self) -> Recipe:
        return Recipe(Matmul(None, self.forward.rhs))

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Recipe:
        return cls(**{**fields, **{role: Matmul.from_dict(fields[role]) for role in _ROLES if fields.get(role)}})


ROW = Cast(E4M3, PER_ROW)
TENSOR = Cast(E4M3, PER_TENSOR)
TENSOR_E5M2 = Cast(E5M2, PER_TENSOR)
UNIT = Cast(E4M3, PER_TENSOR, scaling="unit")
STRIP, SQUARE = (Cast(E4M3, (rows, BLOCK), exact_scale=True) for rows in (1, BLOCK))
# An exact scale makes a block's largest value exact. In a language model that is often an outlier which decides the
# result, so powers of two, which only the backward's rescaling needs, would move its predictions a fifth further.
EXACT_ROW, EXACT_TENSOR = replace(ROW, exact_scale=True), replace(TENSOR, exact_scale=True)
ROW_INT8, COLUMN_INT8 = Cast(INT8, PER_ROW), Cast(INT8, PER_COLUMN)
ROW_INT4 = Cast(INT4, PER_ROW, levels="tight")
GROUP_INT4, OFFSET_INT4 = Cast(INT4, (1, 32), levels="tight"), Cast(INT4, (1, 32), levels="asymmetric")

ROWWISE = Recipe(Matmul(ROW, ROW, fast_accumulation=True), Matmul(ROW, TENSOR, fast_accumulation=True))
# The weight gradient sums over every token, where the short accumulator's error grows to 17% at 65536 tokens.
ROWWISE_FP8_WGRAD = replace(ROWWISE, grad_weight=Matmul(ROW, ROW))
TENSORWISE = Recipe(
    Matmul(TENSOR, TENSOR, fast_accumulation=True), Matmul(TENSOR_E5M2, TENSOR), Matmul(TENSOR_E5M2, TENSOR)
)
SWITCHBACK = Recipe(Matmul(ROW_INT8, ROW_INT8), Matmul(ROW_INT8, COLUMN_INT8))


def _microscaled(format: Format) -> Recipe:
    across, down = Cast(format, (1, 32)), Cast(format, (32, 1))
    simulated = functools.partial(Matmul, simulated=True)
    return Recipe(simulated(across, across), simulated(across, down), simulated(down, down))


def _research(forward: Format, backward: Format, *, runs: bool = True, saved: Format | None = None) -> Recipe:
    """Return the recipe of bitsandbytes' research layers. `saved` is the format of X in the weight gradient."""

    def cast(format: Format, in_runs: bool = False) -> Cast:
        return Cast(format, PER_ROW if in_runs else PER_TENSOR, exact_scale=True, flattened=in_runs)

    return Recipe(
        Matmul(cast(forward, runs), cast(forward), simulated=True),
        Matmul(cast(backward, runs), cast(forward), simulated=True),
        Matmul(cast(backward), cast(saved or forward), simulated=True),
    )


TRAINING = {
    "rowwise_fp8_wgrad": ROWWISE_FP8_WGRAD,
    "rowwise": ROWWISE,
    "tensorwise": TENSORWISE,
    "blockwise": Recipe(Matmul(STRIP, SQUARE), Matmul(STRIP, SQUARE), Matmul(STRIP, STRIP).transposed(lhs=True)),
    "int8_training": replace(SWITCHBACK, grad_weight=Matmul(COLUMN_INT8, COLUMN_INT8)),
    "switchback": SWITCHBACK,
}
SIMULATED = {
    "mxfp8": _microscaled(E4M3),
    "mxfp4": _microscaled(E2M1),
    "sim_fp8": _research(E4M3, E5M2),
    "sim_fp8_mixed": replace(_research(E4M3, E5M2), grad_weight=None),
    "sim_fp8_global": _research(E4M3, E5M2, runs=False),
    "sim_int8": _research(INT8, INT8),
    "sim_int4": _research(INT4, INT4),
    "sim_fp4": _research(E3M0, E5M2, saved=E5M2),
}
FROZEN = {
    name: Recipe(forward)
    for name, forward in {
        "float8": Matmul(EXACT_ROW, EXACT_ROW, fast_accumulation=True),
        "float8_tensorwise": Matmul(EXACT_TENSOR, EXACT_TENSOR, fast_accumulation=True),
        "float8_static": Matmul(replace(EXACT_TENSOR, scaling="static"), EXACT_TENSOR, fast_accumulation=True),
        "float8_weight_only": Matmul(None, EXACT_ROW),
        "float8_cast": Matmul(UNIT, UNIT, fast_accumulation=True),
        "float8_blockwise": Matmul(STRIP, SQUARE),
        "int8_w8a8_dq": Matmul(ROW_INT8, ROW_INT8),
        "int8_w8a16_wo": Matmul(None, ROW_INT8),
        "int4_w4a16_wo": Matmul(None, replace(OFFSET_INT4, columns="balanced")),
        "int4_w4a16_zp": Matmul(None, replace(OFFSET_INT4, levels="zero_point")),
        "int4_w4a8_dq": Matmul(Cast(INT8, levels="asymmetric"), GROUP_INT4),
        "int4_w4a4_dq": Matmul(GROUP_INT4, replace(GROUP_INT4, columns="rotated")),
        "llm_int8": Matmul(ROW_INT8, ROW_INT8, outlier_threshold=6.0),
        "llm_int8_static": Matmul(ROW_INT8, ROW_INT8, outlier_threshold=6.0, fixed_outliers=True),
    }.items()
}
# What `int4_wo` and `int4_w4a4` meant at first. Stored models still have these.
FORMER = {"int4_wo_v1": Recipe(Matmul(None, OFFSET_INT4)), "int4_w4a4_v1": Recipe(Matmul(ROW_INT4, ROW_INT4))}
ALIASES = {
    "rowwise_with_gw_hp": "rowwise",
    "fp8_w8a8_dq": "float8",
    "float8_wo": "float8_weight_only",
    "fp8_w8a16_wo": "float8_weight_only",
    "int8": "int8_w8a8_dq",
    "int8_weight_only": "int8_w8a16_wo",
    "int8_wo": "int8_w8a16_wo",
    "int4_weight_only": "int4_w4a16_wo",
    "int4_wo": "int4_w4a16_wo",
    "w4a16": "int4_w4a16_zp",
    "int4": "int4_w4a8_dq",
    "int4_w4a4": "int4_w4a4_dq",
}
RECIPES = TRAINING | SIMULATED | FROZEN | FORMER
RECIPES |= {alias: RECIPES[name] for alias, name in ALIASES.items()}


def _listed(recipes: dict[str, Recipe]) -> str:
    return ", ".join(repr(name) for name in recipes if name not in ALIASES | FORMER)


def _look_up(recipe: str | Recipe) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str):
        raise TypeError(f"recipe must be a name, a Recipe or a {{regex: recipe}} dict, not {recipe!r}")
    if recipe.lower() in RECIPES:
        return RECIPES[recipe.lower()]
    nearest = difflib.get_close_matches(recipe.lower(), RECIPES, n=1, cutoff=0.4)
    hint = f"; did you mean {nearest[0]!r}?" if nearest else "."
    raise ValueError(f"unknown recipe {recipe!r}{hint} Choose from {_listed(RECIPES)}")


def get_recipe(
    recipe: str | Recipe,
    *,
    group_size: int | None = None,
    outlier_threshold: float | None = None,
    input_format: Format | None = None,
    weight_format: Format | None = None,
    calibration_calls: int | None = None,
    dequantized_backward: bool | None = None,
) -> Recipe:
    """Look a recipe up by its case-insensitive name, and change it as the options say.

    Args:
        group_size: How many consecutive weights of a row share a scale.
        outlier_threshold: For int8: input columns that hold this magnitude are multiplied unquantized.
        input_format, weight_format: Such as E5M2.
        calibration_calls: How many calls calibrate a layer when `calibrate` is not used.
        dequantized_backward: For frozen weights: compute the input gradient in the model's precision.
    """
    found = _look_up(recipe)
    lhs, rhs = found.forward.lhs, found.forward.rhs
    if input_format is not None:
        if lhs is None:
            raise ValueError(f"{found.name!r} does not quantize its input; leave input_format out")
        lhs = replace(lhs, format=input_format)
    if weight_format is not None:
        rhs = replace(rhs, format=weight_format)
    if group_size is not None:
        rhs = replace(rhs, block=(1, group_size))
    if calibration_calls is not None:
        if not found.forward.calibrated:
            raise ValueError(f"{found.name!r} needs no calibration; leave calibration_calls out")
        found = replace(found, calibration_calls=calibration_calls)
    if dequantized_backward is not None:
        found = replace(found, dequantized_backward=dequantized_backward)
    threshold = found.forward.outlier_threshold if outlier_threshold is None else outlier_threshold
    return replace(found, forward=replace(found.forward, lhs=lhs, rhs=rhs, outlier_threshold=threshold))


@dataclass(frozen=True)
class AttentionRecipe:
    """Attention's forward with int8 queries and keys, and e4m3 probabilities and values. `attention="fp8"` names it.

    Attributes:
        min_tokens: A call with fewer queries or fewer keys keeps its precision, even with `when="always"`.
    """

    min_tokens: int = 128

    def __post_init__(self) -> None:
        if type(self.min_tokens) is not int or self.min_tokens < 1:
            raise ValueError(f"min_tokens must be a whole number from 1, such as 4096, not {self.min_tokens!r}")

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def get_attention_recipe(attention: str | AttentionRecipe | None) -> AttentionRecipe | None:
    if attention is None or isinstance(attention, AttentionRecipe):
        return attention
    if attention != "fp8":
        raise ValueError(f"attention={attention!r} is not an option; choose None, 'fp8' or an AttentionRecipe")
    return AttentionRecipe()
