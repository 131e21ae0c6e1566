"""Tell whether a module's class computes a linear layer and nothing else."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import fx, nn

_PLAIN_FORWARDS: set[Callable[..., Any]] = {nn.Linear.forward}
# All the names that such a forward may use. With any other it could read a setting, which one trace would not show.
_NAMES = {"weight", "bias", "T", "t", "matmul", "linear", "F", "functional", "nn", "torch", "super", "forward"}
_SPELLINGS: dict[Any, str] = {
    F.linear: "linear",
    operator.matmul: "matmul",
    torch.matmul: "matmul",
    operator.add: "add",
    torch.t: "t",
}
_PRODUCT = ("matmul", "x", ("t", "weight"))
Forward = TypeVar("Forward", bound=Callable[..., Any])


def plain_forward(forward: Forward) -> Forward:
    """Mark a `forward` of ours that computes what nn.Linear's does."""
    _PLAIN_FORWARDS.add(forward)
    return forward


def _expression(value: Any) -> Any:
    """A traced value as nested tuples, with one spelling for each op."""
    if not isinstance(value, fx.Node):
        return value
    if value.op == "placeholder":
        return value.target
    if value.target is getattr and value.args[1] == "T":
        return "t", _expression(value.args[0])
    name = value.target if value.op == "call_method" else _SPELLINGS.get(value.target)
    keywords = (value.kwargs.get(key, key) for key in sorted(value.kwargs, key=lambda key: key == "bias"))
    return name, *(_expression(operand) for operand in (*value.args, *keywords) if operand is not None)


def _traced(kind: type[nn.Linear], with_bias: bool) -> Any:
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    x, weight, bias = (fx.Proxy(graph.placeholder(name), tracer) for name in ("x", "weight", "bias"))
    stand_in = object.__new__(kind)
    vars(stand_in).update(weight=weight, bias=bias if with_bias else None)
    return _expression(kind.forward(stand_in, x).node)  # type: ignore[arg-type, attr-defined]


@functools.cache
def _spells_a_linear(kind: type[nn.Linear], forward: Callable[..., Any]) -> bool:
    """Trace a subclass's forward with and without a bias. `forward` is in the cache's key since it can be patched."""
    forwards = [
        vars(base)["forward"] for base in kind.__mro__[: kind.__mro__.index(nn.Linear)] if "forward" in vars(base)
    ]
    codes = [getattr(each, "__code__", None) for each in forwards]
    if not all(c and c.co_argcount == 2 and {*c.co_names, *c.co_freevars} <= {*_NAMES, "__class__"} for c in codes):
        return False
    try:
        without, with_bias = _traced(kind, False), _traced(kind, True)
    except (fx.proxy.TraceError, TypeError, AttributeError):
        return False
    return without in (("linear", "x", "weight"), _PRODUCT) and with_bias in (
        ("linear", "x", "weight", "bias"),
        ("add", without, "bias"),
        ("add", "bias", without),
    )


def is_plain_linear(module: nn.Module | None) -> bool:
    """Whether a module's class computes `F.linear(x, self.weight, self.bias)`, however it spells that, as Falcon's."""
    if module is None:
        return False
    kind: Any = type(module)
    return kind.forward in _PLAIN_FORWARDS or (issubclass(kind, nn.Linear) and _spells_a_linear(kind, kind.forward))
