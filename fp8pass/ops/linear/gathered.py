"""A weight that FSDP2 gathered in FP8, as an operand of a linear layer's matmuls."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8pass._torch.distributed import GatheredWeight
from fp8pass.formats import Cast
from fp8pass.ops.quantize import TRANSPOSE_CAST, Quantized
from fp8pass.recipes import Recipe


def why_not_gathered(recipe: Recipe) -> str | None:
    """Return why a recipe cannot work from a weight's FP8 rows alone, if it cannot."""
    cast = recipe.forward.rhs
    if recipe.reuses_rows and cast.per_row and (recipe.grad_input or recipe.forward).rhs.format == cast.format:
        return None
    return (
        f"the recipe {recipe.name!r} does not take both casts of a weight from its FP8 rows; "
        "use 'rowwise_fp8_wgrad' or 'rowwise'"
    )


def gathered_rows(weight: Tensor, cast: Cast) -> Quantized | None:
    """Return a weight's FP8 rows and scales if FSDP2 gathered it under this cast, or else None."""
    if not (isinstance(weight, GatheredWeight) and cast.per_row and weight.rows.dtype == cast.format.dtype):
        return None
    rows, scale = weight.rows, weight.scale
    if missing := int(weight.shape[0] - rows.shape[0]):
        rows = F.pad(rows.view(torch.uint8), (0, 0, 0, missing)).view(rows.dtype)
        scale = F.pad(scale, (0, 0, 0, missing))
    return Quantized(rows, scale)


def transpose_gathered(weights: Sequence[Tensor], inverse: Tensor, cast: Cast) -> Tensor | None:
    """Do what `transpose` does if all the weights were gathered in FP8, or else return None."""
    gathered = [weight for weight in weights if isinstance(weight, GatheredWeight)]
    if len(gathered) < len(weights):
        return None
    return TRANSPOSE_CAST([w.rows for w in gathered], [w.scale * inverse for w in gathered], cast.format.dtype)
