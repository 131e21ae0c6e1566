"""Choose each row's next token with the call's own logits processors, of which the commonest get cheaper equivalents.

This runs outside the graph, so any processor works, and a seed draws the numbers that it draws in transformers' loop.
The host launches it while the GPU is still busy with the step before.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

Processor = Callable[[Tensor, Tensor], Tensor]


def _ban_until(length: int, tokens: Tensor, like: Tensor) -> Processor:
    """Stand for a minimum length with one kernel for each token, rather than five."""
    banned = torch.isin(torch.arange(like.shape[-1], device=like.device), tokens.to(like.device))
    lowest = like.new_full((), -torch.inf)
    return lambda ids, scores: torch.where(banned, lowest, scores) if ids.shape[-1] < length else scores


def _cheaper(processor: Any, like: Tensor) -> Processor:
    if type(processor) is transformers.MinLengthLogitsProcessor:
        return _ban_until(processor.min_length, processor.eos_token_id, like)
    if type(processor) is transformers.MinNewTokensLengthLogitsProcessor:
        return _ban_until(processor.prompt_length_to_skip + processor.min_new_tokens, processor.eos_token_id, like)
    return processor


def _pop(processors: list[Any], kind: type[Any]) -> Any:
    fits = processors and type(processors[-1]) is kind and processors[-1].filter_value == -torch.inf
    return processors.pop() if fits else None


def nucleus_weights(scores: Tensor, top_k: int | None, top_p: float, least: int) -> Tensor:
    """Return unnormalized probabilities after top-k and then top-p, which keeps at least `least` tokens.

    One sort serves both, and also gives the largest score. transformers runs a top-k, a sort and two softmaxes, and a
    softmax over a whole vocabulary uses only one of the GPU's processors for each row.
    """
    ordered, places = scores.sort()
    weights = (ordered - ordered[:, -1:]).exp_()
    if top_k is not None and top_k < scores.shape[-1]:
        weights.masked_fill_(ordered < ordered[:, -top_k, None], 0)
    sums = weights.cumsum(-1)
    weights[:, :-least].masked_fill_(sums[:, :-least] <= sums[:, -1:] * (1 - top_p), 0)
    return torch.empty_like(weights).scatter_(1, places, weights)


class Sampler:
    def __init__(self, processors: Sequence[Any], samples: bool, returns_scores: bool, like: Tensor) -> None:
        """`like` is a tensor of logits in fp32."""
        rest, self._samples = list(processors), samples
        self._top_p = _pop(rest, transformers.TopPLogitsWarper) if samples and not returns_scores else None
        self._top_k = self._top_p and _pop(rest, transformers.TopKLogitsWarper)
        self._processors = [_cheaper(processor, like) for processor in rest]

    def __call__(self, ids: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return the tokens and the processed scores, which are complete only if they are to be returned."""
        for processor in self._processors:
            scores = processor(ids, scores)
        if not self._samples:
            return scores.argmax(-1), scores
        if (top_p := self._top_p) is None:
            weights = scores.softmax(-1)
        else:
            weights = nucleus_weights(scores, self._top_k and self._top_k.top_k, top_p.top_p, top_p.min_tokens_to_keep)
        return torch.multinomial(weights, 1)[:, 0], scores
