"""fp8_backend: check the options, run the passes in order, and hand the graph to Inductor."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from types import CodeType
from typing import Any, Literal

import torch
from torch import fx, nn

from fp8pass import progress
from fp8pass._torch import calls, dynamo, graph_capture, inductor, require_supported_version, thread_state
from fp8pass._torch.tensors import fake_value
from fp8pass.cuda_graphs import Replayed, is_replayable
from fp8pass.generation import traces
from fp8pass.layers.selection import Choice, Filter, Recipes, Selection, check_option
from fp8pass.layers.structure import Layer
from fp8pass.ops.disabling import is_disabled
from fp8pass.ops.experts.frozen import FROZEN_EXPERTS
from fp8pass.ops.head.returned_logits import reattaching
from fp8pass.ops.linear.frozen import FROZEN_LINEAR
from fp8pass.ops.packing import Hints
from fp8pass.passes.joint.saved_activations import activation_notices
from fp8pass.passes.pipeline import Features, with_passes
from fp8pass.passes.pre_grad import packing
from fp8pass.passes.pre_grad.adapters import fuse_adapters
from fp8pass.passes.pre_grad.decide import Policy, device_notices
from fp8pass.passes.pre_grad.decoding import use_decoding_attention
from fp8pass.passes.pre_grad.rewrite import Outcome, rewrite_graph
from fp8pass.passes.pre_grad.thresholds import share_of_step
from fp8pass.recipes import AttentionRecipe
from fp8pass.report import Report
from fp8pass.tracking.advice import missed_gains
from fp8pass.tracking.coverage import Coverage
from fp8pass.tracking.guards import FrameNamer, GuardedGraph
from fp8pass.tracking.names import Names


def _has_frozen_layers(module: nn.Module) -> bool:
    return isinstance(module, fx.GraphModule) and any(
        module.graph.find_nodes(op="call_function", target=op) for op in (FROZEN_LINEAR, FROZEN_EXPERTS)
    )


class MustRunEagerly(Exception):
    """Raised by a block's graph in place of running."""


def _refuse(*args: Any) -> None:
    raise MustRunEagerly


def _hook_keeps_activation(gm: fx.GraphModule) -> bool:
    """Whether a user's hook may hold on to a tensor inside the graph, whose own gradient the graph would hide."""
    outputs = [fake_value(node) for node in gm.graph.output_node().all_input_nodes]
    block = (frame := dynamo.frame_module()) and frame.value  # its own hooks run outside the graph
    hooks = (hook for module in dynamo.traced_modules() if module is not block for _, hook in calls.hooks_of(module))
    has_several = sum(getattr(output, "requires_grad", False) for output in outputs) > 1
    return has_several and dynamo.captured_whole_frame(gm) and not all(map(calls.is_from_library, hooks))


