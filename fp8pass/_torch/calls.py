"""Private APIs for replacing a module's call with a compiled one, and for the settings that such a call needs."""

from __future__ import annotations

import contextvars
import functools
import inspect
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import nn
from torch.utils import checkpoint

from fp8pass._torch import dynamo

_DEFAULT_RECOMPILE_LIMIT = 8
# A block has a version for each of training, evaluation, prefill and decoding, with and without a mask, and first
# with static sizes and then dynamic ones.
_RECOMPILE_LIMIT_OF_BLOCKS = 64
_LIBRARIES = ("torch.", "transformers.", "peft.", "trl.", "accelerate.", "bitsandbytes.", "fp8pass.")
_NO_HOOK = -1  # the ids of real hooks count up from zero


def plain_call(module: nn.Module) -> Callable[..., Any]:
    """Calls a module with its hooks, but without what `replace_call` installed."""
    return module._call_impl


def compilable_call(module: nn.Module) -> Callable[..., Any]:
    """As `plain_call`. Dynamo never starts a frame in torch.nn's own code, so that gets a frame around it."""
    from torch._dynamo.external_utils import wrap_inline

    in_torch = type(module).forward.__module__.startswith("torch.")
    return wrap_inline(module._call_impl) if in_torch else module._call_impl


class _InstalledCall(functools.partial):
    """A call that belongs to one module. In a deep copy or a pickle it becomes None, which is no call at all.

    nn.Module leaves its compiled call out of its state, but Lightning's modules and parametrized ones do not.
    """

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()


def calling_module() -> nn.Module:
    """Return the module whose installed call is asking. A shallow copy or a DataParallel replica shares that call."""
    return sys._getframe(2).f_locals["self"]


def replace_call(module: nn.Module, call: Callable[..., Any], seen_by_dynamo: bool) -> None:
    """Install a call where `module.compile()` does.

    When Dynamo traces a caller, it goes straight to the `forward` of a module whose hook tables are all empty, and so
    past the installed call (torch 2.11 to 2.16). `seen_by_dynamo` stops that with an entry for no hook, in a table
    that only describes hooks.
    """
    module._compiled_call_impl = _InstalledCall(call)
    if seen_by_dynamo:
        module._forward_hooks_with_kwargs[_NO_HOOK] = True


def remove_call(module: nn.Module) -> None:
    """Undo `replace_call`, if it was applied."""
    if isinstance(module._compiled_call_impl, _InstalledCall):
        module._compiled_call_impl = None
        module._forward_hooks_with_kwargs.pop(_NO_HOOK, None)


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def has_own_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def hooks_of(module: nn.Module) -> list[tuple[int, Callable[..., Any]]]:
    """Return the forward hooks and pre-hooks of a module, each with its id."""
    return [*module._forward_pre_hooks.items(), *module._forward_hooks.items()]


def hooked_structure(model: nn.Module) -> list[object]:
    """Return a value that changes with any of a model's modules or hooks, or [] if the user has no forward hook in it.

    This runs for each padded batch, and `modules()` would spend most of its time on names.
    """
    modules, seen = [model], {id(model), id(None)}
    for module in modules:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(cast(nn.Module, child))
    hooked = (module for module in modules if module._forward_hooks or module._forward_pre_hooks)
    if not (own := [key for module in hooked for key, hook in hooks_of(module) if not is_from_library(hook)]):
        return []
    parts = [
        (id(m), m.training, id(vars(m).get("forward")), *m._backward_hooks, *m._backward_pre_hooks) for m in modules
    ]
    return [*own, *parts]


def is_from_library(function: Callable[..., Any]) -> bool:
    """Whether a hook or a `forward` belongs to a library whose ways are known, rather than to the user."""
    function = inspect.unwrap(function)
    return str(getattr(getattr(function, "func", function), "__module__", "")).startswith(_LIBRARIES)


def has_other_hooks(module: nn.Module) -> bool:
    """Whether a module has a backward hook of the deprecated kind, or any hook is registered for all modules."""
    everywhere = nn.modules.module
    return bool(
        (module._backward_hooks and not module._is_full_backward_hook)
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
    )


def never_trace_frame(function: Callable[..., Any], nor_callees: bool = False) -> None:
    """Dynamo starts no frame at this function. By default it still may at those that the function calls."""
    from torch._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    callees = FrameAction.SKIP if nor_callees else FrameAction.DEFAULT
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, callees))


def with_own_code(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Copy a function. Dynamo keeps compiled versions, their limit and the sizes seen so far by code object."""
    code = function.__code__.replace(co_name=name)
    return types.FunctionType(code, function.__globals__, name, function.__defaults__, function.__closure__)


# Returns None unless Dynamo is watching for frames to compile. It is written in C, so it makes no frame itself.
frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback


def without_compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that each frame under it runs compiled code if there is a match, and eagerly otherwise."""
    return torch._dynamo.run(function)


def mark_dynamic(tensor: torch.Tensor, dims: list[int]) -> None:
    """Have Dynamo trace these sizes as symbols from the first call on, unless the code needs their values."""
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)


def tracer_needs_one_graph() -> bool:
    """Whether the frame that Dynamo is tracing would fail at a graph break."""
    tracer = dynamo.current_output().root_tx
    return bool(tracer.one_graph or tracer.export)


def tracer_exports() -> bool:
    return bool(dynamo.current_output().export) or torch.compiler.is_exporting()


def tracer_backend() -> Any:
    """What the user passed as `backend` for the frame that Dynamo is tracing, without torch's wrappers."""
    return _innermost(dynamo.current_output().compiler_fn)


