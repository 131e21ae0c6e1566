"""One frozen weight as compressed-tensors describes and stores it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fp8pass.checkpoint.codes import pack_words
from fp8pass.checkpoint.entries import Entry
from fp8pass.checkpoint.native import tensors_of
from fp8pass.formats import BLOCK, E4M3, INT4, INT8, PER_ROW, PER_TENSOR, Cast
from fp8pass.frozen.weights import freeze
from fp8pass.kernels import reference
from fp8pass.recipes import Recipe

WAY_OUT = "save with format='fp8pass'"
_VLLM_GROUPS = (32, 64, 128)  # those of its Marlin kernels, which cover every group size of its other bf16 kernels


def is_packed(recipe: Recipe) -> bool:
    """Return whether a recipe is stored as W4A16 or W8A16, with its integers packed into words."""
    step = recipe.forward
    return step.lhs is None and step.rhs.format.is_integer and step.rhs.block[0] == 1


def exportable(recipe: Recipe, experts: bool = False) -> Recipe:
    """Return the nearest weight-only recipe that the export holds exactly. Any other recipe is returned as it is.

    The format has no column factors, and its offsets are whole steps. vLLM runs those only for int4 outside experts.
    """
    cast = recipe.forward.rhs
    if recipe.forward.lhs is not None:
        return recipe
    if is_packed(recipe) and (cast.has_offset or cast.levels == "nf4"):
        cast = replace(cast, levels="symmetric" if cast.format != INT4 else "tight" if experts else "zero_point")
    return replace(recipe, forward=replace(recipe.forward, rhs=replace(cast, columns="plain")))


def rounded_again(entry: Entry, recipe: Recipe) -> Entry:
    return replace(entry, recipe=recipe, read=lambda: freeze(entry.values(), recipe))


def _arguments(cast: Cast, row: str) -> dict[str, Any]:
    """Return a cast as QuantizationArgs. `row` is "channel" for a weight, and "token" for an input."""
    kind, bits = "int" if cast.format.is_integer else "float", 4 if cast.format == INT4 else 8
    fields: dict[str, Any] = {"num_bits": bits, "type": kind, "symmetric": not cast.has_offset}
    fields["dynamic"] = row == "token" and cast.scaling == "dynamic"
    if cast.block in (PER_ROW, PER_TENSOR):
        return fields | {"strategy": row if cast.per_row else "tensor"}
    if cast.block[0] == 1:
        return fields | {"strategy": "group", "group_size": cast.block[1]}
    return fields | {"strategy": "block", "block_structure": list(cast.block)}


def describe(name: str, recipe: Recipe) -> dict[str, Any]:
    """Return a recipe's config group, less its targets. `name` is the layer that an error should blame."""
    step = recipe.forward
    formats = {cast.format for cast in step.casts}
    int8 = formats == {INT8} and step.kernel == "int8" and step.outlier_threshold is None
    named = all(cast.block in (PER_ROW, PER_TENSOR) or None not in cast.block for cast in step.casts)
    named &= step.rhs.columns == "plain"
    if not (named and (int8 or is_packed(recipe) or formats == {E4M3})):
        raise ValueError(
            f"{name} is frozen as {recipe.name!r}, and the export holds only e4m3 recipes, 'int8', and weight-only "
            f"int8 and int4; {WAY_OUT}"
        )
    layout = "pack" if is_packed(recipe) else "int" if int8 else "float" if step.lhs else "naive"
    return {
        "weights": _arguments(step.rhs, "channel"),
        "input_activations": step.lhs and _arguments(step.lhs, "token"),
        "format": f"{layout}-quantized",
    }


def why_not_for_vllm(recipe: Recipe) -> str | None:
    """Return why vLLM has no kernel for a recipe that the export can hold, if it has none."""
    lhs, cast = recipe.forward.lhs, recipe.forward.rhs
    if cast.format.is_fp8:
        if cast.grouped and cast.block != (BLOCK, BLOCK):
            return f"vLLM runs e4m3 with a scale for each tensor, row or {BLOCK} x {BLOCK} block, as 'float8' has"
    elif cast.grouped and cast.block[1] not in _VLLM_GROUPS:
        return f"vLLM runs integer weights in groups of {' or '.join(map(str, _VLLM_GROUPS))}, or by row"
    elif lhs and not lhs.per_row:
        return "vLLM quantizes dynamic int8 inputs by token, as 'int8' does"
    return None


def exported_tensors(key: str, entry: Entry) -> dict[str, Tensor]:
    tensors = tensors_of(key, entry)
    if entry.recipe is None:
        return tensors
    step = entry.recipe.forward
    if step.lhs and step.lhs.scaling == "unit":
        tensors[key.removesuffix("weight") + "input_scale"] = torch.ones(1, device="cpu")
    if is_packed(entry.recipe):
        tensors[key + "_packed"] = pack_words(reference.unpack(tensors.pop(key), entry.shape[1]), step.rhs.format)
        if (offset := tensors.pop(key + "_offset", None)) is not None:  # the zero points are packed along the outputs
            zeros = (-offset / tensors[key + "_scale"]).nan_to_num(0.0).round().to(torch.int8)
            tensors[key + "_zero_point"] = pack_words(zeros.T, step.rhs.format).T
            tensors[key + "_scale"] = tensors[key + "_scale"].to(entry.dtype)
        tensors[key + "_shape"] = torch.tensor(entry.shape, device="cpu")
    return {name: torch.atleast_1d(tensor) for name, tensor in tensors.items()}
