"""Report.suggest: the cheapest layers to leave alone so that the output's error meets a budget."""

from __future__ import annotations

import bisect
import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fp8pass.diagnosis.measuring import Trial, output_error, why_unmeasurable
from fp8pass.progress import track
from fp8pass.report import Finding
from fp8pass.report.prose import percent


def pattern_for(name: str) -> str:
    return f"^{re.escape(name)}$"


def fold_patterns(patterns: Sequence[str]) -> list[str]:
    """Merge results of `pattern_for` that differ only in their first index. They match the same names as before."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for pattern in patterns:
        before, *rest = re.split(r"(?<=\\\.)(\d+)(?=\\\.|\$$)", pattern, maxsplit=1)
        groups.setdefault((before, *rest[1:]), []).extend(rest[:1])
    return [(f"({'|'.join(found)})" if found[1:] else "".join(found)).join(ends) for ends, found in groups.items()]


class Adviser:
    """Suggests layers to exclude. `decide(exclude)` lists those still converted, and `worth` is each one's gain."""

    def __init__(
        self,
        trial: Trial,
        decide: Callable[[list[str]], dict[str, Any]],
        excluded: Sequence[Any],
        findings: Mapping[str, Finding],
        worth: Mapping[str, float],
        progress: bool,
    ) -> None:
        self._trial, self._decide, self._excluded = trial, decide, list(excluded)
        self._worth, self._progress = worth, progress
        shared = any(findings[name].error_share for name in worth)
        self._harm = {
            name: (findings[name].error_share or 0) if shared else 10 ** (-(findings[name].output_snr or 0) / 10)
            for name in worth
        }

    def _exclude(self, names: Sequence[str]) -> list[str]:
        return [*self._excluded, *(pattern_for(name) for name in self._worth if name in names)]

    def _refill(self, names: Sequence[str], room: float) -> tuple[str, ...]:
        """Take back, best first, those whose harm fits in `room`."""
        kept = []
        for name in reversed(names):
            if self._harm[name] <= room:
                room -= self._harm[name]
            else:
                kept.append(name)
        return tuple(kept)

    def __call__(self, max_error: float, margin: float) -> list[str]:
        target, want = max_error * (1 - margin), self._trial.outputs({})
        if reason := why_unmeasurable(want):
            raise ValueError(f"no budget can be checked, as {reason}; explain other weights or another batch")
        order = tuple(sorted(self._worth, key=lambda name: -self._harm[name] / self._worth[name]))
        ticks = iter(track(range(len(order).bit_length() + 3), "Trying exclusions", self._progress))

        @functools.cache
        def run(names: tuple[str, ...]) -> tuple[float, int]:
            """Return the error and the number of converted layers. Excluding a layer can cost its group too."""
            next(ticks, None)
            recipes = self._decide(self._exclude(names))
            return output_error(self._trial.outputs(recipes), want), len(recipes.keys() & self._worth)

        try:
            if run(())[0] <= target:
                return self._exclude(())
            count = bisect.bisect_left(range(len(order)), True, 1, key=lambda count: run(order[:count])[0] <= target)
            chosen = order[:count]
            error = run(chosen)[0]
            # The last layer to go may have freed more of the budget than was needed.
            all_converted, left = run(())[0], sum(self._harm[name] for name in order[count:])
            per_harm = error**2 / left if error and left else all_converted**2 / (sum(self._harm.values()) or math.inf)
            fewer = self._refill(chosen, (target**2 - error**2) / per_harm if per_harm else 0)
            if len(fewer) < len(chosen) and run(fewer)[0] <= target:
                chosen = fewer
            if not run(chosen)[1]:  # the last hope is the least harmful layer alone
                chosen = tuple(sorted(order, key=lambda name: self._harm[name])[1:])
            if not (run(chosen)[1] and run(chosen)[0] <= target):
                raise ValueError(
                    f"no exclude list keeps the output's error within {max_error:g}, less a margin of "
                    f"{percent(margin)}, unless it excludes every layer. Converting all gives {all_converted:.3g}; "
                    "raise max_error, lower margin, or explain a more precise recipe"
                )
            return self._exclude(chosen)
        finally:
            for _ in ticks:  # which takes the bar down
                pass
