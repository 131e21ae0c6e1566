"""Account for every selected layer of a model, and warn once about those that never reached the backend."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import nn

from fp8pass.layers.selection import Selection
from fp8pass.layers.structure import Layer, Structure
from fp8pass.report import Decision, Report, abbreviate, warn
from fp8pass.tracking import reasons, stack
from fp8pass.tracking.names import Names, contains

_NOTHING_RAN = "No linear layer has run through this backend. If the model has been called, all of it ran eagerly"
_CURE = "; fp8pass.compile_(model, ...) cures the usual causes and names the rest"


class Usage(Protocol):
    """What `compile_` knows of a model's calls. It audits such a model itself, when a call returns."""

    def why_unreached(self, layer: Layer, whole: Collection[type]) -> str | None:
        """None if nothing has asked for the layer. `whole` holds the classes whose forward Dynamo traced unbroken."""


@dataclass
class _Model:
    watched: bool = False
    audited: bool = False
    whole: bool | None = None  # every graph so far held the model's entire forward
    usage: weakref.ref[Usage] | None = None
    unreached: dict[str, Decision] = field(default_factory=dict)


class _Watch(NamedTuple):
    """A bare backend may not hook a module, so it cannot see a forward end. It sees the next one begin instead: the
    first weight that the model used comes again, from the same lines of the model's code."""

    model: weakref.ref[nn.Module]
    traced: bool
    places: set[tuple[object, ...]]


