"""The FP8 matmul whose scales change every 128 terms. cuBLAS has it for Hopper from CUDA 12.9 on."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8pass._torch.tensors import outside_tracing
from fp8pass.formats import BLOCK
from fp8pass.kernels import reference
from fp8pass.ops.library import LIBRARY, register_fake
from fp8pass.report import first_line

# Both take a's scales transposed, as cuBLAS does. b has a scale per row, or per BLOCK rows if `square`.


def block_matmul_reference(
    a: Tensor, a_scale_t: Tensor, b: Tensor, b_scale: Tensor, square: bool, dtype: torch.dtype
) -> Tensor:
    rhs = reference.decode(b, b_scale, None, (BLOCK if square else 1, BLOCK))
    with torch.autocast(a.device.type, enabled=False):
        return (reference.decode(a, a_scale_t.t(), None, (1, BLOCK)) @ rhs.t()).to(dtype)


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Contiguous, with zeros up to multiples of `rows` and `columns`."""
    padding = (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows)
    if not any(padding):
        return matrix.contiguous()
    plain = matrix.view(torch.uint8) if matrix.dtype.itemsize == 1 else matrix
    return F.pad(plain, padding).contiguous().view(matrix.dtype)


def block_matmul(a: Tensor, a_scale_t: Tensor, b: Tensor, b_scale: Tensor, square: bool, dtype: torch.dtype) -> Tensor:
    """cuBLAS wants whole blocks, and the scales in columns that start on 16-byte boundaries."""
    strips = F.ScalingType.BlockWise1x128
    if square:
        lhs, rhs, scales = _padded(a, 4, BLOCK), _padded(b, BLOCK, BLOCK), _padded(b_scale, 1, 4).t()
    else:
        lhs, rhs, scales = _padded(a, 4, BLOCK), _padded(b, 16, BLOCK), _padded(b_scale.t(), 1, 16).t()
    kind = F.ScalingType.BlockWise128x128 if square else strips
    result = F.scaled_mm(lhs, rhs.t(), _padded(a_scale_t, 1, 4).t(), strips, scales, kind, output_dtype=dtype)
    return result[: len(a), : len(b)].contiguous()


def probe_block_matmul(device: torch.device) -> str | None:
    """Return how the matmul fails, if it does. It tries both kinds, on a shape that needs every padding."""
    failure = None
    try:
        with outside_tracing():
            a, b = ((torch.arange(n * 300, device=device) % 7).view(n, 300).to(torch.float8_e4m3fn) for n in (6, 200))
            for square, rows in ((True, 2), (False, 200)):
                scales = (2.0 ** (torch.arange(n * 3, device=device) % 5) for n in (6, rows))
                arguments = (a, next(scales).view(3, 6), b, next(scales).view(rows, 3), square, torch.float32)
                if not torch.allclose(block_matmul(*arguments), block_matmul_reference(*arguments), rtol=1e-2):
                    failure = "it returns wrong values"
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        failure = first_line(error)
    return failure


LIBRARY.define(
    "block_matmul(Tensor a, Tensor a_scale_t, Tensor b, Tensor b_scale, bool square, ScalarType dtype) -> Tensor",
    tags=(torch.Tag.needs_contiguous_strides,),
)
LIBRARY.impl("block_matmul", block_matmul_reference, "CPU")
LIBRARY.impl("block_matmul", block_matmul, "CUDA")
BLOCK_MATMUL = register_fake(
    "block_matmul", lambda a, a_scale_t, b, b_scale, square, dtype: a.new_empty((a.shape[0], b.shape[0]), dtype=dtype)
)
