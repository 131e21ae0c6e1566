"""The flag behind `disabled()`. It belongs to a thread, and compiled code is guarded on it.

A backward does not see the flag of the code that called `backward()`. Whatever it recomputes gets the flag that its
forward had, which two patches in `patches.py` store on autograd's objects.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fp8pass._torch import dynamo

_ATTRIBUTE = "_fp8pass_disabled"
# Dynamo skips a frame that names neither torch nor a tensor, so the functions below reach these through globals.
_current_backward = torch._C._current_graph_task_id
_current_node = torch._C._current_autograd_node  # type: ignore[attr-defined]


class _State(threading.local):
    setting = (False, -1)  # the flag, and the id of the backward in which it was set, or -1 outside any


_STATE = _State()


def _is_set() -> bool:
    value, backward = _STATE.setting
    return value if backward == _current_backward() else remembered_flag(_current_node())


def remember_flag(owner: object) -> None:
    if _is_set():
        setattr(owner, _ATTRIBUTE, True)


def remembered_flag(owner: object) -> bool:
    return getattr(owner, _ATTRIBUTE, False)


def guard_on_flag() -> None:
    """Reuse the code that Dynamo is compiling only while the flag is as it is now."""
    now = _is_set()
    dynamo.install_state_guard(lambda: _is_set() == now, f"fp8pass.disabled() is {'on' if now else 'off'}")


def _read_while_tracing() -> bool:
    guard_on_flag()
    return _is_set()


# What torch.compiler.assume_constant_result does, without importing Dynamo: it calls this rather than trace it.
_read_while_tracing._dynamo_marked_constant = True  # type: ignore[attr-defined]


def flag() -> bool:
    return _read_while_tracing() if torch.compiler.is_dynamo_compiling() else _is_set()


def _exchange(setting: tuple[bool, int]) -> tuple[bool, int]:
    before, _STATE.setting = _STATE.setting, setting
    return before


# Dynamo breaks the graph at this call. If it traced the write, that would happen only after the graph had run.
_exchange._torchdynamo_disable = True  # type: ignore[attr-defined]


@contextmanager
def flag_set(value: bool) -> Iterator[None]:
    before = _exchange((value, _current_backward()))
    try:
        yield
    finally:
        _exchange(before)


def is_in_function_forward() -> bool:
    """Whether the forward of an eager autograd Function is running. Unlike no_grad, it turns forward-mode AD off."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def guard_on_function_forward() -> None:
    now = is_in_function_forward()
    dynamo.install_state_guard(lambda: is_in_function_forward() == now, f"inside an autograd Function is {now}")
