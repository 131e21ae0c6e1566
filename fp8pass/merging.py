"""merge_: add PEFT's adapters to the weights that they adapt, frozen or not, and remove them."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fp8pass.frozen.freezing import finish_conversion
from fp8pass.frozen.modules import Frozen, install, restore
from fp8pass.frozen.weights import FrozenWeight, freeze
from fp8pass.kernels import reference
from fp8pass.layers.structure import check_model
from fp8pass.progress import track

# Rounding to the nearest value has the least error, so it is used if the update keeps this share of its strength.
_LEAST_STRENGTH = 0.99


def _round_stochastically(values: Tensor, like: FrozenWeight, generator: torch.Generator) -> Tensor:
    """Return the data of `values` under `like`'s scales. Each is rounded up or down so that its mean is exact."""
    cast, scale, offset = like.recipe.forward.rhs, like.tensors["scale"], like.tensors.get("offset")
    step = reference.decode(torch.ones_like(values), scale, None, cast.block)
    zero = reference.decode(torch.zeros_like(values), scale, offset, cast.block)
    if not cast.format.is_integer:
        exponent = (values / step).abs().log2().floor().clamp(min=1 - cast.format.bias)
        step *= (exponent - cast.format.mantissa_bits).exp2()
    chance = torch.rand(values.shape, generator=generator).to(values.device)
    rounded = ((values - zero) / step + chance).floor() * step + zero
    return reference.pack(reference.encode(rounded, scale, offset, cast), cast.format)


def _freeze_again(old: FrozenWeight, merged: Tensor, generator: torch.Generator) -> FrozenWeight:
    """Freeze an updated fp32 matrix as `old` was, and keep its calibration.

    The old values lie exactly on the format's grid, and e4m3's steps are 6 to 12% of a value. Rounding to the nearest
    would therefore undo nearly all of a small update.
    """
    before = old.dequantize(torch.float32)
    update = merged - before
    if not update.any():
        return old
    nearest = freeze(merged, old.recipe)
    tensors = old.tensors | {field: value for field, value in nearest.tensors.items() if not field.startswith("input_")}
    if ((nearest.dequantize(torch.float32) - before) * update).sum() < _LEAST_STRENGTH * update.square().sum():
        tensors["data"] = _round_stochastically(merged, nearest, generator)
    return FrozenWeight(old.recipe, old.shape, tensors)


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

    A frozen layer stays frozen, in its recipe. Its weight is rounded again, stochastically where the nearest values
    would lose the update. The seed is fixed, so every run and every rank gets the same weights.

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
