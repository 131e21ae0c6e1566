"""The predicted time of a group of linears, in FP8 and in the model's precision.

Nothing is timed at run time: a prediction depends on the card's model and the shapes alone, so every rank and every
run decides alike. The constants are fitted to H100 and H200 runs of bench/, with a host of middling speed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from fp8pass.cost.cards import Rates
from fp8pass.formats import ALIGNMENT, PER_TENSOR
from fp8pass.kernels.experts.wgrad import HEIGHT
from fp8pass.recipes import Recipe

# Times bf16's. Ampere's int8 tensor cores are faster than this says, which errs on the side of leaving layers alone.
RATES = {"fp8": 1.85, "fp8_block": 1.55, "int8": 1.65}
GROUPED_RATE, GROUPED_SHARE = 1.75, 0.82  # times the grouped bf16 matmul's, and that one's share of the dense rate
EXPERT_LAYER_RATE = 2.15  # the same for the matmuls of a whole expert layer
_ROUTING_BYTES = 8  # for each value of a pair, to gather it and to add it to its token in a bf16 forward
BANDWIDTH_SHARE = 0.8  # of the data sheet's, for a quantize kernel
# A matmul that sums over this many terms reaches half the rate, as the rest goes on its prologue and epilogue.
HALF_RATE_K, HALF_RATE_K_FP8 = 140, 300
# Quantizing an activation reads two bytes and writes one, unless it fuses with its producer. About half do.
_QUANTIZE_BYTES = 1.5
KERNEL_SECONDS = 3e-6  # the GPU's time for a kernel that does next to nothing
# The host's time per launch. A step that the host cannot feed gains nothing from faster kernels. Beside an H100, `mm`
# took 16 µs and `_scaled_mm` 20; a kernel of ours took 8, and about as much again for its allocations and views.
LAUNCH_SECONDS, MATMUL_LAUNCH_SECONDS, FP8_MATMUL_LAUNCH_SECONDS = 15e-6, 15e-6, 20e-6
# The host's other time in training: once a step, which starts a backward pass and an optimizer; for each call of a
# compiled graph, both ways; and for the attention, norms and activations that go with a group of linears.
# With these, Qwen3-1.7B's blocks keep the GPU busy from 3,340 tokens. Its job's measured host time in FP8 and step
# time in bf16 (`bench.jobs qwen3-1.7b-4k`: 83 and 102 ms at 4,096 tokens) meet at about 3,300.
_STEP_SECONDS, _GRAPH_SECONDS, _GROUP_SECONDS = 2.5e-3, 3e-4, 2e-4
# The bytes that the GPU's other work is worth per value that enters or leaves a linear: 18 to 28 in the benchmarks.
_OTHER_BYTES = 16
_BATCHED = 0.5  # launches for a group's weights, when a block's four groups share two
_MARGIN = 1.05
_MOST_TOKENS = 1 << 20


class Work(NamedTuple):
    """Linears that read one tensor."""

    inputs: int
    outputs: tuple[int, ...]
    grad_input: bool
    grad_weight: bool
    recipe: Recipe
    experts: int | None = None  # for a stack of experts, which share the tokens out
    # For both stacks of an expert layer: the experts of each token, or 0 if the routing is not part of the layer.
    chosen: int | None = None
    stored_bits: int | None = None  # of a weight that is expanded to FP8, and is otherwise dequantized for each matmul

    @property
    def rows_per_token(self) -> int:
        """A routed layer's sizes and thresholds count pairs of a token and an expert."""
        return self.chosen or 1


