"""Prove that a graph treats each token by itself, so that it may run on any selection of a batch's tokens.

The batch's row count and length are symbols, so a tensor's shape tells where its tokens are. Each node is run again on
its fake values, and each ATen op that it reaches must be one that is known to leave those dimensions alone.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fp8pass._torch import dynamo, symbols
from fp8pass._torch.tensors import fake_value, is_plain, is_view_of, static_size
from fp8pass.ops.experts.frozen import FROZEN_EXPERTS
from fp8pass.ops.experts.trained import EXPERTS
from fp8pass.ops.linear.adapted import ADAPTED_LINEAR
from fp8pass.ops.linear.expanded import EXPANDED_LINEAR
from fp8pass.ops.linear.frozen import FROZEN_LINEAR
from fp8pass.ops.linear.trained import LINEAR
from fp8pass.ops.packing import Axes

# These act on the last dimension. Their insides reshape and pad the tokens, so they are judged as a whole.
_BY_ROW = {LINEAR, FROZEN_LINEAR, ADAPTED_LINEAR, EXPANDED_LINEAR, EXPERTS, FROZEN_EXPERTS, torch.nn.functional.linear}
_RESHAPES = {"view", "_unsafe_view", "reshape", "_reshape_alias"}
# Besides torch's pointwise ops, those that are right whenever their operands and results all have plain token axes.
_ANY_AXIS = set(
    """_to_copy alias bernoulli clone copy detach device dropout embedding empty empty_like expand fill full full_like
    native_dropout native_layer_norm _fused_rms_norm new_empty new_full new_ones new_zeros ones ones_like permute
    rand_like randn_like t transpose unsqueeze view_as_complex view_as_real zero zeros zeros_like softplus floor_divide
    addmm mm""".split()  # noqa: SIM905
)
# These work along their `dim` argument.
_ALONG_DIM = set(
    """_log_softmax _safe_softmax _softmax all amax amin any argmax argmin cat cumsum flip gather glu index_select
    linalg_vector_norm logsumexp max mean min scatter scatter_add select slice sort split split_with_sizes squeeze stack
    sum topk unbind unsafe_split var var_mean""".split()  # noqa: SIM905
)


class MixesTokens(Exception):
    """Its text says what stands in the way."""


class Tokens:
    """The symbols of a batch's rows and length. A batch of one row has no symbol for its rows."""

    def __init__(self, hidden: Tensor) -> None:
        self.rows, self.length = hidden.shape[:2]
        if not symbols.is_symbol(self.length) or not (symbols.is_symbol(self.rows) or static_size(self.rows) == 1):
            raise MixesTokens("a block's graph is fixed to one size of batch")
        if symbols.are_same(self.rows, self.length):
            raise MixesTokens("a block's graph takes the batch's rows for its positions")
        self._has_one_row = static_size(self.rows) == 1
        self._symbols = symbols.free_symbols([self.rows, self.length])

    def occur_in(self, value: Any) -> bool:
        return not self._symbols.isdisjoint(symbols.free_symbols(value))

    def axes(self, shape: Sequence[Any]) -> Axes | None:
        """Return where a shape has its tokens, or None if it has none. It raises for any but the usual layouts."""
        dims = [dim for dim, size in enumerate(shape) if self.occur_in(size)]
        if not dims:
            return None
        last = shape[dims[-1]]
        if self._has_one_row and dims[0] > 0 and static_size(shape[0]) == 1:
            dims = [0, *dims]
        if len(dims) == 1 and symbols.are_same(last, self.rows * self.length):
            return Axes(None, dims[0], merged=True)
        if len(dims) == 1 and symbols.are_same(last, self.length):
            return Axes(None, dims[0])
        if len(dims) == 2 and symbols.are_same(shape[dims[0]], self.rows) and symbols.are_same(last, self.length):
            return Axes(dims[0], dims[1])
        raise MixesTokens("a block has a tensor that is not laid out token by token")

    def unflattened(self, shape: Sequence[Any]) -> Sequence[Any]:
        """Split a dimension that has several entries for each token, such as a router's choices, into two."""
        count = self.rows * self.length
        for dim, size in enumerate(shape):
            if self.occur_in(size) and (each := symbols.constant_ratio(size, count)) not in (None, 1):
                return [*shape[:dim], count, each, *shape[dim + 1 :]]
        return shape

    def steps(self, shape: Sequence[Any]) -> list[Any]:
        """Return how many elements apart neighbouring positions lie, and neighbouring rows if the shape has rows."""
        shape = self.unflattened(shape)
        axes = self.axes(shape)
        if axes is None:
            return []
        position = math.prod(shape[axes.position + 1 :])
        if self._has_one_row or (axes.row is None and not axes.merged):
            return [position]
        return [position, position * self.length if axes.row is None else math.prod(shape[axes.row + 1 :])]


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _is_along_other_axis(tokens: Tokens, name: str, arguments: dict[str, Any], result: Any) -> bool:
    operands = [x for x in _tensors(arguments) if static_size(x.numel()) != 0]  # a cache starts as an empty tensor
    if name == "cat" and len(operands) == 1:
        return True
    if name == "slice" and all(map(symbols.are_same, operands[0].shape, result.shape)):
        return True
    dims = arguments.get("dim", arguments.get("dims"))
    dims = [dims] if isinstance(dims, int) else dims
    if not dims or tokens.occur_in([value for value in arguments.values() if not list(_tensors(value))]):
        return False
    if name == "index_select" and tokens.occur_in(arguments["index"]):
        return False
    return not any(tokens.occur_in(x.shape[dim]) for x in ([result] if name == "stack" else operands) for dim in dims)


