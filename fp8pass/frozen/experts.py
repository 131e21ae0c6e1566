"""Run a frozen module of experts as one FP8 op, in place of its own forward.

transformers marks the expert classes whose forward it may swap for another, and describes their layout in attributes.
Those are taken at their word. Llama 4's is known by name. The activation is recognised by trying it.
"""

from __future__ import annotations

import contextlib
import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8pass._torch.modules import own_parameter
from fp8pass._torch.tensors import constant_while_tracing, is_plain, outside_tracing
from fp8pass.frozen.device_maps import has_replaced_forward, is_on_another_gpu
from fp8pass.frozen.tensor import FrozenTensor, refuse_layout
from fp8pass.kernels.experts.gates import Gate, identify, probe_input
from fp8pass.ops import support
from fp8pass.ops.experts.frozen import FROZEN_EXPERTS, why_not_frozen
from fp8pass.ops.experts.routed import choices_from_offsets
from fp8pass.ops.library import source_hash
from fp8pass.recipes import SQUARE, Recipe

STACKS = ("gate_up_proj", "down_proj")
_OURS = "fp8pass.frozen.modules"
_DENSE = "Llama4TextExperts"  # it takes a copy of every token for each expert


class Form(NamedTuple):
    """How a module's experts are laid out and called."""

    experts: int
    width: int
    hidden: int
    gate: Gate
    transposed: bool
    routes: bool  # its forward takes each token's choices and their weights
    biased: bool


def _gate(module: Any, routes: bool, hidden: int) -> Gate | None:
    constants = [value for value in vars(module).values() if isinstance(value, numbers.Real)]
    # An activation with tensors of its own may fail on the probe, or agree with a Gate only until it is trained.
    if any(list(child.parameters()) or list(child.buffers()) for child in module.children()):
        return None
    with outside_tracing(), torch.no_grad(), contextlib.suppress(RuntimeError, ValueError, TypeError):
        h = probe_input(2 * hidden)
        result = module._apply_gate(h.clone()) if routes else module.act_fn(h[:, :hidden]) * h[:, hidden:]
        return identify(h, result, map(float, constants))
    return None


def form_of(module: Any) -> Form | None:
    """Return a module's Form, if it is gated experts of a kind that is known."""
    routes = getattr(module, "has_gate", False) is True and hasattr(module, "is_transposed")
    known = routes or any(kind.__name__ == _DENSE for kind in type(module).__mro__)
    own: Any = next(kind for kind in type(module).__mro__ if "forward" in vars(kind) and kind.__module__ != _OURS)
    swappable = hasattr(own.forward, "__wrapped__") if routes else own.__name__ == _DENSE
    if not known or not swappable or getattr(module, "has_post_expert_norm", False) or has_replaced_forward(module):
        return None
    transposed = not routes or module.is_transposed
    shapes: list[Any] = [getattr(getattr(module, name, None), "shape", ()) for name in STACKS]
    if any(len(shape) != 3 for shape in shapes):
        return None
    (experts, *up), (_, *down) = shapes
    (hidden, width), up = (down, up) if transposed else (down[::-1], up[::-1])
    gate = _gate(module, routes, hidden) if up == [width, 2 * hidden] else None
    return gate and Form(experts, width, hidden, gate, transposed, routes, routes and module.has_bias)


def why_weight_only(form: Form | None, recipe: Recipe) -> str | None:
    """Return why a module's frozen experts are dequantized at each call under a recipe, if they are."""
    if form is None:
        return "its module is not one of transformers' gated experts"
    return why_not_frozen(recipe, form.experts, form.width, form.hidden)


class Call(NamedTuple):
    """What `forward` needs to know of a module. It is flat, since compiled code checks it at every call."""

    experts: int
    width: int
    gate: tuple[float, ...]
    blocked: bool
    routes: bool
    biased: bool
    source: str
    layouts: tuple[str, ...] = ()  # of the two stacks; pickles of earlier releases lack it until they are prepared


