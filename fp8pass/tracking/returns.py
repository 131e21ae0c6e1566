"""Learn that a call on the Python stack has returned, without hooking a module or the interpreter."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType

import torch


class _Sentinel:
    pass


def _is_on_this_stack(frame_id: int) -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and id(frame) != frame_id:
        frame = frame.f_back
    return frame is not None


class Returns:
    """Runs a callback once for each watched call, when an object left in its frame dies.

    A frame can outlive its call. In torch 2.11 the traceback of a graph break holds the whole stack in a cycle, which
    may last until a full collection. So the owner also calls `settle` for as long as anything is `pending`.
    """

    def __init__(self) -> None:
        self.pending: dict[Callable[[], None], tuple[int, int]] = {}  # the ids of the call's thread and frame

    def watch(self, frame: FrameType, callback: Callable[[], None]) -> None:
        pending = self.pending

        @torch.compiler.disable
        def returned() -> None:
            if pending.pop(returned, None):
                callback()

        pending[returned] = threading.get_ident(), id(frame)
        sentinel = frame.f_locals[f"__fp8pass_{id(returned)}"] = _Sentinel()
        weakref.finalize(sentinel, returned).atexit = False

    def settle(self) -> None:
        """Run the callbacks of this thread's calls that have returned."""
        for returned, (thread, frame_id) in self.pending.copy().items():
            if thread == threading.get_ident() and not _is_on_this_stack(frame_id):
                returned()
