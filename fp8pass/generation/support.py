"""Decide whether our loop covers a call. Each check raises `NotCovered` with the reason that the report will give."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, cache_utils

from fp8pass._torch import calls
from fp8pass._torch.tensors import is_plain
from fp8pass.generation.traces import is_library_code

_LOOP_METHODS = ("_sample", "_update_model_kwargs_for_generation")
# The first collects outputs that our loop never asks for, and the others matter only with gradients.
_IDLE_HOOKS = ("output_capturing_hook", "make_inputs_require_grads", "make_inputs_require_grad")
_DYNAMIC_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_STATIC_LAYERS = (cache_utils.StaticLayer, cache_utils.StaticSlidingWindowLayer)
_MOST_EXPIRED = 4096  # positions of a prompt beyond a layer's window, for which our cache would waste memory
_FARTHEST_PROBE = 2**17


class NotCovered(Exception):
    """transformers' own loop must run."""


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise NotCovered(reason)


def check_request(model: Any, config: GenerationConfig, mode_options: dict[str, Any]) -> None:
    """Check what the call asks for, and what the model's class says of itself."""
    mode = config.get_generation_mode(mode_options.get("assistant_model")).value
    _require(mode in ("greedy_search", "sample"), f"the call asks for {mode.replace('_', ' ')}")
    _require(not mode_options.get("synced_gpus"), "several GPUs must take their steps together")
    for name in ("output_attentions", "output_hidden_states", "token_healing", "is_assistant"):
        _require(not getattr(config, name, None), f"{name} is set")
    _require(config.use_cache, "use_cache is off")
    _require(not model.config.is_encoder_decoder, "the model has an encoder")
    for name in _LOOP_METHODS:
        _require(getattr(type(model), name) is getattr(GenerationMixin, name), f"the model has its own {name}")
    _require(getattr(model, "_can_compile_fullgraph", False), "the model does not declare support for a static cache")
    attention = model.config.get_text_config(decoder=True)._attn_implementation
    _require(attention in ("sdpa", "eager"), f"its attention is {attention!r} rather than 'sdpa'")


def _wrapped(function: Any) -> Iterator[Any]:
    while function is not None:
        yield function
        function = next(filter(None, (getattr(function, name, None) for name in ("func", "__wrapped__"))), None)


def _is_from_library(function: Any) -> bool:
    codes = [code for each in _wrapped(function) if (code := getattr(each, "__code__", None))]
    return bool(codes) and all(map(is_library_code, codes))


def check_modules(model: nn.Module, blocks: Collection[nn.Module]) -> list[nn.Module]:
    """Check that no Python would be missed by a replay, and return the modules. Dynamo judges the blocks' code."""
    modules, pending = [], [(model, False)]
    while pending:
        module, is_traced = pending.pop()
        is_traced, name = is_traced or module in blocks, type(module).__name__
        hooks = [hook for _, hook in calls.hooks_of(module)]
        idle = all(getattr(hook, "__name__", None) in _IDLE_HOOKS and _is_from_library(hook) for hook in hooks)
        _require(idle and not calls.has_other_hooks(module), f"a {name} has a hook, which must run for every token")
        _require(is_traced or _is_from_library(module.forward), f"a {name} outside the blocks has its own forward")
        modules.append(module)
        pending += [(child, is_traced) for child in module.children()]
    return modules


def check_cache(kwargs: dict[str, Any]) -> str:
    """Check the cache that the call was given or has made, and return its keyword, which transformers 5.27 renamed."""
    name = "cache" if "cache" in kwargs else "past_key_values"
    cache = kwargs.get(name)
    known = {cache_utils.DynamicCache: _DYNAMIC_LAYERS, cache_utils.StaticCache: _STATIC_LAYERS}.get(type(cache))
    _require(known, f"its cache is a {type(cache).__name__}")
    _require(not cache.offloading, "its cache is offloaded")  # type: ignore[union-attr]
    for layer in cache.layers:  # type: ignore[union-attr]
        _require(type(layer) in known, f"its cache has a {type(layer).__name__}")  # type: ignore[operator]
        _require(not getattr(layer, "record_past", False), "its cache records its past")
    _require(known is _DYNAMIC_LAYERS or not cache.get_seq_length(), "its static cache is partly filled")  # type: ignore[union-attr]
    return name


