"""Launching. A launcher allocates and launches through a Runtime, so one launcher serves eager calls and Inductor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import torch


class Runtime(Protocol):
    """Tensors given to a launcher need only `shape`, `stride()`, `dtype` and `device`; sizes may be symbolic."""

    def empty(self, shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Any: ...

    def launch(self, kernel: Any, grid: Any, warps: int, arguments: dict[str, Any]) -> None: ...


class _Eager:
    def empty(self, shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Any:
        return torch.empty(shape, dtype=dtype, device=device)

    def launch(self, kernel: Any, grid: Any, warps: int, arguments: dict[str, Any]) -> None:
        if grid > 0:
            with torch.cuda.device_of(next(iter(arguments.values()))):
                kernel[(grid,)](**arguments, num_warps=warps)


EAGER: Runtime = _Eager()


def ceil_div(size: Any, block: int) -> Any:
    return (size + block - 1) // block


def next_power_of_two(size: int) -> int:
    return 1 << (max(size, 1) - 1).bit_length()
