"""Replay a function's kernels as a CUDA graph if launching them one by one would keep the GPU waiting.

The wrapper sits below everything that gives a call its meaning. Dynamo's guards, the modules' hooks and autograd run
as always, and then call a function from tensors to new tensors. A replay copies that function's activations in and its
results out, and reads weights where they are, so no tensor that anyone holds is ever part of a graph. All the graphs on
a stream can therefore share one pool, which holds the temporaries of a single call.
"""

from __future__ import annotations

import contextlib
import gc
import math
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fp8pass._torch import graph_capture, symbols
from fp8pass._torch.graph_capture import Generated
from fp8pass._torch.tensors import fake_value, is_plain
from fp8pass.report import first_line, log

# Replaying pays if launching takes the host this share of the time that the kernels take the GPU. The host needs as
# much again for guards and autograd, and a trainer's own Python must fit in the rest. At a quarter, an 8B model's
# blocks were captured for no gain, which cost their pool's memory.
_HOST_SHARE = 0.4
_TIMED_EVERY = 8  # calls, until replaying pays
_MOST_SIZES, _MOST_GRAPHS_OF_A_SIZE = 48, 256  # for one function, whose graphs differ in their blocks' weights
_POOL_SHARE = 0.05  # of the card's memory, beyond which nothing more is captured
_COPY_BYTES_PER_SECOND = 3e11  # copies may take about a quarter of the launch time that a replay saves
_NEVER_CAPTURED = {"fp8pass::observe", "fp8pass::linear_cross_entropy"}  # these run Python that must run each time


def is_replayable(gm: fx.GraphModule) -> bool:
    """Whether Dynamo's graph is nothing but kernels on one GPU, with sizes that are known before it runs."""
    nodes = [node for module in gm.modules() if isinstance(module, fx.GraphModule) for node in module.graph.nodes]
    values = [fake_value(node) for node in nodes if node.users]
    tensors = [value for value in values if isinstance(value, Tensor)]
    devices = {tensor.device for tensor in tensors}
    if len(devices) != 1 or devices.pop().type != "cuda" or not all(map(is_plain, tensors)):
        return False
    return not symbols.depends_on_data(values) and not any(map(_has_host_effects, nodes))


def _has_host_effects(node: fx.Node) -> bool:
    """Another library's op may do anything, and torch's attention keeps its dropout's seed on the host."""
    if node.target is torch.nn.functional.scaled_dot_product_attention:
        return bool(node.kwargs.get("dropout_p", node.args[4] if len(node.args) > 4 else 0))
    name = graph_capture.op_name(node.target)
    return name is not None and (name in _NEVER_CAPTURED or not name.startswith(("aten::", "prims::", "fp8pass::")))


class Pool:
    """The memory of the graphs of one stream. They run one after another, so they may overlap in it."""

    def __init__(self, device: int) -> None:
        self.device, self.stream, self.lock = device, torch.cuda.current_stream(device), threading.Lock()
        self._side_stream, self._id = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._limit = _POOL_SHARE * torch.cuda.get_device_properties(device).total_memory
        self._first: torch.cuda.CUDAGraph | None = None  # torch retires a pool's id with its last graph
        self.bytes = 0

    @property
    def is_full(self) -> bool:
        return self.bytes > self._limit

    @contextlib.contextmanager
    def capturing(self) -> Iterator[torch.cuda.CUDAGraph]:
        """Unlike `torch.cuda.graph`, this neither waits for the GPU nor empties the allocator's cache.

        Beginning a capture resets, on the side stream, the memory from which every graph reads its random state. So
        that stream must run after the replays that are queued, and before the next one.
        """
        graph, collecting, before = torch.cuda.CUDAGraph(), gc.isenabled(), self.reserved()
        self._first = self._first or graph
        main = torch.cuda.current_stream(self.device)
        self._side_stream.wait_stream(main)
        gc.disable()  # freeing another graph during a capture would spoil it
        try:
            with torch.cuda.stream(self._side_stream):
                with torch.inference_mode(False):  # the generator's state is made here, and outlives the call
                    graph.capture_begin(self._id, capture_error_mode="thread_local")
                try:
                    yield graph
                finally:
                    graph_capture.end_capture(graph, self.device, self._id)
        finally:
            self.bytes += max(self.reserved() - before, 0)
            if collecting:
                gc.enable()
            main.wait_stream(self._side_stream)

    def reserved(self) -> int:
        """Return the bytes that the allocator has taken from the whole device."""
        return torch.cuda.memory_stats_as_nested_dict(self.device)["reserved_bytes"]["all"]["current"]


_POOLS: weakref.WeakValueDictionary[tuple[int, int], Pool] = weakref.WeakValueDictionary()  # by device and stream


