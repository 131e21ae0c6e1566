"""What a state dict may hold for a frozen weight: a frozen tensor, plain values, or the bytes of `save_pretrained`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8pass._torch.distributed import local_part, with_local_part
from fp8pass.formats import INT8, is_fp8
from fp8pass.frozen.sharding import FrozenShard
from fp8pass.frozen.tensor import FrozenTensor
from fp8pass.frozen.weights import FrozenWeight, Shape, freeze, layout, stored_bytes
from fp8pass.ptq import columns
from fp8pass.recipes import Recipe


def is_packed(shape: Sequence[int], dtype: torch.dtype) -> bool:
    """Return whether a tensor has the form in which `save_pretrained` writes a frozen weight."""
    return dtype == torch.uint8 and len(shape) == 1


def pack(fields: Sequence[Tensor]) -> Tensor:
    """Return the bytes of a frozen weight's fields, in the order of `layout`, as one flat tensor on the CPU."""
    return torch.cat([field.cpu().reshape(-1).view(torch.uint8) for field in fields])


def check_packed_size(size: int, recipe: Recipe, shape: Shape) -> None:
    """Raise a ValueError, whose message lacks its subject, unless a packed weight has the right number of bytes."""
    if size != (wanted := stored_bytes(layout(shape.matrix, recipe).values())):
        raise ValueError(f"has {size} bytes, but a {recipe.name} weight of shape {shape.sizes} has {wanted}")


def unpack(
    packed: Tensor, recipe: Recipe, shape: Shape, device: torch.device | str | int | None = None
) -> FrozenWeight:
    """Return the weight that `pack` made a tensor of, in memory of its own."""
    specs = layout(shape.matrix, recipe)
    parts = packed.split([stored_bytes([spec]) for spec in specs.values()])
    tensors = {
        field: part.to(packed.device if device is None else device, copy=True).view(spec.dtype).view(spec.shape)
        for (field, spec), part in zip(specs.items(), parts, strict=True)
    }
    return FrozenWeight(recipe, shape.matrix, tensors)


def unpack_without_config(packed: Tensor, recipe: Recipe, shape: Shape) -> FrozenWeight:
    """Unpack a weight for the layer that is taken to have saved it, as when a Trainer reads its own checkpoint.

    The bytes do not name their recipe, and an int8 weight is as long as an FP8 one. But int8's 127 and -1, which
    every real weight holds, are the two codes that FP8 keeps for NaN.
    """
    check_packed_size(packed.numel(), recipe, shape)
    weight, format = unpack(packed, recipe, shape), recipe.forward.rhs.format
    codes = weight.tensors["data"].view(torch.uint8)
    if (format.is_fp8 or format == INT8) and codes.any() and bool(((codes | 0x80) == 0xFF).any()) == format.is_fp8:
        raise ValueError(f"does not hold {format} values; freeze the model as it was saved, or use fp8pass.load_")
    return weight


def fitted(value: Tensor, current: Tensor, recipe: Recipe, shape: Shape, assign: bool) -> Tensor:
    """Return a state dict's value in the form of the `current` frozen weight.

    If it has no such form, this raises a ValueError whose message lacks its subject, which is the key.
    """
    cast, local, own = recipe.forward.rhs, local_part(value), local_part(current)
    if tuple(value.shape) != shape.sizes:
        raise ValueError(f"has shape {tuple(value.shape)}, but the frozen layer's is {shape.sizes}")
    if isinstance(local, FrozenTensor):
        if isinstance(own, FrozenTensor) and local.cast != own.cast:
            value = with_local_part(value, local := local.widened_to(own.cast))
        if isinstance(own, FrozenTensor) and not own.has_layout_of(local):
            found, wanted = (f"{tensor.cast.format} in {tensor.cast.blocks_in_words}" for tensor in (local, own))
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
        if shard.columns is not None:  # they depend on every row, so each rank gathers this one weight
            whole = value.full_tensor()  # type: ignore[attr-defined]
            if not own.is_meta and torch.equal(whole, with_local_part(value, own.compute().to(local)).full_tensor()):  # type: ignore[attr-defined]
                return with_local_part(value, own)
            shard.columns = columns.choose(shape.to_matrix(whole), cast.columns, local.device)
        shard.quantize_(local)
        return with_local_part(value, shard)
    device = value.device if current.is_meta else current.device
    dtype = value.dtype if assign and not is_fp8(value.dtype) else current.dtype
    if isinstance(current, FrozenTensor) and not current.is_meta and torch.equal(value.to(current), current):
        return current.map(lambda part: part, dtype)  # its own values would be rounded a second time
    return FrozenTensor.of(freeze(shape.to_matrix(value), recipe, device), shape, dtype)
