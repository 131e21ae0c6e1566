"""A head and its cross-entropy: logits and loss in the model's precision, and both gradient matmuls in FP8.

With G the gradient of the logits, the input's gradient is `G @ W` and the weight's is `G.T @ X`. G is split into its
targets' entries, which stay in fp32 and cost a gather and a scatter, and the rest, which is FP8 data times a scale per
token. The incoming gradient only changes those scales, so the forward can already multiply the data by W. It keeps that
product and the transposed data, and never the logits.
"""

from __future__ import annotations

import math
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8pass._torch.distributed import is_dtensor
from fp8pass._torch.tensors import count_rows, size_hint, statically_known_true
from fp8pass.formats import ALIGNMENT
from fp8pass.kernels._scaling import cast_reference, scale_reference
from fp8pass.kernels.cross_entropy import ENTROPY, LOSS, SCALE, TARGET_GRAD, Loss
from fp8pass.ops import support
from fp8pass.ops.autograd import first_order_only
from fp8pass.ops.disabling import is_disabled
from fp8pass.ops.head.softmax_gradient import GRADIENT_MATMUL, SOFTMAX_GRADIENT
from fp8pass.ops.library import define, source_hash
from fp8pass.ops.matmul.dispatch import matmul
from fp8pass.ops.quantize import Quantized, transpose
from fp8pass.ops.support import MODEL_DTYPES
from fp8pass.recipes import TENSOR

REDUCTIONS = ("none", "mean", "sum")  # in the order of ATen's numbers for them
# Triton compiles a kernel again when an integer argument stops being a multiple of 16. The cast of x for the weight's
# gradient takes the token count divided by 16, so with these multiples one compiled version serves every batch.
_TOKEN_MULTIPLE = 16 * ALIGNMENT
# On SmolLM2, rounding the rows of targets above this probability removes nine tenths of the bias of exact rows. The
# weight's rounding then puts an error of 2.4% on a token's gradient, against 1.3% with none rounded and 3.0% with all.
_LIKELY = 1 / 64


def _padded(tensor: Tensor, axis: int) -> Tensor:
    missing = -int(tensor.shape[axis]) % ALIGNMENT
    return F.pad(tensor, (0, 0) * (tensor.dim() - 1 - axis) + (0, missing)) if missing else tensor


