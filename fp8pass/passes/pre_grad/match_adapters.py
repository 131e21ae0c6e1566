"""Find `base(x) + s * B(A(x))`, where the base is a frozen linear or a converted one whose weight does not train."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fp8pass._torch.tensors import fake_value, is_plain, static_size
from fp8pass.kernels.low_rank import HIGHEST_RANK
from fp8pass.kernels.matmul.stored import PARTS, Storage, StoredWeight, unflatten
from fp8pass.ops.linear.expanded import EXPANDED_LINEAR
from fp8pass.ops.linear.frozen import FROZEN_LINEAR, FrozenLinearArgs
from fp8pass.ops.linear.trained import LINEAR
from fp8pass.ops.support import MODEL_DTYPES

_ADDS = (operator.add, operator.iadd, torch.add, "add", "add_")
_MULTIPLICATIONS = (operator.mul, operator.imul, torch.mul, "mul")
_CASTS = ("to", "type", "type_as", "float", "bfloat16", "half")


class Base(NamedTuple):
    """One linear of a call of LINEAR, EXPANDED_LINEAR or FROZEN_LINEAR. The weight of the first has no scale."""

    node: fx.Node
    call: fx.Node
    x: fx.Node
    weight: StoredWeight  # of nodes
    bias: fx.Node | None
    calibration: fx.Node | None
    dtype: torch.dtype
    recipe: str
    storage: Storage | None = None  # of a weight that is expanded


class Adapter(NamedTuple):
    result: fx.Node  # the sum, in the dtype in which the base's result enters it
    down: fx.Node
    up: fx.Node
    input: fx.Node | None  # what A reads, if that is not the base's input
    factor: float
    multipliers: tuple[fx.Node, ...]  # the factors that are known only at run time
    dtype: torch.dtype  # of its matmuls
    nodes: tuple[fx.Node, ...]  # all that the fused op may make unused

    @property
    def kind(self) -> tuple[Any, ...]:
        """What the adapters of one op must have in common."""
        down = fake_value(self.down)
        return int(down.shape[0]), down.dtype, self.dtype, self.input is None


class Mismatch(Exception):
    """Why what follows a linear is no adapter that can be fused."""


def find_bases(graph: fx.Graph) -> Iterator[Base]:
    node: Any
    for node in graph.nodes:
        if node.target == FROZEN_LINEAR:
            given = FrozenLinearArgs(*node.args, **node.kwargs)
            yield Base(node, node, given.x, given.weight, given.bias, given.calibration, given.dtype, given.recipe)
        elif node.target is operator.getitem and getattr(node.args[0], "target", None) == LINEAR:
            call, index = node.args
            x, weights, biases, dtype, recipe = call.args
            yield Base(
                node,
                call,
                x,
                StoredWeight._make([weights[index], *[None] * (PARTS - 1)]),
                biases[index],
                None,
                dtype,
                recipe,
            )
        elif node.target is operator.getitem and getattr(node.args[0], "target", None) == EXPANDED_LINEAR:
            call, index = node.args
            x, parts, biases, dtype, recipe, *storage = call.args
            yield Base(node, call, x, unflatten(parts)[index], biases[index], None, dtype, recipe, Storage(*storage))


def _is_tensor(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(fake_value(node), Tensor)


def _is_cast(node: Any) -> bool:
    if node.op != "call_method" or node.target not in _CASTS or not _is_tensor(node):
        return False
    source, result = fake_value(node.args[0]), fake_value(node)
    return source.device == result.device and result.dtype in MODEL_DTYPES


def _is_binary(node: Any, targets: tuple[Any, ...]) -> bool:
    return node.op.startswith("call") and node.target in targets and len(node.args) == 2 and not node.kwargs


def _is_scalar(value: Any) -> bool:
    value = fake_value(value)
    return value.dim() == 0 if isinstance(value, Tensor) else isinstance(value, int | float | torch.SymFloat)


def _adapter_linear(node: Any) -> tuple[Any, fx.Node]:
    """Return the input and the weight of a linear that has no bias and feeds one node."""
    if node.target is not F.linear or node.kwargs or len(node.users) != 1:
        raise Mismatch(f"{node} is not a plain linear that only the sum reads")
    x, weight, *bias = node.args
    value = fake_value(weight)
    if any(bias):
        raise Mismatch(f"{node} has a bias")
    if weight.op != "placeholder" or not is_plain(value) or value.dim() != 2 or None in map(static_size, value.shape):
        raise Mismatch(f"the weight of {node} is not a plain stored matrix")
    return x, weight


def _path_to(x: fx.Node, node: Any, dtype: torch.dtype) -> tuple[list[fx.Node], bool]:
    """Return the casts and dropouts from `x` to `node`, and whether they change what a matmul in `dtype` sees."""
    path, changes = [], False
    while node is not x:
        if node.target is F.dropout:
            options = inspect.signature(F.dropout).bind(*node.args, **node.kwargs)
            options.apply_defaults()
            source, p, training, inplace = options.arguments.values()
            if inplace:
                raise Mismatch("its dropout is in place")
            changes |= bool(training) and p != 0
        elif _is_cast(node):
            source = node.args[0]
            changes |= fake_value(node).dtype not in (dtype, fake_value(x).dtype, torch.float32)
        else:
            raise Mismatch(f"it reads {node}, and not the base's input or a dropout of it")
        path.append(node)
        node = source
    return path, changes


def _copies(base: Base) -> list[fx.Node]:
    """Return the base's node and those that pass its result on: bitsandbytes casts it, and PEFT then clones it."""
    chain = [base.node]
    while base.storage and len(chain[-1].users) == 1:
        (user,) = chain[-1].users
        if not (user.target == "clone" or _is_cast(user)) or user.args[0] is not chain[-1]:
            break
        chain.append(user)
    return chain


