"""The sentences that sum a report up."""

from __future__ import annotations

from fp8pass.report.contents import Contents


def percent(share: float) -> str:
    if 0 < share < 1e-4:
        return "<0.01%"
    return f"{share:.{0 if share == 0 or share >= 0.0995 else 1 if share >= 0.00995 else 2}%}"


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def _change(before: int, after: int) -> str:
    return f"{_size(before)} before, {_size(after)} after"


def headline(report: Contents) -> str:
    recipes = [decision.recipe for decision in report.decisions if decision.recipe is not None]
    state = "in FP8" if all(r.forward.rhs.format.is_fp8 and not r.simulated for r in recipes) else "quantized"
    calls = {decision.name for decision in report.decisions if decision.is_attention}
    attending = len(calls.intersection(report.converted))
    text = f"{len(report.converted) - attending} of {report.total - len(calls)} linear layers"
    text += f" and {attending} of {len(calls)} attention calls {state}" if calls else f" {state}"
    if partly := len(report.partly_converted):
        text += f", {partly} of them for only some token counts"
    if report.padding_skipped:
        text += f"; {percent(report.padding_skipped)} of all positions were padding that was skipped"
    if report.totals is None and report.bytes_before is not None and report.bytes_after is not None:
        text += f"; {_change(report.bytes_before, report.bytes_after)}"
    return text


def facts(report: Contents) -> dict[str, str]:
    """Return what `explain` found out about the whole model, as text under headings."""
    totals, found = report.totals, {}
    if totals is None:
        return {}
    if totals.output_error is not None:
        found["Output error"] = percent(totals.output_error)
        if totals.output_error_always not in (None, totals.output_error):
            found["Output error"] += f" ({percent(totals.output_error_always or 0)} with when='always')"
    if totals.seconds_before and totals.seconds_after:
        times = f"{totals.seconds_before * 1e3:,.1f} ms to {totals.seconds_after * 1e3:,.1f} ms"
        found[f"Predicted speed-up on {totals.gpu}"] = f"{totals.speedup:.2f}x over compiled bf16 ({times})"
    if report.bytes_before is not None and report.bytes_after is not None:
        same = report.bytes_before == report.bytes_after
        unchanged = f"{_size(report.bytes_before)}, unchanged"
        found["Weights"] = unchanged if same else _change(report.bytes_before, report.bytes_after)
    if totals.saved_bytes_before is not None and totals.saved_bytes_after is not None:
        found["Saved for backward"] = _change(totals.saved_bytes_before, totals.saved_bytes_after)
    worst = []
    for name in report.sensitive[:3]:
        finding = report.findings[name]
        share = "" if finding.error_share is None else f"{percent(finding.error_share)} of the error, "
        worst.append(f"{name or '(the model)'} ({share}{finding.output_snr:.0f} dB)")
    return found | ({"Most sensitive": "; ".join(worst)} if worst else {})
