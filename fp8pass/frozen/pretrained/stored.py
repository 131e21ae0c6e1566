"""Frozen weights in the folders that `save_pretrained` writes. Whatever a released version wrote must stay readable.

A weight is one flat uint8 tensor under its own key, so no loader can cast it, part it from its scales, or take it for
a plain weight. The config's table says how to read it. docs/checkpoints.md specifies both.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8pass.frozen.modules import Frozen
from fp8pass.frozen.tensor import FrozenTensor
from fp8pass.frozen.weights import CALIBRATION, FrozenWeight, Shape, layout, stored_bytes
from fp8pass.layers.structure import join
from fp8pass.recipes import Recipe

VERSION = 1


class Stored(NamedTuple):
    """How a weight is frozen. `in_float32` is for one that a 16-bit model computes in fp32, as T5 does some."""

    recipe: Recipe
    shape: Shape
    in_float32: bool = False

    @property
    def nbytes(self) -> int:
        return stored_bytes(layout(self.shape.matrix, self.recipe).values())


Table = dict[str, Stored]  # by the weights' keys in the state dict


def table_of(model: nn.Module) -> Table:
    dtypes = Counter(parameter.dtype for parameter in model.parameters())
    narrow = max(dtypes, key=dtypes.__getitem__, default=None) in (torch.float16, torch.bfloat16)
    return {
        join(name, attribute): Stored(
            slot.recipe, slot.shape, narrow and getattr(module, attribute).dtype == torch.float32
        )
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Frozen)
        for attribute, slot in module.frozen_slots.items()
    }


def encode_table(table: Table) -> list[dict[str, Any]]:
    keys = defaultdict(list)
    for key, stored in table.items():
        keys[stored].append(key)
    return [
        {
            "keys": same,
            "shape": list(stored.shape.sizes),
            "transposed": stored.shape.transposed,
            "in_float32": stored.in_float32,
            "recipe": stored.recipe.to_dict(),
        }
        for stored, same in keys.items()
    ]


def decode_table(config: Mapping[str, Any]) -> Table:
    """Return the table of a `quantization_config` as config.json holds it."""
    if (version := config.get("version", VERSION)) != VERSION:
        raise ValueError(
            f"'version' in the quantization_config is {version!r}, and this fp8pass reads {VERSION}; upgrade fp8pass"
        )
    table: Table = {}
    try:
        for group in config.get("weights", ()):
            shape = Shape(tuple(map(int, group["shape"])), bool(group["transposed"]))
            stored = Stored(Recipe.from_dict(group["recipe"]), shape, bool(group["in_float32"]))
            if reason := stored.recipe.why_not_storable():
                raise ValueError(reason)
            table |= dict.fromkeys(group["keys"], stored)
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"'weights' in fp8pass's quantization_config is damaged ({error!r}); fetch or save the model again"
        ) from None
    return table


def is_packed(shape: Sequence[int], dtype: torch.dtype) -> bool:
    return dtype == torch.uint8 and len(shape) == 1


def pack_state(state: Mapping[str, Any], table: Table) -> dict[str, Any]:
    """Return a state dict in which each frozen weight and its calibration are one tensor of bytes, on the CPU."""
    packed = dict(state)
    for key, tensor in state.items():
        if not isinstance(tensor, FrozenTensor):
            continue
        if key not in table or (tensor.cast, tensor.laid_out) != (table[key].recipe.forward.rhs, table[key].shape):
            raise ValueError(
                f"{key!r} was frozen or renamed after fp8pass last saw the whole model; unload any adapter, "
                "call fp8pass.quantize_(model, exclude=''), which freezes nothing more, and save again"
            )
        if tensor.is_meta:
            raise ValueError(f"{key!r} is on the meta device and has no values; save the model before offloading it")
        calibration = [packed.pop(name).float() for field in CALIBRATION if (name := f"{key}_{field}") in packed]
        packed[key] = torch.cat([part.cpu().reshape(-1).view(torch.uint8) for part in (*tensor.parts, *calibration)])
    return packed


def unpack(key: str, packed: Tensor, stored: Stored, device: torch.device | str | int | None = None) -> FrozenWeight:
    """Return the weight that a tensor of bytes holds, in memory of its own."""
    if packed.numel() != stored.nbytes:
        raise ValueError(
            f"{key!r} has {packed.numel()} bytes, but the {stored.recipe.name} weight of shape {stored.shape.sizes} "
            f"that config.json describes has {stored.nbytes}; fetch or save the model again"
        )
    specs = layout(stored.shape.matrix, stored.recipe)
    parts = packed.split([math.prod(spec.shape) * spec.dtype.itemsize for spec in specs.values()])
    tensors = {
        field: part.to(packed.device if device is None else device, copy=True).view(spec.dtype).view(spec.shape)
        for (field, spec), part in zip(specs.items(), parts, strict=True)
    }
    return FrozenWeight(stored.recipe, stored.shape.matrix, tensors)
