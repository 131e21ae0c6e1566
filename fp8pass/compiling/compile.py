"""compile_: compile a model in place, for callers that cannot take a backend."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from fp8pass._torch import inductor
from fp8pass.backend import Fp8Backend, fp8_backend
from fp8pass.compiling import routes
from fp8pass.compiling.installing import Compilers, install
from fp8pass.conversion import reset_compile_caches
from fp8pass.layers.selection import Filter, check_option
from fp8pass.layers.structure import Structure, unwrapped


def compile_(
    model: nn.Module,
    filter: Filter = None,
    *,
    regional: bool | None = None,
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
        regional: None takes the fastest route: repeated blocks are compiled once, the head together with its loss,
            and the code between them stays eager. True compiles only the blocks and the selected layers outside
            them. False compiles the whole forward, as does None with `fullgraph` or CUDA graphs.
        strict: Raise, rather than warn, if a selected layer never reaches the backend.
        mode, options, dynamic, fullgraph: As for torch.compile.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"compile_ takes an nn.Module, not a {type(model).__name__}; for a function, use fp8_backend")
    check_option("regional", regional, (None, True, False))
    backend = fp8_backend(filter, model=model, **backend_options)
    settings = inductor.settings_for(mode, options)  # a bad mode or option raises here rather than at the first call
    compiler = functools.partial(torch.compile, backend=backend, dynamic=dynamic, fullgraph=fullgraph)
    compilers = Compilers(
        usual=functools.partial(compiler, mode=mode, options=options),
        with_cuda_graphs=functools.partial(compiler, options={**settings, "triton.cudagraphs": True}),
    )
    root = unwrapped(model)
    layers = {
        layer.module for layer in Structure(root).layers.values() if layer.module is not None and backend.selects(layer)
    }
    if regional:
        route = routes.by_blocks(root, layers)
    elif regional is None and not fullgraph and not inductor.uses_cuda_graphs(settings):
        route = routes.fastest(root, layers)
    else:
        route = routes.whole(root)
    backend.coverage.tolerates_checkpoints = True
    install(root, route, backend, compilers, strict)
    reset_compile_caches()  # Dynamo remembers the frames that it once gave up on
    return backend
