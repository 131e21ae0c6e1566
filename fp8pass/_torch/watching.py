"""Private APIs for seeing what a call of a model does: its eager ops, and the Python that Dynamo has traced."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType
from typing import Any

from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from fp8pass._torch import calls, dynamo

leaves = tree_leaves
unwatched = _disable_current_modes


class EagerOps(TorchDispatchMode):
    """Hands each eager op to `run(op, args, kwargs)`. Unlike most modes, it does not keep Dynamo from compiling."""

    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()
        self._run = run
        calls.never_trace_frame(EagerOps.__torch_dispatch__, nor_callees=True)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(op, args, kwargs or {})


def traced_code() -> set[CodeType]:
    """Return the code of the frame being compiled, and of the functions that were inlined into it."""
    return set(dynamo.current_output().tracing_context.traced_code)


def changed_objects() -> list[Any]:
    """Return the objects from outside that the frame being compiled changes, with None for a container or a global."""
    effects = dynamo.current_output().side_effects
    changed = [each for each in effects.id_to_variable.values() if each.source and effects.is_modified(each)]
    return [vars(each).get("value") for each in changed]


def own_tensors(module: nn.Module) -> list[Any]:
    """Return a module's own parameters and buffers, any of which may be None. It is quicker than the iterators."""
    return [*module._parameters.values(), *module._buffers.values()]
