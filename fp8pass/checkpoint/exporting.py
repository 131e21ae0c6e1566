"""A model's entries as compressed-tensors names and groups them, for vLLM and transformers."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fp8pass.checkpoint.entries import Entry, keeps_values, recast, rows, transposed
from fp8pass.checkpoint.experts import STACKS
from fp8pass.checkpoint.export_schemes import WAY_OUT, describe, exportable, is_packed, rounded_again, why_not_for_vllm
from fp8pass.checkpoint.key_mapping import from_transformers, is_transformers, published_transposed
from fp8pass.frozen.targets import find_targets
from fp8pass.layers.structure import join
from fp8pass.recipes import FROZEN, Recipe
from fp8pass.report import abbreviate, warn

Reader = Literal["vllm", "transformers"] | None
Parts = dict[str, Entry]  # what one tensor of the model becomes, by its keys in the file

# vLLM runs each of these as one layer.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("query", "key", "value"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
# vLLM runs experts with a scale for each row or block only under these, and so never weight-only.
_FOR_EXPERTS = tuple(FROZEN[name] for name in ("float8", "float8_blockwise", "int8_w8a8_dq"))


def _fused_groups(entries: dict[str, Entry]) -> Iterable[list[str]]:
    """Return the keys of the weights that vLLM runs as one layer, as it does a module's stacks of experts."""
    groups: dict[object, list[str]] = {}
    for key, entry in entries.items():
        parent, _, name = key.removesuffix(".weight").rpartition(".")
        fused = next((names for names in _FUSED if name in names), None)
        if len(entry.shape) == 3 or (fused and len(entry.shape) == 2):
            groups.setdefault((parent, len(entry.shape) == 3 or fused), []).append(key)
    return groups.values()


def _check(entries: dict[str, Entry]) -> None:
    if not any(entry.recipe for entry in entries.values()):
        raise ValueError("no layer of this model is frozen, so there is nothing to export; call quantize_ first")
    for keys in _fused_groups(entries):
        recipes = {key: entries[key].recipe for key in keys}
        if len(set(recipes.values())) > 1:
            states = ", ".join(f"{key!r} is {r.name if r else 'not frozen'}" for key, r in recipes.items())
            raise ValueError(f"vLLM runs these as one layer, but {states}; freeze them alike, or {WAY_OUT}")
    for key, entry in entries.items():
        if entry.recipe and entry.transposed and len(entry.shape) == 2:
            raise ValueError(f"{key!r} belongs to a Conv1D, which compressed-tensors does not quantize; {WAY_OUT}")


