"""save: a model's tensors as a folder of safetensors shards, with its config and tokenizer."""

from __future__ import annotations

import copy
import functools
import json
import os
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import save_file
from torch import nn

from fp8pass.checkpoint import export_schemes, exporting, native
from fp8pass.checkpoint.entries import Entry
from fp8pass.checkpoint.folders import replacing
from fp8pass.checkpoint.key_mapping import is_transformers
from fp8pass.checkpoint.places import Place, base_model, find_places
from fp8pass.frozen import checksums
from fp8pass.frozen.calibration import still_calibrating
from fp8pass.frozen.targets import compute_dtype
from fp8pass.frozen.weights import layout, stored_bytes
from fp8pass.layers.selection import check_option
from fp8pass.layers.structure import check_model
from fp8pass.progress import track
from fp8pass.report import abbreviate, warn


def _entry(place: Place) -> Entry:
    key, tensor, (module, attribute) = place.keys[0], place.tensor, place.holders[0]
    if tensor.is_meta:
        raise ValueError(f"{key!r} is on the meta device and has no values; save the model before offloading it")
    if not place.frozen:
        return Entry(key, tuple(tensor.shape), tensor.dtype, tensor.detach)
    slot, read = module.frozen_slots[attribute], functools.partial(module.frozen_weight, attribute)
    return Entry(key, slot.shape.sizes, tensor.dtype, read, slot.recipe, slot.shape.transposed)


def _split(entries: dict[str, Entry], limit: int) -> list[dict[str, Entry]]:
    """Group the entries into shards. A weight stays with its scales, so one over the limit gets a shard to itself."""
    shards: list[dict[str, Entry]] = [{}]
    used = 0
    for key, entry in entries.items():
        fields: Any = layout(entry.laid_out.matrix, entry.recipe) if entry.recipe else {"data": entry}
        if clashes := [name for f in fields if f != "data" and (name := native.field_key(key, f)) in entries]:
            raise ValueError(f"the model has a tensor {clashes[0]!r}, and {key!r} needs that key; rename the former")
        size = stored_bytes(fields.values())
        if shards[-1] and used + size > limit:
            shards.append({})
            used = 0
        shards[-1][key] = entry
        used += size
    return shards


def _write_json(file: Path, fields: dict[str, Any]) -> None:
    file.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")


def _write_configs(root: Any, folder: Path, quantization: dict[str, Any] | None) -> None:
    config = {}
    if is_transformers(root):
        described = copy.deepcopy(root.config)
        described.architectures, described.dtype = [type(root).__name__], compute_dtype(root)
        config = json.loads(described.to_json_string())
        if root.can_generate():
            root.generation_config.to_json_file(folder / "generation_config.json")
    elif hasattr(type(root), "to_json_string"):  # diffusers
        config = json.loads(root.to_json_string())
    config.pop("quantization_config", None)  # that of the checkpoint which the model was built from
    if quantization:
        config["quantization_config"] = quantization
    if config:
        _write_json(folder / "config.json", config)


def save(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    format: Literal["fp8pass", "compressed-tensors"] = "fp8pass",
    reader: Literal["vllm", "transformers"] | None = None,
    overwrite: bool = False,
    max_shard_bytes: int = 5_000_000_000,
    tokenizer: Any = None,
    progress: bool = True,
) -> None:
    """Write a model, frozen or not, to a folder of safetensors files. A failure leaves a whole checkpoint.

    Args:
        format: "fp8pass" holds every recipe, for `load_`. vLLM and transformers also read "compressed-tensors".
        reader: Which of the two an export is for. What that reader cannot run is converted or refused.
        overwrite: Replace the checkpoint that is there. A folder that holds none is never replaced.
        max_shard_bytes: The most that one file holds, and so the most that is copied to the host at once.
        tokenizer: Anything with `save_pretrained`, such as a tokenizer or processor, to store beside the weights.
        progress: Show a bar on a terminal.
    """
    check_model("save", model)
    check_option("format", format, ("fp8pass", "compressed-tensors"))
    check_option("reader", reader, (None, "vllm", "transformers"))
    if reader and format == "fp8pass":
        raise ValueError(f"{reader} does not read format='fp8pass'; pass format='compressed-tensors' with reader=")
    if not isinstance(max_shard_bytes, int | float) or not max_shard_bytes >= 1:
        raise ValueError(f"max_shard_bytes must be a positive number of bytes, not {max_shard_bytes!r}")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(
            f"tokenizer must have save_pretrained, and a {type(tokenizer).__name__} does not; load it first"
        )
    root, ours = base_model(model), format == "fp8pass"
    places = [place for place in dict.fromkeys(find_places(root).values()) if place.persistent]
    entries = {place.keys[0]: _entry(place) for place in places}
    if not entries:
        raise ValueError(f"this {type(root).__name__} has no parameter or buffer to save; pass the model that has")
    if names := still_calibrating(root):
        raise ValueError(
            f"{len(names)} layers are still calibrating ({abbreviate(names)}); "
            "run inputs that reach them inside fp8pass.calibrate(model), and save after that block"
        )
    aliases, quantization = {alias: place.keys[0] for place in places for alias in place.keys[1:]}, None
    if not ours:
        if adapters := [place.keys[0] for place in places if place.adapter]:
            raise ValueError(
                f"the export cannot hold adapters ({abbreviate(adapters)}); save them apart and unload them"
            )
        entries, quantization = exporting.export(root, entries, reader)
    if extra := [key for key in root.state_dict() if key.endswith("_extra_state")]:
        warn(f"only parameters and buffers are saved, not {abbreviate(extra)}; store these yourself")

    # Under the usual name, from_pretrained would read our weights without their scales.
    stem, tensors_of = ("fp8pass", native.tensors_of) if ours else ("model", export_schemes.exported_tensors)
    shards, total = _split(entries, max_shard_bytes), 0
    index: dict[str, str] = {}
    with replacing(path, overwrite) as folder:
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        _write_configs(root, folder, quantization)
        for number, shard in track(list(enumerate(shards, start=1)), "Saving", progress):
            name = stem + f"-{number:05}-of-{len(shards):05}" * (len(shards) > 1) + ".safetensors"
            tensors = {  # copies, because the library refuses tensors that share memory
                key: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
                for item in shard.items()
                for key, tensor in tensors_of(*item).items()
            }
            metadata = native.header(shard, aliases, number, len(shards)) if ours else {}
            save_file(tensors, folder / name, {"format": "pt", **metadata, **checksums.describe(tensors)})
            index |= dict.fromkeys(tensors, name)
            total += sum(tensor.nbytes for tensor in tensors.values())
            del tensors
        if len(shards) > 1:
            fields = {"metadata": {"total_size": total}, "weight_map": index}
            _write_json(folder / f"{stem}.safetensors.index.json", fields)
