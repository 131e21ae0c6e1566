"""What quantizing cost a model, from its outputs on one batch before and after."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from fp8pass.cli.models import Loaded


def measure(loaded: Loaded, inputs: dict[str, Tensor], before: Tensor, after: Tensor) -> dict[str, float]:
    """Return a language model's KL divergence and perplexities, or the relative error of any other model's output."""
    model, (before, after) = loaded.model, (before.float(), after.float())
    if not (hasattr(model, "can_generate") and model.can_generate() and before.dim() == 3 and before.shape[1] > 1):
        return {"output_error": float((after - before).norm() / before.norm())}
    want, got = before.log_softmax(-1), after.log_softmax(-1)
    found = {"kl": float((want.exp() * (want - got)).nansum(-1).mean())}
    ids = inputs.get("input_ids")
    if ids is not None and ids.shape == got.shape[:2] and not model.config.is_encoder_decoder:
        for name, values in {"perplexity_before": want, "perplexity_after": got}.items():
            found[name] = float(F.nll_loss(values[:, :-1].mT, ids[:, 1:].to(values.device)).exp())
    return found


def in_words(loss: dict[str, float], where: str) -> str:
    if "kl" not in loss:
        return f"On {where}, the model's output changes by {loss['output_error']:.1%}."
    perplexity = ", and perplexity goes from {perplexity_before:.2f} to {perplexity_after:.2f}" * (len(loss) > 1)
    return f"On {where}, the KL divergence from the original is {loss['kl']:.4f}{perplexity.format(**loss)}."
