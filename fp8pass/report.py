"""What happened to each layer and why, as text, JSON or HTML."""

from __future__ import annotations

import html
import io
import json
import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

from fp8pass.recipes import Recipe

if TYPE_CHECKING:
    from rich.console import RenderableType

_JSON_VERSION = 1
_COLUMNS = ("Layer", "Precision", "Tokens x in x out", "Predicted", "Reason")


class Fp8Warning(UserWarning):
    """Something that the user may expect to run in FP8, or faster, does not."""


def warn(message: str) -> None:
    warnings.warn(f"fp8pass: {message}", Fp8Warning, stacklevel=3)


def some(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    return ", ".join([*names[:4], "..."] if len(names) > 4 else names)


@dataclass(frozen=True)
class Decision:
    """The fate of one layer in one compiled graph."""

    name: str
    converted: bool
    reason: str = ""
    recipe: Recipe | None = None  # None unless the layer was selected
    shape: str = ""
    training: bool = False
    min_tokens: int | None = None  # FP8 is used from this many tokens on; None for never
    predicted_speedup: float | None = None
    frozen: bool = False  # its weight is stored in the recipe's format

    @property
    def precision(self) -> str:
        if not self.converted or self.recipe is None:
            return "unchanged"
        return f"{self.recipe.name} (simulated)" if self.recipe.simulated else self.recipe.name


class Report:
    """A layer that was compiled for several shapes has a Decision for each, and counts as converted if any says so."""

    def __init__(
        self,
        decisions: Iterable[Decision] = (),
        notes: Iterable[str] = (),
        bytes_before: int | None = None,
        bytes_after: int | None = None,
    ) -> None:
        """The byte counts are those of the model's parameters and buffers, for a report on freezing or loading."""
        self.bytes_before, self.bytes_after = bytes_before, bytes_after
        self.decisions = tuple(dict.fromkeys(decisions))
        self.notes = tuple(notes)

    @property
    def converted(self) -> list[str]:
        return list(dict.fromkeys(decision.name for decision in self.decisions if decision.converted))

    @property
    def skipped(self) -> dict[str, str]:
        converted = set(self.converted)
        return {decision.name: decision.reason for decision in self.decisions if decision.name not in converted}

    @property
    def total(self) -> int:
        return len({decision.name for decision in self.decisions})

    def to_json(self) -> str:
        decisions = [
            {field.name: getattr(decision, field.name) for field in fields(decision)} for decision in self.decisions
        ]
        summary = {"version": _JSON_VERSION, "converted": self.converted, "skipped": self.skipped, "notes": self.notes}
        sizes = {"bytes_before": self.bytes_before, "bytes_after": self.bytes_after}
        return json.dumps({**summary, **sizes, "decisions": decisions}, indent=1, default=Recipe.to_dict)

    @classmethod
    def from_json(cls, text: str) -> Report:
        try:
            saved = json.loads(text)
            if saved["version"] > _JSON_VERSION:
                raise ValueError(f"its version is {saved['version']}, newer than this fp8pass reads")
            decisions = [
                Decision(**{**entry, "recipe": entry["recipe"] and Recipe.from_dict(entry["recipe"])})
                for entry in saved["decisions"]
            ]
            return cls(decisions, saved["notes"], saved.get("bytes_before"), saved.get("bytes_after"))
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(
                f"cannot read {text[:40]!r} as a report ({error}); pass what Report.to_json() returned"
            ) from error

    def to_html(self) -> str:
        def row(tag: str, cells: Iterable[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        table = "\n".join([row("th", _COLUMNS), *(row("td", cells) for cells in self._rows())])
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        style = "body{font-family:sans-serif}td,th{padding:.2em .8em;text-align:left;border-bottom:1px solid #ccc}"
        head = f'<meta charset="utf-8"><title>fp8pass report</title><style>{style}</style>'
        return f"<!doctype html>\n{head}\n<h1>{self._summary()}</h1>\n<table>\n{table}\n</table>\n{notes}\n"

    def __rich__(self) -> RenderableType:
        from rich import box
        from rich.console import Group
        from rich.table import Table
        from rich.text import Text

        rows = self._rows()
        shown = [index for index in range(len(_COLUMNS)) if index == 0 or any(row[index] for row in rows)]
        table = Table(box=box.SIMPLE_HEAD, show_edge=False)
        for index in shown:
            table.add_column(_COLUMNS[index], overflow="fold")
        for row in rows:
            table.add_row(*(Text(row[index]) for index in shown))
        return Group(*([table] if rows else []), Text(self._summary()), *map(Text, self.notes))

    def __str__(self) -> str:
        from rich.console import Console

        text = io.StringIO()
        Console(file=text, width=200, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def __repr__(self) -> str:
        return f"<Report: {self._summary()}>"

    def _summary(self) -> str:
        recipes = [decision.recipe for decision in self.decisions if decision.recipe is not None]
        state = "in FP8" if all(r.forward.rhs.format.is_fp8 and not r.simulated for r in recipes) else "quantized"
        text = f"{len(self.converted)} of {self.total} linear layers {state}"
        if self.bytes_before is not None and self.bytes_after is not None:
            text += f"; {self.bytes_before / 1e6:,.1f} MB before, {self.bytes_after / 1e6:,.1f} MB after"
        return text

    def _rows(self) -> list[tuple[str, ...]]:
        def natural(decision: Decision) -> list[str]:
            return [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", decision.name)]

        rows = [
            (
                decision.name or "(the model)",
                decision.precision,
                decision.shape,
                "" if decision.predicted_speedup is None else f"{decision.predicted_speedup:.2f}x",
                decision.reason,
            )
            for decision in sorted(self.decisions, key=natural)
        ]
        return list(dict.fromkeys(rows))
