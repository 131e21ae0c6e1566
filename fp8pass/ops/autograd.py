"""Second derivatives of our autograd functions: they are right, or they raise."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fp8pass.recipes import Recipe


def backward_recipe(recipe: Recipe) -> Recipe:
    """Return the recipe for the backward that is running.

    Under `create_graph=True` the gradients will be differentiated in turn, and a quantize has no derivative. Both
    matmuls then keep the model's precision, so that autograd can record them.
    """
    return replace(recipe, grad_input=None, grad_weight=None) if torch.is_grad_enabled() else recipe


class _Refusal(torch.autograd.Function):
    """Passes a gradient on, as if it were computed from `sources`, and raises if it is differentiated."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        raise RuntimeError(
            "a second derivative goes through an fp8pass op that has none; leave the layer out with exclude="
        )


class _Unpacked:
    """A context whose saved tensors are read once, as a checkpoint demands."""

    def __init__(self, ctx: Any) -> None:
        self._ctx, self.saved_tensors = ctx, ctx.saved_tensors

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)


def first_order_only(backward: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    """Decorate a `backward` that autograd cannot record, so that differentiating its results raises.

    torch's `once_differentiable` ties its error to nothing, so `torch.autograd.grad` skips it and returns a result
    with terms missing. Here it is tied to the incoming gradients and the saved tensors. The forward must therefore
    save every input on which its gradients depend.
    """

    @functools.wraps(backward)
    def checked(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        if not torch.is_grad_enabled():
            return backward(ctx, *grads)
        ctx = _Unpacked(ctx)
        sources = [tensor for tensor in (*grads, *ctx.saved_tensors) if tensor is not None and tensor.requires_grad]
        with torch.no_grad():
            results = backward(ctx, *grads)
        return tuple(None if result is None else _Refusal.apply(result, *sources) for result in results)

    return checked
