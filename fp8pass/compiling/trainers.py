"""What `compile_` covers of a transformers Trainer, from which TRL's trainers derive.

A `target` is what `compile_` was given, which is a trainer or a module.
"""

from __future__ import annotations

import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from fp8pass._torch import inductor
from fp8pass.backend import Fp8Backend
from fp8pass.compiling import trainer_loop, trl_head
from fp8pass.layers.structure import unwrapped

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]

_TRAINER_METHODS = {"compute_loss", "training_step", "prediction_step", "train"}
# The backends that have dealt with each trainer.
_backends: weakref.WeakKeyDictionary[object, weakref.WeakSet[Fp8Backend]] = weakref.WeakKeyDictionary()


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
    """Finish `compile_` once the models' calls are installed: replace TRL's head, and compile the trainer's losses."""
    if not _is_trainer(target):
        trl_head.install_(unwrapped(target), backend, None)
        return
    _adopt_(target, models_of(target), backend)
    for name in ("compute_loss_func", "label_smoother"):
        if callable(loss := getattr(target, name)):  # some of TRL's trainers store a string here, as a flag
            setattr(target, name, _CompiledLoss(getattr(loss, "uncompiled", loss), compiler))


def notice_trainer_(model: nn.Module, backend: Fp8Backend) -> Any:
    """Deal with a trainer that `compile_` was not given. This runs at the start of each outermost call into a model.

    A trainer that compares the model with a reference is stopped, since the difference between their roundings would
    be taken for a change of policy. Any other trainer gets our head. Return the trainer that is running, if any.
    """
    trainer = _running_trainer()
    if trainer is None or backend in _backends.get(trainer, ()):
        return trainer
    compared = [each for each in (trainer.model, getattr(trainer, "ref_model", None)) if isinstance(each, nn.Module)]
    if _has_reference(trainer) and any(model in each.modules() for each in compared):
        precomputes = getattr(trainer.args, "precompute_ref_log_probs", False)
        raise RuntimeError(
            f"{type(trainer).__name__} compares its policy with a reference, but compile_ was given only a model, so "
            "the two would round differently and the loss would be wrong; build the trainer"
            f"{' with precompute_ref_log_probs=False' if precomputes else ''}, then call fp8pass.compile_(trainer)"
        )
    _adopt_(trainer, [model], backend)
    return trainer


def losses_of(trainer: Any) -> list[Any]:
    """Return the functions of a trainer that get the model's outputs, and so may read any position of them."""
    if trainer is None:
        return []
    given = [getattr(trainer.compute_loss_func, "uncompiled", trainer.compute_loss_func)]
    return [trainer.compute_loss, trainer.training_step, *filter(callable, given)]


def _running_trainer() -> Any:
    """Return the innermost trainer on this thread's stack, or None. A model holds no reference to its trainer."""
    frame = inspect.currentframe() if "transformers.trainer" in sys.modules else None
    while frame is not None:
        code = frame.f_code
        is_method = code.co_name in _TRAINER_METHODS and code.co_varnames[:1] == ("self",)
        if is_method and _is_trainer(owner := frame.f_locals.get("self")):
            return owner
        frame = frame.f_back
    return None


def _has_reference(trainer: Any) -> bool:
    """Without a separate model, the reference is precomputed or is the policy less its adapters, unless beta is 0."""
    return hasattr(trainer, "ref_model") and (trainer.ref_model is not None or getattr(trainer, "beta", None) != 0)


def _adopt_(trainer: Any, models: list[nn.Module], backend: Fp8Backend) -> None:
    _backends.setdefault(trainer, weakref.WeakSet()).add(backend)
    trainer_loop.overlap_bookkeeping_(trainer)
    for model in models:
        trl_head.install_(model, backend, trainer.accelerator.autocast)
    covered = {module for model in models for module in model.modules()}
    for name, model in _held_models(trainer):
        if covered.isdisjoint(model.modules()) and any(True for _ in model.parameters()):
            kind = type(unwrapped(model)).__name__
            backend.coverage.note(f"trainer.{name} ({kind}) was left alone; it takes a compile_ call of its own.")


def _held_models(trainer: object) -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules in a trainer's attributes, and in its lists and dicts, where teachers and rewards are kept."""
    for name, value in vars(trainer).items():
        entries = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        named = itertools.chain([(name, value)], ((f"{name}[{key!r}]", entry) for key, entry in entries))
        yield from ((label, entry) for label, entry in named if isinstance(entry, nn.Module))


class _CompiledLoss:
    def __init__(self, loss: Callable[..., Any], compiler: Compiler) -> None:
        self.uncompiled, self._compiled = loss, compiler(loss)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)