def _transposed(matrix: Tensor, factor: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the FP8 data of `(matrix * factor).T` and its one scale. `factor` is a column."""
    amax = torch.linalg.vector_norm(matrix, math.inf, 1, keepdim=True).float()  # unlike abs(), this makes no copy
    scale = scale_reference((amax if factor is None else amax * factor.abs()).amax(), TENSOR.format.dtype)
    if factor is None:
        return transpose([matrix], scale.reciprocal(), TENSOR), scale
    # A row of zeros does not affect the scale, so dividing its factor by that scale could overflow.
    return transpose([matrix], factor.masked_fill(amax == 0, 0) / scale, TENSOR), scale


def _sum_over_tokens(
    by_class: Tensor, scale: Tensor, target_grad: Tensor, target: Tensor, x: Tensor, dtype: torch.dtype
) -> Tensor:
    """Return `G.T @ x`, where G is `by_class.T * scale` plus `target_grad` at each token's target.

    A frequent class collects thousands of terms, of which bf16 would drop all but the first few hundred. So they are
    added up in fp32, in the row of the class's first token, and reach the result once.
    """
    x_t, x_scale = _transposed(x, scale)
    result = matmul(Quantized(by_class, torch.ones_like(x_scale)), Quantized(x_t, x_scale), GRADIENT_MATMUL, dtype)
    tokens = torch.arange(target.shape[0], device=x.device)
    first = target.new_zeros(result.shape[0]).scatter_reduce(0, target, tokens, "amin", include_self=False)[target]
    sums = target_grad.new_zeros(x.shape).index_add(0, first, target_grad * x)
    return result.index_put_((target,), (result[target] + sums[first]).to(dtype))


def _target_rows(weight: Tensor, scale: Tensor, target: Tensor, losses: Tensor) -> Tensor:
    """Return each target's row of the weight, rounded as it is where that class is not the target.

    Over many tokens a class's two terms in the gradient cancel, and its rounding error must cancel with them. Exact
    rows would leave a bias that no batch size removes. An unlikely target adds little to that bias and much to
    the gradient, so it keeps its exact row.
    """
    exact = weight[target].float()
    rounded = cast_reference(exact * scale.reciprocal(), TENSOR.format.dtype).float() * scale
    return torch.where(losses[:, None] < -math.log(_LIKELY), rounded, exact)


class _LinearCrossEntropy(torch.autograd.Function):
    """Returns each token's loss, and its metrics or None. `x` is (tokens, features), with features a multiple of 16."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        logits: Tensor | None,
        dtype: torch.dtype,
        loss: Loss,
        training: bool,
        metrics: bool,
        labelled_first: bool,
    ) -> tuple[Tensor, Tensor | None]:
        needs_x, needs_weight, needs_bias = (training and needed for needed in ctx.needs_input_grad[:3])
        weight_t, weight_scale = _transposed(weight) if needs_x else (None, None)
        operands: tuple[Tensor | None, ...] = (logits, None, None)
        if logits is None:  # cuBLAS's fast kernels want aligned rows of logits, and so do ours
            operands = (x.to(dtype), _padded(weight.to(dtype), 0), None if bias is None else _padded(bias.to(dtype), 0))
        statistics, product, by_class = SOFTMAX_GRADIENT(
            *operands,
            target,
            weight_t,
            needs_weight or needs_bias,
            *loss,
            metrics=metrics,
            labelled_first=labelled_first,
        )
        ctx.loss = loss
        ctx.save_for_backward(x, weight, bias, target, statistics, product, by_class, weight_scale)
        measured = statistics[:, ENTROPY:] if metrics else None
        if measured is not None:
            ctx.mark_non_differentiable(measured)
        return statistics[:, LOSS].clone(), measured

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Any, ...]:
        x, weight, bias, target, statistics, product, by_class, weight_scale = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        ignored = target == ctx.loss.ignore_index
        target = target.masked_fill(ignored, 0)
        grad = (grad * ctx.loss.logit_scale).masked_fill(ignored, 0)  # the gradient of a mean over no tokens is inf
        scale, target_grad = ((statistics[:, column] * grad)[:, None] for column in (SCALE, TARGET_GRAD))
        d_x = d_weight = d_bias = None
        with torch.autocast(x.device.type, enabled=False):
            if needs_x:
                rows = _target_rows(weight, weight_scale, target, statistics[:, LOSS])
                d_x = (product * weight_scale.view(1, 1) * scale + target_grad * rows).to(x.dtype)
            if needs_weight:
                d_weight = _sum_over_tokens(by_class, scale, target_grad, target, x, weight.dtype)
            if needs_bias:
                ones = target_grad.new_ones((x.shape[0], ALIGNMENT))
                d_bias = _sum_over_tokens(by_class, scale, target_grad, target, ones, torch.float32)[:, 0].to(
                    bias.dtype
                )
        return d_x, d_weight, d_bias, *[None] * 7


def losses_and_metrics(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, dtype: torch.dtype, loss: Loss
) -> tuple[Tensor, Tensor]:
    """Return each token's loss, and its statistics from ENTROPY on, which have no gradient. This is for eager code.

    Args:
        x: (tokens, features), with at least one token.
        weight, bias: (classes, features) and (classes,), on a device that has FP8.
        target: (tokens,).
        dtype: That of the logits.
    """
    count, training = len(x), torch.is_grad_enabled()
    trains_head = training and any(tensor is not None and tensor.requires_grad for tensor in (weight, bias))
    if trains_head and (missing := -count % _TOKEN_MULTIPLE):
        x, target = F.pad(x, (0, 0, 0, missing)), F.pad(target, (0, missing), value=loss.ignore_index)
    with torch.autocast(x.device.type, enabled=False):
        operands = (_padded(x, 1), _padded(weight, 1), bias, target, None)
        losses, metrics = _LinearCrossEntropy.apply(*operands, dtype, loss, training, True, False)
    return losses[:count], metrics[:count]


