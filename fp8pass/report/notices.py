"""Warnings, the logger, and the parts of messages."""

import logging
import warnings
from collections.abc import Sequence

log = logging.getLogger("fp8pass")  # at debug level: what each pass did, and why


class Fp8Warning(UserWarning):
    """The category of all our warnings. Most say that something does not run in FP8, or runs slower than it could."""


def warn(message: str) -> None:
    warnings.warn(f"fp8pass: {message}", Fp8Warning, stacklevel=3)


def abbreviate(names: Sequence[str]) -> str:
    """Join the first few names for a message, and end with an ellipsis if there are more."""
    return ", ".join([*names[:4], "..."] if len(names) > 4 else names)


def first_line(error: Exception) -> str:
    """Return the first line of another library's error, or its class's name if it has no text."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
