"""The format that `save` writes, which docs/reference/checkpoint-format.md specifies.

Whatever a released version wrote must stay readable.
Recipes are spelled out here rather than by `Recipe.to_dict`, so that renaming a field cannot change the format.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8pass.checkpoint.entries import Entry
from fp8pass.checkpoint.files import Checkpoint, FileTensor, parse_json, stem
from fp8pass.formats import E4M3, E5M2, INT4, INT8, Cast, Matmul
from fp8pass.frozen.modules import Shape
from fp8pass.frozen.weights import FrozenWeight, layout
from fp8pass.recipes import Recipe

VERSION = 1
HEADER = "fp8pass"
_FORMATS = {"e4m3": E4M3, "e5m2": E5M2, "int8": INT8, "int4": INT4}
_DTYPES = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32", "float64")}


def _encode_cast(cast: Cast) -> dict[str, Any]:
    return {
        "format": next(name for name, format in _FORMATS.items() if format == cast.format),
        "block": cast.block,
        "scaling": cast.scaling,
        "exact_scale": cast.exact_scale,
        "levels": cast.levels,
    } | ({} if cast.columns == "plain" else {"columns": cast.columns})


def _decode_cast(fields: dict[str, Any]) -> Cast:
    format, block = _FORMATS[fields["format"]], tuple(fields["block"])
    options = {name: fields[name] for name in ("scaling", "exact_scale", "levels")}
    return Cast(format, block, **options, columns=fields.get("columns", "plain"))


def _encode(recipe: Recipe) -> dict[str, Any]:
    step = recipe.forward
    fields = {
        "name": recipe.name,
        "weight": _encode_cast(step.rhs),
        "input": step.lhs and _encode_cast(step.lhs),
        "fast_accumulation": step.fast_accumulation,
        "outlier_threshold": step.outlier_threshold,
        "fixed_outliers": step.fixed_outliers,
        "calibration_calls": recipe.calibration_calls,
    }
    if recipe.dequantized_backward:
        fields["dequantized_backward"] = True
    assert _decode(fields) == recipe, f"version {VERSION} of the format cannot hold {recipe}"
    return fields


def _decode(fields: dict[str, Any]) -> Recipe:
    step = Matmul(
        fields["input"] and _decode_cast(fields["input"]),
        _decode_cast(fields["weight"]),
        fast_accumulation=fields["fast_accumulation"],
        outlier_threshold=fields["outlier_threshold"],
        fixed_outliers=fields["fixed_outliers"],
    )
    dequantized = fields.get("dequantized_backward", False)
    return Recipe(step, calibration_calls=fields["calibration_calls"], dequantized_backward=dequantized)


def field_key(key: str, field: str) -> str:
    """Return a field's key, such as `P.weight_scale`, `P.input_scale` or, for experts, `P.down_proj_scale`."""
    if field.startswith("input_") and key.rpartition(".")[2] == "weight":
        return key.removesuffix("weight") + field
    return key if field == "data" else f"{key}_{field}"


def tensors_of(key: str, entry: Entry) -> dict[str, Tensor]:
    if entry.recipe is None:
        return {key: entry.read()}
    return {field_key(key, field): value for field, value in entry.read().tensors.items()}


def _checksum(fields: dict[str, Any]) -> int:
    """Return the CRC-32 of the fields that say what the tensors mean, where one wrong digit gives another model."""
    return zlib.crc32(json.dumps([fields[name] for name in ("recipes", "weights", "aliases")], sort_keys=True).encode())


def header(entries: dict[str, Entry], aliases: dict[str, str], shard: int, shards: int) -> dict[str, str]:
    """Return the metadata of a shard that holds these entries."""
    recipes = list(dict.fromkeys(entry.recipe for entry in entries.values() if entry.recipe))
    weights = {
        key: {
            "recipe": recipes.index(entry.recipe),
            "shape": entry.shape,
            "transposed": bool(entry.transposed),
            "dtype": str(entry.dtype).removeprefix("torch."),
        }
        for key, entry in entries.items()
        if entry.recipe
    }
    fields = {
        "version": VERSION,
        "shard": shard,
        "shards": shards,
        "recipes": [_encode(recipe) for recipe in recipes],
        "weights": weights,
        "aliases": {alias: key for alias, key in aliases.items() if key in entries},
    }
    return {HEADER: json.dumps(fields | {"crc32": _checksum(fields)}, separators=(",", ":"))}


def wrote(checkpoint: Checkpoint) -> bool:
    """Return whether `save` wrote the checkpoint in our format.

    A file that has lost its metadata still counts, since it would get other recipes if it were read as a foreign one.
    """
    return any(HEADER in metadata or stem(file) == HEADER for file, metadata in checkpoint.metadata.items())


def _weight(key: str, fields: dict[str, Any], recipes: Sequence[Recipe], left: dict[str, FileTensor]) -> Entry:
    recipe, shape = recipes[fields["recipe"]], Shape(tuple(fields["shape"]), fields["transposed"])
    if len(shape.sizes) not in (2, 3) or not all(type(size) is int and size > 0 for size in shape.sizes):
        raise ValueError(f"{key!r} cannot have the shape {shape.sizes}")
    parts = {}
    for field, spec in layout(shape.matrix, recipe).items():
        if (name := field_key(key, field)) not in left:
            raise ValueError(f"{name!r} is missing")
        part = parts[field] = left.pop(name)
        if (part.shape, part.dtype) != spec:
            raise ValueError(f"{name!r} is {part.dtype} of shape {part.shape}, not {spec.dtype} of shape {spec.shape}")

    def read() -> FrozenWeight:
        return FrozenWeight(recipe, shape.matrix, {field: part.read() for field, part in parts.items()})

    return Entry(str(parts["data"]), shape.sizes, _DTYPES[fields["dtype"]], read, recipe, shape.transposed)


def read(checkpoint: Checkpoint) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    unseen = set(range(1, len(checkpoint.metadata) + 1))
    for file, metadata in checkpoint.metadata.items():
        fields = parse_json(metadata.get(HEADER, "{}"), f"{file}: the metadata {HEADER!r}")
        if isinstance(version := fields.get("version"), int) and version > VERSION:
            raise ValueError(
                f"{file}: 'version' in the metadata {HEADER!r} is {version}, and this fp8pass reads up to {VERSION}; "
                "upgrade fp8pass"
            )
        left = {key: stored for key, stored in checkpoint.tensors.items() if stored.file == file}
        try:
            if fields["version"] != VERSION:
                raise ValueError(f"there is no version {version!r}")
            if fields["shards"] != len(checkpoint.metadata) or fields["shard"] not in unseen:
                raise ValueError(f"it was saved as shard {fields['shard']} of {fields['shards']}, and renamed")
            unseen.remove(fields["shard"])
            recipes = [_decode(recipe) for recipe in fields["recipes"]]
            entries |= {key: _weight(key, weight, recipes, left) for key, weight in fields["weights"].items()}
            entries |= {key: Entry.plain(stored) for key, stored in left.items()}
            entries |= {alias: entries[key] for alias, key in fields["aliases"].items()}
            if "crc32" in fields and fields["crc32"] != _checksum(fields):
                raise ValueError("its 'crc32' is wrong (remove that field if the metadata was edited on purpose)")
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
            raise ValueError(
                f"{file} does not agree with its metadata {HEADER!r}: {cause}; fetch or save the checkpoint again"
            ) from None
    return entries
