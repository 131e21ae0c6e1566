"""A model's entries as compressed-tensors names and describes them, for vLLM and transformers."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fp8pass.checkpoint.entries import Entry, keeps_values, recast, rows
from fp8pass.checkpoint.key_mapping import from_transformers, is_transformers
from fp8pass.checkpoint.native import tensors_of
from fp8pass.formats import E4M3, INT8, PER_ROW, PER_TENSOR, Cast
from fp8pass.frozen.targets import find_targets
from fp8pass.layers.structure import join
from fp8pass.recipes import FROZEN, Recipe
from fp8pass.report import abbreviate, warn

# vLLM runs each of these as one layer.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("query", "key", "value"),
)
# vLLM runs 8-bit experts only under these, and so never weight-only.
_FOR_EXPERTS = tuple(FROZEN[name] for name in ("float8", "float8_blockwise", "int8_w8a8_dq"))
_WAY_OUT = "save with format='fp8pass'"


def _arguments(cast: Cast, row: str) -> dict[str, Any]:
    """Its QuantizationArgs. `row` is the side's word for one."""
    fields: dict[str, Any] = {"num_bits": 8, "type": "int" if cast.format == INT8 else "float", "symmetric": True}
    fields["dynamic"] = row == "token" and cast.scaling == "dynamic"
    if cast.block in (PER_ROW, PER_TENSOR):
        return fields | {"strategy": row if cast.per_row else "tensor"}
    if cast.block[0] == 1:
        return fields | {"strategy": "group", "group_size": cast.block[1]}
    return fields | {"strategy": "block", "block_structure": list(cast.block)}


def _scheme(key: str, recipe: Recipe) -> dict[str, Any]:
    step = recipe.forward
    formats = {cast.format for cast in step.casts}
    int8 = formats == {INT8} and step.kernel == "int8" and step.outlier_threshold is None
    named = all(cast.block in (PER_ROW, PER_TENSOR) or None not in cast.block for cast in step.casts)
    if not (named and (int8 or formats == {E4M3})):
        raise ValueError(
            f"{key!r} is frozen as {recipe.name!r}, and the export holds only e4m3 recipes and 'int8'; {_WAY_OUT}"
        )
    return {
        "weights": _arguments(step.rhs, "channel"),
        "input_activations": step.lhs and _arguments(step.lhs, "token"),
        "format": "int-quantized" if int8 else "float-quantized" if step.lhs else "naive-quantized",
    }


def _check_fused(entries: dict[str, Entry]) -> None:
    groups: dict[object, dict[str, Recipe | None]] = {}
    for key, entry in entries.items():
        parent, _, name = key.removesuffix(".weight").rpartition(".")
        fused = next((names for names in _FUSED if name in names), None)
        if len(entry.shape) == 3 or (fused and len(entry.shape) == 2):  # and so it runs a module's stacks of experts
            groups.setdefault((parent, len(entry.shape) == 3 or fused), {})[key] = entry.recipe
    for members in groups.values():
        if len(set(members.values())) > 1:
            states = ", ".join(f"{key!r} is {r.name if r else 'not frozen'}" for key, r in members.items())
            raise ValueError(f"vLLM runs these as one layer, but {states}; freeze them alike, or {_WAY_OUT}")


def _with_quantized_inputs(entries: dict[str, Entry]) -> dict[str, Entry]:
    """The frozen stacks of experts whose values suit a recipe that vLLM runs, under that recipe."""

    def under(recipe: Recipe, entry: Entry) -> Entry:
        return replace(entry, recipe=recipe, read=lambda: recast(entry.read(), recipe))

    return {
        key: under(recipe, entry)
        for key, entry in entries.items()
        for recipe in _FOR_EXPERTS
        if entry.recipe and len(entry.shape) == 3 and keeps_values(entry.recipe.forward.rhs, recipe.forward.rhs)
    }