class Coverage:
    def __init__(self, selection: Selection, names: Names) -> None:
        self._selection, self._names = selection, names
        self._decisions: dict[Decision, None] = {}
        self._models: weakref.WeakKeyDictionary[nn.Module, _Model] = weakref.WeakKeyDictionary()
        self._states: list[_Model] = []  # these outlive their models, as the report does
        self._notes: dict[str, None] = {}
        self._warned: set[str] = set()
        self._limit: str | None = None
        self._opaque: set[str] = set()
        self._whole: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()
        self.watches: dict[int, _Watch] = {}  # by the id of a weight
        self._positions = self._skipped_positions = 0
        self.last_notes: list[Callable[[], str | None]] = []  # these are asked when a report is made
        for model in names.models:
            self._state(model)

    def manage(self, model: nn.Module, usage: Usage) -> None:
        """Leave the audit of a model to `compile_`."""
        self._names.add(model)
        self._state(model).usage, self._state(model).watched = weakref.ref(usage), True

    def note(self, message: str) -> None:
        self._notes[message] = None

    def count_positions(self, positions: int, skipped: int) -> None:
        self._positions += positions
        self._skipped_positions += skipped

    def notify(self, message: str) -> None:
        self.note(message)
        self._warn_once(message, message)

    def saw_graph(
        self,
        roots: Collection[nn.Module],
        traced: Collection[nn.Module],
        unbroken: bool,
        opaque: set[str],
        exhausted: str | None,
    ) -> None:
        """Record a graph as it is compiled.

        Args:
            roots: The models that its parameters belong to.
            traced: The modules that Dynamo met while making it.
            unbroken: Whether it holds all of its frame.
            opaque: The weights that it reads other than through a linear.
            exhausted: Its function, if Dynamo will compile no further version of that.
        """
        self._opaque.update(map(_in_any_block, opaque))
        for kind in set(map(type, traced)):
            self._whole[kind] = unbroken and self._whole.get(kind, True)
        for root in roots:
            self._state(root).whole = unbroken and root in traced and self._state(root).whole is not False
        if exhausted and any(decision.recipe or decision.attention for decision in self._decisions):
            self._limit = reasons.LIMIT.format(exhausted)
            self.note(self._limit)
            if all(self._state(root).audited or not self._state(root).watched for root in roots):
                self._warn_once(self._limit, self._limit)

    def ran(self, decisions: list[Decision], roots: dict[nn.Module, bool], weight: Any) -> None:
        """Record layers as they first run, in a graph whose first parameter is `weight`.

        `roots` tells of each model whether Dynamo traced it, or only its parts.
        """
        self._decisions.update(dict.fromkeys(decisions))
        for root, traced in roots.items():
            state = self._state(root)
            if not state.watched and state.whole:
                state.watched = True
                self.audit(root)
            elif not state.watched and weight is not None and _place(root, traced):
                state.watched = True
                self.watches[id(weight)] = _Watch(weakref.ref(root), traced, set())
        if not any(self._state(root).watched for root in roots) and decisions:
            self._check_something_matches(list(roots))

    def used_watched(self, weight: Any) -> None:
        """Audit a watched model if this use of its first weight begins another forward."""
        watch = self.watches[id(weight)]
        root = watch.model()
        place = () if root is None else _place(root, watch.traced)
        if root is None or place in watch.places:
            self.watches.pop(id(weight), None)
            if root is not None:
                self.audit(root)
        elif place:
            watch.places.add(place)

    def audit(self, root: nn.Module, warns: bool = True) -> str | None:
        """Describe the selected layers that have not run in compiled code, if any."""
        state = self._state(root)
        first, state.audited = not state.audited, True
        missed = [d for d in self._unreached(root) if d.reason.startswith(reasons.UNREACHED)]
        message = None
        if missed:
            names = abbreviate([decision.name for decision in missed])
            causes = " Or: ".join(dict.fromkeys(d.reason.removeprefix(reasons.UNREACHED) + "." for d in missed))
            message = f"{len(missed)} selected layers never reached the backend and are not in FP8 ({names}): {causes}"
        if first and warns:
            self._check_something_matches([root])
        if warns and (text := message or self._limit):
            self._warn_once(text, text)
        return message

    def report(self) -> Report:
        for root in list(self._models):
            self._unreached(root)
        reached = {decision.name for decision in self._decisions}
        unreached = [d for state in self._states for d in state.unreached.values() if d.name not in reached]
        notes = [*self._notes, *dict.fromkeys(note for ask in self.last_notes if (note := ask()))]
        if not self._decisions and not any(decision.frozen for decision in unreached):
            notes.append(_NOTHING_RAN + ("." if any(state.usage for state in self._states) else f"{_CURE}."))
        elif self._selection.covers_attention and not any(decision.is_attention for decision in self._decisions):
            notes.append(reasons.NO_ATTENTION)
        skipped = self._skipped_positions / max(self._positions, 1)
        return Report([*self._decisions, *unreached], notes, padding_skipped=skipped)

    def _state(self, root: nn.Module) -> _Model:
        if root not in self._models:
            self._models[root] = _Model()
            self._states.append(self._models[root])
        return self._models[root]

    def _warn_once(self, key: str, message: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            warn(message)

    def _unreached(self, root: nn.Module) -> list[Decision]:
        state, structure = self._state(root), Structure(root)
        reached = {decision.name for decision in self._decisions}
        usage = None if state.usage is None else state.usage()
        whole = {kind for kind, unbroken in self._whole.items() if unbroken}
        checkpointed = tuple(
            f"{name}." if name else ""
            for module, name in structure.names.items()
            if vars(module).get("gradient_checkpointing") and module.training and usage is None
        )

        def why(layer: Layer) -> str | None:
            if _in_any_block(layer.name) in self._opaque:
                return reasons.stacked_experts(layer) if layer.role == "experts" else reasons.OPAQUE
            if usage is not None:
                cause = usage.why_unreached(layer, whole)
            elif state.whole:
                cause = None
            elif layer.name in self._names.renamed:
                return reasons.RENAMED
            elif layer.name.startswith(checkpointed):
                return reasons.CHECKPOINTED
            else:
                cause = reasons.OUTSIDE
            if cause is not None and layer.role == "experts":
                return reasons.stacked_experts(layer)
            return cause and (self._limit or cause)

        state.unreached = {}
        for name, layer in structure.layers.items():
            if name in reached:
                continue
            if layer.frozen_recipe is not None:
                state.unreached[name] = Decision(name, True, recipe=layer.frozen_recipe, frozen=True)
                continue
            choice = self._selection.choose(layer)
            reason = choice.reason
            if choice.recipe is not None:
                reason = reasons.UNREACHED + cause if (cause := why(layer)) else reasons.UNCALLED
            state.unreached[name] = Decision(name, False, reason, choice.recipe)
        return list(state.unreached.values())

    def _check_something_matches(self, roots: list[nn.Module]) -> None:
        decisions = [*self._decisions, *(decision for root in roots for decision in self._unreached(root))]
        if not any(decision.recipe or decision.attention for decision in decisions):
            message = self._selection.nothing_matched(list(dict.fromkeys(decision.name for decision in decisions)))
            if not self._names.models:
                message += " If blocks are compiled one by one, pass model= to name them."
            self._warn_once("nothing matches", message)


def _in_any_block(name: str) -> str:
    """A name without its first index. Blocks share code, so only the first of them is ever seen in a graph."""
    return re.sub(r"(?<![^.])\d+\.", "*.", name, count=1)


def _place(root: nn.Module, traced: bool) -> tuple[object, ...]:
    return stack.place_in_call(lambda module: contains(module, root), traced)
