"""What happened to each layer and why, as text, JSON or HTML."""

from fp8pass.report.notices import Fp8Warning, abbreviate, first_line, log, warn
from fp8pass.report.records import Decision, Finding, Totals
from fp8pass.report.reports import Report

__all__ = ["Decision", "Finding", "Fp8Warning", "Report", "Totals", "abbreviate", "first_line", "log", "warn"]
