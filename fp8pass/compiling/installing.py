"""Give each module of a route its call, and check the model's coverage when the first forward returns."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from fp8pass._torch import calls, inductor
from fp8pass.backend import Fp8Backend
from fp8pass.compiling import routes, trainers
from fp8pass.compiling.blocks import BlockCall, Compiler, block_calls
from fp8pass.compiling.forward import Forward
from fp8pass.compiling.memory import MemoryBudget
from fp8pass.compiling.padding import Padding, PaddingWasNeeded
from fp8pass.compiling.usage import Usage
from fp8pass.generation import entry
from fp8pass.ops.disabling import is_disabled

_TAKEN_IN = (
    "a torch.compile with fullgraph=True and another backend has taken in a model that compile_ had compiled, "
    "so that call runs without FP8; drop that fullgraph=True, or give that compile the backend that compile_ returned"
)

# It takes the model's call, whether the caller is an eager checkpoint, and the module's arguments and keywords.
Run = Callable[[Forward, bool, tuple[Any, ...], dict[str, Any]], Any]
Condition = Callable[[nn.Module, bool], bool]  # it also learns whether the call follows a graph break


class Options(NamedTuple):
    """Those of `compile_` that concern the calls rather than the backend."""

    compiler: Callable[..., Any]  # torch.compile with the backend, to which `options` and `dynamic` can be added
    settings: dict[str, Any]
    dynamic: bool | None
    strict: bool
    skip_padding: bool | None
    memory_budget: float | None
    generation: bool

    def make_compiler(self, dynamic: bool | None = None, **others: Any) -> Compiler:
        others |= {"options": self.settings or None, "dynamic": dynamic or self.dynamic}
        return functools.partial(self.compiler, **others)


def _eagerly(module: nn.Module) -> Run:
    plain = calls.plain_call(module)

    def run(forward: Forward, checkpointed: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = plain(*args, **kwargs)
        forward.padding.mark_dynamic([result])
        return result

    return run


def _compiled(module: nn.Module, compiler: Compiler) -> Run:
    compiled = functools.cache(lambda: compiler(calls.compilable_call(module)))

    def run(forward: Forward, checkpointed: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward.padding.mark_dynamic([args, kwargs])
        return compiled()(*args, **kwargs)

    return run


def _around_blocks(module: nn.Module, compiler: Compiler) -> Run:
    """Compile a module that holds the blocks, except in the calls where a trainer has it do something else.

    With `fused_lm_head=True`, TRL's trainers run a head whose shapes depend on the data. Others replace `forward` with
    their whole loss for one call, and a trace of that would take in their teacher.
    """
    compiled, eager = _compiled(module, compiler), _eagerly(module)

    def run(forward: Forward, checkpointed: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        own = vars(module).get("forward")
        replaced = own and inspect.unwrap(getattr(own, "__func__", own)) is not inspect.unwrap(type(module).forward)
        return (eager if replaced or kwargs.get("fused_lm_head") else compiled)(forward, checkpointed, args, kwargs)

    return run


class _Running(threading.local):
    """The outermost call in this thread."""

    forward: Forward | None = None
    varying: tuple[int, int] | None = None
    is_eager = False


class _Calls:
    """The calls into one model. The outermost in each thread applies Dynamo's settings."""

    def __init__(self, model: nn.Module, route: routes.Route, backend: Fp8Backend, options: Options) -> None:
        self._model, self._route, self._backend, self._options = model, route, backend, options
        self._settings = calls.call_settings(options.strict, by_blocks=bool(route.blocks))
        self._memory = MemoryBudget(options.memory_budget)
        holders = [*route.around_blocks, *route.eager]
        self._padding = Padding(options.skip_padding, holders, route.blocks, backend.coverage)
        self._callers: dict[nn.Module, list[BlockCall]] = {}  # the compiled calls above each module inside a block
        self._children = {child for block in route.blocks for child in route.children_with_layers(block)}
        self.runs, self._running = self._make_runs(), _Running()
        self._usage, self._audited = Usage(model, route), set[type]()
        self._entered_alone: set[nn.Module] = set()
        backend.coverage.manage(model, self._usage)
        self.blocks, self.note = set(route.blocks), backend.coverage.note
        has_graph_option = "triton.cudagraphs" in options.settings or inductor.uses_cuda_graphs(options.settings)
        self.without_replay = "compile_ was told how to use CUDA graphs" if has_graph_option else None
        generations = (entry.install_(module, self, options.generation) for module in routes.generators(model))
        self._generations = [generation for generation in generations if generation is not None]

    @contextlib.contextmanager
    def _in_this_thread(self, name: str, value: object) -> Iterator[None]:
        before = getattr(self._running, name)
        setattr(self._running, name, value)
        try:
            yield
        finally:
            setattr(self._running, name, before)

    def varying(self, rows: int, length: int) -> contextlib.AbstractContextManager[None]:
        return self._in_this_thread("varying", (rows, length) if length > 1 else None)

    def eagerly(self) -> contextlib.AbstractContextManager[None]:
        return self._in_this_thread("is_eager", True)

    def _make_runs(self) -> dict[nn.Module, Run]:
        route, compiler = self._route, self._options.make_compiler()
        runs = {module: _eagerly(module) for module in [*routes.generators(self._model), *route.eager]}
        runs |= {module: _compiled(module, compiler) for module in [*route.outside_blocks, *route.if_called_alone]}
        runs |= {m: (_around_blocks if route.blocks else _compiled)(m, compiler) for m in route.around_blocks}
        blocks = block_calls(route.blocks, compiler, self._backend)
        children = block_calls(self._children, compiler, self._backend, are_children=True)
        for caller, call in {**blocks, **children}.items():
            for module in [*route.layers_in(caller), *(route.children_with_layers(caller) if caller in blocks else ())]:
                self._callers.setdefault(module, []).append(call)
        layers = [module for module in self._callers if module in route.layers]
        for_layers = self._options.make_compiler(dynamic=self._options.dynamic is None)
        return runs | blocks | children | block_calls(layers, for_layers, self._backend, are_children=True)

    def condition_for(self, module: nn.Module) -> Condition | None:
        """Return what says at each call whether a module runs compiled by itself, or None if it always does."""
        if module in self._callers:
            return self._is_in_eager_block
        return self._is_entered_alone if module in self._route.if_called_alone else None

    def _is_in_eager_block(self, module: nn.Module, follows_break: bool) -> bool:
        """Whether a module inside a block, which eager code is calling, compiles by itself.

        If the graph breaks inside the block's own checkpoint, the whole block is eager, and its children do. Its layers
        do if it has stopped compiling, or if the graph has broken at their call: Dynamo starts no frame in nn.Linear.
        """
        if any(call.stopped_compiling for call in self._callers[module]):
            return module in self._route.layers
        if follows_break and module in self._route.layers:
            return True
        return module in self._children and calls.is_under_checkpoint()

    def _is_entered_alone(self, module: nn.Module, follows_break: bool) -> bool:
        """Whether a module is called from outside the model. A checkpoint's recomputation does as its forward did."""
        if self._running.forward is not None:
            self._entered_alone.discard(module)
        elif not calls.is_in_backward():
            self._entered_alone.add(module)
        return module in self._entered_alone

    def install(self, module: nn.Module, applies: Condition | None) -> None:
        """Replace a module's call. Another compile that meets it breaks its graph there, if it may."""
        plain, untraced = calls.plain_call(module), torch.compiler.disable(self._run)
        joins_our_graphs = module in self._route.outside_blocks or module in self._route.around_blocks

        @torch.compiler.assume_constant_result
        def is_inlined() -> bool:
            return applies is not None or self._is_inlined(joins_our_graphs)

        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return plain(*args, **kwargs) if is_inlined() else untraced(module, args, kwargs)
            called = calls.calling_module()
            if called is not module or (
                applies is not None and not applies(module, calls.frame_callback() is not None)
            ):
                return calls.plain_call(called)(*args, **kwargs)
            return untraced(module, args, kwargs)

        calls.never_trace_frame(call)
        calls.replace_call(module, call, seen_by_dynamo=applies is None)

    def _is_inlined(self, joins_our_graphs: bool) -> bool:
        ours = isinstance(calls.tracer_backend(), Fp8Backend)
        if not calls.tracer_needs_one_graph():
            return ours and joins_our_graphs
        if not ours and not calls.tracer_exports():
            if self._options.strict:
                raise RuntimeError(_TAKEN_IN)
            self._backend.coverage.notify(_TAKEN_IN)
        return True

    def _run(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self._running.is_eager:
            return calls.plain_call(module)(*args, **kwargs)
        checkpointed = calls.is_called_by_checkpoint()
        if not is_disabled():
            self._usage.called.add(module)
        if (forward := self._running.forward) is not None:
            return self.runs[module](forward, checkpointed, args, kwargs)
        losses = trainers.losses_of(trainers.notice_trainer_(self._model, self._backend))
        for generation in self._generations if torch.is_grad_enabled() else ():
            generation.release()
        for setting in self._settings:
            setting.enter()
        try:
            result = self._run_outermost(module, checkpointed, args, kwargs, losses)
        except PaddingWasNeeded as error:
            calls.end_checkpoints(error)
            result = self._run_outermost(module, checkpointed, args, kwargs, losses)
        finally:
            self._running.forward = None
            for setting in self._settings:
                setting.leave()
        if type(module) not in self._audited and not is_disabled() and not calls.is_in_backward():
            missed = self._backend.coverage.audit(self._model, warns=not self._options.strict)
            if missed and self._options.strict:
                raise RuntimeError(f"{missed} Exclude them, or pass strict=False.")
            self._audited.add(type(module))
        return result

    def _run_outermost(self, module: nn.Module, checkpointed: bool, args: Any, kwargs: Any, losses: list[Any]) -> Any:
        batch = self._padding.begin(module, args, kwargs, losses, dynamic=self._options.dynamic is not False)
        batch.varying = self._running.varying
        forward = self._running.forward = Forward(batch, self._memory)
        result = self.runs[module](forward, checkpointed, args, kwargs)
        batch.end()
        return result


def install(model: nn.Module, route: routes.Route, backend: Fp8Backend, options: Options) -> None:
    """Replace the calls of a route's modules, and remove those of an earlier `compile_`."""
    model_calls = _Calls(model, route, backend, options)
    conditions = (_Calls._is_in_eager_block, _Calls._is_entered_alone, calls.is_under_checkpoint, calls.is_in_backward)
    for function in (*conditions, calls.calling_module, calls.plain_call):  # these run while Dynamo watches for frames
        calls.never_trace_frame(function, nor_callees=True)
    for module in model.modules():
        calls.remove_call(module)
        applies = model_calls.condition_for(module)
        if module in model_calls.runs and not (applies and calls.is_compiled(module)):
            model_calls.install(module, applies)
