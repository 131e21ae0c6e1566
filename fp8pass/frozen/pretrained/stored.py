"""Frozen weights in the folders that `save_pretrained` writes. Whatever a released version wrote must stay readable.

A weight is one flat uint8 tensor under its own key, so no loader can cast it, part it from its scales, or take it for
a plain weight. The config's table says how to read it. docs/reference/checkpoint-format.md specifies both.
"""

from __future__ import annotations

import json
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8pass._torch.tensors import is_plain
from fp8pass.frozen import checksums, states
from fp8pass.frozen.modules import Frozen
from fp8pass.frozen.tensor import FrozenTensor
from fp8pass.frozen.weights import CALIBRATION, Shape, layout, stored_bytes
from fp8pass.layers.structure import join
from fp8pass.recipes import Recipe

VERSION = 1
TABLE_ID = "fp8pass_table_id"  # in the metadata of each file: the `table_id` of the config that was saved with it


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
        for attribute, slot in module.held_slots.items()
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


def is_ours(config: object) -> bool:
    """Return whether a `quantization_config`, as config.json holds it, is that of a frozen model."""
    return isinstance(config, Mapping) and config.get("quant_method") == "fp8pass"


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


def table_id(table: Table) -> int:
    """Return a number that ties files to their config. Readers only compare the two stored numbers."""
    return zlib.crc32(json.dumps(encode_table(table)).encode())


def pack_state(state: Mapping[str, Any], table: Table) -> tuple[dict[str, Any], dict[str, str]]:
    """Return a state dict in which each frozen weight and its calibration are one tensor of bytes, and its metadata."""
    packed = dict(state)
    for key, tensor in state.items():
        if not isinstance(tensor, FrozenTensor):
            if key in table:
                raise ValueError(
                    f"{key!r} was frozen, but is now a {type(tensor).__name__}. Pass plain or gathered weights as "
                    "state_dict=, which freezes them, or call fp8pass.quantize_(model, exclude='') if it was thawed"
                )
            continue
        if key not in table or (tensor.cast, tensor.laid_out) != (table[key].recipe.forward.rhs, table[key].shape):
            raise ValueError(
                f"{key!r} was frozen or renamed after fp8pass last saw the whole model; unload any adapter or "
                "parametrization, call fp8pass.quantize_(model, exclude=''), which freezes nothing more, and save again"
            )
        if tensor.is_meta:
            raise ValueError(f"{key!r} is on the meta device and has no values; save the model before offloading it")
        calibration = [packed.pop(name).float() for field in CALIBRATION if (name := f"{key}_{field}") in packed]
        packed[key] = states.pack([*tensor.parts, *calibration])
    known = {key: value for key, value in packed.items() if isinstance(value, Tensor) and is_plain(value)}
    metadata = checksums.describe({key: value for key, value in known.items() if not value.is_meta})
    return packed, metadata | {TABLE_ID: str(table_id(table))}


def check_size(where: object, size: int, stored: Stored) -> None:
    try:
        states.check_packed_size(size, stored.recipe, stored.shape)
    except ValueError as error:
        raise ValueError(f"{where} {error}, by config.json; fetch or save the model again") from None


def check_one_save(files: Iterable[checksums.File], config_id: object) -> None:
    """Raise unless the files and a config with this `table_id` come from one call of `save_pretrained`.

    The libraries write the config first, and then each file over the one that was there. A call that is killed or runs
    out of room therefore leaves a mixture of two models. Configs of earlier releases have no id, and pass.
    """
    first = None
    for file in files if config_id is not None else ():
        metadata = checksums.read_metadata(file)
        first = first or metadata
        if metadata.get(TABLE_ID) != str(config_id) or metadata.get(checksums.KEY) != first.get(checksums.KEY):
            raise ValueError(
                f"{file} was not saved together with the config.json and the other weights beside it, as happens when "
                "save_pretrained is interrupted; save the model again. If the files were rewritten on purpose, remove "
                "'table_id' from the quantization_config"
            )
