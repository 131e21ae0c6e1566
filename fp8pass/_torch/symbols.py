"""Private APIs for reading the symbols in fake tensors' sizes, and the ATen ops behind a node. None adds a guard."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def is_symbol(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and size.node.expr.is_Symbol


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, _SYMBOLIC) else size


def are_same(a: Any, b: Any) -> bool:
    """Whether two sizes are the same expression."""
    return bool(_expression(a) == _expression(b))


def constant_ratio(a: Any, b: Any) -> int | None:
    """Return a / b if that is a whole number whatever the symbols are."""
    ratio = _expression(a) / _expression(b)
    return int(ratio) if getattr(ratio, "is_Integer", False) else None


def free_symbols(value: Any) -> set[Any]:
    """Return the symbols in a number, in a tensor's shape, or in the entries of a list, tuple, slice or dict."""
    if isinstance(value, _SYMBOLIC):
        return value.node.expr.free_symbols
    if isinstance(value, Tensor):
        value = value.shape
    elif isinstance(value, slice | dict):
        value = [*value.values()] if isinstance(value, dict) else [value.start, value.stop, value.step]
    return set().union(*map(free_symbols, value)) if isinstance(value, list | tuple) else set()


def depends_on_data(value: Any) -> bool:
    """Whether a size or number is known only once the graph has run."""
    return any(symbol.name.startswith(("u", "zuf")) for symbol in free_symbols(value))


class Call(NamedTuple):
    """One call of an ATen op."""

    name: str  # without an overload, or the underscore of an in-place form
    arguments: dict[str, Any]  # by the names in its schema, with the defaults
    result: Any
    is_pointwise: bool
    written: list[Tensor]


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, op._schema
        if torch.Tag.inplace_view in op.tags:
            raise NotImplementedError("this would change the shape of a value that the graph holds")
        if op.namespace == "aten" and op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return op.decompose(*args, **kwargs)
        result = op(*args, **kwargs)
        arguments = {each.name: each.default_value for each in schema.arguments}
        arguments |= dict(zip(arguments, args, strict=False)) | kwargs
        written = [arguments[each.name] for each in schema.arguments if each.alias_info and each.alias_info.is_write]
        name = op._opname.removesuffix("_") if op.namespace in ("aten", "prim") else op.name()
        self.calls.append(Call(name, arguments, result, torch.Tag.pointwise in op.tags, written))
        return result


def aten_calls(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], result: Any
) -> list[Call] | None:
    """Call a function on a graph's fake values, and return the ops that it reaches, or None if it cannot be called."""
    from torch._dispatch.python import enable_python_dispatcher

    mode = next(value.fake_mode for value in tree_leaves((args, kwargs, result)) if hasattr(value, "fake_mode"))
    recorder = _Recorder()
    try:
        with torch.no_grad(), mode, mode.shape_env.suppress_guards(), enable_python_dispatcher(), recorder:
            function(*args, **kwargs)
    except Exception:
        return None
    return recorder.calls


def faking(example_inputs: Sequence[Any]) -> Any:
    """Return the context in which new tensors can stand among the example inputs that a backend was given."""
    from torch._guards import detect_fake_mode

    return detect_fake_mode(example_inputs)
