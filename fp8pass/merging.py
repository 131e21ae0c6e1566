"""merge_: add PEFT's adapters to the weights that they adapt, frozen or not, and remove them."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp8pass.frozen.freezing import finish_conversion
from fp8pass.frozen.modules import Frozen, install, restore
from fp8pass.frozen.weights import FrozenWeight, freeze
from fp8pass.kernels import reference
from fp8pass.layers.structure import check_model
from fp8pass.progress import track
from fp8pass.ptq import columns

# Rounding to the nearest value has the least error, so it is used if the update keeps this share of its strength.
_LEAST_STRENGTH = 0.99
_LEAST_UNCLIPPED = 0.8  # an update that loses more of its strength to clipping is not made up for in full
_HUGE = 1e30  # a value that saturates any grid


def _steps(values: Tensor, grid: FrozenWeight) -> Tensor:
    """Return the distance between the two values of the weight's grid that lie around each of `values`."""
    cast = grid.recipe.forward.rhs
    scales = reference.decode(torch.ones_like(values), grid.tensors["scale"], None, cast.block)
    if cast.levels == "nf4":
        table = values.new_tensor(reference.NF4)
        return scales * table.diff()[torch.bucketize((values / scales).contiguous(), table[1:-1])]
    if cast.format.is_integer:
        return scales
    exponent = (values / scales).abs().log2().floor().clamp(min=1 - cast.format.bias)
    return scales * (exponent - cast.format.mantissa_bits).exp2()


def _rounded(values: Tensor, grid: FrozenWeight) -> FrozenWeight:
    """Return the nearest weight to `values` that has the scales, offsets and calibration of `grid`."""
    cast = grid.recipe.forward.rhs
    codes = reference.encode(values, grid.tensors["scale"], grid.tensors.get("offset"), cast)
    return replace(grid, tensors=grid.tensors | {"data": reference.pack(codes, cast.format)})


