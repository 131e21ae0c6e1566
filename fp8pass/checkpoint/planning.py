"""What each tensor of a model is to become: its source, recipe and dtype. Nothing here changes the model."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from fp8pass.checkpoint.entries import Entry, keeps_values
from fp8pass.checkpoint.key_mapping import is_transformers, stale_keys
from fp8pass.checkpoint.places import Place, declared_ties, left_out_of_state_dict
from fp8pass.formats import E5M2, is_fp8
from fp8pass.frozen.targets import Chooser, Target, compute_dtype
from fp8pass.layers.selection import Filter, Recipes
from fp8pass.layers.structure import Layer
from fp8pass.recipes import Recipe, get_recipe
from fp8pass.report import abbreviate

REQUANTIZED = "requantized"


class LoadAction(NamedTuple):
    place: Place
    entry: Entry
    dtype: torch.dtype
    target: Target | None = None
    recipe: Recipe | None = None
    reason: str = ""


class _Thawed(Layer):
    """A layer that is about to get new weights, and so a new choice of recipe."""

    frozen_recipe = None


def _source(place: Place, entries: dict[str, Entry], ties: dict[str, str]) -> Entry | None:
    keys = [*place.keys, *(ties[key] for key in place.keys if key in ties and key not in entries)]
    found = list(dict.fromkeys(entries[key] for key in keys if key in entries))
    plain = [entry for entry in found if entry.recipe is None]
    for other in plain[1:]:
        if other.shape != plain[0].shape or not torch.equal(other.read().float(), plain[0].read().float()):
            raise ValueError(
                f"{other.origin} differs from {plain[0].origin}, but the model ties them; untie them first, "
                "as tie_word_embeddings=False does"
            )
    return next(iter(plain or found), None)


def pair(
    root: nn.Module, path: object, entries: dict[str, Entry], places: dict[str, Place], strict: bool
) -> tuple[dict[Place, Entry], list[str]]:
    """Return the entry that fills each place, and notes on the places and entries that have no partner."""
    ties, wanted = declared_ties(root), [place for place in dict.fromkeys(places.values()) if place.persistent]
    sources = {place: entry for place in wanted if (entry := _source(place, entries, ties))}
    extra = [key for key in entries if key not in places]
    stale = stale_keys(root, extra)
    extra, missing = [key for key in extra if key not in stale], [place for place in wanted if place not in sources]
    optional = {p for p in missing if p.adapter} | (left_out_of_state_dict(root, places) if missing else set())
    needed = [p.keys[0] for p in missing if p.tensor.is_meta or not sources or (strict and p not in optional)]
    if needed:
        spare = f", and holds {len(extra)} that the model lacks ({abbreviate(extra)})" if extra else ""
        raise ValueError(
            f"{path} lacks {len(needed)} of the model's tensors ({abbreviate(needed)}){spare}. "
            "Build the model from the "
            "checkpoint's config, or map the names with prefix= or convert=. With strict=False, tensors that are not "
            "on the meta device keep their values"
        )
    if extra and strict:
        raise ValueError(
            f"{entries[extra[0]].origin} has no place in the model ({len(extra)} in all: {abbreviate(extra)}); "
            "build the model from the checkpoint's config, or pass strict=False to leave them out"
        )
    notes = {
        "not in the file, and left as they were": [place.keys[0] for place in missing],
        "not in the model, and left out": [*extra, *sorted(stale)],
    }
    return sources, [f"{len(keys)} tensors are {what} ({abbreviate(keys)})" for what, keys in notes.items() if keys]


def fitted(place: Place, entry: Entry, target: Target | None) -> Entry:
    """Return the entry as the module lays it out. Raise a ValueError if its shape or dtype does not suit the place."""
    tensor, found = place.tensor, entry.shape
    if entry.recipe and entry.transposed is None and target and target.shape.transposed:
        entry = replace(entry, shape=entry.shape[::-1], transposed=True)
    if entry.shape != tuple(tensor.shape):
        raise ValueError(
            f"{entry.origin} has shape {found}, but the model's {place.keys[0]!r} has {tuple(tensor.shape)}; "
            "build the model from the checkpoint's config"
        )
    if tensor.is_floating_point() and not entry.dtype.is_floating_point:
        raise ValueError(
            f"{entry.origin} is {entry.dtype} with no scale that fp8pass knows, but the model's {place.keys[0]!r} is "
            f"{tensor.dtype}; load the 16-bit weights with recipe= instead"
        )
    if entry.dtype.is_complex and not tensor.is_complex():
        raise ValueError(
            f"{entry.origin} is {entry.dtype}, but the model's {place.keys[0]!r} is {tensor.dtype}; "
            "build the model from the checkpoint's config"
        )
    return entry


def choose_dtypes(
    root: nn.Module, sources: dict[Place, Entry], dtype: torch.dtype | None, ours: bool
) -> dict[Place, torch.dtype]:
    """Return each place's dtype. An fp32 model on the meta device has chosen none, so it takes the file's."""
    floats = [place for place in sources if place.tensor.is_floating_point()]
    weights = [parameter for parameter in root.parameters() if parameter.is_floating_point()]
    blank = all(weight.is_meta for weight in weights) and compute_dtype(root) == torch.float32
    sizes: Counter[torch.dtype] = Counter()
    for entry in (sources[place] for place in floats):
        if not is_fp8(entry.dtype) and (ours or not (entry.recipe or entry.remark)):
            sizes[entry.dtype] += torch.Size(entry.shape).numel()
    common = dtype or (max(sizes, key=sizes.__getitem__, default=torch.bfloat16) if blank else compute_dtype(root))
    # transformers and diffusers name the modules that 16 bits would harm.
    names = list(getattr(root, "_keep_in_fp32_modules_strict", None) or ())
    if common == torch.float16 or not is_transformers(root):
        names += getattr(root, "_keep_in_fp32_modules", None) or ()
    chosen = {place: place.tensor.dtype for place in sources}
    for place in floats:
        if dtype is None and (ours or not blank):
            own = sources[place].dtype if blank else place.tensor.dtype
            chosen[place] = common if is_fp8(own) else own
        else:
            kept = any(re.search(rf"(^|\.){name}(\.|$)", place.keys[0]) for name in names)
            chosen[place] = torch.float32 if kept else common
    return chosen


class Planner:
    """Checks the options that say which layers end up frozen, and then plans each tensor."""

    def __init__(self, recipe: Recipes | None, filter: Filter, exclude: Filter, protect: bool) -> None:
        self.asked = None if recipe is None else Chooser(recipe, filter, exclude, protect)
        self._allowed = Chooser("float8", "" if filter is None else filter, exclude, protect=False).selection
        # A plain cast says nothing of its inputs' range, so quantizing them could saturate.
        self._casts = Chooser("float8_weight_only", filter, exclude, protect)
        self._protect = protect

    def plan(
        self, place: Place, entry: Entry, dtype: torch.dtype, target: Target | None, ours: bool, quantized: bool
    ) -> LoadAction:
        """Return what a place becomes.

        `ours` is True for a file that fp8pass wrote, and `quantized` if the file holds at least one quantized weight.
        """
        if target is None:
            return LoadAction(place, entry.dequantized("it is not a linear layer"), dtype)
        tied = "its weight is tied to another module's" if len(place.holders) > 1 else None
        thawed = target._replace(layer=_Thawed(*target.layer), obstacle=target.obstacle or tied)
        recipe, reason = self.asked.choose(thawed) if self.asked else (None, "")
        allowed, refusal, *_ = self._allowed.choose(target.layer)
        if stored := entry.recipe:
            fits = entry.laid_out == target.shape or target.layer.role == "experts"  # which are held either way
            unlike = None if fits else "the file has it transposed"
            if why := refusal or thawed.obstacle or unlike:
                entry = entry.dequantized(why)
                return LoadAction(place, entry, dtype, target, None, entry.remark)
            if recipe is None and (why := stored.why_not_storable()):
                entry = entry.dequantized(f"{why}; pass recipe= to requantize it")
                return LoadAction(place, entry, dtype, target, None, entry.remark)
            if recipe is None:
                recipe, reason = (stored, "") if ours else self._as_stored(stored, thawed)
            elif not keeps_values(stored.forward.rhs, recipe.forward.rhs):
                reason = f"{REQUANTIZED} from {stored.forward.rhs.format} in blocks of {stored.forward.rhs.block}"
                entry = entry.dequantized(reason)
        elif is_fp8(entry.dtype) and not self.asked:
            recipe, reason = self._casts.choose(thawed)
            reason = reason or "stored as FP8 without a scale; recipe='float8' also quantizes its input"
        elif target.layer.frozen_recipe and allowed and not (self.asked or quantized):
            recipe, reason = target.layer.frozen_recipe, "quantized as the layer was before"
        elif not self.asked:
            reason = entry.remark or "not quantized in the file; pass recipe= to quantize it"
        if recipe and entry.dtype == E5M2.dtype and (not self.asked or recipe.forward.rhs.scaling == "unit"):
            recipe = get_recipe(recipe, weight_format=E5M2)
        if recipe and recipe.forward.lhs and entry.recipe and entry.laid_out != target.laid_out(recipe):
            recipe, reason = recipe.weight_only(), "a stack of experts, weight-only as its scales lie along its inputs"
        reason = "; ".join(filter(None, (reason, *entry.notes)))
        return LoadAction(place, entry, dtype, target, recipe, reason)

    def _as_stored(self, recipe: Recipe, target: Target) -> tuple[Recipe, str]:
        """Return a foreign recipe with the exceptions that `quantize_` makes, unless the layer is calibrated."""
        if recipe.forward.calibrated and target.layer.role != "experts":
            return recipe, ""
        adapted, remark = Chooser(recipe, "", protect=self._protect).choose(target)
        return (adapted, remark) if adapted else (recipe, "")