def _reverted(root: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """What save_pretrained would write, which is the layout that other readers know."""
    revert = from_transformers("revert_weight_conversion")
    return revert(root, dict(state)) if revert and is_transformers(root) else state


def _experts(root: Any, key: str, entry: Entry) -> dict[str, Entry]:
    """A stack of experts as one matrix each. Row numbers go through the conversion in place of the weights."""
    count, width = entry.laid_out.matrix
    numbers = _reverted(root, {key: torch.arange(count, device="cpu").view(*entry.shape[:2], 1).repeat(1, 1, 2)})
    if not all(name.endswith(".weight") and part.dim() == 2 and part.shape[1] == 2 for name, part in numbers.items()):
        if entry.recipe:
            raise ValueError(f"compressed-tensors has no layout for the stack {key!r}; exclude it, or {_WAY_OUT}")
        return {}
    matrix = entry if entry.recipe else replace(entry, shape=(count, width), read=lambda: entry.read().flatten(0, 1))
    return {name: rows(matrix, int(part.min()), int(part.max()) + 1) for name, part in numbers.items()}


def export(root: Any, entries: dict[str, Entry]) -> tuple[dict[str, Entry], dict[str, Any]]:
    """The entries by their keys in the file, and the quantization_config."""
    if not any(entry.recipe for entry in entries.values()):
        raise ValueError("no layer of this model is frozen, so there is nothing to export; call quantize_ first")
    _check_fused(entries)
    stacks = _with_quantized_inputs(entries)
    entries = entries | stacks
    targets = {name if name in entries else join(name, "weight") for name in find_targets(root)}
    blanks = {key: torch.empty(entry.shape, device="meta") for key, entry in entries.items()}
    renamed = {id(blank): key for key, blank in _reverted(root, blanks).items()}
    result: dict[str, Entry] = {}
    groups: dict[Recipe | None, dict[str, None]] = {}
    groups[None] = dict.fromkeys(key.removesuffix(".weight") for key in sorted(targets - entries.keys()))  # tied heads
    for key, entry in entries.items():
        if entry.recipe and entry.transposed:
            raise ValueError(f"{key!r} belongs to a Conv1D, which compressed-tensors does not quantize; {_WAY_OUT}")
        parts = _experts(root, key, entry) if key in targets and len(entry.shape) == 3 else {}
        result |= (parts := parts or {renamed.get(id(blanks[key]), key): entry})
        if key in targets or entry.recipe:  # transformers goes by the modules' names, and vLLM by the file's
            module = key.rpartition(".")[0]
            if key in stacks:  # transformers finds the experts' scheme only by a pattern
                module = f"re:{re.escape(module)}$"
            for name, part in [(module, next(iter(parts.values()))), *parts.items()]:
                groups.setdefault(part.recipe, {})[name.removesuffix(".weight")] = None
    ignored = list(groups.pop(None))
    schemes = [
        _scheme(next(iter(names)), recipe) | {"targets": list(names)} for recipe, names in groups.items() if recipe
    ]
    if len(schemes) == 1 and not any(len(entry.shape) == 3 for entry in entries.values() if entry.recipe):
        schemes[0]["targets"] = ["Linear"]
    if stacks:
        warn(
            f"vLLM cannot run weight-only experts, so the export has it quantize the inputs of "
            f"{abbreviate(list(stacks))}. "
            "Their weights keep their values. To keep the inputs in 16 bits, exclude the experts from quantize_"
        )
    formats = {scheme["format"] for scheme in schemes}
    return result, {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": scheme for index, scheme in enumerate(schemes)},
        "ignore": ignored,
        "kv_cache_scheme": None,
    }


def exported_tensors(key: str, entry: Entry) -> dict[str, Tensor]:
    tensors = tensors_of(key, entry)
    if entry.recipe is None:
        return tensors
    if (inputs := entry.recipe.forward.lhs) and inputs.scaling == "unit":
        tensors[key.removesuffix("weight") + "input_scale"] = torch.ones(1, device="cpu")
    return {name: torch.atleast_1d(tensor) for name, tensor in tensors.items()}
