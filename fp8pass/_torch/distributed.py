"""Private APIs of DTensor, and the tensor subclasses through which FSDP2 lets a library choose what it gathers."""

from __future__ import annotations

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import CheckpointPolicy

aten = torch.ops.aten


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Test a type without importing torch.distributed, which is slow. Until it is imported, no such tensor exists."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dtensor(value: Any) -> bool:
    return _is_instance(value, "torch.distributed.tensor", "DTensor")


def local_part(tensor: Any) -> Any:
    """Return this rank's part of a DTensor or of a pending collective, or else the tensor. Autograd does not see it."""
    if is_dtensor(tensor):
        tensor = tensor._local_tensor
    pending = _is_instance(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor")
    return tensor.elem if pending else tensor


def with_local_part(tensor: Any, local: Tensor) -> Tensor:
    """Undo `local_part` without copying, so that a checkpoint can be loaded into the result."""
    return type(tensor)(local, tensor._spec, requires_grad=False) if is_dtensor(tensor) else local


def is_managed_by_fsdp(module: Any) -> bool:
    return bool(getattr(module, "_is_fsdp_managed_module", False))


def keep_in_backward(node: fx.Node) -> None:
    """The partitioner may not move this node of a joint graph into the forward."""
    node.meta["partitioner_tag"] = "must_be_in_backward"


def recompute_in_backward(node: fx.Node) -> None:
    """Mark a node as a checkpoint of its own. An id above all others spares it the rule for adjacent ones."""
    node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=sys.maxsize)


class TaggedTensor(Tensor):
    """A plain tensor under a type of its own and with a label, which survive sharding and moving but no arithmetic."""

    _KEPT_BY = (
        *(aten.detach.default, aten.alias.default, aten.clone.default, aten.empty_like.default, aten.new_zeros.default),
        *(aten.view.default, aten.as_strided.default, aten.slice.Tensor, aten.split.Tensor),
        *(aten._to_copy.default, aten._pin_memory.default),
    )
    plain: Tensor
    label: Any

    @staticmethod
    def __new__(cls: Any, plain: Tensor, label: Any) -> Any:
        tensor: Any = Tensor._make_wrapper_subclass(
            cls, plain.shape, plain.stride(), plain.storage_offset(), dtype=plain.dtype, device=plain.device
        )
        tensor.plain, tensor.label = plain, label
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if _is_composite(op):
            return op.decompose(*args, **kwargs or {})
        plain_args, plain_kwargs = tree_map_only(cls, lambda tensor: tensor.plain, (args, kwargs or {}))
        result = op(*plain_args, **plain_kwargs)
        if op in cls._KEPT_BY:
            return tree_map_only(Tensor, lambda tensor: cls(tensor, args[0].label), result)
        return args[0] if result is plain_args[0] else result

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["plain"], self.label

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, Tensor], label: Any, shape: Any, strides: Any) -> TaggedTensor:
        return cls(inner["plain"], label)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.plain!r})"


def _is_composite(op: Any) -> bool:
    """Whether an op is made of others. In inference mode such ops reach a subclass undecomposed."""
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


class GatheredWeight(Tensor):
    """A matrix that exists only as FP8 `rows` and their `scale`, and is zero wherever its shape goes beyond them.

    fp8pass::linear multiplies by the rows as they are. Every other op reads their values in the matrix's dtype.
    """

    rows: Tensor
    scale: Tensor

    @staticmethod
    def __new__(cls: Any, rows: Tensor, scale: Tensor, shape: Any, dtype: torch.dtype) -> Any:
        tensor: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=rows.device)
        tensor.rows, tensor.scale = rows, scale
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if _is_composite(op):
            return op.decompose(*args, **kwargs)
        if op._schema.is_mutable and any(isinstance(value, cls) for value in tree_leaves((first, kwargs.get("out")))):
            raise RuntimeError(f"{op} writes to a weight that was gathered in FP8; call reshard() on its module first")
        if shape := _shape_after(op, *args):
            return cls(first.rows, first.scale, shape, first.dtype)
        args, kwargs = tree_map_only(cls, cls.dequantized, (args, kwargs))
        return op(*args, **kwargs)

    def dequantized(self) -> Tensor:
        values = (self.rows.float() * self.scale).to(self.dtype)
        return F.pad(values, (0, self.shape[1] - values.shape[1], 0, self.shape[0] - values.shape[0]))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["rows", "scale"], self.dtype

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, Tensor], dtype: Any, shape: Any, strides: Any) -> GatheredWeight:
        return cls(inner["rows"], inner["scale"], shape, dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight({tuple(self.shape)}, {self.rows.dtype} as {self.dtype})"


def _shape_after(op: Any, weight: Any, *args: Any) -> Any:
    """Return the shape of an op's result, if that is just the weight padded with zeros below and to its right."""
    if op in (aten.detach.default, aten.alias.default):
        return weight.shape
    if op in (aten.view.default, aten.as_strided.default):
        same = [list(weight.shape), list(weight.stride()), 0]
        return weight.shape if all(got == want for got, want in zip(args, same, strict=False)) else None
    if op == aten.constant_pad_nd.default and len(args[0]) == 4:
        (left, right, top, bottom), *fill = args
        if not any((left, top, *fill)) and min(right, bottom) >= 0:
            return weight.shape[0] + bottom, weight.shape[1] + right
    return None
