"""Forward and backward of a stack of experts, each a linear layer on its own run of the input's rows."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from fp8pass._torch.tensors import grouped_mm, outside_tracing, statically_known_true
from fp8pass.formats import Matmul
from fp8pass.kernels._scaling import cast_reference
from fp8pass.kernels.transpose_cast import ALIGNMENT
from fp8pass.ops import support
from fp8pass.ops.autograd import backward_recipe
from fp8pass.ops.experts.grouped_matmul import MOST_EXPERTS, PLAN_GROUPS, TRANSPOSE_GROUPS
from fp8pass.ops.library import LIBRARY, decode_recipe
from fp8pass.ops.matmul.dispatch import matmul
from fp8pass.ops.quantize import Quantized, quantize, transpose
from fp8pass.recipes import ROW, ROWWISE_FP8_WGRAD, TENSOR, Recipe
from fp8pass.report import first_line


def _stored_by_rows(stack: Tensor) -> bool:
    """A stack is (experts, in, out), which is usually a view of (experts, out, in)."""
    return statically_known_true(stack.stride(1) == 1)


def forward(x: Tensor, stack: Tensor, offsets: Tensor, step: Matmul) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and the scales of the tokens and of each expert's output channels."""
    experts, inputs, outputs = map(int, stack.shape)
    x_q, w_q = quantize([x], ROW), quantize([stack.mT.contiguous().view(experts * outputs, inputs)], ROW)
    data, scale = w_q.data.view(experts, outputs, inputs), w_q.scale.view(experts, outputs)
    return matmul(x_q, Quantized(data, scale), step, torch.bfloat16, offsets=offsets), x_q.scale, scale


def grad_input(g: Quantized, stack: Tensor, scale: Tensor, offsets: Tensor, step: Matmul) -> Tensor:
    """The weights are cast again, with one scale for each expert, so that no FP8 copy of them is kept."""
    experts, inputs, outputs = map(int, stack.shape)
    common = scale.amax(1, keepdim=True)
    if _stored_by_rows(stack):
        factor = common.reciprocal().expand(experts, outputs).reshape(-1, 1)
        data = transpose([stack.mT.reshape(experts * outputs, inputs)], factor, TENSOR)
        data = data.view(inputs, experts, outputs).transpose(0, 1)
    else:
        data = cast_reference(stack.float() * common.reciprocal()[:, None], g.data.dtype).contiguous()
    column = common.expand(experts, inputs).contiguous()
    return matmul(g, Quantized(data, column), step, torch.bfloat16, offsets=offsets)


def grad_weight(g: Quantized, x: Tensor, x_scale: Tensor, offsets: Tensor, step: Matmul, like: Tensor) -> Tensor:
    """X.T @ G for each expert, from G's FP8 rows and X's row scales, laid out like the stack `like`."""
    _, inputs, outputs = map(int, like.shape)
    g_factor, x_factor, first, second, spans, ends = PLAN_GROUPS(g.scale, x_scale, offsets, outputs, inputs)
    g_t = Quantized(TRANSPOSE_GROUPS(g.data, g_factor, spans), first)
    x_t = Quantized(TRANSPOSE_GROUPS(x.contiguous(), x_factor, spans), second)
    if _stored_by_rows(like):
        return matmul(g_t, x_t, step, torch.bfloat16, offsets=ends).mT
    return matmul(x_t, g_t, step, torch.bfloat16, offsets=ends)


class _ExpertLinears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: Recipe, x: Tensor, stack: Tensor, offsets: Tensor) -> Tensor:
        result, x_scale, scale = forward(x, stack, offsets, recipe.forward)
        ctx.recipe = recipe
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, x_scale, stack, scale, offsets)
        return result.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, x_scale, stack, scale, offsets), (_, needs_input, needs_weight, _) = ctx.saved_tensors, ctx.needs_input_grad
        quantized = functools.cache(lambda: quantize([grad], ROW))
        narrowed = functools.cache(lambda: grad.bfloat16().contiguous())  # compiled grouped matmuls take only bf16
        recipe, d_input, d_stack = backward_recipe(ctx.recipe), None, None
        with torch.autocast(grad.device.type, enabled=False):
            if needs_input and (step := recipe.grad_input):
                d_input = grad_input(quantized(), stack, scale, offsets, step)
            elif needs_input:
                d_input = grouped_mm(narrowed(), stack.mT.bfloat16(), offsets)
            if needs_weight and (step := recipe.grad_weight):
                d_stack = grad_weight(quantized(), x, x_scale, offsets, step, stack)
            elif needs_weight and _stored_by_rows(stack):
                d_stack = grouped_mm(narrowed().t(), x.bfloat16(), offsets).mT
            elif needs_weight:
                d_stack = grouped_mm(x.bfloat16().t(), narrowed(), offsets)
        return None, *(None if found is None else found.to(grad.dtype) for found in (d_input, d_stack)), None


