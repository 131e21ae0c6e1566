"""load_: check a checkpoint against a model, then stream it in, a tensor at a time."""

from __future__ import annotations

import os
from typing import Any, Literal

import torch
from torch import nn

from fp8pass._torch import require_supported_version
from fp8pass.checkpoint import foreign, hooks, key_mapping, native, packed
from fp8pass.checkpoint.entries import Entry, recast
from fp8pass.checkpoint.files import Checkpoint
from fp8pass.checkpoint.folders import recover
from fp8pass.checkpoint.lazy import Converter, converted
from fp8pass.checkpoint.places import Place, base_model, find_places, rebuild_buffers, retie
from fp8pass.checkpoint.planning import REQUANTIZED, LoadAction, Planner, choose_dtypes, fitted, pair
from fp8pass.frozen import checksums
from fp8pass.frozen.calibration import still_calibrating
from fp8pass.frozen.device_maps import check_not_offloaded
from fp8pass.frozen.freezing import check_placement, device_notes, finish_conversion
from fp8pass.frozen.modules import install, restore
from fp8pass.frozen.targets import count_bytes, find_targets
from fp8pass.frozen.weights import FrozenWeight, freeze
from fp8pass.layers.selection import Filter, Recipes
from fp8pass.layers.structure import check_model
from fp8pass.progress import track
from fp8pass.report import Report, abbreviate, warn

_CPU = torch.device("cpu")


def _read(checkpoint: Checkpoint, prefix: str, config: dict[str, Any] | None) -> dict[str, Entry]:
    """Return the entries under a prefix, less that prefix. `config` is what `packed.settings` found."""
    if config is not None:
        found = packed.read(checkpoint, config)
    else:
        found = native.read(checkpoint) if native.wrote(checkpoint) else foreign.read(checkpoint, prefix)
    entries = {key.removeprefix(prefix): entry for key, entry in found.items() if key.startswith(prefix)}
    if prefix and not entries:
        starts = sorted({key.partition(".")[0] for key in checkpoint.tensors})
        raise ValueError(
            f"no key of {checkpoint.path} begins with prefix={prefix!r}; they begin with {abbreviate(starts)}"
        )
    return entries


def _device_of(place: Place) -> torch.device:
    return _CPU if place.tensor.is_meta else place.tensor.device


def _fill(action: LoadAction, work: torch.device, home: torch.device) -> None:
    place, entry, dtype, target, recipe, _ = action
    if target and recipe:
        shape = entry.laid_out if entry.recipe else target.laid_out(recipe)
        if entry.recipe:
            weight = recast(entry.read(), recipe)
            copies = {field: _copy(value, value.dtype, home) for field, value in weight.tensors.items()}
            weight = FrozenWeight(recipe, weight.shape, copies)
        else:
            weight = freeze(shape.to_matrix(entry.read()), recipe, work).to(home)
        install(target.module, target.layer.attribute, shape, weight, dtype)
    elif place.frozen:
        restore(*place.holders[0], _copy(entry.read(), dtype, home))
    elif (place.tensor.device, place.tensor.dtype) == (home, dtype) and not place.tensor.is_inference():
        place.tensor.copy_(entry.read())  # an optimizer or DDP may hold this very tensor
    else:
        place.put(_copy(entry.read(), dtype, home))


