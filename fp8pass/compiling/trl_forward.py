"""Find the forward that TRL's `add_fused_lm_head` has given a model, read its options, and put another in its place.

TRL's trainers score tokens with `model(..., labels=labels, fused_lm_head=True)`, which never calls the head's module.
That forward is a closure stored on the model instance, so replacing it affects no other model.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

if TYPE_CHECKING:
    from transformers import PretrainedConfig

Autocast = Callable[[], AbstractContextManager[None]]

_KEYWORDS = {
    "fused_lm_head",
    "labels",
    "shift_labels",
    "num_items_in_batch",
    "support_ids",
    "score_ids",
    "router_aux_loss_coef",
}
_AUTOCAST_LAYERS = 3  # accelerate's mixed precision wraps a forward in autocast, and then twice to cast its outputs


class TrlOptions(NamedTuple):
    """The variables of TRL's closure, under TRL's names."""

    backbone_attr: str
    cast_lm_head_to_fp32: bool
    final_logit_softcapping: float | None
    logit_scale: float
    original_forward: Callable[..., Any]
    outputs: tuple[str, ...]
    temperature: float
    text_config: PretrainedConfig
    vocab_size: int | None


def _layers(model: nn.Module) -> list[Any]:
    """Return the forward that is stored on the instance, followed by each function that it wraps."""
    forward = vars(model).get("forward")
    layers = [] if forward is None else [getattr(forward, "__func__", forward)]
    while layers and hasattr(layers[-1], "__wrapped__"):
        layers.append(layers[-1].__wrapped__)
    return layers


def _is_from_trl(function: object) -> bool:
    if not isinstance(function, FunctionType):
        return False
    return function.__code__.co_name == "_fused_forward" and function.__globals__["__name__"].startswith("trl.")


def find(model: nn.Module) -> FunctionType | None:
    """Return TRL's forward, even from under other wrappers, or None if the model has none."""
    return next(filter(_is_from_trl, _layers(model)), None)


def options_of(forward: FunctionType) -> TrlOptions | None:
    """Return None if the forward has options or keywords that are unknown here, as a later release of TRL may."""
    variables = inspect.getclosurevars(forward).nonlocals
    known = variables.keys() == set(TrlOptions._fields) and set(forward.__kwdefaults__ or ()) == _KEYWORDS
    return TrlOptions(**variables) if known else None


def replace_(model: nn.Module, original: FunctionType, new: Callable[..., Any], autocast: Autocast | None) -> bool:
    """Put `new`, which wraps `original`, in the place of that forward or of an earlier replacement.

    accelerate's mixed precision is set up again around `new`, with `autocast`. Under any other wrapper the model stays
    as it is, since the new forward would bypass that wrapper, and the result is False.
    """
    layers = _layers(model)
    outside = layers[: layers.index(original)]
    if outside and getattr(outside[-1], "__code__", None) is new.__code__:
        original = outside.pop()
    if not outside:
        model.forward = MethodType(new, model)
        return True
    before_autocast = getattr(vars(model).get("_original_forward"), "__func__", None)
    if autocast is None or before_autocast is not original or len(outside) != _AUTOCAST_LAYERS:
        return False
    from accelerate.utils import convert_outputs_to_fp32

    model._original_forward = MethodType(new, model)  # type: ignore[assignment]
    model.forward = MethodType(convert_outputs_to_fp32(autocast()(new)), model)  # type: ignore[operator]
    return True