def _sample(device: torch.device | str) -> list[Tensor]:
    """All three matmuls, with an empty expert, uneven ones, unlike scales and rows that no expert takes."""
    generator, recipe = torch.Generator().manual_seed(0), ROWWISE_FP8_WGRAD
    assert recipe.grad_input and recipe.grad_weight

    def draw(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator, device="cpu")
        return (values * 2 ** torch.randint(4, (*shape[:-1], 1), generator=generator, device="cpu")).bfloat16()

    x, grad = draw(200, 48).to(device), draw(200, 80).to(device)
    stack = torch.stack([draw(80, 48) * 4**expert for expert in range(4)]).to(device).mT
    offsets = torch.tensor([3, 3, 150, 191], dtype=torch.int32, device=device)
    (result, x_scale, scale), g = forward(x, stack, offsets, recipe.forward), quantize([grad], ROW)
    d_input = grad_input(g, stack, scale, offsets, recipe.grad_input)
    return [result[:191], d_input[:191], grad_weight(g, x, x_scale, offsets, recipe.grad_weight, stack)]


@functools.cache
def probe(device: torch.device) -> str | None:
    """How the kernels fail on a device, if they do, judged against the CPU's values."""
    try:
        with outside_tracing(), torch.autocast(device.type, enabled=False):
            for got, want in zip(_sample(device), _sample("cpu"), strict=True):
                error = (got.cpu().float() - want.float()).norm(dim=-1)
                if not bool((error <= 0.03 * want.float().norm(dim=-1)).all()):
                    return "it returns wrong values"
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Triton's errors have no other base
        return first_line(failure)
    return None


def why_no_experts(device: support.Device) -> str | None:
    if device.why_no_grouped_matmul or device.local is None:
        return device.why_no_grouped_matmul
    return device.failure("grouped", probe(device.local))


def why_not_grouped(stack: Tensor, recipe: Recipe, device: support.Device | None = None) -> str | None:
    """Why a stack of experts cannot run under a recipe, if it cannot. `device` may name another card."""
    experts, inputs, outputs = map(int, stack.shape)
    casts = [(recipe.forward, (ROW, ROW)), (recipe.grad_input, (ROW, TENSOR)), (recipe.grad_weight, (ROW, ROW))]
    if any(step is not None and (step.simulated or (step.lhs, step.rhs) != pair) for step, pair in casts):
        return (
            f"grouped matmuls take only row-wise e4m3, not the recipe {recipe.name!r}; "
            "give the experts 'rowwise_fp8_wgrad' or 'rowwise' in a {regex: recipe} dict"
        )
    if inputs % ALIGNMENT or outputs % ALIGNMENT or not (inputs and outputs):
        return f"its experts are {inputs} x {outputs}, and a grouped FP8 matmul needs multiples of {ALIGNMENT}"
    if not 0 < experts <= MOST_EXPERTS:
        return f"it has {experts} experts, and a grouped FP8 matmul takes from 1 to {MOST_EXPERTS}"
    return why_no_experts(device or support.describe(stack.device))


def _grouped_linear(x: Tensor, stack: Tensor, offsets: Tensor, recipe: str) -> Tensor:
    """`F.grouped_mm(x, stack, offs=offsets)` for a 2-D input and a 3-D stack."""
    decoded = decode_recipe(recipe)
    if statically_known_true(x.shape[0] == 0) or why_not_grouped(stack, decoded):
        return grouped_mm(x, stack, offsets)
    with torch.autocast(x.device.type, enabled=False):
        return _ExpertLinears.apply(decoded, x, stack, offsets.int().contiguous())


def _batched_linear(x: Tensor, stack: Tensor, dtype: torch.dtype, recipe: str) -> Tensor:
    """`torch.bmm(x, stack)`, with its result in `dtype`."""
    if statically_known_true(x.shape[1] == 0) or why_not_grouped(stack, decode_recipe(recipe)):
        return torch.bmm(x.to(dtype), stack.to(dtype))
    offsets = torch.arange(1, stack.shape[0] + 1, device=x.device) * x.shape[1]
    return _grouped_linear(x.flatten(0, 1).to(dtype), stack, offsets, recipe).unflatten(0, x.shape[:2])


LIBRARY.define("grouped_linear(Tensor x, Tensor stack, Tensor offsets, str recipe) -> Tensor")
LIBRARY.impl("grouped_linear", _grouped_linear, "CompositeImplicitAutograd")
GROUPED_LINEAR = torch.ops.fp8pass.grouped_linear.default
LIBRARY.define("batched_linear(Tensor x, Tensor stack, ScalarType dtype, str recipe) -> Tensor")
LIBRARY.impl("batched_linear", _batched_linear, "CompositeImplicitAutograd")
BATCHED_LINEAR = torch.ops.fp8pass.batched_linear.default
