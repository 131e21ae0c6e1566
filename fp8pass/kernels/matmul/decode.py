"""What eager calls of few tokens launch: a whole frozen linear as one kernel, and the sum of a matmul's splits."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8pass.formats import Matmul
from fp8pass.kernels import reference
from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.launch import EAGER, Runtime, ceil_div
from fp8pass.kernels.matmul import packed
from fp8pass.kernels.matmul.configs import MatmulConfig


def decode_linear_reference(
    weight: packed.PackedWeight,
    x: Tensor,
    bias: Tensor | None,
    calibration: Tensor | None,
    spec: Matmul,
    dtype: torch.dtype,
) -> Tensor:
    x = rounded = x.float()
    if spec.lhs is not None and spec.outlier_threshold is not None:
        large = (x.abs().amax(0) if calibration is None else calibration) >= spec.outlier_threshold
        rounded = torch.where(large, x, reference.simulate(x.masked_fill(large, 0), spec.lhs))
    elif spec.lhs is not None:
        rounded = reference.simulate(x, spec.lhs, calibration)
    result = rounded @ packed.dequantize_reference(weight, x.shape[1], torch.float32).t()
    return (result if bias is None else result + bias).to(dtype)


def decode_linear(
    weight: packed.PackedWeight,
    x: Tensor,
    bias: Tensor | None,
    calibration: Tensor | None,
    spec: Matmul,
    dtype: torch.dtype,
    tile: MatmulConfig,
    runtime: Runtime = EAGER,
) -> Tensor:
    """Return `x @ weight.T + bias` for one tile of rows, and a `spec` that `prologue.input_scaling` knows.

    `calibration` is x's static scale, or with fixed outliers the amax of each of its columns.
    """
    out = runtime.empty((x.shape[0], weight.data.shape[0]), dtype, x.device)
    packed.launch(runtime, tile, out, weight, x, calibration, bias, quantizing=spec)
    return out


@jit
def fp8pass_add_splits(out: tl.tensor, parts: tl.tensor, size: tl.tensor, SPLITS: tl.constexpr) -> None:
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    total = tl.zeros((1024,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + split * size + index, mask=index < size, other=0.0)
    tl.store(out + index, total.to(out.dtype.element_ty), mask=index < size)


def add_splits(parts: Tensor, dtype: torch.dtype, runtime: Runtime = EAGER) -> Tensor:
    """Return `parts.sum(0).to(dtype)` for the partial sums of a `packed_matmul` of few tokens."""
    splits, rows, outputs = parts.shape
    out = runtime.empty((rows, outputs), dtype, parts.device)
    arguments = {"out": out, "parts": parts, "size": rows * outputs, "SPLITS": splits}
    runtime.launch(fp8pass_add_splits, ceil_div(rows * outputs, 1024), 4, arguments)
    return out
