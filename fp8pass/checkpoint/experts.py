"""Experts that a file stores one by one, or as a stack that is the transpose of the module's."""

from __future__ import annotations

import re
from collections.abc import Collection

from fp8pass.checkpoint.entries import Entry, stack, transposed
from fp8pass.checkpoint.places import Place

_EXPERT = re.compile(r"(.+)\.(\d+)\.(\w+)\.weight")
# A module's stack, and the names of the matrices that each expert has in it.
STACKS: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "up_proj": [("up_proj",)],
    "down_proj": [("down_proj",), ("w2",)],
}


def turn_stacks(entries: dict[str, Entry], places: dict[str, Place], keys: Collection[str]) -> None:
    """Transpose those of these stacks that the file has the other way round than the model.

    A stack of square matrices fits either way, so it follows the other stacks of its module.
    """
    keys = [key for key in keys if key in places and len(entries[key].shape) == places[key].tensor.dim() == 3]
    shapes = {key: (entries[key].shape[1:], tuple(places[key].tensor.shape[1:])) for key in keys}
    modules = {key.rpartition(".")[0] for key, (found, wanted) in shapes.items() if wanted != found == wanted[::-1]}
    for key, (found, wanted) in shapes.items():
        if key.rpartition(".")[0] in modules and found == wanted[::-1]:
            entries[key] = transposed(entries[key])


def stack_experts(entries: dict[str, Entry], places: dict[str, Place]) -> None:
    """Join matrices of (outputs, inputs) into the stacks that the model holds, in the model's orientation."""
    undeclared = []
    for module in sorted({match[1] for key in entries if key not in places and (match := _EXPERT.fullmatch(key))}):
        for attribute, spellings in STACKS.items():
            place = places.get(whole := f"{module}.{attribute}")
            names = next((names for names in spellings if f"{module}.0.{names[0]}.weight" in entries), None)
            if not (place and names and place.tensor.dim() == 3) or whole in entries:
                continue
            keys = [f"{module}.{index}.{name}.weight" for index in range(len(place.tensor)) for name in names]
            first, holder = entries[keys[0]], place.holders[0][0]
            for key in keys:
                if key not in entries or entries[key].shape != first.shape or len(first.shape) != 2:
                    found = f"has shape {entries[key].shape}" if key in entries else "is missing"
                    raise ValueError(
                        f"{first.origin} has shape {first.shape}, but {key!r} {found}; build the model from the "
                        "checkpoint's config"
                    )
            if len(names) > 1 and not getattr(holder, "is_concatenated", True):
                raise ValueError(
                    f"{first.origin} is stored apart, but {whole!r} interleaves its rows with those of {names[1]!r}; "
                    "load a checkpoint that holds the stacks"
                )
            entries[whole] = stack([entries.pop(key) for key in keys], len(place.tensor))
            if getattr(holder, "is_transposed", False):
                entries[whole] = transposed(entries[whole])
            else:  # Llama 4's module is transposed too, and does not say so
                undeclared.append(whole)
    turn_stacks(entries, places, undeclared)
