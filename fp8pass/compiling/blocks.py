"""The compiled call of a block: shared among equal blocks, with the hooks outside it and any checkpoint inside."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8pass._torch import calls
from fp8pass.compiling import kv_cache

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


def _forward(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return block.forward(*args, **kwargs)


class _Code(NamedTuple):
    """The compiled functions of one kind of block. Each takes the block and then its arguments."""

    forward: Callable[..., Any]
    checkpointed: Callable[..., Any]


def _compile(name: str, compiler: Compiler) -> _Code:
    forward = compiler(calls.with_own_code(_forward, name))

    def checkpointed(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # A graph break in the block makes this checkpoint eager. `forward` is then still compiled, piece by piece.
        return checkpoint(lambda *inputs: forward(block, *inputs, **kwargs), *args, use_reentrant=False)

    return _Code(forward, compiler(calls.with_own_code(checkpointed, f"{name}_checkpointed")))


class BlockCall:
    """Runs one block through the code of its kind."""

    def __init__(self, block: nn.Module, code: _Code, compiler: Compiler, layer_idx: int | None, depth: int) -> None:
        self._plain = compiler(calls.compilable_call(block))
        self._block, self._code, self._layer_idx, self._depth = block, code, layer_idx, depth

    def __call__(self, checkpointed: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`checkpointed` says that the caller is an eager checkpoint, whose work the compiled code then takes over.

        Outside, a checkpoint recomputes the block's last matmul for nothing and passes every saved tensor through
        Python hooks.
        """
        windows = []
        if self._layer_idx is not None:
            windows = kv_cache.open_windows((*args, *kwargs.values()), self._layer_idx, self._depth)
        try:
            if calls.has_other_hooks(self._block):
                return self._plain(*args, **kwargs)
            if not checkpointed:
                return self._with_hooks(self._code.forward, args, kwargs)
            with calls.outside_checkpoint():
                return self._with_hooks(self._code.checkpointed, args, kwargs)
        finally:
            kv_cache.close_windows(windows)

    def _with_hooks(self, compiled: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the block's own hooks eagerly, since FSDP2's must, and others often differ from block to block."""
        block = self._block
        if calls.has_forward_hooks(block):
            return calls.call_with_forward(block, functools.partial(compiled, block), args, kwargs)
        return compiled(block, *args, **kwargs)


def block_calls(blocks: Collection[nn.Module], compiler: Compiler) -> dict[nn.Module, BlockCall]:
    """Blocks are of one kind if their classes and their parameters' shapes agree."""
    kinds = {block: (type(block).__name__, *_shapes(block)) for block in blocks}
    codes = {kind: _compile(f"{kind[0]}_{n}", compiler) for n, kind in enumerate(dict.fromkeys(kinds.values()))}
    indices = {block: kv_cache.layer_index(block) for block in blocks}
    depths: dict[Any, int] = {}
    for block, index in indices.items():
        depths[kinds[block]] = max(depths.get(kinds[block], 0), 0 if index is None else index + 1)
    return {
        block: BlockCall(block, codes[kind], compiler, indices[block], depths[kind]) for block, kind in kinds.items()
    }


def _shapes(block: nn.Module) -> list[tuple[int, ...]]:
    return [tuple(parameter.shape) for parameter in block.parameters() if not nn.parameter.is_lazy(parameter)]
