"""Calls of our ops as text, for the ops that stand for others: `fp8pass::batch` and `fp8pass::call_by_name`.

A call is a JSON list of an op's name and its arguments. A dtype, a tensor or a symbolic size is an object with one key.
Tensors and sizes travel beside the text, which holds their positions.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch


def encode(calls: list[Any], is_tensor: Callable[[Any], bool]) -> tuple[str, list[Any], list[Any]]:
    """Return the text, the tensors and the sizes of one call, or of a list of calls."""
    positions: dict[str, dict[int, tuple[int, Any]]] = {"tensor": {}, "size": {}}

    def place(value: Any) -> dict[str, Any]:
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        table = positions[kind := "tensor" if is_tensor(value) else "size"]
        return {kind: table.setdefault(id(value), (len(table), value))[0]}

    text = json.dumps(calls, default=place, separators=(",", ":"))
    tensors, sizes = ([value for _, value in table.values()] for table in positions.values())
    return text, tensors, sizes


def decode(text: str, tensors: Sequence[Any], sizes: Sequence[Any] = ()) -> list[Any]:
    """Return what `encode` was given, with these tensors and sizes in their places."""
    tables: dict[str, Any] = {"dtype": vars(torch), "tensor": tensors, "size": sizes}
    return json.loads(text, object_hook=lambda entry: next(tables[kind][key] for kind, key in entry.items()))
