"""The only timer. Every result is in seconds."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from bench.harness import sharing

L2_FLUSH_BYTES = 256 << 20  # four times the L2 of an H200
GPU_CYCLES_PER_SECOND = 2e9


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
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
    with _no_garbage_collection():
        return time_host(run) / steps


def time_launches(step: Callable[[], object], samples: int = 3) -> float:
    """The host's time for a step that it starts on an idle GPU. A step no longer than this is bound by the host."""

    def sample() -> float:
        synchronize()
        return time_host(step)

    with _no_garbage_collection():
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


def time_kernel(fn: Callable[[], object], repeats: int = 30) -> float:
    """Median GPU time of `fn` with a cold L2; without a GPU, its median wall time.

    The GPU is kept busy until the host has queued every repeat, so the events never see it wait for a launch.
    """
    fn()
    if not torch.cuda.is_available():
        return statistics.median(time_host(fn) for _ in range(repeats))
    flush = torch.empty(L2_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(repeats)]

    def enqueue() -> None:
        for start, end in events:
            flush.zero_()
            start.record()
            fn()
            end.record()

    with sharing.alone(), _no_garbage_collection():
        host_seconds = time_host(enqueue)
        synchronize()
        torch.cuda._sleep(int(2 * host_seconds * GPU_CYCLES_PER_SECOND))
        enqueue()
        synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) / 1e3