def _innermost(backend: Any) -> Any:
    holder = getattr(backend, "__self__", backend)  # DDP's optimizer gives Dynamo a method
    for name in ("_torchdynamo_orig_backend", "compiler_fn", "backend_compile_fn"):
        if (inner := getattr(holder, name, None)) is not None and inner is not backend:
            return _innermost(inner)
    return backend


class Setting:
    """Changes to one of torch's config modules that hold while any call that entered them is running.

    torch 2.11 keeps one value for the process, so the last thread to leave restores it. Later releases keep one for
    each thread.
    """

    def __init__(self, config: Any, **changes: Any) -> None:
        self._change = config._make_closure_patcher(**changes)
        per_thread = isinstance(config._config[next(iter(changes))].user_override, contextvars.ContextVar)
        self._state: Any = threading.local() if per_thread else types.SimpleNamespace()
        self._lock = threading.Lock()

    def enter(self) -> None:
        with self._lock:
            users = getattr(self._state, "users", 0)
            if not users:
                self._state.revert = self._change()
            self._state.users = users + 1

    def leave(self) -> None:
        with self._lock:
            self._state.users -= 1
            if not self._state.users:
                self._state.revert()


@functools.cache
def _setting(name: str, value: Any) -> Setting:
    from torch._dynamo import config

    return Setting(torch.compiler.config if name == "dynamic_sources" else config, **{name: value})


def call_settings(strict: bool, by_blocks: bool) -> list[Setting]:
    """Dynamo's settings for the calls into one model. A limit that the user has changed stays as it is."""
    from torch._dynamo import config

    wanted: dict[str, Any] = {
        # Checkpointed code may have side effects, as transformers' has, which would otherwise make it run eagerly.
        dynamo.CHECKPOINT_FLAG: True,
        # By default Dynamo does not check that a module is still without hooks, nor look at a parameter again while
        # the dict that holds it is unchanged. It would miss a new hook, and a weight that is frozen or moved.
        "skip_nnmodule_hook_guards": False,
        "skip_tensor_guards_with_matching_dict_tags": False,
        "use_recursive_dict_tags_for_guards": False,
        "skip_guards_on_constant_func_defaults": False,  # as in a hook for each block: `lambda *args, index=index: ...`
    }
    if strict:
        wanted["fail_on_recompile_limit_hit"] = True
    if by_blocks:
        wanted["optimize_ddp"] = False  # DDP overlaps its reductions with the next block, so no block need be split
        if config.recompile_limit == _DEFAULT_RECOMPILE_LIMIT:
            wanted["recompile_limit"] = _RECOMPILE_LIMIT_OF_BLOCKS
    return [_setting(name, value) for name, value in wanted.items()]


def symbolic_layer_index() -> Setting:
    """The setting under which Dynamo traces each `layer_idx` attribute as a symbol."""
    sources = [torch.compiler.config.dynamic_sources, dynamo.LAYER_INDEX.pattern]
    return _setting("dynamic_sources", ",".join(dict.fromkeys(",".join(filter(None, sources)).split(","))))


def is_called_by_checkpoint() -> bool:
    """Whether `checkpoint` was given just the module whose installed call is running.

    Only the plain non-reentrant form counts. A selective checkpoint's contexts are already active by now, and the
    reentrant form runs its function from elsewhere. Without gradients, a checkpoint does nothing.
    """
    if not torch.is_grad_enabled() or not is_under_checkpoint():
        return False
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code is not nn.Module._wrapped_call_impl.__code__:
        frame = frame.f_back  # our own few frames
    caller = frame and frame.f_back
    if (
        caller is None
        or caller.f_globals is not vars(checkpoint)
        or caller.f_code.co_name not in ("checkpoint", "_checkpoint_impl")
    ):
        return False
    options = caller.f_locals
    return options.get("context_fn") is checkpoint.noop_context_fn and not options.get("debug")


def end_checkpoints(error: Exception) -> None:
    """End the eager checkpoints that an exception has left. torch 2.11 keeps their hooks until it frees a generator."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        for value in frame.f_locals.values() if frame.f_globals is vars(checkpoint) else ():
            if isinstance(value, types.GeneratorType):
                value.close()


def is_under_checkpoint() -> bool:
    """Whether an eager non-reentrant checkpoint is running its function, forward or again in the backward."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == checkpoint.__name__


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@contextmanager
def outside_checkpoint() -> Iterator[None]:
    """Hide saved tensors from the innermost eager checkpoint, which then has nothing to recompute."""
    autograd: Any = torch._C._autograd
    hooks = autograd._top_saved_tensors_default_hooks(True)
    autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        autograd._push_saved_tensors_default_hooks(*hooks)


class _WithForward:
    """A module as nn.Module's own call sees it, but with another `forward`."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self._module, self.forward = module, forward

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._module, name)
        if name in ("_forward_hooks", "_forward_pre_hooks"):
            return {key: functools.partial(_call_hook, hook, self._module) for key, hook in found.items()}
        return found

    def _get_backward_pre_hooks(self) -> list[Callable[..., Any]]:
        return [functools.partial(_call_hook, hook, self._module) for hook in self._module._backward_pre_hooks.values()]

    def _get_backward_hooks(self) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
        return [functools.partial(_call_hook, hook, self._module) for hook in self._module._backward_hooks.values()], []


def _call_hook(hook: Callable[..., Any], module: nn.Module, stand_in: _WithForward, *args: Any) -> Any:
    return hook(module, *args)


def call_with_forward(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a module with its own hooks, but with another function in place of its `forward`."""
    return nn.Module._call_impl(_WithForward(module, forward), *args, **kwargs)  # type: ignore[arg-type]
