"""Warnings, the logger, and the parts of messages."""

import logging
import warnings
from collections.abc import Sequence

log = logging.getLogger("fp8pass")  # at debug level: what each pass did, and why


class Fp8Warning(UserWarning):
    """Something that the user may expect to run in FP8, or faster, does not."""


def warn(message: str) -> None:
    warnings.warn(f"fp8pass: {message}", Fp8Warning, stacklevel=3)


def abbreviate(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    return ", ".join([*names[:4], "..."] if len(names) > 4 else names)


def first_line(error: Exception) -> str:
    """Of another library's error, for a message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
