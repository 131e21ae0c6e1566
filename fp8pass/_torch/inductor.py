"""Private APIs of Inductor and AOTAutograd: compiling, and adding passes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fp8pass._torch import multi_kernel, patches

Pass = Callable[[fx.Graph], None]
JOINT = "joint_custom_post_pass"
POST_GRAD = "post_grad_custom_post_pass"
EMULATE_CASTS = "emulate_precision_casts"
STATIC_LAUNCH = patches.STATIC_LAUNCH
# Pointwise kernels of one size are fused although they share no data, such as the writes of new keys and values.
FEWER_KERNELS = {"aggressive_fusion": True, "score_fusion_memory_threshold": 0}


def settings_for(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """Return the Inductor settings that torch.compile derives from `mode` and `options`, checked as it checks them."""
    return dict(torch._TorchCompileInductorWrapper(mode, options, None).config)


def uses_cuda_graphs(settings: dict[str, Any]) -> bool:
    from torch._inductor import config

    return bool(settings.get("triton.cudagraphs", config.triton.cudagraphs))


def compile_graph(gm: fx.GraphModule, example_inputs: Sequence[Any], settings: dict[str, Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(gm, example_inputs, config_patches=multi_kernel.for_graph(gm, settings, wanted=False))


def with_multi_kernel(gm: fx.GraphModule, settings: dict[str, Any], wanted: bool) -> dict[str, Any]:
    return multi_kernel.for_graph(gm, settings, wanted)


def enable_multi_kernel() -> None:
    multi_kernel.PROCESS.enable()


def add_to_cache_keys(key: str) -> None:
    """Make `key` part of the cache keys of AOTAutograd and Inductor, for the graphs that use one of our ops."""
    patches.apply("cache keys", key)


def reset_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


class _Passes:
    """Inductor's CustomGraphPass interface: `uuid` is the cache key, and None turns the caches off."""

    def __init__(self, passes: list[Pass], key: str | None) -> None:
        self.passes, self.key = passes, key

    def __call__(self, graph: fx.Graph) -> None:
        for run in self.passes:
            run(graph)

    def uuid(self) -> str | None:
        return self.key


def add_passes(settings: dict[str, Any], stage: str, passes: Sequence[Pass], key: str) -> None:
    """Run passes at a stage of this compile, after any that the user installed there."""
    from torch._inductor import config
    from torch._inductor.custom_graph_pass import CustomGraphPass

    CustomGraphPass.register(_Passes)
    theirs = settings.get(stage, getattr(config, stage)) or []
    theirs = list(theirs) if isinstance(theirs, list | tuple) else [theirs]
    keys = [run.uuid() if isinstance(run, CustomGraphPass) else None for run in theirs]
    names = [run.__name__ for run in passes]
    settings[stage] = _Passes([*theirs, *passes], None if None in keys else repr((key, names, keys)))


def add_to_plain_compiles(run: Pass, key: str) -> None:
    """Run a post-grad pass on each graph that uses our ops on a GPU and is compiled without `add_passes`.

    It runs after any pass of the user's or of another library. No setting changes for any other graph.
    """
    from torch._inductor import config
    from torch._inductor.utils import get_all_devices

    def settings_for_graph(gm: fx.GraphModule) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        on_gpu = any(device.type == "cuda" for device in get_all_devices(gm))
        if on_gpu and not isinstance(getattr(config, POST_GRAD), _Passes):
            add_passes(settings, POST_GRAD, [run], key)
        return settings

    patches.apply("plain compiles", settings_for_graph)


def is_partitioned(graph: fx.Graph) -> bool:
    """Whether a post-grad graph is a forward or a backward of training. AOTAutograd marks their inputs by name."""
    return any(
        "primals" in str(node.target) or is_incoming_gradient(node) for node in graph.find_nodes(op="placeholder")
    )


def sort_topologically(graph: fx.Graph) -> None:
    from torch._inductor.pattern_matcher import stable_topological_sort

    stable_topological_sort(graph)


def is_incoming_gradient(node: fx.Node) -> bool:
    """Whether a node is an output's gradient, in a joint or a backward graph. AOTAutograd marks it by name."""
    return node.op == "placeholder" and "tangents" in str(node.target)


def forward_outputs(joint_graph: fx.Graph) -> list[fx.Node]:
    """Return the outputs of a joint graph that the forward computes: those that depend on no incoming gradient."""
    backward: set[fx.Node] = set()
    for node in joint_graph.nodes:
        if is_incoming_gradient(node) or not backward.isdisjoint(node.all_input_nodes):
            backward.add(node)
    return [node for node in joint_graph.output_node().all_input_nodes if node not in backward]


def is_checkpointed(node: fx.Node) -> bool:
    return node.meta.get("recompute") is not None


def traced_from(node: fx.Node) -> object:
    """Return the function in Dynamo's graph that was decomposed into this ATen node, or None."""
    return (node.meta.get("source_fn_stack") or [(None, None)])[-1][1]


def forbid_recompute(node: fx.Node) -> None:
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
