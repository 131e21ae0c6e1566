"""Find each spelling of a linear layer in a graph from before autograd."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fp8pass._torch.tensors import GROUPED_MM_SPELLINGS, fake_value, size_hint
from fp8pass.kernels.experts.gates import Gate
from fp8pass.ops.library import decode_recipe
from fp8pass.ops.linear.sharding import shard_shape
from fp8pass.ops.linear.trained import LINEAR
from fp8pass.passes.pre_grad.match_stored import StoredLinear, match_stored
from fp8pass.recipes import Recipe

aten = torch.ops.aten


@dataclass(frozen=True)
class Origin:
    """A value that the model's state alone determines, and the stored matrix behind it, if there is one."""

    matrix: fx.Node | None = None
    trainable: bool = False  # the matrix is a Parameter rather than a buffer


Origins = dict[fx.Node, Origin]  # values that depend on the batch have no entry


@dataclass(frozen=True, eq=False)
class ExpertLayer:
    """Nodes that together compute what one call of `fp8pass::experts` does."""

    operands: tuple[fx.Node | None, ...]  # the op's tensors
    chosen: int
    gate: Gate
    result: fx.Node
    nodes: tuple[fx.Node, ...]  # those that the op replaces, in order; the last is `result`

    @property
    def routed(self) -> bool:
        """Whether the layer includes its gather and its weighted sum."""
        return self.operands[1] is not None


@dataclass(frozen=True)
class Site:
    """`node` computes `x @ weight.T + bias`, or `x @ weight + bias` if `transposed`.

    With `offsets` the weight is a stack of experts, and each takes the rows up to its offset. A stack without them
    gives each expert one matrix of a 3-D `x`. Sizes are one rank's.
    """

    node: fx.Node
    x: fx.Node
    weight: fx.Node
    bias: fx.Node | None = None
    transposed: bool = False
    fixed_recipe: Recipe | None = None  # set by convert_linears_to_fp8
    offsets: fx.Node | None = None
    expert_layer: ExpertLayer | None = None  # the layer that a stack is computed as a part of
    stored: StoredLinear | None = None  # set if the weight is quantized already; `weight` is then its data

    @property
    def stacked(self) -> bool:
        return bool(fake_value(self.weight).dim() == 3)

    @property
    def tokens(self) -> Any:
        return math.prod(shard_shape(fake_value(self.x))[:-1])

    @property
    def widths(self) -> tuple[int, int]:
        """The input and output features in the call being compiled. Reading them specialises no dynamic size."""
        if self.stored:
            return self.stored.storage.width, self.stored.outputs
        rows, columns = map(size_hint, shard_shape(fake_value(self.weight))[-2:])
        return (rows, columns) if self.transposed else (columns, rows)

    @property
    def experts(self) -> int | None:
        return size_hint(fake_value(self.weight).shape[0]) if self.stacked else None

    @property
    def training(self) -> bool:
        return bool(fake_value(self.node).requires_grad)

    @property
    def operands(self) -> list[fx.Node]:
        parts: Any = self.stored.weight if self.stored else [self.weight]
        return [node for node in (self.x, *parts, self.bias) if node is not None]


def stored_origin(node: fx.Node, value: Any, is_state: bool) -> Origin | None:
    """Return the origin of a graph input or attribute."""
    if not isinstance(value, Tensor):
        return Origin()
    if not is_state and not isinstance(value, nn.Parameter):
        return None
    return Origin(node, isinstance(value, nn.Parameter)) if value.dim() >= 2 else Origin()


def propagate(node: fx.Node, origins: Origins) -> None:
    """Record a node's origin if all its inputs have one. Of several stored matrices, a Parameter stands for it."""
    sources = [origins.get(source) for source in node.all_input_nodes]
    known = [origin for origin in sources if origin is not None]
    if len(known) == len(sources):
        origins[node] = max(known, key=lambda origin: (origin.trainable, origin.matrix is not None), default=Origin())


def _operands(node: fx.Node, *names: str) -> list[Any] | None:
    """Return a call's arguments in order, or None if it has others, such as `out` or `alpha`."""
    if len(node.args) > len(names) or not node.kwargs.keys() <= set(names):
        return None
    return [*node.args, *(node.kwargs.get(name) for name in names[len(node.args) :])]


def _is_tensor(node: Any, dimensions: Callable[[int], bool]) -> bool:
    return isinstance(node, fx.Node) and isinstance(fake_value(node), Tensor) and dimensions(fake_value(node).dim())


