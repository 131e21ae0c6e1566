"""Follow values through a mixture-of-experts layer, and say what each one is.

Models spell the routing in many ways, with casts, masks and in-place writes between the steps. So the graph is read
forwards, and a table of rules gives each node a Role from the roles of its operands. A node that no rule covers gets
none, and neither does anything that depends on it.

    CHOICES -sort-> SORTED, ORDER;  SORTED -histc-> COUNTS -cumsum-> OFFSETS;  ORDER // chosen -> TOKENS
    x[TOKENS] -> GATHERED -matmul-> PROJECTED -> ACTIVATED -matmul-> RESULTS -> UNSORTED -> BY_TOKEN -sum-> OUTPUT
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fp8pass._torch.tensors import fake_value, static_size, statically_known_true
from fp8pass.ops.support import MODEL_DTYPES

Kind = enum.Enum(
    "Kind",
    "CHOICES SORT SORTED CLAMPED ORDER INVERSE COUNTS OFFSETS TOKENS DROPPED BIAS WEIGHTS BLANK "
    "GATHERED PROJECTED ACTIVATED RESULTS UNSORTED BY_TOKEN CHUNKS OUTPUT",
)
_COUNTING = (Kind.CHOICES, Kind.SORTED, Kind.CLAMPED, Kind.ORDER, Kind.COUNTS, Kind.OFFSETS, Kind.TOKENS)
_ROWS = (Kind.GATHERED, Kind.PROJECTED, Kind.ACTIVATED, Kind.RESULTS)


class Role(NamedTuple):
    """`facts` holds what the layer's op will need, and what all steps must agree on, such as the number of experts."""

    kind: Kind
    facts: dict[str, Any]
    value: Any = None  # the gathered bias or weights, a clamp's lower bound, or an activation's result on the probe


def derive(kind: Kind, *sources: Role, value: Any = None, **new: Any) -> Role | None:
    """Return a Role with the facts of all its sources and the new ones, or None if they contradict each other."""
    facts: dict[str, Any] = {}
    for found in (*(source.facts for source in sources), new):
        if any(facts.setdefault(name, fact) != fact for name, fact in found.items()):
            return None
    return Role(kind, facts, value)


def op_name(node: Any) -> str:
    """Return one name for an op, whether it is a method, a function, an operator or an ATen op, and in place or not."""
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    name = name.partition(".")[0].strip("_")
    return {"iadd": "add", "radd": "add", "rmul": "mul", "imul": "mul"}.get(name, name)


