"""Follow a head's result through the casts, views, slices and soft-capping that stand between it and its loss."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fp8pass._torch.tensors import fake_value, static_size, statically_known_true
from fp8pass.ops.support import MODEL_DTYPES


class Logits(NamedTuple):
    """What a node holds, in terms of the head's result z: `outer * tanh(inner * z)`, or `inner * z` with no `outer`."""

    inner: float = 1.0
    outer: float | None = None
    selections: tuple[fx.Node, ...] = ()  # the slices that have left tokens out, in order
    classes_second: bool = False  # the class axis has moved from last to second, where cross_entropy wants it
    normalized: bool = False  # log_softmax has been applied

    @property
    def logit_scale(self) -> float:
        return self.inner * (1.0 if self.outer is None else self.outer)

    @property
    def softcap(self) -> float:
        return abs(self.outer or 0.0)


def op_name(node: Any) -> str:
    """Return the name that an op's method, function and ATen overloads share, or "" if it is not torch's."""
    if node.op == "call_method":
        return str(node.target)
    if getattr(node.target, "namespace", None) == "aten":
        return node.target.__name__.partition(".")[0]
    package = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    return node.target.__name__ if node.op == "call_function" and package in ("torch", "_operator") else ""


def arguments(node: Any, *names: str) -> dict[str, Any]:
    """Return a call's arguments by name. `names` gives their order for an op that is not written in Python."""
    if inspect.isfunction(node.target):
        names = tuple(inspect.signature(node.target).parameters)
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}


def number(argument: object) -> float | None:
    """Return the argument's value if it is a Python number, and otherwise None.

    Under dynamic=True Dynamo makes such a number symbolic, and reading it here adds a guard on its value.
    """
    value = fake_value(argument)
    known = isinstance(value, int | float) or (isinstance(value, torch.SymFloat) and value.node.hint is not None)
    return float(value) if known else None


def _cast(node: fx.Node, before: Tensor, logits: Logits) -> Logits | None:
    return logits


def _reshape(node: fx.Node, before: Tensor, logits: Logits) -> Logits | None:
    """Accept a reshape that keeps the last axis, since it also keeps the tokens in order."""
    after = fake_value(node)
    kept = after.dtype == before.dtype and statically_known_true(after.shape[-1] == before.shape[-1])
    return logits if kept and not logits.classes_second else None


def _scale(node: fx.Node, before: Tensor, logits: Logits) -> Logits | None:
    factor = number(node.args[fake_value(node.args[0]) is before]) if len(node.args) == 2 else None
    if not factor or not math.isfinite(factor) or node.kwargs or logits.normalized:
        return None
    factor = factor if op_name(node) == "mul" else 1 / factor
    if logits.outer is None:
        return logits._replace(inner=logits.inner * factor)
    return logits._replace(outer=logits.outer * factor)


def _tanh(node: fx.Node, before: Tensor, logits: Logits) -> Logits | None:
    return logits._replace(outer=1.0) if logits.outer is None and not logits.normalized else None


def _log_softmax(node: fx.Node, before: Tensor, logits: Logits) -> Logits | None:
    axis, wanted = arguments(node, "input", "dim").get("dim"), 1 if logits.classes_second else before.dim() - 1
    return logits._replace(normalized=True) if isinstance(axis, int) and axis % before.dim() == wanted else None


def _index(node: Any, dimensions: int) -> tuple[Any, ...]:
    """Return the Python index that a `getitem`, `slice` or `select` stands for."""
    if op_name(node) == "getitem":
        return node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    given = arguments(node, "input", "dim", *(["index"] if op_name(node) == "select" else ["start", "end", "step"]))
    entry = given.get("index", slice(given.get("start"), given.get("end"), given.get("step")))
    return (*[slice(None)] * (given.get("dim", 0) % dimensions), entry)


def _slice(node: fx.Node, before: Tensor, logits: Logits) -> Logits | None:
    """Accept a slice that leaves out tokens, or the last classes of a padded vocabulary."""
    index, after = _index(node, before.dim()), fake_value(node)
    basic = all(entry is ... or type(fake_value(entry)) in (slice, int, torch.SymInt) for entry in index)
    if not basic or logits.classes_second or static_size(after.shape[-1]) in (None, 0):
        return None
    if index and index[-1] is not ... and (... in index or len(index) == before.dim()):  # it reaches the class axis
        last = index[-1]
        if not isinstance(last, slice) or last.start not in (None, 0) or last.step not in (None, 1):
            return None
        if after.shape[-1] != before.shape[-1] and (logits.normalized or (number(last.stop) or 0) <= 0):
            return None
    keeps_all_tokens = statically_known_true(math.prod(after.shape[:-1]) == math.prod(before.shape[:-1]))
    return logits if keeps_all_tokens else logits._replace(selections=(*logits.selections, node))


def _permute(node: Any, before: Tensor, logits: Logits) -> Logits | None:
    """Accept a permutation that moves the classes to the second axis.

    Each spelling names the axes differently, so the op is tried on a tensor whose sizes all differ.
    """
    if len(node.all_input_nodes) > 1 or logits.classes_second or before.dim() < 3:
        return None
    probe = torch.empty(tuple(range(2, 2 + before.dim())), device="meta")
    call = getattr(Tensor, node.target) if node.op == "call_method" else node.target
    moved = call(probe, *node.args[1:], **node.kwargs).shape == probe.movedim(-1, 1).shape
    return logits._replace(classes_second=True) if moved else None


_STEPS: dict[str, Callable[[fx.Node, Tensor, Logits], Logits | None]] = {
    **dict.fromkeys(["float", "bfloat16", "half", "to", "type", "type_as", "contiguous", "clone", "alias"], _cast),
    **dict.fromkeys(["view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"], _reshape),
    **dict.fromkeys(["mul", "div", "truediv"], _scale),
    **dict.fromkeys(["getitem", "slice", "select"], _slice),
    **dict.fromkeys(["transpose", "permute", "movedim"], _permute),
    "tanh": _tanh,
    "log_softmax": _log_softmax,
}


def _step(node: fx.Node, source: fx.Node, logits: Logits) -> Logits | None:
    name, before, after = op_name(node), fake_value(source), fake_value(node)
    if name not in _STEPS or not (source is next(iter(node.args), None) or name == "mul"):
        return None
    if not isinstance(after, Tensor) or after.dim() == 0 or after.dtype not in MODEL_DTYPES:
        return None
    return _STEPS[name](node, before, logits) if after.device == before.device else None


def follow(head: fx.Node) -> dict[fx.Node, Logits]:
    """Return the head's node and every node that is known to hold its logits in another form."""
    found, pending = {head: Logits()}, [head]
    while pending:
        source = pending.pop()
        for user in source.users:
            if logits := _step(user, source, found[source]):
                found[user] = logits
                pending.append(user)
    return found


def trail(node: fx.Node, class_axis: int) -> Iterator[fx.Node]:
    """Yield a loss's input, then what each tensor seems to be made from: its first operand that is as wide.

    This loose search finds the head that `follow` then starts from, and the op in the way if `follow` gets stuck.
    """
    source: fx.Node | None = node
    classes = static_size(fake_value(node).shape[class_axis])
    while source is not None and classes is not None:
        yield source
        wide = [
            operand
            for operand in source.all_input_nodes
            if isinstance(value := fake_value(operand), Tensor)
            and value.is_floating_point()
            and any((static_size(size) or 0) >= classes for size in value.shape)
        ]
        source = max(wide, key=lambda operand: fake_value(operand).dim(), default=None)
