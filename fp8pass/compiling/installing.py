"""Give each module of a route its call, and check the model's coverage when the first forward returns."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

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


class Compilers(NamedTuple):
    usual: Compiler
    with_cuda_graphs: Compiler


def _spread(function: Callable[..., Any]) -> Run:
    return lambda checkpointed, args, kwargs: function(*args, **kwargs)


def _runs(model: nn.Module, route: routes.Route, compiler: Compiler) -> dict[nn.Module, Run]:
    eager = {module: _spread(calls.plain_call(module)) for module in [*routes.generators(model), *route.eager]}
    compiled = {module: _spread(compiler(calls.compilable_call(module))) for module in [*route.parts, *route.outer]}
    return eager | compiled | block_calls(route.blocks, compiler)


class _Running(threading.local):
    runs: dict[nn.Module, Run] | None = None  # of the outermost call in this thread


class _Calls:
    """The calls into one model. The outermost in each thread applies Dynamo's settings."""

    def __init__(
        self, model: nn.Module, route: routes.Route, backend: Fp8Backend, compilers: Compilers, strict: bool
    ) -> None:
        self._model, self._route, self._compilers = model, route, compilers
        self._coverage, self._strict = backend.coverage, strict
        self._settings = calls.call_settings(
            strict, _RECOMPILE_LIMIT if route.blocks else None, kv_cache.DYNAMIC_SOURCES if route.blocks else None
        )
        self.runs, self._forwards = _runs(model, route, compilers.usual), set(routes.generators(model))
        self._running, self._checked = _Running(), False

    @functools.cached_property
    def _runs_with_cuda_graphs(self) -> dict[nn.Module, Run]:
        return self.runs | _runs(self._model, self._route, self._compilers.with_cuda_graphs)

    def install(self, module: nn.Module, inlines: bool) -> None:
        """`inlines` says whether a graph that an fp8pass backend is to compile takes the module in, or breaks at it."""
        plain, untraced = calls.plain_call(module), torch.compiler.disable(self._run)

        @torch.compiler.assume_constant_result
        def is_inlined() -> bool:
            return calls.tracer_needs_one_graph() or (inlines and isinstance(calls.tracer_backend(), Fp8Backend))

        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return plain(*args, **kwargs) if is_inlined() else untraced(module, None, args, kwargs)
            return untraced(module, calls.enclosing_compiler(), args, kwargs)

        calls.never_trace_frame(call)
        calls.replace_call(module, call)

    def _run(self, module: nn.Module, enclosing: Any, args: Any, kwargs: Any) -> Any:
        checkpointed = calls.is_called_by_checkpoint()
        if (runs := self._running.runs) is not None:
            return runs[module](checkpointed, args, kwargs)
        # transformers compiles each decoding step with CUDA graphs if the cache is static. Our code runs in its place.
        replays = bool(enclosing) and not torch.is_grad_enabled() and calls.asks_for_cuda_graphs(enclosing)
        runs = self._running.runs = self._runs_with_cuda_graphs if replays else self.runs
        for setting in self._settings:
            setting.enter()
        try:
            with calls.one_cuda_graph_step() if replays else contextlib.nullcontext():
                result = runs[module](checkpointed, args, kwargs)
        finally:
            self._running.runs = None
            for setting in self._settings:
                setting.leave()
        if module in self._forwards and not self._checked:
            missed = self._coverage.audit(self._model, warns=not self._strict)
            if missed and self._strict:
                raise RuntimeError(f"{missed} Exclude them, or pass strict=False.")
            self._checked = True
        return result


def install(model: nn.Module, route: routes.Route, backend: Fp8Backend, compilers: Compilers, strict: bool) -> None:
    """Replace the calls of a route's modules, and remove those of an earlier `compile_`."""
    model_calls, compiled = _Calls(model, route, backend, compilers, strict), {*route.parts, *route.outer}
    for module in model.modules():
        if module in model_calls.runs:
            model_calls.install(module, inlines=module in compiled)
        elif calls.was_replaced(module):
            calls.replace_call(module, None)
