"""A report as HTML: heat maps of layers by blocks, and tables. It has no script, and escapes every name."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from html import escape

from fp8pass.report import prose
from fp8pass.report.contents import Contents
from fp8pass.report.rows import METRICS, LayerRow, Metric, entries, rows

_SHADES = ("#fff8e6", "#feeab9", "#fdd38a", "#fcb365", "#f68d4c", "#e56239", "#bf3430", "#85172c")
_MOST_COLUMNS = 24  # more blocks than this continue below, so that each cell has room for its number
# Every rule is under .fp8pass, because a notebook shares its page.
_RULES = {
    "": "font:14px/1.45 system-ui,sans-serif;color:#1d232a;background:#fff;padding:1em 1.5em;max-width:1440px",
    "h1": "font-size:1.5em;margin:.3em 0 .6em",
    "dl": "display:grid;grid-template-columns:fit-content(40%) 1fr;gap:.25em 1.2em;overflow-wrap:anywhere",
    "dt": "font-weight:600",
    "dd": "margin:0",
    "p": "color:#525c66;margin:.4em 0",
    "details": "border-top:1px solid #d9dee3;padding:.6em 0;overflow-x:auto",
    "summary": "cursor:pointer;font-weight:600",
    "summary span": "font-weight:400;color:#525c66",
    "table": "border-collapse:collapse;margin:.6em 0;font-size:12px;font-variant-numeric:tabular-nums",
    "th": "text-align:left;padding:.25em .6em",
    "td": "text-align:left;padding:.25em .6em;border-top:1px solid #e8ebee",
    "td:first-child": "white-space:nowrap",
    ".number": "text-align:right;white-space:nowrap",
    ".map td": "width:47px;min-width:47px;padding:.3em 0;text-align:center;border:1px solid #fff;font-size:11px",
    ".map th": "font-weight:400;white-space:nowrap",
    ".map thead th": "text-align:center;color:#525c66",
    ".map thead th:first-child": "text-align:left;font-weight:600;color:inherit",
    ".key": "padding:.15em .6em;font-size:11px;color:#1d232a;white-space:nowrap",
    **{f".s{i}": f"background-color:{shade};color:{'#fff' if i > 5 else '#1d232a'}" for i, shade in enumerate(_SHADES)},
    ".on": "background-color:#bfe3d0",
    ".off": "font-style:italic;background-image:repeating-linear-gradient(135deg,#8883 0 2px,#0000 2px 6px)",
}
_STYLE = "<style>" + "".join(f".fp8pass {selector}{{{rule}}}" for selector, rule in _RULES.items()) + "</style>"

# The keys are the name of a list of blocks, a layer's name inside a block, and the block's index.
Stacks = dict[str, dict[str, dict[str, LayerRow]]]
Paint = Callable[[LayerRow], tuple[str, str]]  # returns a cell's text and CSS class


def _stacks(layers: Iterable[LayerRow]) -> Stacks:
    stacks: Stacks = {}
    for entry in layers:
        parts = entry.name.split(".")
        at = next((position for position, part in enumerate(parts) if part.isdecimal()), None)
        if at is None:
            stack, index, kind = "outside the blocks", "", entry.name
        else:
            stack, index, kind = ".".join(parts[:at]) or "(the model)", parts[at], ".".join(parts[at + 1 :])
        cells = stacks.setdefault(stack, {}).setdefault(kind, {})
        if index not in cells or entry.decision.converted:
            cells[index] = entry
    return dict(sorted(stacks.items(), key=lambda item: item[0] == "outside the blocks"))


def _cell(entry: LayerRow | None, paint: Paint) -> str:
    if entry is None:
        return "<td></td>"
    (text, shade), decision = paint(entry), entry.decision
    tip = f"{entry.name}: {decision.precision}" + (f" ({decision.reason})" if decision.reason else "")
    return f'<td class="{shade}{"" if decision.converted else " off"}" title="{escape(tip)}">{escape(text)}</td>'


def _map(stacks: Stacks, paint: Paint) -> str:
    tables = []
    for stack, kinds in stacks.items():
        indices = sorted({index for cells in kinds.values() for index in cells}, key=lambda index: int(index or 0))
        length = math.ceil(len(indices) / math.ceil(len(indices) / _MOST_COLUMNS))
        for start in range(0, len(indices), length):
            part = indices[start : start + length]
            head = "".join(f"<th>{escape(text)}</th>" for text in (stack, *part))
            body = "\n".join(
                f"<tr><th>{escape(kind)}</th>{''.join(_cell(cells.get(index), paint) for index in part)}</tr>"
                for kind, cells in kinds.items()
            )
            tables.append(f'<table class="map"><thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table>')
    return "\n".join(tables)


def _shade(metric: Metric, value: float) -> str:
    (pale, dark), position = metric.ends, value
    if metric.logarithmic:
        pale, dark, position = (math.log(max(number, 1e-30)) for number in (pale, dark, value))
    return f"s{round(min(max((position - pale) / (dark - pale), 0), 1) * (len(_SHADES) - 1))}"


def _heat_map(stacks: Stacks, metric: Metric) -> str:
    def paint(entry: LayerRow) -> tuple[str, str]:
        value = metric.read(entry)
        return ("", "") if value is None else (metric.show(value), _shade(metric, value))

    shades = "".join(f'<span class="key s{index}"></span>' for index in range(len(_SHADES)))
    pale, dark = (escape(metric.show(end)) for end in metric.ends)
    legend = f'{pale}&ensp;{shades}&ensp;{dark} &emsp; <span class="key off">not converted</span>'
    return f"<p>{legend}</p>{_map(stacks, paint)}"


def _table(cells: Sequence[dict[str, str]]) -> str:
    numbers = {metric.title for metric in METRICS} | {"Tokens x in x out"}

    def line(tag: str, row: dict[str, str]) -> str:
        kinds = [' class="number"' if title in numbers else "" for title in row]
        pairs = zip(kinds, row.values(), strict=True)
        return "<tr>" + "".join(f"<{tag}{kind}>{escape(text)}</{tag}>" for kind, text in pairs) + "</tr>"

    lines = [line("th", {title: title for title in cells[0]}), *(line("td", row) for row in cells)]
    return "<table>\n" + "\n".join(lines) + "</table>"


def _section(title: str, meaning: str, body: str, shown: bool) -> str:
    summary = f"<summary>{escape(title)}<span>: {escape(meaning)}</span></summary>"
    return f"<details{' open' if shown else ''}>{summary}\n{body}</details>"


def fragment(report: Contents) -> str:
    facts = "".join(f"<dt>{escape(title)}</dt><dd>{escape(text)}</dd>" for title, text in prose.facts(report).items())
    parts = [f"<h1>{escape(prose.headline(report))}</h1>", f"<dl>{facts}</dl>"]
    parts += [f"<p>{escape(note)}</p>" for note in report.notes]
    if layers := entries(report):
        stacks, folded, every = _stacks(layers), rows(report, fold=True), rows(report, fold=False)
        metrics = [metric for metric in METRICS if metric.title in every[0]]
        parts += [_section(m.title, m.meaning, _heat_map(stacks, m), m is metrics[0]) for m in metrics]
        verdicts = _map(stacks, lambda entry: ("yes", "on") if entry.decision.converted else ("no", ""))
        parts.append(_section("Converted", "point at a cell for its reason", verdicts, not metrics))
        meaning = "a row of several shows their summed error share, and otherwise the worst value"
        parts.append(_section("Layers", meaning if report.findings else "by verdict", _table(folded), True))
        if len(every) > len(folded):
            parts.append(_section("Every layer", f"{len(every)} rows", _table(every), False))
    return f'{_STYLE}\n<div class="fp8pass">\n' + "\n".join(parts) + "\n</div>\n"


def document(report: Contents) -> str:
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>fp8pass report</title>'
    return f'<!doctype html>\n<html lang="en">{head}\n{fragment(report)}</html>\n'