class _Clock:
    def __init__(self, card: Rates, rate: float) -> None:
        self.card, self.rate, self.gpu, self.host = card, rate, 0.0, 0.0

    def matmul(self, rows: int, k: int, columns: int, fp8: bool, groups: int = 1) -> None:
        rate = self.card.flops * (self.rate if fp8 else 1)
        arithmetic = 2 * rows * columns * (k + (HALF_RATE_K_FP8 if fp8 else HALF_RATE_K)) / rate
        traffic = ((rows + columns) * k * (1 if fp8 else 2) + 2 * rows * columns) / self.card.bandwidth
        self.gpu += groups * max(arithmetic, traffic) + KERNEL_SECONDS
        self.host += FP8_MATMUL_LAUNCH_SECONDS if fp8 else MATMUL_LAUNCH_SECONDS

    def kernels(self, launches: float, traffic: float) -> None:
        self.gpu += traffic / (self.card.bandwidth * BANDWIDTH_SHARE) + launches * KERNEL_SECONDS
        self.host += launches * LAUNCH_SECONDS


def _time_experts(card: Rates, work: Work, experts: int, tokens: int, fp8: bool) -> _Clock:
    """Every expert's weight is cast twice a step however few tokens it gets, which is why small experts lose."""
    clock = _Clock(card._replace(flops=card.flops * GROUPED_SHARE), GROUPED_RATE)
    inputs, (outputs,) = work.inputs, work.outputs
    rows, weights = tokens // experts + HEIGHT // 2, 3 * experts * inputs * outputs  # the last tile is half empty
    fp8_input = fp8 and work.grad_input and work.recipe.grad_input is not None
    fp8_weight = fp8 and work.grad_weight and work.recipe.grad_weight is not None
    clock.matmul(rows, inputs, outputs, fp8, experts)
    if work.grad_input:
        clock.matmul(rows, outputs, inputs, fp8_input, experts)
    if work.grad_weight:
        clock.matmul(outputs, rows, inputs, fp8_weight, experts)
    if fp8:
        clock.kernels(2, weights + 2 * _QUANTIZE_BYTES * tokens * inputs)  # a gather of tokens is not fused
    if fp8_input or fp8_weight:
        clock.kernels(1, 2 * _QUANTIZE_BYTES * tokens * outputs)
    if fp8_input:
        clock.kernels(4, weights)
    if fp8_weight:
        clock.kernels(3, experts * rows * (2 * outputs + 3 * inputs))
    return clock


