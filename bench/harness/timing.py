"""Timers, whose results are in seconds, and the spread of their samples."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch

from bench.harness import sharing

ALWAYS_CLEAR = 0.05  # a spread this small hides no difference that matters
T = TypeVar("T")


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def time_host(fn: Callable[[], object]) -> float:
    """Wall time of one call, without waiting for the GPU."""
    start = time.perf_counter()
    fn()
    return time.perf_counter() - start


def time_steps(step: Callable[[], object], steps: int) -> float:
    """Wall time per step of `steps` steps in a row, from an idle GPU to an idle GPU."""

    def run() -> None:
        for _ in range(steps):
            step()
        synchronize()

    synchronize()
    with no_garbage_collection():
        return time_host(run) / steps


def time_launches(step: Callable[[], object], samples: int = 3) -> float:
    """The host's time for a step that it starts on an idle GPU. A step no longer than this is bound by the host."""

    def sample() -> float:
        synchronize()
        return time_host(step)

    with no_garbage_collection():
        return statistics.median(sample() for _ in range(samples))


def interleave(timers: Mapping[str, Callable[[], float | None]], rounds: int) -> dict[str, list[float]]:
    """Calls every timer once a round, starting from a different one each time. None is not a sample."""
    names = list(timers)
    samples: dict[str, list[float]] = {name: [] for name in names}
    with sharing.alone():
        for first in range(rounds):
            for turn in range(len(names)):
                name = names[(first + turn) % len(names)]
                if (seconds := timers[name]()) is not None:
                    samples[name].append(seconds)
    return samples


def spread(samples: Sequence[float]) -> float:
    """The interquartile range as a share of the median."""
    if len(samples) < 2:
        return 0.0
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return (high - low) / median


def is_clear(speedup: float, *spreads: float) -> bool:
    """Whether a result stands out from its rounds' spread. One that does not is not published."""
    return max(spreads) <= max(ALWAYS_CLEAR, abs(speedup - 1) / 2)


def as_cuda_graph(call: Callable[[], T]) -> Callable[[], T]:
    """Captures a call that has run before, and returns a function that replays it."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = call()

    def replay(owner: object = call) -> T:  # The graph reads weights that only `call` keeps alive.
        graph.replay()
        return result

    return replay
