"""Private APIs of Inductor and AOTAutograd: compiling, adding passes, and launching Triton from the wrapper."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fp8pass._torch import dynamo

Pass = Callable[[fx.Graph], None]
# A cache entry that bundles its Triton kernels crashes multi_kernel when it is loaded (JITFunction._hash_lock is None).
# Unbundled, they come from Triton's own cache instead. The second setting can go once torch restores that lock.
MULTI_KERNEL = {"triton.multi_kernel": 1, "bundle_triton_into_fx_graph_cache": False}
JOINT = "joint_custom_post_pass"
POST_GRAD = "post_grad_custom_post_pass"
EMULATE_CASTS = "emulate_precision_casts"
# Without it every kernel signature costs a C compile, and every launch goes through Triton's slower launcher.
STATIC_LAUNCH = "static_launch_user_defined_triton_kernels"


def settings_for(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """The Inductor settings that torch.compile derives from `mode` and `options`, checked as it checks them."""
    return dict(torch._TorchCompileInductorWrapper(mode, options, None).config)


def uses_cuda_graphs(settings: dict[str, Any]) -> bool:
    from torch._inductor import config

    return bool(settings.get("triton.cudagraphs", config.triton.cudagraphs))


def compile_graph(gm: fx.GraphModule, example_inputs: Sequence[Any], settings: dict[str, Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(gm, example_inputs, config_patches=settings)


def multi_kernel_is_safe(gm: fx.GraphModule, settings: dict[str, Any]) -> bool:
    """torch 2.11 numbers multi-kernels afresh in each function of a generated module, so one replaces another.

    Nested regions, control flow and the partitions of a CUDA graph become such functions. 2.16 shares the numbering.
    """
    from torch._inductor.codegen.multi_kernel import MultiKernelState

    if inspect.signature(MultiKernelState).parameters:
        return True
    graphs = [module.graph for module in gm.modules() if isinstance(module, fx.GraphModule)]
    regions = {dynamo.region_name(node) for graph in graphs for node in graph.nodes}
    return not uses_cuda_graphs(settings) and regions <= {None, *dynamo.PLAIN_REGIONS} - {"invoke_subgraph"}


def with_multi_kernel(gm: fx.GraphModule, settings: dict[str, Any], wanted: bool) -> dict[str, Any]:
    return {**MULTI_KERNEL, **settings} if wanted and multi_kernel_is_safe(gm, settings) else settings


def enable_multi_kernel() -> None:
    from torch._inductor import config

    for name, value in MULTI_KERNEL.items():
        setattr(config, name, value)


def reset_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


class _Passes:
    """Inductor's CustomGraphPass interface: `uuid` is the cache key, and None turns the caches off."""

    def __init__(self, passes: list[Any], key: Any) -> None:
        self.passes, self.key = passes, key

    def __call__(self, graph: fx.Graph) -> None:
        for run in self.passes:
            run(graph)

    def uuid(self) -> Any:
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


def sort_topologically(graph: fx.Graph) -> None:
    from torch._inductor.pattern_matcher import stable_topological_sort

    stable_topological_sort(graph)


def forward_outputs(joint_graph: fx.Graph) -> list[fx.Node]:
    """The outputs of a joint graph that the forward computes: those that depend on no incoming gradient."""
    backward: set[fx.Node] = set()
    for node in joint_graph.nodes:
        is_gradient = node.op == "placeholder" and "tangents" in str(node.target)
        if is_gradient or not backward.isdisjoint(node.all_input_nodes):
            backward.add(node)
    return [node for node in joint_graph.output_node().all_input_nodes if node not in backward]


def is_checkpointed(node: fx.Node) -> bool:
    return node.meta.get("recompute") is not None


def traced_from(node: fx.Node) -> Any:
    """The function that Dynamo saw, of which an ATen node is a part."""
    return (node.meta.get("source_fn_stack") or [(None, None)])[-1][1]


def forbid_recompute(node: fx.Node) -> None:
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


