"""Record what one decoding step runs, in order to tell whether a CUDA graph can stand for it.

A trace lists the step's eager ops and compiled graphs with their arguments. A tensor that the step made is named by its
place in the trace, and any other by its address. Two steps with equal traces therefore launch the same kernels on the
same memory, whatever Python led to them.
"""

from __future__ import annotations

import functools
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx

from fp8pass._torch import dynamo, graph_capture, watching
from fp8pass.cuda_graphs import is_replayable

# The forwards of these packages are taken to change nothing but their modules' attributes, which the decoder compares.
_LIBRARIES = (
    "torch",
    "transformers",
    "peft",
    "trl",
    "accelerate",
    "kernels",
    "huggingface_hub",
    "packaging",
    "fp8pass",
)
_READS_VALUES = "its step reads a tensor's values on the host, in {}"
_USES_HOST = "its step uses the host's memory or a second device, in {}"
_NOT_ONLY_KERNELS = "{} runs more than kernels on one GPU"
_SIDE_EFFECTS = "{} has Python side effects or a graph break"
_VALUE_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _Current(threading.local):
    trace: Trace | None = None


_current = _Current()


def is_library_code(code: CodeType) -> bool:
    is_generated = code.co_filename == "<string>" and code.co_name.startswith("__")  # such as a dataclass's methods
    return is_generated or code.co_filename.startswith("<frozen") or _is_library_file(code.co_filename)


@functools.cache
def _is_library_file(filename: str) -> bool:
    path = Path(filename)
    packages = (getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES)
    is_standard = path.is_relative_to(sysconfig.get_path("stdlib")) and "-packages" not in filename
    return is_standard or any(path.is_relative_to(Path(file).parent) for file in packages if file)


def is_recording() -> bool:
    return _current.trace is not None


class Trace:
    def __init__(self, device: torch.device) -> None:
        self.calls: list[tuple[Any, ...]] = []
        self.obstacle: str | None = None  # why a replay would not do what this step did
        self._device = device
        self._made: dict[int, tuple[int, int]] = {}  # a storage's address, and which result of which call it is

    @contextmanager
    def recording(self) -> Iterator[None]:
        _current.trace = self
        try:
            with watching.EagerOps(self._run_op):
                yield
        finally:
            _current.trace = None

    def _describe(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return type(value), value
        if value.device != self._device and value.is_cpu and value.dim() == 0:  # a kernel takes it as a number
            return value.item()
        places = [self._made.get(address, address) for address in graph_capture.storage_addresses(value)]
        return places, value.dtype, value.shape, value.stride(), value.storage_offset()

    def add(self, function: object, arguments: list[Any], run: Callable[[], Any]) -> Any:
        self.calls.append((function, *map(self._describe, arguments)))
        result, given = run(), _addresses(arguments)
        for position, address in enumerate(_addresses(watching.leaves(result))):
            if address not in given:
                self._made[address] = len(self.calls), position
        return result

    def _run_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = watching.leaves((args, kwargs))
        result = self.add(op, arguments, lambda: op(*args, **kwargs))
        self.obstacle = self.obstacle or self._obstacle_in(op, arguments, result)
        return result

    def _obstacle_in(self, op: Any, arguments: list[Any], result: Any) -> str | None:
        name = graph_capture.op_name(op) or str(op)
        inputs, outputs = ([x for x in each if isinstance(x, Tensor)] for each in (arguments, watching.leaves(result)))
        here = [x for x in inputs if x.device == self._device]
        if name.startswith(("aten::index_put", "aten::_index_put")) or name == "aten::index":
            reads = any(isinstance(index, Tensor) and index.dtype == torch.bool for index in arguments[1:])
        else:
            reads = isinstance(result, int | float) or not _VALUE_DEPENDENT.isdisjoint(op.tags)
        if reads and here:
            return _READS_VALUES.format(name)
        elsewhere = [x for x in (*inputs, *outputs) if x.device != self._device]
        copies = name in ("aten::_to_copy", "aten::to", "aten::copy_") and any(
            x.device == self._device for x in (*inputs, *outputs)
        )
        uploads = name == "aten::lift_fresh" and any(not x.is_cpu for x in outputs)  # `torch.tensor` ends with it
        if uploads or any(copies or x.dim() or not x.is_cpu for x in elsewhere):
            return _USES_HOST.format(name)
        return None


def _addresses(values: list[Any]) -> list[int]:
    return [address for x in values if isinstance(x, Tensor) for address in graph_capture.storage_addresses(x)]


def obstacle_in_frame(gm: fx.GraphModule, inputs: Sequence[Any]) -> str | None:
    """Return why a replay could not stand for the frame that Dynamo is compiling, if it could not."""
    if any(isinstance(x, Tensor) and x.is_cuda for x in inputs) and not is_replayable(gm):
        return _NOT_ONLY_KERNELS.format(dynamo.describe_frame())
    if all(map(is_library_code, watching.traced_code())):
        return None
    # Our cache marks its layers as written, and `kernels` sets a variable around attention and resets it.
    changes = any(not type(each).__module__.startswith(("fp8pass.", "kernels.")) for each in watching.changed_objects())
    return _SIDE_EFFECTS.format(dynamo.describe_frame()) if changes or not dynamo.captured_whole_frame(gm) else None


def recorded(compiled: Callable[..., Any], obstacle: str | None) -> Callable[..., Any]:
    """Wrap a compiled graph, so that it enters a trace as one call."""

    def run(*args: Any) -> Any:
        if (trace := _current.trace) is None:
            return compiled(*args)
        trace.obstacle = trace.obstacle or obstacle
        with watching.unwatched():
            return trace.add(compiled, list(args), lambda: compiled(*args))

    return run
