"""Decide which positions of a batch the blocks compute.

A position may be left out if nothing that counts reads it. For the blocks, the backend proves that from their graphs
and `Packing` from their masks. The loss is another matter, since it may be computed anywhere. transformers' own
losses on token labels read only the positions that predict a label. Any other loss is first observed: a step is
computed whole, and padding is skipped from then on if its gradient there was zero.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp8pass._torch import calls
from fp8pass._torch.tensors import is_plain
from fp8pass.compiling import kv_cache
from fp8pass.ops.disabling import is_disabled
from fp8pass.ops.packing import GRANULE, Packing
from fp8pass.tracking import reasons, stack
from fp8pass.tracking.coverage import Coverage

_IGNORED = -100
_NAMES = ("attention_mask", "labels", "shift_labels", "output_router_logits")
_ACROSS_TOKENS = (nn.RNNBase, nn.Conv1d, nn.BatchNorm1d, nn.MultiheadAttention)


class PaddingWasNeeded(Exception):
    """A block needs positions that an earlier one left out, so the model's call must start again."""


def _may_read_padding(module: nn.Module) -> bool:
    """Whether a module outside the blocks may do anything but what a library does with single tokens."""
    own = [found for name in ("forward", "_loss_function") if (found := vars(module).get(name)) is not None]
    return isinstance(module, _ACROSS_TOKENS) or not all(map(calls.is_from_library, [type(module).forward, *own]))


@functools.cache
def _parameter_names(forward: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(forward).parameters)[1:]


def _is_real(value: object) -> TypeGuard[Tensor]:
    return type(value) is Tensor and is_plain(value) and not value.is_meta


def _kept(mask: Tensor, labels: Tensor | None) -> Tensor:
    """Return the real positions, and the padded ones that predict a label: their own, or the next position's."""
    kept = mask != 0
    if labels is not None and labels.shape == mask.shape:
        labelled = labels.to(mask.device) != _IGNORED
        kept = kept | labelled | F.pad(labelled[:, 1:], (0, 1))
    return kept