def prepare(module: Any) -> Call | None:
    """Return the Call of a module whose two stacks are frozen alike, in a form that the op multiplies."""
    slots = [module.frozen_slots.get(name) for name in STACKS]
    if None in slots or slots[0].recipe != slots[1].recipe or slots[0].recipe.forward.lhs is None:
        return None
    form, recipe = form_of(module), slots[0].recipe
    if form is None or why_weight_only(form, recipe) or any(s.shape.transposed != form.transposed for s in slots):
        return None
    blocked = recipe.forward.rhs == SQUARE
    layouts = tuple(slot.layout for slot in slots)
    return Call(form.experts, form.width, tuple(form.gate), blocked, form.routes, form.biased, source_hash(), layouts)


@constant_while_tracing
def _has_kernels(device: torch.device) -> bool:
    return support.describe(device).why_no_grouped_matmul is None


def _named(hidden_states: Any = None, top_k_index: Any = None, top_k_weights: Any = None, **others: Any) -> Any:
    return None if others else (hidden_states, top_k_index, top_k_weights)


def _is_routing(choices: Any, weights: Any, x: Tensor) -> bool:
    if not (isinstance(choices, Tensor) and isinstance(weights, Tensor)) or choices.is_floating_point():
        return False
    fits = choices.dim() == 2 and choices.shape[0] == x.shape[0] and weights.shape == choices.shape
    return fits and choices.shape[1] > 0 and choices.device == weights.device == x.device


def _as_indices(module: Any, choices: Any, experts: int) -> Tensor:
    """Return the experts that transformers' `batched_mm` reads for choices that are out of range.

    Release 5.17 clamps them. Later ones index with them, so that -1 is the last expert, unless experts are sharded.
    """
    if not hasattr(module, "_is_expert_parallel"):
        return choices.clamp(max=experts - 1)
    if not module._is_expert_parallel:
        return choices % experts
    return choices


def forward(module: Any, call: Call, *args: Any, **kwargs: Any) -> Tensor | None:
    """Return the module's result, or None if its own forward must compute it, or raise."""
    x, choices, weights = (len(args) <= 3 and _named(*args, **kwargs)) or (None, None, None)
    if not isinstance(x, Tensor) or hasattr(module, "parametrizations"):  # as PEFT adds to adapt the experts themselves
        return None
    up, down = own_parameter(module, STACKS[0]), own_parameter(module, STACKS[1])
    if type(up) is not FrozenTensor or type(down) is not FrozenTensor or x.device != up.codes.device:
        return None
    for stack, layout in zip((up, down), call.layouts, strict=True):
        if stack.stored_layout != layout:
            refuse_layout(stack, layout)
    if x.dim() != 2 or x.shape[1] != call.width or x.dtype not in support.MODEL_DTYPES or not x.numel():
        return None
    if not (torch.compiler.is_compiling() or is_plain(x)) or not _has_kernels(x.device):
        return None
    if not call.routes:
        if x.shape[0] % call.experts:
            return None
        choices = choices_from_offsets(x, None, call.experts)[:, None]
    elif not _is_routing(choices, weights, x):
        return None
    elif getattr(getattr(module, "config", None), "_experts_implementation", None) in ("batched_mm", "auto"):
        choices = _as_indices(module, choices, call.experts)
    up_bias, down_bias = (module.gate_up_proj_bias, module.down_proj_bias) if call.biased else (None, None)
    stacks = (up.codes, up.scale, up_bias, down.codes, down.scale, down_bias)
    operands = (x, choices, weights, *stacks, call.experts, call.gate, call.blocked, call.source)
    if not torch.compiler.is_compiling() and is_on_another_gpu(x):
        with torch.cuda.device(x.device):
            return FROZEN_EXPERTS(*operands)
    return FROZEN_EXPERTS(*operands)
