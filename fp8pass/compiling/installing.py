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
from fp8pass.compiling import kv_cache, routes, tails
from fp8pass.compiling.blocks import Compiler, block_calls
from fp8pass.compiling.usage import Usage
from fp8pass.ops.disabling import is_disabled

# A block has a version for each of training, evaluation, prefill and decoding, with and without a mask, and first
# with static sizes and then dynamic ones. Past Dynamo's own limit of 8 it would run eagerly.
_RECOMPILE_LIMIT = 64
_TAKEN_IN = (
    "a torch.compile with fullgraph=True and another backend has taken in a model that compile_ had compiled, "
    "so that call runs without FP8; drop that fullgraph=True, or give that compile the backend that compile_ returned"
)

# It takes whether the caller is an eager checkpoint, then the module's arguments and keywords.
Run = Callable[[bool, tuple[Any, ...], dict[str, Any]], Any]


class Compilers(NamedTuple):
    usual: Compiler
    with_cuda_graphs: Compiler


def _spread(function: Callable[..., Any]) -> Run:
    return lambda checkpointed, args, kwargs: function(*args, **kwargs)


def _around_blocks(compiled: Run, eager: Run) -> Run:
    """With `fused_lm_head=True`, TRL's trainers run a head and loss of their own, whose shapes depend on the data."""
    return lambda checkpointed, args, kwargs: (eager if kwargs.get("fused_lm_head") else compiled)(
        checkpointed, args, kwargs
    )


def _is_wrapped(module: nn.Module) -> bool:
    """Whether something, such as accelerate's autocast, stands between a module's call and its class's `forward`."""
    return "forward" in vars(module) or calls.has_other_hooks(module)


def _with_tail(module: nn.Module, split: tails.Split, compiler: Compiler) -> Run:
    """A wrapper would call the uncut `forward`, so a wrapped module is compiled whole instead."""
    forward, whole = functools.partial(split.forward(compiler), module), compiler(calls.compilable_call(module))

    def run(checkpointed: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return whole(*args, **kwargs) if _is_wrapped(module) else calls.call_with_forward(module, forward, args, kwargs)

    return run


def _runs(model: nn.Module, route: routes.Route, compiler: Compiler) -> dict[nn.Module, Run]:
    runs = {module: _spread(calls.plain_call(module)) for module in [*routes.generators(model), *route.eager]}
    for module in [*route.parts, *route.outer, *route.standby]:
        runs[module] = _spread(compiler(calls.compilable_call(module)))
    for module in route.outer if route.blocks else ():
        runs[module] = _around_blocks(runs[module], _spread(calls.plain_call(module)))
    for module, split in route.splits.items():
        runs[module] = _with_tail(module, split, compiler)
    return runs | block_calls(route.blocks, compiler) | block_calls(route.pieces, compiler)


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
        self.runs, self._running = _runs(model, route, compilers.usual), _Running()
        self._usage, self._audited = Usage(model, route), set[type]()
        self._entered_alone: set[nn.Module] = set()
        self._coverage.manage(model, self._usage)

    @functools.cached_property
    def _runs_with_cuda_graphs(self) -> dict[nn.Module, Run]:
        return _runs(self._model, self._route, self._compilers.with_cuda_graphs)

    def install(self, module: nn.Module, inlines: bool, applies: Callable[[nn.Module], bool] | None) -> None:
        """Replace a module's call.

        Args:
            inlines: A graph for an fp8pass backend takes the module in. Any other graph breaks at it if it may.
            applies: Says at each call whether to use the compiled code. With None, every call does.
        """
        plain, untraced = calls.plain_call(module), torch.compiler.disable(self._run)

        @torch.compiler.assume_constant_result
        def is_inlined() -> bool:
            return applies is not None or self._is_inlined(inlines)

        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return plain(*args, **kwargs) if is_inlined() else untraced(module, None, args, kwargs)
            if applies is not None and not applies(module):
                return plain(*args, **kwargs)
            return untraced(module, calls.enclosing_compiler(), args, kwargs)

        calls.never_trace_frame(call)
        calls.replace_call(module, call, seen_by_dynamo=applies is None)

    def is_entered_alone(self, module: nn.Module) -> bool:
        """Whether a module is called from outside the model. A checkpoint's recomputation does as its forward did."""
        if self._running.runs is not None:
            self._entered_alone.discard(module)
        elif not calls.is_in_backward():
            self._entered_alone.add(module)
        return module in self._entered_alone

    def _is_inlined(self, inlines: bool) -> bool:
        ours = isinstance(calls.tracer_backend(), Fp8Backend)
        if not calls.tracer_needs_one_graph():
            return ours and (inlines or any(map(_is_wrapped, self._route.splits)))
        if not ours and not calls.tracer_exports():
            if self._strict:
                raise RuntimeError(_TAKEN_IN)
            self._coverage.notify(_TAKEN_IN)
        return True

    def _run(self, module: nn.Module, enclosing: Any, args: Any, kwargs: Any) -> Any:
        checkpointed = calls.is_called_by_checkpoint()
        if not is_disabled():
            self._usage.called.add(module)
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
        if type(module) not in self._audited and not is_disabled() and not calls.is_in_backward():
            missed = self._coverage.audit(self._model, warns=not self._strict)
            if missed and self._strict:
                raise RuntimeError(f"{missed} Exclude them, or pass strict=False.")
            self._audited.add(type(module))
        return result


def _is_in_eager_checkpoint(module: nn.Module) -> bool:
    return calls.is_under_checkpoint()


def install(model: nn.Module, route: routes.Route, backend: Fp8Backend, compilers: Compilers, strict: bool) -> None:
    """Replace the calls of a route's modules, and remove those of an earlier `compile_`."""
    model_calls, compiled = _Calls(model, route, backend, compilers, strict), {*route.parts, *route.outer}
    conditions: dict[nn.Module, Callable[[nn.Module], bool]] = dict.fromkeys(route.pieces, _is_in_eager_checkpoint)
    conditions |= dict.fromkeys(route.standby, model_calls.is_entered_alone)
    for condition in (
        _is_in_eager_checkpoint,
        _Calls.is_entered_alone,
        calls.is_under_checkpoint,
        calls.is_in_backward,
    ):
        calls.never_trace_frame(condition)
    for module in model.modules():
        calls.remove_call(module)
        if module in model_calls.runs and not (module in conditions and calls.is_compiled(module)):
            model_calls.install(module, module in compiled, conditions.get(module))
