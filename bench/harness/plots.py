"""The plot of the training loss. It is drawn on an opaque white card, which reads on light and dark pages alike."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.harness.contenders import BASELINE
from bench.harness.rows import Row, succeeded

LOSS_COLOURS = {
    BASELINE: "#222222",
    "bf16-second-seed": "#a0a0a0",
    "fp8pass": "#1565c0",
    "fp8pass-activations": "#00a080",
}
SMOOTHING_POINTS = 5


def _tidy(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e6e6e6")
    axes.set_axisbelow(True)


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
        (line,) = curves.plot(steps, losses, color=LOSS_COLOURS.get(name), linewidth=1.2, label=label)
        if BASELINE in runs and name != BASELINE and row["seed"] == runs[BASELINE]["seed"]:
            percent = [100 * (loss / base - 1) for loss, (_, base) in zip(losses, runs[BASELINE]["curve"], strict=True)]
            gaps.plot(steps, _smoothed(percent), color=line.get_color(), linewidth=1.2)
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
