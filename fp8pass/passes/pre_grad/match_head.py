"""Find the linears whose results go into a cross-entropy, and what else reads those results."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fp8pass._torch.tensors import fake_value, is_plain, statically_known_true
from fp8pass.kernels.cross_entropy import Loss
from fp8pass.ops.head.cross_entropy import LINEAR_CROSS_ENTROPY, REDUCTIONS
from fp8pass.passes.pre_grad.logits import Logits, arguments, follow, number, op_name, trail
from fp8pass.passes.pre_grad.match import Site
from fp8pass.passes.pre_grad.writes import Writes

_LOSSES = {"cross_entropy", "cross_entropy_loss", "nll_loss", "nll_loss_nd"}
_NEARBY = 5  # how many slices, views and casts to look through for the log_softmax before a gather
_NO_CLASS = 1 - 2**31  # the ignore_index of a gather, which no class can have


class Head(NamedTuple):
    """A linear and the cross-entropy of its result, which one op can compute."""

    site: Site
    node: fx.Node  # the cross-entropy
    target: fx.Node
    reduction: str
    loss: Loss
    forms: dict[fx.Node, Logits]  # the nodes that hold the logits
    selections: tuple[fx.Node, ...]  # the slices that choose the tokens of the loss

    @property
    def negated(self) -> bool:
        """Whether the node holds log-probabilities rather than losses."""
        return op_name(self.node) == "gather"

    @property
    def returned(self) -> list[fx.Node]:
        """The forms of the logits that leave the graph with a gradient."""
        outputs = self.node.graph.output_node().all_input_nodes
        return [node for node in outputs if node in self.forms and is_differentiable(node)]

    @property
    def readers(self) -> list[fx.Node]:
        """The ops that use the logits besides the loss."""
        users = {user for node in self.forms for user in node.users if user.op != "output"}
        return sorted(users - {self.node, *self.forms})


def is_differentiable(node: fx.Node) -> bool:
    """Return whether a node may get a gradient.

    Only Dynamo records `requires_grad`, so in an exported graph every floating-point value counts.
    """
    values = fake_value(node) if isinstance(fake_value(node), list | tuple) else [fake_value(node)]
    floats = [value for value in values if isinstance(value, Tensor) and value.is_floating_point()]
    if "example_value" not in node.meta:
        return bool(floats) and op_name(node) != "detach"
    return node.target is torch.autograd.grad or any(value.requires_grad for value in floats)


def _described(node: fx.Node) -> str:
    return op_name(node) or getattr(node.target, "__name__", node.name)


def match_called_op(node: Any) -> Site | None:
    """Return the head of a `linear_cross_entropy` that the model calls itself."""
    return Site(node, *node.args[:3]) if node.target is LINEAR_CROSS_ENTROPY else None


def _as_loss(node: fx.Node) -> dict[str, Any] | None:
    """Return a cross-entropy's arguments by name, or None for another op.

    Gathering one entry per token from a log_softmax, as DPO and GRPO do, is a negated cross-entropy too.
    """
    if op_name(node) in _LOSSES:
        given = arguments(node, "input", "target", "weight", "reduction", "ignore_index", "label_smoothing")
        return given if isinstance(value := fake_value(given.get("input")), Tensor) and value.dim() > 1 else None
    if op_name(node) != "gather" or "input" not in (given := arguments(node, "input", "dim", "index")):
        return None
    value, index = fake_value(given["input"]), fake_value(given["index"])
    if value.dim() < 2 or given["dim"] not in (-1, value.dim() - 1):
        return None
    one_each = all(statically_known_true(a == b) for a, b in zip(index.shape, (*value.shape[:-1], 1), strict=False))
    if not one_each or "log_softmax" not in map(op_name, itertools.islice(trail(given["input"], -1), _NEARBY)):
        return None
    return {"input": given["input"], "target": given["index"], "reduction": "none", "ignore_index": _NO_CLASS}


def _class_axis(loss: fx.Node) -> int:
    return -1 if op_name(loss) == "gather" else 1


def loss_trails(graph: fx.Graph) -> Iterator[tuple[fx.Node, Iterator[fx.Node]]]:
    """Yield each cross-entropy of a graph, with the nodes that its logits seem to come through, last first."""
    for node in graph.nodes:
        if given := _as_loss(node):
            yield node, trail(given["input"], _class_axis(node))


def losses_by_head(sites: Sequence[Site]) -> dict[Site, list[fx.Node]]:
    by_node = {site.node: site for site in sites}
    found: dict[Site, list[fx.Node]] = {}
    for graph in dict.fromkeys(node.graph for node in by_node):
        for loss, nodes in loss_trails(graph):
            if site := next((by_node[node] for node in nodes if node in by_node), None):
                found.setdefault(site, []).append(loss)
    return found


def op_in_the_way(site: Site, loss: fx.Node) -> str | None:
    """Return the name of the op that keeps the logits from being followed as far as the loss, if there is one."""
    forms, nodes = follow(site.node), dict(loss_trails(loss.graph))[loss]
    unknown = list(itertools.takewhile(lambda node: node not in forms, nodes))
    return _described(unknown[-1]) if unknown else None


def _why_not_plain_loss(node: fx.Node, given: dict[str, Any], logits: Logits) -> str | None:
    value, target = fake_value(given["input"]), fake_value(given["target"])
    if given.get("weight") is not None:
        return "its cross-entropy has class weights"
    if target.dtype != torch.int64 or not is_plain(target):
        return "its cross-entropy's targets are not a plain tensor of class numbers"
    if given.get("size_average") is not None or given.get("reduce") is not None:
        return "its cross-entropy takes size_average or reduce; pass reduction instead"
    if not isinstance(given.get("ignore_index", -100), int) or number(given.get("label_smoothing", 0.0)) is None:
        return "its cross-entropy's ignore_index or label_smoothing is not a constant"
    if not (op_name(node).startswith("cross_entropy") or logits.normalized):
        return f"its result goes into {op_name(node)} without a log_softmax"
    if logits.classes_second != (_class_axis(node) == 1 and value.dim() > 2):
        return "its outputs are not on the axis that its cross-entropy takes for the classes"
    return "its cross-entropy has no tokens" if statically_known_true(target.numel() == 0) else None


def _why_not_sole_gradient(head: Head) -> str | None:
    """Return why an op at the loss's place in the graph cannot compute all of the head's gradients, if it cannot."""
    site, returned = head.site, [head.forms[node] for node in head.returned]
    if writes := Writes(site.node.graph).to([*site.operands, *head.forms], after=site.node):
        return f"{_described(writes[0].node)} may overwrite its operands or its logits"
    if readers := list(filter(is_differentiable, head.readers)):
        return f"its logits also get a gradient from {_described(readers[0])}, so the plain matmuls must run anyway"
    if any(form.selections or form.classes_second or form.normalized for form in returned):
        return "its logits are returned sliced, transposed or normalized; return them whole, or detach them"
    return None


def match_head(site: Site, losses: Sequence[fx.Node]) -> Head | str:
    """Return a head with the loss that trains it, or the reason why no single op computes the two."""
    node = next(filter(is_differentiable, losses), None)
    if node is None:
        return "its loss needs no gradient, and its logits always keep the model's precision"
    if name := op_in_the_way(site, node):
        return f"its logits reach the cross-entropy through {name}, which cannot be fused"
    forms, given = follow(site.node), _as_loss(node) or {}
    logits, reduction = forms[given["input"]], given.get("reduction", "mean")
    if reason := _why_not_plain_loss(node, given, logits):
        return reason
    classes = int(fake_value(given["input"]).shape[_class_axis(node)])
    smoothing = number(given.get("label_smoothing", 0.0)) or 0.0
    loss = Loss(classes, given.get("ignore_index", -100), smoothing, logits.logit_scale, logits.softcap)
    reduction = REDUCTIONS[reduction] if isinstance(reduction, int) else reduction
    head = Head(site, node, given["target"], reduction, loss, forms, logits.selections)
    return _why_not_sole_gradient(head) or head
