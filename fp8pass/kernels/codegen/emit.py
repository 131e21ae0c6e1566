"""A Program as Triton source: addressing and arithmetic. Each kernel supplies its own loops and stores."""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from fp8pass._torch.tensors import count_rows, statically_known_true
from fp8pass.formats import is_fp8
from fp8pass.kernels import _scaling
from fp8pass.kernels._triton import jit
from fp8pass.kernels.codegen.program import LOADS, OPERATIONS, Program, Step

TRITON_TYPES = {
    torch.float32: "tl.float32",
    torch.bfloat16: "tl.bfloat16",
    torch.float16: "tl.float16",
    torch.float8_e4m3fn: "tl.float8e4nv",
    torch.float8_e5m2: "tl.float8e5",
    torch.int8: "tl.int8",
    torch.bool: "tl.int1",
}


class Segment(NamedTuple):
    """Some columns of a value: the names of their indices and of the mask of those that exist, and how many."""

    columns: str
    mask: str
    size: int


def describe_inputs(program: Program, inputs: Sequence[Any]) -> tuple[tuple[int, ...], dict[str, Any]]:
    """Return how many strides locate a row of each input (none if it has one row), and the kernel's arguments."""
    depths, arguments = [], {}
    for index, (tensor, load) in enumerate(zip(inputs, program.loads(), strict=True)):
        name = f"in{index}"
        *row_strides, column_stride = tensor.stride() or (0,)  # a scalar has no strides
        levels: list[tuple[Any, Any]] = []  # (size, stride), innermost first
        axes = list(zip(tensor.shape[:-1], row_strides, strict=True))
        if load != "input":
            copies = (program.rows(inputs) // torch.sym_max(count_rows(tensor), 1), 0)
            axes = [*axes, copies] if load == "repeat" else [copies, *axes]
        for size, stride in reversed(axes):
            if statically_known_true(size == 1):
                continue
            if levels and statically_known_true(stride == levels[-1][0] * levels[-1][1]):
                levels[-1] = (levels[-1][0] * size, levels[-1][1])
            else:
                levels.append((size, stride))
        if all(statically_known_true(stride == 0) for _, stride in levels):
            levels = []
        arguments[name] = tensor
        arguments[f"{name}_step"] = column_stride
        for level, (size, stride) in enumerate(levels):
            arguments[f"{name}_stride{level}"] = stride
            if level < len(levels) - 1:
                arguments[f"{name}_size{level}"] = size
        depths.append(len(levels))
    return tuple(depths), arguments


class Writer:
    """Writes one kernel. It relies on the kernel to define `row` (64-bit, a column vector) and its mask `live`."""

    def __init__(self, program: Program, depths: tuple[int, ...]) -> None:
        self.program = program
        inputs = [index for index, step in enumerate(program.steps) if step.op in LOADS]
        self._inputs = {index: (f"in{order}", depths[order]) for order, index in enumerate(inputs)}
        self._lines: list[str] = []
        self._indent = 0

    def line(self, text: str) -> None:
        self._lines.append("    " * self._indent + text)

    @contextmanager
    def loop(self, header: str) -> Iterator[None]:
        self.line(header)
        self._indent += 1
        yield
        self._indent -= 1

    def segment(self, name: str, start: int | str, size: int, width: int) -> Segment:
        self.line(f"columns{name} = ({start} + tl.arange(0, {size}))[None, :]")
        whole = width % size == 0 or (isinstance(start, int) and start + size <= width)
        return Segment(f"columns{name}", "" if whole else f"(columns{name} < {width})", size)

    def compute(self, segments: dict[int, list[Segment]]) -> list[list[str]]:
        """Write every step, and return the names of each one's fp32 segments. `segments` is keyed by width."""
        values: list[list[str]] = []
        for index, step in enumerate(self.program.steps):
            names = []
            for part, segment in enumerate(segments[step.width]):
                if step.op in LOADS:
                    text = self._load(*self._inputs[index], segment)
                elif step.op == "constant":
                    text = f'tl.full((1, 1), float("{step.value!r}"), tl.float32)'
                elif step.op == "sum":
                    terms = self.masked(values[step.args[0]], segments[self.program.steps[step.args[0]].width])
                    text = f"tl.sum({' + '.join(terms)}, 1)[:, None]"
                else:
                    args = [values[arg][part if len(values[arg]) > 1 else 0] for arg in step.args]
                    text = OPERATIONS[step.op].triton.format(*args)
                    if all(self.program.steps[arg].width < step.width for arg in step.args):
                        text = f"({text}) * tl.full((1, {segment.size}), 1.0, tl.float32)"
                names.append(f"v{index}_{part}")
                self.line(f"{names[-1]} = {_rounded(text, step)}")
            values.append(names)
        return values

    def masked(self, names: list[str], segments: list[Segment]) -> list[str]:
        """Return the segments of a value, with zeros in the columns past its width."""
        return [
            f"tl.where({segment.mask}, {name}, 0.0)" if segment.mask else name
            for name, segment in zip(names, segments, strict=True)
        ]

    def finish(self, name: str, parameters: Sequence[str]) -> Any:
        return build_kernel(name, parameters, self._lines)

    def _load(self, name: str, depth: int, segment: Segment) -> str:
        terms, row = [name], "row"
        for level in range(depth):
            last = level == depth - 1
            terms.append(f"{row if last else f'{row} % {name}_size{level}'} * {name}_stride{level}")
            row = f"{row} // {name}_size{level}"
        terms.append(f"{segment.columns}.to(tl.int64) * {name}_step")
        mask = all_of("live" if depth else "", segment.mask)
        return f"tl.load({' + '.join(terms)}{f', mask={mask}' if mask else ''})"


class KernelSource(NamedTuple):
    name: str
    parameters: tuple[str, ...]
    lines: tuple[str, ...]
    functions: tuple[tuple[str, Any], ...]  # those that it calls, by name


def source_of(kernel: Any) -> KernelSource:
    return kernel.fp8pass_source


def build_kernel(
    name: str, parameters: Sequence[str], lines: Sequence[str], functions: dict[str, Any] | None = None
) -> Any:
    """Build a Triton kernel from the lines of its body, which may call `functions` and those in `_scaling`."""
    source = "\n    ".join([f"def {name}({', '.join(parameters)}):", *lines]) + "\n"
    filename = f"<{name} {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)  # jit reads it
    scope = vars(_scaling) | (functions or {})
    exec(compile(source, filename, "exec"), scope)
    kernel = jit(scope[name])
    kernel.fp8pass_source = KernelSource(name, tuple(parameters), tuple(lines), tuple((functions or {}).items()))
    return kernel


def all_of(*masks: str) -> str:
    return " & ".join(mask for mask in masks if mask)


def converted(name: str, dtype: torch.dtype) -> str:
    return f"{f'inf_to_nan({name})' if is_fp8(dtype) else name}.to({TRITON_TYPES[dtype]})"


def _rounded(text: str, step: Step) -> str:
    if step.op in LOADS:
        return f"{text}.to(tl.float32)"
    return text if step.dtype == torch.float32 else f"({text}).to({TRITON_TYPES[step.dtype]}).to(tl.float32)"
