"""The predicted time of attention's forward, in bf16 and in low precision."""

from __future__ import annotations

import functools
from typing import NamedTuple

from fp8pass.cost.cards import Rates
from fp8pass.cost.linears import BANDWIDTH_SHARE, KERNEL_SECONDS

# Fitted to bench/results/attention.jsonl. A logit takes as long as 4 * (head size + this) FLOPs of a matmul.
_SOFTMAX, _SOFTMAX_FP8, _FP8_RATE = 35, 45, 1.9
# Loading a block of queries and storing its result take as long as this many more keys.
_START, _START_FP8 = 128, 900
_CAST_BYTES = 6  # for each value of the keys: they and the values are read in two bytes and written in one
_LEAST_GAIN = 1.05
HOST_SECONDS = 2e-4  # for the op, its three launches and its allocations; the GPU must be busy for as long
_MOST_TOKENS, _STEP = 1 << 20, 128
# Compute capabilities whose tensor cores work apart from the warps, as Hopper's do, and that have no kernel of their
# own. The plain kernel leaves such cores idle during its softmax, and on an H100 it is slower than cuDNN in bf16.
SLOWER_ON = (10, 11)


class AttentionWork(NamedTuple):
    heads: int  # in the whole batch
    key_heads: int
    width: int
    causal: bool


def seconds(card: Rates, work: AttentionWork, queries: int, keys: int, fp8: bool) -> float:
    seen = min(queries, keys) / 2 if work.causal else keys
    if not fp8:
        return 4 * work.heads * queries * (seen + _START) * (work.width + _SOFTMAX) / card.flops + KERNEL_SECONDS
    arithmetic = 4 * work.heads * queries * (seen + _START_FP8) * (work.width + _SOFTMAX_FP8) / (card.flops * _FP8_RATE)
    casts = work.key_heads * keys * work.width * _CAST_BYTES / (card.bandwidth * BANDWIDTH_SHARE)
    return arithmetic + casts + 3 * KERNEL_SECONDS


def speedup(card: Rates, work: AttentionWork, queries: int, keys: int) -> float:
    """Return cuDNN's GPU time in bf16 divided by ours, casts included."""
    return seconds(card, work, queries, keys, fp8=False) / seconds(card, work, queries, keys, fp8=True)


@functools.cache
def break_even(card: Rates, work: AttentionWork) -> int | None:
    """Return the number of queries and of keys from which low precision pays, or None if it never does."""

    def pays(tokens: int) -> bool:
        hides_host = seconds(card, work, tokens, tokens, fp8=False) >= HOST_SECONDS
        return hides_host and speedup(card, work, tokens, tokens) >= _LEAST_GAIN

    return next(filter(pays, range(_STEP, _MOST_TOKENS, _STEP)), None)
