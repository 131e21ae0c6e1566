"""A flag that belongs to a thread, follows it into the threads that run its backward, and is guarded on when traced."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fp8pass._torch import dynamo

_KEY = "fp8pass.disabled"


def _is_set() -> bool:
    return torch._C._is_key_in_tls(_KEY) and torch._C._get_obj_in_tls(_KEY)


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


@contextmanager
def flag_set(value: bool) -> Iterator[None]:
    before = _is_set()
    torch._C._stash_obj_in_tls(_KEY, value)
    try:
        yield
    finally:
        torch._C._stash_obj_in_tls(_KEY, before)


def is_in_function_forward() -> bool:
    """Whether the forward of an eager autograd Function is running. Unlike no_grad, it turns forward-mode AD off."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def guard_on_function_forward() -> None:
    now = is_in_function_forward()
    dynamo.install_state_guard(lambda: is_in_function_forward() == now, f"inside an autograd Function is {now}")
