"""A linear on a weight that is stored quantized. Gradients reach its input and its bias."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8pass._torch.replay import runs_eagerly
from fp8pass._torch.tensors import count_rows, statically_known_true
from fp8pass.formats import Cast
from fp8pass.kernels.matmul.stored import StoredWeight
from fp8pass.ops.library import decode_recipe, define
from fp8pass.ops.linear import eager_frozen
from fp8pass.ops.linear.grad_input import frozen_grad_input
from fp8pass.ops.matmul.dispatch import multiply
from fp8pass.ops.matmul.packed import dequantize
from fp8pass.ops.support import MODEL_DTYPES


class FrozenLinearArgs(NamedTuple):
    """The arguments of FROZEN_LINEAR by name, for code that reads them from a graph, where the tensors are nodes."""

    x: Any
    data: Any
    scale: Any
    offset: Any
    bias: Any
    calibration: Any
    dtype: torch.dtype
    recipe: str
    factors: Any = None

    @property
    def weight(self) -> StoredWeight:
        return StoredWeight(self.data, self.scale, self.offset, self.factors)


class _FrozenMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, recipe: str, dtype: torch.dtype, calibration: Tensor | None, *w: Any
    ) -> Tensor:
        spec = decode_recipe(recipe).forward
        ctx.recipe, ctx.width, ctx.dtypes = recipe, int(x.shape[1]), (x.dtype, getattr(bias, "dtype", None))
        ctx.save_for_backward(*w)
        weight, result = StoredWeight(*w), None
        if runs_eagerly(x):
            result = eager_frozen.linear(x, *weight[:3], bias, calibration, dtype, recipe, weight.factors)
        if result is None:
            result = multiply(x, weight, spec, dtype, bias, calibration)
        return result.detach()  # autograd forbids changing a view in place if a custom function made it

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """The weight is a constant, so under `create_graph=True` autograd records these ops and is right."""
        d_input = d_bias = None
        with torch.autocast(grad.device.type, enabled=False):
            if ctx.needs_input_grad[0]:
                weights = [StoredWeight(*ctx.saved_tensors)]
                d_input = frozen_grad_input([grad], weights, decode_recipe(ctx.recipe), ctx.width).to(ctx.dtypes[0])
            if ctx.needs_input_grad[1]:
                d_bias = grad.sum(0, dtype=torch.float32).to(ctx.dtypes[1])
        return d_input, d_bias, *[None] * (len(ctx.needs_input_grad) - 2)


def _viewed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def _typed(data: Tensor, scale: Tensor, offset: Tensor | None, factors: Tensor | None, cast: Cast) -> StoredWeight:
    """A module holds FP8 data as bytes. Older exported programs hold all three as integers; see frozen/upgrades.py."""
    offset = None if offset is None else _viewed(offset, cast.scale_dtype)
    return StoredWeight(_viewed(data, cast.format.dtype), _viewed(scale, cast.scale_dtype), offset, factors)


def _frozen_weight(
    data: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    width: int,
    dtype: torch.dtype,
    recipe: str,
    factors: Tensor | None = None,
) -> Tensor:
    cast = decode_recipe(recipe).forward.rhs
    if data.is_meta:
        return data.new_empty((data.shape[0], width), dtype=dtype)
    native = dtype if dtype in MODEL_DTYPES else torch.float32
    return dequantize(_typed(data, scale, offset, factors, cast), cast, width, native).to(dtype)


def _frozen_linear(
    x: Tensor,
    data: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    bias: Tensor | None,
    calibration: Tensor | None,
    dtype: torch.dtype,
    recipe: str,
    factors: Tensor | None = None,
) -> Tensor:
    rows, width, spec = count_rows(x), int(x.shape[-1]), decode_recipe(recipe).forward
    if factors is not None and spec.lhs is not None:
        raise ValueError(f"column factors need a weight-only recipe, but this one casts its input to {spec.lhs.format}")
    if x.is_meta:
        return x.new_empty((*x.shape[:-1], data.shape[0]), dtype=dtype)
    if statically_known_true(rows == 0) or dtype not in MODEL_DTYPES:
        return F.linear(x.to(dtype), _frozen_weight(data, scale, offset, width, dtype, recipe, factors), bias)
    flat, w = x.reshape(rows, width), _typed(data, scale, offset, factors, spec.rhs)
    calibration = None if calibration is None else _viewed(calibration, torch.float32)  # as in `_typed`
    with torch.autocast(x.device.type, enabled=False):
        result = _FrozenMatmul.apply(flat, bias, recipe, dtype, calibration, *w)
    return result.view(*x.shape[:-1], data.shape[0])


_WEIGHT = "Tensor data, Tensor scale, Tensor? offset"
_REST = "ScalarType dtype, str recipe, Tensor? factors=None"  # the factors multiply the weight's columns
FROZEN_LINEAR = define(
    f"frozen_linear(Tensor x, {_WEIGHT}, Tensor? bias, Tensor? calibration, {_REST}) -> Tensor",
    _frozen_linear,
)
FROZEN_WEIGHT = define(f"frozen_weight({_WEIGHT}, int width, {_REST}) -> Tensor", _frozen_weight)