class RoleCall(NamedTuple):
    """A node, with the Role in place of each argument that has one."""

    node: fx.Node
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def get(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    @property
    def shape(self) -> Any:
        return fake_value(self.node).shape


def has_kind(value: Any, *kinds: Kind) -> bool:
    return isinstance(value, Role) and value.kind in kinds


def same_shape(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in zip(first, second, strict=True))


def _integer(value: Any) -> int | None:
    value = fake_value(value)
    return static_size(value) if isinstance(value, int | torch.SymInt) else None


def _is_float_tensor(node: Any, rank: int) -> bool:
    value = fake_value(node) if isinstance(node, fx.Node) else None
    return isinstance(value, Tensor) and value.dim() == rank and value.dtype in MODEL_DTYPES


def _is_range(node: Any) -> bool:
    """Whether a node counts from zero in steps of one."""
    plain = (
        isinstance(node, fx.Node) and op_name(node) == "arange" and not node.kwargs.keys() & {"start", "end", "step"}
    )
    return plain and (len(node.args) == 1 or (len(node.args) == 2 and node.args[0] == 0)) and len(node.users) == 1


def _cast(call: RoleCall) -> Role | None:
    source, result = call.args[0], fake_value(call.node)
    if not isinstance(source, Role) or result.device != fake_value(call.node.args[0]).device:
        return None
    exact = (torch.int32, torch.int64, *[torch.float32] * (source.kind in (Kind.CHOICES, Kind.SORTED, Kind.COUNTS)))
    return source if result.dtype in (exact if source.kind in _COUNTING else MODEL_DTYPES) else None


def _sort(call: RoleCall) -> Role | None:
    if not has_kind(call.args[0], Kind.CHOICES, Kind.ORDER) or call.get(2, "descending"):
        return None
    if op_name(call.node) == "sort":
        return derive(Kind.SORT, call.args[0], sort=call.node) if call.args[0].kind == Kind.CHOICES else None
    if call.args[0].kind == Kind.ORDER:
        return derive(Kind.INVERSE, call.args[0])
    return derive(Kind.ORDER, call.args[0], sort=call.node)


def _gather(source: Any, index: Any) -> Role | None:
    if has_kind(index, Kind.ORDER) and has_kind(source, Kind.CHOICES):
        return derive(Kind.SORTED, source, index)
    if has_kind(index, Kind.ORDER) and _is_float_tensor(source, 1):
        return derive(Kind.WEIGHTS, index, value=source)
    if has_kind(index, Kind.TOKENS) and _is_float_tensor(source, 2):
        return derive(Kind.GATHERED, index, x=source)
    if has_kind(index, Kind.SORTED, Kind.CLAMPED) and _is_float_tensor(source, 2):
        wrapping = {} if index.value == 0 else {"negative_choices": "last"}  # an index of -1 reads the last bias
        return derive(Kind.BIAS, index, value=source, experts=static_size(fake_value(source).shape[0]), **wrapping)
    if has_kind(index, Kind.INVERSE) and has_kind(source, Kind.RESULTS):
        return derive(Kind.UNSORTED, source, index)
    return None


def _view(call: RoleCall) -> Role | None:
    source, before, after = call.args[0], fake_value(call.node.args[0]), fake_value(call.node)
    if not isinstance(source, Role) or after.dtype != before.dtype:
        return None
    if source.kind in (Kind.WEIGHTS, Kind.DROPPED):
        return source if same_shape(after.shape, (before.shape[0], 1)) else None
    if source.kind == Kind.UNSORTED and after.dim() == 3:
        by_token = same_shape(after.shape[1:], (source.facts["chosen"], before.shape[1]))
        return derive(Kind.BY_TOKEN, source) if by_token else None
    return source if same_shape(before.shape, after.shape) else None


def _getitem(call: RoleCall) -> Role | None:
    source, index = call.args
    if has_kind(source, Kind.SORT):
        kind = {0: Kind.SORTED, "values": Kind.SORTED, 1: Kind.ORDER, "indices": Kind.ORDER}.get(index)
        return kind and derive(kind, source)
    if has_kind(source, Kind.CHUNKS) and isinstance(index, int):
        return derive(Kind.BY_TOKEN, source, chunk=index)
    if has_kind(source, Kind.BY_TOKEN) and not call.node.users:  # only its size was read
        return Role(Kind.BLANK, {})
    if isinstance(index, Role):
        return _gather(source, index)
    if isinstance(index, tuple) and index[1:] == (None,) and _is_float_tensor(source, 1):
        return _gather(source, index[0])
    return _view(call) if index in ((slice(None), None), (..., None)) else None


def _index_select(call: RoleCall) -> Role | None:
    return _gather(call.args[0], call.get(2, "index")) if call.get(1, "dim") == 0 else None


def _histc(call: RoleCall) -> Role | None:
    bins, low, high = (_integer(call.get(*place)) for place in ((1, "bins"), (2, "min"), (3, "max")))
    one_each = bins is not None and bins > 1 and (low, high) == (0, bins - 1)
    counted = one_each and has_kind(call.args[0], Kind.CHOICES, Kind.SORTED)
    return derive(Kind.COUNTS, call.args[0], experts=bins) if counted else None


def _cumsum(call: RoleCall) -> Role | None:
    exact = fake_value(call.node).dtype in (torch.int32, torch.int64, torch.float32)
    return derive(Kind.OFFSETS, call.args[0]) if exact and has_kind(call.args[0], Kind.COUNTS) else None


def _searchsorted(call: RoleCall) -> Role | None:
    right = call.kwargs.get("right") or call.kwargs.get("side") == "right"
    if (
        has_kind(call.args[0], Kind.SORTED)
        and _is_range(call.get(1, "input"))
        and right
        and "sorter" not in call.kwargs
    ):
        return derive(Kind.OFFSETS, call.args[0], experts=static_size(call.shape[0]), negative_choices="first")
    return None


def _divide(call: RoleCall) -> Role | None:
    chosen = _integer(call.get(1, "other"))
    floors = chosen and (op_name(call.node) != "div" or call.kwargs.get("rounding_mode"))
    return derive(Kind.TOKENS, call.args[0], chosen=chosen) if has_kind(call.args[0], Kind.ORDER) and floors else None


def _at_least(call: RoleCall) -> Role | None:
    experts = _integer(call.get(1, "other"))
    return derive(Kind.DROPPED, call.args[0], experts=experts) if has_kind(call.args[0], Kind.SORTED) else None


def _clamp(call: RoleCall) -> Role | None:
    last = _integer(call.get(2, "max"))
    if has_kind(call.args[0], Kind.SORTED) and call.get(1, "min") in (None, 0) and last is not None:
        return derive(Kind.CLAMPED, call.args[0], value=call.get(1, "min"), experts=last + 1)
    return None


def _masked_fill(call: RoleCall) -> Role | None:
    """The op gives a pair whose expert does not exist no row at all, which comes to the same as zeroing that row."""
    source, mask = call.args[0], call.get(1, "mask")
    if has_kind(source, *_ROWS) and has_kind(mask, Kind.DROPPED) and call.get(2, "value") == 0:
        by_row = len(call.node.all_input_nodes) == 2 and fake_value(call.node.all_input_nodes[1]).dim() == 2
        if source.kind == Kind.RESULTS:  # a bias that is added later would reach the zeroed rows
            source = source._replace(facts={"down_bias": None, **source.facts})
        return derive(source.kind, source, mask, value=source.value) if by_row else None
    return None


def _both_ways(call: RoleCall) -> list[tuple[Any, Any, Any]]:
    """Return each operand of a commutative op, with the other operand and the other's node."""
    if len(call.args) != 2 or call.kwargs:
        return []
    return [(call.args[0], call.args[1], call.node.args[1]), (call.args[1], call.args[0], call.node.args[0])]


def _add(call: RoleCall) -> Role | None:
    for rows, bias, node in _both_ways(call):
        if has_kind(rows, Kind.PROJECTED, Kind.RESULTS) and has_kind(bias, Kind.BIAS):
            name = "up_bias" if rows.kind == Kind.PROJECTED else "down_bias"
            if not rows.facts.keys() & {name, "weights"} and same_shape(fake_value(node).shape, call.shape):
                return derive(rows.kind, rows, bias, value=rows.value, **{name: bias.value})
    return None


def _multiply(call: RoleCall) -> Role | None:
    for rows, weights, node in _both_ways(call):
        if has_kind(rows, Kind.RESULTS, Kind.BY_TOKEN) and "weights" not in rows.facts and isinstance(node, fx.Node):
            if not same_shape(getattr(fake_value(node), "shape", ()), (*call.shape[:-1], 1)):
                return None
            if rows.kind == Kind.RESULTS and has_kind(weights, Kind.WEIGHTS):
                return derive(rows.kind, rows, weights, weights=weights.value)
            if rows.kind == Kind.BY_TOKEN and _is_float_tensor(weights, 3):
                return derive(rows.kind, rows, weights=weights)
    return None


def _empty_like(call: RoleCall) -> Role | None:
    like = call.args[0]
    suits = has_kind(like, Kind.ORDER, Kind.RESULTS) and "dtype" not in call.kwargs
    return Role(Kind.BLANK, {}) if suits else None


def _scatter(call: RoleCall) -> Role | None:
    """Match the undoing of the sort by a scatter. ORDER is a permutation, so all of the target is overwritten."""
    if op_name(call.node) == "setitem":
        target, index, source = call.args
    else:
        target, index, source = call.args[0], call.get(2, "index"), call.get(3, "source")
        if call.get(1, "dim") != 0:
            return None
    if not (has_kind(target, Kind.BLANK) and has_kind(index, Kind.ORDER)):
        return None
    before = fake_value(call.node.args[0])
    if _is_range(source) and same_shape(fake_value(source).shape, before.shape):
        return derive(Kind.INVERSE, index)
    return derive(Kind.UNSORTED, source, index) if has_kind(source, Kind.RESULTS) else None


def _index_add(call: RoleCall) -> Role | None:
    zeros, index, source = call.args[0], call.get(2, "index"), call.get(3, "source")
    fresh = isinstance(zeros, fx.Node) and op_name(zeros) in ("zeros", "zeros_like", "new_zeros")
    if fresh and len(zeros.users) == 1 and call.get(1, "dim") == 0 and "alpha" not in call.kwargs:
        return (
            derive(Kind.OUTPUT, source, index)
            if has_kind(index, Kind.TOKENS) and has_kind(source, Kind.RESULTS)
            else None
        )
    return None


def _sum(call: RoleCall) -> Role | None:
    over_choices = call.get(1, "dim") in (1, -2, [1], (1,)) and len(call.shape) == 2
    return derive(Kind.OUTPUT, call.args[0]) if has_kind(call.args[0], Kind.BY_TOKEN) and over_choices else None


def _split(call: RoleCall) -> Role | None:
    """Outside a compiler, as under `explain`, transformers weighs and sums a large batch in chunks of tokens."""
    source, size = call.args[0], _integer(call.get(1, "split_size"))
    fresh = has_kind(source, Kind.BY_TOKEN) and not source.facts.keys() & {"weights", "chunk"}
    return derive(Kind.CHUNKS, source, size=size) if fresh and size and call.get(2, "dim", 0) == 0 else None


def _whole_weights(index: int, chunk: Role) -> Any:
    """Return `w`, if the chunk is the one at this index and its weights are `w.split(size)[index].unsqueeze(-1)`."""
    node, expected = chunk.facts.get("weights"), (("unsqueeze", -1), ("getitem", index), ("split", chunk.facts["size"]))
    for name, argument in expected:
        if node is None or op_name(node) != name or node.args[1:] != (argument,) or node.kwargs.get("dim", 0) != 0:
            return None
        node = node.args[0]
    return node if chunk.facts["chunk"] == index else None


def _cat(call: RoleCall) -> Role | None:
    chunks = call.args[0]
    if call.get(1, "dim", 0) != 0 or not all(has_kind(c, Kind.OUTPUT) and "chunk" in c.facts for c in chunks):
        return None
    weights = {_whole_weights(index, chunk) for index, chunk in enumerate(chunks)}
    shared = [Role(c.kind, {k: v for k, v in c.facts.items() if k not in ("chunk", "weights")}) for c in chunks]
    return derive(Kind.OUTPUT, *shared, weights=weights.pop()) if len(weights) == 1 and None not in weights else None


CASTS = ("to", "type", "type_as", "int", "long", "float", "bfloat16", "half", "contiguous")
RULES: dict[str, Callable[[RoleCall], Role | None]] = {
    **dict.fromkeys(CASTS, _cast),
    **dict.fromkeys(["sort", "argsort"], _sort),
    **dict.fromkeys(["view", "reshape", "unflatten", "unsqueeze"], _view),
    **dict.fromkeys(["getitem", "getattr"], _getitem),
    **dict.fromkeys(["floordiv", "floor_divide", "div"], _divide),
    **dict.fromkeys(["setitem", "index_copy"], _scatter),
    "index_select": _index_select,
    "histc": _histc,
    "cumsum": _cumsum,
    "searchsorted": _searchsorted,
    "ge": _at_least,
    "clamp": _clamp,
    "masked_fill": _masked_fill,
    "add": _add,
    "mul": _multiply,
    "empty_like": _empty_like,
    "index_add": _index_add,
    "sum": _sum,
    "split": _split,
    "cat": _cat,
}
