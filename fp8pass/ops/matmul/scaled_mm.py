"""torch's FP8 matmul, with a scale per row or per tensor on each operand."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8pass._torch.tensors import scaled_mm, size_hint
from fp8pass.ops import support
from fp8pass.ops.library import LIBRARY, register_fake
from fp8pass.ops.quantize import Quantized


def _rescale(product: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    result = product.float() * a_scale * b_scale
    return (result if bias is None else result + bias).to(dtype)


# The GPU kernel's epilogue, for the CPU, where torch 2.11 has no row scales. As an op of its own it gives the passes
# after autograd the same graph on both devices.
LIBRARY.define("rescale(Tensor product, Tensor a_scale, Tensor b_scale, Tensor? bias, ScalarType dtype) -> Tensor")
LIBRARY.impl("rescale", _rescale, "CPU")
RESCALE = register_fake("rescale", _rescale)


def scaled_matmul(
    a: Quantized, b: Quantized, dtype: torch.dtype, fast: bool, bias: Tensor | None = None, scale_after: bool = False
) -> Tensor:
    """a @ b.T + bias, for row-major operands whose shared width and b's height are multiples of 16.

    `scale_after` multiplies with unit scales and leaves the real ones to the next kernel.
    """
    a_scale, b_scale, device = a.scale, b.scale.t(), support.describe(a.data.device)
    by_rows = bool(a_scale.dim() or b_scale.dim())
    refused = by_rows and not device.matmul_takes_row_scales
    # torch cannot trace row scales either when the number of rows depends on the data, as an MoE expert's does.
    if device.type == "cpu" or scale_after or refused or size_hint(a.data.shape[0]) is None:
        one = a_scale.new_ones(())
        # bf16 has the range for an unscaled product. Where every matmul comes this way, it halves the traffic.
        unscaled = dtype if refused and dtype == torch.bfloat16 and not scale_after else torch.float32
        product = scaled_mm(a.data, b.data.t(), one, one, None, unscaled, fast and device.type != "cpu")
        return (RESCALE if device.type == "cpu" else _rescale)(product, a_scale, b_scale, bias, dtype)
    native = dtype
    if by_rows:  # row scales on one side need them on the other
        a_scale = a_scale.expand(a.data.shape[0], 1).contiguous()
        b_scale = b_scale.expand(1, b.data.shape[0]).contiguous()
        native = torch.bfloat16 if support.probe_rowwise_matmul(a.data.device, dtype) else dtype
    if bias is not None and native == dtype == torch.bfloat16:  # the only bias that every build takes
        return scaled_mm(a.data, b.data.t(), a_scale, b_scale, bias.to(dtype).contiguous(), dtype, fast)
    result = scaled_mm(a.data, b.data.t(), a_scale, b_scale, None, native, fast)
    return (result if bias is None else result + bias).to(dtype)
