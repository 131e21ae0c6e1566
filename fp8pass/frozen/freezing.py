"""quantize_ and dequantize_: freeze a model's weights in low precision, and go back."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from fp8pass._torch import require_supported_version
from fp8pass.conversion import reset_compile_caches
from fp8pass.formats import is_fp8
from fp8pass.frozen import pretrained
from fp8pass.frozen.calibration import connect_layers
from fp8pass.frozen.device_maps import check_not_offloaded
from fp8pass.frozen.modules import Frozen, FrozenLinear, forget, install, restore
from fp8pass.frozen.targets import Chooser, Target, compute_dtype, count_bytes, find_targets
from fp8pass.frozen.tensor import FrozenTensor
from fp8pass.frozen.weights import freeze
from fp8pass.layers.selection import Filter, Recipes
from fp8pass.layers.structure import check_model
from fp8pass.ops import support
from fp8pass.ops.support import MODEL_DTYPES
from fp8pass.progress import track
from fp8pass.ptq.blocks import check_data, visit_blocks
from fp8pass.report import Report, first_line, warn

Model = TypeVar("Model", bound=nn.Module)


def check_placement(device: torch.device | str | None, dtype: torch.dtype | None) -> torch.device | None:
    if dtype is not None and dtype not in MODEL_DTYPES:
        raise ValueError(f"dtype={dtype!r} is not one to compute in; choose torch.bfloat16, float16 or float32")
    try:
        found = None if device is None else torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        cause = first_line(error)
        raise ValueError(f"device={device!r} cannot be used ({cause}); pass one that exists, or None") from None
    if found is not None and found.type == "meta":
        raise ValueError("device='meta' holds no weights; pass the device that the model should run on")
    return found


def device_notes(targets: Iterable[Target]) -> list[str]:
    """Return a note for each GPU that has no kernel for the recipe of a layer on it."""
    uses = {(t.weight.device, t.layer.frozen_recipe) for t in targets if t.layer.frozen_recipe is not None}
    reasons = {support.describe(device).why_not(recipe) for device, recipe in uses if recipe and device.type == "cuda"}
    return [
        f"{reason}. The frozen weights still save memory, but are dequantized for each matmul"
        for reason in reasons
        if reason
    ]


def _no_fast_path(module: nn.Module, inputs: tuple[object, ...]) -> None:
    """In eval mode nn.TransformerEncoderLayer reads its layers' weights rather than call them, unless it has a hook."""


