"""Run a batch, and measure the error of each layer and of the model's output."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8pass._torch import tracing
from fp8pass.diagnosis.intercepting import InterceptedAttention, Interceptor, LinearCall
from fp8pass.diagnosis.sandbox import Inputs, Sandbox, split_outputs
from fp8pass.diagnosis.spilling import Store, bounded_store
from fp8pass.formats import Cast
from fp8pass.kernels import reference
from fp8pass.report import Finding

_MOST_DECIBELS = 99.0  # stands for no error at all, and its negative for a result that is not finite


def _energy(tensor: Tensor) -> float:
    """Return the sum of squares. Dividing first keeps those of small gradients from underflowing."""
    tensor = tensor.detach().float()
    peak = float(tensor.abs().max()) or 1.0
    return float(torch.linalg.vector_norm(tensor / peak)) ** 2 * peak * peak


def why_unmeasurable(outputs: Sequence[Tensor]) -> str | None:
    """Return why no error can be relative to the unquantized model's outputs, if none can."""
    if any(output.nan_to_num(0, 0, 0).any() for output in outputs):
        return None
    kind = "zero" if all(output.isfinite().all() for output in outputs) else "NaN or infinite"
    return f"the unquantized model's output on this batch is {kind}"


def output_error(got: Sequence[Tensor], want: Sequence[Tensor]) -> float:
    """Return |got - want| / |want| where `want` is finite. For several tensors it is the root mean square."""
    squares = []
    for result, expected in zip(got, want, strict=True):
        if result.shape != expected.shape:
            return math.inf
        finite = expected.isfinite()
        if signal := _energy(expected.where(finite, 0)):
            squares.append(_energy((result.float() - expected.float()).where(finite, 0)) / signal)
    error = math.sqrt(sum(squares) / max(len(squares), 1))
    return math.inf if math.isnan(error) else error


class _Tally:
    """Sums over the calls of one layer."""

    def __init__(self) -> None:
        self.sums: dict[tuple[str, str], float] = defaultdict(float)
        self.harm: float | None = None

    def compare(self, result: str, got: Tensor, want: Tensor) -> Tensor:
        noise = got.detach().float() - want.detach().float()
        self.sums["signal", result] += _energy(want)
        self.sums["noise", result] += _energy(noise)
        return noise

    def count(self, operand: str, values: Tensor, cast: Cast | None) -> None:
        if cast is None:
            return
        values = values.detach().reshape(-1, values.shape[-1])
        # A scale that comes from the values themselves lets none of them saturate, unless it is infinite.
        fitting = values.abs() <= (cast.format.largest if cast.scaling == "unit" else torch.finfo(values.dtype).max)
        self.sums["values", operand] += values.numel()
        self.sums["saturation", operand] += values.numel() - int(fitting.count_nonzero())
        self.sums["underflow", operand] += int(
            ((reference.simulate(values, cast) == 0) & (values != 0)).count_nonzero()
        )

    def _snr(self, result: str) -> float | None:
        signal, noise = self.sums["signal", result], self.sums["noise", result]
        if not signal or not math.isfinite(signal):
            return None
        if not noise or not math.isfinite(noise):
            return -_MOST_DECIBELS if noise else _MOST_DECIBELS
        return round(min(10 * math.log10(signal / noise), _MOST_DECIBELS), 2)

    def _shares(self, kind: str) -> dict[str, float]:
        counts = {operand: count for (key, operand), count in self.sums.items() if key == "values"}
        return {operand: self.sums[kind, operand] / count for operand, count in counts.items()}

    def finding(self, total_harm: float) -> Finding:
        ratios = map(self._snr, ("output", "input", "weight"))
        share = self.harm / total_harm if self.harm is not None and 0 < total_harm < math.inf else None
        return Finding(*ratios, self._shares("underflow"), self._shares("saturation"), share)  # type: ignore[call-arg,arg-type]


