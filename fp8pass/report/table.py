"""A report on a terminal."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from fp8pass.report import prose
from fp8pass.report.contents import Contents
from fp8pass.report.rows import METRICS, rows

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions, RenderableType

_NUMBERS = {metric.title for metric in METRICS}
_REMARKS = ("Fusions", "Reason")
_LEAST_NEEDED = ("Tokens x in x out", "Saturated", "Underflow")  # a narrow terminal loses these, in this order


def _width(table: list[dict[str, str]]) -> int:
    """Return how many characters wide the table is if each heading is wrapped at its spaces."""
    return sum(1 + max(*map(len, title.split()), *(len(row[title]) for row in table)) for title in table[0])


def _footnoted(table: list[dict[str, str]]) -> list[str]:
    """Replace the remarks with numbers, and return the footnotes."""
    numbers: dict[str, int] = {}
    for row in table:
        remarks = [text for title in _REMARKS if (text := row.pop(title, ""))]
        row["See"] = ",".join(str(numbers.setdefault(text, len(numbers) + 1)) for text in remarks)
    return [f"[{number}] {text}" for text, number in numbers.items()]


class Terminal:
    def __init__(self, report: Contents) -> None:
        self._report = report

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        from rich import box
        from rich.table import Table
        from rich.text import Text

        report, footnotes = self._report, []
        if cells := rows(report, fold=True):
            if _width(cells) > options.max_width and cells[0].keys() & set(_REMARKS):
                footnotes = _footnoted(cells)
            for title in _LEAST_NEEDED:
                if _width(cells) > options.max_width:
                    cells = [{key: text for key, text in row.items() if key != title} for row in cells]
            table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
            for title in cells[0]:
                heading = title.replace(" ", "\n") if title in _NUMBERS else title
                table.add_column(heading, overflow="fold", justify="right" if title in _NUMBERS else "left")
            for row in cells:
                table.add_row(*map(Text, row.values()), style="dim" if row["Precision"] == "unchanged" else None)
            yield table
        yield from (Text(footnote, "dim") for footnote in footnotes)
        yield Text(("\n" if report.findings else "") + prose.headline(report), "bold")
        yield from (Text.assemble((f"{title}: ", "bold"), text) for title, text in prose.facts(report).items())
        yield from map(Text, report.notes)
