"""A report as rows of text, with the layers of repeated blocks folded into one."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from fp8pass.report.contents import Contents
from fp8pass.report.prose import percent
from fp8pass.report.records import Decision, Finding


class LayerRow(NamedTuple):
    decision: Decision
    finding: Finding

    @property
    def name(self) -> str:
        return self.decision.name or "(the model)"


def _decibels(value: float) -> str:
    return f"{value:.0f}"


class Metric(NamedTuple):
    """A number that each layer may have. A folded row shows `combine` of its layers' values."""

    title: str
    meaning: str
    read: Callable[[LayerRow], float | None]
    show: Callable[[float], str]
    combine: Callable[[Sequence[float]], float]
    ends: tuple[float, float]  # what the heat map draws palest and darkest
    logarithmic: bool = False


METRICS = (
    Metric(
        "Error share",
        "each layer's share of the squared error at the model's output",
        lambda entry: entry.finding.error_share,
        percent,
        sum,
        (1e-3, 0.3),
        logarithmic=True,
    ),
    Metric(
        "Output dB",
        "signal-to-noise ratio of each layer's output; 20 dB is an error of 10%",
        lambda entry: entry.finding.output_snr,
        _decibels,
        min,
        (42, 14),
    ),
    Metric(
        "dX dB",
        "signal-to-noise ratio of the input gradient",
        lambda entry: entry.finding.input_grad_snr,
        _decibels,
        min,
        (42, 14),
    ),
    Metric(
        "dW dB",
        "signal-to-noise ratio of the weight gradient",
        lambda entry: entry.finding.weight_grad_snr,
        _decibels,
        min,
        (42, 14),
    ),
    Metric(
        "Underflow",
        "share of the values that round to zero, in the worst operand",
        lambda entry: max(entry.finding.underflow.values(), default=None),
        percent,
        max,
        (1e-3, 0.5),
        logarithmic=True,
    ),
    Metric(
        "Saturated",
        "share of the values beyond the format's range, in the worst operand",
        lambda entry: max(entry.finding.saturation.values(), default=None),
        percent,
        max,
        (1e-5, 0.01),
        logarithmic=True,
    ),
    Metric(
        "Predicted",
        "speed-up of each layer alone",
        lambda entry: entry.decision.predicted_speedup or entry.finding.speedup,
        "{:.2f}x".format,
        min,
        (1.8, 0.6),
    ),
)


def entries(report: Contents) -> list[LayerRow]:
    """Pair each decision with its finding, sorted by name so that block 2 comes before block 10."""

    def natural(decision: Decision) -> list[str]:
        return [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", decision.name)]

    return [LayerRow(d, report.findings.get(d.name, Finding())) for d in sorted(report.decisions, key=natural)]


def _spans(indices: Iterable[str]) -> str:
    """Write a set of indices briefly, so that 0, 1, 2 and 5 become {0-2,5}."""
    numbers = sorted(set(map(int, indices)))
    if len(numbers) == 1:
        return str(numbers[0])
    steps = {second - first for first, second in itertools.pairwise(numbers)}
    if len(numbers) > 4 and len(steps) == 1 and steps != {1}:
        return f"{{{numbers[0]},{numbers[1]},...,{numbers[-1]}}}"
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return "{" + ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) + "}"


def _remark(decision: Decision) -> str:
    if decision.converted and decision.min_tokens and decision.shape.startswith("any"):
        return f"only from {decision.min_tokens} tokens; smaller batches keep the model's precision"
    return decision.reason


def _cells(group: Sequence[LayerRow]) -> dict[str, str]:
    parts = zip(*(entry.name.split(".") for entry in group), strict=True)
    decision, finding = group[0]
    cells = {
        "Layer": ".".join(part[0] if len(set(part)) == 1 else _spans(part) for part in parts),
        "Precision": decision.precision,
        "Tokens x in x out": decision.shape,
    }
    for metric in METRICS:
        values = [value for value in map(metric.read, group) if value is not None]
        cells[metric.title] = metric.show(metric.combine(values)) if values else ""
    return cells | {"Fusions": "; ".join(finding.fusions), "Reason": _remark(decision)}


def rows(report: Contents, fold: bool) -> list[dict[str, str]]:
    """Return each row's cells by heading, leaving out the columns that are empty throughout.

    With `fold`, layers share a row if their names differ only in indices and they have the same verdict.
    """
    groups: dict[object, list[LayerRow]] = {}
    for entry in entries(report):
        decision = entry.decision
        pattern = tuple(None if fold and part.isdecimal() else part for part in entry.name.split("."))
        verdict = (decision.precision, decision.shape, _remark(decision), decision.predicted_speedup)
        group = groups.setdefault((pattern, verdict, *entry.finding.fusions), [])
        if not group or group[-1].name != entry.name:
            group.append(entry)
    table = [_cells(group) for group in groups.values()]
    shown = [title for title in (table[0] if table else ()) if any(row[title] for row in table)]
    return [{title: row[title] for title in shown} for row in table]
