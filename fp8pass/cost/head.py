"""The predicted time of a head with its cross-entropy, with FP8 gradients and without."""

from __future__ import annotations

import functools
from typing import NamedTuple

from fp8pass.cost.cards import Rates
from fp8pass.cost.linears import BANDWIDTH_SHARE, HALF_RATE_K, HALF_RATE_K_FP8

# The rate of an FP8 matmul without fast accumulation, as a multiple of bf16's.
_FP8_RATE = 1.7
# Finding the weight's scale reads two bytes a value, and the cast reads two and writes one.
_WEIGHT_BYTES = 5
# Per value of the input: rescaling its gradient, and for the weight's gradient its cast and the targets' fp32 sums.
_GRAD_INPUT_BYTES, _GRAD_WEIGHT_BYTES = 10, 35
_LEAST_SAVING = 3e-4  # seconds of the GPU's time; the prediction is no finer than this
# The time that a slow host needs to launch the op's forward and backward. A head that is quicker than this in bf16
# would wait for the host. At 8,192 tokens, GPT-2's took 5.4 ms against bf16's 4.6 on such a host, and 3.5 on a
# faster one.
_HOST_SECONDS = 5.5e-3
# An estimate of the GPU's idle time under TRL's head, which waits for it twice in each direction.
_TRL_IDLE_SECONDS = 1e-3
_MOST_TOKENS = 1 << 20


class HeadWork(NamedTuple):
    features: int
    classes: int
    grad_input: bool
    grad_weight: bool
    replaces_trl: bool = False  # compare with TRL's eager head, which computes the logits again in its backward


def _seconds(card: Rates, work: HeadWork, tokens: int, fp8: bool) -> float:
    features, classes, grad_input, grad_weight, replaces_trl = work

    def matmul(rows: int, k: int, columns: int, fp8: bool) -> float:
        arithmetic = 2 * rows * columns * (k + (HALF_RATE_K_FP8 if fp8 else HALF_RATE_K))
        traffic = (rows + columns) * k * (1 if fp8 else 2) + 2 * rows * columns
        return max(arithmetic / (card.flops * (_FP8_RATE if fp8 else 1)), traffic / card.bandwidth)

    seconds = matmul(tokens, features, classes, False)
    seconds += grad_input * matmul(tokens, classes, features, fp8) + grad_weight * matmul(
        classes, tokens, features, fp8
    )
    traffic = tokens * classes * (4 + (grad_input + grad_weight if fp8 else 2))  # two reads of the logits, and G
    if fp8:
        traffic += tokens * features * (grad_input * _GRAD_INPUT_BYTES + grad_weight * _GRAD_WEIGHT_BYTES)
        traffic += classes * features * grad_input * _WEIGHT_BYTES
    elif replaces_trl:
        seconds += matmul(tokens, features, classes, False) + _TRL_IDLE_SECONDS
    return seconds + traffic / (card.bandwidth * BANDWIDTH_SHARE)


def speedup(card: Rates, work: HeadWork, tokens: int) -> float:
    """Return the GPU's time for head and loss, forward and backward, in bf16 divided by ours."""
    return _seconds(card, work, tokens, fp8=False) / _seconds(card, work, tokens, fp8=True)


@functools.cache
def break_even(card: Rates, work: HeadWork) -> int | None:
    """Return the token count from which the GPU saves time and the host keeps up with it, or None if there is none."""

    def gains(tokens: int) -> bool:
        plain = _seconds(card, work, tokens, fp8=False)
        hides_host = work.replaces_trl or plain >= _HOST_SECONDS  # TRL's head launches more kernels than ours
        return hides_host and plain - _seconds(card, work, tokens, fp8=True) >= _LEAST_SAVING

    tokens, found = _MOST_TOKENS, None
    while tokens >= 16 and gains(tokens):
        found = tokens
        tokens = tokens * 7 // 8
    return 0 if found and work.replaces_trl and tokens < 16 else found
