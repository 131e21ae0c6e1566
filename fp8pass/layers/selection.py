"""Which layers the user asked for, and with which recipe. Nothing here looks at a graph."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from fp8pass.layers.structure import Layer
from fp8pass.recipes import AttentionRecipe, Recipe, get_attention_recipe, get_recipe
from fp8pass.report import Report

Pattern = str | re.Pattern[str]
Filter = Pattern | Sequence[Pattern] | Callable[[str, nn.Module], bool] | None
Recipes = str | Recipe | Mapping[str, str | Recipe]

_PROTECTED = {"adapter": "a LoRA adapter", "router": "an MoE router"}
_SPARED = {"embedder": "an embedder", "head": "an output head"}
_HEAD_ALONE = "an output head; it gets FP8 gradients where it is compiled in one graph with its cross-entropy"


class Choice(NamedTuple):
    """A recipe, or the reason for none. `pinned` holds a plan's (training, min_tokens) pairs."""

    recipe: Recipe | None
    reason: str = ""
    pinned: tuple[tuple[bool, int | None], ...] = ()
    attention: AttentionRecipe | None = None  # what a call of attention has in place of a recipe

    def compiles_like(self, other: Choice) -> bool:
        return (self.recipe, self.pinned, self.attention) == (other.recipe, other.pinned, other.attention)


def check_option(option: str, value: Any, allowed: Sequence[Any]) -> None:
    if value not in allowed:
        raise ValueError(f"{option}={value!r} is not an option; choose {' or '.join(map(repr, allowed))}")


def _regex(option: str, pattern: Any) -> re.Pattern[str]:
    if not isinstance(pattern, str | re.Pattern):
        raise TypeError(f"{option} must be a regex, a list of regexes or a callable (name, module), not {pattern!r}")
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(
            f"{option} {pattern!r} is not a valid regular expression ({error}); write '.*' for a wildcard, "
            "and re.escape(name) for a literal name"
        ) from None


def _predicate(option: str, value: Filter) -> Callable[[str, Any], bool]:
    if isinstance(value, nn.Module):
        raise TypeError(f"{option} must be a regex or a callable, not a {type(value).__name__}; pass a model as model=")
    if callable(value):
        return value
    patterns = [_regex(option, pattern) for pattern in (value if isinstance(value, list | tuple | set) else [value])]
    return lambda name, module: any(pattern.search(name) for pattern in patterns)


def _planned(plan: Report | str | None, with_loss: bool) -> dict[str, Choice]:
    """Return a plan's choices. A head that ran with its loss gave up no precision in its logits, so that decision
    says nothing for a graph in which it stands alone."""
    if isinstance(plan, str):
        plan = Report.from_json(plan)
    if plan is not None and not isinstance(plan, Report):
        raise TypeError(f"plan must be a Report or the text from its to_json(), not {plan!r}")
    choices: dict[str, Choice] = {}
    for decision in plan.decisions if plan else ():
        earlier = choices.setdefault(decision.name, Choice(None, "not converted in the plan"))
        if (decision.recipe or decision.attention) and not decision.frozen and (with_loss or not decision.with_loss):
            pinned = dict(earlier.pinned)
            thresholds = [
                tokens for tokens in (pinned.get(decision.training), decision.min_tokens) if tokens is not None
            ]
            pinned[decision.training] = min(thresholds, default=None)
            choices[decision.name] = Choice(decision.recipe, "", tuple(sorted(pinned.items())), decision.attention)
    return choices


class Selection:
    def __init__(
        self,
        filter: Filter,
        exclude: Filter,
        recipe: Recipes,
        protect: bool,
        plan: Report | str | None = None,
        why_unfit: Callable[[Recipe], str | None] = Recipe.why_not_trainable,
        attention: str | AttentionRecipe | None = None,
    ) -> None:
        self.filter, self._protect = filter, protect
        self._trains = why_unfit is Recipe.why_not_trainable
        self._includes = None if filter is None else _predicate("filter", filter)
        self._excludes = _predicate("exclude", [] if exclude is None else exclude)
        recipes = recipe if isinstance(recipe, Mapping) else {"": recipe}
        self._recipes = [(_regex("recipe key", key), get_recipe(value)) for key, value in recipes.items()]
        for _, found in self._recipes:
            if reason := why_unfit(found):
                raise ValueError(f"cannot use the recipe {found.name!r} here: {reason}")
        self._plans = {with_loss: _planned(plan, with_loss) for with_loss in (False, True)}
        self._attention = get_attention_recipe(attention)
        self.covers_attention = bool(self._attention) or any(c.attention for c in self._plans[False].values())

    def choose(self, layer: Layer, with_loss: bool = False) -> Choice:
        """`with_loss` says that the layer feeds a cross-entropy, where a head is converted without being asked for."""
        if layer.name in self._plans[with_loss]:
            return self._plans[with_loss][layer.name]
        if self._includes is not None and not self._includes(layer.name, layer.module):
            return Choice(None, "not matched by the filter")
        if self._excludes(layer.name, layer.module):
            return Choice(None, "excluded")
        if layer.role == "attention":
            return Choice(None, "" if self._attention else "not in the plan; pass attention='fp8'", (), self._attention)
        if self._protect and layer.role in _PROTECTED:
            return Choice(None, f"{_PROTECTED[layer.role]}; pass protect=False to convert it")
        if self._includes is None and layer.role in _SPARED and not with_loss:
            reason = f"{_SPARED[layer.role]}; pass a filter that matches it to convert it"
            return Choice(None, _HEAD_ALONE if layer.role == "head" and self._trains else reason)
        recipe = next((recipe for pattern, recipe in self._recipes if pattern.search(layer.name)), None)
        return Choice(recipe, "" if recipe else "no key of the recipe dict matches it; the key '' matches every layer")

    def nothing_matched(self, names: Sequence[str]) -> str:
        examples = [names[index] for index in sorted({*range(min(3, len(names))), *range(len(names))[-2:]})]
        found = f"Layer names look like {', '.join(map(repr, examples))}" if names else "The model has no linear layers"
        return f"filter={self.filter!r} selects no layer, so nothing runs in FP8. {found}."
