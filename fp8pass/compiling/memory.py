"""memory_budget: let checkpointed blocks keep their activations for as long as the step fits."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8pass import cuda_graphs

# Until a kind of block has been measured, it is taken to save this many times its input. A Llama's saves about 12.
_ASSUMED_GROWTH = 32
_MOSTLY_EMPTY = 0.5


class Memory(NamedTuple):
    """A card's memory, in bytes."""

    total: int
    allocated: int  # by this process's tensors
    peak: int  # the most that they have ever taken
    other: int  # by other processes, CUDA itself and the graphs' pool


def read_memory(device: torch.device) -> Memory | None:
    if device.type != "cuda":
        return None
    (free, total), stats = torch.cuda.mem_get_info(device), torch.cuda.memory_stats_as_nested_dict(device)
    other = total - free - stats["reserved_bytes"]["all"]["current"] + cuda_graphs.pool_bytes(device)
    return Memory(total, stats["allocated_bytes"]["all"]["current"], stats["allocated_bytes"]["all"]["peak"], other)


def check_budget(budget: object) -> None:
    if budget is not None and (isinstance(budget, bool) or not isinstance(budget, int | float) or not 0 < budget <= 1):
        raise ValueError(f"memory_budget must be a share of the card's memory, such as 0.9, or None, not {budget!r}")


class MemoryBudget:
    """The first step recomputes every block, and shows how far such a step grows beyond the memory that it starts with.

    Each later forward sets that much aside, scaled up if it has more tokens, and its blocks keep their activations
    until the rest of the budget is used up. torch's peak is read but never reset, so an earlier and higher peak only
    makes the estimate more careful.
    """

    def __init__(self, share: float | None) -> None:
        self._share = share
        self._first: tuple[int, int] | None = None  # the first forward's tokens, and the bytes that it started with
        self._growth: int | None = None
        self._had_backward = False
        self._spare: dict[torch.device, float] = {}  # in this forward
        self._bytes_per_token: dict[Hashable, float] = {}
        self._latest = (1, 0.0)  # the latest block's tokens, and the bytes that were set aside for it

    def begin_forward(self) -> None:
        self._spare = {}

    def keeps(self, kind: Hashable, hidden: Tensor, tokens: int) -> bool:
        """Whether this call of a block keeps its activations."""
        if self._share is None or not torch.is_grad_enabled() or not tokens:
            return False
        if not self._had_backward and hidden.requires_grad and not hidden.is_leaf:
            hidden.register_hook(self._note_backward)
        if hidden.device not in self._spare:
            self._spare[hidden.device] = self._spare_bytes(hidden.device, tokens, self._share)
        cost = tokens * self._bytes_per_token.get(kind, _ASSUMED_GROWTH * hidden.shape[-1] * hidden.element_size())
        self._latest = tokens, cost
        fits = cost <= self._spare[hidden.device]
        self._spare[hidden.device] -= cost * fits
        return fits

    def _note_backward(self, gradient: Tensor) -> None:
        self._had_backward = True

    def _spare_bytes(self, device: torch.device, tokens: int, share: float) -> float:
        if (memory := read_memory(device)) is None:
            return 0
        if self._first is None:
            self._first = tokens, memory.allocated
        if not self._had_backward:
            return 0
        first_tokens, first_bytes = self._first
        if self._growth is None:
            self._growth = max(memory.peak - first_bytes, 0)
        return share * memory.total - memory.other - memory.allocated - self._growth * max(1, tokens / first_tokens)

    def measure(self, kind: Hashable, device: torch.device, run: Callable[[], Any]) -> Any:
        """Run a block that keeps its activations. The first of each kind shows how many bytes those are."""
        before = None if kind in self._bytes_per_token else read_memory(device)
        result = run()
        if before is not None and (after := read_memory(device)) is not None:
            tokens, assumed = self._latest
            self._bytes_per_token[kind] = (after.allocated - before.allocated) / tokens
            self._spare[device] += assumed - (after.allocated - before.allocated)
        return result


def suggest_budget(devices: Iterable[torch.device]) -> str | None:
    """Return a note for the report of a model that recomputes its blocks on a mostly empty card."""
    for device in devices:
        memory = read_memory(device)
        if memory is not None and (used := (memory.peak + memory.other) / memory.total) < _MOSTLY_EMPTY:
            return (
                f"Blocks are recomputed although at most {used:.0%} of the card's memory was in use; "
                "compile_(..., memory_budget=0.9) recomputes only as many as it must."
            )
    return None
