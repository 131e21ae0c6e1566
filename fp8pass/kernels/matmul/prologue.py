"""The optional prologue of `packed`'s matmul, which quantizes an input of a few tokens inside that kernel.

Eager code is bound by the host, so it pays to repeat the input's reduction in every program and save a launch. Compiled
code fuses the quantize with its producer instead.
"""

from __future__ import annotations

from typing import Any

from fp8pass.formats import E4M3, INT8, PER_ROW, PER_TENSOR, Cast, Matmul
from fp8pass.kernels._scaling import exact_scale_and_inverse, inf_to_nan, magnitude, nearest_integer
from fp8pass.kernels._triton import jit, tl
from fp8pass.recipes import STRIP

MOST_TOKENS = 32
_ASYMMETRIC_INT8 = Cast(INT8, levels="asymmetric")


def input_scaling(spec: Matmul) -> str | None:
    """Return the kernel's name for how a matmul's input is scaled, or None if the kernel cannot compute that matmul."""
    lhs = spec.lhs
    if lhs is None:
        return "none"
    if lhs in (STRIP, _ASYMMETRIC_INT8):
        return "strips" if lhs == STRIP else "asymmetric"
    if spec.kernel != "int8" and not (spec.fast_accumulation and spec.kernel and lhs.format == spec.rhs.format == E4M3):
        return None
    if lhs.scaling != "dynamic":
        return lhs.scaling
    names: dict[Any, str] = {PER_ROW: "rows", PER_TENSOR: "tensor"}
    return None if lhs.power_of_two else names.get(lhs.block)


def constants(spec: Matmul | None, live_rows: int) -> dict[str, Any]:
    """Return the kernel's constants for the prologue of a matmul, or for no prologue."""
    lhs = spec and spec.lhs
    largest = lhs.format.largest if lhs else 0.0
    return {
        "SCALING": input_scaling(spec) if spec else "given",
        "LARGEST": largest,
        "REACH": largest + (0.5 if lhs and lhs.levels == "tight" else 0.0),
        "THRESHOLD": float((spec and spec.outlier_threshold) or 0),
        "FIXED": bool(spec and spec.fixed_outliers),
        "LIVE": live_rows,
    }


@jit
def load_input(
    x: tl.tensor,
    column_amax: tl.tensor,
    k: tl.tensor,
    live: tl.tensor,
    width: tl.tensor,
    THRESHOLD: tl.constexpr,
    FIXED: tl.constexpr,
) -> tuple:
    """Return columns `k` of the input in fp32, as the part to quantize and the outlier columns."""
    values = tl.load(x + k, mask=live & (k < width), other=0.0).to(tl.float32)
    outliers = values * 0
    if THRESHOLD > 0:
        if FIXED:
            large = tl.load(column_amax + k, mask=k < width, other=0.0) >= THRESHOLD
        else:
            large = tl.max(magnitude(values), 0)[None, :].to(tl.float32, bitcast=True) >= THRESHOLD
        values, outliers = tl.where(large, 0.0, values), tl.where(large, values, 0.0)
    return values, outliers


@jit
def find_scales(
    x: tl.tensor,
    calibration: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    SCALING: tl.constexpr,
    LARGEST: tl.constexpr,
    REACH: tl.constexpr,
    THRESHOLD: tl.constexpr,
    FIXED: tl.constexpr,
    LIVE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tuple:
    """Return each token's scale, its inverse, and the middle of its levels, as columns."""
    SWEEP: tl.constexpr = 4096
    token = tl.arange(0, TOKENS)[:, None]
    x_scale = tl.full((TOKENS, 1), 1.0, tl.float32)
    inverse, middle = x_scale, x_scale * 0
    if SCALING == "static":
        x_scale *= tl.load(calibration)
        inverse = tl.div_rn(inverse, x_scale)
    elif SCALING == "rows" or (SCALING == "tensor" or SCALING == "asymmetric"):
        # The reduction covers LIVE rows, which may be fewer than the matmul instruction takes.
        row = tl.arange(0, LIVE)[:, None]
        amax = tl.zeros((LIVE, SWEEP // LIVE), tl.int32)
        low, high = tl.full(amax.shape, float("inf"), tl.float32), tl.full(amax.shape, float("-inf"), tl.float32)
        for start in tl.range(0, width, SWEEP // LIVE, loop_unroll_factor=4):
            column = (start + tl.arange(0, SWEEP // LIVE))[None, :]
            seen, _ = load_input(x + row * width, calibration, column, row < rows, width, THRESHOLD, FIXED)
            amax = tl.maximum(amax, magnitude(seen))
            if SCALING == "asymmetric":
                low = tl.minimum(low, tl.where(column < width, seen, float("inf")))
                high = tl.maximum(high, tl.where(column < width, seen, float("-inf")))
        same_row = (token == tl.arange(0, LIVE)[None, :]) | (SCALING == "tensor")
        largest = tl.max(tl.where(same_row, tl.max(amax, 1)[None, :], 0), 1)[:, None]
        if SCALING == "asymmetric":
            least = tl.sum(tl.where(same_row, tl.min(low, 1)[None, :], 0.0), 1)[:, None]
            most = tl.sum(tl.where(same_row, tl.max(high, 1)[None, :], 0.0), 1)[:, None]
            middle = (least * LARGEST + most * (LARGEST + 1)) / (2 * LARGEST + 1)
            largest = tl.where(largest < 0x7F800000, magnitude(most - middle), largest)
        x_scale, inverse = exact_scale_and_inverse(largest, REACH)
        if REACH != LARGEST:  # with so few levels ties are common, so this divides exactly as the reference does
            divided = tl.div_rn(largest.to(tl.float32, bitcast=True), tl.full(x_scale.shape, REACH, tl.float32))
            x_scale = tl.where(divided > 2.0**-126, divided + 0 * x_scale, x_scale)
    return x_scale, inverse, middle


@jit
def cast_input(
    values: tl.tensor,
    inside: tl.tensor,
    scales: tl.tuple,
    SCALING: tl.constexpr,
    LARGEST: tl.constexpr,
    REACH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Return a tile of the input as the tensor cores take it. `scales` comes from `find_scales`."""
    x_scale, inverse, middle = scales
    if SCALING == "strips":
        strips = tl.reshape(values, (values.shape[0], values.shape[1] // 128, 128))
        strip_amax = tl.max(magnitude(strips), 2)[:, :, None]
        strip_scale, strip_inverse = exact_scale_and_inverse(strip_amax, REACH)
        values = tl.reshape(
            inf_to_nan(strips * strip_inverse).to(tl.float8e4nv).to(tl.float32) * strip_scale, values.shape
        )
    elif SCALING == "asymmetric":
        levels = nearest_integer((values - middle) * inverse).to(tl.float32)
        values = tl.where(inside, levels * x_scale + middle, 0.0)
    elif tl.int8 == DTYPE:
        values = values * inverse if REACH == LARGEST else tl.div_rn(values, x_scale + tl.zeros_like(values))
        values = nearest_integer(tl.clamp(values, -LARGEST, LARGEST))
    elif SCALING != "none":
        values = inf_to_nan(values * inverse)
    return values.to(DTYPE)