def pool_bytes(device: torch.device) -> int:
    return sum(pool.bytes for pool in _POOLS.values() if pool.device == device.index)


class _View(NamedTuple):
    """A result that is one of the inputs, or with a `layout`, a view of it at an offset."""

    position: int
    layout: tuple[tuple[int, ...], tuple[int, ...], int] | None


class _Graph:
    """One capture, for one set of sizes and addresses."""

    def __init__(self, function: Generated, args: list[Any], copied: list[int], pool: Pool, reuses: bool) -> None:
        """The inputs at the positions `copied` are copied in. With `reuses`, the function may overwrite those."""
        with pool.capturing() as self._graph:
            inputs = list(args)
            for position in copied:
                inputs[position] = _empty_like(args[position])
            spaces = [inputs[position] for position in copied]
            results = function(list(inputs))
        self._copied, self._inputs = copied, list(map(graph_capture.borrowed, spaces))
        unchanged = [n for n, x in enumerate(inputs) if isinstance(x, Tensor) and not (reuses and n in copied)]
        by_identity = {id(inputs[n]): n for n in unchanged}
        by_storage = {inputs[n].untyped_storage().data_ptr(): n for n in unchanged if n not in copied}
        self._outputs: list[Tensor] = []
        self._constants = [None if isinstance(x, Tensor) else x for x in results]
        self._views: list[tuple[int, _View]] = []
        self._slots: list[tuple[int, int]] = []  # a result's position, and which of the outputs it is
        slots: dict[int, int] = {}
        for position, x in enumerate(results):
            if not isinstance(x, Tensor):
                continue
            source = by_storage.get(x.untyped_storage().data_ptr())
            if id(x) in by_identity:
                self._views.append((position, _View(by_identity[id(x)], None)))
            elif source is not None and x.dtype == args[source].dtype:
                offset = x.storage_offset() - args[source].storage_offset()
                self._views.append((position, _View(source, (tuple(x.shape), x.stride(), offset))))
            else:
                if slots.setdefault(id(x), len(self._outputs)) == len(self._outputs):
                    self._outputs.append(graph_capture.borrowed(x))
                self._slots.append((position, slots[id(x)]))
        if not all(map(_can_copy, self._outputs)):
            raise NotImplementedError("a result is on the CPU or overlaps itself")
        self._layouts = [(tuple(x.shape), x.stride(), x.dtype) for x in self._outputs]
        self._in_groups, self._out_groups = _by_dtype(self._inputs), _by_dtype(self._outputs)

    def __call__(self, args: list[Any]) -> list[Any]:
        for positions, spaces in self._in_groups:
            graph_capture.copy_all(spaces, [args[self._copied[n]] for n in positions])
        self._graph.replay()
        outputs = [graph_capture.empty_on_current_gpu(*layout) for layout in self._layouts]
        for positions, spaces in self._out_groups:
            graph_capture.copy_all([outputs[n] for n in positions], spaces)
        results = list(self._constants)
        for position, slot in self._slots:
            results[position] = outputs[slot]
        for position, (source, layout) in self._views:
            results[position] = args[source] if layout is None else graph_capture.reinterpret(args[source], *layout)
        args.clear()
        return results


def _empty_like(x: Tensor) -> Tensor:
    return graph_capture.empty_on_current_gpu(tuple(x.shape), x.stride(), x.dtype)


def _can_copy(x: Tensor) -> bool:
    return x.is_cuda and not any(stride == 0 and size > 1 for size, stride in zip(x.shape, x.stride(), strict=True))


def _by_dtype(tensors: Sequence[Tensor]) -> list[tuple[list[int], list[Tensor]]]:
    """Group tensors so that each group is copied by one kernel."""
    groups: dict[torch.dtype, list[int]] = {}
    for position, x in enumerate(tensors):
        groups.setdefault(x.dtype, []).append(position)
    return [(positions, [tensors[n] for n in positions]) for positions in groups.values()]


@dataclass
class _Size:
    """What is known of the calls with one set of sizes. Times are the least so far, in seconds."""

    calls: int = 0
    host: float = math.inf
    gpu: float = math.inf
    events: tuple[torch.cuda.Event, ...] = ()  # around a call whose time has not been read yet
    copied_bytes: int = 0
    declined: bool = False
    graphs: dict[Hashable, _Graph] = field(default_factory=dict)  # by the weights' addresses and the inputs' layouts
    seen: set[Hashable] = field(default_factory=set)

    @property
    def pays(self) -> bool:
        if self.events and self.events[1].query():
            self.gpu, self.events = min(self.gpu, self.events[0].elapsed_time(self.events[1]) / 1e3), ()
        cheap = self.copied_bytes <= self.host * _COPY_BYTES_PER_SECOND
        return self.calls > 1 and cheap and (not _HOST_SHARE or math.inf > self.host >= _HOST_SHARE * self.gpu)


