"""One eager call of a model, written down as a graph like Dynamo's.

Dynamo itself would leave entries in the caches of the user's code, count towards its recompile limit, and make its
sizes dynamic.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fp8pass._torch import tracing
from fp8pass._torch.tensors import fake_value, is_plain
from fp8pass.diagnosis.sandbox import Inputs, Sandbox, has_values, split_outputs, tensors_in
from fp8pass.layers.structure import outermost_blocks
from fp8pass.ops.attention import SDPA
from fp8pass.passes.editing import copy_graph
from fp8pass.passes.pre_grad.expand import SPELLINGS


def add_call(graph: fx.Graph, function: Any, args: Any, kwargs: Any, node_of: Callable[[Tensor], fx.Node]) -> fx.Node:
    """Spell a call that a TorchFunctionMode saw as Dynamo would."""
    args, kwargs = fx.node.map_aggregate((args, kwargs), lambda arg: node_of(arg) if isinstance(arg, Tensor) else arg)
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return graph.create_node("call_function", getattr, (args[0], function.__self__.__name__), name="attribute")
    if getattr(Tensor, name, None) is function:
        return graph.create_node("call_method", "matmul" if name == "__matmul__" else name, args, kwargs, "method")
    return graph.create_node("call_function", function, args, kwargs, "call")


class _Unprinted(fx.GraphModule):
    """Generates no code. A recorded graph is never called, and not all its arguments can be written as source."""

    def recompile(self) -> Any:
        return None


class Recording(NamedTuple):
    """Each node's meta has its "example_value". A call's also has its "block" and "autocast", and an input's, if the
    model holds it, its "layer". A call that may hold attention has that layer as its "attention"."""

    graph: fx.Graph
    fake_mode: Any

    def module(self) -> fx.GraphModule:
        """Return a module with a copy of the graph, for a pass to edit."""
        return _Unprinted(nn.Module(), copy_graph(self.graph))


class _Recorder(TorchFunctionMode):
    def __init__(self, sandbox: Sandbox, fake_mode: Any) -> None:
        super().__init__()
        self.graph, self._sandbox, self._fake_mode = fx.Graph(), sandbox, fake_mode
        self._nodes, self._bases = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self.block = 0  # changes on the way into and out of each block

    def _fake(self, value: Any) -> Any:
        """Tensors that share memory get fakes that do, since the pass asks what may overwrite an operand."""
        if not isinstance(value, Tensor) or tracing.is_fake(value):
            return value
        if not is_plain(value):
            return self._fake_mode.from_tensor(value)
        bases = self._bases.setdefault(value.untyped_storage(), {})
        key = length, dtype = value.untyped_storage().nbytes() // value.dtype.itemsize, value.dtype
        with self._fake_mode:
            if key not in bases:
                bases[key] = torch.empty(length, dtype=dtype, device="cpu")
            fake = bases[key].as_strided(value.shape, value.stride(), value.storage_offset()).detach()
            if isinstance(value, nn.Parameter):
                return nn.Parameter(fake, value.requires_grad)
            return fake.requires_grad_(value.requires_grad)

    def _note(self, node: fx.Node, value: Any) -> None:
        if isinstance(value, Tensor):
            self._nodes[value] = node
        node.meta["example_value"] = fx.node.map_aggregate(value, self._fake)
        for index, item in enumerate(value if isinstance(value, list | tuple) else ()):
            if next(tensors_in(item), None) is not None:
                part = self.graph.call_function(operator.getitem, (node, index))
                part.meta = dict(node.meta)
                self._note(part, item)

    def node_of(self, tensor: Tensor) -> fx.Node:
        if tensor not in self._nodes:
            with self.graph.inserting_before(None):
                node = self.graph.placeholder(f"input_{len(self.graph.nodes)}")
            node.meta["layer"] = self._sandbox.layer(tensor)
            self._note(node, tensor)
        node = self._nodes[tensor]
        if torch.is_grad_enabled() and not tensor.requires_grad:
            node.meta["detached"] = True
        return node

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = list(tensors_in((args, kwargs)))
        versions = list(map(tracing.version, operands))
        result = function(*args, **kwargs)
        written = [t for t, before in zip(operands, versions, strict=True) if tracing.version(t) != before]
        first = next(tensors_in(result), None)
        returns_operand = len(operands) == 1 and result is operands[0]  # as `contiguous` and `to` often do
        if written or (first is not None and not returns_operand):
            node = add_call(self.graph, function, args, kwargs, self.node_of)
            device = (written[0] if first is None else first).device.type
            autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
            node.meta = {"block": self.block, "autocast": torch.get_autocast_dtype(device) if autocast else None}
            if function in SDPA or function in SPELLINGS:
                node.meta["attention"] = self._sandbox.attention_layer()
            for tensor in written:
                torch.autograd.graph.increment_version(fake_value(self._nodes[tensor]))
            self._note(node, result)
        return result


def _blocks(module: nn.Module, holders: set[nn.Module]) -> list[nn.Module]:
    """Return the model's blocks that are more than a single layer."""
    return [block for block in outermost_blocks(module) if sum(inner in holders for inner in block.modules()) > 1]


def record(sandbox: Sandbox, batch: Inputs, backward: bool) -> Recording:
    """Record one call as a graph, on fake tensors if the model or the batch has no values. No backward is kept."""
    fake_mode, model = tracing.new_fake_mode(), sandbox.model
    recorder, counter = _Recorder(sandbox, fake_mode), itertools.count(1)
    holders = {layer.module for layer in sandbox.structure.layers.values() if layer.module is not None}

    def next_block(*_: Any) -> None:
        recorder.block = next(counter)

    with sandbox.enter(batch, backward, None if has_values(model, batch) else fake_mode) as call:
        for block in _blocks(model, holders):
            block.register_forward_pre_hook(next_block)
            block.register_forward_hook(next_block)
        discarding = functools.partial(torch.autograd.graph.saved_tensors_hooks, lambda t: t.shape, torch.empty)
        try:
            with torch.set_grad_enabled(backward), discarding(), recorder:
                result = call()
        except tracing.needs_values() as error:
            raise ValueError(
                f"this model reads the values of a tensor ({error}), and meta or fake tensors have none; "
                "give it real weights and inputs, and leave full_size out"
            ) from error
        values, loss = split_outputs(result)
        recorder.graph.output([recorder.node_of(t) for t in ([loss] if backward and loss is not None else values)])
    return Recording(recorder.graph, fake_mode)
