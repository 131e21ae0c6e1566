"""Where a step's time goes, on the GPU and on the host."""

import cProfile
import io
import pstats
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from bench.harness.rows import Row
from bench.harness.tables import listing
from bench.harness.timing import synchronize

# The first match counts: attention kernels mention cutlass too, and Inductor names its kernels after nearby ops.
CATEGORIES = (
    ("matmul", re.compile(r"^triton_tem_|^fp8pass_(\w*matmul|expert_wgrad)")),
    ("other", re.compile(r"^triton_")),
    ("attention", re.compile(r"flash|fmha|sdpa|^fp8pass_attention")),
    ("matmul", re.compile(r"nvjet|xmma|gemm|cutlass")),
)
HOST_LINES = 70


class Launch(NamedTuple):
    name: str
    start: int  # in nanoseconds, as is the end
    end: int


@contextmanager
def recording_launches() -> Iterator[list[Launch]]:
    """Yields a list that holds, afterwards, all that ran on the GPU; without a GPU, the ops that ran.

    The profiler slows a process's launches for good, so time a step before recording it.
    """
    on_gpu = torch.cuda.is_available()
    launches: list[Launch] = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with torch.profiler.profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
            yield launches
            synchronize()
    for event in profiler.profiler.kineto_results.events():  # type: ignore[union-attr]
        ran_there = event.device_type() == (DeviceType.CUDA if on_gpu else DeviceType.CPU)
        if ran_there and not event.is_user_annotation() and not event.name().startswith("## "):
            launches.append(Launch(event.name(), event.start_ns(), event.start_ns() + event.duration_ns()))


def category(kernel: str) -> str:
    return next((name for name, pattern in CATEGORIES if pattern.search(kernel)), "other")


def busy_ms(launches: Iterable[Launch]) -> float:
    """The time in which at least one kernel or copy ran."""
    total = latest = 0
    for launch in sorted(launches, key=lambda launch: launch.start):
        total += max(0, launch.end - max(launch.start, latest))
        latest = max(latest, launch.end)
    return total / 1e6


def by_kernel(launches: Iterable[Launch], steps: int) -> list[Row]:
    """One row for each kernel, with its calls, its time and the idle time before it in a step, the slowest first."""
    ordered = sorted(launches, key=lambda launch: launch.start)
    times, idle, latest = defaultdict(list), defaultdict[str, float](float), ordered[0].start if ordered else 0
    for name, start, end in ordered:
        times[name].append((end - start) / 1e6)
        idle[name] += max(0, start - latest) / 1e6 / steps
        latest = max(latest, end)
    return [
        {"name": name, "category": category(name), "calls": len(ms) / steps, "ms": sum(ms) / steps, "idle": idle[name]}
        for name, ms in sorted(times.items(), key=lambda item: -sum(item[1]))
    ]


def by_category(kernels: Sequence[Row]) -> Row:
    totals = {f"{name}_ms": sum(row["ms"] for row in kernels if row["category"] == name) for name, _ in CATEGORIES}
    return {**totals, "launches": round(sum(row["calls"] for row in kernels))}


def kernel_table(kernels: Sequence[Row]) -> str:
    columns = {"Kernel": "{name:.110}", "Category": "{category}", "Calls in a step": "{calls:g}", "ms": "{ms:.3f}"}
    return listing(kernels, columns | {"Idle ms before": "{idle:.3f}"}, labels=2).plain()


@contextmanager
def recording_host() -> Iterator[io.StringIO]:
    """Yields a buffer that holds, afterwards, the Python functions that took longest. Backward is included."""
    text = io.StringIO()
    with torch.autograd.set_multithreading_enabled(False), cProfile.Profile() as profile:
        yield text
    for order in ("tottime", "cumtime"):
        pstats.Stats(profile, stream=text).sort_stats(order).print_stats(HOST_LINES)
