"""Private APIs of tensors, symbolic sizes and the dispatcher."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, fx

Op = torch._ops.OpOverload
Size = Any  # an int, or a torch.SymInt, for which torch declares no arithmetic
SCALED_MM = torch.ops.aten._scaled_mm.default
GROUPED_MM = torch.ops.aten._grouped_mm.default
GROUPED_MM_SPELLINGS = (torch._grouped_mm, torch.ops.aten._grouped_mm, GROUPED_MM)
CUDNN_ATTENTION = torch.ops.aten._scaled_dot_product_cudnn_attention.default
CUDNN_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
FUSED_ATTENTION = (torch._native_multi_head_attention, torch.ops.aten._native_multi_head_attention.default)
FUSED_ENCODER_LAYER = (torch._transformer_encoder_layer_fwd, torch.ops.aten._transformer_encoder_layer_fwd.default)


def scaled_mm(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype, fast: bool
) -> Tensor:
    """F.scaled_mm is the public form, but on 2.11 Inductor has no lowering for it."""
    return torch._scaled_mm(a, b, a_scale, b_scale, bias=bias, out_dtype=dtype, use_fast_accum=fast)


def grouped_mm(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return torch._grouped_mm(a, b, offsets)


def outside_tracing() -> AbstractContextManager[Any]:
    """Run real tensors, even while fake ones are being traced."""
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()


def constant_while_tracing(function: Callable[..., Any]) -> Callable[..., Any]:
    """Do what `torch.compiler.assume_constant_result` does, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def statically_known_true(condition: bool | torch.SymBool) -> bool:
    """Whether a condition on sizes holds for every value of them. Adds no guard."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental import symbolic_shapes

    return symbolic_shapes.statically_known_true(condition)


def static_size(size: Size) -> int | None:
    """Return the value of a size that cannot vary, or else None. It adds no guard."""
    if not isinstance(size, torch.SymInt):
        return size
    return int(size.node.expr) if size.node.expr.is_number else None


def size_hint(size: Size) -> Any:
    """Return a size's value in the call being compiled, or None if it depends on data. It adds no guard."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def count_rows(tensor: Any) -> Size:
    """Return how many rows a tensor has once all its axes but the last are flattened."""
    return math.prod(tensor.shape[:-1])


def fake_value(node: Any) -> Any:
    """Return the fake value that Dynamo, export or make_fx recorded for a node."""
    return node.meta.get("example_value", node.meta.get("val")) if isinstance(node, fx.Node) else node


def module_path(node: fx.Node) -> str:
    """Return the frame's path to the module whose forward or backward made a node, for a log."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    return str(next(reversed(stack.values()))[0]) if stack else "no module"


def is_plain(tensor: Tensor) -> bool:
    """False for tensor subclasses such as DTensor, for sparse and nested tensors, and under torch.func transforms."""
    from torch._subclasses.fake_tensor import FakeTensor

    return (
        type(tensor) in (Tensor, torch.nn.Parameter, FakeTensor)
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def version_of(tensor: Tensor) -> int | None:
    """Return the count of in-place writes to a tensor. One that was made in inference mode has no such count."""
    return None if tensor.is_inference() else tensor._version


def as_plain_tensors() -> AbstractContextManager[Any]:
    """Inside this context, no subclass's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()


def is_view_of(operand: Any, tensor: Any) -> bool:
    plain = all(isinstance(value, Tensor) and is_plain(value) for value in (operand, tensor))
    return plain and torch._C._is_alias_of(operand, tensor)  # type: ignore[attr-defined]


def trace_before_autograd(function: Callable[..., Any], values: list[Any]) -> fx.Graph:
    """Trace on a graph's own fake values, keeping composite ops such as aten.linear whole."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch.fx.experimental.proxy_tensor import make_fx

    with _fake_mode(values), enable_python_dispatcher():
        return make_fx(function, pre_dispatch=True)(*values).graph


def call(graph: fx.Graph, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
    """Add a node to an ATen graph, with the fake value that Inductor expects on it."""
    from torch._dispatch.python import enable_python_dispatcher

    node = graph.call_function(target, args, kwargs)
    values, keywords = fx.node.map_arg((args, kwargs), fake_value)
    if target is operator.getitem:
        node.meta["val"] = target(*values)
        return node
    with _fake_mode([fake_value(source) for source in node.all_input_nodes]), enable_python_dispatcher():
        node.meta["val"] = target(*values, **keywords)
    return node


def _fake_mode(values: list[Any]) -> Any:
    return next(value.fake_mode for value in values if hasattr(value, "fake_mode"))
