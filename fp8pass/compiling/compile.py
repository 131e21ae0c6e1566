"""compile_: compile a model in place, for callers that cannot take a backend."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from fp8pass._torch import inductor
from fp8pass.backend import Fp8Backend, fp8_backend
from fp8pass.compiling import routes, trainers
from fp8pass.compiling.installing import Options, install
from fp8pass.compiling.memory import check_budget, suggest_budget
from fp8pass.conversion import reset_compile_caches
from fp8pass.layers.bitsandbytes import cast_biases_
from fp8pass.layers.selection import Filter, check_option
from fp8pass.layers.structure import Structure


def compile_(
    model: nn.Module | Any,
    filter: Filter = None,
    *,
    regional: bool | None = None,
    strict: bool = False,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    skip_padding: bool | None = None,
    memory_budget: float | None = None,
    generation: bool = True,
    **backend_options: Any,
) -> Fp8Backend:
    """Compile a model in place with `fp8_backend(filter, **backend_options)`, and return that backend.

    Every call is then compiled, also those that `generate()` or a trainer makes. transformers' gradient checkpointing
    works. Classes, parameters and state-dict keys do not change.

    Args:
        model: A module, or a trainer from transformers or TRL. That covers its model, its reference model and its loss.
        regional: None takes the fastest route: repeated blocks are compiled once, the head together with its loss,
            and the code between them stays eager. True compiles only the blocks and the selected layers outside
            them. False compiles the whole forward, as does None with `fullgraph` or CUDA graphs.
        strict: Raise, rather than warn, if a selected layer never reaches the backend.
        mode, options, dynamic, fullgraph: As for torch.compile. `options={"triton.cudagraphs": False}` also keeps
            the blocks from being replayed as CUDA graphs.
        skip_padding: Leave out the positions that `attention_mask` marks as padding, whose outputs are then finite but
            unspecified. None does so in calls with labels, where no loss or gradient changes. True does so in all
            calls, and False in none.
        memory_budget: A share of the card's memory. Checkpointed blocks keep their activations, rather than recompute
            them, for as long as the step fits in it.
        generation: transformers' `generate()` replays one CUDA graph for a token. False leaves it eager and uncompiled.
    """
    check_option("regional", regional, (None, True, False))
    check_option("skip_padding", skip_padding, (None, True, False))
    check_option("generation", generation, (True, False))
    check_budget(memory_budget)
    models = trainers.models_of(model)
    settings = inductor.settings_for(mode, options)  # a bad mode or option raises here rather than at the first call
    settings = trainers.inductor_settings(model) | settings
    backend = fp8_backend(filter, model=models[0], **backend_options)
    compiler = functools.partial(torch.compile, backend=backend, fullgraph=fullgraph)
    call_options = Options(compiler, settings, dynamic, strict, skip_padding, memory_budget, generation)
    one_graph = fullgraph or inductor.uses_cuda_graphs(settings)
    for root, route in [(root, _route(root, backend, regional, one_graph)) for root in models]:
        cast_biases_(root)
        install(root, route, backend, call_options)
        backend.replays |= bool(route.blocks) and "triton.cudagraphs" not in settings
    if backend.replays and memory_budget is None:
        backend.coverage.last_notes.append(functools.partial(suggest_budget, backend.recomputes_on))
    trainers.cover_(model, backend, call_options.make_compiler(fullgraph=False))
    reset_compile_caches()  # Dynamo remembers the frames that it once gave up on
    return backend


def _route(model: nn.Module, backend: Fp8Backend, regional: bool | None, one_graph: bool) -> routes.Route:
    found = Structure(model).layers.values()
    layers = {layer.module for layer in found if layer.module is not None and backend.selects(layer)}
    if regional:
        return routes.by_blocks(model, layers)
    if regional is None and not one_graph:
        return routes.fastest(model, layers)
    return routes.whole(model, layers, by_choice=not one_graph)
