"""A head's forward as one op, which computes each token's loss and what the gradients need, a chunk at a time.

The number of chunks depends on the token count. A traced loop would be compiled again for each count, so the op is
opaque. Its few launches per chunk take far less time than the chunk's milliseconds on the GPU.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8pass._torch.losses import assert_on_device
from fp8pass.formats import ALIGNMENT, Matmul
from fp8pass.kernels import cross_entropy
from fp8pass.kernels.cross_entropy import GRADIENT_DTYPE, STATISTICS, Loss
from fp8pass.kernels.launch import ceil_div
from fp8pass.ops.library import define
from fp8pass.ops.matmul.dispatch import matmul
from fp8pass.ops.quantize import Quantized
from fp8pass.recipes import TENSOR

# A chunk holds about 2^28 logits, which are 0.5 GB in bf16. Under 2048 tokens, the input gradient's matmul has too few
# tiles to fill an H100 at a width of 2048.
CHUNK_TOKENS, CHUNK_LOGITS = 2048, 1 << 28
_WIDE = 4096
# Fast accumulation would err by more than 10% over a vocabulary of positive terms.
GRADIENT_MATMUL = Matmul(TENSOR, TENSOR, fast_accumulation=False)


def chunk_tokens(classes: int) -> int:
    return max(1, CHUNK_LOGITS // (classes * CHUNK_TOKENS)) * CHUNK_TOKENS


def _padded(size: int) -> int:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT


def _even_chunk(rows: int, classes: int, width: int) -> int:
    """Return a size near `chunk_tokens` that splits the rows evenly, as a short last chunk would leave the GPU idle.

    A wide model fills the GPU with half as many tokens, and that halves the head's peak of memory.
    """
    chunks = max(1, round(rows * (2 if width >= _WIDE else 1) / chunk_tokens(classes)))
    return _padded(max(1, ceil_div(rows, chunks)))


def _allocate(target: Tensor, weight_t: Tensor | None, by_class: bool, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    rows = target.shape[0]
    return (
        target.new_empty((rows, STATISTICS), dtype=torch.float32),
        target.new_empty((0,) if weight_t is None else (rows, weight_t.shape[0]), dtype=torch.bfloat16),
        target.new_empty((classes, _padded(rows)) if by_class else (0,), dtype=GRADIENT_DTYPE),
    )


def _check_targets(target: Tensor, loss: Loss) -> None:
    """As in F.cross_entropy, this raises on the CPU and is a device-side assertion on CUDA."""
    valid = (target.clamp(0, loss.classes - 1) == target) | (target == loss.ignore_index)
    message = f"a target is out of bounds: it is neither in [0, {loss.classes}) nor ignore_index ({loss.ignore_index})"
    assert_on_device(valid.all(), message)


def _run(
    statistics_of: Callable[..., None],
    cast: Callable[..., None],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    target: Tensor,
    weight_t: Tensor | None,
    by_class: bool,
    *options: Any,
    metrics: bool = False,
    labelled_first: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the statistics of `kernels.cross_entropy`, `G @ weight_t.T` and `G.T`, where G is the gradient's FP8 part.

    Args:
        x: (tokens, features), or the logits themselves if there is no `weight`.
        weight, bias: (at least `classes`, features) and its bias, in x's dtype.
        weight_t: The weight's FP8 transpose, (features, padded classes). Without it the product is left empty.
        by_class: Whether to keep `G.T`, which is otherwise left empty.
        options: The fields of a Loss.
        metrics: Whether to fill the statistics' columns from ENTROPY on.
        labelled_first: Says that the ignored tokens come last. They are then left out, at the cost of one wait.
    """
    loss, target = Loss(*options), target.contiguous()
    _check_targets(target, loss)
    statistics, product, transposed = _allocate(target, weight_t, by_class, loss.classes)
    rows, one = len(target), statistics.new_ones(())
    if labelled_first and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):  # a CUDA graph cannot wait
        rows = int((target != loss.ignore_index).sum())
        for unwritten in (statistics[rows:], product[rows:], transposed.view(torch.uint8)[..., _padded(rows) :]):
            unwritten.zero_()
    step = _even_chunk(rows, loss.classes, 0 if weight is None else weight.shape[1])
    if weight_t is not None:
        buffer = transposed.new_empty((min(step, rows), weight_t.shape[1]))
    for start in range(0, rows, step):
        chunk = slice(start, min(start + step, rows))
        with torch.autocast(x.device.type, enabled=False):
            logits = x[chunk] if weight is None else F.linear(x[chunk], weight, bias)
        logits = logits if logits.stride(1) == 1 else logits.contiguous()
        statistics_of(logits, target[chunk], statistics[chunk], loss, metrics=metrics)
        by_token = None if weight_t is None else buffer[: len(logits)]
        columns = transposed[:, start : start + _padded(len(logits))] if by_class else None
        if by_token is not None or columns is not None:
            cast(logits, target[chunk], statistics[chunk], by_token, columns, loss)
        del logits
        if by_token is not None and weight_t is not None:
            # The scales are applied later, as cuBLAS's row-wise kernel is slower.
            product[chunk] = matmul(Quantized(by_token, one), Quantized(weight_t, one), GRADIENT_MATMUL, product.dtype)
    return statistics, product, transposed


SOFTMAX_GRADIENT = define(
    "softmax_gradient(Tensor x, Tensor? weight, Tensor? bias, Tensor target, Tensor? weight_t, bool by_class, "
    "int classes, int ignore_index, float label_smoothing, float logit_scale, float softcap, "
    "*, bool metrics=False, bool labelled_first=False) -> (Tensor, Tensor, Tensor)",
    functools.partial(_run, cross_entropy.softmax_statistics_reference, cross_entropy.cast_softmax_reference),
    None,
    lambda x, weight, bias, target, weight_t, by_class, size, *_, **__: _allocate(target, weight_t, by_class, size),
    torch.Tag.needs_exact_strides,
    cuda=functools.partial(_run, cross_entropy.softmax_statistics, cross_entropy.cast_softmax),
)
