"""Inductor's `triton.multi_kernel`, which times two forms of each reduction, and where it must stay off."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fp8pass._torch import dynamo, torch_release

OPTION = "triton.multi_kernel"
# A cache entry that bundles its Triton kernels crashes multi_kernel when it is loaded: pickling strips
# JITFunction._hash_lock, which https://github.com/pytorch/pytorch/pull/162244 restores only for kernels that come from
# a compile worker. Unbundled, they come from Triton's own cache instead. Seen on torch 2.11.
SETTINGS = {OPTION: 1, "bundle_triton_into_fx_graph_cache": False}
# torch 2.11 numbers multi-kernels afresh in each function of a generated module, so one replaces another. Nested
# regions, control flow and the partitions of a CUDA graph become such functions.
NAMES_UNIQUE_FROM = (2, 16)
# The higher-order ops whose bodies become no such function.
_INLINED = {*dynamo.PLAIN_REGIONS, "autograd_function_apply", "flex_attention", "flex_attention_backward"}
_INLINED -= {"invoke_subgraph"}


def is_safe(gm: fx.GraphModule, settings: dict[str, Any]) -> bool:
    """Return whether a graph may use multi-kernels. In deterministic mode Inductor raises rather than time them."""
    from torch._inductor import config

    if torch.are_deterministic_algorithms_enabled() or any(
        settings.get(mode, getattr(config, mode, False)) for mode in ("deterministic", "batch_invariant")
    ):
        return False
    if torch_release() >= NAMES_UNIQUE_FROM:
        return True
    graphs = [module.graph for module in gm.modules() if isinstance(module, fx.GraphModule)]
    bodies = [node for graph in graphs for node in graph.find_nodes(op="get_attr")]
    regions = {dynamo.region_name(user) for body in bodies for user in body.users}
    return not settings.get("triton.cudagraphs", config.triton.cudagraphs) and regions <= {None, *_INLINED}


def for_graph(gm: fx.GraphModule, settings: dict[str, Any], wanted: bool) -> dict[str, Any]:
    """Return one compile's settings, with multi-kernels on if wanted and off if unsafe. The user's options win."""
    from torch._inductor import config

    if is_safe(gm, settings):
        return {**SETTINGS, **settings} if wanted else settings
    return {OPTION: 0, **settings} if config.triton.multi_kernel else settings


class _Process:
    """The process-wide setting that `convert_linears_to_fp8` makes for plain torch.compile."""

    def __init__(self) -> None:
        self._ours = False

    def enable(self) -> None:
        from torch._inductor import config

        if is_safe(fx.GraphModule({}, fx.Graph()), {}):
            self._ours = True
            for name, value in SETTINGS.items():
                setattr(config, name, value)

    def withdraw_if_unsafe(self) -> None:
        """Turn multi-kernels off for the rest of the process if the graph being lowered must not use them.

        Lowering one of our ops is our only part in a plain compile. Inductor reads the setting later, in codegen.
        """
        from torch._inductor import config
        from torch._inductor.virtualized import V

        if self._ours and config.triton.multi_kernel:
            graph = V.graph
            while getattr(graph, "parent", None) is not None:  # a region's body
                graph = graph.parent
            if not is_safe(graph.module, {}):
                config.triton.multi_kernel = 0


PROCESS = _Process()