def _by_block(values: Tensor, grid: FrozenWeight) -> Tensor:
    """Return the largest of `values` in each block that shares a scale, in the shape of the scales."""
    block = [
        min(size or length, length) for size, length in zip(grid.recipe.forward.rhs.block, grid.shape, strict=True)
    ]
    padded = F.pad(values, (0, -grid.shape[1] % block[1], 0, -grid.shape[0] % block[0]))
    return padded.view(-1, block[0], padded.shape[1] // block[1], block[1]).amax((1, 3)).view_as(grid.tensors["scale"])


def _grid(old: FrozenWeight, merged: Tensor, update: Tensor) -> FrozenWeight:
    """Return a weight with the scales and offsets for `merged`: in each block the old ones, if its values fit them.

    The old values lie exactly on the old grid, so any other grid would round them a second time. Values fit if none
    lies more than half a step outside the grid, and they have not shrunk to less than half of it.
    """
    fresh = freeze(merged, old.recipe).tensors
    distance = (_rounded(merged, old).dequantize(torch.float32) - merged).abs() / _steps(merged, old)
    fits = (_by_block(distance, old) <= 0.501) & (fresh["scale"] >= old.tensors["scale"] / 2)
    keep = fits | (_by_block(update.abs(), old) == 0)
    fields = fresh.keys() & {"scale", "offset"}
    return replace(old, tensors=old.tensors | {f: torch.where(keep, old.tensors[f], fresh[f]) for f in fields})


def _freeze_again(old: FrozenWeight, merged: Tensor, generator: torch.Generator) -> FrozenWeight:
    """Freeze an updated fp32 matrix as `old` was, and keep its calibration and its columns' transform."""
    step, tensors = old.recipe.forward, dict(old.tensors)
    update = columns.to_stored(merged - old.dequantize(torch.float32), step.rhs.columns, tensors.pop("columns", None))
    plain = replace(old.recipe, forward=replace(step, rhs=replace(step.rhs, columns="plain")))
    return replace(
        old, tensors=old.tensors | _updated(FrozenWeight(plain, old.shape, tensors), update, generator).tensors
    )


def _updated(old: FrozenWeight, update: Tensor, generator: torch.Generator) -> FrozenWeight:
    """Add an fp32 matrix to a weight whose columns are plain.

    e4m3's steps are 6 to 12% of a value, and int4's are larger, so rounding to the nearest would undo nearly all of a
    small update. Each value is then rounded up or down at random, with the odds that make its mean exact.
    """
    before = old.dequantize(torch.float32)
    merged = before + update
    if not update.any():
        return old
    grid = _grid(old, merged, update)

    def strength(values: Tensor) -> Tensor:
        return ((values - before) * update).sum() / update.square().sum()

    def on_grid(values: Tensor) -> Tensor:
        return _rounded(values, grid).dequantize(torch.float32)

    if strength(on_grid(merged)) >= _LEAST_STRENGTH:
        return _rounded(merged, grid)
    # A value at the end of its grid cannot move outwards, so the others make up for it.
    ends = (on_grid(torch.full_like(merged, end)) for end in (-_HUGE, _HUGE))
    merged = before + update / strength(merged.clamp(*ends)).clamp(_LEAST_UNCLIPPED, 1)
    steps, nearest = _steps(merged, grid), on_grid(merged)
    moves = torch.rand(merged.shape, generator=generator).to(merged.device) < (merged - nearest).abs() / steps
    return _rounded(nearest + moves * steps * (merged - nearest).sign(), grid)


def _merge_frozen(layer: Any, generator: torch.Generator) -> None:
    """PEFT knows each kind of adapter, so it does the merge, on an fp32 copy of this one layer's weights."""
    base = layer.get_base_layer()
    dtype, shapes = base.compute_dtype, {attribute: slot.shape for attribute, slot in base.frozen_slots.items()}
    weights = {attribute: base.frozen_weight(attribute) for attribute in shapes}
    for attribute, shape in shapes.items():
        restore(base, attribute, shape.from_matrix(weights[attribute].dequantize(torch.float32)))
    try:
        layer.merge(safe_merge=True)
        matrices = {attribute: shape.to_matrix(getattr(base, attribute)) for attribute, shape in shapes.items()}
        weights = {key: _freeze_again(weights[key], matrix, generator) for key, matrix in matrices.items()}
    finally:
        for attribute, shape in shapes.items():
            install(base, attribute, shape, weights[attribute], dtype)


def _check_adapters(layers: dict[str, Any]) -> None:
    if not layers:
        raise ValueError("merge_ found no PEFT adapter in this model; add one first, with PeftModel.from_pretrained")
    for name, layer in layers.items():
        if layer.disable_adapters:
            raise ValueError(f"the adapters of {name!r} are disabled; enable them to merge them")
        for key, parameter in layer.named_parameters():
            if parameter.is_meta:
                raise ValueError(f"{name}.{key} is on the meta device; load or gather the model's weights first")
            if not key.startswith("base_layer.") and not parameter.isfinite().all():
                raise ValueError(f"{name}.{key} holds a NaN or an inf, so nothing was merged; load sound adapters")


def _untie(model: nn.Module, bases: Iterable[nn.Module]) -> None:
    """Give each base its own copy of any weight that it shares, as a tied head does, so that it alone is changed."""
    uses = Counter(weight.data_ptr() for module in model.modules() for weight in module.parameters(recurse=False))
    for base in bases:
        for name, weight in list(base.named_parameters(recurse=False)):
            if weight.data_ptr() and uses[weight.data_ptr()] > 1:
                setattr(base, name, nn.Parameter(weight.clone(), weight.requires_grad))


def _update_config(model: Any) -> None:
    """A transformers model would tie its head to its embedding again when it is saved and loaded."""
    if getattr(getattr(model, "config", None), "tie_word_embeddings", False) and hasattr(model, "tie_weights"):
        head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        if head is not None and head.weight is not embedding.weight:
            model.config.tie_word_embeddings = False
            vars(model).get("all_tied_weights_keys", {}).clear()


def _remove_wrappers(parent: nn.Module, layer_type: type) -> None:
    """Put each base layer in its wrapper's place, and each trained copy (`modules_to_save`) in its original's."""
    child: Any
    for name, child in parent.named_children():
        if hasattr(child, "unload_and_optionally_merge_module"):
            merge = not getattr(child, "merged", False)
            setattr(parent, name, child.unload_and_optionally_merge_module(merge, safe_merge=True, adapter_names=None))
        elif isinstance(child, layer_type):
            setattr(parent, name, child.get_base_layer())  # type: ignore[attr-defined]
        else:
            _remove_wrappers(child, layer_type)
    if vars(parent).pop("peft_config", None) is not None and hasattr(parent, "_hf_peft_config_loaded"):
        parent._hf_peft_config_loaded = False  # type: ignore[assignment]


@torch.no_grad()
def merge_(model: nn.Module, *, progress: bool = True) -> nn.Module:
    """Add the active PEFT adapters to their base layers, in place, and remove every adapter.

    A frozen layer stays frozen, in its recipe. It keeps its scales wherever the merged values fit them, and is rounded
    stochastically if the nearest values would lose the update. The seed is fixed, so every run and every rank gets the
    same weights.

    Returns:
        The model without PEFT's wrapper: for a PeftModel the model inside it, and otherwise `model` itself.
    """
    check_model("merge_", model)
    peft: Any = sys.modules.get("peft")  # a model that has adapters has imported it
    layer_type = peft.tuners.tuners_utils.BaseTunerLayer if peft else ()
    layers: dict[str, Any] = {name: layer for name, layer in model.named_modules() if isinstance(layer, layer_type)}
    _check_adapters(layers)
    _untie(model, [layer.get_base_layer() for layer in layers.values()])
    generator = torch.Generator().manual_seed(0)
    try:
        for layer in track(list(layers.values()), "Merging", progress):
            if set(layer.active_adapters) <= set(layer.merged_adapters):
                continue
            if isinstance(layer.get_base_layer(), Frozen):
                _merge_frozen(layer, generator)
            else:
                layer.merge(safe_merge=True)
        inner = model.get_base_model() if isinstance(model, peft.PeftModel) else model  # type: ignore[operator]
        _remove_wrappers(inner, layer_type)  # type: ignore[arg-type]
        _update_config(inner)
    finally:
        finish_conversion(model)
    return inner
