"""Quantize with one scale per row, in one pass, together with whatever Program produces the row."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8pass.formats import is_fp8
from fp8pass.kernels._scaling import cast_reference, exact_scale_reference, largest, scale_reference, top_exponent
from fp8pass.kernels.codegen.emit import TRITON_TYPES, Segment, Writer, all_of, converted, describe_inputs
from fp8pass.kernels.codegen.program import Output, Program, evaluate, input_step
from fp8pass.kernels.launch import EAGER, Runtime, ceil_div, next_power_of_two

# A multiprocessor has 65536 registers. Rows of more values than this are read twice, the second time from L2.
MOST_HELD = 32768
# Row sums need the whole row in registers several times over, and column sums an accumulator as well.
WIDEST_ROW_SUM = 16384
WIDEST_COLUMN_SUM = 16384
_RESIDENT_WARPS = 132 * 32  # what a Hopper card holds at 64 registers a thread


class Tiling(NamedTuple):
    rows: int  # per program and iteration
    columns: int  # per segment
    warps: int
    twice: bool = False  # loop over the segments twice instead of holding them
    grid: int = 0  # with column sums, this many programs share the rows; otherwise unused


def quantize_program(parts: Sequence[Any], dtype: torch.dtype, exact: bool = False) -> Program:
    return Program(tuple(map(input_step, parts)), (Output("quantize", tuple(range(len(parts))), dtype, exact),))


def held_width(program: Program) -> int:
    """Estimate how many values of a row are in registers at once. Separate outputs overlap only in part."""
    widths = [program.width(output) for output in program.outputs if output.kind == "quantize"]
    return max([*widths, 2 * sum(widths) // 3])


def output_specs(
    program: Program, rows: Any, tiling: Tiling | None = None
) -> list[tuple[tuple[Any, int], torch.dtype]]:
    specs = []
    for output in program.outputs:
        height = rows
        if output.kind == "column_sum":
            height = torch.sym_min(rows, (tiling or choose_tiling(program)).grid)
        specs.append(((height, program.width(output)), output.dtype))
        if output.kind == "quantize":
            specs.append(((rows, 1), torch.float32))
    return specs


def run_rows_reference(program: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
    values = evaluate(program, inputs)
    results = []
    for output in program.outputs:
        value = torch.cat([values[index] for index in output.steps], dim=1)
        if output.kind == "quantize":
            find = exact_scale_reference if output.exact_scale else scale_reference
            scale = find(value.abs().amax(1, keepdim=True), output.dtype)
            results += [cast_reference(value * scale.reciprocal(), output.dtype), scale]
        elif output.kind == "column_sum":
            partial = value.new_zeros(min(len(value), choose_tiling(program).grid), value.shape[1])
            partial[:1] = value.sum(0)
            results.append(partial)
        else:
            results.append(cast_reference(value, output.dtype) if is_fp8(output.dtype) else value.to(output.dtype))
    return results


class _RowWriter(Writer):
    def __init__(self, program: Program, depths: tuple[int, ...], tiling: Tiling) -> None:
        super().__init__(program, depths)
        self.tiling = tiling
        self.widths = sorted({step.width for step in program.steps})
        self.size = {width: min(next_power_of_two(width), tiling.columns) for width in self.widths}

    def select_rows(self, block: str) -> None:
        self.line(f"row = ({block}.to(tl.int64) * {self.tiling.rows} + tl.arange(0, {self.tiling.rows}))[:, None]")
        self.line("live = row < rows")

    def whole_rows(self) -> dict[int, list[Segment]]:
        return {
            width: [self.segment(f"{width}_{start}", start, size, width) for start in range(0, width, size)]
            for width, size in self.size.items()
        }

    def one_segment(self) -> dict[int, list[Segment]]:
        segments = {1: [self.segment("1", 0, 1, 1)]}
        for width in set(self.widths) - {1}:
            segment = self.segment(str(width), "start", self.tiling.columns, width)
            segments[width] = [segment._replace(mask=f"({segment.columns} < {width})")]
        return segments

    def outputs(self, kind: str) -> list[tuple[str, Output]]:
        return [(f"out{index}", output) for index, output in enumerate(self.program.outputs) if output.kind == kind]

    def row_amax(self, output: Output, values: list[list[str]], segments: dict[int, list[Segment]]) -> str:
        """Segments of one size are combined in registers first: a reduction across warps costs a barrier."""
        by_size: dict[int, list[str]] = {}
        for index in output.steps:
            mine = segments[self.program.steps[index].width]
            by_size.setdefault(mine[0].size, []).extend(f"magnitude({v})" for v in self.masked(values[index], mine))
        return _maximum([f"tl.max({_maximum(terms)}, 1)[:, None]" for terms in by_size.values()])

    def scale(self, name: str, output: Output, amax: str) -> None:
        if output.exact_scale:
            self.line(f"{name}_value, {name}_inverse = exact_scale_and_inverse({amax}, {largest(output.dtype)})")
        else:
            self.line(f"{name}_value, {name}_inverse = scale_and_inverse({amax}, {top_exponent(output.dtype)})")
        self.line(f"tl.store({name}_scale + row, {name}_value, mask=live)")

    def store(self, name: str, output: Output, values: list[list[str]], segments: dict[int, list[Segment]]) -> None:
        offset = 0
        for index in output.steps:
            width = self.program.steps[index].width
            for value, segment in zip(values[index], segments[width], strict=True):
                if output.kind == "quantize":
                    rounded = "" if is_fp8(output.dtype) else "nearest_integer"
                    value = f"{rounded}({value} * {name}_inverse).to({TRITON_TYPES[output.dtype]})"
                else:
                    value = converted(value, output.dtype)
                address = f"{name} + row * {self.program.width(output)} + {offset} + {segment.columns}"
                self.line(f"tl.store({address}, {value}, mask={all_of('live', segment.mask)})")
            offset += width

    def one_pass(self, segments: dict[int, list[Segment]]) -> list[list[str]]:
        values = self.compute(segments)
        for name, output in self.outputs("store"):
            self.store(name, output, values, segments)
        for name, output in self.outputs("quantize"):
            self.scale(name, output, self.row_amax(output, values, segments))
            self.store(name, output, values, segments)
        return values

    def write_held(self) -> None:
        self.select_rows("tl.program_id(0)")
        self.one_pass(self.whole_rows())

    def write_with_column_sums(self) -> None:
        segments = self.whole_rows()
        totals = [
            (f"{name}_total{part}", name, output, part, segment)
            for name, output in self.outputs("column_sum")
            for part, segment in enumerate(segments[self.program.width(output)])
        ]
        for total, *_, segment in totals:
            self.line(f"{total} = tl.zeros(({self.tiling.rows}, {segment.size}), tl.float32)")
        with self.loop(f"for block in range(tl.program_id(0), tl.cdiv(rows, {self.tiling.rows}), tl.num_programs(0)):"):
            self.select_rows("tl.full((), block, tl.int64)")
            values = self.one_pass(segments)
            for total, _, output, part, _ in totals:
                self.line(f"{total} += tl.where(live, {values[output.steps[0]][part]}, 0.0)")
        for total, name, output, _, segment in totals:
            address = f"{name} + tl.program_id(0) * {self.program.width(output)} + {segment.columns}"
            self.line(f"tl.store({address}, tl.sum({total}, 0)[None, :], mask={segment.mask or None})")

    def write_twice(self) -> None:
        sweep = f"for start in range(0, {self.widths[-1]}, {self.tiling.columns}):"
        self.select_rows("tl.program_id(0)")
        for name, _ in self.outputs("quantize"):
            self.line(f"{name}_amax = tl.zeros(({self.tiling.rows}, {self.tiling.columns}), tl.int32)")
        with self.loop(sweep):
            segments = self.one_segment()
            values = self.compute(segments)
            for name, output in self.outputs("store"):
                self.store(name, output, values, segments)
            for name, output in self.outputs("quantize"):
                for index in output.steps:
                    (value,) = self.masked(values[index], segments[self.program.steps[index].width])
                    self.line(f"{name}_amax = tl.maximum({name}_amax, magnitude({value}))")
        for name, output in self.outputs("quantize"):
            self.scale(name, output, f"tl.max({name}_amax, 1)[:, None]")
        with self.loop(sweep):
            segments = self.one_segment()
            values = self.compute(segments)
            for name, output in self.outputs("quantize"):
                self.store(name, output, values, segments)


def _maximum(terms: list[str]) -> str:
    return functools.reduce(lambda left, right: f"tl.maximum({left}, {right})", terms)


@functools.cache
def _kernel(program: Program, depths: tuple[int, ...], tiling: Tiling, parameters: tuple[str, ...]) -> Any:
    writer = _RowWriter(program, depths, tiling)
    if tiling.twice:
        writer.write_twice()
    elif program.has("column_sum"):
        writer.write_with_column_sums()
    else:
        writer.write_held()
    kind = "norm" if program.has("sum") else "pointwise" if any(step.args for step in program.steps) else "plain"
    return writer.finish(f"fp8pass_quantize_{kind}", parameters)


@functools.cache
def choose_tiling(program: Program) -> Tiling:
    """Choose from the program alone, never from a timing, so that sums add up in the same order in every run.

    Fitted to a sweep of the Llama-8B, Llama-1B and GPT-2 kernels on an H200.
    """
    if held_width(program) > MOST_HELD and not (program.has("sum") or program.has("column_sum")):
        return Tiling(1, 4096, 16, twice=True)
    widest = max(step.width for step in program.steps)
    block = next_power_of_two(widest)
    # Masked columns cost arithmetic: GELU over 3072 columns takes 116 us as 3 x 1024 and 151 us as 4096.
    split = block >= 1024 and 4 * widest <= 3 * block
    columns = block // 4 if split else block
    if program.has("column_sum"):
        warps = min(32, max(2, block // (512 if split else 256)))
        return Tiling(max(1, 256 // block), columns, warps, grid=_RESIDENT_WARPS // warps)
    if held_width(program) > 16384 and any(out.kind == "store" and out.dtype.itemsize > 1 for out in program.outputs):
        columns = min(columns, 8192)  # in one segment, SwiGLU's backward under LoRA spills 40 of its registers
    warps = 32 if block > 8192 else 2 if block <= 1024 else max(4, block // 1024)
    return Tiling(max(1, 512 // columns), columns, min(warps, max(2, columns // 256)))


def run_rows(
    program: Program, inputs: Sequence[Tensor], runtime: Runtime = EAGER, tiling: Tiling | None = None
) -> list[Tensor]:
    tiling = tiling or choose_tiling(program)
    rows = program.rows(inputs)
    specs, device = iter(output_specs(program, rows, tiling)), inputs[0].device
    depths, arguments = describe_inputs(program, inputs)
    first, grid = len(arguments), ceil_div(rows, tiling.rows)
    for index, output in enumerate(program.outputs):
        if output.overwrites is None:
            arguments[f"out{index}"] = runtime.empty(*next(specs), device)
        else:
            arguments[f"out{index}"] = runtime.in_place_of(inputs[output.overwrites], next(specs)[0])
        if output.kind == "quantize":
            arguments[f"out{index}_scale"] = runtime.empty(*next(specs), device)
        elif output.kind == "column_sum":
            grid = arguments[f"out{index}"].shape[0]
    results = list(arguments.values())[first:]
    arguments["rows"] = rows
    runtime.launch(_kernel(program, depths, tiling, tuple(arguments)), grid, tiling.warps, arguments)
    return results


def quantize_rows_reference(parts: Sequence[Tensor], dtype: torch.dtype, exact: bool = False) -> list[Tensor]:
    return run_rows_reference(quantize_program(parts, dtype, exact), parts)


def quantize_rows(
    parts: Sequence[Tensor], dtype: torch.dtype, runtime: Runtime = EAGER, exact: bool = False
) -> list[Tensor]:
    """Return the data and row scales of matrices laid side by side. int8 needs an `exact` scale."""
    return run_rows(quantize_program(parts, dtype, exact), parts, runtime)
