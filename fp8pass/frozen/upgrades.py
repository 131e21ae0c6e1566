"""Every migration of data that an earlier release stored. None may ever be removed.

Release e95edcd held each field of a frozen weight as a tensor of integers under its own name, such as `weight_e4m3`
and `weight_scale_bits`. The functions here turn its state dicts and pickles into frozen tensors.

Up to 72ec0c0, the names `int4_wo` and `int4_w4a4` meant recipes with plain columns. A file gives its recipes in full,
but a state dict is loaded into a model that was frozen by name, so such a layer goes back to the former recipe.

Stored data also depends on a few things that cannot move into this file:

- Pickles name `Shape`, `Slot` and `_blank` in `frozen/modules.py`, `rebuild` in `frozen/tensor.py`, `rebuild_shard` in
  `frozen/sharding.py`, `Call` in `frozen/experts.py`, the classes of `frozen/observing.py` and `frozen/pretrained/`,
  and `Whole` in `distributed/shard.py`.
- Programs that e95edcd exported pass scales to `fp8pass::frozen_linear` as integers, which that op reinterprets.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fp8pass._torch.modules import put_first, put_parameter
from fp8pass.frozen.states import is_packed
from fp8pass.frozen.tensor import FrozenTensor
from fp8pass.frozen.weights import CALIBRATION, FrozenWeight, Shape, layout, stored_bytes
from fp8pass.recipes import FORMER, Recipe, get_recipe

if TYPE_CHECKING:
    from fp8pass.frozen.modules import Frozen, Slot


def former_recipe(state: dict[str, Tensor], key: str, slot: Slot) -> Recipe | None:
    """Return the recipe that the name of the slot's once meant, if a state dict holds the weight `key` under it."""
    recipe, cast, value = slot.recipe, slot.recipe.forward.rhs, state.get(key)
    if cast.columns == "balanced":
        formers = [replace(recipe, forward=replace(recipe.forward, rhs=replace(cast, columns="plain")))]
    elif cast.columns == "rotated":  # with the default group, or with `group_size=`
        by_row = FORMER["int4_w4a4_v1"]
        formers = [by_row, get_recipe(by_row, group_size=cast.block[1])]
        formers = [each if recipe.forward.lhs else each.weight_only() for each in formers]
    else:
        return None
    for former in formers:
        specs = layout(slot.shape.matrix, former)
        if isinstance(value, FrozenTensor):
            fits = (value.cast, value.laid_out) == (former.forward.rhs, slot.shape)
        elif value is not None:
            fits = is_packed(value.shape, value.dtype) and len(value) == stored_bytes(specs.values())
        else:
            fits = getattr(state.get(f"{key}_scale_bits"), "nbytes", None) == stored_bytes([specs["scale"]])
        if fits:
            return former
    return None


def join_integer_keys(state: dict[str, Tensor], key: str, slot: Slot, dtype: torch.dtype) -> None:
    """Replace the integer tensors that stand for the weight `key` in a state dict with one frozen tensor.

    Tensors that do not fit the layer are left, so that `load_state_dict` names them.
    """
    recipe, shape = slot.recipe, slot.shape
    specs = layout(shape.matrix, recipe)
    names = {field: f"{key}_{field}_bits" for field in specs} | {"data": f"{key}_{recipe.forward.rhs.format}"}
    if not all(name in state and not state[name].is_floating_point() for name in names.values()):
        return
    tensors = {field: state[name].detach().contiguous().view(specs[field].dtype) for field, name in names.items()}
    if all(tensors[field].shape == spec.shape for field, spec in specs.items()):
        for name in names.values():
            del state[name]
        state[key] = FrozenTensor.of(FrozenWeight(recipe, shape.matrix, tensors), shape, dtype)
        state |= {f"{key}_{field}": tensors[field] for field in CALIBRATION if field in tensors}


def dequantize_transposed_experts(state: dict[str, Tensor], prefix: str, module: Frozen) -> None:
    """Replace e95edcd's transposed experts in a state dict with their values, for the module to quantize again.

    That release had their scales along the last axis, which is not the one that the FP8 kernels need.
    """
    former = {name: slot._replace(shape=Shape(slot.shape.sizes)) for name, slot in module.frozen_slots.items()}
    if former == module.frozen_slots:
        return
    joined, keys = dict(state), [prefix + name for name in former]
    for name, slot in former.items():
        join_integer_keys(joined, prefix + name, slot, module.compute_dtype)
    if all(key in joined and key not in state for key in keys):  # a square stack alone would fit either way
        state.clear()
        state |= joined | {key: joined[key].contiguous() for key in keys}


def upgrade_pickled_module(module: Frozen) -> None:
    """Give a module that e95edcd pickled its frozen tensors. Only such a module has `compute_dtype` as an attribute."""
    if (dtype := vars(module).pop("compute_dtype", None)) is None:
        return
    for attribute, slot in reversed(list(module.frozen_slots.items())):
        state = {name: getattr(module, name).detach() for name in slot.names.values()}
        for name in state:
            delattr(module, name)
        join_integer_keys(state, attribute, slot, dtype)
        put_parameter(module, attribute, nn.Parameter(state.pop(attribute), requires_grad=False))
        put_first(module, attribute)
        for name, value in state.items():
            module.register_buffer(name, value)
        names = {name.removeprefix(f"{attribute}_"): name for name in state}
        module.frozen_slots[attribute] = slot._replace(names=names)
