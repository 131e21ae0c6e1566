"""Give each module of a route its call, and check the model's coverage when the first forward returns."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fp8pass._torch import calls
from fp8pass.backend import Fp8Backend
from fp8pass.compiling import kv_cache, routes
from fp8pass.compiling.blocks import Compiler, block_calls

# A block has a version for each of training, evaluation, prefill and decoding, with and without a mask, and first
# with static sizes and then dynamic ones. Past Dynamo's own limit of 8 it would run eagerly.
_RECOMPILE_LIMIT = 64

Run = Callable[[bool, tuple[Any, ...], dict[str, Any]], Any]


def _spread(function: Callable[..., Any]) -> Run:
    return lambda checkpointed, args, kwargs: function(*args, **kwargs)


class _Calls:
    """The calls into one model. The outermost in each thread applies Dynamo's settings."""

    def __init__(self, model: nn.Module, route: routes.Route, backend: Fp8Backend, strict: bool) -> None:
        self._model, self._coverage, self._strict = model, backend.coverage, strict
        self._settings = calls.call_settings(
            strict, _RECOMPILE_LIMIT if route.blocks else None, kv_cache.DYNAMIC_SOURCES if route.blocks else None
        )
        self._thread, self._checked = threading.local(), False

    def install(self, module: nn.Module, run: Run, *, inlines: bool, is_forward: bool) -> None:
        """`inlines` says whether a graph that an fp8pass backend is to compile takes the module in, or breaks at it."""
        plain, untraced = calls.plain_call(module), torch.compiler.disable(self._run)

        @torch.compiler.assume_constant_result
        def is_inlined() -> bool:
            return calls.tracer_needs_one_graph() or (inlines and isinstance(calls.tracer_backend(), Fp8Backend))

        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() and is_inlined():
                return plain(*args, **kwargs)
            return untraced(run, is_forward, args, kwargs)

        calls.never_trace_frame(call)
        calls.replace_call(module, call)

    def _run(self, run: Run, is_forward: bool, args: Any, kwargs: Any) -> Any:
        checkpointed = calls.is_called_by_checkpoint()
        if getattr(self._thread, "inside", False):
            return run(checkpointed, args, kwargs)
        self._thread.inside = True
        for setting in self._settings:
            setting.enter()
        try:
            result = run(checkpointed, args, kwargs)
        finally:
            self._thread.inside = False
            for setting in self._settings:
                setting.leave()
        if is_forward and not self._checked:
            missed = self._coverage.audit(self._model, warns=not self._strict)
            if missed and self._strict:
                raise RuntimeError(f"{missed} Exclude them, or pass strict=False.")
            self._checked = True
        return result


def install(model: nn.Module, route: routes.Route, backend: Fp8Backend, compiler: Compiler, strict: bool) -> None:
    """Replace the calls of a route's modules, and remove those of an earlier `compile_`."""
    forwards = routes.generators(model)
    runs: dict[nn.Module, Run] = {module: _spread(calls.plain_call(module)) for module in [*forwards, *route.eager]}
    compiled = {module: _spread(compiler(calls.compilable_call(module))) for module in [*route.parts, *route.outer]}
    runs |= compiled | block_calls(route.blocks, compiler)
    for module in model.modules():
        if calls.was_replaced(module):
            calls.replace_call(module, None)
    model_calls = _Calls(model, route, backend, strict)
    for module, run in runs.items():
        model_calls.install(module, run, inlines=module in compiled, is_forward=module in forwards)
