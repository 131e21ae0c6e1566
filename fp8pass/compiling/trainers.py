"""What `compile_` covers of a transformers Trainer, from which TRL's trainers derive."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch import nn


def is_trainer(target: object) -> bool:
    """Someone who holds a Trainer has imported its module, so this never imports transformers."""
    module = sys.modules.get("transformers.trainer")
    return module is not None and isinstance(target, module.Trainer)


def models_of(trainer: Any) -> list[nn.Module]:
    """The model that is trained and its reference, which must run in one precision. Reward models are left alone."""
    if trainer.model_init is not None:
        raise ValueError(
            "this trainer has a model_init, so train() would replace the compiled model; "
            "call fp8pass.compile_ on the model inside model_init instead"
        )
    if getattr(trainer.args, "precompute_ref_log_probs", False):
        raise ValueError(
            "with precompute_ref_log_probs=True the reference's log-probabilities are computed without FP8, "
            "and would be compared with an FP8 policy's; set it to False"
        )
    return [model for model in (trainer.model, getattr(trainer, "ref_model", None)) if model is not None]


def compares_forwards(trainer: Any) -> bool:
    """Whether the loss compares a forward with gradients to one without, as those of DPO and GRPO do."""
    return hasattr(trainer, "ref_model")


def ignores_logits(trainer: Any) -> bool:
    """Whether a language model is trained by the Trainer's own step, which reads only the loss that it returns."""
    base = sys.modules["transformers.trainer"].Trainer
    steps = (getattr(getattr(trainer, name), "__func__", None) for name in ("compute_loss", "training_step"))
    own_step = tuple(steps) == (base.compute_loss, base.training_step)
    own_loss = trainer.compute_loss_func is None and trainer.label_smoother is None
    return own_step and own_loss and hasattr(trainer.model, "generate")


def compile_losses_(trainer: Any, compiler: Callable[..., Any]) -> None:
    """Compile the losses that a trainer computes from logits, outside its model."""
    for name in ("compute_loss_func", "label_smoother"):
        if (loss := getattr(trainer, name)) is not None:
            setattr(trainer, name, _CompiledLoss(getattr(loss, "uncompiled", loss), compiler))


class _CompiledLoss:
    def __init__(self, loss: Callable[..., Any], compiler: Callable[..., Any]) -> None:
        self.uncompiled, self._compiled = loss, compiler(loss)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)