def match_adapter(base: Base) -> Adapter | None:
    """Return the adapter that is added to a linear's result, or None if there is no such sum.

    Raises Mismatch for a sum that is something else, such as a residual connection or DoRA.
    """
    copies = _copies(base)
    term, term_dtype = copies[-1], fake_value(copies[-1]).dtype
    total: Any = next(iter(term.users), None)
    if len(term.users) != 1 or not _is_binary(total, _ADDS) or not all(map(_is_tensor, total.args)):
        return None
    nodes, factor, multipliers = [total, *copies[1:]], 1.0, []
    node = total.args[total.args[0] is term]
    if total.target in (operator.iadd, "add_") and total.args[0] is not term:
        raise Mismatch("the sum overwrites the other term")
    while len(node.users) == 1 and (_is_cast(node) or _is_binary(node, _MULTIPLICATIONS)):
        nodes.append(node)
        if _is_cast(node):
            node = node.args[0]
            continue
        node, scalar = reversed(node.args) if _is_scalar(node.args[0]) else node.args
        if not _is_scalar(scalar) or not _is_tensor(node):
            raise Mismatch(f"{scalar} is not a scalar")
        if isinstance(scalar, fx.Node):
            multipliers.append(scalar)
        else:
            factor *= scalar

    projected, up = _adapter_linear(node)
    source, down = _adapter_linear(projected)
    dtype = fake_value(projected).dtype
    path, changes = _path_to(base.x, source, dtype)
    if fake_value(node).shape[-1] != fake_value(base.node).shape[-1]:
        raise Mismatch("its result is broadcast")
    if not 0 < fake_value(down).shape[0] <= HIGHEST_RANK:
        raise Mismatch(f"its rank is above {HIGHEST_RANK}")
    if dtype not in MODEL_DTYPES or fake_value(node).dtype != dtype or fake_value(up).dtype != fake_value(down).dtype:
        raise Mismatch("its two matmuls differ in dtype")
    if fake_value(total).dtype != term_dtype:  # fp32 adapters on a 16-bit model, without autocast
        total = next(iter(total.users), total) if len(total.users) == 1 else total
        if not _is_cast(total) or fake_value(total).dtype != term_dtype:
            raise Mismatch("the sum does not have the base's dtype")
    adapter_input = source if changes else None
    return Adapter(
        total, down, up, adapter_input, factor, tuple(multipliers), dtype, (total, *nodes, node, projected, *path)
    )