def _copy(tensor: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Copy a tensor that was read, since it may be a view of the file and the model must outlive that."""
    return tensor.to(device, dtype, copy=True, memory_format=torch.contiguous_format)


def load_(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    recipe: Recipes | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    convert: Literal["auto"] | Converter | None = "auto",
    filter: Filter = None,
    exclude: Filter = None,
    prefix: str | None = None,
    strict: bool = True,
    offload: bool = False,
    protect: bool = True,
    progress: bool = True,
) -> Report:
    """Fill a real or meta-device model from a safetensors file or folder, in place. What is quantized there stays so.

    The whole checkpoint is checked first, so one that is refused leaves the model as it was.

    Args:
        recipe: Quantize weights as they are read. Quantized ones take it too, and are requantized if they must be.
        device: Where the model goes. By default tensors stay where they are, and meta ones go to the CPU.
        dtype: What the model computes in. By default its own, or the file's for an fp32 model on the meta device.
        convert: "auto" maps the names of other layouts onto the model's, and None takes keys as they are. A function
            gets a state dict whose tensors are yet to be read, without the scales, and returns the model's.
        filter, exclude: Which layers may end up frozen, as for `quantize_`. Any others are dequantized.
        prefix: Read only the keys that begin with it, less the prefix.
        strict: Refuse a checkpoint that lacks tensors or has others. An unused scale is refused in any case.
        offload: Quantize on `device`, but leave the model on the CPU.
        protect, progress: As for `quantize_`.
    """
    require_supported_version()
    check_model("load_", model)
    planner, work = Planner(recipe, filter, exclude, protect), check_placement(device, dtype)
    if not (convert is None or convert == "auto" or callable(convert)):
        raise ValueError(f"convert={convert!r} is not an option; choose 'auto', None or a function of a state dict")
    recover(path)
    root, checkpoint = base_model(model), Checkpoint(path)
    check_not_offloaded(root, "load_")

    places, from_save = find_places(root), native.wrote(checkpoint)
    config = None if from_save else packed.settings(checkpoint)
    ours = from_save or config is not None
    retie(root, places)
    if prefix is None:
        prefix = key_mapping.find_prefix(checkpoint.tensors, places) if convert else ""
    entries = _read(checkpoint, prefix and prefix.removesuffix(".") + ".", config)
    warnings = key_mapping.drop_cache_scales(entries, places)
    key_mapping.refuse_unused_scales(entries, places)
    if convert:
        entries = (
            converted(entries, convert) if callable(convert) else key_mapping.match_names(root, entries, places, ours)
        )
    key_mapping.drop_zero_biases(entries, places)
    if not from_save:  # `save` stores tensors as the model holds them, and not as its state-dict hooks give them
        entries = hooks.before_loading(root, entries, checkpoint.path)
    sources, notes = pair(root, checkpoint.path, entries, places, strict)
    targets, dtypes = find_targets(model), choose_dtypes(root, sources, dtype, ours)
    by_holder = {(target.module, target.layer.attribute): target for target in targets.values()}
    quantized = any(entry.recipe for entry in sources.values())
    actions = []
    for place, entry in sources.items():
        target = next((by_holder[holder] for holder in place.holders if holder in by_holder), None)
        actions.append(planner.plan(place, fitted(place, entry, target), dtypes[place], target, ours, quantized))
    generation = None if prefix else hooks.generation_config(root, checkpoint)
    checksums.verify(checkpoint.metadata)

    before, home = count_bytes(model), _CPU if offload else work
    with torch.inference_mode(False), torch.no_grad():
        buffers = rebuild_buffers(root, places)
        try:
            for action in track(actions, "Loading", progress):
                _fill(action, work or _device_of(action.place), home or _device_of(action.place))
            for place, value in buffers.items():
                place.put(value.to(home or _CPU))
            if home is not None:
                model.to(home)
        finally:
            finish_conversion(model)
        hooks.after_loading(root, from_save)
    if generation is not None:
        root.generation_config = generation

    reasons = {action.target.layer.name: action.reason for action in actions if action.target}
    warnings += device_notes(targets.values())
    if names := [name for name, reason in reasons.items() if reason.startswith(REQUANTIZED)]:
        warnings.append(
            f"{len(names)} layers were quantized a second time, which adds to their error ({abbreviate(names)}); "
            "leave recipe= out to run them as stored, or load the 16-bit weights"
        )
    if (recipe is not None or filter is not None) and not any(action.recipe for action in actions):
        why = [f"{name}: {reason}" for name, reason in reasons.items()][:2] or ["the model has no linear layers"]
        warnings.append(f"no layer was frozen ({'; '.join(why)})")
    if names := [action.place.keys[0] for action in actions if action.entry.remark and not action.recipe]:
        notes.append(f"{len(names)} weights were dequantized ({abbreviate(names)})")
    for note in dict.fromkeys(note for action in actions for note in action.entry.notes):
        names = [action.place.keys[0] for action in actions if note in action.entry.notes]
        notes.append(f"for {len(names)} weights, {note} ({abbreviate(names)})")
    if names := still_calibrating(model):
        notes.append(
            f"{len(names)} layers will calibrate over their first calls, or in calibrate() ({abbreviate(names)})"
        )
    for warning in warnings:
        warn(warning)
    decisions = [target.decision(reasons.get(name, "not in the file")) for name, target in targets.items()]
    return Report(decisions, warnings + notes, before, count_bytes(model))
