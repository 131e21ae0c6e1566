"""Where a step's time goes: every kernel, and whether it is a matmul, attention or something else."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd import DeviceType

from bench.harness import sharing
from bench.harness.rows import Row
from bench.harness.timing import synchronize

CATEGORIES = ("matmul", "attention", "other")
# Inductor names its kernels after the ops they came from, so only "aten::" events say what launched a kernel.
OPS = {
    "attention": re.compile(r"aten::.*attention"),
    "matmul": re.compile(r"aten::(mm|addmm_?|bmm|baddbmm|_(scaled_)?grouped_mm|_scaled_mm(_v2)?)$"),
}
# For kernels that no ATen op launched. The first match counts: attention kernels mention cutlass too.
KERNELS = (
    ("matmul", re.compile(r"^triton_tem_|^fp8pass_(\w*matmul|expert_wgrad)")),
    ("other", re.compile(r"^triton_|^fp8pass_")),
    ("attention", re.compile(r"flash|fmha|sdpa")),
    ("matmul", re.compile(r"nvjet|xmma|gemm|cutlass")),
)


def category_of_op(event: Any) -> str:
    """By the outermost matmul or attention op around the event."""
    category = "other"
    while event is not None:
        category = next((name for name, pattern in OPS.items() if pattern.match(event.name)), category)
        event = event.cpu_parent
    return category


def category_of_kernel(name: str) -> str:
    return next((category for category, pattern in KERNELS if pattern.search(name)), "other")


def gpu_launches(events: Iterable[Any]) -> list[tuple[str, str, float]]:
    """The name, category and microseconds of everything that ran on the GPU."""
    launched_by: dict[str, Counter[str]] = defaultdict(Counter)
    kernels = []
    for event in events:
        if event.device_type == DeviceType.CPU:
            for kernel in event.kernels:
                launched_by[kernel.name][category_of_op(event)] += kernel.duration
        elif not event.is_user_annotation and not event.name.startswith("## "):  # annotations span other kernels
            kernels.append(event)
    by_op = {name: times.most_common(1)[0][0] for name, times in launched_by.items()}
    by_op = {name: category for name, category in by_op.items() if category != "other"}
    return [(k.name, by_op.get(k.name) or category_of_kernel(k.name), k.time_range.elapsed_us()) for k in kernels]


def cpu_launches(events: Iterable[Any]) -> list[tuple[str, str, float]]:
    return [(event.name, category_of_op(event), event.self_cpu_time_total) for event in events]


def record_kernels(step: Callable[[], object], steps: int, **options: Any) -> torch.profiler.profile:
    """The profiler slows a process's launches for good, so time the step before."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")  # acc_events=True would parse them at once
        with torch.profiler.profile(**options) as profiler:
            for _ in range(steps):
                step()
            synchronize()
    return profiler


def profile_kernels(step: Callable[[], object], steps: int) -> list[Row]:
    with sharing.alone():
        profiler = record_kernels(step, steps)
    return summarise_kernels(profiler, steps)


def load_profiler(device: str) -> None:
    """Its first use takes seconds, which need not hold up anybody else."""
    record_kernels(lambda: torch.ones(1, device=device), 1)


def summarise_kernels(profiler: torch.profiler.profile, steps: int) -> list[Row]:
    """One row per kernel, slowest first."""
    launches = gpu_launches if torch.cuda.is_available() else cpu_launches
    times = defaultdict(list)
    for name, category, us in launches(profiler.events() or []):
        times[name, category].append(us)
    return [
        {
            "name": name,
            "category": category,
            "calls": len(us) / steps,
            "us": sum(us) / len(us),
            "ms": sum(us) / steps / 1e3,
        }
        for (name, category), us in sorted(times.items(), key=lambda item: -sum(item[1]))
    ]


def split(kernels: list[Row]) -> Row:
    """Milliseconds per step in each category, and launches per step."""
    totals = {f"{name}_ms": sum(row["ms"] for row in kernels if row["category"] == name) for name in CATEGORIES}
    return {**totals, "launches": round(sum(row["calls"] for row in kernels))}
