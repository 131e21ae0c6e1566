"""The two plots of the docs. Each is drawn on an opaque white card, which reads on light and dark pages alike."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.harness.contenders import BASELINE
from bench.harness.rows import Row, succeeded

# Ours are blue and green, torchao's orange, bf16 grey. Listed in drawing order.
SPEEDUP_COLOURS = {
    "torchao-rowwise": "#f6cf9b",
    "torchao-rowwise_with_gw_hp": "#eba24b",
    "torchao-tensorwise": "#c2690f",
    "fp8pass": "#1565c0",
}
LOSS_COLOURS = {
    BASELINE: "#222222",
    "bf16-second-seed": "#a0a0a0",
    "fp8pass": "#1565c0",
    "fp8pass-activations": "#00a080",
}
BAR_WIDTH = 0.9
SMOOTHING_POINTS = 5


def _tidy(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e6e6e6")
    axes.set_axisbelow(True)


def speedup_figure(rows: Sequence[Row]) -> Figure:
    speedups = {(row["workload"], row["contender"]): row["speedup"] for row in succeeded(rows) if row["speedup"]}
    figure = Figure(figsize=(10, 4), layout="constrained")
    axes = figure.subplots()
    position, centres, bars = 0.0, {}, {}
    for workload in dict.fromkeys(workload for workload, _ in speedups):
        names = [name for name in SPEEDUP_COLOURS if (workload, name) in speedups]
        if not names:
            continue
        for offset, name in enumerate(names):
            bars[name] = axes.bar(position + offset, speedups[workload, name], BAR_WIDTH, color=SPEEDUP_COLOURS[name])
            weight = "bold" if name == "fp8pass" else "normal"
            backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
            axes.bar_label(bars[name], fmt="%.2f", fontsize=9, fontweight=weight, padding=3, bbox=backing)
        centres[workload] = position + (len(names) - 1) / 2
        position += len(names) + 1.5
    baseline = axes.axhline(1, color="#222222", linewidth=1, linestyle="--")
    axes.set_xticks(list(centres.values()), list(centres), fontsize=9)
    axes.set_ylabel("Speed-up")
    axes.margins(x=0.02, y=0.1)
    _tidy(axes, f"Bare blocks, forward and backward, against torch.compile in bf16 ({rows[0]['gpu']})")
    handles: dict[str, Any] = {
        **{name: bars[name] for name in SPEEDUP_COLOURS if name in bars},
        "compiled bf16": baseline,
    }
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=len(handles), frameon=False)
    return figure


def _smoothed(values: Sequence[float]) -> list[float]:
    windows = (values[max(0, end - SMOOTHING_POINTS) : end] for end in range(1, len(values) + 1))
    return [sum(window) / len(window) for window in windows]


def loss_figure(rows: Sequence[Row]) -> Figure:
    """The curves, and beside them each FP8 run's distance from bf16 on the same batches, too small to see there."""
    runs = {row["run"]: row for row in succeeded(rows)}
    figure = Figure(figsize=(10, 4), layout="constrained")
    curves, gaps = figure.subplots(1, 2)
    for name, row in runs.items():
        steps, losses = zip(*row["curve"], strict=True)
        label = f"{name}: held-out {row['held_out_loss']:.4f}" + (f" ({row['gap']:+.2%})" if "gap" in row else "")
        curves.plot(steps, losses, color=LOSS_COLOURS[name], linewidth=1.2, label=label)
        if BASELINE in runs and name != BASELINE and row["seed"] == runs[BASELINE]["seed"]:
            percent = [100 * (loss / base - 1) for loss, (_, base) in zip(losses, runs[BASELINE]["curve"], strict=True)]
            gaps.plot(steps, _smoothed(percent), color=LOSS_COLOURS[name], linewidth=1.2)
    gaps.axhline(0, color=LOSS_COLOURS[BASELINE], linewidth=1)
    curves.set(xlabel="Step", ylabel="Nats per token")
    gaps.set(xlabel="Step", ylabel="% above bf16")
    curves.legend(frameon=False, fontsize=9)
    millions = next(iter(runs.values()))["parameters"] / 1e6
    _tidy(curves, f"Training loss of a {millions:.0f}M-parameter Llama")
    _tidy(gaps, "Against bf16 on the same batches (running mean)")
    return figure


def save(figure: Figure, path: Path) -> None:
    """The same figure always gives the same bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": "fp8pass"}):
        figure.savefig(path, facecolor="white", metadata={"Date": None})
