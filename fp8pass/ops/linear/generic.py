"""Forward and backward of a linear whose matmuls each quantize both operands afresh: int8, blocks and simulations."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8pass.kernels import reference
from fp8pass.ops.autograd import backward_recipe
from fp8pass.ops.matmul.dispatch import multiply
from fp8pass.ops.quantize import quantize_matrix
from fp8pass.recipes import Recipe

# Whether each operand is transposed, so that the matmul sums along its rows.
_TRANSPOSED = {"forward": (False, False), "grad_input": (False, True), "grad_weight": (True, True)}


def _matmul(recipe: Recipe, role: str, a: Tensor, b: Tensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    spec, along_rows = getattr(recipe, role), recipe.along_rows()[role]
    if spec is not None and spec.simulated:
        a, b = a if spec.lhs is None else reference.simulate(a, spec.lhs), reference.simulate(b, spec.rhs)
    a, b = (operand.t() if flip else operand for operand, flip in zip((a, b), _TRANSPOSED[role], strict=True))
    if along_rows is None or along_rows.simulated:
        return F.linear(a.to(dtype), b.to(dtype), None if bias is None else bias.to(dtype))
    rhs = quantize_matrix(b, along_rows.rhs)
    return multiply(a, rhs._replace(data=reference.pack(rhs.data, along_rows.rhs.format)), along_rows, dtype, bias)


class GenericLinear(torch.autograd.Function):
    """Takes a 2-D input. No scale passes from the forward to the backward, so either may be recomputed."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.recipe, ctx.dtype, ctx.x_dtype, ctx.bias_dtype = recipe, dtype, x.dtype, getattr(bias, "dtype", None)
        ctx.save_for_backward(x if ctx.needs_input_grad[3] else None, weight)
        # Autograd forbids changing a view in place if a custom function made it, and some kernels return one.
        return _matmul(recipe, "forward", x, weight, dtype, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (_, _, needs_input, needs_weight, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad
        recipe = backward_recipe(ctx.recipe)
        with torch.autocast(grad.device.type, enabled=False):
            return (
                None,
                None,
                _matmul(recipe, "grad_input", grad, weight, ctx.dtype).to(ctx.x_dtype) if needs_input else None,
                _matmul(recipe, "grad_weight", grad, x, ctx.dtype).to(weight.dtype) if needs_weight else None,
                grad.sum(0, dtype=torch.float32).to(ctx.bias_dtype) if needs_bias else None,
            )
