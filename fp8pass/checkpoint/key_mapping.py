"""Matching a file's keys to a model's: prefixes, wrappers, older names, and experts that are stored one by one."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection
from typing import Any

from torch import nn

from fp8pass._torch.dynamo import WRAPPER_ATTRIBUTES
from fp8pass.checkpoint import flux, single_files
from fp8pass.checkpoint.entries import Entry
from fp8pass.checkpoint.experts import stack_experts, turn_stacks
from fp8pass.checkpoint.lazy import converted
from fp8pass.checkpoint.places import Place, walk
from fp8pass.report import abbreviate

_BUNDLED = "model.diffusion_model."  # beside text encoders and a VAE, or alone
_WRAPPERS = re.compile(rf"(?<![^.])({'|'.join([*WRAPPER_ATTRIBUTES, 'base_layer'])})\.")
_SCALE = re.compile(r"scale|zero_point|offset|SCB|absmax|amax|quant|g_idx")
_CACHE_SCALE = re.compile(r"\.((q|k|v|kv|prob)_(scale|zero_point)|[kv]_proj\.output_scale)$")
_STALE = re.compile(r"(^|\.)(rotary_emb\.inv_freq|position_ids|attn\.masked_bias)$")


def from_transformers(name: str) -> Any:
    """Return a name from transformers' modeling_utils, or None if that is not imported or is too old to have it."""
    return getattr(sys.modules.get("transformers.modeling_utils"), name, None)


def is_transformers(module: nn.Module) -> bool:
    return isinstance(module, from_transformers("PreTrainedModel") or ())


def find_prefix(file_keys: Collection[str], model_keys: Collection[str]) -> str:
    in_file, in_model = (any(key.startswith(_BUNDLED) for key in keys) for keys in (file_keys, model_keys))
    return _BUNDLED if in_file and not in_model else ""


def drop_cache_scales(entries: dict[str, Entry], places: dict[str, Place]) -> list[str]:
    """Remove the scales of an FP8 key-value cache, on which the model's outputs do not depend, and return a warning."""
    own = {key.rpartition(".")[2] for key in places}
    keys = [key for key in entries if _CACHE_SCALE.search(key) and key.rpartition(".")[2] not in own]
    for key in keys:
        del entries[key]
    return [f"the key-value cache is not quantized, so its scales were left out ({abbreviate(keys)})"] if keys else []


def drop_zero_biases(entries: dict[str, Entry], places: dict[str, Place]) -> None:
    """Remove the biases of zeros that AutoGPTQ stores for quantized layers that have none."""
    for key in [key for key in entries if key.endswith(".bias") and key not in places]:
        weight = key.removesuffix("bias") + "weight"
        if weight in places and weight in entries and entries[weight].recipe and not entries[key].values().any():
            del entries[key]


def refuse_unused_scales(entries: dict[str, Entry], places: dict[str, Place]) -> None:
    """Raise if a scale has no use, since its weight would load and give noise. Call it before keys are renamed."""
    own = {key.rpartition(".")[2] for key in places}
    for key, entry in entries.items():
        name, dot, attribute = key.rpartition(".")
        if _SCALE.search(attribute) and attribute not in own:
            nearby = (name + dot + "weight", name, re.sub(r"_scale\w*$", "", key))
            weights = [entries[other] for other in nearby if other != key and other in entries]
            if any(len(weight.shape) > 1 for weight in weights):
                kind = "has its scale already" if weights[0].recipe else f"is {weights[0].dtype}"
                raise ValueError(
                    f"{entry.origin} is an unknown or unused scale: its weight {kind}. "
                    "Load the 16-bit weights with recipe= instead, or remove the key if it is stale"
                )


def _rekeyed(entries: dict[str, Entry], names: dict[str, str]) -> dict[str, Entry]:
    result: dict[str, Entry] = {}
    for key, entry in entries.items():
        if result.setdefault(names[key], entry) is not entry:
            raise ValueError(f"{entry.origin} and {result[names[key]].origin} both mean {names[key]!r}; remove one")
    return result