class _Probe:
    """Measures each layer but passes its plain result on, so that the next gets the original model's input.

    How much a layer's noise harms the output is found for all layers at once: for a random gradient of the output,
    the expected square of gradient times noise is the squared error that the noise causes there.
    """

    def __init__(self, trial: Trial, recipes: Mapping[str, Any], trained: set[str] | None, store: Store) -> None:
        self._frozen, self._recipes, self._trained, self._store = trial.frozen, recipes, trained, store
        self.tallies: dict[str, _Tally] = defaultdict(_Tally)
        self.anchor = torch.zeros((), device="cpu", requires_grad=True)  # the only leaf, so no weight gets a gradient
        self.wanted: set[str] = set()  # of "harm" and "gradients", while a backward pass runs

    def __call__(self, call: LinearCall | InterceptedAttention, original: Callable[[], Tensor]) -> Tensor:
        if self.wanted:  # a checkpoint is recomputing it
            return original() + self.anchor
        result, tally, recipe = original(), self.tallies[call.name], self._recipes[call.name]
        with torch.no_grad():
            noise = tally.compare("output", call.quantized(recipe, self._frozen), result)
            if isinstance(call, LinearCall):
                tally.count("input", call.x, recipe.forward.lhs)
                if ("values", "weight") not in tally.sums:
                    tally.count("weight", call.weight, recipe.forward.rhs)
        result = result + self.anchor
        if result.requires_grad and isinstance(call, InterceptedAttention):
            handles = [self._store.put(noise.bfloat16())]
            result.register_hook(functools.partial(self._on_gradient, call.name, result.dtype, None, handles))
        elif result.requires_grad and isinstance(call, LinearCall):
            kept = [noise.bfloat16(), *(() if self._trained is None else (call.x.clone(), call.weight))]
            handles = list(map(self._store.put, kept))
            result.register_hook(functools.partial(self._on_gradient, call.name, call.dtype, call.offsets, handles))
        return result

    def _on_gradient(
        self, name: str, dtype: torch.dtype, offsets: Tensor | None, handles: list[Any], gradient: Tensor | None
    ) -> None:
        if gradient is None:
            return
        tally, recipe = self.tallies[name], self._recipes[name]
        with tracing.unobserved():
            if "harm" in self.wanted:
                tally.harm = (tally.harm or 0) + _energy(gradient.float() * self._store.get(handles[0]))
            if "gradients" not in self.wanted or self._trained is None or len(handles) == 1:
                return
            x, weight = (self._store.get(handle).detach() for handle in handles[1:])
            leaves = {"input": x} if recipe.grad_input or self._frozen else {}
            leaves |= {"weight": weight} if recipe.grad_weight and name in self._trained else {}
            if leaves:
                call = LinearCall(name, x, weight, None, dtype, offsets)
                inputs = [leaf.requires_grad_() for leaf in leaves.values()]
                with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t):
                    want = torch.autograd.grad(call.plain(), inputs, gradient)
                    got = torch.autograd.grad(call.quantized(recipe, self._frozen), inputs, gradient)
                for result, *pair in zip(leaves, got, want, strict=True):
                    tally.compare(result, *pair)
            if spec := recipe.grad_input or recipe.grad_weight:
                tally.count("gradient", gradient, spec.lhs)

    def pull_back(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor], wanted: set[str]) -> None:
        pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[0].requires_grad]
        self.wanted = wanted
        if pairs:  # opened, so that a checkpoint's recomputation is intercepted as its forward was
            tracing.with_visible_body(torch.autograd.backward)(*zip(*pairs, strict=True), True, inputs=[self.anchor])


def _random_gradients(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Return noise for the outputs' gradients, scaled so that each output's relative error counts alike."""
    generator = torch.Generator().manual_seed(0)
    norms = [math.sqrt(_energy(output.nan_to_num(0, 0, 0))) or math.inf for output in outputs]
    return [
        torch.randn(output.shape, generator=generator, device="cpu").to(output) * output.isfinite() * share
        for output, share in zip(outputs, (min(norms) / norm if norm < math.inf else 0 for norm in norms), strict=True)
    ]


class Trial(NamedTuple):
    """A model and a batch to try recipes on. With `frozen`, they are applied as by quantize_."""

    sandbox: Sandbox
    batch: Inputs
    frozen: bool

    def outputs(self, recipes: Mapping[str, Any]) -> list[Tensor]:
        """Run the model with these layers quantized, each only while it runs, so that no copies build up."""
        interceptor = Interceptor(
            self.sandbox, recipes, lambda call, _: call.quantized(recipes[call.name], self.frozen)
        )
        with self.sandbox.enter(self.batch) as run, torch.no_grad(), interceptor:
            return split_outputs(run()).values

    def findings(
        self, recipes: Mapping[str, Any], trained: set[str] | None, differentiate: bool = True
    ) -> tuple[dict[str, Finding], list[Tensor]]:
        """Return a Finding for each layer that runs, and the plain outputs. With `trained`, measure gradients too."""
        with self.sandbox.enter(self.batch) as run, bounded_store(self.sandbox.model) as store:
            probe = _Probe(self, recipes, trained, store)
            with torch.set_grad_enabled(differentiate), Interceptor(self.sandbox, recipes, probe):
                values, loss = split_outputs(run())
                with torch.no_grad():
                    gradients = _random_gradients(values)
                by_loss = trained is not None and loss is not None
                probe.pull_back(values, gradients, {"harm"} if by_loss else {"harm", "gradients"})
                if by_loss and loss is not None:
                    probe.pull_back([loss], [torch.ones_like(loss)], {"gradients"})
        total = sum(tally.harm or 0 for tally in probe.tallies.values())
        return {name: tally.finding(total) for name, tally in probe.tallies.items()}, [v.detach() for v in values]
