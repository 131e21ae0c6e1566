"""disabled(): run converted layers in the model's own precision for a while."""

from __future__ import annotations

from contextlib import AbstractContextManager

from fp8pass._torch import patches, thread_state

is_disabled = thread_state.flag


def disabled() -> AbstractContextManager[None]:
    """A context, or decorator, in which converted layers keep the model's precision. Frozen layers stay frozen.

    It covers this thread's calls of what an fp8pass backend compiled and of what `convert_linears_to_fp8` converted.
    Compiled code gets a second version the first time, so switching costs nothing afterwards. A checkpoint
    recomputes in the precision of its forward, wherever `backward()` is called.
    """
    patches.apply("disabled")
    return thread_state.flag_set(True)
