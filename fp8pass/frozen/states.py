"""What a state dict may hold for a frozen weight: a frozen tensor, plain values, or the keys of release e95edcd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fp8pass._torch.distributed import local_part, with_local_part
from fp8pass.frozen.sharding import FrozenShard
from fp8pass.frozen.tensor import FrozenTensor
from fp8pass.frozen.weights import CALIBRATION, FrozenWeight, Shape, freeze, layout
from fp8pass.kernels.codegen.program import is_fp8
from fp8pass.recipes import Recipe


def join_released_keys(
    state: dict[str, Any], prefix: str, attribute: str, recipe: Recipe, shape: Shape, dtype: torch.dtype
) -> None:
    """Replace keys such as `weight_e4m3` and `weight_scale_bits`, which held each field's bits as integers.

    Keys that do not fit the layer are left, for `load_state_dict` to name.
    """
    specs = layout(shape.matrix, recipe)
    keys = {field: f"{prefix}{attribute}_{field}_bits" for field in specs}
    keys["data"] = f"{prefix}{attribute}_{recipe.forward.rhs.format}"
    if not all(key in state and not state[key].is_floating_point() for key in keys.values()):
        return
    tensors = {field: state[key].detach().contiguous().view(specs[field].dtype) for field, key in keys.items()}
    if all(tensors[field].shape == spec.shape for field, spec in specs.items()):
        for key in keys.values():
            del state[key]
        state[prefix + attribute] = FrozenTensor.of(FrozenWeight(recipe, shape.matrix, tensors), shape, dtype)
        state |= {f"{prefix}{attribute}_{field}": tensors[field] for field in CALIBRATION if field in tensors}


def fitted(value: Tensor, current: Tensor, recipe: Recipe, shape: Shape, assign: bool) -> Tensor:
    """Return a state dict's value in the form of the `current` frozen weight, or raise the end of a ValueError."""
    cast, local, own = recipe.forward.rhs, local_part(value), local_part(current)
    if tuple(value.shape) != shape.sizes:
        raise ValueError(f"has shape {tuple(value.shape)}, but the frozen layer's is {shape.sizes}")
    if isinstance(local, FrozenTensor):
        if isinstance(own, FrozenTensor) and not own.has_layout_of(local):
            found, wanted = (f"{tensor.cast.format} in blocks of {tensor.cast.block}" for tensor in (local, own))
            raise ValueError(
                f"is a {type(local).__name__} of {found}, but the layer holds a {type(own).__name__} of {wanted}; "
                "freeze and shard both models alike"
            )
        return value
    if not value.is_floating_point() or (is_fp8(value.dtype) and cast.scaling != "unit"):
        raise ValueError(f"is {value.dtype}, so it is quantized already; read its file with fp8pass.load_")
    if isinstance(own, FrozenShard):
        if local.shape != own.shape:
            raise ValueError("is whole, but the frozen layer is sharded; load it with set_model_state_dict")
        shard = own.map(lambda part: torch.empty_like(part, device=local.device))
        shard.quantize_(local)
        return with_local_part(value, shard)
    device = value.device if current.is_meta else current.device
    dtype = value.dtype if assign and not is_fp8(value.dtype) else current.dtype
    return FrozenTensor.of(freeze(shape.to_matrix(value), recipe, device), shape, dtype)
