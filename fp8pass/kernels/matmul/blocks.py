"""The FP8 matmul whose scales change every 128 terms. cuBLAS has it for Hopper from CUDA 12.9 on."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8pass.formats import BLOCK
from fp8pass.kernels import reference

# Both take a's scales transposed, as cuBLAS does. b has a scale per row, or per BLOCK rows if `square`.


def block_matmul_reference(
    a: Tensor, a_scale_t: Tensor, b: Tensor, b_scale: Tensor, square: bool, dtype: torch.dtype
) -> Tensor:
    rhs = reference.decode(b, b_scale, None, (BLOCK if square else 1, BLOCK))
    with torch.autocast(a.device.type, enabled=False):
        return (reference.decode(a, a_scale_t.t(), None, (1, BLOCK)) @ rhs.t()).to(dtype)


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Return a matrix made contiguous, and padded with zeros up to multiples of `rows` and `columns`."""
    padding = (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows)
    if not any(padding):
        return matrix.contiguous()
    plain = matrix.view(torch.uint8) if matrix.dtype.itemsize == 1 else matrix
    return F.pad(plain, padding).contiguous().view(matrix.dtype)


def block_matmul(a: Tensor, a_scale_t: Tensor, b: Tensor, b_scale: Tensor, square: bool, dtype: torch.dtype) -> Tensor:
    """Call cuBLAS, which wants whole blocks, and the scales in columns that start on 16-byte boundaries."""
    strips = F.ScalingType.BlockWise1x128
    if square:
        lhs, rhs, scales = _padded(a, 4, BLOCK), _padded(b, BLOCK, BLOCK), _padded(b_scale, 1, 4).t()
    else:
        lhs, rhs, scales = _padded(a, 4, BLOCK), _padded(b, 16, BLOCK), _padded(b_scale.t(), 1, 16).t()
    kind = F.ScalingType.BlockWise128x128 if square else strips
    result = F.scaled_mm(lhs, rhs.t(), _padded(a_scale_t, 1, 4).t(), strips, scales, kind, output_dtype=dtype)
    return result[: len(a), : len(b)].contiguous()