class Padding:
    """What is known of one model's use of padded positions."""

    def __init__(
        self, skip: bool | None, holders: Collection[nn.Module], blocks: Collection[nn.Module], coverage: Coverage
    ) -> None:
        """`holders` are the modules above the blocks, whose code may read what the blocks return."""
        self._skip, self._holders, self._blocks, self.coverage = skip, holders, set(blocks), coverage
        self._loss_reads_padding: dict[Hashable, bool] = {}  # by the conditions under which that was observed
        self._gradients: list[tuple[Hashable, Tensor, Tensor, bool]] = []
        self.obstacle: str | None = None  # why a block of the previous call needed what earlier ones could skip
        self.has_run_whole = False  # since the hooked structure last changed
        self._hooked: list[object] = []

    def begin(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], losses: list[Any], dynamic: bool
    ) -> Batch:
        """Start an outermost call. `losses` are a trainer's, and `dynamic` allows sizes to be traced as symbols."""
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        batch = Batch(self, dynamic, may_wait=not capturing)
        if self._skip is False or capturing or is_disabled() or calls.is_in_backward():
            return batch
        given: dict[str, Any] = {**dict(zip(_parameter_names(type(module).forward), args, strict=False)), **kwargs}
        mask = given.get("attention_mask")
        if not _is_real(mask) or mask.dim() != 2 or kv_cache.has_cache(given.values()):
            return batch
        if "labels" not in given:  # PEFT calls a model's `forward` directly, so ours may be the first call inside it
            given = stack.arguments_of_caller(self._holders, _NAMES) | given
        labels = next((found for name in ("shift_labels", "labels") if _is_real(found := given.get(name))), None)
        if labels is None and not self._skip:
            return batch
        kept = _kept(mask, labels)
        packing = Packing(kept.shape[0], kept.shape[1], kept.device, kept)
        if not 0 < packing.count < kept.numel():
            return batch
        if not self._blocks:
            self.coverage.note(reasons.PADDING.format(reasons.NO_BLOCKS))
            return batch
        if (hooked := calls.hooked_structure(module)) != self._hooked:
            self._hooked, self.has_run_whole = hooked, False
        token_labels = labels is not None and labels.shape == mask.shape
        conditions = None if self._skip else self._conditions(given, token_labels, losses)
        if conditions is not None and any(conditions):  # a loss that reads the first position reads left padding only
            conditions += tuple(kept[:, [0, -1]].all(0).tolist())
        batch.expect_padding(packing, kept, conditions, self._may_skip(conditions))
        return batch

    def _conditions(self, given: Mapping[str, Any], token_labels: bool, losses: list[Any]) -> tuple[Any, ...]:
        """Return what could make the loss read other positions. All entries are false for a library's token loss."""
        outside = list(self._outside_blocks(self._holders))
        hooked = (module for module in (*outside, *self._blocks) if calls.has_own_hooks(module))
        hooks = [key for module in hooked for key, hook in calls.hooks_of(module) if not calls.is_from_library(hook)]
        own_code = any(map(_may_read_padding, outside)) or not all(map(calls.is_from_library, losses))
        configs = (getattr(holder, "config", None) for holder in self._holders)
        routers = given.get(_NAMES[-1]) or any(getattr(config, _NAMES[-1], False) for config in configs)
        return own_code, not token_labels, bool(routers), frozenset(hooks)

    def _outside_blocks(self, modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
        for module in modules:
            yield module
            children = (child for child in module.children() if child not in self._blocks)
            yield from self._outside_blocks(child for child in children if child not in self._holders)

    def _may_skip(self, conditions: tuple[Any, ...] | None) -> bool:
        """A call that starts again would run the user's hooks twice, so there a whole run must find any obstacle."""
        self._read_gradients()
        if self.obstacle or ((self.is_sharded or self._hooked) and not self.has_run_whole):
            return False
        return conditions is None or not self._loss_reads_padding.get(conditions, any(conditions))

    @property
    def is_sharded(self) -> bool:
        """FSDP2's ranks must call the blocks in step, so one of them cannot start its call again."""
        return any(hasattr(type(block), "unshard") for block in self._blocks)

    def watch(self, hidden: Tensor, kept: Tensor, conditions: Hashable, skipped: bool) -> None:
        """Have the backward record how large each position's gradient is."""

        def record(gradient: Tensor) -> None:
            sizes = torch.linalg.vector_norm(gradient.detach(), torch.inf, dim=-1)
            self._gradients.append((conditions, sizes.to(kept.device), kept, skipped))

        hidden.register_hook(record)

    def is_observed(self, conditions: Hashable) -> bool:
        return conditions in self._loss_reads_padding

    def _read_gradients(self) -> None:
        gradients, self._gradients = self._gradients, []
        for conditions, sizes, kept, skipped in gradients:
            largest, at_padding = torch.stack([sizes.max(), sizes.masked_fill(kept, 0).max()]).tolist()
            if 0 < largest < torch.inf and not self._loss_reads_padding.get(conditions):
                self._loss_reads_padding[conditions] = at_padding > 0
                if at_padding > 0 and skipped:
                    self.coverage.notify(reasons.LOSS_READ_SKIPPED)
                elif at_padding > 0:
                    self.coverage.note(reasons.PADDING.format(reasons.LOSS_READS_PADDING))


class Batch:
    """The positions of one call."""

    def __init__(self, model: Padding, dynamic: bool, may_wait: bool) -> None:
        self._model, self._dynamic, self._may_wait = model, dynamic, may_wait
        self._shape: tuple[int, ...] | None = None  # rows and length, if there is padding to skip
        self._packings: dict[tuple[Any, ...], Packing] = {}  # with all positions, by rows, length and device
        self._masks: dict[Hashable, tuple[list[Tensor], list[Any]]] = {}  # with the arguments, so their ids stay theirs
        self._handles: dict[Packing, Tensor] = {}
        self._skipping: Packing | None = None
        self._watched: tuple[Tensor, Hashable] | None = None
        self._last: Tensor | None = None  # what the latest packed block returned
        self._obstacle: str | None = None
        self._positions = self._skipped = 0
        self._has_cache = False
        self.varying: tuple[int, int] | None = None  # rows and a length that the caller knows will vary

    def expect_padding(self, packing: Packing, kept: Tensor, conditions: Hashable, skip: bool) -> None:
        self._shape, self._positions = tuple(kept.shape), kept.numel()
        self._skipping = packing if skip else None
        self._watched = None if conditions is None else (kept, conditions)

    def prepare(self, hidden: Tensor, arguments: Iterable[Any]) -> tuple[list[Tensor], Packing | None]:
        """Return the masks among a block's arguments and a packing that accepts them, or nothing if there is none."""
        others = [x for x in arguments if x is not hidden]
        key = (hidden.shape, *map(id, others))
        is_new = key not in self._masks  # most blocks get the same arguments, which are then searched only once
        if is_new:
            self._has_cache = kv_cache.has_cache(others)
            found = {id(x): x for x in others if self._may_wait and _is_mask_for(x, hidden)}
            self._masks = dict(list(self._masks.items())[-1:]) | {key: (list(found.values()), others)}
        masks, unmarked = self._masks[key][0], [hidden, *others] if is_new else [hidden]
        self._positions = self._positions or hidden.shape[:-1].numel()
        if not masks:
            self.read_by(hidden, reasons.NO_MASK)
            self.mark_dynamic(unmarked)
            return [], None
        rows, length = hidden.shape[:2]
        packing = self._skipping
        if packing is None or (rows, length, hidden.device) != (packing.rows, packing.length, packing.device):
            packing = None
        if packing is None or not all(map(packing.accepts, masks)):
            if self._skipping is not None:
                self.read_by(hidden, reasons.MASK)
            place = (rows, length, hidden.device)
            packing = self._packings.get(place) or self._packings.setdefault(place, Packing(*place))
            if not all(map(packing.accepts, masks)):
                self.read_by(hidden, reasons.MASK)
                return [], None
        if self._dynamic:
            _mark_dynamic(unmarked, rows, length)
        packing.obstacle = reasons.BROKEN_BLOCK  # until a graph says otherwise
        return masks, packing

    def handle(self, packing: Packing) -> Tensor:
        if packing not in self._handles:
            handle = self._handles[packing] = torch.empty(packing.size // GRANULE, device="meta")
            handle.packing = packing  # type: ignore[attr-defined]
            calls.mark_dynamic(handle, [0])
        return self._handles[packing]

    def mark_dynamic(self, values: Iterable[Any]) -> None:
        """A padded batch's length will vary, so compiling for this one first would only waste a graph."""
        if (shape := self._shape or self.varying) is not None and self._dynamic:
            _mark_dynamic(values, *shape)

    def after_block(self, hidden: Tensor, handle: Tensor, result: Any) -> None:
        packing: Packing = handle.packing  # type: ignore[attr-defined]
        if packing.obstacle is not None:
            self.read_by(hidden, packing.obstacle + reasons.CACHE * self._has_cache)
        elif hidden.shape[:2] == self._shape:
            self._skipped = self._positions - packing.count
            self._last = next((x for x in _tensors([result]) if x.dim() == 3 and x.shape[:2] == self._shape), hidden)
            if self._watched and not self._skipped and not self._model.is_observed(self._watched[1]):
                self._watch_last()

    def read_by(self, hidden: Tensor | None, reason: str) -> None:
        """Note a block that computes every position. Before the first packed one, a vision tower does no harm."""
        if self._shape is None or (self._last is None and (hidden is None or hidden.shape[:2] != self._shape)):
            return
        self._model.coverage.note(reasons.PADDING.format(reason))
        self._skipping = self._watched = None
        if self._last is not None:
            self._obstacle = reason
        if self._skipped:
            self._model.obstacle = reason
            if self._model.is_sharded:
                raise RuntimeError(f"fp8pass: {reasons.PADDING.format(reason)} Under FSDP2, pass skip_padding=False.")
            raise PaddingWasNeeded

    def _watch_last(self) -> None:
        if self._watched and self._last is not None and self._last.requires_grad:
            self._model.watch(self._last, *self._watched, skipped=bool(self._skipped))

    def end(self) -> None:
        if self._shape is not None:
            self._model.obstacle, self._model.has_run_whole = self._obstacle, True
        if self._skipped:
            self._watch_last()
        self._model.coverage.count_positions(self._positions, self._skipped)


def _is_mask_for(value: Any, hidden: Tensor) -> bool:
    if not isinstance(value, Tensor) or value.dtype != torch.bool or value.dim() != 4 or hidden.dim() != 3:
        return False
    (rows, length, _), (mask_rows, heads, queries, keys) = hidden.shape, value.shape
    fits = mask_rows in (1, rows) and heads == 1 and queries in (1, length) and keys == length > 1 and rows > 0
    return fits and _is_real(value) and _is_real(hidden) and value.device == hidden.device


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list | dict):
            yield from _tensors(value.values() if isinstance(value, dict) else value)


def _mark_dynamic(values: Iterable[Any], rows: int, length: int) -> None:
    for x in _tensors(values):
        shape: tuple[int, ...] = () if x.is_nested or isinstance(x, nn.Parameter) else x.shape
        if length in shape:
            dims = [dim for dim, size in enumerate(shape) if size == length and not (dim == 2 == len(shape) - 1)]
            calls.mark_dynamic(x, [0, *dims] if shape[0] == rows > 1 else dims)