def _reverted(root: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the state as save_pretrained would write it, which is the layout that other readers know."""
    revert = from_transformers("revert_weight_conversion")
    return revert(root, dict(state)) if revert and is_transformers(root) else state


def _one_by_one(root: nn.Module, key: str, entry: Entry, usual_names: bool) -> Parts:
    """Return a stack of experts as one matrix each, or {} if a plain one is stored whole.

    Row numbers go through transformers' conversion in place of the weights. With `usual_names` there is no such
    conversion, and the matrices are named as llm-compressor names them.
    """
    count, width = entry.shape[0] * entry.shape[1], entry.shape[2]
    numbers = {key: torch.arange(count, device="cpu").view(*entry.shape[:2], 1).repeat(1, 1, 2)}
    module, _, attribute = key.rpartition(".")
    if not usual_names:
        numbers = _reverted(root, numbers)
    elif names := next(iter(STACKS.get(attribute, ())), None):
        numbers = {
            f"{module}.{index}.{name}.weight": part
            for index, expert in enumerate(numbers[key])
            for name, part in zip(names, expert.chunk(len(names)), strict=True)
        }
    matrices = all(name.endswith(".weight") and part.shape[1:] == (2,) for name, part in numbers.items())
    if not matrices or entry.transposed:
        if entry.recipe:
            raise ValueError(f"compressed-tensors has no layout for the stack {key!r}; exclude it, or {WAY_OUT}")
        return {}
    matrix = entry if entry.recipe else replace(entry, shape=(count, width), read=lambda: entry.read().flatten(0, 1))
    return {name: rows(matrix, int(part.min()), int(part.max()) + 1) for name, part in numbers.items()}


def _split(root: nn.Module, entries: dict[str, Entry], targets: set[str], reader: Reader) -> dict[str, Parts]:
    """Return each of the model's tensors under the keys that it has in the file."""
    either_way = published_transposed(root, entries)
    blanks = {key: torch.empty(entry.shape, device="meta") for key, entry in entries.items() if key not in either_way}
    renamed = {id(blank): key for key, blank in _reverted(root, blanks).items()}
    result = {}
    for key, entry in entries.items():
        apart = key in targets and len(entry.shape) == 3 and (key not in either_way or reader == "vllm")
        parts = _one_by_one(root, key, entry, key in either_way) if apart else {}
        result[key] = parts or {renamed.get(id(blanks.get(key)), key): entry}
    return result


def _why_plain(entry: Entry, parts: Parts, reader: Reader) -> str | None:
    """Return why a frozen weight cannot be quantized in the file, or None if it can."""
    if entry.recipe is None:
        return None
    cast = entry.recipe.forward.rhs
    if any(len(part.shape) == 3 for part in parts.values()):
        return "transformers reads this model's experts only unquantized; pass reader='vllm' to keep them quantized"
    sizes = [pair for part in parts.values() for pair in zip(part.shape, cast.block, strict=True)]
    if any(size and length % size for length, size in sizes):
        return (
            f"readers take only whole blocks of {cast.block}; a recipe with scales by row, such as 'float8', fits all"
        )
    if reader == "transformers" and len(entry.shape) == 3 and cast.format.is_fp8 and cast.grouped:
        return "transformers does not read experts with blocks of FP8; the recipe 'float8' suits it"
    return None


def _spared(entries: dict[str, Entry], files: dict[str, Parts], reader: Reader) -> dict[str, str]:
    """Return the frozen weights that are written as plain ones, each with the reason."""
    reasons = {key: why for key, entry in entries.items() if (why := _why_plain(entry, files[key], reader))}
    for keys in _fused_groups(entries):
        if why := next((reasons[key] for key in keys if key in reasons), None):
            reasons |= dict.fromkeys(keys, why)
    if all(key in reasons for key, entry in entries.items() if entry.recipe):
        key, why = next(iter(reasons.items()))
        raise ValueError(f"no layer would be quantized in the export, {key!r} among them, as {why}. Or {WAY_OUT}")
    return reasons


def _plain(entry: Entry) -> Entry:
    return Entry(entry.origin, entry.shape, entry.dtype, lambda: entry.values().to(entry.dtype))


def _under(recipe: Recipe, entry: Entry) -> Entry:
    return replace(entry, recipe=recipe, read=lambda: recast(entry.read(), recipe))


def _as_published(root: nn.Module, result: dict[str, Entry]) -> dict[str, Entry]:
    """Qwen3-VL-MoE's stacks as (experts, inputs, outputs). transformers tells by the shape, so none may be square."""
    stacks = {key: result[key] for key in published_transposed(root, result) if len(result[key].shape) == 3}
    square = {key.rpartition(".")[0] for key, entry in stacks.items() if entry.shape[1] == entry.shape[2]}
    return {key: transposed(entry) for key, entry in stacks.items() if key.rpartition(".")[0] not in square}


def _config(entries: dict[str, Entry], files: dict[str, Parts], targets: set[str]) -> dict[str, Any]:
    groups: dict[Recipe | None, dict[str, None]] = {}
    groups[None] = dict.fromkeys(key.removesuffix(".weight") for key in sorted(targets - entries.keys()))  # tied heads
    stacks: dict[str, Recipe | None] = {}
    for key, parts in files.items():
        recipe, module = next(iter(parts.values())).recipe, key.rpartition(".")[0]
        if key in targets or recipe:  # transformers goes by the modules' names, and vLLM by the file's
            members = [module, *(name.removesuffix(".weight") for name in parts)]
            if len(entries[key].shape) == 3:
                stacks[pattern := f"re:{re.escape(module)}$"] = recipe
                if recipe:  # transformers finds the experts' scheme only by a pattern
                    members[0] = pattern
                elif key in parts:  # vLLM asks about each expert's matrices, however they are stored
                    members.append(rf"re:{re.escape(module)}\..*")
            groups.setdefault(recipe, {}).update(dict.fromkeys(members))
    ignored = list(groups.pop(None))
    schemes: list[dict[str, Any]]
    schemes = [describe(repr(next(iter(names))), r) | {"targets": list(names)} for r, names in groups.items() if r]
    if len(schemes) == 1 and not any(stacks.values()):
        schemes[0]["targets"] = ["Linear"]
    if stacks and not any(stacks.values()) and any(scheme["weights"]["type"] == "int" for scheme in schemes):
        # transformers 5.27 unpacks even plain experts, unless their scheme is FP8. `ignore` keeps this one from use.
        schemes.append(describe("", FROZEN["float8_weight_only"]) | {"targets": list(stacks)})
    formats = {scheme["format"] for scheme in schemes}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": scheme for index, scheme in enumerate(schemes)},
        "ignore": ignored,
        "kv_cache_scheme": None,
    }


