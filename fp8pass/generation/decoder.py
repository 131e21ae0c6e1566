"""Run a model's decoding steps on inputs at fixed addresses, and replay them as one CUDA graph.

A replay runs no Python. So the first step of every call goes through the model, with its guards, and a graph serves
the rest of the call only if it was captured from a step with the same trace.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp8pass._torch import graph_capture, watching
from fp8pass.generation.cache import Layer, StepCache
from fp8pass.generation.entry import Generation
from fp8pass.generation.support import Step
from fp8pass.generation.traces import Trace
from fp8pass.report import first_line

GRANULE = 256  # a cache holds a multiple of so many positions
_TRIES = 2  # a first step may set something up that later ones leave alone
_NOT_REPLAYED = "generate() launched each token's kernels rather than replay them, because {}."


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    logits: Tensor
    calls: list[Any]


def _capacity(length: int, longest: int) -> int:
    """Leave room for half as many positions again, and at least two granules, if the call may need them."""
    wanted = min(longest, length + max(length // 2, 2 * GRANULE))
    return -(-wanted // GRANULE) * GRANULE


def layout_of(step: Step) -> Hashable:
    """Return all that two calls must have in common to share a decoder."""
    tensors = [x for layer in step.cache.layers for x in (layer.keys, layer.values)]
    buffers = [(*x.shape[:2], x.shape[3], x.dtype) for x in tensors]
    inputs = [None if x is None else (x.shape[:-1], x.dtype) for x in (step.mask, step.positions)]
    device = tensors[0].device
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    return *buffers, *inputs, *step.cache.is_sliding, device, stream, torch.is_inference_mode_enabled()


class Decoder:
    """Owns the cache, the step's inputs and its graph. It outlives a call, so that the next one captures nothing."""

    def __init__(self, owner: Generation, step: Step, longest: int) -> None:
        self._owner, self.layout, self._cache = owner, layout_of(step), StepCache()
        rows, self._device = step.mask.shape[0], step.mask.device
        self._tokens = torch.zeros((rows, 1), dtype=torch.long, device=self._device)
        self._slot = torch.zeros((), dtype=torch.long, device=self._device)
        self._positions = None if step.positions is None else step.positions.contiguous().clone()
        self._mask = step.mask.new_zeros((rows, _capacity(step.length, longest)))
        self._graph: _Graph | None = None

    @property
    def capacity(self) -> int:
        return self._mask.shape[1]

    def suits(self, rows: int, length: int, longest: int) -> bool:
        """Whether a call's prompt fits in this cache, which is not far larger than the call can need."""
        return rows == len(self._mask) and length < self.capacity <= 4 * max(longest, GRANULE)

    def begin(self, step: Step, longest: int, modules: list[nn.Module], keeps_source: bool) -> None:
        """Take over from the prompt's cache, whose layers are freed one by one unless it is still needed."""
        self._length, self._longest, self._modules, self._window = step.length, longest, modules, step.window
        self._others, self._cache_name = step.others, step.cache_name
        self._tries, self.is_replaying = _TRIES, False
        if self._length >= self.capacity:
            self._grow()
        for index, source in enumerate(step.cache.layers):
            if index == len(self._cache.layers):
                self._cache.layers.append(Layer(source, self._slot, self.capacity))
            self._cache.layers[index].fill(source.keys, source.values, self._length)
            if not keeps_source:
                source.keys = source.values = None
        self._mask.zero_()
        first = 0 if self._window is None else max(self._length - self._window, 0)
        self._mask[:, first : self._length] = step.mask[:, first : self._length]
        if self._positions is not None and step.positions is not None:
            self._positions.copy_(step.positions - 1)

    def _grow(self) -> None:
        self._graph, self._tries, self.is_replaying = None, _TRIES, False
        self._mask = F.pad(self._mask, (0, _capacity(self._length, self._longest) - self.capacity))
        for layer in self._cache.layers:
            layer.grow(self.capacity)

    def write_to(self, cache: Any, end: int) -> None:
        """Append to one of transformers' caches the positions before `end` that it lacks."""
        start = int(cache.get_seq_length())
        for index, layer in enumerate(self._cache.layers if start < end else ()):
            cache.update(layer.keys[:, :, start:end], layer.values[:, :, start:end], index)

    def step(self, tokens: Tensor) -> Tensor:
        """Return the logits that follow one more token for each row. The next step may overwrite them."""
        if self._length == self.capacity:
            self._grow()
        self._tokens.copy_(tokens[:, None])
        self._slot.fill_(self._length)
        self._mask[:, self._length].fill_(1)
        if self._window is not None and self._length >= self._window:
            self._mask[:, self._length - self._window].fill_(0)
        if self._positions is not None:
            self._positions.add_(1)
        self._length += 1
        if self.is_replaying and self._graph is not None:
            self._graph.graph.replay()
            return self._graph.logits
        return self._run_and_prepare_replay() if self._tries else self._run()

    def _run(self) -> Tensor:
        for layer in self._cache.layers:
            layer.is_written = False
        inputs = {"input_ids": self._tokens, "attention_mask": self._mask, self._cache_name: self._cache}
        if self._positions is not None:
            inputs["position_ids"] = self._positions
        with self._owner.calls.varying(0, self.capacity):
            return self._owner.model(**inputs, **self._others, return_dict=True).logits

    def _state(self) -> list[Any]:
        return [value for module in self._modules for value in (*vars(module).values(), *watching.own_tensors(module))]

    def _run_and_prepare_replay(self) -> Tensor:
        trace, before = Trace(self._device), self._state()
        with trace.recording():
            logits = self._run()
        after, obstacle = self._state(), trace.obstacle
        if len(before) != len(after) or any(map(operator.is_not, before, after)):
            obstacle = obstacle or "its step changes a module's attributes"
        self._tries = self._tries - 1 if obstacle else 0
        if obstacle is None:
            # A trace cannot see the weights that eager code hands straight to a Triton kernel.
            tensors = (value for value in after if isinstance(value, Tensor))
            obstacle = self._find_graph(trace, [graph_capture.storage_addresses(tensor) for tensor in tensors])
        if obstacle is not None and not self._tries:
            self._owner.note(_NOT_REPLAYED.format(obstacle))
        return logits

    def _find_graph(self, trace: Trace, addresses: list[list[int]]) -> str | None:
        """Keep the graph if it matches the step that has just run, or else capture one. Return why that failed."""
        if self._graph is not None and self._graph.calls != [addresses, *trace.calls]:
            self._graph = None
        if self._graph is None and self._length < self._longest and (pool := self._owner.pool(self._device)):
            captured = Trace(self._device)
            try:
                with pool.capturing() as graph, captured.recording():
                    logits = self._run()
            except RuntimeError as error:
                self._owner.drop_pool(for_good=not isinstance(error, torch.OutOfMemoryError))
                return f"its capture failed ({first_line(error)})"
            self._graph = _Graph(graph, logits, [addresses, *captured.calls])
        self.is_replaying = self._graph is not None
        return None
