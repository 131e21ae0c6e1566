"""The loop that transformers calls in place of its own, once it has prepared the inputs, the cache and the rules."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.generation import GenerateDecoderOnlyOutput

from fp8pass.generation import support
from fp8pass.generation.decoder import Decoder, layout_of
from fp8pass.generation.entry import Generation
from fp8pass.generation.sampling import Sampler


class _Prefilled:
    """A model as transformers' loop sees it, whose prompt may have run already."""

    def __init__(self, model: Any) -> None:
        self._model, self.outputs = model, list[Any]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _prefill(self, *args: Any, **kwargs: Any) -> Any:
        return self.outputs.pop() if self.outputs else self._model._prefill(*args, **kwargs)


class _Delivery:
    """Brings each step's tokens, and which rows have ended, to the host without waiting for the work behind them."""

    def __init__(self, ids: Tensor, streamer: Any) -> None:
        self._streamer, self._event = streamer, torch.cuda.Event() if ids.is_cuda else None
        self._tokens = torch.empty(len(ids), dtype=ids.dtype, device="cpu", pin_memory=ids.is_cuda)
        self._ended = torch.empty(len(ids), dtype=torch.bool, device="cpu", pin_memory=ids.is_cuda)

    def send(self, tokens: Tensor, ended: Tensor) -> None:
        if self._streamer is not None:
            self._tokens.copy_(tokens, non_blocking=self._event is not None)
        self._ended.copy_(ended, non_blocking=self._event is not None)
        if self._event is not None:
            self._event.record()

    def receive(self) -> bool:
        """Stream the tokens, and return whether all rows have ended."""
        if self._event is not None:
            self._event.synchronize()
        if self._streamer is not None:
            self._streamer.put(self._tokens.clone())
        return all(self._ended.tolist())


def decode(
    owner: Generation,
    modules: list[nn.Module],
    streamer: Any,
    ids: Tensor,
    rules: dict[str, Any],
    kwargs: dict[str, Any],
) -> Any:
    """Run the prompt as transformers does, and then our steps. `rules` are the other arguments of its loop."""
    model, config, end = owner.model, rules["generation_config"], rules["stopping_criteria"].max_length
    prefilled = _Prefilled(model)
    try:
        step = _run_prompt(owner, prefilled, ids, end, config, kwargs)
    except support.NotCovered as reason:
        step = None
        owner.stand_down(reason)
    if step is None:
        return type(model)._sample(prefilled, ids, **rules, streamer=streamer, **kwargs)

    name, target = step.cache_name, kwargs[step.cache_name]
    returns_cache = config.return_dict_in_generate or getattr(target, "_is_user_defined", False)
    logits, longest = prefilled.outputs.pop().logits[:, -1:].clone(), step.length + max(end - ids.shape[1] - 1, 1)
    if (decoder := owner.decoder) is None or decoder.layout != layout_of(step):
        decoder = owner.decoder = Decoder(owner, step, longest)
    decoder.begin(step, longest, modules, keeps_source=returns_cache and step.cache is target)
    # transformers 5.17 switches a mixture of experts to other matmuls for its steps.
    with torch.cuda.device_of(ids), getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)():
        sequences, records = _tokens(decoder, ids, logits, streamer, end, **rules)
    if returns_cache:
        decoder.write_to(target, step.length + sequences.shape[1] - ids.shape[1] - 1)
    if streamer is not None:
        streamer.end()
    if config.return_dict_in_generate:
        return GenerateDecoderOnlyOutput(sequences=sequences, **records, **{name: target})
    return sequences


def _run_prompt(
    owner: Generation, prefilled: _Prefilled, ids: Tensor, end: int | None, config: Any, kwargs: dict[str, Any]
) -> support.Step:
    """Return the first step's inputs, and leave the prompt's outputs in `prefilled`, or raise `NotCovered`."""
    if end is None:
        raise support.NotCovered("the call sets no maximum length")
    model, name = owner.model, support.check_cache(kwargs)
    is_static = isinstance(kwargs[name], transformers.StaticCache)
    if is_static:  # the prompt's code would depend on this cache's size
        kwargs = kwargs | {name: transformers.DynamicCache(config=model.config.get_text_config(decoder=True))}
    rows, length = (ids if kwargs.get("inputs_embeds") is None else kwargs["inputs_embeds"]).shape[:2]
    if (decoder := owner.decoder) is not None and not decoder.suits(rows, length, end):
        decoder = owner.decoder = None  # before the prompt needs the memory
    with owner.calls.varying(rows, length):
        prefilled.outputs.append(model._prefill(ids, config, kwargs))
    try:
        return support.first_step(model, prefilled.outputs[0], ids, kwargs, name, end - ids.shape[1])
    except support.NotCovered:
        if is_static:  # transformers' loop must fill its own cache
            prefilled.outputs.clear()
        raise


def _tokens(
    decoder: Decoder,
    ids: Tensor,
    logits: Tensor,
    streamer: Any,
    end: int,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
) -> tuple[Tensor, dict[str, tuple[Tensor, ...]]]:
    """Return the sequences, and the scores and logits that were asked for.

    The next step is replayed before the host looks at a token, so the GPU always has work. That wastes one step if
    all rows end early, and nothing else: no further token is chosen, and no processor or criterion sees one.
    """
    config = generation_config
    wanted = [name for name in ("scores", "logits") if getattr(config, f"output_{name}")]
    records: dict[str, tuple[Tensor, ...]] = dict.fromkeys(wanted if config.return_dict_in_generate else (), ())
    sampler = Sampler(logits_processor, config.do_sample, "scores" in records, logits[:, -1].float())
    pads = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
    padding = config._pad_token_tensor.to(ids.device) if pads else None
    ended, delivery = torch.zeros(len(ids), dtype=torch.bool, device=ids.device), _Delivery(ids, streamer)
    while True:
        found = {"logits": logits[:, -1].to(torch.float32, copy=True)}
        tokens, found["scores"] = sampler(ids, found["logits"])
        records = {name: (*earlier, found[name]) for name, earlier in records.items()}
        tokens = tokens if padding is None else torch.where(ended, padding, tokens)
        ids = torch.cat([ids, tokens[:, None]], dim=-1)
        for criterion in stopping_criteria:
            ended = ended | criterion(ids, records.get("scores"))
        delivery.send(tokens, ended)
        is_last = ids.shape[1] >= end
        runs_ahead = decoder.is_replaying and not is_last
        if runs_ahead:
            logits = decoder.step(tokens)
        if delivery.receive() or is_last:
            return ids, records
        if not runs_ahead:
            logits = decoder.step(tokens)
