"""A weight gradient's matmul that adds to `.grad` itself, where autograd would do nothing else with its result."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8pass._torch import accumulation
from fp8pass.formats import Matmul
from fp8pass.kernels.matmul import accumulate
from fp8pass.ops import support
from fp8pass.ops.library import define
from fp8pass.ops.matmul.dispatch import matmul
from fp8pass.ops.quantize import Quantized
from fp8pass.recipes import TENSOR

_PRECISE = Matmul(TENSOR, TENSOR, fast_accumulation=False)


def _may_add(device: torch.device) -> bool:
    """A replay would repeat the addition. It rounds differently, and timings decide which calls are replayed."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return False
    return not torch.are_deterministic_algorithms_enabled() and support.describe(device).matmul_can_add


def _joined(gradients: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yield neighbours in memory as one matrix. That is how the first micro-batch leaves a group's gradients."""
    run = gradients[0]
    for following in gradients[1:]:
        shared = following.untyped_storage().data_ptr() == run.untyped_storage().data_ptr()
        if shared and following.data_ptr() == run.data_ptr() + run.nbytes:
            run = run.as_strided((len(run) + len(following), run.shape[1]), run.stride())
        else:
            yield run
            run = following
    yield run


def _fits(gradient: Tensor, shape: tuple[int, int], like: Tensor) -> bool:
    aligned = not gradient.is_cuda or gradient.data_ptr() % accumulate.ADDRESS_ALIGNMENT == 0
    same = (gradient.shape, gradient.dtype, gradient.device) == (shape, like.dtype, like.device)
    return same and aligned and gradient.is_contiguous()


def _add_rows_(matrix: Tensor, rows: Tensor | None, values: Tensor | None) -> Tensor:
    """A row that is named twice has equal values, which it gets once."""
    if rows is None or values is None:
        return matrix
    return matrix.index_put_((rows,), (values + matrix[rows]).to(matrix.dtype))


def _allocate(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, dtype: torch.dtype, *_: Any) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[0]), dtype=dtype)


def _weight_gradient(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    dtype: torch.dtype,
    rows: Tensor | None,
    values: Tensor | None,
    heights: list[int],
    outputs: list[int],
    count: int,
) -> Tensor:
    """Return `a @ b.T`, plus `values` at `rows`; or add that to the weights' `.grad` and return unwritten memory.

    The result's rows fall into runs of `heights`. These are the backward's results at the positions `outputs`, of
    `count`, and nothing else reads them. With `rows` there is one run.
    """
    if (gradients := accumulation.destinations(outputs, count)) and _may_add(a.device):
        unwritten = _allocate(a, b, a_scale, b_scale, dtype)
        if all(_fits(x, (height, len(b)), unwritten) for x, height in zip(gradients, heights, strict=True)):
            add_ = accumulate.add_matmul_ if a.is_cuda else accumulate.add_matmul_reference_
            runs = list(_joined(gradients))
            for run, end in zip(runs, itertools.accumulate(map(len, runs)), strict=True):
                add_(run, a[end - len(run) : end], b, a_scale, b_scale)
            _add_rows_(gradients[0], rows, values)
            accumulation.mark_as_added(outputs)
            return unwritten
        del unwritten
    return _add_rows_(matmul(Quantized(a, a_scale), Quantized(b, b_scale), _PRECISE, dtype), rows, values)


WEIGHT_GRADIENT = define(
    "weight_gradient(Tensor a, Tensor b, Tensor a_scale, Tensor b_scale, ScalarType dtype, Tensor? rows, "
    "Tensor? values, int[] heights, int[] outputs, int count) -> Tensor",
    _weight_gradient,
    None,
    _allocate,
    torch.Tag.needs_contiguous_strides,
)