class Fp8Backend:
    """A torch.compile backend; build it with `fp8_backend`. Share one among the blocks of a model."""

    __name__ = "fp8pass"

    def __init__(
        self,
        selection: Selection,
        policy: Policy,
        model: nn.Module | None = None,
        *,
        fp8_activations: bool = False,
        fuse: bool = True,
        multi_kernel: bool = True,
        return_logits: bool = True,
        reuse_casts: bool = False,
    ) -> None:
        self.return_logits, self._reuse_casts = return_logits, reuse_casts
        self.selection, self.policy = selection, policy._replace(earlier={})
        self.features, self._multi_kernel = Features(fuse, policy.share, fp8_activations), multi_kernel
        self._names = Names(model)
        self.coverage = Coverage(selection, self._names)
        self.replays = False  # `compile_` sets this if it compiles blocks one by one
        self.block_codes: set[CodeType] = set()  # the functions whose callers can run a block eagerly instead
        self.graphs = 0
        self.verdict_patterns: set[frozenset[object]] = set()  # which shapes of linears each graph has converted
        self.recomputes_on: set[torch.device] = set()

    def report(self) -> Report:
        """What has happened to each linear layer so far."""
        return self.coverage.report()

    def __call__(
        self,
        gm: fx.GraphModule,
        example_inputs: Sequence[Any],
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        require_supported_version()
        if not dynamo.is_compiling_a_frame():
            raise RuntimeError(
                "an fp8pass backend is for torch.compile to call; for a graph of your own, use fp8pass.rewrite"
            )
        settings = inductor.settings_for(mode, options)
        self.graphs += 1
        if dynamo.frame_code() in self.block_codes and _hook_keeps_activation(gm):
            return _refuse
        hints = packing.take_hints(gm)
        dynamo.specialize_layer_indices(gm)
        obstacle = traces.obstacle_in_frame(gm, example_inputs)
        with progress.status(f"fp8pass: compiling {dynamo.describe_frame()}"):
            if not is_disabled():
                return traces.recorded(self._convert(gm, example_inputs, settings, hints), obstacle)
            thread_state.guard_on_flag()
            unchanged = Outcome([], changed=False, checkpointed=False)
            return traces.recorded(self._compile(gm, example_inputs, settings, unchanged, None), obstacle)

    def _convert(
        self, gm: fx.GraphModule, example_inputs: Sequence[Any], settings: dict[str, Any], hints: Hints | None
    ) -> Callable[..., Any]:
        namer = FrameNamer(self._names)
        stored = namer.stored_layers(gm.graph)
        roots = list(dict.fromkeys(stored.values()))
        # FSDP2's own work for each block keeps the host busy, whether or not the block is replayed.
        sharded = any(hasattr(type(module), "unshard") for module in namer.traced)
        policy = self.policy._replace(
            cuda_graphs=inductor.uses_cuda_graphs(settings) or (self.replays and not (sharded or self._reuse_casts)),
            may_guard=dynamo.may_guard_on_sizes(),
            step_share=share_of_step(gm.graph, roots),
        )
        guarded = GuardedGraph(gm.graph, self._names, self.selection, self.coverage)
        outcome = rewrite_graph(gm, namer, self.selection, policy, "reattach" if self.return_logits else "drop")
        guarded.guard([*outcome.verdicts, *outcome.attention], namer)
        if outcome.attention:
            thread_state.guard_on_function_forward()
        if outcome.changed:
            thread_state.guard_on_flag()
        by_widths = {(candidate.site.widths, decision.converted) for candidate, decision in outcome.verdicts}
        self.verdict_patterns.add(frozenset([*by_widths, *(decision.converted for _, decision in outcome.attention)]))
        opaque = stored.keys() - {decision.name for _, decision in outcome.verdicts}
        unbroken = dynamo.captured_whole_frame(gm)
        self.coverage.saw_graph(roots, namer.traced, unbroken, opaque, dynamo.exhausted_function())
        self._advise(gm, outcome, roots, namer.traced)
        compiled = self._compile(gm, example_inputs, settings, outcome, hints if unbroken else None)
        return guarded.wrap(compiled, roots)

    def _advise(
        self, gm: fx.GraphModule, outcome: Outcome, roots: list[nn.Module], traced: Collection[nn.Module]
    ) -> None:
        for notice in device_notices(candidate for candidate, _ in outcome.verdicts):
            self.coverage.notify(notice)
        trained = [decision.recipe for _, decision in outcome.verdicts if decision.converted and decision.training]
        for notice in activation_notices(trained if self.features.fp8_activations else ()):
            self.coverage.notify(notice)
        for note in missed_gains(gm, outcome.verdicts, roots, traced):
            self.coverage.note(note)

    def _compile(
        self,
        gm: fx.GraphModule,
        example_inputs: Sequence[Any],
        settings: dict[str, Any],
        outcome: Outcome,
        hints: Hints | None,
    ) -> Callable[..., Any]:
        frozen = [module for module in gm.modules() if _has_frozen_layers(module)]
        features = None
        if outcome.changed or frozen:  # otherwise the graph gets exactly what plain torch.compile would give it
            features = self.features._replace(
                checkpointed=outcome.checkpointed or any(body is not gm for body in frozen),
                sharded=any(decision.converted and (c.sharded or c.site.stacked) for c, decision in outcome.verdicts),
                plain_backward=dynamo.has_one_plain_backward(gm) and not inductor.uses_cuda_graphs(settings),
            )
            if features.fuse:
                fuse_adapters(gm, features.share)
            settings = inductor.with_multi_kernel(gm, settings, self._multi_kernel)
        if traces.is_recording() and use_decoding_attention(gm):
            settings = inductor.FEWER_KERNELS | settings
        if hints is not None and hints.keep:
            dynamo.drop_checkpoints(gm)
        self.recomputes_on |= dynamo.checkpointed_devices(gm)
        keeps_casts = self._reuse_casts and torch.is_grad_enabled()  # a replay would make them again
        replays = self.replays and not keeps_casts and not inductor.uses_cuda_graphs(settings) and is_replayable(gm)
        reuses = keeps_casts and features is not None and features.plain_backward
        reuses = reuses and not any(candidate.sharded for candidate, _ in outcome.verdicts)  # its casts would be whole

        def compile_graph(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            weights = tuple(n for n, value in enumerate(inputs) if reuses and isinstance(value, nn.Parameter))
            chosen = settings if features is None else with_passes(settings, features._replace(reused_weights=weights))
            with contextlib.ExitStack() as stack:
                # A backward that has dynamic sizes or is replayed compiles with its forward. Kept casts may be saved.
                if self.block_codes or weights:
                    stack.enter_context(graph_capture.without_donated_buffers())
                if replays:
                    stack.enter_context(graph_capture.wrapping_generated_code(self._replayed))
                return inductor.compile_graph(graph, inputs, chosen)

        if hints is None or hints.handle is None or outcome.returned_logits:
            return reattaching(compile_graph(gm, example_inputs), outcome.returned_logits)
        return packing.compile_packed(gm, example_inputs, hints, compile_graph)

    def _replayed(self, function: Callable[[list[Any]], Any], is_backward: bool) -> Replayed:
        return Replayed(function, self._names.state_addresses, overwrites_inputs=is_backward)

    def choose(self, layer: Layer) -> Choice:
        """The recipe that the options give a layer, or why they give it none."""
        return self.selection.choose(layer)

    def selects(self, layer: Layer) -> bool:
        return (layer.frozen_recipe or self.selection.choose(layer).recipe) is not None

    def reset(self) -> None:
        """Called by torch.compiler.reset()."""
        inductor.reset_cuda_graphs()


def fp8_backend(
    filter: Filter = None,
    *,
    recipe: Recipes = "rowwise_fp8_wgrad",
    exclude: Filter = None,
    when: Literal["faster", "always"] = "faster",
    model: nn.Module | None = None,
    activations: Literal["fp8"] | None = None,
    attention: Literal["fp8"] | AttentionRecipe | None = None,
    plan: Report | str | None = None,
    multi_kernel: bool = True,
    protect: bool = True,
    share: bool = True,
    fuse: bool = True,
    return_logits: bool = True,
    reuse_casts: bool = False,
) -> Fp8Backend:
    """A torch.compile backend that runs the selected linear layers in FP8, forward and backward.

    It changes no module, parameter or state dict. docs/process.md lists what it changes in torch.

    Args:
        filter: A regex searched in each layer's `named_modules()` name, a list of them, or a callable
            `(name, module) -> bool`. "" selects every layer; None every layer but embedders and output heads.
            A head that feeds a cross-entropy counts too: it keeps its logits exact, and gets FP8 gradients.
        recipe: A recipe's name, a Recipe, or a `{regex: recipe}` dict in which the first match wins.
        exclude: Like `filter`, for layers to leave alone.
        when: "faster" leaves alone the layers that are predicted to lose on this GPU; "always" converts them too.
        model: The module whose names count. Needed only if its blocks are called from outside it.
        activations: "fp8" also keeps the inputs of activation functions in FP8 for the backward.
        attention: "fp8" also runs `scaled_dot_product_attention` in low precision where it needs no gradient. For
            `filter` and `exclude`, such a call has the name of the module that makes it, followed by ".sdpa".
        plan: An earlier report, or its JSON. The layers in it get the same decisions, on any card.
        multi_kernel: Set Inductor's `triton.multi_kernel` for these compiles, where torch handles it correctly.
        protect: Leave LoRA adapters and MoE routers alone even if the filter matches them.
        share: Let neighbouring linears on one input share their quantization and their backward matmuls.
        fuse: Quantize inside the kernel that produces a tensor, and recompute that tensor rather than save it.
        return_logits: False saves the memory of a converted head's logits: in training they are returned as None.
        reuse_casts: With gradient accumulation, cast the weights once for each optimizer step, and keep the copies.
            A write to a weight through `.data` between a step's first forward and the optimizer would be missed.
    """
    require_supported_version()
    selection = Selection(filter, exclude, recipe, protect, plan, attention=attention)
    check_option("when", when, ("faster", "always"))
    check_option("return_logits", return_logits, (True, False))
    check_option("reuse_casts", reuse_casts, (True, False))
    check_option("activations", activations, (None, "fp8"))
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be an nn.Module, not a {type(model).__name__}; for a pipeline, pass its transformer"
        )
    if activations and not fuse:
        raise ValueError("activations='fp8' relies on fused kernels; leave fuse=True")
    policy = Policy(always=when == "always", share=share)
    return Fp8Backend(
        selection,
        policy,
        model,
        fp8_activations=bool(activations),
        fuse=fuse,
        multi_kernel=multi_kernel,
        return_logits=return_logits,
        reuse_casts=reuse_casts,
    )


# What backend="fp8pass" names. It is built without fp8_backend so that importing never raises.
default_backend = Fp8Backend(Selection(None, None, "rowwise_fp8_wgrad", protect=True), Policy(always=False, share=True))
