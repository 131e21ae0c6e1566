"""Gather rows eagerly, to move tokens between padded and packed layouts."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from fp8pass._torch.replay import ALIGNMENT, prepared
from fp8pass._torch.row_launch import RowLaunch
from fp8pass.kernels import take_rows as kernel


def _prepare(x: Tensor, index: Tensor) -> RowLaunch:
    return RowLaunch(functools.partial(kernel.take_rows, x, index[:1]))


def take_rows(x: Tensor, index: Tensor) -> Tensor:
    """Return the rows `x[index]` of a matrix, with zeros where the index is negative.

    It is not differentiable. Indices must be below the height of `x`: checking that would wait for the GPU.
    """
    if not x.is_cuda:
        return kernel.take_rows_reference(x, index)
    (height, width), (rows,), device = x.shape, index.shape, x.get_device()
    if index.get_device() != device:
        raise ValueError(f"the index is on {index.device}; move it to {x.device}, where the rows are")
    if not (height and width and rows):
        return x.new_zeros((rows, width))
    if x.stride(1) != 1:
        x = x.clone(memory_format=torch.contiguous_format)
    index, address = index.contiguous(), x.data_ptr()
    if address % ALIGNMENT or device != torch.cuda.current_device():
        return kernel.take_rows(x, index)
    launch = prepared((take_rows, device, x.dtype, index.dtype, width, x.stride(0)), _prepare, x, index)
    out = x.new_empty((rows, width))
    launch(rows, address, index.data_ptr(), out.data_ptr())
    return out
