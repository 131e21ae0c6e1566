"""Keep verdicts right when blocks share compiled code, and record each block that runs it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, fx, nn

from fp8pass._torch import dynamo
from fp8pass._torch.tensors import fake_value
from fp8pass.layers.selection import Selection
from fp8pass.layers.structure import Layer, Owner
from fp8pass.passes.pre_grad.group import Candidate
from fp8pass.passes.pre_grad.match import Origin, stored_origin
from fp8pass.report import Decision
from fp8pass.tracking.coverage import Coverage
from fp8pass.tracking.names import Names, find_owner

Arrival = tuple[Decision, "weakref.ref[nn.Module] | None", "weakref.ref[Any] | None"]


class FrameNamer:
    """Names the layers of the frame that Dynamo is compiling."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self.traced = dynamo.traced_modules()

    def origin(self, node: fx.Node) -> Origin | None:
        value = fake_value(node)
        if node.op == "get_attr":
            return Origin()
        is_state = isinstance(value, Tensor) and any(
            isinstance(s.value, nn.Module) for s in dynamo.access_path(node)[1:3]
        )
        return stored_origin(node, value, is_state)

    def identify(self, node: fx.Node, matrix: fx.Node) -> tuple[Owner, Layer]:
        owner = find_owner(node, matrix)
        return owner, self.names.layer(owner, self.traced)[0]

    def stored_layers(self, graph: fx.Graph) -> dict[str, nn.Module]:
        """Every module attribute that a graph reads, by its name as a layer, with the model that it belongs to."""
        inputs = [
            node
            for node in graph.find_nodes(op="placeholder")
            if node.users and isinstance(fake_value(node), nn.Parameter)
        ]
        found = [self.names.layer(find_owner(node, node), self.traced) for node in inputs]
        return {layer.name: root for layer, root in found if root is not None}


class _LayerGuard:
    """One linear of a compiled graph. As a guard, it lets in any module whose verdict is the compiled one."""

    def __init__(self, graph: GuardedGraph, candidate: Candidate, decision: Decision) -> None:
        self._names, self._selection, self._arriving = graph.names, graph.selection, graph.arriving
        self._attribute, self._choice, self._decision = candidate.owner.attribute, candidate.choice, decision
        self._generation = graph.names.generation
        self.position = len(graph.arriving)  # in the graph; Dynamo runs guards in an order of its own
        self.recorded: dict[int, weakref.ref[Any]] = {}

    def __call__(self, holder: Any) -> bool:
        if self._generation != self._names.generation:
            self._generation = self._names.generation
            self.recorded.clear()
        seen = self.recorded.get(id(holder))
        if seen is not None and seen() is holder:
            self._arriving.pop(self, None)
            return True
        return isinstance(holder, nn.Module | Tensor) and self.admit(holder)

    def admit(self, holder: Any) -> bool:
        layer, root = self._names.layer(Owner(holder, self._attribute))
        choice = self._selection.choose(layer, self._decision.with_loss)
        if not choice.compiles_like(self._choice):
            return False
        decision = replace(self._decision, name=layer.name)
        if decision.recipe is None:
            decision = replace(decision, reason=choice.reason)
        self._arriving[self] = (
            decision,
            None if root is None else weakref.ref(root),
            None if holder is None else weakref.ref(holder),
        )
        return True


class GuardedGraph:
    """A guard that passes may still be followed by one that fails, so a layer is recorded only when the code runs."""

    def __init__(self, names: Names, selection: Selection, coverage: Coverage) -> None:
        self.names, self.selection, self._coverage = names, selection, coverage
        self.arriving: dict[Any, Arrival] = {}
        self._traced: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def guard(self, verdicts: list[tuple[Candidate, Decision]], namer: FrameNamer) -> None:
        self._traced.update(namer.traced)
        for candidate, decision in verdicts:
            slot, (holder, _, source) = _LayerGuard(self, candidate, decision), candidate.owner
            root = self.names.layer(candidate.owner, namer.traced)[1]
            self.arriving[slot] = (decision, None if root is None else weakref.ref(root), None)
            # A Parameter that only tracing could place cannot be placed by a guard, so it is pinned.
            if isinstance(holder, Tensor) and not slot.admit(holder):
                pinned = weakref.ref(holder)
                dynamo.install_guard(source, lambda found, pinned=pinned: found is pinned(), f"is {decision.name}")  # type: ignore[misc]
            elif source is not None:
                dynamo.install_guard(source, slot, f"has the FP8 verdict of {decision.name}")

    def wrap(self, compiled: Callable[..., Any], roots: list[nn.Module]) -> Callable[..., Any]:
        """`roots` are audited even if the graph holds none of their linears."""
        arriving, returns = self.arriving, self._coverage.returns
        unannounced = [weakref.ref(root) for root in roots]

        def run(*args: Any) -> Any:
            if arriving or unannounced:
                self._record(unannounced)
            if returns.pending:
                returns.settle()
            return compiled(*args)

        return run

    def _record(self, unannounced: list[weakref.ref[nn.Module]]) -> None:
        decisions = []
        for slot, (decision, root, holder) in sorted(self.arriving.items(), key=lambda item: item[0].position):
            decisions.append(decision)
            if root is not None:
                unannounced.append(root)
            if holder is not None:
                slot.recorded[id(holder())] = holder
        roots = {root: root in self._traced for root in (ref() for ref in unannounced) if root is not None}
        self.arriving.clear()
        unannounced.clear()
        self._coverage.ran(decisions, roots)
