"""compile_: compile a model in place, for callers that cannot take a backend."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from fp8pass._torch import dynamo, inductor
from fp8pass.backend import Fp8Backend, fp8_backend
from fp8pass.conversion import reset_compile_caches
from fp8pass.layers.selection import Filter
from fp8pass.layers.structure import Structure, outermost_blocks, unwrapped


def _generators(model: nn.Module) -> list[nn.Module]:
    """The model, and those inside it whose `generate()` calls them directly, as PEFT's base model does."""
    return [module for module in model.modules() if module is model or hasattr(type(module), "generate")]


def _encoders(model: nn.Module) -> list[nn.Module]:
    owners = [
        module for module in _generators(model) if getattr(getattr(module, "config", None), "is_encoder_decoder", False)
    ]
    return [owner.get_encoder() for owner in owners]  # type: ignore[operator]


def _regions(module: nn.Module, blocks: set[nn.Module], layers: set[nn.Module | None]) -> Iterator[nn.Module]:
    """The outermost blocks, and the largest modules that hold the selected layers outside them."""
    inside = set(module.modules())
    if isinstance(module, nn.ModuleList | nn.ModuleDict) or (module not in blocks and inside & blocks):
        for child in module.children():
            yield from _regions(child, blocks, layers)
    elif module in blocks or inside & layers:
        yield module


class _Calls:
    """Wraps the calls into one model, and checks its coverage when the first of them returns."""

    def __init__(self, model: nn.Module, backend: Fp8Backend, strict: bool) -> None:
        self._model, self._coverage, self._strict = model, backend.coverage, strict
        self._depth, self._checked = 0, False

    def install(self, module: nn.Module, run: Callable[..., Any], is_forward: bool) -> None:
        plain = dynamo.plain_call(module)

        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():  # an outer call is being traced
                return plain(*args, **kwargs)
            return self._run(run, is_forward, args, kwargs)

        dynamo.never_trace_frame(call)
        dynamo.replace_call(module, call)

    def _run(self, run: Callable[..., Any], is_forward: bool, args: Any, kwargs: Any) -> Any:
        if self._depth:
            return run(*args, **kwargs)
        self._depth += 1
        try:
            with dynamo.call_settings(self._strict):
                result = run(*args, **kwargs)
        finally:
            self._depth -= 1
        if is_forward and not self._checked:
            missed = self._coverage.audit(self._model, warns=not self._strict)
            if missed and self._strict:
                raise RuntimeError(f"{missed} Exclude them, or pass strict=False.")
            self._checked = True
        return result


def compile_(
    model: nn.Module,
    filter: Filter = None,
    *,
    regional: bool = False,
    strict: bool = False,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    **backend_options: Any,
) -> Fp8Backend:
    """Compile a model in place with `fp8_backend(filter, **backend_options)`, and return that backend.

    Every call is then compiled, also those that `generate()` or a trainer makes. transformers' gradient checkpointing
    works. Classes, parameters and state-dict keys do not change.

    Args:
        regional: Compile block by block. Equal blocks share their code, so this compiles faster.
        strict: Raise, rather than warn, if a selected layer never reaches the backend.
        mode, options, dynamic, fullgraph: As for torch.compile.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"compile_ takes an nn.Module, not a {type(model).__name__}; for a function, use fp8_backend")
    backend = fp8_backend(filter, model=model, **backend_options)
    backend.coverage.tolerates_checkpoints = True
    inductor.settings_for(mode, options)  # a bad mode or option raises here rather than at the first call
    root = unwrapped(model)
    forwards = _generators(root)
    if regional:
        layers = {layer.module for layer in Structure(root).layers.values() if backend.selects(layer)}
        parts = list(_regions(root, set(outermost_blocks(root)), layers))
    else:
        parts = [*forwards, *_encoders(root)]
    compiled = {
        part: torch.compile(
            dynamo.compilable_call(part),
            backend=backend,
            mode=mode,
            options=options,
            dynamic=dynamic,
            fullgraph=fullgraph,
        )
        for part in parts
    }
    reset_compile_caches()  # Dynamo remembers the frames that it once gave up on
    calls = _Calls(root, backend, strict)
    dynamo.never_trace_frame(_Calls._run)
    for module in {*forwards, *parts}:
        calls.install(module, compiled.get(module) or dynamo.plain_call(module), is_forward=module in forwards)
    return backend
