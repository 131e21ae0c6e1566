"""Multiply two quantized operands. This is the one place that knows the hardware's limits."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from fp8pass._torch.tensors import current_value, outside_tracing, scaled_mm
from fp8pass.kernels import _triton
from fp8pass.ops.block_matmul import why_no_block_matmul
from fp8pass.ops.library import LIBRARY
from fp8pass.ops.quantize import Quantized
from fp8pass.recipes import Recipe
from fp8pass.report import first_line

MODEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
OLDEST_CAPABILITY = (8, 9)


@functools.cache
def _probe(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a row-wise matmul with this output dtype fails here, if it does. Support varies with card and build."""
    try:
        with outside_tracing():
            data = torch.ones(32, 32, device=device).to(torch.float8_e4m3fn)
            scale = torch.full((32, 1), 0.5, device=device)
            result = scaled_mm(data, data.t(), scale, scale.view(1, 32), None, dtype, True)
            return None if bool((result == 8).all()) else "it returns wrong values"
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        return first_line(error)


def _why_not_triton(device: torch.device, oldest: tuple[int, int], subject: str) -> str | None:
    if device.type != "cuda":
        return f"{subject} does not run on {device.type} devices"
    name, (major, minor) = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    if (major, minor) < oldest:
        return f"{name} has compute capability {major}.{minor}, and {subject} needs {oldest[0]}.{oldest[1]} or newer"
    return None if _triton.AVAILABLE else f"Triton is not installed, and {subject} on {name} needs it"


@functools.cache
def why_unsupported(device: torch.device) -> str | None:
    """Why FP8 matmuls cannot run on a device, if they cannot."""
    if device.type == "cpu":
        return None
    if reason := _why_not_triton(device, OLDEST_CAPABILITY, "FP8"):
        return reason
    name, failure = torch.cuda.get_device_name(device), _probe(device, torch.bfloat16)
    return failure and f"the row-wise FP8 matmul of torch {torch.__version__} fails on {name} ({failure})"


@functools.cache
def why_no_kernels(device: torch.device) -> str | None:
    """Why the int8 and weight-only kernels cannot run on a device, if they cannot."""
    return None if device.type == "cpu" else _why_not_triton(device, (8, 0), "the quantized matmul")


def why_not_on(device: torch.device, recipe: Recipe) -> str | None:
    """Why a recipe's matmuls cannot run on a device, if they cannot."""
    kernels = {step.kernel for step in (recipe.steps if recipe.reuses_rows else recipe.along_rows().values()) if step}
    if recipe.needs_fp8:
        return why_unsupported(device) or (why_no_block_matmul(device) if "fp8_block" in kernels else None)
    return None if all(step.simulated for step in recipe.steps) else why_no_kernels(device)


def device_notice(device: torch.device, recipe: Recipe) -> str | None:
    """What a user should hear, once, about running selected layers on a device."""
    if recipe.simulated:
        return None
    if device.type == "cpu":
        return "FP8 is emulated on the CPU: the numerics are the GPU's, but there is no speed-up"
    reason = why_not_on(device, recipe)
    return reason and f"{reason}, so the selected layers keep the model's precision"


def _rescale(product: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    result = product * a_scale * b_scale
    return (result if bias is None else result + bias).to(dtype)


# The GPU kernel's epilogue, for the CPU, where torch 2.11 has no row scales. As an op of its own it gives the passes
# after autograd the same graph on both devices.
LIBRARY.define("rescale(Tensor product, Tensor a_scale, Tensor b_scale, Tensor? bias, ScalarType dtype) -> Tensor")
LIBRARY.impl("rescale", _rescale, "CPU")
torch.library.register_fake("fp8pass::rescale", _rescale, lib=LIBRARY)
RESCALE = torch.ops.fp8pass.rescale.default


def matmul(
    a: Quantized, b: Quantized, dtype: torch.dtype, fast: bool, bias: Tensor | None = None, scale_after: bool = False
) -> Tensor:
    """a @ b.T + bias, for row-major operands whose shared width and b's height are multiples of 16.

    `scale_after` multiplies with unit scales and leaves the real ones to the next kernel.
    """
    a_scale, b_scale, device = a.scale, b.scale.t(), a.data.device
    # torch cannot trace row scales either when the number of rows depends on the data, as an MoE expert's does.
    if device.type == "cpu" or scale_after or current_value(a.data.shape[0]) is None:
        one = a_scale.new_ones(())
        product = scaled_mm(a.data, b.data.t(), one, one, None, torch.float32, fast and device.type != "cpu")
        return (RESCALE if device.type == "cpu" else _rescale)(product, a_scale, b_scale, bias, dtype)
    native = dtype
    if a_scale.dim() or b_scale.dim():  # row scales on one side need them on the other
        a_scale = a_scale.expand(a.data.shape[0], 1).contiguous()
        b_scale = b_scale.expand(1, b.data.shape[0]).contiguous()
        native = torch.bfloat16 if _probe(device, dtype) else dtype
    if bias is not None and native == dtype == torch.bfloat16:  # the only bias that every build takes
        return scaled_mm(a.data, b.data.t(), a_scale, b_scale, bias.to(dtype).contiguous(), dtype, fast)
    result = scaled_mm(a.data, b.data.t(), a_scale, b_scale, None, native, fast)
    return (result if bias is None else result + bias).to(dtype)