class _Buffer:
    """An Inductor buffer with its layout fixed, seen as a tensor by a kernel launcher."""

    def __init__(self, box: Any) -> None:
        from torch._inductor import ir
        from torch._inductor.utils import convert_shape_to_symint

        realized = ir.ExternKernel.realize_input(box)
        ir.as_storage_and_layout(realized, freeze=True)
        self.box = ir.TensorBox(realized)
        self.dtype, self.device = box.get_dtype(), box.get_device()
        self.shape = tuple(convert_shape_to_symint(realized.get_size()))
        self._stride = tuple(convert_shape_to_symint(realized.get_stride()))

    def stride(self) -> tuple[Any, ...]:
        return self._stride


def _lowered(value: Any) -> Any:
    if isinstance(value, _Buffer):
        return value.box
    return value.node.expr if isinstance(value, torch.SymInt) else value


@functools.cache
def _with_warps(kernel: Any, warps: int) -> Any:
    import triton

    return triton.autotune([triton.Config({}, num_warps=warps)], key=[])(kernel)


class _WrapperRuntime:
    """Turns a launcher's allocations and launches into lines of Inductor's wrapper.

    `torch.library.triton_op` does the same in public, but it dissolves the op before the partitioner runs, and it
    fixes strides before Inductor has chosen them.
    """

    def __init__(self) -> None:
        self._accesses: dict[Any, Any] = {}

    def empty(self, shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> _Buffer:
        from torch._inductor import ir, lowering

        size = [_lowered(length) for length in shape]
        return _Buffer(
            lowering.empty_strided(size, ir.FlexibleLayout.contiguous_strides(size), dtype=dtype, device=device)
        )

    def launch(self, kernel: Any, grid: Any, warps: int, arguments: dict[str, Any]) -> None:
        from torch._higher_order_ops import triton_kernel_wrap as wrap
        from torch._inductor import lowering

        # Inductor compiles a kernel to learn which arguments it writes, at every launch. Once per variant will do.
        variant = (kernel, *(arguments[parameter.name] for parameter in kernel.params if parameter.is_constexpr))
        name = "identify_accessed_tensors" if hasattr(wrap, "identify_accessed_tensors") else "identify_mutated_tensors"
        analyse = getattr(wrap, name)

        def analyse_once(*args: Any, **kwargs: Any) -> Any:
            if variant not in self._accesses:
                self._accesses[variant] = analyse(*args, **kwargs)
            return self._accesses[variant]

        with mock.patch.object(wrap, name, analyse_once):
            lowering.triton_kernel_wrap_(
                kernel_idx=wrap.kernel_side_table.add_kernel(_with_warps(kernel, warps)),
                constant_args_idx=wrap.kernel_side_table.add_constant_args({}),
                grid=[(_lowered(grid), 1, 1)],
                tma_descriptor_metadata={},
                kwargs={key: _lowered(value) for key, value in arguments.items()},
            )


_WRAPPER_RUNTIME = _WrapperRuntime()


def launch_from_wrapper(op: Any, launcher: Callable[..., Any]) -> None:
    """Teach Inductor to replace one of our ops on CUDA by the kernel launches of `launcher(*args, runtime)`."""
    from torch._inductor import ir, lowering
    from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

    call_op = lowering.fallback_handler(op, add_to_fallback_set=False)

    def lower(*args: Any) -> Any:
        device = next(arg.get_device() for arg in tree_leaves(args) if isinstance(arg, ir.IRNode))
        if device.type != "cuda":
            return call_op(*args)
        return tree_map(_lowered, launcher(*tree_map_only(ir.IRNode, _Buffer, args), _WRAPPER_RUNTIME))

    lowering.register_lowering(op, type_promotion_kind=None)(lower)
    contiguous = torch.Tag.needs_contiguous_strides in op.tags
    lowering.add_layout_constraint(op, lowering.require_contiguous_strides if contiguous else None)
