"""Find the linears whose stored weights can be expanded to FP8: our integer weight-only layers, and bitsandbytes'."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fp8pass._torch import dynamo
from fp8pass._torch.tensors import fake_value, size_hint
from fp8pass.formats import ALIGNMENT, E4M3, INT4, INT8
from fp8pass.kernels.matmul.codebooks import CODEBOOKS, format_of
from fp8pass.kernels.matmul.stored import Storage, StoredWeight
from fp8pass.ops.library import decode_recipe
from fp8pass.ops.linear.frozen import FROZEN_LINEAR, FrozenLinearArgs
from fp8pass.passes import editing
from fp8pass.passes.pre_grad.writes import certainly_written
from fp8pass.recipes import ROW, Recipe

# These are matched by name, as bitsandbytes need not be installed.
_GEMM, _DEQUANTIZE = "bitsandbytes.gemm_4bit.default", "bitsandbytes.dequantize_4bit.default"
_GEMM_ARGUMENTS = "A B shapeB absmax blocksize quant_type bias absmax_8bit absmax_code absmax_offset".split()  # noqa: SIM905


class StoredLinear(NamedTuple):
    x: fx.Node
    weight: StoredWeight  # of nodes
    bias: fx.Node | None
    storage: Storage
    outputs: int
    recipe: Recipe | None = None  # of a layer that `quantize_` froze

    def why_not_expanded(self, recipe: Recipe) -> str | None:
        storage, by_rows = self.storage, recipe.forward.rhs == ROW and recipe.forward.casts[0].per_row
        if not (by_rows and recipe.reuses_rows and recipe.grad_input and recipe.grad_input.rhs.format == E4M3):
            return f"a stored weight needs a row-wise FP8 recipe such as 'rowwise', and not {recipe.name!r}"
        if self.recipe and self.recipe.dequantized_backward:
            return "its recipe asks for a dequantized backward"
        if not self.outputs or not storage.width or self.outputs % ALIGNMENT or storage.width % ALIGNMENT:
            return f"a width of its stored weight is not a multiple of {ALIGNMENT}"
        if self.recipe is None and storage.width % storage.group:
            return f"bitsandbytes' groups of {storage.group} values run across its rows of {storage.width}"
        if self.recipe is None and (dtype := fake_value(self.weight.data).dtype) != torch.uint8:
            return f"bitsandbytes holds its weight as {dtype}; leave bnb_4bit_quant_storage at torch.uint8"
        return None


def _match_frozen(node: Any) -> StoredLinear | None:
    given = FrozenLinearArgs(*node.args, **node.kwargs)
    recipe = decode_recipe(given.recipe)
    cast = recipe.forward.rhs
    if recipe.forward.lhs is not None or cast.format not in (INT4, INT8) or cast.block[0] != 1:
        return None
    storage = Storage(format_of(cast), cast.block[1] or 0, size_hint(fake_value(given.x).shape[-1]))
    return StoredLinear(given.x, given.weight, given.bias, storage, size_hint(fake_value(given.data).shape[0]), recipe)


def _calls(graph: fx.Graph, name: str) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "call_function" and str(node.target) == name]


def _tensor_users(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if isinstance(fake_value(user), Tensor)]


def _is_plain_backward(graph: fx.Graph) -> bool:
    """Whether a backward only multiplies the gradient by the dequantized weight, and sums it for the bias."""
    readers = _tensor_users(graph.find_nodes(op="placeholder")[0])
    plain = all(user.target in (torch.matmul, "sum") and not _tensor_users(user) for user in readers)
    return plain and len(_calls(graph, _DEQUANTIZE)) == any(user.target is torch.matmul for user in readers)


def _before_views(node: Any) -> Any:
    return _before_views(node.args[0]) if getattr(node, "target", None) in ("view", "t") else node


def gemm_in_function(call: Any) -> dict[str, Any] | None:
    """If a node applies bitsandbytes' autograd function, return the arguments of its matmul in the node's graph."""
    if not isinstance(call, fx.Node) or dynamo.region_name(call) != "autograd_function_apply":
        return None
    forward, backward = (getattr(call.graph.owning_module, str(body.target)).graph for body in call.all_input_nodes[:2])
    gemms, inputs = _calls(forward, _GEMM), forward.find_nodes(op="placeholder")
    if len(gemms) != 1 or forward.output_node().all_input_nodes[0] is not gemms[0] or len(gemms[0].users) != 1:
        return None
    if not _is_plain_backward(backward) or any(user.args[1] != 0 and user.users for user in call.users):
        return None
    arguments, outer = _gemm_arguments(gemms[0]), dict(zip(inputs, call.args[2:], strict=False))
    arguments["B"] = _before_views(arguments["B"])
    outer |= {node: node for node in forward.nodes if isinstance(fake_value(node), torch.Size)}  # only read for hints
    if any(isinstance(value, fx.Node) and value not in outer for value in arguments.values()):
        return None
    return {name: outer[value] if isinstance(value, fx.Node) else value for name, value in arguments.items()}


def _gemm_arguments(gemm: fx.Node) -> dict[str, Any]:
    return dict.fromkeys(_GEMM_ARGUMENTS) | dict(zip(_GEMM_ARGUMENTS, gemm.args, strict=False)) | dict(gemm.kwargs)


def _before_cast(value: Any, reader: fx.Node) -> Any:
    """Each layer casts its own copy of the input, which would keep layers on one input from sharing it."""
    if getattr(value, "target", None) != "to" or not isinstance(value.args[-1], torch.dtype) or len(value.args) != 2:
        return value
    node = value
    while node is not reader:
        if node.op.startswith("call") and certainly_written(node):
            return value
        node = node.next
    same_needs = fake_value(value.args[0]).requires_grad == fake_value(value).requires_grad
    return value.args[0] if same_needs and fake_value(value.args[0]).is_floating_point() and not value.kwargs else value


def _match_bitsandbytes(node: fx.Node, given: dict[str, Any]) -> StoredLinear | None:
    if given["quant_type"] not in CODEBOOKS or given.keys() != {*_GEMM_ARGUMENTS}:
        return None
    outputs, width = (size_hint(fake_value(size)) for size in fake_value(given["shapeB"]))
    group = int(fake_value(given["blocksize"]))
    weight = StoredWeight(_before_views(given["B"]), given["absmax"])
    if given["absmax_8bit"] is not None:
        nested = given["absmax_code"], given["absmax"], given["absmax_offset"]
        weight = StoredWeight(weight.data, given["absmax_8bit"], None, None, *nested)
    x, bias = (_before_cast(given[name], node) for name in ("A", "bias"))
    return StoredLinear(x, weight, bias, Storage(given["quant_type"], group, width), outputs)


def match_stored(node: fx.Node) -> StoredLinear | None:
    """Return the linear that a node of Dynamo's computes on a stored weight. An exported program keeps its kernels."""
    found = None
    if node.op != "call_function" or "example_value" not in node.meta:
        return None
    if node.target == FROZEN_LINEAR:
        found = _match_frozen(node)
    elif str(node.target) == _GEMM:
        found = _match_bitsandbytes(node, _gemm_arguments(node))
    elif node.target is operator.getitem and node.args[1] == 0 and (given := gemm_in_function(node.args[0])):
        found = _match_bitsandbytes(node, given)
    parts: list[Any] = [] if found is None else [part for part in found.weight if part is not None]
    return found if all(part.op == "placeholder" for part in parts) else None


def erase_stored(node: fx.Node) -> None:
    """Erase a matched node that has been replaced, with the autograd function and the casts that only it needed."""
    graph, owner = node.graph, node.graph.owning_module
    call: Any = node.args[0] if node.target is operator.getitem else node
    sources = [each for each in call.all_input_nodes if each.op == "get_attr" or each.target in ("to", "view")]
    editing.erase_unused(graph, [node, *call.users, call, *sources])
    for name in {str(source.target) for source in sources if source.op == "get_attr"}:
        if not graph.find_nodes(op="get_attr", target=name):
            delattr(owner, name)
