"""Several independent launches of generated kernels as one. A launch costs the host as much as a small kernel runs."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fp8pass.kernels.codegen.emit import KernelSource, build_kernel, source_of
from fp8pass.kernels.launch import Runtime


class _Launch(NamedTuple):
    kernel: Any
    grid: Any
    arguments: dict[str, Any]


@functools.cache
def _as_function(source: KernelSource) -> tuple[str, Any]:
    """Return a kernel's body as a function that is told its program's index, and that function's name."""
    _, parameters, lines, functions = source
    name = f"part_{hashlib.sha256(repr((parameters, lines)).encode()).hexdigest()[:12]}"
    body = [line.replace("tl.program_id(0)", "program") for line in lines]
    return name, build_kernel(name, ("program", *parameters), body, dict(functions))


@functools.cache
def _kernel(calls: tuple[tuple[Any, tuple[str, ...]], ...], parameters: tuple[str, ...]) -> Any:
    """Build one kernel from several, given as sources and arguments. Each takes the programs up to its `end`."""
    lines, functions, start = ["program = tl.program_id(0)"], {}, "0"
    for index, (source, arguments) in enumerate(calls):
        name, functions[name] = _as_function(source)
        lines += [
            f"if (program >= {start}) & (program < end{index}):",
            f"    {name}(program - {start}, {', '.join(arguments)})",
        ]
        start = f"end{index}"
    return build_kernel(f"{calls[0][0].name}_batch", parameters, lines, functions)


def _identity(value: Any) -> Any:
    return str(value) if isinstance(value, int | torch.SymInt) else id(value)


class Batch(Runtime):
    """A Runtime that holds launches back, and makes one of all those that have the same numbers of warps and stages.

    The kernels must come from `build_kernel`, must not ask for the size of the grid, and must not read each other's
    results.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._launches: dict[tuple[int, int | None], list[_Launch]] = {}

    def empty(self, shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Any:
        return self._runtime.empty(shape, dtype, device)

    def descriptor(self, tensor: Any, block_shape: Sequence[int]) -> Any:
        return self._runtime.descriptor(tensor, block_shape)

    def launch(
        self, kernel: Any, grid: Any, warps: int, arguments: dict[str, Any], num_stages: int | None = None
    ) -> None:
        self._launches.setdefault((warps, num_stages), []).append(_Launch(kernel, grid, arguments))

    def flush(self) -> None:
        for (warps, stages), launches in self._launches.items():
            kernel, grid, arguments = launches[0] if len(launches) == 1 else _merged(launches)
            self._runtime.launch(kernel, grid, warps, arguments, **({} if stages is None else {"num_stages": stages}))
        self._launches.clear()


def _merged(launches: Sequence[_Launch]) -> _Launch:
    """Merge launches into one. Equal arguments are passed once, since the launcher's time grows with their number."""
    names: dict[Any, str] = {}
    merged, calls = {}, []
    for kernel, _, arguments in launches:
        for value in arguments.values():
            merged[names.setdefault(_identity(value), f"arg{len(names)}")] = value
        calls.append((source_of(kernel), tuple(names[_identity(value)] for value in arguments.values())))
    ends = list(itertools.accumulate(launch.grid for launch in launches))
    merged |= {f"end{index}": end for index, end in enumerate(ends)}
    return _Launch(_kernel(tuple(calls), tuple(merged)), ends[-1], merged)
