"""What all kernels share: amax to scale, and the saturating cast.

A scale is the smallest power of two that brings amax within the format's range, so scaling is exact. It is at least
2^-126, which keeps zero rows finite and small gradients alive, and it is NaN if any value is NaN or inf.
An "exact" scale has the same bounds, but maps amax onto the format's largest value.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fp8pass.kernels._triton import jit, tl

SMALLEST_SCALE = 2.0**-126


def top_exponent(dtype: torch.dtype) -> int:
    """Return the exponent e for which an FP8 format's largest value is 1.75 * 2^e."""
    return int(math.log2(torch.finfo(dtype).max))


def power_of_two_reference(biased_exponent: Tensor) -> Tensor:
    return (biased_exponent << 23).view(torch.float32)


def power_scale_reference(amax: Tensor, largest: float) -> Tensor:
    fraction, top = math.frexp(largest)
    carry = 0x7FFFFF - int((2 * fraction - 1) * 2**23)  # carries when the mantissa is past that of `largest`
    exponent = ((amax.float().view(torch.int32) + carry) >> 23) - (top - 1)
    return torch.where(amax.isfinite(), power_of_two_reference(exponent.clamp(min=1)), math.nan)


def scale_reference(amax: Tensor, dtype: torch.dtype) -> Tensor:
    return power_scale_reference(amax, torch.finfo(dtype).max)


def largest(dtype: torch.dtype) -> float:
    return float(torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max)


def exact_scale_reference(amax: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(amax.isfinite(), (amax.float() * (1 / largest(dtype))).clamp(min=SMALLEST_SCALE), math.nan)


def cast_reference(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Finite values saturate; inf becomes NaN, as e4m3 has no inf. In int8 only the scale can carry a NaN."""
    if dtype == torch.int8:
        return x.nan_to_num(0.0).round().to(dtype)
    limit = torch.finfo(dtype).max
    return torch.where(x.isfinite(), x.clamp(-limit, limit), math.nan).to(dtype)


@jit
def power_of_two(biased_exponent: tl.tensor) -> tl.tensor:
    return (biased_exponent << 23).to(tl.float32, bitcast=True)


@jit
def magnitude(x: tl.tensor) -> tl.tensor:
    # As integers NaN > inf > finite, so a plain maximum carries them. Triton's float maximum drops NaN, and its
    # NaN-propagating form has been miscompiled beside one-byte stores.
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@jit
def scale_and_inverse(amax_bits: tl.tensor, TOP: tl.constexpr) -> tuple:
    exponent = tl.maximum(((amax_bits + 0x1FFFFF) >> 23) - TOP, 1)
    finite = amax_bits < 0x7F800000
    scale = tl.where(finite, power_of_two(exponent), float("nan"))
    return scale, tl.where(finite, power_of_two(254 - exponent), float("nan"))


@jit
def exact_scale_and_inverse(amax_bits: tl.tensor, LARGEST: tl.constexpr) -> tuple:
    scale = tl.maximum(amax_bits.to(tl.float32, bitcast=True) * (1 / LARGEST), power_of_two(tl.full((), 1, tl.int32)))
    scale = tl.where(amax_bits < 0x7F800000, scale, float("nan"))
    return scale, tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)


@jit
def nearest_integer(x: tl.tensor) -> tl.tensor:
    """Round to the nearest integer. Ties go to even, and NaN goes to zero."""
    return tl.inline_asm_elementwise("cvt.rni.s32.f32 $0, $1;", "=r,f", [x], tl.int32, is_pure=True, pack=1)


@jit
def inf_to_nan(x: tl.tensor) -> tl.tensor:
    # The hardware's cast saturates inf too, which would hide an overflow from a loss scaler.
    return x * 0.0 + x


# Fused activations are bound by arithmetic unless these are short. They are accurate to a few units in the last place
# of fp32, and flush subnormals, which Triton's own versions spend half their instructions on.
@jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * 1.4426950408889634)


@jit
def tanh(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < 0.04, x - x * x * x * (1 / 3), 1 - 2 * reciprocal(tl.exp2(x * 2.8853900817779268) + 1))
