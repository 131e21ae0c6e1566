"""Which weights of a model can be frozen, and with which recipe. Nothing here changes the model."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrize

from fp8pass._torch.tensors import is_plain
from fp8pass.formats import E5M2, is_fp8
from fp8pass.frozen import experts
from fp8pass.frozen.device_maps import has_replaced_forward, is_offloaded
from fp8pass.frozen.modules import Shape, original_class
from fp8pass.layers.selection import Filter, Recipes, Selection
from fp8pass.layers.structure import Layer, Structure, is_plain_linear, own_weights, uncalled_layers
from fp8pass.recipes import Recipe, get_recipe
from fp8pass.report import Decision

# In the name of a layer or the class of its parent: diffusers' AdaLayerNorm and img_mod, DiT's adaLN.
_MODULATION = re.compile(r"ada(ptive)?_?(ln|layer|group|rms)|modulation|(\b|_)mod\b", re.IGNORECASE)


class Target(NamedTuple):
    """A layer's weight. `obstacle` says why it cannot be frozen, if it cannot."""

    layer: Layer
    shape: Shape
    obstacle: str | None
    modulation: bool

    @property
    def module(self) -> Any:
        return self.layer.module

    @property
    def weight(self) -> torch.Tensor:
        return getattr(self.module, self.layer.attribute)

    def laid_out(self, recipe: Recipe) -> Shape:
        """Experts that multiply in FP8 are stored by output channel, even if their module holds them transposed."""
        form = experts.form_of(self.module) if self.layer.role == "experts" and recipe.forward.lhs else None
        return self.shape._replace(transposed=form.transposed) if form else self.shape

    def decision(self, reason: str = "") -> Decision:
        """Return the report's line for the layer, as it is now."""
        recipe, (outputs, inputs) = self.layer.frozen_recipe, self.shape.matrix
        return Decision(
            self.layer.name, bool(recipe), reason, recipe, f"any x {inputs} x {outputs}", frozen=bool(recipe)
        )


def _is_conv1d(module: nn.Module) -> bool:
    return original_class(module).__name__ == "Conv1D" and hasattr(module, "nf")


def _shape(layer: Layer) -> Shape:
    """Return the shape of the weight itself. Pruning a layer often leaves its `out_features` as it was."""
    module: Any = layer.module
    if layer.frozen_recipe is not None:
        return module.frozen_slots[layer.attribute].shape
    weight = own_weights(module).get(layer.attribute)
    if weight is None or nn.parameter.is_lazy(weight) or weight.dim() < 2:
        return Shape((module.out_features, module.in_features))
    return Shape(tuple(weight.shape), _is_conv1d(module))


def _obstacle(layer: Layer, uses: Counter[int], read_directly: set[nn.Module]) -> str | None:
    module: Any = layer.module
    if layer.frozen_recipe is not None:
        return None
    weight = own_weights(module).get(layer.attribute)
    if weight is None or parametrize.is_parametrized(module):
        return "its weight is computed from other parameters; remove the parametrization first"
    if not is_plain(weight) or not weight.is_floating_point() or not weight.numel():
        return f"its weight is a {type(weight).__name__} of {weight.dtype} that is empty, sharded or already quantized"
    if layer.role != "experts" and weight.dim() != 2:
        return f"its weight has shape {tuple(weight.shape)}, which is not a matrix"
    if uses[id(weight)] > 1:
        return "its weight is tied to another module's, so freezing it would free nothing; untie it first"
    if is_offloaded(module):
        return "a hook holds its weight; freeze the model before offloading it"
    if layer.role == "experts":
        return None
    if module in read_directly or isinstance(module, nn.MultiheadAttention):
        return "nn.MultiheadAttention reads its weight directly; fp8_backend can convert it"
    if not is_plain_linear(module) and not _is_conv1d(module):
        return f"{type(module).__name__} has a forward of its own; fp8_backend can convert it"
    if has_replaced_forward(module):
        return "a hook has replaced its forward; freeze the model before adding that hook"
    return None


def find_targets(model: nn.Module) -> dict[str, Target]:
    """Return every linear layer and stack of experts, frozen or not, by its name in the report."""
    structure = Structure(model)
    modules = {name: module for module, name in structure.names.items()}
    uses = Counter(id(weight) for module in structure.names for weight in module.parameters(recurse=False))
    read_directly = uncalled_layers(model)
    targets = {}
    for name, layer in structure.layers.items():
        shape = _shape(layer)
        keys = name.split(".")
        words = [*keys[-2:], type(modules.get(".".join(keys[:-1]))).__name__]
        modulation = any(map(_MODULATION.search, words)) and shape.matrix[0] > shape.matrix[1]
        targets[name] = Target(layer, shape, _obstacle(layer, uses, read_directly), modulation)
    return targets


class Chooser:
    """Checks the options that say what to freeze, and then chooses each layer's recipe."""

    def __init__(self, recipe: Recipes, filter: Filter = None, exclude: Filter = None, protect: bool = True) -> None:
        self.selection = Selection(filter, exclude, recipe, protect, why_unfit=Recipe.why_not_storable)
        self._protect = protect

    def choose(self, target: Target) -> tuple[Recipe | None, str]:
        """Return the layer's recipe and perhaps a remark on it, or None and the reason that it stays plain."""
        if target.layer.frozen_recipe is not None:
            return None, "frozen already"
        recipe, reason, *_ = self.selection.choose(target.layer)
        if recipe is None or target.obstacle:
            return None, reason or target.obstacle or ""
        if recipe.forward.rhs.scaling == "unit" and target.weight.dtype == E5M2.dtype:
            recipe = get_recipe(recipe, weight_format=E5M2)
        if target.layer.role == "experts" and recipe.forward.rhs.levels == "zero_point":  # which vLLM's experts lack
            recipe = replace(recipe, forward=replace(recipe.forward, rhs=replace(recipe.forward.rhs, levels="tight")))
        if recipe.forward.lhs is not None:
            if target.layer.role == "experts":
                why = experts.why_weight_only(experts.form_of(target.module), recipe)
                return (recipe.weight_only(), f"a stack of experts, weight-only as {why}") if why else (recipe, "")
            if target.modulation and self._protect:
                return recipe.weight_only(), "a modulation layer, kept weight-only; protect=False quantizes its input"
        return recipe, ""


def compute_dtype(model: nn.Module) -> torch.dtype:
    """Return the dtype of a model's first parameter that is not FP8, or bf16 if they all are."""
    dtypes = (weight.dtype for module in model.modules() for weight in own_weights(module).values())
    return next((dtype for dtype in dtypes if dtype.is_floating_point and not is_fp8(dtype)), torch.bfloat16)


def count_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in itertools.chain(model.parameters(), model.buffers()))
