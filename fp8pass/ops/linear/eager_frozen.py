"""A frozen linear outside any compiler, where the host's time counts: its launches are prepared once per shape.

| Tokens | Launches |
| --- | --- |
| up to 16, or 32 for recipes that the next row lacks | one kernel that quantizes and multiplies |
| up to 128, or any number for int8 | a quantize and our matmul, or for weight-only recipes our matmul and a sum |
| more | a quantize and torch's FP8 matmul, or a dequantize and its ordinary one |

A prepared call holds sizes and compiled kernels but no tensor, so layers of one shape share it, and weights may move.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8pass._torch.replay import ALIGNMENT, Recording
from fp8pass._torch.tensors import scaled_mm
from fp8pass.formats import E4M3, INT8, Cast, Matmul
from fp8pass.kernels.matmul import decode, packed
from fp8pass.kernels.quantize_rows import quantize_rows
from fp8pass.ops import support
from fp8pass.ops.library import decode_recipe
from fp8pass.ops.matmul import dispatch
from fp8pass.ops.quantize import Quantized
from fp8pass.recipes import EXACT_ROW

# Takes the addresses of x, data, scale, offset, bias and calibration, and then the tensors x, data, scale and bias.
Prepared = Callable[[list[int], Tensor, Tensor, Tensor, Any], Tensor]
# Each program of the one kernel quantizes the whole input. With 32 tokens Llama-8B's down projection then takes 62 us
# on an H100, and 46 in bf16. A second launch costs the host 12 us, which still leaves it under F.linear's time.
_MOST_IN_ONE_LAUNCH = 16
_MOST_PREPARED = 4096
_PREPARED: dict[tuple[Any, ...], Prepared | None] = {}


def linear(
    x: Tensor,
    data: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    bias: Tensor | None,
    calibration: Tensor | None,
    dtype: torch.dtype,
    recipe: str,
) -> Tensor | None:
    """Return what `fp8pass::frozen_linear` does, or None if the call cannot be prepared. Autograd sees nothing.

    `x` must be one that `runs_eagerly`. The weight and the calibration must be contiguous.
    """
    x = x.contiguous()
    addresses = [x.data_ptr(), data.data_ptr(), scale.data_ptr(), 0 if offset is None else offset.data_ptr(), 0, 0]
    key: tuple[Any, ...] = (recipe, x.shape, x.dtype, x.get_device(), data.shape, data.get_device(), dtype)
    if bias is not None:
        if type(bias) not in (Tensor, torch.nn.Parameter) or not bias.is_contiguous():
            return None
        addresses[4], key = bias.data_ptr(), (*key, bias.shape, bias.dtype, bias.get_device())
    if calibration is not None:
        addresses[5] = calibration.data_ptr()
    if (addresses[0] | addresses[1] | addresses[2] | addresses[3] | addresses[4] | addresses[5]) % ALIGNMENT:
        return None
    try:
        prepared = _PREPARED[key]
    except KeyError:
        if len(_PREPARED) >= _MOST_PREPARED:
            _PREPARED.clear()
        step = decode_recipe(recipe).forward
        weight = dispatch.as_stored(Quantized(data, scale, offset), step.rhs)
        prepared = _PREPARED[key] = _prepare(x, weight, bias, calibration, step, dtype)
    return prepared and prepared(addresses, x, data, scale, bias)


def _prepare(
    x: Tensor,
    weight: packed.PackedWeight,
    bias: Tensor | None,
    calibration: Tensor | None,
    step: Matmul,
    dtype: torch.dtype,
) -> Prepared | None:
    device, outputs = support.describe(x.device), weight.data.shape[0]
    fits = weight.data.device == x.device and (bias is None or (bias.shape, bias.device) == ((outputs,), x.device))
    if device.why_no_kernels or not x.numel() or not fits or not {x.dtype, dtype} <= set(support.MODEL_DTYPES):
        return None
    if step.lhs is not None and step.lhs.format.is_fp8 and device.why_no_fp8:
        step, calibration = Matmul(None, step.rhs), None
    flat, shape = x.view(-1, x.shape[-1]), (*x.shape[:-1], outputs)
    (rows, width), lhs = flat.shape, step.lhs

    def record(launcher: Callable[..., Any], shape: Any = None) -> Recording:
        return Recording(launcher, [flat, *weight[:3], bias, calibration], shape)

    def whole(launcher: Callable[..., Tensor]) -> Prepared:
        recording = record(lambda runtime: [launcher(runtime)], shape)
        return lambda addresses, x, data, scale, bias: recording(addresses)[0]

    int8 = step.kernel == "int8" and lhs == Cast(INT8) and step.outlier_threshold is None
    fp8 = step.kernel == "fp8" and lhs == EXACT_ROW and step.rhs.format == E4M3 and step.fast_accumulation
    few = rows <= dispatch.FEW_TOKENS
    in_two = (int8 and width <= packed.MOST_INT32_TERMS) or (few and (fp8 or (lhs is None and x.dtype == dtype)))
    most_in_one = _MOST_IN_ONE_LAUNCH if in_two else decode.MOST_TOKENS
    if rows <= most_in_one and decode.input_scaling(step) and width <= packed.MOST_INT32_TERMS:
        return whole(functools.partial(decode.decode_linear, weight, flat, bias, calibration, step, dtype))
    if in_two:
        return whole(functools.partial(quantize_and_multiply, weight, flat, bias, lhs, dtype))
    if lhs is None and x.dtype == dtype and (bias is None or bias.dtype == dtype):
        dequantize = record(lambda runtime: [packed.dequantize(weight, width, dtype, runtime)])
        return lambda addresses, x, data, scale, bias: F.linear(x, dequantize(addresses)[0], bias)
    native = width % ALIGNMENT == 0 and outputs % ALIGNMENT == 0 and device.matmul_takes_row_scales
    if fp8 and native and step.rhs.per_row and dtype == torch.bfloat16 and (bias is None or bias.dtype == dtype):
        quantize = record(lambda runtime: quantize_rows([flat], E4M3.dtype, runtime, exact=True))
        return lambda addresses, x, data, scale, bias: _fp8_linear(quantize(addresses), data, scale, bias, shape)
    return None


def quantize_and_multiply(
    weight: packed.PackedWeight, x: Tensor, bias: Tensor | None, lhs: Cast | None, dtype: torch.dtype, runtime: Any
) -> Tensor:
    """Launch what `dispatch.multiply` would for our own matmul, through a runtime alone."""
    x_scale = None
    if lhs is not None:
        x, x_scale = quantize_rows([x], lhs.format.dtype, runtime, exact=True)
    tokens, splits = dispatch.divide_work(x, weight.data.shape[0], weight.format, len(x) <= dispatch.FEW_TOKENS)
    if lhs is not None:  # a third launch would cost the host more than the splits save the GPU
        splits = 1
    partial = dtype if splits == 1 else torch.float32
    parts = packed.packed_matmul(weight, x, x_scale, bias, [], partial, tokens, splits, runtime)
    return parts if splits == 1 else decode.add_splits(parts, dtype, runtime)


def _fp8_linear(
    quantized: list[Tensor], data: Tensor, scale: Tensor, bias: Tensor | None, shape: tuple[int, ...]
) -> Tensor:
    x, x_scale = quantized
    return scaled_mm(x, data.view(E4M3.dtype).t(), x_scale, scale.t(), bias, torch.bfloat16, True).view(shape)
