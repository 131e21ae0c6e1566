"""Ask the backend's own pass, or quantize_'s, what it would do with a recorded call."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from fp8pass._torch.distributed import is_managed_by_fsdp
from fp8pass._torch.tensors import fake_value
from fp8pass.backend import Fp8Backend, fp8_backend
from fp8pass.compiling import routes
from fp8pass.diagnosis.recording import Recording
from fp8pass.frozen.targets import Chooser, count_bytes, find_targets
from fp8pass.frozen.weights import layout, stored_bytes
from fp8pass.layers.selection import Filter, Recipes, Selection
from fp8pass.layers.structure import SDPA_ATTRIBUTE, Layer, Owner, Structure
from fp8pass.ops.library import encode_recipe
from fp8pass.ops.linear.frozen import FROZEN_LINEAR
from fp8pass.ops.support import CPU, Device
from fp8pass.passes.pre_grad.attention import (
    AttentionCall,
    arguments_of,
    decide_attention,
    is_attention,
    replace_attention,
)
from fp8pass.passes.pre_grad.match import Origin, Origins, Site, match, propagate, stored_origin
from fp8pass.passes.pre_grad.rewrite import rewrite_graph
from fp8pass.passes.pre_grad.thresholds import Policy
from fp8pass.ptq.columns import transform_of
from fp8pass.recipes import AttentionRecipe, Recipe, get_recipe
from fp8pass.report import Decision

_UNCALLED = "not called as a linear layer on this batch"


def every_recipe(recipe: Recipes, why_not: Callable[[Recipe], str | None]) -> bool:
    return not any(why_not(get_recipe(one)) for one in (recipe.values() if isinstance(recipe, Mapping) else [recipe]))


class Options(NamedTuple):
    filter: Filter
    recipe: Recipes
    exclude: Filter
    when: Any
    activations: Any
    protect: bool
    cuda_graphs: bool
    gpu: Device | None
    frozen: bool  # whether the decisions are those of quantize_ rather than of the backend
    attention: Any = None

    def backend(self) -> Any:
        """Build the backend, which checks the options. For frozen layers it selects no others and only fuses."""
        filter, recipe = ([], "rowwise") if self.frozen else (self.filter, self.recipe)
        shared = {"when": self.when, "activations": self.activations, "protect": self.protect}
        shared["attention"] = self.attention
        return fp8_backend(filter, recipe=recipe, exclude=self.exclude, multi_kernel=False, **shared)

    def chooser(self) -> Chooser:
        return Chooser(self.recipe, self.filter, self.exclude, self.protect)


def replays_blocks(model: nn.Module, backend: Fp8Backend) -> bool:
    """Whether `compile_` would replay a model's blocks as CUDA graphs, and so decide by the GPU's time alone."""
    found = Structure(model).layers.values()
    layers = {layer.module for layer in found if layer.module is not None and backend.selects(layer)}
    return bool(routes.fastest(model, layers).blocks) and not any(map(is_managed_by_fsdp, model.modules()))


class Verdicts(NamedTuple):
    decisions: list[Decision]
    module: fx.GraphModule  # with the converted layers in place
    weight_bytes: int
    arithmetic: Counter[Decision]  # multiply-adds in the call; for frozen layers, per token

    @property
    def converted(self) -> dict[str, Recipe | AttentionRecipe]:
        """The layers whose forward is quantized. A head that is converted with its loss keeps its logits exact."""
        return _recipes(d for d in self.decisions if d.converted)

    @property
    def selected(self) -> dict[str, Recipe | AttentionRecipe]:
        """A call of attention counts only if it could be converted, which gives it a shape."""
        return _recipes(d for d in self.decisions if d.shape or not d.is_attention)


def _recipes(decisions: Iterable[Decision]) -> dict[str, Recipe | AttentionRecipe]:
    return {d.name: recipe for d in decisions if (recipe := d.recipe or d.attention) and not d.with_loss}


class _Namer:
    def origin(self, node: fx.Node) -> Origin | None:
        return stored_origin(node, fake_value(node), node.meta["layer"] is not None)

    def identify(self, node: fx.Node, matrix: fx.Node) -> tuple[Owner, Layer]:
        layer = matrix.meta["layer"] or Layer(matrix.name)
        return Owner(layer.module, layer.attribute), layer

    def identify_attention(self, node: fx.Node) -> tuple[Owner, Layer]:
        return Owner(node.meta["attention"].module, SDPA_ATTRIBUTE), node.meta["attention"]


def _rewritten(model: nn.Module, recording: Recording, options: Options) -> Verdicts:
    backend, module = options.backend(), recording.module()
    policy = backend.policy._replace(cuda_graphs=options.cuda_graphs, device=options.gpu or CPU)
    outcome = rewrite_graph(module, _Namer(), backend.selection, policy, "reattach")
    decisions = [decision for _, decision in outcome.verdicts]
    arithmetic: Counter[Decision] = Counter()
    for candidate, decision in outcome.verdicts:
        arithmetic[decision] += candidate.site.tokens * math.prod(candidate.site.widths)
    for call, decision in outcome.attention:
        decisions.append(decision)
        arithmetic[decision] += call.multiply_adds
    reached = {decision.name for decision in decisions}
    stored = {decision.name for candidate, decision in outcome.verdicts if candidate.site.stored}
    for name, layer in Structure(model).layers.items():
        if layer.frozen_recipe is not None and name not in stored:
            decisions.append(Decision(name, True, recipe=layer.frozen_recipe, frozen=True))
        elif name not in reached:
            recipe, reason, *_ = backend.choose(layer)
            decisions.append(Decision(name, False, reason or _UNCALLED, recipe))
    return Verdicts(decisions, module, count_bytes(model), arithmetic)


def _freeze(site: Site, layer: Layer, recipe: Recipe, fake_mode: Any) -> None:
    graph, (inputs, outputs) = site.node.graph, site.widths
    stored = {}
    for field, spec in layout((outputs, inputs), recipe).items():
        with graph.inserting_before(None), fake_mode:
            stored[field] = graph.placeholder(f"{site.node.name}_{field}")
            value = torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
        stored[field].meta = {"layer": layer, "example_value": value, "keeps_dtype": True}
    calibration = stored.get("input_scale", stored.get("input_amax"))
    operands = (site.x, stored["data"], stored["scale"], stored.get("offset"), site.bias, calibration)
    factors = None if transform_of(recipe.forward) else stored.get("columns")
    with graph.inserting_before(site.node):
        dtype = fake_value(site.node).dtype
        call = graph.call_function(FROZEN_LINEAR, (*operands, dtype, encode_recipe(recipe), factors))
    call.meta = site.node.meta
    site.node.replace_all_uses_with(call)
    graph.erase_node(site.node)


def _frozen(model: nn.Module, recording: Recording, options: Options) -> Verdicts:
    chooser, decisions, chosen, size = options.chooser(), [], {}, count_bytes(model)
    arithmetic: Counter[Decision] = Counter()
    for name, target in find_targets(model).items():
        recipe, reason = chooser.choose(target)
        decisions.append(target.decision(reason))
        if recipe is not None:
            chosen[name] = recipe
            decisions[-1] = dataclasses.replace(decisions[-1], converted=True, recipe=recipe, frozen=True)
            arithmetic[decisions[-1]] = math.prod(target.shape.matrix)
            size += stored_bytes(layout(target.shape.matrix, recipe).values()) - target.weight.nbytes

    module = recording.module()
    graph = module.graph
    origins: Origins = {}
    for node in list(graph.nodes):
        if node.op == "placeholder":
            origins |= {node: origin} if (origin := _Namer().origin(node)) else {}
            continue
        propagate(node, origins)
        site = match(node, origins)
        matrix = origins[site.weight].matrix if site and site.weight in origins else None
        if site and matrix and not site.stacked:
            layer = _Namer().identify(node, matrix)[1]
            if layer.name in chosen:
                runs = options.gpu is None or options.gpu.why_not(chosen[layer.name]) is None
                _freeze(
                    site, layer, chosen[layer.name] if runs else chosen[layer.name].weight_only(), recording.fake_mode
                )
    if options.attention:
        selection = Selection(options.filter, options.exclude, "rowwise", options.protect, attention=options.attention)
        policy = Policy(always=options.when == "always", share=True, device=options.gpu or CPU)
        for node in filter(is_attention, graph.nodes):
            owner, layer = _Namer().identify_attention(node)
            call = AttentionCall(node, arguments_of(node), owner, layer, selection.choose(layer))
            decisions.append(decide_attention(call, policy))
            if decisions[-1].converted:
                arithmetic[decisions[-1]] += call.multiply_adds // math.prod(call.values.query.shape[::2])
                replace_attention(call)
    return Verdicts(decisions, module, size, arithmetic)


def take_decisions(model: nn.Module, recording: Recording, options: Options) -> Verdicts:
    return (_frozen if options.frozen else _rewritten)(model, recording, options)
