"""The two passes over a head's logits: one for the loss, and one that writes the loss's gradient in FP8.

A row of that gradient is `softmax - onehot`. Its -1 would set the row's scale and flush most other entries to zero, so
the target's entry is kept apart in fp32. The rest is written as e5m2, whose range of 2^31 holds a softmax's tail, and
is scaled so that its largest entry is exact.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8pass.formats import ALIGNMENT
from fp8pass.kernels._scaling import cast_reference, exp, tanh
from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.launch import EAGER, Runtime, ceil_div, next_power_of_two

GRADIENT_DTYPE = torch.float8_e5m2
_PEAK = 32768.0  # the largest power of two in e5m2
_LOWEST = -1e30  # stands for -inf as a running maximum, where -inf - -inf would be NaN
# On an H100, at 128,256 classes, these reach 85% and 81% of the data sheet's bandwidth.
_LANES, _STATISTICS_WARPS = 1024, 16
_TILE_ROWS, _TILE_COLUMNS, _CAST_WARPS = 64, 128, 4


class Loss(NamedTuple):
    """A cross-entropy over the first `classes` columns of `softcap * tanh(logit_scale * logits / softcap)`."""

    classes: int
    ignore_index: int = -100
    label_smoothing: float = 0.0
    logit_scale: float = 1.0
    softcap: float = 0.0  # 0 for none


# The columns of the statistics, of which each token has a row. Those of an ignored token are zero.
LOSS = 0
TARGET_GRAD = 1  # the gradient of the target's logit, before `logit_scale`
SCALE = 2  # the other logits' gradients are their FP8 values times this
TOP, GAIN, FLOOR = 3, 4, 5  # an FP8 value is (exp(logit - TOP) * GAIN - FLOOR) times the soft cap's slope
# The metrics that trainers log. They are zero unless they are asked for.
ENTROPY = 6
LOG_SUM_SQ_PROBS = 7  # the logarithm of the sum of the squared probabilities
MEAN_LOGIT = 8
IS_TOP1 = 9  # 1 if `argmax` would choose the target, and so not if an earlier class ties with it
STATISTICS = 10


def _capped_reference(logits: Tensor, loss: Loss) -> Tensor:
    scaled = logits[:, : loss.classes].float() * loss.logit_scale
    return loss.softcap * torch.tanh(scaled / loss.softcap) if loss.softcap else scaled


def _slope_reference(capped: Tensor, loss: Loss) -> Tensor | float:
    return 1 - (capped / loss.softcap) ** 2 if loss.softcap else 1.0


def _metrics_reference(z: Tensor, target: Tensor) -> list[Tensor]:
    probabilities = z.softmax(1)
    entropy = torch.special.entr(probabilities).sum(1)
    return [entropy, probabilities.square().sum(1).log(), z.mean(1), (z.argmax(1) == target).float()]


def softmax_statistics_reference(
    logits: Tensor, target: Tensor, out: Tensor, loss: Loss, *, metrics: bool = False
) -> None:
    z, smoothing, ignored = _capped_reference(logits, loss), loss.label_smoothing, target == loss.ignore_index
    index = target.masked_fill(ignored, 0)[:, None]
    hit, others = z.gather(1, index)[:, 0], z.scatter(1, index, -math.inf)
    top = others.amax(1).clamp(min=_LOWEST)
    peak = torch.maximum(top, hit)
    rest = (others - top[:, None]).exp().sum(1) * (top - peak).exp()
    total = rest + (hit - peak).exp()
    value = peak - hit + total.log()
    largest, uniform = (top - peak).exp() / total, smoothing / loss.classes
    if smoothing:
        value = value + smoothing * (hit - z.mean(1))
    bound = largest.clamp(min=uniform)
    gain, floor = (largest / bound, uniform / bound) if smoothing else (torch.ones_like(top), torch.zeros_like(top))
    at_top = (gain - floor) * _slope_reference(top, loss)
    stretch = _PEAK / ((at_top.view(torch.int32) & 0x7FFFFF) | 0x3F800000).view(torch.float32)
    target_grad = (smoothing - uniform - rest / total) * _slope_reference(hit, loss)
    columns = [value, target_grad, bound / stretch, top, gain * stretch, floor * stretch]
    columns += _metrics_reference(z, target) if metrics else [torch.zeros_like(top)] * (STATISTICS - ENTROPY)
    out.copy_(torch.stack(columns, 1).masked_fill(ignored[:, None], 0))


def cast_softmax_reference(
    logits: Tensor, target: Tensor, statistics: Tensor, by_token: Tensor | None, by_class: Tensor | None, loss: Loss
) -> None:
    z, ignored = _capped_reference(logits, loss), (target == loss.ignore_index)[:, None]
    top, gain, floor = statistics[:, TOP : FLOOR + 1, None].unbind(1)
    value = ((z - top).exp() * gain - floor) * _slope_reference(z, loss)
    value = value.scatter(1, target[:, None].masked_fill(ignored, 0), 0).masked_fill(ignored, 0)
    data = cast_reference(F.pad(value, (0, -loss.classes % ALIGNMENT, 0, -len(value) % ALIGNMENT)), GRADIENT_DTYPE)
    if by_token is not None:
        by_token.copy_(data[: len(value)])
    if by_class is not None:
        by_class.copy_(data[:, : loss.classes].t())


@jit
def _capped(z: tl.tensor, logit_scale: tl.tensor, softcap: tl.tensor, CAPPED: tl.constexpr) -> tl.tensor:
    z = z.to(tl.float32)
    return softcap * tanh(z * (logit_scale / softcap)) if CAPPED else z * logit_scale


@jit
def _times_slope(value: tl.tensor, capped: tl.tensor, softcap: tl.tensor, CAPPED: tl.constexpr) -> tl.tensor:
    if CAPPED:
        ratio = capped * (1 / softcap)
        value = value * (1 - ratio * ratio)
    return value


@jit
def fp8pass_softmax_statistics(
    logits: tl.tensor,
    target: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    classes: tl.tensor,
    ignore_index: tl.tensor,
    smoothing: tl.tensor,
    logit_scale: tl.tensor,
    softcap: tl.tensor,
    SMOOTHED: tl.constexpr,
    METRICS: tl.constexpr,
    CAPPED: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    label = tl.load(target + row)
    live = label != ignore_index
    # Each lane of 8 neighbouring logits keeps a maximum and a sum of its own, so the loop needs no barrier.
    offsets = tl.arange(0, LANES)[:, None] * 8 + tl.arange(0, 8)[None, :]
    tops, sums, plain = (
        tl.full((LANES,), -1e30, tl.float32),
        tl.zeros((LANES,), tl.float32),
        tl.zeros((LANES,), tl.float32),
    )
    # The sums of exp(z - top) * z and of exp(z - top)^2, and the largest logit of the classes before the target.
    weighted, squares = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
    earlier = tl.full((LANES,), float("-inf"), tl.float32)
    for start in range(0, tl.where(live, classes, 0), LANES * 8):
        column = start + offsets
        z = _capped(tl.load(logits + column, mask=column < width, other=0.0), logit_scale, softcap, CAPPED)
        if SMOOTHED or METRICS:
            plain += tl.sum(tl.where(column < classes, z, 0.0), 1)
        z = tl.where((column < classes) & (column != label.to(tl.int32)), z, float("-inf"))
        higher = tl.maximum(tops, tl.max(z, 1))
        shrink, terms = exp(tops - higher), exp(z - higher[:, None])
        sums = sums * shrink + tl.sum(terms, 1)
        if METRICS:
            weighted = weighted * shrink + tl.sum(terms * tl.maximum(z, -1e30), 1)
            squares = squares * (shrink * shrink) + tl.sum(terms * terms, 1)
            earlier = tl.maximum(earlier, tl.max(tl.where(column < label.to(tl.int32), z, float("-inf")), 1))
        tops = higher
    top = tl.max(tops, 0)
    hit = tl.load(logits + label, mask=(label >= 0) & (label < classes), other=float("nan"))
    hit = _capped(hit, logit_scale, softcap, CAPPED)
    peak = tl.maximum(top, hit)
    rest = tl.sum(sums * exp(tops - top), 0) * exp(top - peak)
    total = rest + exp(hit - peak)
    value = peak - hit + tl.log(total)
    bound, uniform = exp(top - peak) / total, smoothing / classes
    gain, floor = tl.full((), 1.0, tl.float32), tl.full((), 0.0, tl.float32)
    if SMOOTHED:
        value += smoothing * (hit - tl.sum(plain, 0) / classes)
        largest = bound
        bound = tl.where(largest < uniform, uniform, largest)
        gain, floor = largest / bound, uniform / bound
    # Dividing by the mantissa of the largest entry makes that entry a power of two.
    at_top = _times_slope(gain - floor, top, softcap, CAPPED).to(tl.int32, bitcast=True)
    stretch = 32768.0 / ((at_top & 0x7FFFFF) | 0x3F800000).to(tl.float32, bitcast=True)
    target_grad = _times_slope(smoothing - uniform - rest / total, hit, softcap, CAPPED)
    out += row * 10
    tl.store(out, tl.where(live, value, 0.0))
    tl.store(out + 1, tl.where(live, target_grad, 0.0))
    tl.store(out + 2, tl.where(live, bound / stretch, 0.0))
    tl.store(out + 3, tl.where(live, top, 0.0))
    tl.store(out + 4, tl.where(live, gain * stretch, 0.0))
    tl.store(out + 5, tl.where(live, floor * stretch, 0.0))
    if METRICS:
        share, target_share = exp(tops - peak) / total, exp(hit - peak) / total
        expected = tl.sum(weighted * share, 0) + target_share * tl.maximum(hit, -1e30)
        squared = tl.sum(squares * share * share, 0) + target_share * target_share
        tl.store(out + 6, tl.where(live, peak - expected + tl.log(total), 0.0))
        tl.store(out + 7, tl.where(live, tl.log(squared), 0.0))
        tl.store(out + 8, tl.where(live, tl.sum(plain, 0) / classes, 0.0))
        tl.store(out + 9, tl.where(live & (hit >= top) & (hit > tl.max(earlier, 0)), 1.0, 0.0))
    else:
        tl.store(out + 6 + tl.arange(0, 4), tl.zeros((4,), tl.float32))


@jit
def word_of(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    """Four values as the e5m2 bytes of one word.

    They are converted afresh. ptxas 12.8 fuses a conversion with the move that packs its result into a word, and any
    other reader of that result, such as a shift that takes a byte from it, then gets an undefined register.
    """
    return tl.inline_asm_elementwise(
        "{.reg .b16 low, high; cvt.rn.satfinite.e5m2x2.f32 low, $2, $1; cvt.rn.satfinite.e5m2x2.f32 high, $4, $3; "
        "mov.b32 $0, {low, high};}",
        "=r,f,f,f,f",
        [first, second, third, fourth],
        tl.uint32,
        is_pure=True,
        pack=1,
    )


@jit
def fp8pass_cast_softmax(
    logits: tl.tensor,
    target: tl.tensor,
    statistics: tl.tensor,
    by_token: tl.tensor,
    by_class: tl.tensor,
    twice_rows_and_one: tl.tensor,
    padded_rows: tl.tensor,
    padded_classes: tl.tensor,
    class_stride: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    classes: tl.tensor,
    ignore_index: tl.tensor,
    logit_scale: tl.tensor,
    softcap: tl.tensor,
    CAPPED: tl.constexpr,
    BY_TOKEN: tl.constexpr,
    BY_CLASS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    down = tl.cdiv(padded_rows, ROWS)
    quad = tl.program_id(0) % down * (ROWS // 4) + tl.arange(0, ROWS // 4)
    column = tl.program_id(0) // down * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    # Four tokens' bytes are packed into a word before the transpose. Given bytes to store in two layouts, Triton
    # transposes the logits instead, and computes every value twice.
    values = ()  # type: tuple
    for byte in tl.static_range(4):
        row = (4 * quad + byte).to(tl.int64)
        inside = row < twice_rows_and_one // 2
        label = tl.load(target + row, mask=inside, other=0)[:, None]
        top = tl.load(statistics + row * 10 + 3, mask=inside, other=0.0)[:, None]
        gain = tl.load(statistics + row * 10 + 4, mask=inside, other=0.0)[:, None]
        floor = tl.load(statistics + row * 10 + 5, mask=inside, other=0.0)[:, None]
        row, inside = row[:, None], inside[:, None]
        z = tl.load(logits + row * stride + column, mask=inside & (column < width), other=0.0)
        z = _capped(z, logit_scale, softcap, CAPPED)
        value = _times_slope(exp(z - top) * gain - floor, z, softcap, CAPPED)
        wanted = inside & (label != ignore_index) & (column < classes) & (column != label.to(tl.int32))
        value = tl.where(wanted, value, 0.0)
        values += (value,)
        if BY_TOKEN:
            data = value.to(tl.float8e5)
            tl.store(by_token + row * padded_classes + column, data, mask=inside & (column < padded_classes))
    if BY_CLASS:
        quad, words = quad[:, None], word_of(values[0], values[1], values[2], values[3])
        address = by_class.to(tl.pointer_type(tl.uint32)) + column.to(tl.int64) * (class_stride // 16 * 4) + quad
        tl.store(address, words, mask=(quad < padded_rows // 16 * 4) & (column < classes))


def _common_arguments(logits: Tensor, target: Tensor, loss: Loss) -> dict[str, Any]:
    return {
        "logits": logits,
        "target": target,
        "stride": logits.stride()[0],
        "width": logits.shape[1],
        "classes": loss.classes,
        "ignore_index": loss.ignore_index,
        "logit_scale": float(loss.logit_scale),
        "softcap": float(loss.softcap),
        "CAPPED": bool(loss.softcap),
    }


def softmax_statistics(
    logits: Tensor, target: Tensor, out: Tensor, loss: Loss, runtime: Runtime = EAGER, *, metrics: bool = False
) -> None:
    """Fill `out`, (tokens, STATISTICS) in fp32, from logits of (tokens, at least `classes`) with contiguous rows.

    Loads are 16 bytes wide only if the logits' width is a multiple of 16, which is why it may exceed `classes`.
    """
    lanes = min(_LANES, next_power_of_two(ceil_div(loss.classes, 8)))
    smoothing = {"smoothing": float(loss.label_smoothing), "SMOOTHED": bool(loss.label_smoothing)}
    arguments = {**_common_arguments(logits, target, loss), **smoothing, "out": out, "METRICS": metrics, "LANES": lanes}
    runtime.launch(fp8pass_softmax_statistics, logits.shape[0], ceil_div(lanes * _STATISTICS_WARPS, _LANES), arguments)


def cast_softmax(
    logits: Tensor,
    target: Tensor,
    statistics: Tensor,
    by_token: Tensor | None,
    by_class: Tensor | None,
    loss: Loss,
    runtime: Runtime = EAGER,
) -> None:
    """Write the gradient without its targets' entries, in one layout or in both.

    FP8 matmuls want the summed axis contiguous and a multiple of 16, so that axis is padded with zeros: `by_token` is
    (tokens, padded classes), for the input's gradient, and `by_class` is (classes, padded tokens), for the weight's.
    `by_class` may be a range of a wider matrix's columns.
    """
    rows = logits.shape[0]
    padded_rows, padded_classes = (ceil_div(size, ALIGNMENT) * ALIGNMENT for size in (rows, loss.classes))
    arguments = {
        **_common_arguments(logits, target, loss),
        "statistics": statistics,
        "by_token": by_class if by_token is None else by_token,
        "by_class": by_token if by_class is None else by_class,
        "twice_rows_and_one": 2 * rows + 1,  # never specialized: see transpose_cast._row_count
        "padded_rows": padded_rows,
        "padded_classes": padded_classes,
        "class_stride": 0 if by_class is None else by_class.stride()[0],
        "BY_TOKEN": by_token is not None,
        "BY_CLASS": by_class is not None,
        "ROWS": _TILE_ROWS,
        "COLUMNS": _TILE_COLUMNS,
    }
    grid = ceil_div(rows, _TILE_ROWS) * ceil_div(loss.classes, _TILE_COLUMNS)
    runtime.launch(fp8pass_cast_softmax, grid, _CAST_WARPS, arguments)
