"""Rows as tables, for the terminal and for the docs."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench.harness.rows import Row

MISSING = "-"


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    body: Sequence[Sequence[str]]
    labels: int = 1  # how many leading columns hold names; the others hold numbers
    sources: Sequence[Row] = ()  # the rows that it shows, from which its caption is made

    def plain(self) -> str:
        lines = [self.header, *self.body]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        formats = [f"{'<' if index < self.labels else '>'}{width}" for index, width in enumerate(widths)]
        return "\n".join("  ".join(map(format, line, formats)).rstrip() for line in lines)

    def markdown(self) -> str:
        rule = ["---" if index < self.labels else "---:" for index in range(len(self.header))]
        return "\n".join(f"| {' | '.join(line)} |" for line in [self.header, rule, *self.body])


def cell(row: Row, template: str) -> str:
    """Fills in a format string from the row, if the row has every field that it names."""
    fields = {name: value for name, value in row.items() if value is not None}
    fields |= {name.removesuffix("bytes") + "gb": n / 1e9 for name, n in fields.items() if name.endswith("_bytes")}
    try:
        return template.format_map(fields)
    except KeyError:
        return "failed" if "failure" in row else MISSING


def listing(rows: Sequence[Row], columns: dict[str, str], labels: int = 1) -> Table:
    """One line per row; `columns` maps each heading to a format string."""
    body = [[cell(row, template) for template in columns.values()] for row in rows]
    return Table(list(columns), body, labels, rows)
