"""torch's FP8 matmuls: with a scale per row or per tensor on each operand, and with a scale per block."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8pass._torch.tensors import scaled_mm
from fp8pass.kernels.matmul import blocks
from fp8pass.ops import support
from fp8pass.ops.library import define
from fp8pass.ops.matmul.plan import MatmulPlan
from fp8pass.ops.quantize import Quantized


def _rescale(product: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    result = product.float() * a_scale * b_scale
    return (result if bias is None else result + bias).to(dtype)


# The GPU kernel's epilogue, for the CPU, where torch 2.11 has no row scales. As an op of its own it gives the passes
# after autograd the same graph on both devices.
RESCALE = define(
    "rescale(Tensor product, Tensor a_scale, Tensor b_scale, Tensor? bias, ScalarType dtype) -> Tensor",
    _rescale,
    fake=_rescale,
)
BLOCK_MATMUL = define(
    "block_matmul(Tensor a, Tensor a_scale_t, Tensor b, Tensor b_scale, bool square, ScalarType dtype) -> Tensor",
    blocks.block_matmul_reference,
    None,
    lambda a, a_scale_t, b, b_scale, square, dtype: a.new_empty((a.shape[0], b.shape[0]), dtype=dtype),
    torch.Tag.needs_contiguous_strides,
    cuda=blocks.block_matmul,
)


def scaled_matmul(plan: MatmulPlan, a: Quantized, b: Quantized, fast: bool, bias: Tensor | None) -> Tensor:
    """Return `a @ b.T + bias`, for row-major operands whose shared width and b's height are multiples of 16."""
    a_scale, b_scale = a.scale, b.scale.t()
    if not plan.applies_scales:
        one, emulated = a_scale.new_ones(()), support.describe(a.data.device).type == "cpu"
        product = scaled_mm(a.data, b.data.t(), one, one, None, plan.product, fast and not emulated)
        return (RESCALE if emulated else _rescale)(product, a_scale, b_scale, bias, plan.dtype)
    if a_scale.dim() or b_scale.dim():  # row scales on one side need them on the other
        a_scale = a_scale.expand(a.data.shape[0], 1).contiguous()
        b_scale = b_scale.expand(1, b.data.shape[0]).contiguous()
    if bias is not None and plan.adds_bias:
        return scaled_mm(a.data, b.data.t(), a_scale, b_scale, bias.to(plan.dtype).contiguous(), plan.dtype, fast)
    result = scaled_mm(a.data, b.data.t(), a_scale, b_scale, None, plan.product, fast)
    return (result if bias is None else result + bias).to(plan.dtype)


def block_matmul(plan: MatmulPlan, a: Quantized, b: Quantized, square: bool, bias: Tensor | None) -> Tensor:
    """Return `a @ b.T + bias`, where `a` has a scale for each strip, and `b` for each strip or `square` block."""
    result = BLOCK_MATMUL(a.data, a.scale.t().contiguous(), b.data, b.scale, square, plan.product)
    return result if bias is None else (result + bias).to(plan.dtype)