def why_no_fp8_gradients(x: Tensor, dtype: torch.dtype, device: support.Device) -> str | None:
    """Return why the op would run as a plain linear and a plain cross-entropy, if it would."""
    if dtype not in MODEL_DTYPES:
        return f"its logits are {dtype}; only bfloat16, float16 and float32 are converted"
    if size_hint(count_rows(x)) is None:
        return "its token count depends on the data"
    return "its input is empty" if statically_known_true(x.numel() == 0) else device.why_no_fp8


def _plain_losses(logits: Tensor, target: Tensor, loss: Loss, reduction: str = "none") -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) * loss.logit_scale
    logits = loss.softcap * torch.tanh(logits / loss.softcap) if loss.softcap else logits
    return F.cross_entropy(
        logits, target, ignore_index=loss.ignore_index, reduction=reduction, label_smoothing=loss.label_smoothing
    )


def _fp8_losses(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    logits: Tensor | None,
    dtype: torch.dtype,
    loss: Loss,
) -> Tensor:
    """Return each token's loss. Unless the logits are given, the ignored tokens move to the end to be skipped there.

    Moving them, rather than dropping them, keeps every shape in a compiled graph independent of the labels.
    """
    options = (dtype, loss, torch.is_grad_enabled(), False, logits is None)
    if logits is not None:
        return _LinearCrossEntropy.apply(x, weight, bias, target, logits, *options)[0]
    count, labelled = x.shape[0], target != loss.ignore_index
    labelled_so_far = labelled.cumsum(0)
    ignored_so_far = torch.arange(1, count + 1, device=x.device) - labelled_so_far
    place = torch.where(labelled, labelled_so_far - 1, count - ignored_so_far)
    x, target = (tensor.new_zeros(tensor.shape).index_copy(0, place, tensor) for tensor in (x, target))
    return _LinearCrossEntropy.apply(x, weight, bias, target, None, *options)[0].index_select(0, place)


def _linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    logits: Tensor | None,
    rows: Tensor | None,
    dtype: torch.dtype,
    reduction: str,
    classes: int,
    ignore_index: int,
    label_smoothing: float,
    logit_scale: float,
    softcap: float,
    source: str,
) -> Tensor:
    """Return the loss in fp32, for logits `F.linear(x, weight, bias)` in `dtype`.

    Args:
        x: (..., features).
        weight: (at least `classes`, features). A padded vocabulary's extra rows take no part.
        target: One class for each of x's rows, or for each entry of `rows`.
        logits: The logits, if the caller computes them anyway. No gradient flows into them.
        rows: The distinct numbers of the rows of x that have a target, as after a shift by one token.
        source: Puts this package's code in the key of torch's compile caches.
    """
    loss, count = Loss(classes, ignore_index, label_smoothing, logit_scale, softcap), count_rows(x)
    labels = target.reshape(-1).long()
    if rows is not None:
        rows = rows.reshape(-1)
        labels = labels.new_full((count,), ignore_index).index_put((rows,), labels)
    if classes < weight.shape[0]:
        weight, bias = weight[:classes], None if bias is None else bias[:classes]
    x = x.reshape(count, x.shape[-1])
    with torch.autocast(x.device.type, enabled=False):
        if why_no_fp8_gradients(x, dtype, support.describe(x.device)):
            plain = F.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
            losses = _plain_losses(plain, labels, loss)
        else:
            given = None if logits is None else logits.detach().reshape(count, logits.shape[-1])
            losses = _fp8_losses(_padded(x, 1), _padded(weight, 1), bias, labels, given, dtype, loss)
    if reduction == "none":
        return (losses if rows is None else losses[rows]).view(target.shape)
    return losses.sum() if reduction == "sum" else losses.sum() / (labels != ignore_index).sum()


