"""The compiled call of a block: shared among equal blocks, with the hooks outside it and any checkpoint inside."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fp8pass._torch import calls, thread_state
from fp8pass.backend import Fp8Backend, MustRunEagerly
from fp8pass.compiling import collected, drop_path, kv_cache
from fp8pass.compiling.forward import Forward
from fp8pass.compiling.recompiles import Recompiles
from fp8pass.ops.disabling import is_disabled
from fp8pass.ops.packing import HINTS, Hints
from fp8pass.tracking import reasons

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


def _forward(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return block.forward(*args, **kwargs)


class _Code:
    """The functions of one kind of block. Each takes the block and then its arguments."""

    def __init__(self, name: str, blocks: Collection[nn.Module], compiler: Compiler) -> None:
        self.name, self.recompiles = name, Recompiles()
        forward = calls.with_own_code(drop_path.forward if drop_path.have_own_probabilities(blocks) else _forward, name)
        self._may_compile = True

        def under_checkpoint(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # A graph break in the block makes the checkpoint eager. `forward` is then still compiled, piece by piece.
            inner = forward if torch.compiler.is_dynamo_compiling() else self.function(False, False, self._may_compile)
            return inner(block, *args, **kwargs)

        def checkpointed(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return checkpoint(lambda *inputs: under_checkpoint(block, *inputs, **kwargs), *args, use_reentrant=False)

        checkpointed = calls.with_own_code(checkpointed, f"{name}_checkpointed")
        functions = {(False, False): forward, (True, False): checkpointed}
        functions |= {(key[0], True): _with_hints(function) for key, function in functions.items()}
        self._compiling = {key: compiler(function) for key, function in functions.items()}
        self.codes = {function.__code__ for function in functions.values()}
        self._finished = {key: calls.without_compiling(function) for key, function in functions.items()}

    def function(self, checkpointed: bool, hinted: bool, may_compile: bool) -> Callable[..., Any]:
        """A hinted function takes a `Hints` before the block."""
        self._may_compile = may_compile
        return (self._compiling if may_compile else self._finished)[checkpointed, hinted]


def _with_hints(function: Callable[..., Any]) -> Callable[..., Any]:
    def hinted(hints: Hints, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        HINTS(*hints)
        return function(block, *args, **kwargs)

    return calls.with_own_code(hinted, f"{function.__name__}_hinted")


class BlockCall:
    """Runs one block through the code of its kind."""

    def __init__(
        self, block: nn.Module, code: _Code, compiler: Compiler, backend: Fp8Backend, depth: int, is_child: bool
    ) -> None:
        """`depth` counts the blocks of this kind that use a cache. A block's child gets no hints."""
        self._block, self._code, self._compiler, self._backend = block, code, compiler, backend
        self._layer_idx, self._depth, self._is_child = kv_cache.layer_index(block), depth, is_child
        self.stopped_compiling = False  # in its latest call
        backend.block_codes |= code.codes

    @functools.cached_property
    def _with_all_hooks(self) -> Callable[..., Any]:
        return self._compiler(calls.compilable_call(self._block))

    def __call__(self, forward: Forward, checkpointed: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`checkpointed` says that the caller is an eager checkpoint, whose work the compiled code then takes over.

        Outside, a checkpoint recomputes the block's last matmul for nothing and passes every saved tensor through
        Python hooks.
        """
        if calls.has_other_hooks(self._block):
            self.stopped_compiling = False
            forward.padding.read_by(_hidden_states(args, kwargs), reasons.HOOKED)
            return self._with_all_hooks(*args, **kwargs)
        if not checkpointed:
            return self._with_hooks(forward, False, args, kwargs)
        with calls.outside_checkpoint():
            return self._with_hooks(forward, True, args, kwargs)

    def _with_hooks(self, forward: Forward, checkpointed: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the block's own hooks eagerly, since FSDP2's must, and others often differ from block to block."""
        if calls.has_own_hooks(self._block):
            run = functools.partial(self._with_cache, forward, checkpointed)
            return calls.call_with_forward(self._block, run, args, kwargs)
        return self._with_cache(forward, checkpointed, *args, **kwargs)

    def _with_cache(self, forward: Forward, checkpointed: bool, /, *args: Any, **kwargs: Any) -> Any:
        windows = []
        if self._layer_idx is not None:
            windows = kv_cache.open_windows((*args, *kwargs.values()), self._layer_idx, self._depth)
        if not windows:
            return self._run(forward, checkpointed, args, kwargs)
        setting = calls.symbolic_layer_index()
        setting.enter()
        try:
            return self._run(forward, checkpointed, args, kwargs)
        finally:
            setting.leave()
            kv_cache.close_windows(windows)

    def _run(self, forward: Forward, checkpointed: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        block, code, backend, hidden = self._block, self._code, self._backend, _hidden_states(args, kwargs)
        hints = None if self._is_child or hidden is None else self._hints(forward, hidden, (*args, *kwargs.values()))
        shape = () if hidden is None else tuple(hidden.shape)
        ones = tuple(size == 1 for size in shape)  # Dynamo compiles a size of 1 apart
        mode = (torch.is_grad_enabled(), block.training, is_disabled(), checkpointed, ones, hints and hints.mode)
        self.stopped_compiling = code.recompiles.has_stopped(mode)
        if self.stopped_compiling:
            backend.coverage.note(reasons.KEEPS_RECOMPILING.format(type(block).__name__))
        function = code.function(checkpointed, hints is not None, may_compile=not self.stopped_compiling)
        graphs, verdicts = backend.graphs, len(backend.verdict_patterns)
        run = functools.partial(function, *(() if hints is None else (hints,)), block, *args, **kwargs)
        run = functools.partial(collected.with_own_lists, run)
        try:
            result = run() if hints is None else forward.run_block(hints, run, code)
        except MustRunEagerly:
            return self._run_eagerly(forward, checkpointed, args, kwargs)
        new_verdicts = len(backend.verdict_patterns) > verdicts
        code.recompiles.record(mode, shape, backend.graphs > graphs, new_verdicts, forward.key)
        return result

    def _run_eagerly(self, forward: Forward, checkpointed: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a block around its compiled linears, so that a hook's tensor gets its gradient as it does eagerly."""
        self.stopped_compiling = True
        forward.padding.read_by(_hidden_states(args, kwargs), reasons.KEPT_ACTIVATION)
        run = functools.partial(self._block.forward, **kwargs)
        return checkpoint(run, *args, use_reentrant=False) if checkpointed else run(*args)

    def _hints(self, forward: Forward, hidden: Tensor, arguments: tuple[Any, ...]) -> Hints | None:
        """An eager checkpoint recomputes the block outside the model's call, so it must get the plain code twice."""
        if is_disabled() or calls.is_in_backward():
            return None
        if calls.is_under_checkpoint() or thread_state.is_in_function_forward():
            forward.padding.read_by(hidden, reasons.EAGER_CHECKPOINT)
            return None
        return forward.hints(hidden, arguments, self._code)


def _hidden_states(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    first = args[0] if args else kwargs.get("hidden_states")
    return first if isinstance(first, Tensor) and not first.is_nested else None


def block_calls(
    blocks: Collection[nn.Module], compiler: Compiler, backend: Fp8Backend, are_children: bool = False
) -> dict[nn.Module, BlockCall]:
    """Blocks are of one kind if their classes and their parameters' shapes agree."""
    kinds = {block: (type(block).__name__, *_shapes(block)) for block in blocks}
    members: dict[tuple[Any, ...], list[nn.Module]] = {}
    for block, kind in kinds.items():
        members.setdefault(kind, []).append(block)
    codes = {kind: _Code(f"{kind[0]}_{n}", members[kind], compiler) for n, kind in enumerate(members)}
    depths = dict.fromkeys(codes, 0)
    for block, kind in kinds.items():
        if (index := kv_cache.layer_index(block)) is not None:
            depths[kind] = max(depths[kind], index + 1)
    return {
        block: BlockCall(block, codes[kind], compiler, backend, depths[kind], are_children)
        for block, kind in kinds.items()
    }


def _shapes(block: nn.Module) -> list[tuple[int, ...]]:
    return [tuple(parameter.shape) for parameter in block.parameters() if not nn.parameter.is_lazy(parameter)]