def export(root: nn.Module, entries: dict[str, Entry], reader: Reader) -> tuple[dict[str, Entry], dict[str, Any]]:
    """Return the entries by their keys in the file, and the quantization_config. Warn of each weight that changes."""
    _check(entries)
    targets = {name if name in entries else join(name, "weight") for name in find_targets(root)}
    files = _split(root, entries, targets, reader)
    spared, departures = _spared(entries, files, reader), dict[str, list[str]]()
    for key, entry in entries.items():
        if (recipe := entry.recipe) is None:
            continue
        parts, message = files[key], None
        fitting = [each for each in _FOR_EXPERTS if keeps_values(recipe.forward.rhs, each.forward.rhs)]
        if key in spared:
            files[key] = {name: _plain(part) for name, part in parts.items()}
            message = "the export holds {} dequantized, as " + spared[key]
        elif (nearest := exportable(recipe, len(entry.shape) == 3)) != recipe:
            files[key] = {name: rounded_again(part, nearest) for name, part in parts.items()}
            message = (
                "the export cannot hold the recipe of {}, so they are quantized a second time, which can lose more "
                "than fine-tuning gained. Load the 16-bit model, merge any adapter into it, and call "
                "quantize_(model, 'w4a16', data=batches), which is exported exactly"
            )
        elif len(entry.shape) == 3 and fitting and not (reader == "transformers" and is_packed(recipe)):
            files[key] = {name: _under(fitting[0], part) for name, part in parts.items()}
            message = (
                "vLLM cannot run weight-only experts, so the export has it quantize the inputs of {}. "
                "Their weights keep their values. To keep the inputs in 16 bits, exclude the experts from quantize_"
            ) * (reader != "transformers" and recipe.forward.lhs is None)
            if reader is None and fitting[0] != FROZEN["float8"]:
                unread = "transformers does not read {} in this form; for it, pass reader='transformers'"
                message = f"{message}. {unread.format('experts')}" if message else unread
        if message:
            departures.setdefault(message, []).append(key)
        exported = next(iter(files[key].values())).recipe
        if exported and reader != "transformers" and (why := why_not_for_vllm(exported)):
            if reader == "vllm":
                raise ValueError(
                    f"{key!r} is {recipe.forward.rhs.format} in blocks of {recipe.forward.rhs.block}, and {why}; "
                    "freeze the 16-bit weights that way, or load this model with such a recipe="
                )
            departures.setdefault(f"only transformers can run {{}}: {why}", []).append(key)
    config = _config(entries, files, targets)
    for message, keys in departures.items():
        warn(message.replace("{}", abbreviate(keys)))
    result = {name: part for parts in files.values() for name, part in parts.items()}
    return result | _as_published(root, result), config
