"""The plot of the training loss. It is drawn on an opaque white card, which reads on light and dark pages alike."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.harness.contenders import BASELINE
from bench.harness.rows import Row, succeeded

LOSS_COLOURS = {BASELINE: "#222222", "fp8pass": "#1565c0", "fp8pass-activations": "#00a080"}
SEED_LINES = ("solid", "dashed", "dotted", "dashdot")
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
    runs = succeeded(rows)
    baselines = {row["seed"]: row["curve"] for row in runs if row["run"] == BASELINE}
    figure = Figure(figsize=(10, 4), layout="constrained")
    curves, gaps = figure.subplots(1, 2)
    for row in sorted(runs, key=lambda row: (row["seed"], row["run"])):
        name, seed, (steps, losses) = row["run"], row["seed"], zip(*row["curve"], strict=True)
        style = {"color": LOSS_COLOURS.get(name), "linestyle": SEED_LINES[seed % len(SEED_LINES)], "linewidth": 1.2}
        curves.plot(steps, losses, label=f"{name}, seed {seed}: held-out {row['held_out_loss']:.4f}", **style)
        if name != BASELINE and seed in baselines:
            percent = [100 * (loss / base - 1) for loss, (_, base) in zip(losses, baselines[seed], strict=True)]
            gaps.plot(steps, _smoothed(percent), **style)
    gaps.axhline(0, color=LOSS_COLOURS[BASELINE], linewidth=1)
    curves.set(xlabel="Step", ylabel="Nats per token")
    gaps.set(xlabel="Step", ylabel="% above bf16")
    curves.legend(frameon=False, fontsize=9)
    millions = runs[0]["parameters"] / 1e6
    _tidy(curves, f"Training loss of a {millions:.0f}M-parameter Llama")
    _tidy(gaps, "Against bf16 on the same batches (running mean)")
    return figure


def save(figure: Figure, path: Path) -> None:
    """The same figure always gives the same bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": "fp8pass"}):
        figure.savefig(path, facecolor="white", metadata={"Date": None})
