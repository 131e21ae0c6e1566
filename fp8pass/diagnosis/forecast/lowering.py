"""Take a recorded graph through autograd, the partitioner and the backend's passes, one distinct block at a time."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx import traceback

from fp8pass._torch import inductor, tracing
from fp8pass._torch.tensors import UNSAFE_VIEW, fake_value
from fp8pass.diagnosis.sandbox import tensors_in

_MOST_WEIGHTS = 24  # a model without blocks is cut after this many matrices, so that its pieces repeat too
_DROPOUT_POSITION = 4


class Subgraph(NamedTuple):
    inputs: list[fx.Node]
    nodes: list[fx.Node]
    outputs: list[fx.Node]

    def fingerprint(self) -> str:
        """Return a value that is equal for segments that lower to the same graphs."""
        places = {node: f"%{index}" for index, node in enumerate([*self.inputs, *self.nodes])}
        values = [(*_layout(fake_value(node)), fake_value(node).requires_grad) for node in self.inputs]
        calls = [
            (node.target, fx.node.map_arg((node.args, node.kwargs), places.__getitem__), node.meta.get("autocast"))
            for node in self.nodes
        ]
        detached = [places[node] for node in self.nodes if node.meta.get("detached")]
        return repr((values, calls, detached, [places[node] for node in self.outputs]))


class Lowered(NamedTuple):
    forward: fx.Graph
    backward: fx.Graph | None
    saved: list[fx.Node]  # of the forward graph, before its quantizes were fused


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def _is_weight(node: fx.Node) -> bool:
    return node.op == "placeholder" and node.meta["layer"] is not None and fake_value(node).dim() > 1


def _segment(nodes: list[fx.Node]) -> Subgraph:
    inside = set(nodes)
    inputs = dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside)
    return Subgraph(list(inputs), nodes, [node for node in nodes if not inside.issuperset(node.users)])


def segments(graph: fx.Graph) -> Iterator[Subgraph]:
    nodes: list[fx.Node] = []
    weights: set[Any] = set()
    for node in graph.nodes:
        if node.op.startswith("call"):
            ends = nodes and (node.meta["block"] != nodes[-1].meta["block"] or len(weights) >= _MOST_WEIGHTS)
            if ends and node.target is not operator.getitem:  # a tuple stays with its items
                yield _segment(nodes)
                nodes, weights = [], set()
            nodes.append(node)
            weights |= {source.meta["layer"].name for source in node.all_input_nodes if _is_weight(source)}
    if nodes:
        yield _segment(nodes)


class _Replay:
    """Runs a segment on the CPU, whatever it was recorded on. With `narrow`, bf16 stands for every fp32."""

    def __init__(self, segment: Subgraph, narrow: bool) -> None:
        self._segment, self._narrow = segment, narrow

    def _argument(self, value: Any) -> Any:
        if isinstance(value, torch.device) or (isinstance(value, str) and value.startswith(("cuda", "mps", "meta"))):
            return torch.device("cpu")
        return torch.bfloat16 if self._narrow and value is torch.float32 else value

    def _result(self, value: Any) -> Any:
        return value.to("cpu", self._argument(value.dtype)) if isinstance(value, Tensor) else value

    def blank(self, like: Any, keeps_dtype: bool = False) -> Any:
        if not isinstance(like, Tensor):
            return like
        dtype = like.dtype if keeps_dtype else self._argument(like.dtype)
        return torch.empty_strided(like.shape, like.stride(), dtype=dtype, device="cpu")

    def _call(self, node: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if node.target is F.scaled_dot_product_attention:  # with dropout, only the CPU would spell it out
            args = tuple(0.0 if index == _DROPOUT_POSITION else arg for index, arg in enumerate(args))
            kwargs = {key: value for key, value in kwargs.items() if key != "dropout_p"}
        dtype = node.meta["autocast"]
        with torch.autocast("cpu", dtype, dtype is not None, cache_enabled=False), traceback.preserve_node_meta():
            traceback.get_current_meta()["source_fn_stack"] = [(node.name, node.target)]  # which the passes read
            try:
                return (getattr(Tensor, node.target) if node.op == "call_method" else node.target)(*args, **kwargs)
            except tracing.needs_values():  # such as an expert's tokens: take the sizes that this batch gave
                return fx.node.map_aggregate(fake_value(node), self.blank)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        values: dict[fx.Node, Any] = dict(zip(self._segment.inputs, inputs, strict=True))
        for node in self._segment.nodes:
            args, kwargs = fx.node.map_aggregate(
                (node.args, node.kwargs), lambda arg: values[arg] if isinstance(arg, fx.Node) else self._argument(arg)
            )
            value = fx.node.map_aggregate(self._call(node, args, dict(kwargs)), self._result)
            values[node] = value.detach() if node.meta.get("detached") and getattr(value, "requires_grad", 0) else value
        return list(tensors_in([values[node] for node in self._segment.outputs]))


def _passes(settings: dict[str, Any], stage: str) -> Callable[[fx.Graph], None]:
    return settings.get(stage, lambda graph: None)


def lower(segment: Subgraph, settings: dict[str, Any], narrow: bool, backward: bool) -> Lowered:
    """Lower a segment with a backend's Inductor `settings`, which are empty for plain torch.compile."""
    replay = _Replay(segment, narrow)
    inputs: Sequence[Tensor]
    with tracing.new_fake_mode(), torch.enable_grad():
        inputs = [replay.blank(fake_value(node), node.meta.get("keeps_dtype", False)) for node in segment.inputs]
        inputs = [  # a leaf could not be written to
            value.requires_grad_().clone() if backward and fake_value(node).requires_grad else value
            for node, value in zip(segment.inputs, inputs, strict=True)
        ]
    weights = [index for index, node in enumerate(segment.inputs) if node.meta.get("layer") is not None]
    lowered = Lowered(*tracing.lower(replay, inputs, weights, _passes(settings, inductor.JOINT)))
    saved = list(map(base_of, lowered.saved))
    for graph in filter(None, lowered[:2]):
        _passes(settings, inductor.POST_GRAD)(graph)
    return lowered._replace(saved=saved)


def is_view(node: Any) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return getattr(node.target, "is_view", False) or node.target == UNSAFE_VIEW


def base_of(node: Any) -> fx.Node:
    """Return the node whose memory a view reads."""
    while is_view(node):
        node = node.args[0]
    return node
