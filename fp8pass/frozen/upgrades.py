"""Every migration of data that an earlier release stored. None may ever be removed.

Release e95edcd held each field of a frozen weight as a tensor of integers under its own name, such as `weight_e4m3`
and `weight_scale_bits`. The functions here turn its state dicts and pickles into frozen tensors.

Stored data also depends on a few things that cannot move into this file:

- Pickles name `Shape`, `Slot` and `_blank` in `frozen/modules.py`, `rebuild` in `frozen/tensor.py`, `rebuild_shard` in
  `frozen/sharding.py`, `Call` in `frozen/experts.py`, the classes of `frozen/observing.py` and `frozen/pretrained/`,
  and `Whole` in `distributed/shard.py`.
- Programs that e95edcd exported pass scales to `fp8pass::frozen_linear` as integers, which that op reinterprets.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fp8pass._torch.modules import put_first, put_parameter
from fp8pass.frozen.tensor import FrozenTensor
from fp8pass.frozen.weights import CALIBRATION, FrozenWeight, Shape, layout

if TYPE_CHECKING:
    from fp8pass.frozen.modules import Frozen, Slot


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