class Step(NamedTuple):
    """The inputs of the first decoding step."""

    cache: Any
    cache_name: str
    length: int  # of the cache
    mask: Tensor  # (rows, length + 1)
    positions: Tensor | None
    window: int | None  # set if the cache itself limits what all layers see
    others: dict[str, Any]  # constants


def first_step(model: Any, outputs: Any, ids: Tensor, kwargs: dict[str, Any], name: str, new_tokens: int) -> Step:
    """Return what the model wants for the step after the prompt, if later steps differ only as ours do."""
    cache = kwargs[name]
    _require(outputs.get(name) is cache and cache.is_initialized, "the model did not fill its cache")
    length, first = cache.get_seq_length(), cache.layers[0].keys
    for layer in cache.layers:
        alike = all(is_plain(x) and x.dim() == 4 and x.device == first.device for x in (layer.keys, layer.values))
        _require(alike and layer.get_seq_length() == length, "the layers of its cache differ in device or length")
        _require(length - layer.keys.shape[2] <= _MOST_EXPIRED, "the prompt is far longer than a layer's window")
    _require(first.device == ids.device and first.shape[0] == len(ids), "the prompt is not where its cache is")
    inputs = _inputs(model, outputs, ids, kwargs, name, 1)
    if _prepares_own_inputs(model):
        _inputs(model, outputs, ids, kwargs, name, min(new_tokens, _FARTHEST_PROBE))
    mask, positions = inputs.pop("attention_mask", None), inputs.pop("position_ids", None)
    mask = torch.ones((len(ids), length + 1), dtype=torch.bool, device=ids.device) if mask is None else mask
    _require(mask.shape == (len(ids), length + 1), "its mask does not match its cache")
    for key, value in inputs.items():
        _require(isinstance(value, int | float | str | None), f"its step takes {key}")
    windows = {getattr(layer, "sliding_window", None) for layer in cache.layers}
    is_chunked = getattr(model.config.get_text_config(decoder=True), "attention_chunk_size", None)
    return Step(cache, name, length, mask, positions, None if is_chunked or len(windows) > 1 else windows.pop(), inputs)


def _prepares_own_inputs(model: Any) -> bool:
    prepare = getattr(model.prepare_inputs_for_generation, "__func__", None)
    return prepare is not GenerationMixin.prepare_inputs_for_generation


def _inputs(model: Any, outputs: Any, ids: Tensor, kwargs: dict[str, Any], name: str, ahead: int) -> dict[str, Any]:
    """Ask the model for the inputs of a later step, and return them without the tokens and the cache."""
    kwargs = model._update_model_kwargs_for_generation(outputs, dict(kwargs), num_new_tokens=ahead)
    ids = F.pad(ids, (0, ahead), value=1)
    inputs = dict(model.prepare_inputs_for_generation(ids, next_sequence_length=1, **kwargs))
    usual = inputs.pop(name, None) is kwargs[name]
    if _prepares_own_inputs(model):
        positions = kwargs.get("position_ids")
        expected = {"input_ids": ids[:, -1:], "attention_mask": kwargs.get("attention_mask")}
        expected["position_ids"] = None if positions is None else positions[..., -1:]
        usual = usual and all(_are_equal(inputs.get(key), value) for key, value in expected.items())
    _require(usual, "the model prepares a step's inputs in its own way")
    del inputs["input_ids"]
    return inputs


def _are_equal(a: object, b: object) -> bool:
    return a is b or (isinstance(a, Tensor) and isinstance(b, Tensor) and a.device == b.device and torch.equal(a, b))
