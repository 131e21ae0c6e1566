"""Warnings."""

import warnings
from collections.abc import Sequence


class Fp8Warning(UserWarning):
    """Something that the user may expect to run in FP8, or faster, does not."""


def warn(message: str) -> None:
    warnings.warn(f"fp8pass: {message}", Fp8Warning, stacklevel=3)


def some(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    return ", ".join([*names[:4], "..."] if len(names) > 4 else names)
