"""The state of one call of a model, which its blocks share."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from fp8pass.compiling.memory import MemoryBudget
from fp8pass.compiling.padding import Batch
from fp8pass.ops.packing import Hints


class Forward:
    """Tells each block which positions to compute and whether to keep its activations."""

    def __init__(self, padding: Batch, memory: MemoryBudget) -> None:
        self.padding, self._memory = padding, memory
        self.key = object()  # identifies this call without keeping its tensors alive
        memory.begin_forward()

    def hints(self, hidden: Tensor, arguments: tuple[Any, ...], kind: Hashable) -> Hints | None:
        """Return what the backend should know of a block's call, or None if there is nothing."""
        masks, packing = self.padding.prepare(hidden, arguments)
        tokens = hidden.numel() // max(hidden.shape[-1], 1) if hidden.dim() else 1
        keep = self._memory.keeps(kind, hidden, tokens if packing is None else packing.size)
        if packing is None and not keep:
            return None
        return Hints(hidden, masks, None if packing is None else self.padding.handle(packing), keep)

    def run_block(self, hints: Hints, run: Callable[[], Any], kind: Hashable) -> Any:
        result = self._memory.measure(kind, hints.hidden.device, run) if hints.keep else run()
        if hints.handle is not None:
            self.padding.after_block(hints.hidden, hints.handle, result)
        return result
