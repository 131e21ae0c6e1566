"""Triton, where it is installed. Without it (macOS, Windows) the kernels stay plain functions that nothing calls."""

from __future__ import annotations

from typing import Any

try:
    import triton.language as tl
    from triton import jit

    AVAILABLE = True
except ImportError:
    tl = None
    AVAILABLE = False

    def jit(function: Any) -> Any:  # type: ignore[no-redef]
        return function


__all__ = ["AVAILABLE", "jit", "tl"]
