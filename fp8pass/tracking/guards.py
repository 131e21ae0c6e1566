"""Keep verdicts right when blocks share compiled code, and record each block that runs it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from fp8pass._torch import dynamo
from fp8pass._torch.tensors import fake_value
from fp8pass.layers.selection import Choice, Selection
from fp8pass.layers.structure import SDPA_ATTRIBUTE, Layer, Owner
from fp8pass.passes.pre_grad.attention import AttentionCall
from fp8pass.passes.pre_grad.group import Candidate
from fp8pass.passes.pre_grad.match import Origin, stored_origin
from fp8pass.report import Decision
from fp8pass.tracking.coverage import Coverage
from fp8pass.tracking.names import Names, find_owner


class _Linear(NamedTuple):
    """One linear of a compiled graph."""

    position: int  # in the graph; Dynamo runs guards in an order of its own
    attribute: str
    choice: Choice
    decision: Decision
    follow: Callable[[Any], Any]  # from the guarded object to the holder of the weight


class _Arrival(NamedTuple):
    position: int
    decision: Decision
    root: weakref.ref[nn.Module] | None


class FrameNamer:
    """Names the layers of the frame that Dynamo is compiling."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self.traced = dict.fromkeys(dynamo.traced_modules()).keys()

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

    def identify_attention(self, node: fx.Node) -> tuple[Owner, Layer]:
        module, source = dynamo.calling_module(node) or dynamo.frame_module() or (None, None)
        owner = Owner(module, SDPA_ATTRIBUTE, source)
        return owner, self.names.layer(owner, self.traced)[0]

    def stored_layers(self, graph: fx.Graph) -> dict[str, nn.Module]:
        """Every module attribute that a graph reads, by its name as a layer, with the model that it belongs to."""
        inputs = [
            node
            for node in graph.find_nodes(op="placeholder")
            # A frozen weight reaches the graph as the plain tensors inside its Parameter.
            if node.users and any(isinstance(step.value, nn.Parameter) for step in dynamo.access_path(node)[:2])
        ]
        found = [self.names.layer(find_owner(node, node), self.traced) for node in inputs]
        return {layer.name: root for layer, root in found if root is not None}


class _BlockGuard:
    """The linears that a graph reaches through one module, or one bare parameter.

    As a guard, it lets in any such object whose linears all have the compiled verdicts. For one that has run the code
    before, that is a single lookup.
    """

    def __init__(self, graph: GuardedGraph) -> None:
        self._names, self._selection, self._arriving = graph.names, graph.selection, graph.arriving
        self._generation = graph.names.generation
        self.linears: list[_Linear] = []
        self.recorded: dict[int, weakref.ref[Any]] = {}

    def __call__(self, block: Any) -> bool:
        if self._generation != self._names.generation:
            self._generation = self._names.generation
            self.recorded.clear()
        seen = self.recorded.get(id(block))
        if seen is not None and seen() is block:
            self._arriving.pop(self, None)
            return True
        return self.admit(block)

    def admit(self, block: Any) -> bool:
        arrivals = []
        for linear in self.linears:
            try:
                holder = linear.follow(block)
            except (AttributeError, LookupError, TypeError):  # Dynamo's own guards on the structure come later
                return False
            if not isinstance(holder, nn.Module | Tensor):
                return False
            layer, root = self._names.layer(Owner(holder, linear.attribute))
            choice = self._selection.choose(layer, linear.decision.with_loss)
            if not choice.compiles_like(linear.choice):
                return False
            decision = replace(linear.decision, name=layer.name)
            if decision.recipe is None and decision.attention is None:
                decision = replace(decision, reason=choice.reason)
            arrivals.append(_Arrival(linear.position, decision, None if root is None else weakref.ref(root)))
        self._arriving[self] = arrivals, weakref.ref(block)
        return True


class GuardedGraph:
    """A guard that passes may still be followed by one that fails, so a layer is recorded only when the code runs."""

    def __init__(self, graph: fx.Graph, names: Names, selection: Selection, coverage: Coverage) -> None:
        inputs = enumerate(map(fake_value, graph.find_nodes(op="placeholder")))
        self._first_weight = next((index for index, value in inputs if isinstance(value, nn.Parameter)), None)
        self.names, self.selection, self._coverage = names, selection, coverage
        self.arriving: dict[_BlockGuard | None, tuple[list[_Arrival], weakref.ref[Any] | None]] = {}
        self._traced: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def guard(self, verdicts: Sequence[tuple[Candidate | AttentionCall, Decision]], namer: FrameNamer) -> None:
        self._traced.update(namer.traced)
        guards: dict[Any, _BlockGuard] = {}
        for position, (candidate, decision) in enumerate(verdicts):
            holder, attribute, source = candidate.owner
            root, guard = self.names.layer(candidate.owner, namer.traced)[1], None
            if isinstance(holder, Tensor) and not self._placed_alike(candidate, decision):
                # A Parameter that only tracing could place cannot be placed by a guard, so it is pinned.
                pinned = weakref.ref(holder)
                dynamo.install_guard(source, lambda found, pinned=pinned: found is pinned(), f"is {decision.name}")  # type: ignore[misc]
            elif source is not None:
                outermost, follow = dynamo.follow_from_outermost(source)
                if outermost not in guards:
                    guards[outermost] = _BlockGuard(self)
                    dynamo.install_guard(outermost, guards[outermost], f"has the FP8 verdicts of {decision.name}, ...")
                guard = guards[outermost]
                guard.linears.append(_Linear(position, attribute, candidate.choice, decision, follow))
            arrival = _Arrival(position, decision, None if root is None else weakref.ref(root))
            self.arriving.setdefault(guard, ([], None))[0].append(arrival)

    def _placed_alike(self, candidate: Candidate | AttentionCall, decision: Decision) -> bool:
        layer = self.names.layer(candidate.owner)[0]
        return self.selection.choose(layer, decision.with_loss).compiles_like(candidate.choice)

    def wrap(self, compiled: Callable[..., Any], roots: list[nn.Module]) -> Callable[..., Any]:
        """`roots` are audited even if the graph holds none of their linears."""
        arriving, watches = self.arriving, self._coverage.watches
        unannounced = [weakref.ref(root) for root in roots]
        first = self._first_weight

        def run(*args: Any) -> Any:
            if arriving or unannounced:
                self._record(unannounced, None if first is None else args[first])
            if watches and first is not None and id(args[first]) in watches:
                self._coverage.used_watched(args[first])
            return compiled(*args)

        return run

    def _record(self, unannounced: list[weakref.ref[nn.Module]], weight: Any) -> None:
        arrivals = []
        for guard, (found, block) in list(self.arriving.items()):
            arrivals += found
            if guard is not None and block is not None:
                guard.recorded[id(block())] = block
        arrivals.sort(key=lambda arrival: arrival.position)
        references = [*unannounced, *(arrival.root for arrival in arrivals if arrival.root is not None)]
        roots = {root: root in self._traced for root in (reference() for reference in references) if root is not None}
        self.arriving.clear()
        unannounced.clear()
        self._coverage.ran([arrival.decision for arrival in arrivals], roots, weight)
