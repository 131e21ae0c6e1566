"""Cast to FP8 and transpose. The backward matmuls sum over rows, and FP8 tensor cores want that axis contiguous.

The summed axis must also be a multiple of 16, so the rows are padded with zeros.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8pass._torch.tensors import size_hint
from fp8pass.formats import ALIGNMENT
from fp8pass.kernels._scaling import cast_reference
from fp8pass.kernels.codegen.emit import Writer, all_of, converted, describe_inputs
from fp8pass.kernels.codegen.program import Output, Program, Step, evaluate, input_step
from fp8pass.kernels.launch import EAGER, Runtime, ceil_div


class TransposeTile(NamedTuple):
    rows: int
    columns: int
    warps: int


def count_aligned_units(rows: Any) -> Any:
    """Return the padded row count in units of ALIGNMENT. A count that depends on data gets at least one unit."""
    return rows // ALIGNMENT + 1 if size_hint(rows) is None else ceil_div(rows, ALIGNMENT)


def _plain_casts(parts: Sequence[Any], factors: Sequence[Any], dtype: torch.dtype) -> list[tuple[Program, list[Any]]]:
    casts = []
    for index, part in enumerate(parts):
        inputs = [part, *factors[index : index + 1]]
        steps = [input_step(tensor) for tensor in inputs]
        if factors:
            steps.append(Step("mul", (0, 1), steps[0].width, torch.float32))
        casts.append((Program(tuple(steps), (Output("store", (len(steps) - 1,), dtype),)), inputs))
    return casts


def run_transposed_reference(program: Program, inputs: Sequence[Tensor]) -> Tensor:
    (output,) = program.outputs
    value = evaluate(program, inputs)[output.steps[0]]
    padded = torch.nn.functional.pad(value, (0, 0, 0, -len(value) % ALIGNMENT))
    return cast_reference(padded, output.dtype).t().clone(memory_format=torch.contiguous_format)


@functools.cache
def _kernel(program: Program, depths: tuple[int, ...], tile: TransposeTile, parameters: tuple[str, ...]) -> Any:
    (output,) = program.outputs
    width = program.width(output)
    across = ceil_div(width, tile.columns)
    writer = Writer(program, depths)
    writer.line(f"top = (tl.program_id(0) // {across}).to(tl.int64) * {tile.rows}")
    writer.line(f"row = (top + tl.arange(0, {tile.rows}))[:, None]")
    writer.line("live = row < rows" if "rows" in parameters else "live = row < twice_rows_and_one // 2")
    segment = writer.segment("", f"tl.program_id(0) % {across} * {tile.columns}", tile.columns, width)
    values = writer.compute({1: [writer.segment("1", 0, 1, 1)], width: [segment]})
    writer.line(f"value = tl.where(live, {values[output.steps[0]][0]}, 0.0)")
    # Sizes arrive in units of 16, which lets the compiler prove that it may store 16 bytes at a time.
    address = f"out + (columns.to(tl.int64) * total_groups + first_group) * {ALIGNMENT} + row"
    mask = all_of(f"(row < tl.full((), groups, tl.int64) * {ALIGNMENT})", segment.mask)
    writer.line(f"tl.store({address}, {converted('value', output.dtype)}, mask={mask})")
    return writer.finish("fp8pass_transpose", parameters)


def choose_tile(program: Program) -> TransposeTile:
    """On an H200 these beat 128 x 128 by up to 27%. A norm's weights take registers, so it gets the smaller one."""
    return TransposeTile(64, 64 if program.has("tile") else 128, 4)


def _row_count(rows: Any, depths: tuple[int, ...]) -> dict[str, Any]:
    """Keeps the compiler from proving that four neighbouring results are equal, as those of a lone row's padding are.

    ptxas 12.8 and 12.9 leave half of a word undefined if both halves come from one FP8 conversion. Triton specializes
    an argument that is 1 or a multiple of 16, so where every row has the same inputs the count is disguised.
    """
    return {"rows": rows} if any(depths) else {"twice_rows_and_one": 2 * rows + 1}


def _launch_side_by_side(
    casts: Sequence[tuple[Program, Sequence[Any]]], runtime: Runtime, tile: TransposeTile | None
) -> Tensor:
    program, inputs = casts[0]
    width, dtype = program.width(program.outputs[0]), program.outputs[0].dtype
    total_groups = sum(count_aligned_units(program.rows(inputs)) for program, inputs in casts)
    out = runtime.empty((width, total_groups * ALIGNMENT), dtype, inputs[0].device)
    first_group = 0
    for program, inputs in casts:
        rows, shape = program.rows(inputs), tile or choose_tile(program)
        groups = count_aligned_units(rows)
        depths, arguments = describe_inputs(program, inputs)
        arguments |= {"out": out, **_row_count(rows, depths)}
        arguments.update(groups=groups, first_group=first_group, total_groups=total_groups)
        grid = ceil_div(groups * ALIGNMENT, shape.rows) * ceil_div(width, shape.columns)
        runtime.launch(_kernel(program, depths, shape, tuple(arguments)), grid, shape.warps, arguments)
        first_group += groups
    return out


def run_transposed(
    program: Program, inputs: Sequence[Tensor], runtime: Runtime = EAGER, tile: TransposeTile | None = None
) -> Tensor:
    return _launch_side_by_side([(program, inputs)], runtime, tile)


def transpose_cast_reference(parts: Sequence[Tensor], factors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    if not factors and all(part.dtype == dtype == torch.float8_e4m3fn and part.dim() == 2 for part in parts):
        # A frozen weight only moves, and on the CPU a detour through fp32 would take most of a LoRA step.
        padded = [torch.nn.functional.pad(part.view(torch.uint8), (0, 0, 0, -len(part) % ALIGNMENT)) for part in parts]
        return torch.cat(padded).t().clone(memory_format=torch.contiguous_format).view(dtype)
    return torch.cat([run_transposed_reference(*cast) for cast in _plain_casts(parts, factors, dtype)], dim=1)


def transpose_cast(
    parts: Sequence[Tensor], factors: Sequence[Tensor], dtype: torch.dtype, runtime: Runtime = EAGER
) -> Tensor:
    """Return the transposes of matrices of one width, side by side. `factors` is empty, or has a column for each."""
    return _launch_side_by_side(_plain_casts(parts, factors, dtype), runtime, None)
