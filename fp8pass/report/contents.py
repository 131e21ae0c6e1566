"""What a report knows. The displays read this, and `Report` adds the displays to it."""

from __future__ import annotations

from fp8pass.report.records import Decision, Finding, Totals


class Contents:
    """A layer that was compiled for several shapes has a Decision for each, and counts as converted if any says so."""

    decisions: tuple[Decision, ...]
    notes: tuple[str, ...]
    findings: dict[str, Finding]  # by layer; only `explain` gives these and the totals
    totals: Totals | None
    bytes_before: int | None  # the size of the model's parameters and buffers
    bytes_after: int | None
    padding_skipped: float = 0.0  # the share of all positions that were left out; older pickles lack it

    @property
    def converted(self) -> list[str]:
        return list(dict.fromkeys(decision.name for decision in self.decisions if decision.converted))

    @property
    def partly_converted(self) -> dict[str, int]:
        """Map the converted layers that have also run with too few tokens for FP8 to the count that each needs."""
        converted = set(self.converted)
        return {
            d.name: d.min_tokens for d in self.decisions if d.name in converted and not d.converted and d.min_tokens
        }

    @property
    def skipped(self) -> dict[str, str]:
        converted = set(self.converted)
        return {decision.name: decision.reason for decision in self.decisions if decision.name not in converted}

    @property
    def total(self) -> int:
        return len({decision.name for decision in self.decisions})

    @property
    def sensitive(self) -> list[str]:
        """List the layers that `explain` measured, beginning with the one that harms the model's output most."""
        measured = {name: found for name, found in self.findings.items() if found.output_snr is not None}
        return sorted(measured, key=lambda name: (-(measured[name].error_share or 0), measured[name].output_snr))
