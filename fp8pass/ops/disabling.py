"""disabled(): run converted layers in the model's own precision for a while."""

from __future__ import annotations

from contextlib import AbstractContextManager

from fp8pass._torch import thread_state

is_disabled = thread_state.flag


def disabled() -> AbstractContextManager[None]:
    """A context, or decorator, in which converted layers keep the model's precision. Frozen layers stay frozen.

    It covers this thread's calls of what an fp8pass backend compiled and of what `convert_linears_to_fp8` converted.
    Compiled code gets a second version the first time, so switching costs nothing afterwards. If a checkpoint
    recomputes eagerly, call `backward()` on the same side of it as the forward.
    """
    return thread_state.flag_set(True)
