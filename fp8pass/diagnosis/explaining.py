"""explain: check the options, then record, decide, forecast and measure, and put it all in a Report."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fp8pass._torch import require_supported_version
from fp8pass._torch.tensors import fake_value
from fp8pass.cost.cards import MEASURED, local_gpu, named_gpu, rates_of
from fp8pass.diagnosis.budget import Adviser, pattern_for
from fp8pass.diagnosis.deciding import Options, Verdicts, every_recipe, replays_blocks, take_decisions
from fp8pass.diagnosis.forecast.steps import Forecast, host_notes
from fp8pass.diagnosis.measuring import Trial, output_error, why_unmeasurable
from fp8pass.diagnosis.recording import Recording, record
from fp8pass.diagnosis.sandbox import Inputs, Sandbox, has_values
from fp8pass.frozen.targets import count_bytes
from fp8pass.layers.selection import Filter, Recipes, check_option
from fp8pass.layers.structure import check_model
from fp8pass.ops.experts.stacks import BATCHED_LINEAR, GROUPED_LINEAR
from fp8pass.ops.experts.trained import EXPERTS
from fp8pass.ops.support import CPU
from fp8pass.passes.pipeline import with_passes
from fp8pass.passes.pre_grad.adapters import fuse_adapters
from fp8pass.progress import track
from fp8pass.recipes import AttentionRecipe, Recipe
from fp8pass.report import Finding, Report, Totals, abbreviate, first_line
from fp8pass.tracking.reasons import NO_ATTENTION

_LEAST_GAIN = 0.01  # a layer that gains no speed is still worth its size, which it saves when frozen


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error)}"[:200]


class _Study:
    """The steps of `explain`, in order. Each adds to the findings, totals and notes."""

    def __init__(self, model: nn.Module, options: Options, batch: Inputs, full_size: Inputs, backward: bool) -> None:
        self._model, self._options, self._full_size, self._backward = model, options, full_size, backward
        self._trial = Trial(Sandbox(model), batch, options.frozen)
        self.findings: dict[str, Finding] = {}
        self.totals = Totals(gpu=options.gpu.name if options.gpu else None)
        self.notes: list[str] = []
        self._excluded: dict[str, None] = {}  # the names for which a callable `exclude` has said yes
        if callable(exclude := options.exclude):
            self._options = options._replace(exclude=functools.partial(self._excludes, exclude))

    def _excludes(self, exclude: Callable[[str, Any], bool], name: str, module: Any) -> bool:
        if excluded := exclude(name, module):
            self._excluded[name] = None
        return excluded

    def _found(self, name: str, **fields: Any) -> None:
        self.findings[name] = dataclasses.replace(self.findings.get(name, Finding()), **fields)

    def decide(self) -> None:
        self._recording: Recording = record(self._trial.sandbox, self._full_size, self._backward)
        self.verdicts: Verdicts = take_decisions(self._model, self._recording, self._options)
        gpu = self._options.gpu
        if not any(decision.recipe or decision.attention for decision in self.verdicts.decisions):
            names = [decision.name for decision in self.verdicts.decisions]
            chooser = self._options.chooser().selection if self._options.frozen else self._options.backend().selection
            self.notes.append(chooser.nothing_matched(names))
        if self._options.attention and not any(decision.is_attention for decision in self.verdicts.decisions):
            self.notes.append(NO_ATTENTION)
        if heads := [d.name for d in self.verdicts.decisions if d.converted and d.with_loss]:
            self.notes.append(
                f"{abbreviate(heads)} runs with its loss: the logits stay exact, and the error of its FP8 gradients "
                "is not measured."
            )
        if self._backward and any(vars(m).get("gradient_checkpointing") and m.training for m in self._model.modules()):
            self.notes.append("Time and memory are predicted as if gradient checkpointing were off.")
        if gpu is None:
            self.notes.append("The model is not on a GPU, so no speed is predicted; name one, as in gpu='H100'.")
        elif rates := rates_of(gpu):
            measured = " and ".join(MEASURED)
            self.notes.append(
                f"Speeds are predicted, from rates measured on {measured}."
                if rates.measured
                else f"Only the rates of {measured} are measured. Those of the {gpu.name} are scaled from data sheets, "
                "so its speeds are rough."
            )

    def measure_layers(self) -> None:
        layers = self._trial.sandbox.structure.layers
        recipes = {n: r for n, r in self.verdicts.selected.items() if n not in layers or not layers[n].frozen_recipe}
        inputs = [node for node in self._recording.graph.find_nodes(op="placeholder") if node.meta["layer"]]
        trained = {n.meta["layer"].name for n in inputs if fake_value(n).dim() > 1 and fake_value(n).requires_grad}
        measure = functools.partial(self._trial.findings, recipes, trained if self._backward else None)
        try:
            self.findings, self._want = measure()
        except RuntimeError as error:
            self.notes.append(f"No gradient or error share is measured, as the backward fails ({_cause(error)}).")
            self.findings, self._want = measure(differentiate=False)
        if missed := [name for name in self.verdicts.converted if name in recipes and name not in self.findings]:
            self.notes.append(
                f"The errors leave out {len(missed)} converted layers that no linear op read ({abbreviate(missed)})."
            )

    def measure_output(self) -> None:
        if reason := why_unmeasurable(self._want):
            self.notes.append(f"No output error is measured, as {reason}.")
            return
        if count := sum(int(output.isnan().sum()) for output in self._want):
            self.notes.append(f"The output error leaves out {count:,} values that are NaN without quantization too.")
        converted, selected = self.verdicts.converted, self.verdicts.selected
        always = output_error(self._trial.outputs(selected), self._want)
        if converted.keys() >= self.findings.keys():
            error = always
        else:
            error = output_error(self._trial.outputs(converted), self._want) if converted else 0.0
        self.totals = dataclasses.replace(self.totals, output_error=error, output_error_always=always)
        del self._want

    def forecast(self) -> None:
        options, names = self._options, {decision.name for decision in self.verdicts.decisions}
        floats = [
            v for v in map(fake_value, self._recording.graph.nodes) if isinstance(v, Tensor) and v.is_floating_point()
        ]
        narrow = all(value.dtype.itemsize > 2 for value in floats)
        before, after = (
            Forecast(rates_of(options.gpu or CPU), narrow, self._backward, options.cuda_graphs) for _ in range(2)
        )
        sharded = any(
            node.target in (GROUPED_LINEAR, BATCHED_LINEAR, EXPERTS) for node in self.verdicts.module.graph.nodes
        )
        settings = with_passes({}, options.backend().features._replace(sharded=sharded, batch=False))
        known: dict[Any, Any] = {}
        try:
            fuse_adapters(self.verdicts.module)
            before.add_graph(self._recording.graph, names, {}, known)
            after.add_graph(self.verdicts.module.graph, names, settings, known)
        except Exception as error:  # a model can do anything, and the rest of the report stands without this
            self.notes.append(f"Nothing is predicted for the whole model, as it cannot be traced ({_cause(error)}).")
            return
        for name in self.verdicts.converted:
            self._found(name, fusions=sorted(after.fusions[name], key=lambda text: text[0] == "G"))
            if options.frozen and before.layer_seconds[name] and after.layer_seconds[name]:
                self._found(name, speedup=round(before.layer_seconds[name] / after.layer_seconds[name], 2))
        if rates_of(options.gpu or CPU) is not None:
            self.totals = dataclasses.replace(
                self.totals, seconds_before=before.seconds(), seconds_after=after.seconds()
            )
            self.notes += host_notes(before, after) if after.seconds() else []
        if self._backward:
            self.totals = dataclasses.replace(
                self.totals, saved_bytes_before=before.saved_bytes, saved_bytes_after=after.saved_bytes
            )

    def adviser(self, progress: bool) -> Adviser:
        worth: dict[str, float] = {}
        for decision, arithmetic in self.verdicts.arithmetic.items():
            finding = self.findings.get(decision.name, Finding())
            if decision.converted and finding.output_snr is not None:
                speedup = decision.predicted_speedup or finding.speedup or math.inf
                worth[decision.name] = worth.get(decision.name, 0) + arithmetic * max(1 - 1 / speedup, _LEAST_GAIN)
        exclude: Any = self._options.exclude
        if callable(exclude):
            excluded = list(map(pattern_for, self._excluded))
        else:
            excluded = list(exclude) if isinstance(exclude, list | tuple | set) else [exclude] * (exclude is not None)

        def decide(exclude: list[str]) -> Any:
            return take_decisions(self._model, self._recording, self._options._replace(exclude=exclude)).converted

        return Adviser(self._trial, decide, excluded, self.findings, worth, progress)


def _resized(batch: Inputs, full_size: Any) -> Inputs:
    if full_size is None:
        return batch
    if isinstance(full_size, Mapping):
        return Inputs(batch.args, {**batch.kwargs, **full_size})
    if isinstance(full_size, Tensor | tuple | list):
        given = (full_size,) if isinstance(full_size, Tensor) else tuple(full_size)
        return Inputs((*given, *batch.args[len(given) :]), batch.kwargs)
    raise TypeError(
        f"full_size must be a tensor, a tuple of arguments or a dict of keyword arguments, not {full_size!r}"
    )


def explain(
    model: nn.Module,
    *args: Any,
    filter: Filter = None,
    recipe: Recipes = "rowwise_fp8_wgrad",
    exclude: Filter = None,
    frozen: bool | None = None,
    backward: bool = False,
    gpu: str | None = None,
    full_size: Tensor | tuple[Any, ...] | Mapping[str, Any] | None = None,
    when: Literal["faster", "always"] = "faster",
    activations: Literal["fp8"] | None = None,
    attention: Literal["fp8"] | AttentionRecipe | None = None,
    protect: bool = True,
    cuda_graphs: bool | None = None,
    progress: bool = True,
    **kwargs: Any,
) -> Report:
    """Run `model(*args, **kwargs)`, and report what a recipe would do to each layer and to the whole. Changes nothing.

    If the model or the batch is on the meta device, there are decisions and predictions but no errors.

    Args:
        filter, exclude, when, activations, attention, protect: As for `fp8_backend`.
        recipe: One for `fp8_backend`, or one for `quantize_`, whose decisions are then shown.
        frozen: Whether to show the decisions of `quantize_` or of `fp8_backend`, for a recipe that both take, such as
            "float8". By default those of `quantize_`.
        backward: Judge a training step. Gradients come from the model's loss if it returns one, else from noise.
        gpu: The card to decide and predict for, such as "H100". By default the one that the model is on.
        full_size: Inputs of the size that you will run, to decide and predict for in place of the first positional
            arguments (a tuple) or of keyword arguments (a dict). They may be on the meta device.
        cuda_graphs: Whether launches cost the host nothing. None decides as `compile_(model)` does, which replays
            repeated blocks. Pass False for a bare backend, and True for `mode="reduce-overhead"`.
        progress: Show a bar on a terminal.
    """
    require_supported_version()
    check_model("explain", model)
    device = next((weight.device for weight in model.parameters()), torch.device("cpu"))
    card = local_gpu(device) if gpu is None else named_gpu(gpu)
    check_option("frozen", frozen, (None, True, False))
    storable, trainable = (every_recipe(recipe, why) for why in (Recipe.why_not_storable, Recipe.why_not_trainable))
    shows_frozen = storable if frozen is None else frozen
    check_option("cuda_graphs", cuda_graphs, (None, True, False))
    options = Options(filter, recipe, exclude, when, activations, protect, False, card, shows_frozen, attention)
    batch = Inputs(args, kwargs)
    backend = options.backend()
    if cuda_graphs or (cuda_graphs is None and not options.frozen and replays_blocks(model, backend)):
        options = options._replace(cuda_graphs=True)
    if options.frozen:
        options.chooser()
    study, real = _Study(model, options, batch, _resized(batch, full_size), backward), has_values(model, batch)
    steps = [study.decide, *([study.measure_layers, study.measure_output] if real else []), study.forecast]
    with torch.inference_mode(False):
        for step in track(steps, "Explaining", progress):
            step()
    if frozen is None and storable and trainable:
        study.notes.append("These are the decisions of quantize_; pass frozen=False for those of fp8_backend.")
    if not real:
        study.notes.append("No error is measured, as the model or the batch has no values.")
    return Report(
        study.verdicts.decisions,
        study.notes,
        count_bytes(model),
        study.verdicts.weight_bytes,
        findings=study.findings,
        totals=study.totals,
        adviser=study.adviser(progress) if real else None,
    )
