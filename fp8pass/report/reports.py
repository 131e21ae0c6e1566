"""Report: the decisions and findings of a run, and their JSON."""

from __future__ import annotations

import io
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Any

from fp8pass.recipes import AttentionRecipe, Recipe
from fp8pass.report import page, prose, table
from fp8pass.report.contents import Contents
from fp8pass.report.records import Decision, Finding, Totals

if TYPE_CHECKING:
    from rich.console import RenderableType

_JSON_VERSION = 1


def _read_decision(entry: dict[str, Any]) -> Decision:
    recipe = entry["recipe"] and Recipe.from_dict(entry["recipe"])
    attention = AttentionRecipe(**entry["attention"]) if entry.get("attention") else None
    return Decision(**{**entry, "recipe": recipe, "attention": attention})


class Report(Contents):
    """Says what happened to each layer and why. Stored pickles name this class, so it must stay in this module."""

    def __init__(
        self,
        decisions: Iterable[Decision] = (),
        notes: Iterable[str] = (),
        bytes_before: int | None = None,
        bytes_after: int | None = None,
        *,
        findings: Mapping[str, Finding] | None = None,
        totals: Totals | None = None,
        adviser: Callable[[float, float], list[str]] | None = None,
        padding_skipped: float = 0.0,
    ) -> None:
        """`adviser` answers `suggest`. It comes from `explain`, which has a model to run."""
        self.bytes_before, self.bytes_after = bytes_before, bytes_after
        self.decisions = tuple(dict.fromkeys(decisions))
        self.notes, self.padding_skipped = tuple(notes), padding_skipped
        self.findings, self.totals, self._adviser = dict(findings or {}), totals, adviser

    def suggest(self, max_error: float, *, margin: float = 0.5) -> list[str]:
        """Return an `exclude` list that keeps the output's relative error within a budget and gives up little speed.

        It runs the model again on the batch that `explain` was given, and raises ValueError if no list will do.

        Args:
            max_error: The budget, such as 0.02 for 2%.
            margin: The share of the budget to leave unspent, since the list is fitted to this batch. Fitted to 256
                tokens of text, SmolLM2-135M's error was up to 1.7 times as large on other texts.
        """
        if isinstance(max_error, bool) or not isinstance(max_error, int | float) or not max_error > 0:
            raise ValueError(f"max_error must be a number above zero, such as 0.02 for 2%, not {max_error!r}")
        if not isinstance(margin, int | float) or not 0 <= margin < 1:
            raise ValueError(f"margin must be a share from 0 up to 1, such as 0.2, not {margin!r}")
        if self._adviser is None:
            raise ValueError(
                "this report has no model to run; call suggest on what fp8pass.explain returns for real tensors"
            )
        return self._adviser(max_error, margin)

    def to_json(self) -> str:
        decisions = [
            {field.name: getattr(decision, field.name) for field in fields(decision)} for decision in self.decisions
        ]
        saved = {"version": _JSON_VERSION, "converted": self.converted, "skipped": self.skipped, "notes": self.notes}
        saved |= {"bytes_before": self.bytes_before, "bytes_after": self.bytes_after, "decisions": decisions}
        if self.padding_skipped:
            saved["padding_skipped"] = self.padding_skipped
        if self.totals is not None:
            saved["totals"] = {**asdict(self.totals), "speedup": self.totals.speedup}
        if self.findings:
            saved["findings"] = {name: asdict(finding) for name, finding in self.findings.items()}
        return json.dumps(saved, indent=1, default=lambda recipe: recipe.to_dict())

    @classmethod
    def from_json(cls, text: str) -> Report:
        try:
            saved = json.loads(text)
            if saved["version"] > _JSON_VERSION:
                raise ValueError(f"its version is {saved['version']}, newer than this fp8pass reads")
            decisions = list(map(_read_decision, saved["decisions"]))
            findings = {name: Finding(**entry) for name, entry in saved.get("findings", {}).items()}
            totals = Totals(*(saved["totals"][f.name] for f in fields(Totals))) if "totals" in saved else None
            sizes = saved.get("bytes_before"), saved.get("bytes_after")
            skipped = saved.get("padding_skipped", 0.0)
            return cls(decisions, saved["notes"], *sizes, findings=findings, totals=totals, padding_skipped=skipped)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(
                f"cannot read {text[:40]!r} as a report ({error}); pass what Report.to_json() returned"
            ) from error

    def to_html(self) -> str:
        """Return a whole HTML page, which has no script and needs no other file."""
        return page.document(self)

    def _repr_html_(self) -> str:
        return page.fragment(self)

    def __rich__(self) -> RenderableType:
        return table.Terminal(self)

    def __str__(self) -> str:
        from rich.console import Console

        text = io.StringIO()
        Console(file=text, width=200, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def __repr__(self) -> str:
        return f"<Report: {prose.headline(self)}>"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_adviser": None}  # a copy or a pickle must not take the model along
