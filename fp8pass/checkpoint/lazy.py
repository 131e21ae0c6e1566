"""Running a function that converts a state dict, on tensors that have not been read."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8pass.checkpoint.entries import Entry, concatenate, rows

Converter = Callable[[dict[str, Any]], Mapping[str, Any]]


def _map(function: Callable[[Lazy], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_map(function, item) for item in value)
    return function(value) if isinstance(value, Lazy) else value


def _deferred(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs on meta tensors now, for the shapes, and on the values when a result is read."""
    inputs: list[Lazy] = []
    _map(inputs.append, (args, kwargs))
    if quantized := [lazy.entry for lazy in inputs if lazy.entry.recipe]:
        raise ValueError(
            f"{quantized[0].origin} is quantized, and its scales cannot follow {function.__name__!r}; "
            "convert may rename it, and slice, chunk, split or cat the rows of a matrix"
        )

    def run(fill: Callable[[Lazy], Tensor]) -> Any:
        return function(*_map(fill, args), **_map(fill, kwargs))

    def lazy(like: Tensor, pick: Callable[[Any], Tensor]) -> Lazy:
        def read() -> Tensor:
            return pick(run(lambda lazy: lazy.entry.read().clone()))

        return Lazy(Entry(inputs[0].entry.origin, tuple(like.shape), like.dtype, read))

    result = run(Lazy.like)
    if isinstance(result, list | tuple) and all(isinstance(part, Tensor) for part in result):
        return tuple(lazy(part, lambda parts, index=index: parts[index]) for index, part in enumerate(result))  # type: ignore[misc]
    return lazy(result, lambda whole: whole) if isinstance(result, Tensor) else result


class Lazy:
    """Stands for a tensor. A quantized one carries its scales, which follow its rows."""

    def __init__(self, entry: Entry) -> None:
        self._entry, self.shape, self.ndim, self.dtype = entry, torch.Size(entry.shape), len(entry.shape), entry.dtype
        self.used = False

    @property
    def entry(self) -> Entry:
        self.used = True
        return self._entry

    def like(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def _has_rows(self, dim: int = 0) -> bool:
        matrix = self.ndim == 2 and not self.entry.transposed
        return self.ndim > 0 and dim in (0, -self.ndim) and (matrix or self.entry.recipe is None)

    def __getitem__(self, index: Any) -> Lazy:
        first, *others = index if isinstance(index, tuple) and index else (index,)
        if self._has_rows() and isinstance(first, slice) and all(other in (slice(None), ...) for other in others):
            start, stop, step = first.indices(self.shape[0])
            if step == 1 and stop > start:
                return Lazy(rows(self.entry, start, stop))
        return _deferred(Tensor.__getitem__, self, index)

    def _cut(self, function: Callable[..., Any], sizes: Any, dim: int) -> tuple[Lazy, ...]:
        if not self._has_rows(dim):
            return _deferred(function, self, sizes, dim)
        ends = itertools.accumulate((len(part) for part in function(self.like(), sizes)), initial=0)
        return tuple(self[start:stop] for start, stop in itertools.pairwise(ends))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Lazy, ...]:
        return self._cut(torch.chunk, chunks, dim)

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple[Lazy, ...]:
        return self._cut(torch.split, split_size, dim)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def clone(self) -> Lazy:
        return self

    contiguous = detach = clone

    def __getattr__(self, name: str) -> Any:
        member = getattr(Tensor, name, None)
        if name.endswith("_") or member is None:
            raise AttributeError(f"{name!r} is not available on a tensor that is yet to be read; work out of place")
        return functools.partial(_deferred, member, self) if callable(member) else _deferred(getattr, self, name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.chunk, torch.split):
            return getattr(args[0], function.__name__)(*args[1:], **kwargs)
        if function in (torch.cat, torch.concat):
            dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
            if all(isinstance(part, Lazy) and part._has_rows(dim) for part in args[0]):
                return Lazy(concatenate([part.entry for part in args[0]]))
        return _deferred(function, *args, **kwargs)


for _name in ("__add__", "__sub__", "__mul__", "__truediv__", "__radd__", "__rsub__", "__rmul__", "__neg__"):
    setattr(Lazy, _name, lambda *args, name=_name: _deferred(getattr(Tensor, name), *args))


def converted(entries: dict[str, Entry], convert: Converter) -> dict[str, Entry]:
    result = convert({key: Lazy(entry) for key, entry in entries.items()})
    if not isinstance(result, Mapping) or not all(isinstance(value, Lazy | Tensor) for value in result.values()):
        raise TypeError(f"convert must take a state dict and return a dict of tensors, but it returned {result!r:.80}")
    return {
        key: value.entry
        if isinstance(value, Lazy)
        else Entry(f"convert's {key!r}", tuple(value.shape), value.dtype, value.detach)
        for key, value in result.items()
    }
