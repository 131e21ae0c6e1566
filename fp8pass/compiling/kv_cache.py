"""Let blocks that use transformers' KV cache share their compiled code.

A block reads `cache.layers[self.layer_idx]`. Dynamo guards on the index of a list, so each block would be compiled
anew. Instead `layer_idx` is traced as a symbol, and during a block's call the cache's tables are replaced by windows
that hold the block's own entry apart. The guard is then that the index equals the window's, which holds in every
block. Any other index is guarded on as usual, and a graph that computes with `layer_idx` gets its value as a constant.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

_INNER_CACHES = ("self_attention_cache", "cross_attention_cache")
_TABLES = {"layers": list, "is_updated": dict}


class Window:
    """Stands for a list or a dict that has one entry for each layer."""

    def __init__(self, table: Any, layer_idx: int) -> None:
        self.table, self.layer_idx, self.entry = table, layer_idx, table[layer_idx]

    def __getitem__(self, index: Any) -> Any:
        return self.entry if index == self.layer_idx else self._current()[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        if index == self.layer_idx:
            self.entry = value
        else:  # a negative index or a slice may cover the block's own entry too
            self.table[self.layer_idx] = self.entry
            self.table[index] = value
            self.entry = self.table[self.layer_idx]

    def get(self, index: Any, default: Any = None) -> Any:
        if index == self.layer_idx:
            return self.entry
        return self.table.get(index, default)

    def append(self, entry: Any) -> None:
        self.table.append(entry)

    def __contains__(self, item: Any) -> bool:
        return item in self._current()

    def __iter__(self) -> Iterator[Any]:
        return iter(self._current())

    def _current(self) -> Any:
        table = self.table.copy()
        table[self.layer_idx] = self.entry
        return table

    def __len__(self) -> int:
        return len(self.table)


def layer_index(block: nn.Module) -> int | None:
    """The index under which a block keeps its keys and values, if it has one."""
    return next((found for m in block.modules() if type(found := vars(m).get("layer_idx")) is int and found >= 0), None)


def _caches(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if hasattr(type(value), "get_seq_length"):
            yield value
            yield from _caches(vars(value).get(name) for name in _INNER_CACHES)


def has_cache(values: Iterable[Any]) -> bool:
    return any(True for _ in _caches(values))


def open_windows(arguments: Iterable[Any], layer_idx: int, depth: int) -> list[tuple[Any, str, Window]]:
    """Put a window in place of each table of the caches among a block's arguments. `depth` counts such blocks."""
    opened: list[tuple[Any, str, Window]] = []
    for cache in _caches(arguments):
        state = vars(cache)
        if (new_layer := state.get("layer_class_to_replicate")) and type(state.get("layers")) is list:
            # This cache would grow by a layer in each block, and its length is guarded on.
            cache.layers.extend(new_layer() for _ in range(len(cache.layers), depth))
        for name, kind in _TABLES.items():
            table = state.get(name)
            if type(table) is kind:
                if kind is dict:
                    table.setdefault(layer_idx, False)
                if kind is dict or layer_idx < len(table):
                    state[name] = Window(table, layer_idx)
                    opened.append((cache, name, state[name]))
    return opened


def close_windows(opened: list[tuple[Any, str, Window]]) -> None:
    for cache, name, window in opened:
        window.table[window.layer_idx] = window.entry
        if getattr(cache, name) is window:
            setattr(cache, name, window.table)
