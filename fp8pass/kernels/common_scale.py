"""One scale for a group of weights, from the row scales that they had in the forward.

The results are its inverse, and a column that repeats it: a matmul with row scales on one side needs them on both.
Inductor would take five launches for this.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8pass.kernels.codegen.emit import build_kernel
from fp8pass.kernels.launch import EAGER, Runtime

LANES = 8192
WARPS = 16


def common_scale_reference(scales: Sequence[Tensor], length: int) -> list[Tensor]:
    largest = torch.cat([scale.flatten() for scale in scales]).amax()
    return [largest.reciprocal().reshape(1), largest.repeat(length, 1)]


@functools.cache
def _kernel(count: int, parameters: tuple[str, ...]) -> Any:
    lines = [f"lane = tl.arange(0, {LANES})", f"top = tl.zeros(({LANES},), tl.int32)"]
    for index in range(count):
        load = f"tl.load(in{index} + (start + lane) * stride{index}, mask=start + lane < size{index}, other=0.0)"
        lines += [f"for start in range(0, size{index}, {LANES}):", f"    top = tl.maximum(top, magnitude({load}))"]
    lines += [
        "scale, inverse = scale_and_inverse(tl.max(top, 0), 0)",
        "tl.store(inverse_out, inverse)",
        f"for start in range(0, length, {LANES}):",
        "    tl.store(scale_out + start + lane, scale, mask=start + lane < length)",
    ]
    return build_kernel("fp8pass_common_scale", parameters, lines)


def common_scale(scales: Sequence[Tensor], length: int, runtime: Runtime = EAGER) -> list[Tensor]:
    """Return the inverse of the largest scale, and a column of it. `scales` are columns of powers of two, or NaN."""
    inverse, column = (runtime.empty(shape, torch.float32, scales[0].device) for shape in ((1,), (length, 1)))
    arguments = {"inverse_out": inverse, "scale_out": column, "length": length}
    for index, scale in enumerate(scales):
        arguments |= {f"in{index}": scale, f"size{index}": scale.shape[0], f"stride{index}": scale.stride()[0]}
    runtime.launch(_kernel(len(scales), tuple(arguments)), 1, WARPS, arguments)
    return [inverse, column]