class Replayed:
    """Stands for generated code, and replays it for the sizes at which launching it is a burden for the host."""

    def __init__(self, function: Generated, state: Callable[[], Collection[int]], overwrites_inputs: bool) -> None:
        """`state` returns the addresses of the storages that outlive a call, which are read in place."""
        self._function, self._state, self._overwrites_inputs = function, state, overwrites_inputs
        self._numbers: list[int] = []  # positions of inputs, as are the next two
        self._in_place: list[int] = []
        self._copied: list[int] = []
        self._pool: Pool | None = None
        self._stream = 0
        self._sizes: OrderedDict[tuple[Any, ...], _Size] = OrderedDict()  # the latest last
        self._enabled = True
        self.replays = self._captures = 0

    def _sort_inputs(self, args: list[Any]) -> None:
        state = self._state()
        for position, x in enumerate(args):
            if isinstance(x, Tensor) and x.is_cuda:
                (self._in_place if x.untyped_storage().data_ptr() in state else self._copied).append(position)
            elif isinstance(x, int | float):
                self._numbers.append(position)
            else:  # such as a generator
                self._enabled = False
        if self._enabled and self._copied:
            device = args[self._copied[0]].device.index
            self._stream = graph_capture.current_stream(device)
            self._pool = _POOLS.get((device, self._stream)) or _POOLS.setdefault((device, self._stream), Pool(device))
        self._enabled = self._pool is not None

    def __call__(self, args: list[Any]) -> Any:
        if not self._enabled or torch.cuda.is_current_stream_capturing():
            return self._function(args)
        if self._pool is None:
            self._sort_inputs(args)
            return self(args)
        pool, size = self._pool, self._size(tuple([args[n] for n in self._numbers]))
        if size.declined or not graph_capture.is_current(pool.device, self._stream):
            return self._function(args)
        if size.graphs or size.pays:
            layouts = [(args[n].shape, args[n].stride()) for n in self._copied]
            key = (*[args[n].data_ptr() for n in self._in_place], *layouts)
            with pool.lock:
                if (graph := size.graphs.get(key) or self._capture(pool, size, key, args)) is not None:
                    self.replays += 1
                    return graph(args)
        size.calls += 1
        is_timed = (size.host == math.inf or size.calls % _TIMED_EVERY == 0) and not size.graphs
        return self._timed(pool, size, args) if is_timed else self._function(args)

    def _size(self, key: tuple[Any, ...]) -> _Size:
        if key in self._sizes:
            self._sizes.move_to_end(key)
        elif len(self._sizes) >= _MOST_SIZES:
            self._sizes.popitem(last=False)
        return self._sizes.get(key) or self._sizes.setdefault(key, _Size())

    def _timed(self, pool: Pool, size: _Size, args: list[Any]) -> Any:
        """Launch a call, and measure it without waiting for it.

        A capture is for good, so two kinds of slow call do not count: the first, which may compile or tune a kernel,
        and one for which the allocator had to take more memory, as it does for each block of a first step.
        """
        given, events = set(map(id, args)), tuple(torch.cuda.Event(enable_timing=True) for _ in range(2))
        size.copied_bytes = sum(args[position].nbytes for position in self._copied)
        reserved = pool.reserved()
        events[0].record()
        began = time.perf_counter()
        results = self._function(args)
        seconds = time.perf_counter() - began
        events[1].record()
        if size.calls > 1 and pool.reserved() <= reserved:
            size.host = min(size.host, seconds)
        size.events = size.events if size.calls > 2 and size.events else events
        made = [x for x in results if isinstance(x, Tensor) and (self._overwrites_inputs or id(x) not in given)]
        size.copied_bytes += sum(x.nbytes for x in made)
        return results

    def _capture(self, pool: Pool, size: _Size, key: Hashable, args: list[Any]) -> _Graph | None:
        """Capture a call if it has come before, or at once if earlier captures have been worth their time."""
        is_new = key not in size.seen
        size.seen.add(key)
        if len(size.seen) > _MOST_GRAPHS_OF_A_SIZE or not all(_can_copy(args[n]) for n in self._copied):
            size.declined, size.graphs, size.seen = True, {}, set()  # in the first case, the weights keep moving
        if size.declined or pool.is_full or (is_new and self.replays <= 2 * self._captures):
            return None
        try:
            size.graphs[key] = _Graph(self._function, args, self._copied, pool, self._overwrites_inputs)
        except RuntimeError as error:  # such as too little memory. Nothing has run, so the call can be launched.
            log.debug("not replayed: %s", first_line(error))
            size.declined, self._enabled = True, isinstance(error, torch.OutOfMemoryError)
            return None
        self._captures += 1
        return size.graphs[key]