def _site(node: fx.Node, x: Any, weight: Any, bias: Any, transposed: bool, recipe: Recipe | None = None) -> Site | None:
    if not (_is_tensor(x, lambda rank: rank >= 1) and _is_tensor(weight, lambda rank: rank == 2)):
        return None
    site = Site(node, x, weight, bias, transposed, recipe)
    sizes = [size_hint(size) for size in fake_value(weight).shape]
    plain_bias = bias is None or (
        _is_tensor(bias, lambda rank: rank == 1) and size_hint(fake_value(bias).shape[0]) == sizes[transposed]
    )
    return site if plain_bias and None not in sizes and isinstance(fake_value(node), Tensor) else None


def is_applied_parameter(x: Any, weight: Any, origins: Origins) -> bool:
    """Whether a product takes the batch through a Parameter. Neither q @ k.T nor lora_B @ lora_A does."""
    return isinstance(weight, fx.Node) and x not in origins and weight in origins and origins[weight].trainable


def match_linear(node: fx.Node, origins: Origins) -> Site | None:
    if operands := _operands(node, "input", "weight", "bias"):
        x, weight, bias = operands
        if weight.op == "placeholder" or (weight in origins and origins[weight].matrix is not None):
            return _site(node, x, weight, bias, transposed=False)
    return None


def match_addmm(node: fx.Node, origins: Origins) -> Site | None:
    operands = _operands(node, "input", "mat1", "mat2")
    if operands and is_applied_parameter(operands[1], operands[2], origins):
        return _site(node, operands[1], operands[2], operands[0], transposed=True)
    return None


def match_matmul(node: fx.Node, origins: Origins) -> Site | None:
    operands = _operands(node, "input", "other") or _operands(node, "input", "mat2")
    if operands and is_applied_parameter(operands[0], operands[1], origins):
        return _site(node, operands[0], operands[1], None, transposed=True)
    return None


def match_grouped(node: fx.Node, origins: Origins) -> Site | None:
    x, stack, offsets, *extras = _operands(node, "input", "mat2", "offs", "bias", "out_dtype") or [None] * 3
    shaped = all(_is_tensor(arg, rank.__eq__) for arg, rank in ((x, 2), (stack, 3), (offsets, 1)))
    if not shaped or any(extra is not None for extra in extras) or not is_applied_parameter(x, stack, origins):
        return None
    frozen = not fake_value(origins[stack].matrix).is_floating_point()  # quantize_ stores integers
    return None if frozen else Site(node, x, stack, transposed=True, offsets=offsets)


def match_batched(node: fx.Node, origins: Origins) -> Site | None:
    """Match a `bmm` by a stack, as in Llama 4. The caller must check that the stack is one of experts."""
    x, stack = _operands(node, "input", "mat2") or [None] * 2
    if all(_is_tensor(arg, (3).__eq__) for arg in (x, stack)) and is_applied_parameter(x, stack, origins):
        return Site(node, x, stack, transposed=True) if fake_value(origins[stack].matrix).is_floating_point() else None
    return None


def match_converted(node: Any, origins: Origins) -> Site | None:
    """Match a layer that convert_linears_to_fp8 changed, so that it can still share its input and fuse."""
    call = node.args[0]
    if getattr(call, "target", None) != LINEAR or len(call.args[1]) != 1 or len(call.users) != 1:
        return None
    x, (weight,), (bias,), _, recipe = call.args
    return _site(node, x, weight, bias, transposed=False, recipe=decode_recipe(recipe))


MATCHERS: dict[Any, Callable[[fx.Node, Origins], Site | None]] = {
    **dict.fromkeys([F.linear, aten.linear, aten.linear.default], match_linear),
    **dict.fromkeys([torch.addmm, "addmm", aten.addmm, aten.addmm.default], match_addmm),
    **dict.fromkeys([operator.matmul, torch.matmul, "matmul", aten.matmul, aten.matmul.default], match_matmul),
    **dict.fromkeys([torch.mm, "mm", aten.mm, aten.mm.default], match_matmul),
    **dict.fromkeys([torch.bmm, "bmm", aten.bmm, aten.bmm.default], match_batched),
    **dict.fromkeys(GROUPED_MM_SPELLINGS, match_grouped),
    operator.getitem: match_converted,
}
# What transformers calls instead of a grouped matmul when its experts are not in bf16. It may not be imported yet.
_LOOPED_GROUPED_MM = "transformers.grouped_mm_fallback"


def match(node: fx.Node, origins: Origins) -> Site | None:
    if stored := match_stored(node):
        return Site(node, stored.x, stored.weight.data, stored.bias, stored=stored)  # type: ignore[arg-type]
    if node.op in ("call_function", "call_method") and node.target in MATCHERS:
        return MATCHERS[node.target](node, origins)
    if node.op == "call_function" and str(node.target).removesuffix(".default") == _LOOPED_GROUPED_MM:
        return match_grouped(node, origins)
    return None
