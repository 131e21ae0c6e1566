"""Let a Trainer do its bookkeeping between micro-batches while the GPU is still busy with the backward.

After each backward, a Trainer asks whether the loss is finite, which waits for the GPU. Only then does it walk all the
model's modules, to count its parameters and to set the training mode. With LoRA on an 8B model those walks leave the
GPU idle for 15 to 30 ms. But the loss was known before the backward began, so the question needs no wait.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fp8pass._torch.tensors import as_plain_tensors, version_of


class _CopiedLoss(Tensor):
    """A loss that is also on its way to the host. `isnan` and `isinf` read it there, and all else is as usual."""

    on_host: Tensor
    arrival: torch.cuda.Event
    version: int | None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with as_plain_tensors():
            if func in (torch.isnan, torch.isinf) and not kwargs and version_of(args[0]) == args[0].version:
                args[0].arrival.synchronize()
                return func(args[0].on_host)
            return func(*args, **(kwargs or {}))


def _copied(loss: Tensor) -> _CopiedLoss:
    copied = loss.detach().as_subclass(_CopiedLoss)
    copied.on_host, copied.version = loss.detach().to("cpu", non_blocking=True), version_of(loss)
    copied.arrival = torch.cuda.current_stream(loss.device).record_event()
    return copied


def _is_on_gpu(loss: object) -> bool:
    return type(loss) is Tensor and loss.is_cuda and loss.dim() == 0


def _without_wait(trainer: Any, training_step: Callable[..., Any]) -> Callable[..., Any]:
    accelerator, backward, latest = trainer.accelerator, trainer.accelerator.backward, list[_CopiedLoss]()

    @functools.wraps(backward)
    def copy_and_backward(loss: Any, **options: Any) -> Any:
        latest[:] = [_copied(loss)] if _is_on_gpu(loss) else []
        return backward(loss, **options)

    @functools.wraps(training_step)
    def step(*args: Any, **kwargs: Any) -> Any:
        loss = training_step(*args, **kwargs)
        copied = latest.pop() if latest else None
        is_same = copied is not None and _is_on_gpu(loss) and loss.data_ptr() == copied.data_ptr()
        return copied if is_same and not loss.requires_grad else loss

    accelerator.backward = copy_and_backward
    return step


def _counting_once_a_step(trainer: Any, count: Callable[[Mapping[str, Any]], int]) -> Callable[..., int]:
    """Trainer's count of floating-point operations is the tokens times a number that it takes a walk to find."""
    per_token: dict[int, int] = {}  # by optimizer step, since a callback may add adapters between two

    @functools.wraps(count)
    def floating_point_ops(inputs: Mapping[str, Any]) -> int:
        name, step = getattr(trainer.model, "main_input_name", "input_ids"), trainer.state.global_step
        tokens = inputs.get(name) if isinstance(inputs, Mapping) else None  # GRPO's batch is a list of prompts
        if not isinstance(tokens, Tensor) or not tokens.numel():
            return count(inputs)
        if step not in per_token:
            per_token.clear()
            per_token[step] = count(inputs) // tokens.numel()
        return per_token[step] * tokens.numel()

    return floating_point_ops


def overlap_bookkeeping_(trainer: Any) -> None:
    """Wrap two methods of this one trainer, and its accelerator's `backward`, unless they are wrapped already."""
    if "training_step" not in vars(trainer):
        trainer.training_step = _without_wait(trainer, trainer.training_step)
    own = sys.modules["transformers.trainer"].Trainer.floating_point_ops
    if getattr(trainer.floating_point_ops, "__func__", None) is own:
        trainer.floating_point_ops = _counting_once_a_step(trainer, trainer.floating_point_ops)
