"""Signs of life during long work. They show on a terminal or in a notebook, and leave nothing behind."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

Item = TypeVar("Item")


def track(items: Sequence[Item], description: str, show: bool = True) -> Iterable[Item]:
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    if not show or not (console.is_terminal or console.is_jupyter):
        return items
    return progress.track(items, description, console=console, transient=True)


def status(description: str) -> AbstractContextManager[object]:
    """Show a line with a spinner until the context ends."""
    from rich.console import Console

    console = Console(stderr=True)
    return console.status(description) if console.is_terminal or console.is_jupyter else contextlib.nullcontext()
