"""A padded batch as one row of its kept positions, and the differentiable moves between the two layouts."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8pass._torch.tensors import version_of
from fp8pass.ops.library import define
from fp8pass.ops.range_attention import make_ranges, mask_spans
from fp8pass.ops.take_rows import take_rows

GRANULE = 16  # the compiler knows that a packed row's length is a multiple of this, so no matmul pads it
_TILE, _BUCKETS_PER_DOUBLING = 128, 32


class Hints(NamedTuple):
    """What `compile_` tells the backend about one call of a block, through the op `HINTS`."""

    hidden: Tensor  # (rows, length, ...)
    masks: list[Tensor]  # those of its arguments that `Packing.accepts`
    handle: Tensor | None  # a meta tensor with one element for each granule, and the `Packing` as its `packing`
    keep: bool  # the block keeps its activations in spite of a checkpoint

    @property
    def mode(self) -> tuple[bool, bool]:
        return self.handle is not None, self.keep


HINTS = define("hints(Tensor hidden, Tensor[] masks, Tensor? handle, bool keep) -> ()", lambda *hints: None)


class Axes(NamedTuple):
    """Where a tensor has its tokens. Without `row`, it is either the same for all rows or has them `merged`."""

    row: int | None
    position: int
    merged: bool = False

    def empty_packed(self, like: Tensor, size: int) -> Tensor:
        """Return a tensor with the shape and strides that packing gives to `like`."""
        rest = [old for dim, old in enumerate(like.shape) if dim not in (self.row, self.position)]
        viewed = self.from_front(torch.empty([size, *rest] if self.row is None else [1, size, *rest]))
        packed = torch.empty_strided(viewed.shape, viewed.stride(), dtype=like.dtype, device=like.device)
        return packed.requires_grad_(like.requires_grad)

    def to_front(self, x: Tensor) -> Tensor:
        """View a tensor with its row and position as the leading dimensions."""
        if self.row is None:
            return x.movedim(self.position, 0) if self.position else x
        return x if (self.row, self.position) == (0, 1) else x.movedim((self.row, self.position), (0, 1))

    def from_front(self, x: Tensor) -> Tensor:
        if self.row is None:
            return x.movedim(0, self.position) if self.position else x
        return x if (self.row, self.position) == (0, 1) else x.movedim((0, 1), (self.row, self.position))


class _Move(torch.autograd.Function):
    """Gathers tokens, where each token of the input reaches at most one token of the result that has a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, inverse: Tensor, leading: tuple[int, ...]) -> Tensor:
        ctx.index, ctx.inverse, ctx.leading = index, inverse, x.shape[: len(leading)]
        moved = take_rows(x.contiguous().view(inverse.shape[0], -1), index)
        return moved.resize_(*leading, *x.shape[len(leading) :])  # a view could not be written to in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Move.apply(gradient, ctx.inverse, ctx.index, ctx.leading), None, None, None