def finish_conversion(model: nn.Module) -> None:
    """Update the hooks, calibration, quantizers and compile caches after layers were frozen or thawed."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            if hook := vars(module).pop("fp8pass_hook", None):
                hook.remove()
            if any(isinstance(inner, Frozen) for inner in module.modules()):
                vars(module)["fp8pass_hook"] = module.register_forward_pre_hook(_no_fast_path)
    connect_layers(model)
    pretrained.update_quantizers(model)
    reset_compile_caches()


def quantize_(
    model: nn.Module,
    recipe: Recipes = "float8",
    *,
    filter: Filter = None,
    exclude: Filter = None,
    data: Iterable[Any] | None = None,
    device: torch.device | str | None = None,
    offload: bool = False,
    dtype: torch.dtype | None = None,
    protect: bool = True,
    progress: bool = True,
) -> Report:
    """Freeze the selected weights of a model in low precision, in place, and free the originals.

    Layers that are frozen already stay as they are, so a call that was interrupted can be repeated.

    Args:
        recipe, filter, exclude: As for `fp8_backend`. By default embedders and output heads are spared.
        data: Typical inputs of the model, each a tensor, a tuple of arguments or a dict of them. Each weight is then
            rounded for the least error on those, a block of the model at a time, and static recipes are calibrated.
        device: Convert there, a layer at a time, and leave the whole model there.
        offload: Leave the model on the CPU instead.
        dtype: What parameters that are stored as plain FP8 and not frozen become, such as norms and biases. By
            default the dtype of the model's other parameters, or bf16.
        protect: Leave LoRA adapters and MoE routers alone, and keep modulation layers weight-only.
        progress: Show a bar on a terminal.
    """
    require_supported_version()
    check_model("quantize_", model)
    chooser, work = Chooser(recipe, filter, exclude, protect), check_placement(device, dtype)
    home = torch.device("cpu") if offload else work
    if home is not None and any(tensor.is_meta for tensor in itertools.chain(model.parameters(), model.buffers())):
        raise ValueError(
            f"this model is on the meta device and has no weights to move to {home}; "
            "fill it with fp8pass.load_(model, path, recipe=..., device=...)"
        )
    targets, before, dtype = find_targets(model), count_bytes(model), dtype or compute_dtype(model)
    choices = {name: chooser.choose(target) for name, target in targets.items()}
    chosen = {name: found for name, (found, _) in choices.items() if found is not None}
    reasons = {name: reason for name, (_, reason) in choices.items()}
    batches = None if data is None else check_data(model, data)

    def convert(name: str, moment: torch.Tensor | None = None) -> None:
        target, found = targets[name], chosen[name]
        stored, shape = target.weight.dtype, target.laid_out(found)
        weight = freeze(shape.to_matrix(target.weight), found, work, moment)
        weight = weight if home is None or batches else weight.to(home)  # with data, its block has yet to run again
        install(target.module, target.layer.attribute, shape, weight, dtype if is_fp8(stored) else stored)
        if batches and moment is None:
            reasons[name] = f"{reasons[name]}; rounded without data, as its inputs were not seen".removeprefix("; ")
        elif batches and found.forward.calibrated:
            target.module.calls_left = math.inf

    try:
        if batches:
            visit_blocks(model, batches, {name: targets[name].layer for name in chosen}, convert, work, progress)
        else:
            for name in track(list(chosen), "Quantizing", progress):
                convert(name)
    finally:
        for module in (targets[name].module for name in chosen if batches):
            if isinstance(module, FrozenLinear):
                module.resume(module.calibration)
        finish_conversion(model)
    for parameter in model.parameters():
        if is_fp8(parameter.dtype):
            parameter.data = parameter.data.to(dtype)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if is_fp8(buffer.dtype):
                setattr(module, name, buffer.to(dtype))
    if home is not None:
        model.to(home)
    return report_on(model, targets, reasons, chooser, before)


def report_on(
    model: nn.Module, targets: dict[str, Target], reasons: dict[str, str], chooser: Chooser, bytes_before: int
) -> Report:
    """Return what became of each target, and warn of anything that a user would not expect."""
    notes = device_notes(targets.values())
    if not any(target.layer.frozen_recipe for target in targets.values()):
        obstacles = [reasons[name] for name, target in targets.items() if chooser.selection.choose(target.layer).recipe]
        notes.append(
            f"no layer was frozen: {obstacles[0]}" if obstacles else chooser.selection.nothing_matched(list(targets))
        )
    for note in notes:
        warn(note)
    decisions = [target.decision(reasons[name]) for name, target in targets.items()]
    return Report(decisions, notes, bytes_before, count_bytes(model))


def dequantize_(model: Model) -> Model:
    """Turn every frozen layer back into a plain one, in place, and return the model. What rounding lost stays lost."""
    check_model("dequantize_", model)
    frozen = [module for module in model.modules() if isinstance(module, Frozen)]
    if frozen:
        check_not_offloaded(model, "dequantize_")
    weights = deque((module, name, module.frozen_weight(name)) for module in frozen for name in module.held_slots)
    try:
        while weights:  # each is freed as soon as it is replaced
            module, attribute, weight = weights.popleft()
            matrix = weight.dequantize(getattr(module, attribute).dtype)
            restore(module, attribute, module.frozen_slots[attribute].shape.from_matrix(matrix))
        for module in frozen:
            for attribute in vars(module).get("frozen_slots", ()):
                forget(module, attribute)
        for holder in model.modules():  # pruning and parametrizations keep a weight under a name of their own
            for name, parameter in list(holder.named_parameters(recurse=False)):
                if type(parameter) is FrozenTensor:
                    setattr(holder, name, nn.Parameter(parameter.compute(), requires_grad=False))
    finally:
        finish_conversion(model)
    return model
