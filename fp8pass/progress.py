"""A progress bar for long work. It shows on a terminal or in a notebook, and leaves nothing behind."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def track(items: Sequence[Item], description: str, show: bool = True) -> Iterable[Item]:
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    if not show or not (console.is_terminal or console.is_jupyter):
        return items
    return progress.track(items, description, console=console, transient=True)
