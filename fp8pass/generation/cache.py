"""The keys and values of a decoding step, in buffers that keep their addresses from token to token."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, StaticCache

from fp8pass._torch import calls


class Layer(CacheLayerMixin):
    """Holds (rows, heads, capacity, size) keys and values, and writes a step's at the position that `slot` holds.

    A layer with a window keeps its older positions too, and the model's own mask hides them.
    """

    is_compileable = True

    def __init__(self, like: Any, slot: Tensor, capacity: int) -> None:
        super().__init__()
        self.keys, self.values = _buffer(like.keys, capacity), _buffer(like.values, capacity)
        self.slot, self.is_sliding, self.is_initialized = slot, like.is_sliding, True
        self.is_written = False  # in this step

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The buffers exist from the start."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys.index_copy_(2, self.slot.view(1), key_states.to(self.keys.dtype))
        self.values.index_copy_(2, self.slot.view(1), value_states.to(self.values.dtype))
        self.is_written = True
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], 0

    def get_seq_length(self) -> Tensor:
        return self.slot + 1 if self.is_written else self.slot

    def get_max_length(self) -> int:
        return self.keys.shape[2]

    def fill(self, keys: Tensor, values: Tensor, end: int) -> None:
        """Store positions that end at `end`. The others become zero, since a masked NaN would still spread."""
        start = end - keys.shape[2]
        for buffer, given in ((self.keys, keys), (self.values, values)):
            buffer[:, :, :start], buffer[:, :, start:end], buffer[:, :, end:] = 0, given, 0

    def grow(self, capacity: int) -> None:
        keys, values = self.keys, self.values
        self.keys, self.values = _buffer(keys, capacity), _buffer(values, capacity)
        self.fill(keys, values, keys.shape[2])


def _buffer(like: Tensor, capacity: int) -> Tensor:
    buffer = torch.empty((*like.shape[:2], capacity, like.shape[3]), dtype=like.dtype, device=like.device)
    calls.mark_dynamic(buffer, [2])
    return buffer


class StepCache(StaticCache):
    def __init__(self) -> None:
        Cache.__init__(self, layers=[])
