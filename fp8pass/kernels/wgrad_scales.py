"""Turn the token scales of G and X into one scale for the weight gradient.

The weight gradient sums over tokens, and token t carries the factor c = scale_G[t] * scale_X[t]. Each token is
shifted down by c / max(c), a power of two split evenly between the operands, and max(c) scales the whole matmul.
The work is in integer exponents because a product of two small scales underflows.

The results are the row factors for G's FP8 data, the row factors for X's unquantized values, and two scalars whose
product is max(c). A token that is zero in either operand gets factor 0 and no say in max(c); a NaN scale gives NaN.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fp8pass.kernels._scaling import power_of_two, power_of_two_reference
from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.launch import EAGER, Runtime, ceil_div

# Every program finds max(c) for itself from L2, which is cheaper than a second launch.
LANES = 8192
WARPS = 16


def balance_reference(g_scale: Tensor, x_scale: Tensor) -> list[Tensor]:
    g, x = ((scale.view(torch.int32) >> 23) & 0xFF for scale in (g_scale, x_scale))
    broken = (g == 255) | (x == 255)
    live = (g > 1) & (x > 1) & ~broken
    top = torch.cat([torch.where(live, g + x, 0), g.new_zeros(1, 1)]).amax()
    top = torch.where(top == 0, 254, top)
    shift = top - g - x
    factors = [
        torch.where(broken, math.nan, power_of_two_reference(torch.where(live, exponent.clamp(min=0), 0)))
        for exponent in (127 - (shift >> 1), 254 - x - (shift - (shift >> 1)))
    ]
    return [*factors, *(power_of_two_reference(half).reshape(1) for half in (top >> 1, top - (top >> 1)))]


@jit
def _exponents(scale: tl.tensor, stride: tl.tensor, row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return (tl.load(scale + row * stride, mask=row < rows, other=0.0).to(tl.int32, bitcast=True) >> 23) & 0xFF


@jit
def fp8pass_balance(
    g_scale: tl.tensor,
    x_scale: tl.tensor,
    g_stride: tl.tensor,
    x_stride: tl.tensor,
    g_factor: tl.tensor,
    x_factor: tl.tensor,
    first_half: tl.tensor,
    second_half: tl.tensor,
    rows: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    lane = tl.arange(0, LANES).to(tl.int64)
    tops = tl.zeros((LANES,), tl.int32)
    for at in range(0, rows, LANES):
        g, x = _exponents(g_scale, g_stride, at + lane, rows), _exponents(x_scale, x_stride, at + lane, rows)
        tops = tl.maximum(tops, tl.where((g > 1) & (x > 1) & (g < 255) & (x < 255), g + x, 0))
    top = tl.max(tops, 0)  # max(c), as the sum of two biased exponents
    top = tl.where(top == 0, 254, top)
    row = tl.program_id(0).to(tl.int64) * LANES + lane
    g, x = _exponents(g_scale, g_stride, row, rows), _exponents(x_scale, x_stride, row, rows)
    broken, live, shift = (g == 255) | (x == 255), (g > 1) & (x > 1), top - g - x
    g_exponent = tl.where(live, tl.maximum(127 - (shift >> 1), 0), 0)
    x_exponent = tl.where(live, tl.maximum(254 - x - (shift - (shift >> 1)), 0), 0)
    tl.store(g_factor + row, tl.where(broken, float("nan"), power_of_two(g_exponent)), mask=row < rows)
    tl.store(x_factor + row, tl.where(broken, float("nan"), power_of_two(x_exponent)), mask=row < rows)
    if tl.program_id(0) == 0:
        tl.store(first_half, power_of_two(top >> 1))
        tl.store(second_half, power_of_two(top - (top >> 1)))


def balance_shapes(scale: Tensor) -> list[tuple[Any, ...]]:
    """Return the results' shapes. The two scalars have an axis, as Inductor launches a kernel to allocate a 0-d one."""
    return [tuple(scale.shape), tuple(scale.shape), (1,), (1,)]


def balance(g_scale: Tensor, x_scale: Tensor, runtime: Runtime = EAGER) -> list[Tensor]:
    rows = g_scale.shape[0]
    results = [runtime.empty(shape, torch.float32, g_scale.device) for shape in balance_shapes(g_scale)]
    arguments = {
        "g_scale": g_scale,
        "x_scale": x_scale,
        "g_stride": g_scale.stride()[0],
        "x_stride": x_scale.stride()[0],
        **dict(zip(("g_factor", "x_factor", "first_half", "second_half"), results, strict=True)),
        "rows": rows,
        "LANES": LANES,
    }
    runtime.launch(fp8pass_balance, torch.sym_max(ceil_div(rows, LANES), 1), WARPS, arguments)
    return results
