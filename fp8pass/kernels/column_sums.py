"""Add up the partial column sums of a row kernel, which are the gradients of biases and of a norm's weights.

One launch serves all of a kernel's sums. Inductor takes two for each, and picks their order of addition by timing.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8pass.kernels.codegen.emit import build_kernel
from fp8pass.kernels.launch import EAGER, Runtime, ceil_div

# Eight fp32 columns fill one memory sector, and tiles so narrow spread even a small width over the whole card.
ROWS, COLUMNS, WARPS = 512, 8, 4


def add_partials_reference(partials: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [partial.sum(0).to(dtype) for partial in partials]


@functools.cache
def _kernel(widths: tuple[int, ...], parameters: tuple[str, ...]) -> Any:
    lines, first = ["program = tl.program_id(0)", f"lane = tl.arange(0, {ROWS})[:, None]"], 0
    for index, width in enumerate(widths):
        end = first + ceil_div(width, COLUMNS)
        mask = f"(start + lane < rows) & (columns < {width})"
        total = f"tl.sum(total, 0)[None, :].to(out{index}.dtype.element_ty)"
        lines += [
            f"if (program >= {first}) & (program < {end}):",
            f"    columns = ((program - {first}) * {COLUMNS} + tl.arange(0, {COLUMNS}))[None, :]",
            f"    total = tl.zeros(({ROWS}, {COLUMNS}), tl.float32)",
            f"    for start in range(0, rows, {ROWS}):",
            f"        total += tl.load(in{index} + (start + lane) * {width} + columns, mask={mask}, other=0.0)",
            f"    tl.store(out{index} + columns, {total}, mask=columns < {width})",
        ]
        first = end
    return build_kernel("fp8pass_add_partials", parameters, lines)


def add_partials(partials: Sequence[Tensor], dtype: torch.dtype, runtime: Runtime = EAGER) -> list[Tensor]:
    """Return the column sums of each of `partials`, which are contiguous fp32 matrices of one height."""
    widths = tuple(int(partial.shape[1]) for partial in partials)
    totals = [runtime.empty((width,), dtype, partials[0].device) for width in widths]
    arguments: dict[str, Any] = {}
    for index, (partial, total) in enumerate(zip(partials, totals, strict=True)):
        arguments |= {f"in{index}": partial, f"out{index}": total}
    arguments["rows"] = partials[0].shape[0]
    grid = sum(ceil_div(width, COLUMNS) for width in widths)
    runtime.launch(_kernel(widths, tuple(arguments)), grid, WARPS, arguments)
    return totals
