"""Keep a converted head's logits differentiable after they leave the compiled graph.

AOTAutograd gives every differentiable output a gradient, of zeros if none arrives, so returned logits would cost the
two bf16 matmuls that the conversion is meant to save. The graph therefore returns them detached, along with the head's
operands. Outside it they get an autograd node of their own, which autograd visits only if a loss depends on them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8pass.report import warn

_TWICE = (
    "a loss depends on the logits that a converted head returned, so the head's gradients are computed twice, in FP8 "
    "and in the model's precision. They are right, but it is faster to leave the head out with exclude=."
)


class ReturnedLogits(NamedTuple):
    """An output that holds `softcap * tanh(logit_scale * z / softcap)` for the first classes of a head's result z.

    The first four fields are positions among the graph's outputs.
    """

    logits: int
    x: int
    weight: int
    bias: int | None
    transposed: bool  # the weight is (features, classes)
    dtype: torch.dtype  # of the head's matmul
    logit_scale: float
    softcap: float  # 0 for none


class _Reattached(torch.autograd.Function):
    """`held` hides the logits from autograd, which would make a returned input a view that refuses in-place writes."""

    @staticmethod
    def forward(
        ctx: Any, held: list[Tensor], spec: ReturnedLogits, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        logits = held[0].detach()
        ctx.set_materialize_grads(False)
        ctx.spec = spec
        ctx.save_for_backward(x, weight, logits if spec.softcap else None)
        return logits

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        if grad is None:  # DDP sends this through every output when it looks for unused parameters
            return (None,) * 5
        warn(_TWICE)
        spec, (x, weight, logits) = ctx.spec, ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[2:]
        weight = weight.t() if spec.transposed else weight
        if spec.softcap:
            grad = grad * (1 - (logits.float() / spec.softcap) ** 2)
        grad = (grad if spec.logit_scale == 1 else grad * spec.logit_scale).to(spec.dtype).reshape(-1, grad.shape[-1])
        if missing := weight.shape[0] - grad.shape[1]:
            grad = F.pad(grad, (0, missing))
        with torch.autocast(grad.device.type, enabled=False):
            d_x = (grad @ weight.to(spec.dtype)).view(x.shape) if needs_x else None
            d_weight = grad.t() @ x.reshape(-1, x.shape[-1]).to(spec.dtype) if needs_weight else None
        if spec.transposed and d_weight is not None:
            d_weight = d_weight.t()
        return None, None, d_x, d_weight, grad.sum(0, dtype=torch.float32) if needs_bias else None


def reattaching(compiled: Callable[..., Any], returned: Sequence[ReturnedLogits]) -> Callable[..., Any]:
    """Wrap a compiled graph so that its outputs are those that it had before its heads were converted."""
    if not returned:
        return compiled
    count = min(spec.x for spec in returned)  # the operands follow the original outputs

    def run(*args: Any) -> tuple[Any, ...]:
        outputs = list(compiled(*args))
        for spec in returned:
            operands = (outputs[spec.x], outputs[spec.weight], None if spec.bias is None else outputs[spec.bias])
            outputs[spec.logits] = _Reattached.apply([outputs[spec.logits]], spec, *operands)
        return tuple(outputs[:count])

    return run