LINEAR_CROSS_ENTROPY = define(
    "linear_cross_entropy(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? logits, Tensor? rows, "
    "ScalarType dtype, str reduction, int classes, int ignore_index, float label_smoothing, float logit_scale, "
    "float softcap, str source) -> Tensor",
    _linear_cross_entropy,
)


@torch.compiler.assume_constant_result
def _source() -> str:
    return source_hash()


def _check_tensors(x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None) -> None:
    for name, tensor in (("x", x), ("weight", weight), ("target", target), ("bias", x if bias is None else bias)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not a {type(tensor).__name__}")
        if is_dtensor(tensor):
            raise TypeError(f"{name} is a DTensor; pass its full_tensor(), or use F.cross_entropy with loss_parallel")
        if tensor.device != x.device:
            raise ValueError(f"{name} is on {tensor.device} and x is on {x.device}; move them to one device")
    if weight.dim() != 2 or x.dim() == 0 or x.shape[-1] != weight.shape[1] or weight.shape[0] == 0:
        raise ValueError(
            f"x must be (..., features) and weight (classes, features), not {tuple(x.shape)} and {tuple(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have one value per class, ({weight.shape[0]},), not {tuple(bias.shape)}")
    if target.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"target must hold class numbers as int64 or int32, not {target.dtype}")
    if target.shape != x.shape[:-1]:
        raise ValueError(f"target must have one class per token, {tuple(x.shape[:-1])}, not {tuple(target.shape)}")


def _logits_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    if torch.is_autocast_enabled(x.device.type) and x.dtype in MODEL_DTYPES and weight.dtype in MODEL_DTYPES:
        return torch.get_autocast_dtype(x.device.type)
    if x.dtype != weight.dtype or not x.is_floating_point():
        raise TypeError(f"x is {x.dtype} and weight is {weight.dtype}; give them one floating dtype, or use autocast")
    return x.dtype


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """Return `F.cross_entropy(F.linear(x, weight, bias).float(), target)`, with both gradient matmuls in FP8.

    The logits are computed in the model's precision, a chunk of tokens at a time, and are never kept. It runs eagerly
    or compiled. On a GPU without FP8, and under `disabled()`, it is the plain expression.

    Args:
        x: The hidden states, (..., features).
        weight: The head's weight, (classes, features). It may be frozen, or tied to an embedding.
        target: The class of each token, with x's shape less its last axis. It is not shifted.
        bias: The head's bias, (classes,).
        ignore_index, reduction, label_smoothing: As for F.cross_entropy.
        logit_scale: Multiplies the logits, as one over a temperature does.
        softcap: Replaces the scaled logits by `softcap * tanh(logits / softcap)`.
    """
    _check_tensors(x, weight, target, bias)
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction={reduction!r} is not an option; choose 'mean', 'sum' or 'none'")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")
    if not -math.inf < logit_scale < math.inf:
        raise ValueError(f"logit_scale must be finite, not {logit_scale}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be a finite number above zero, or None for no cap, not {softcap}")
    loss = Loss(weight.shape[0], ignore_index, label_smoothing, logit_scale, softcap or 0.0)
    if x.is_meta or (torch.is_grad_enabled() and is_disabled()):  # without gradients the op uses no FP8
        logits = F.linear(x, weight, bias).reshape(-1, weight.shape[0])
        result = _plain_losses(logits, target.reshape(-1).long(), loss, reduction)
        return result.view(target.shape) if reduction == "none" else result
    dtype = _logits_dtype(x, weight)
    return LINEAR_CROSS_ENTROPY(x, weight, bias, target, None, None, dtype, reduction, *loss, _source())
