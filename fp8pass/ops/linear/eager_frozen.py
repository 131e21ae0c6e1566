"""A frozen linear outside any compiler, where the host's time counts: its launches are prepared once per shape.

| Tokens | Launches |
| --- | --- |
| up to 16, or 32 for recipes that the next row lacks | one kernel that quantizes and multiplies |
| up to 128, or any number for int8 | a quantize and our matmul, or for weight-only recipes our matmul and a sum |
| more | a quantize and torch's FP8 matmul, or a dequantize and its ordinary one |

A prepared call holds sizes and compiled kernels but no tensor, so layers of one shape share it, and weights may move.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8pass._torch import replay
from fp8pass._torch.tensors import scaled_mm
from fp8pass.formats import E4M3, Matmul
from fp8pass.kernels.launch import Runtime
from fp8pass.kernels.matmul import decode, packed
from fp8pass.kernels.matmul.stored import StoredWeight
from fp8pass.kernels.quantize_rows import quantize_rows
from fp8pass.ops import support
from fp8pass.ops.library import decode_recipe
from fp8pass.ops.matmul.packed import as_stored
from fp8pass.ops.matmul.plan import MatmulPlan, Problem, for_eager_call, runnable

# Takes the addresses of x, data, scale, offset, bias, calibration and factors, then x, data, scale and bias themselves.
Prepared = Callable[[list[int], Tensor, Tensor, Tensor, Any], Tensor]


def linear(
    x: Tensor,
    data: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    bias: Tensor | None,
    calibration: Tensor | None,
    dtype: torch.dtype,
    recipe: str,
    factors: Tensor | None = None,
) -> Tensor | None:
    """Return what `fp8pass::frozen_linear` does, or None if the call cannot be prepared. Autograd sees nothing.

    `x` must be one that `runs_eagerly`. The weight, its factors and the calibration must be contiguous.
    """
    x = x.contiguous()
    addresses = [x.data_ptr(), data.data_ptr(), scale.data_ptr(), 0 if offset is None else offset.data_ptr(), 0, 0, 0]
    key: tuple[Any, ...] = (recipe, x.shape, x.dtype, x.get_device(), data.shape, data.get_device(), dtype)
    if bias is not None:
        if type(bias) not in (Tensor, torch.nn.Parameter) or not bias.is_contiguous():
            return None
        addresses[4], key = bias.data_ptr(), (*key, bias.shape, bias.dtype, bias.get_device())
    if calibration is not None:
        addresses[5] = calibration.data_ptr()
    if factors is not None:
        addresses[6], key = factors.data_ptr(), (*key, factors.dtype)
    if math.gcd(*addresses) % replay.ALIGNMENT:
        return None
    prepared = replay.prepared(key, _prepare, x, data, scale, offset, bias, calibration, dtype, recipe, factors)
    return prepared and prepared(addresses, x, data, scale, bias)


def _prepare(
    x: Tensor,
    data: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    bias: Tensor | None,
    calibration: Tensor | None,
    dtype: torch.dtype,
    recipe: str,
    factors: Tensor | None,
) -> Prepared | None:
    device, outputs = support.describe(x.device), data.shape[0]
    fits = data.device == x.device and (bias is None or (bias.shape, bias.device) == ((outputs,), x.device))
    fits = fits and (factors is None or decode_recipe(recipe).forward.lhs is None)  # or else the op raises
    if device.why_no_kernels or not x.numel() or not fits or not {x.dtype, dtype} <= set(support.MODEL_DTYPES):
        return None
    spec, flat, shape = (
        runnable(decode_recipe(recipe).forward, device),
        x.view(-1, x.shape[-1]),
        (*x.shape[:-1], outputs),
    )
    weight, (rows, width) = as_stored(StoredWeight(data, scale, offset, factors), spec.rhs), flat.shape
    plan = for_eager_call(Problem(spec, device, rows, width, [outputs], dtype), x.dtype)
    if plan is None or (plan.kernel != "packed" and bias is not None and bias.dtype != dtype):
        return None

    def record(launcher: Callable[[Runtime], list[Tensor]], shape: Sequence[int] | None = None) -> replay.Recording:
        return replay.Recording(launcher, [flat, *weight[:3], bias, calibration, weight.factors], shape)

    if plan.kernel == "dense":
        dequantize = record(lambda runtime: [packed.dequantize(weight, width, dtype, runtime)])
        return lambda addresses, x, data, scale, bias: F.linear(x, dequantize(addresses)[0], bias)
    if plan.kernel == "scaled":
        quantize = record(lambda runtime: quantize_rows([flat], E4M3.dtype, runtime, exact=True))
        return lambda addresses, x, data, scale, bias: _fp8_linear(quantize(addresses), data, scale, bias, shape)
    launches = record(lambda runtime: [_launch_packed(plan, weight, flat, bias, calibration, spec, runtime)], shape)
    return lambda addresses, x, data, scale, bias: launches(addresses)[0]


def _launch_packed(
    plan: MatmulPlan,
    weight: packed.PackedWeight,
    x: Tensor,
    bias: Tensor | None,
    calibration: Tensor | None,
    spec: Matmul,
    runtime: Runtime,
) -> Tensor:
    assert plan.tile is not None
    if plan.input == "prologue":
        return decode.decode_linear(weight, x, bias, calibration, spec, plan.dtype, plan.tile, runtime)
    x_scale = None
    if plan.input == "quantized":
        x, x_scale = quantize_rows([x], spec.casts[0].format.dtype, runtime, exact=True)
    parts = packed.packed_matmul(weight, x, x_scale, bias, [], plan.product, plan.tile.tokens, plan.splits, runtime)
    return parts if plan.splits == 1 else decode.add_splits(parts, plan.dtype, runtime)


def _fp8_linear(
    quantized: list[Tensor], data: Tensor, scale: Tensor, bias: Tensor | None, shape: tuple[int, ...]
) -> Tensor:
    x, x_scale = quantized
    return scaled_mm(x, data.view(E4M3.dtype).t(), x_scale, scale.t(), bias, torch.bfloat16, True).view(shape)