def bucket(tokens: int, device: torch.device) -> int:
    """Round a token count up to one of few sizes. On a GPU these are whole matmul tiles, so the filler costs little."""
    step = max(_TILE if device.type == "cuda" else GRANULE, (1 << tokens.bit_length()) // (2 * _BUCKETS_PER_DOUBLING))
    return max(2 * GRANULE, -(-tokens // step) * step)  # Dynamo would compile a single granule apart


class Packing:
    """The kept positions of a (rows, length) batch, in order, followed by filler up to a bucket's `size`.

    Filler repeats the first kept token, so that it is as finite as that is. It attends to nothing and gets no
    gradient. Unpacking likewise repeats that token at the other positions, where zeros could turn into NaN.
    """

    def __init__(self, rows: int, length: int, device: torch.device, kept: Tensor | None = None) -> None:
        self.rows, self.length, self.device = rows, length, device
        positions = torch.arange(rows * length, device=device) if kept is None else kept.flatten().nonzero()[:, 0]
        self.count, self.size = len(positions), bucket(len(positions), device)
        self._positions, self._kept = positions, None if self.count == rows * length else kept
        self.is_reshape = self.count == self.size == rows * length
        self._spans: dict[int, tuple[Tensor, int | None, tuple[Tensor, Tensor] | None]] = {}
        self._ranges: dict[tuple[int, bool], Tensor] = {}
        self._recent: dict[tuple[int, Axes], tuple[Tensor, int, Tensor]] = {}
        self.obstacle: str | None = None  # why the latest block ran on the padded batch

    @functools.cached_property
    def _rank(self) -> Tensor:
        """For each padded position and one past the last, how many kept positions come before it."""
        if self._kept is None:
            return torch.arange(self.count + 1, device=self.device)
        return F.pad(self._kept.flatten().cumsum(0), (1, 0))

    @functools.cached_property
    def _packing(self) -> tuple[Tensor, Tensor]:
        """For each packed position, the padded one that it reads; and the way back, with -1 where there is none."""
        index, inverse = self._indices
        return index.maximum(index[:1]), inverse

    @functools.cached_property
    def _unpacking(self) -> tuple[Tensor, Tensor]:
        index, inverse = self._indices
        return inverse.clamp(min=0), index

    @functools.cached_property
    def _indices(self) -> tuple[Tensor, Tensor]:
        index, inverse = F.pad(self._positions.int(), (0, self.size - self.count), value=-1), self._rank[:-1].int()
        return index, inverse if self._kept is None else inverse.masked_fill(~self._kept.flatten(), -1)

    def accepts(self, mask: Tensor) -> bool:
        """Whether each query reads one run of keys, and each kept query only kept keys. It waits for the GPU."""
        known = self._spans.get(id(mask))
        if known is None or known[1] != version_of(mask):
            first, end, count = mask_spans(mask.expand(self.rows, 1, self.length, self.length))
            wrong = end - first != count
            if self._kept is not None:
                own = torch.arange(self.length, device=self.device)
                is_real = (first <= own) & (own < end)  # then the mask belongs to another batch of this shape
                wrong |= torch.where(self._kept, self._packed(end) - self._packed(first) != count, is_real)
            known = self._spans[id(mask)] = mask, version_of(mask), None if wrong.any() else (first, end)
            self._ranges.clear()
        return known[2] is not None

    def _packed(self, keys: Tensor) -> Tensor:
        """Turn (rows, length) positions within each row into positions within the packed row."""
        return self._rank[keys + torch.arange(0, self.rows * self.length, self.length, device=keys.device)[:, None]]

    def ranges(self, mask: Tensor, packed: bool) -> Tensor:
        """Return an accepted mask as the ranges that `RANGE_ATTENTION` takes, for either layout."""
        if (id(mask), packed) not in self._ranges:
            spans = self._spans[id(mask)][2]
            assert spans is not None
            if packed:
                both = torch.stack([self._packed(keys).flatten() for keys in spans])[:, self._positions]
                first, end = F.pad(both, (0, self.size - self.count))[:, None]
                spans = first, end
            self._ranges[id(mask), packed] = make_ranges(*spans)
        return self._ranges[id(mask), packed]

    def pack_all(self, tensors: list[tuple[Tensor, Axes]]) -> list[Tensor]:
        """Pack a block's inputs. Those that the previous block had too, such as rotary tables, are packed only once."""
        earlier, self._recent, packed = self._recent, {}, []
        for x, axes in tensors:
            key, version = (id(x), axes), None if x.requires_grad else version_of(x)
            known = earlier.get(key)
            packed.append(known[2] if known and known[1] == version else self._pack(x, axes))
            if version is not None:
                self._recent[key] = x, version, packed[-1]
        return packed

    def _pack(self, x: Tensor, axes: Axes) -> Tensor:
        x, leading = axes.to_front(x), (self.size,) if axes.row is None else (1, self.size)
        if axes.row is None and not axes.merged:
            x = x.expand(self.rows, *x.shape).flatten(0, 1)
        if self.is_reshape:
            return axes.from_front(x.contiguous().view(*leading, *x.shape[len(leading) :]))
        return axes.from_front(_Move.apply(x, *self._packing, leading))

    def unpack(self, x: Tensor, axes: Axes) -> Tensor:
        """The tensor must have rows of its own, or the batch only one."""
        x, leading = axes.to_front(x), (self.rows * self.length,) if axes.row is None else (self.rows, self.length)
        if self.is_reshape:
            x = axes.from_front(x.reshape(*leading, *x.shape[len(leading) :]))
            return x if x.requires_grad else x.detach()  # Dynamo would guard on the base of a view
        return axes.from_front(_Move.apply(x, *self._unpacking, leading))
