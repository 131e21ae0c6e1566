"""What `compile_` covers of a transformers Trainer, from which TRL's trainers derive.

Each public function takes the `target` that `compile_` was given, which is a trainer or a module.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from fp8pass._torch import inductor
from fp8pass.backend import Fp8Backend
from fp8pass.layers.structure import unwrapped

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


def _is_trainer(target: object) -> bool:
    """Someone who holds a Trainer has imported its module, so this never imports transformers."""
    module = sys.modules.get("transformers.trainer")
    return module is not None and isinstance(target, module.Trainer)


def models_of(target: Any) -> list[nn.Module]:
    """Return the models to compile: the module itself, or a trainer's model and then its reference model."""
    if isinstance(target, nn.Module):
        return [unwrapped(target)]
    if not _is_trainer(target):
        raise TypeError(
            f"compile_ takes an nn.Module or a transformers Trainer, not a {type(target).__name__}; "
            "for a function, use fp8_backend"
        )
    if target.model_init is not None:
        raise ValueError(
            "this trainer has a model_init, so train() would replace the compiled model; "
            "call fp8pass.compile_ on the model inside model_init instead"
        )
    if getattr(target.args, "precompute_ref_log_probs", False):
        raise ValueError(
            "with precompute_ref_log_probs=True the reference's log-probabilities are computed without FP8, "
            "and would be compared with an FP8 policy's; set it to False"
        )
    return [unwrapped(model) for model in (target.model, getattr(target, "ref_model", None)) if model is not None]


def inductor_settings(target: object) -> dict[str, Any]:
    """Return the Inductor settings that the target needs, which the user's own override.

    DPO and GRPO compare a forward that has gradients with one that has none. Inductor fuses the two differently, and
    FP8 turns a difference in the last bit into one of 6%, so both must round where eager code would.
    """
    return {inductor.EMULATE_CASTS: True} if _is_trainer(target) and hasattr(target, "ref_model") else {}


def cover_(target: Any, backend: Fp8Backend, compiler: Compiler) -> None:
    """Finish `compile_` once the models' calls are installed: compile the losses that lie outside the model."""
    if not _is_trainer(target):
        return
    for name in ("compute_loss_func", "label_smoother"):
        if callable(loss := getattr(target, name)):  # some of TRL's trainers store a string here, as a flag
            setattr(target, name, _CompiledLoss(getattr(loss, "uncompiled", loss), compiler))


class _CompiledLoss:
    def __init__(self, loss: Callable[..., Any], compiler: Compiler) -> None:
        self.uncompiled, self._compiled = loss, compiler(loss)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)
