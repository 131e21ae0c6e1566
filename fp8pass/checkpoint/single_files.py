"""Diffusion models under the names of their original releases, through diffusers' own converters."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection
from typing import Any

from fp8pass.checkpoint.entries import Entry
from fp8pass.checkpoint.lazy import Lazy, converted


def find_converter(root: Any) -> Callable[..., Any] | None:
    """diffusers' function for this model, if it is one of its transformers. Flux 1's knows only the full-size model."""
    names = [kind.__name__ for kind in type(root).__mro__ if kind.__module__.startswith("diffusers.")]
    if not any("Transformer" in name for name in names) or "FluxTransformer2DModel" in names:
        return None
    table = importlib.import_module("diffusers.loaders.single_file_model").SINGLE_FILE_LOADABLE_CLASSES
    return next((table[name]["checkpoint_mapping_fn"] for name in names if name in table), None)


def to_diffusers(
    root: Any, converter: Callable[..., Any], entries: dict[str, Entry], model_keys: Collection[str]
) -> dict[str, Entry]:
    """Return the converted entries, unless more keys fit as they are. Wan's converter would swap two norms of those.

    A converter drops the tensors that it does not know. They keep their keys here, so that `strict` sees them.
    """

    def convert(state: dict[str, Lazy]) -> dict[str, Any]:
        result = converter(checkpoint=dict(state), config=dict(root.config))
        kept = {id(value) for value in result.values()}
        return {key: lazy for key, lazy in state.items() if not lazy.used and id(lazy) not in kept} | result

    fitting = sum(key in model_keys for key in entries)
    if fitting == len(entries):
        return entries
    try:
        result = converted(entries, convert)
    except Exception as error:  # it is written for one layout, and may do anything with another
        if fitting * 2 > len(entries):
            return entries
        raise ValueError(
            f"{next(iter(entries.values())).origin} and the other keys are not those of a {type(root).__name__}, and "
            f"diffusers' {converter.__name__} fails on them ({error!r:.300}); check that the file is for this model, "
            "or map the names with convert="
        ) from error
    return result if sum(key in model_keys for key in result) > fitting else entries