def _keeps_tokens_apart(tokens: Tokens, op: symbols.Call, inputs: Collection[Tensor]) -> bool:
    name, arguments, result = op.name, op.arguments, op.result
    for x in _tensors([arguments, result]):
        tokens.axes(tokens.unflattened(x.shape))
    if any(is_view_of(x, given) for x in op.written for given in inputs):
        return False  # the write would reach only the packed copy
    if name in _ALONG_DIM:
        return _is_along_other_axis(tokens, name, arguments, result)
    if tokens.occur_in([value for key, value in arguments.items() if key != "size" and not list(_tensors(value))]):
        return False  # the batch's size is used as a number
    if name in _RESHAPES:
        before, after = tokens.steps(arguments["self"].shape), tokens.steps(result.shape)
        return len(before) == len(after) and all(map(symbols.are_same, before, after))
    if name in ("mm", "addmm", "embedding"):
        return not tokens.occur_in(arguments.get("mat2", arguments.get("weight")))
    return op.is_pointwise or name in _ANY_AXIS


def _check_node(tokens: Tokens, node: fx.Node, inputs: Collection[Tensor]) -> bool:
    values: Any = fx.node.map_arg((node.args, node.kwargs), fake_value)
    args, kwargs = values
    if node.target in _BY_ROW:
        ends = [args[0], *_tensors(fake_value(node))]
        others = list(_tensors([args[1:], kwargs]))
        if node.target == ADAPTED_LINEAR:  # with dropout, each adapter has an input of its own
            ends, others = [*ends, *args[5]], list(_tensors([args[1:5], args[6:]]))
        routed = node.target in (EXPERTS, FROZEN_EXPERTS)  # these also take each token's choices and their weights
        has_rows = all(tokens.axes(x.shape) and not tokens.occur_in(x.shape[-1]) for x in ends)
        return has_rows and (routed or not tokens.occur_in(others))
    function: Any = getattr(Tensor, str(node.target), None) if node.op == "call_method" else node.target
    ops = symbols.aten_calls(function, args, kwargs, fake_value(node))
    if ops is not None and not node.users and not any(op.written for op in ops):
        return True  # dead code, such as what is left of a layer's routing
    return ops is not None and all(
        _keeps_tokens_apart(tokens, op, inputs) for op in ops if tokens.occur_in([op.arguments, op.result])
    )


def check_tokenwise(
    gm: fx.GraphModule, tokens: Tokens, exempt: Collection[fx.Node], inputs: Collection[Tensor]
) -> None:
    """Raise `MixesTokens` unless each node but the exempt ones treats each token by itself.

    `inputs` are the fake values of the outermost graph's inputs.
    """
    for node in gm.graph.nodes:
        if node.op in ("placeholder", "get_attr", "output") or node in exempt:
            continue
        region = dynamo.region_name(node)
        if region in dynamo.PLAIN_REGIONS and region != "invoke_subgraph":
            body: Any = node.args[dynamo.PLAIN_REGIONS[region][0]]
            check_tokenwise(getattr(gm, body.target), tokens, exempt, inputs)
            continue
        values = [fake_value(node), *map(fake_value, node.all_input_nodes)]
        if not tokens.occur_in(values) or not list(_tensors(values)):
            continue
        with contextlib.suppress(MixesTokens):
            if not region and all(map(is_plain, _tensors(values))) and _check_node(tokens, node, inputs):
                continue
        name = getattr(node.target, "__name__", node.target)
        raise MixesTokens(f"a block calls {name}, which may read across tokens or depend on their number")
