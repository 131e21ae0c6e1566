"""Private APIs of Inductor's lowering: launching our Triton kernels from the wrapper code that it generates."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.fx.immutable_collections import immutable_list

from fp8pass._torch import TRITON_OPTIONS, multi_kernel, packaging, patches

if TYPE_CHECKING:
    from triton.runtime import Autotuner, JITFunction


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

    def stride(self) -> tuple[int | torch.SymInt, ...]:
        return self._stride


class _Descriptor(NamedTuple):
    buffer: _Buffer
    metadata: Any


def _lowered(value: Any) -> Any:
    if isinstance(value, _Descriptor):
        return value.buffer.box
    if isinstance(value, _Buffer):
        return value.box
    return value.node.expr if isinstance(value, torch.SymInt) else value


@functools.cache
def _configured(kernel: JITFunction, warps: int, stages: int | None) -> Autotuner:
    """Wrap a kernel in an autotuner, from which Inductor takes warps and stages. With one config it times nothing."""
    import triton

    options = {} if stages is None else {"num_stages": stages}
    return triton.autotune([triton.Config({}, num_warps=warps, **options)], key=[])(kernel)


class _WrapperRuntime:
    """Turns a launcher's allocations and launches into lines of Inductor's wrapper.

    `torch.library.triton_op` does the same in public, but it dissolves the op before the partitioner runs, and it
    fixes strides before Inductor has chosen them.
    """

    def empty(self, shape: Sequence[int | torch.SymInt], dtype: torch.dtype, device: torch.device) -> _Buffer:
        from torch._inductor import ir, lowering

        size = [_lowered(length) for length in shape]
        return _Buffer(
            lowering.empty_strided(size, ir.FlexibleLayout.contiguous_strides(size), dtype=dtype, device=device)
        )

    def in_place_of(self, tensor: _Buffer, shape: Sequence[int | torch.SymInt]) -> _Buffer:
        from torch._inductor import lowering

        return _Buffer(lowering.view(tensor.box, [_lowered(length) for length in shape]))

    def descriptor(self, tensor: _Buffer, block_shape: Sequence[int]) -> _Descriptor:
        from torch._higher_order_ops.triton_kernel_wrap import create_tma_stable_metadata as create
        from torch.utils._triton import has_triton_tensor_descriptor_host_tma

        if not has_triton_tensor_descriptor_host_tma():  # Inductor would mistake which arguments the kernel writes
            raise NotImplementedError("Inductor passes TMA descriptors only on compute capability 9.0 and newer")
        names_class = "descriptor_class" in inspect.signature(create).parameters  # 2.16 does, and 2.11 does not
        path = ("triton.tools.tensor_descriptor", "TensorDescriptor") if names_class else ()
        return _Descriptor(tensor, create(immutable_list(block_shape), *path))  # Inductor hashes the list

    def launch(
        self,
        kernel: JITFunction,
        grid: int | torch.SymInt,
        warps: int,
        arguments: dict[str, Any],
        num_stages: int | None = None,
    ) -> None:
        from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
        from torch._inductor import ir, lowering
        from torch._inductor.virtualized import V

        # torch 2.11 to 2.16 reuse a tensor's descriptor. A kernel that reads through an old one does not depend on the
        # kernel that has since written the tensor, which is then dropped as dead code.
        ir.TMADescriptor._CACHE.clear()
        descriptors = {name: value.metadata for name, value in arguments.items() if isinstance(value, _Descriptor)}
        constants = [arguments.get(parameter.name) for parameter in kernel.params if parameter.is_constexpr]
        tensors = tuple(name for name, value in arguments.items() if isinstance(value, _Buffer))
        # torch 2.11 takes no compile options here. It comes with Triton 3.6, where ours are the defaults.
        options = (
            TRITON_OPTIONS if "launch_kwargs" in inspect.signature(lowering.triton_kernel_wrap_).parameters else {}
        )
        token = patches.KERNEL_VARIANT.set((kernel, tensors, *descriptors.items(), *constants))
        try:
            lowering.triton_kernel_wrap_(
                kernel_idx=kernel_side_table.add_kernel(_configured(kernel, warps, num_stages)),
                constant_args_idx=kernel_side_table.add_constant_args({}),
                grid=[(_lowered(grid), 1, 1)],
                tma_descriptor_metadata=descriptors,
                kwargs={name: _lowered(value) for name, value in arguments.items()} | options,
                **({"launch_kwargs": tuple(options)} if options else {}),
            )
        finally:
            patches.KERNEL_VARIANT.reset(token)
        if not V.graph.operations[-1].mutable_args:  # it would drop the launch as dead code
            raise RuntimeError(f"Inductor finds no argument that {kernel.__name__} writes")


def _lower(launcher: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Add a launcher's kernels to the graph being lowered: all of them, or none if it raises."""
    from torch._inductor import ir
    from torch._inductor.virtualized import V
    from torch.utils._pytree import tree_map, tree_map_only

    buffers = tree_map_only(ir.IRNode, _Buffer, args)
    count = len(V.graph.operations)
    try:
        return tree_map(_lowered, launcher(*buffers, _WrapperRuntime()))
    except Exception:
        del V.graph.operations[count:]
        raise