def _time_expert_layer(card: Rates, work: Work, experts: int, pairs: int, fp8: bool) -> _Clock:
    """A pair is a token with one of its experts. In bf16, passes of their own gather it and add it up."""
    clock = _Clock(card._replace(flops=card.flops * GROUPED_SHARE), EXPERT_LAYER_RATE)
    width, (both, outputs) = work.inputs, work.outputs
    rows, fp8_weight = pairs // experts + HEIGHT // 2, fp8 and work.recipe.grad_weight is not None
    backward, shapes = work.grad_input or work.grad_weight, ((width, both), (both // 2, outputs))
    for k, columns in shapes:
        clock.matmul(rows, k, columns, fp8, experts)
        if backward:
            clock.matmul(rows, columns, k, fp8, experts)
        if work.grad_weight:
            clock.matmul(columns, rows, k, fp8_weight, experts)
    if not fp8:
        clock.kernels(1 + backward, pairs * both * (3 + 5 * backward))
        if work.chosen:
            clock.kernels(8 + 4 * backward, pairs * width * (_ROUTING_BYTES + 2 * _ROUTING_BYTES * backward))
        return clock
    weights, by_token = experts * sum(k * columns for k, columns in shapes), 5 * pairs * width / work.rows_per_token
    clock.kernels(7, 3 * weights + by_token + pairs * (2.5 * both + 2 * outputs))
    if backward:
        clock.kernels(8, 3 * weights + by_token + pairs * (4 * both + 2 * width))
    if work.grad_weight:
        clock.kernels(8, experts * rows * (width + outputs + 3 * both) * (1 if fp8_weight else 3))
    return clock


def _time(card: Rates, work: Work, tokens: int, fp8: bool) -> _Clock:
    if work.experts and work.chosen is not None:
        return _time_expert_layer(card, work, work.experts, tokens, fp8)
    if work.experts:
        return _time_experts(card, work, work.experts, tokens, fp8)
    recipe = work.recipe
    clock = _Clock(card, RATES[recipe.forward.kernel or "fp8"])
    inputs, outputs, count = work.inputs, sum(work.outputs), len(work.outputs)
    fp8_input = fp8 and work.grad_input and recipe.grad_input is not None
    fp8_weight = fp8 and work.grad_weight and recipe.grad_weight is not None
    one_pass = all(cast.block != PER_TENSOR for cast in recipe.forward.casts[:1])
    quantize_bytes = _QUANTIZE_BYTES if one_pass else 3 * _QUANTIZE_BYTES
    weight_launches = _BATCHED if recipe.reuses_rows else count
    weight_bytes = 3.0 * inputs * outputs
    if work.stored_bits:  # the groups' scales are worth about one more bit
        weight_launches = 1 + _BATCHED / 2 if fp8 else count
        weight_bytes = ((work.stored_bits + 1) / 8 + (1 if fp8 else 2)) * inputs * outputs
        if not fp8:
            clock.kernels(weight_launches * (1 + work.grad_input), weight_bytes * (1 + work.grad_input))
    if fp8:
        clock.kernels(1 + weight_launches, weight_bytes + quantize_bytes * tokens * inputs)
        if any(width % ALIGNMENT for width in (inputs, *work.outputs)):  # padding copies every operand, both ways
            clock.kernels(3 * count, 4 * (1 + work.grad_input) * (inputs * outputs + tokens * (inputs + outputs)))
    for width in work.outputs:
        clock.matmul(tokens, inputs, width, fp8)
        if work.grad_input and not fp8_input:
            clock.matmul(tokens, width, inputs, False)
        if work.grad_weight and not fp8_weight:
            clock.matmul(width, tokens, inputs, False)
    if fp8_input or fp8_weight:
        clock.kernels(1, quantize_bytes * tokens * outputs)
    if fp8_input:
        clock.kernels(weight_launches + (not recipe.reuses_rows), weight_bytes)
        clock.matmul(tokens, outputs, inputs, True)
    if fp8_weight:
        afresh = not recipe.reuses_rows  # both operands are read for their scales, and again for the cast
        clock.kernels(2 + afresh, tokens * ((2 + 3 * afresh) * outputs + (3 + 2 * afresh) * inputs))
        clock.matmul(outputs, tokens, inputs, True)
    return clock


def speedup(card: Rates, work: Work, tokens: int) -> float:
    """Return bf16's GPU time divided by FP8's. The host's launch time is judged apart, in `keeps_gpu_busy`."""
    return _time(card, work, tokens, fp8=False).gpu / _time(card, work, tokens, fp8=True).gpu


@functools.cache
def break_even(card: Rates, work: Work) -> int | None:
    """The token count from which FP8 wins by a margin, or None if it never does."""
    tokens, found = _MOST_TOKENS, None
    while tokens >= 16 and speedup(card, work, tokens) >= _MARGIN:
        found = tokens
        tokens = tokens * 7 // 8
    return found


def keeps_gpu_busy(card: Rates, works: Sequence[Work], step_share: float = 1.0) -> int:
    """Return the token count from which a graph's groups take the GPU longer in bf16 than they take the host in FP8.

    Below it the host sets the pace, and FP8's extra launches can only slow the step. A graph that is `step_share` of
    the model pays that share of what the host spends once a step.
    """
    host, gpu = _GRAPH_SECONDS + step_share * _STEP_SECONDS, 0.0
    for work in works:
        host += _GROUP_SECONDS + _time(card, work, 1, fp8=break_even(card, work) is not None).host
        rows = _MOST_TOKENS * work.rows_per_token
        gpu += _time(card, work, rows, fp8=False).gpu
        gpu += _OTHER_BYTES * rows * (work.inputs + sum(work.outputs)) / card.bandwidth
    return math.ceil(_MARGIN * _MOST_TOKENS * host / gpu)
