"""Account for every selected layer of a model, and warn once about those that never reached the backend."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from types import FrameType

from torch import nn

from fp8pass._torch import dynamo
from fp8pass.layers.selection import Selection
from fp8pass.layers.structure import Structure
from fp8pass.report import Decision, Report, abbreviate, warn
from fp8pass.tracking.names import Names, contains, method_frames
from fp8pass.tracking.returns import Returns

_UNREACHED = "never reached the backend: "
_UNCALLED = "not called in the forward passes so far"
_EAGER = (
    "it is outside the compiled code, or in a frame that runs eagerly after a graph break in a loop or a checkpoint; "
    "find the break with TORCH_LOGS=graph_breaks, or use fp8pass.compile_(model, regional=True)"
)
_CHECKPOINTED = (
    "transformers' gradient checkpointing has a side effect that makes Dynamo run the block eagerly; "
    "use fp8pass.compile_(model, ...) instead of torch.compile"
)
_OPAQUE = "its weight goes into an op that fp8pass does not rewrite; call it through F.linear, or exclude it"
_STACKED = (
    "it is a 3-D stack of expert weights that no compiled F.grouped_mm reads; "
    "in transformers, pass experts_implementation='grouped_mm'"
)
_RENAMED = "it was compiled outside this model first, under another name; pass model= to fp8_backend"
_NOTHING_RAN = (
    "No linear layer has run through this backend. If the model has been called, all of it ran eagerly; "
    "fp8pass.compile_(model, ...) cures the usual causes and names the rest."
)
_LIMIT = (
    "{} has used up Dynamo's recompile limit, so any new shape or block runs eagerly and without FP8; "
    "raise torch._dynamo.config.recompile_limit, pass dynamic=True, or give more blocks the same verdicts"
)


@dataclass
class _Model:
    watched: bool = False
    audited: bool = False
    whole: bool | None = None  # every graph so far held the model's entire forward
    unreached: dict[str, Decision] = field(default_factory=dict)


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
        self.returns = Returns()
        self.tolerates_checkpoints = False
        if names.model is not None:
            self._state(names.model)

    def notify(self, message: str) -> None:
        self._notes[message] = None
        self._warn_once(message, message)

    def saw_graph(self, roots: dict[nn.Module, bool], opaque: set[str], exhausted: str | None) -> None:
        """`roots` tells of each model in a graph whether the graph holds all its forward."""
        self._opaque |= opaque
        for root, whole in roots.items():
            self._state(root).whole = whole and self._state(root).whole is not False
        if exhausted and any(decision.recipe for decision in self._decisions):
            self._limit = _LIMIT.format(exhausted)
            self._notes[self._limit] = None
            if all(self._state(root).audited or not self._state(root).watched for root in roots):
                self._warn_once(self._limit, self._limit)

    def ran(self, decisions: list[Decision], roots: dict[nn.Module, bool]) -> None:
        """Record layers as they first run. `roots` tells of each model whether Dynamo traced it, or only its parts."""
        self._decisions.update(dict.fromkeys(decisions))
        for root, traced in roots.items():
            if not self._state(root).watched:
                self._state(root).watched = self._audit_after_this_call(root, traced)
        if not any(self._state(root).watched for root in roots) and decisions:
            self._check_something_matches(list(roots))

    def audit(self, root: nn.Module, warns: bool = True) -> str | None:
        """Describe the selected layers that have not run in compiled code, if any."""
        state = self._state(root)
        first, state.audited = not state.audited, True
        missed = [d for d in self._unreached(root) if d.recipe is not None and not d.frozen and d.reason != _UNCALLED]
        message = None
        if missed:
            names = abbreviate([decision.name for decision in missed])
            causes = " Or: ".join(dict.fromkeys(d.reason.removeprefix(_UNREACHED) + "." for d in missed))
            message = f"{len(missed)} selected layers never reached the backend and are not in FP8 ({names}): {causes}"
        if first and warns:
            self._check_something_matches([root])
            if text := message or self._limit:
                self._warn_once(text, text)
        return message

    def report(self) -> Report:
        for root in list(self._models):
            self._unreached(root)
        reached = {decision.name for decision in self._decisions}
        unreached = [d for state in self._states for d in state.unreached.values() if d.name not in reached]
        notes = (
            list(self._notes) if self._decisions or any(d.frozen for d in unreached) else [*self._notes, _NOTHING_RAN]
        )
        return Report([*self._decisions, *unreached], notes)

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
        checkpointed = [
            f"{name}." if name else ""
            for module, name in structure.names.items()
            if vars(module).get("gradient_checkpointing") and module.training and not self.tolerates_checkpoints
        ]
        state.unreached = {}
        for name, layer in structure.layers.items():
            if name in reached:
                continue
            if layer.frozen_recipe is not None:
                state.unreached[name] = Decision(name, True, recipe=layer.frozen_recipe, frozen=True)
                continue
            choice = self._selection.choose(layer)
            recipe, reason = choice.recipe, choice.reason
            if recipe is not None:
                if layer.role == "experts" and (name in self._opaque or not name.startswith(tuple(checkpointed))):
                    reason = _UNREACHED + _STACKED
                elif name in self._opaque:
                    reason = _UNREACHED + _OPAQUE
                elif state.whole:
                    reason = _UNCALLED
                elif name in self._names.renamed:
                    reason = _UNREACHED + _RENAMED
                elif name.startswith(tuple(checkpointed)):
                    reason = _UNREACHED + _CHECKPOINTED
                else:
                    reason = _UNREACHED + (self._limit or _EAGER)
            state.unreached[name] = Decision(name, False, reason, recipe)
        return list(state.unreached.values())

    def _check_something_matches(self, roots: list[nn.Module]) -> None:
        decisions = [*self._decisions, *(decision for root in roots for decision in self._unreached(root))]
        if not any(decision.recipe for decision in decisions):
            message = self._selection.nothing_matched(list(dict.fromkeys(decision.name for decision in decisions)))
            self._warn_once(
                "nothing matches", f"{message} If blocks are compiled one by one, pass model= to name them."
            )

    def _audit_after_this_call(self, root: nn.Module, traced: bool) -> bool:
        """The backend may not hook a module, so it watches the model's outermost frame, if there is one."""
        frames = list(method_frames())
        calls: list[FrameType] = [frame for frame, module in frames if module is not None and contains(module, root)]
        if not calls and traced:
            calls = [frame for frame, _ in frames if dynamo.is_compile_wrapper(frame)]
        if not calls:
            return False
        coverage, model = weakref.ref(self), weakref.ref(root)

        def audit() -> None:
            if (live_coverage := coverage()) is not None and (live_model := model()) is not None:
                live_coverage.audit(live_model)

        self.returns.watch(calls[0], audit)
        return True