@functools.cache
def _warn_once(warn: Callable[[str], None]) -> Callable[[OpOverload, Exception], None]:
    """Return a function that warns of the first failure only, since one change in torch breaks every op alike."""
    failures: list[OpOverload] = []

    def tell(op: OpOverload, error: Exception) -> None:
        failures.append(op)
        if len(failures) == 1:
            cause = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
            warn(
                f"Inductor in torch {torch.__version__} could not launch the kernels of {op} directly ({cause}). "
                "Such ops are called through Python instead: the results are the same, but each call takes the "
                "host longer. Upgrade fp8pass, or report this"
            )

    return tell


def launch_from_wrapper(op: OpOverload, launcher: Callable[..., Any] | None, warn: Callable[[str], None]) -> None:
    """Teach Inductor to replace one of our ops on CUDA by the kernel launches of `launcher(*args, runtime)`.

    That takes private APIs. If they fail, or there is no launcher, the compiled code calls the op, as it would any
    custom op.
    """
    try:
        _register(op, launcher, warn)
    except Exception as error:
        _warn_once(warn)(op, error)


@functools.cache
def never_overwrite_results(op: OpOverload) -> None:
    """Keep Inductor from reusing the buffers that an op returns. No fallback would be safe, so this may raise."""
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    call_op = packaging.python_call(op)

    def lower(*args: Any) -> Any:
        results = call_op(*args)
        V.graph.never_reuse_buffers.update(result.get_name() for result in results)
        return results

    lowering.add_layout_constraint(op, None)
    lowering.register_lowering(op, type_promotion_kind=None)(lower)


def _register(op: OpOverload, launcher: Callable[..., Any] | None, warn: Callable[[str], None]) -> None:
    from torch._inductor import ir, lowering
    from torch.utils._pytree import tree_leaves

    patches.apply("kernels")  # now, since a graph that comes from the cache is not lowered
    call_op = packaging.python_call(op)

    def lower(*args: Any) -> Any:
        device = next(arg.get_device() for arg in tree_leaves(args) if isinstance(arg, ir.IRNode))
        if launcher is not None and device.type == "cuda":
            try:
                multi_kernel.PROCESS.withdraw_if_unsafe()
                return _lower(launcher, args)
            except Exception as error:
                _warn_once(warn)(op, error)
        return call_op(*args)

    contiguous = torch.Tag.needs_contiguous_strides in op.tags
    lowering.add_layout_constraint(op, lowering.require_contiguous_strides if contiguous else None)
    lowering.register_lowering(op, type_promotion_kind=None)(lower)
