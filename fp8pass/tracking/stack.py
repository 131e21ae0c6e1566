"""What the Python stack says about the model that is running."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any

from torch import nn

from fp8pass._torch import dynamo

_NEAR = 16  # frames: ours, and the decorators of a model's `forward`


def _frames() -> Iterator[FrameType]:
    """The stack, innermost first. It starts above the caller, which would otherwise hold its own frame in a cycle."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> nn.Module | None:
    """The module whose method a frame runs."""
    code = frame.f_code
    if not code.co_argcount or code.co_varnames[0] != "self":
        return None
    variables = frame.f_locals
    instance = variables.get("self")
    # Before Python 3.13, `f_locals` is a copy that stays on the frame, and would keep a training loop's tensors of
    # this moment alive. More references than the frame's and our two mean that its code holds on to `locals()`.
    if type(variables) is dict and sys.getrefcount(variables) <= 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            variables.pop(name, None)
    return instance if isinstance(instance, nn.Module) and hasattr(instance, "training") else None


def running_modules() -> list[nn.Module]:
    """The modules that have a method on the stack, outermost first."""
    found = [module for module in map(_module_of, _frames()) if module is not None]
    return list(dict.fromkeys(reversed(found)))


def arguments_of_caller(modules: Collection[nn.Module], names: Collection[str]) -> dict[str, Any]:
    """Return the named variables of the nearest `forward` of one of these modules that is among the last few frames."""
    for frame in itertools.islice(_frames(), _NEAR):
        if "labels" in frame.f_code.co_varnames:
            variables = frame.f_locals
            if any(variables.get(frame.f_code.co_varnames[0]) is module for module in modules):
                return {name: variables[name] for name in names if name in variables}
    return {}


def place_in_call(holds_model: Callable[[nn.Module], bool], compiled_function: bool) -> tuple[object, ...]:
    """The lines being run, from here up to the outermost call of a model. It is empty if there is no such call.

    With `compiled_function`, a function that was given to torch.compile may stand in for that call.
    """
    frames = list(_frames())
    ends = [n for n, frame in enumerate(frames) if (module := _module_of(frame)) is not None and holds_model(module)]
    if not ends and compiled_function:
        ends = [n for n, frame in enumerate(frames) if dynamo.is_compile_wrapper(frame)]
    lines = frames[: ends[-1] + 1] if ends else []
    return tuple((f.f_code.co_filename, f.f_lineno) for f in lines if f.f_globals.get("__package__") != __package__)