def _unwrapped(entries: dict[str, Entry], places: dict[str, Place]) -> dict[str, Entry]:
    names = {key: _WRAPPERS.sub("", key) for key in entries}
    for prefix in ("module.", "base_model.model."):  # DDP's and PEFT's
        if all(name.startswith(prefix) for name in names.values()) and not any(n in places for n in names.values()):
            names = {key: name.removeprefix(prefix) for key, name in names.items()}
    return _rekeyed(entries, names)


def _transposes_if_needed(transform: Any) -> bool:
    steps = getattr(transform, "operations", ())
    return bool(steps) and all(getattr(step, "check_dims", False) for step in steps)


def published_transposed(root: nn.Module, keys: Collection[str]) -> set[str]:
    """Return the keys of the expert stacks that transformers reads in either orientation, as Qwen3-VL-MoE's."""
    mapping = from_transformers("get_model_conversion_mapping")
    transforms = list(filter(_transposes_if_needed, mapping(root))) if mapping and is_transformers(root) else []
    return {key for key in keys if any(each.rename_source_key(key)[1] is not None for each in transforms)}


def _as_transformers_would(
    root: Any, entries: dict[str, Entry], places: dict[str, Place], ours: bool
) -> dict[str, Entry]:
    """Rename keys as transformers does. Its files keep older names, and may have or lack the base model's prefix."""
    mapping = from_transformers("get_model_conversion_mapping")
    transforms = mapping(root) if mapping else []
    modules, base = {name for name, _, _ in walk(root)}, f"{root.base_model_prefix}."
    names, either_way = {}, []
    for key in sorted(entries, key=lambda key: [part.zfill(9) if part.isdigit() else part for part in key.split(".")]):
        name, reordered = key, False
        for transform in transforms:
            if not hasattr(transform, "operations"):
                name = transform.rename_source_key(name)[0]
            elif transform.rename_source_key(name)[1] is not None:
                reordered |= not _transposes_if_needed(transform)
                either_way += [key] * (not ours and _transposes_if_needed(transform))
        spellings = (key, name) if ours else (name, key)  # we save a model's tensors as it holds them
        guesses = [guess for each in spellings for guess in (each, base + each, each.removeprefix(base))]
        near = [guess for guess in guesses if guess in places or re.sub(r"(\.\d+\.\w+)?\.\w+$", "", guess) in modules]
        names[key] = next((guess for guess in near if guess in places), near[0] if near else name)
        if reordered and not ours and names[key] in places:
            raise ValueError(
                f"{entries[key].origin} is one that transformers rearranges as it loads; use from_pretrained and "
                "quantize_, or pass a function as convert="
            )
    entries = _rekeyed(entries, names)
    turn_stacks(entries, places, [names[key] for key in either_way])
    return entries


def match_names(root: nn.Module, entries: dict[str, Entry], places: dict[str, Place], ours: bool) -> dict[str, Entry]:
    """Return the entries under the model's keys, which is what convert="auto" asks for."""
    entries = _unwrapped(entries, places)
    if converter := single_files.find_converter(root):
        return entries if ours else single_files.to_diffusers(root, converter, entries, places)
    if flux.applies(entries, places):
        return converted(entries, flux.to_diffusers)
    if is_transformers(root):
        entries = _as_transformers_would(root, entries, places, ours)
    stack_experts(entries, places)
    return entries


def stale_keys(root: nn.Module, keys: Collection[str]) -> set[str]:
    """Return the keys of buffers that older releases of the model saved, and of parts that it declares unused."""
    lists = [getattr(module, "_keys_to_ignore_on_load_unexpected", None) or () for _, module, _ in walk(root)]
    patterns = [_STALE, *map(re.compile, {pattern for patterns in lists for pattern in patterns})]
    return {key for key in keys if any(pattern.search(key) for pattern in patterns)}
