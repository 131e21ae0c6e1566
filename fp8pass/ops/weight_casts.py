"""fp8pass::weight_casts: what a graph computes from its weights alone, kept from one micro-batch to the next.

A result is used again only while gradients are being accumulated: each weight has a `.grad`, has neither moved nor
been written to, and no optimizer has stepped. A write through `.data` leaves no trace, so this is done only on request.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from fp8pass._torch import graph_capture
from fp8pass._torch.tensors import version_of
from fp8pass.ops.library import define


class _Kept(NamedTuple):
    state: list[Any]
    results: list[Tensor]
    others: list[Tensor]  # the inputs that are not weights, held so that nothing else gets their addresses


_KEPT: Any = WeakIdKeyDictionary()  # by the first weight, and then by program


def encode_program(graph: fx.Graph) -> str:
    """Return a graph of ops on tensors as Python source, which torch's compile caches can store."""
    return graph.python_code("self").src


@functools.cache
def _decode_program(program: str) -> Callable[..., Any]:
    scope: dict[str, Any] = {"torch": torch, "device": torch.device, "inf": math.inf, "nan": math.nan}
    exec(program, scope)
    return functools.partial(scope["forward"], None)


@functools.cache
def _forget_at_each_step() -> None:
    """Before a step, which needs the memory, and after it, since it may have run the model."""
    forget = torch.compiler.disable(lambda *_: _KEPT.clear())
    register_optimizer_step_pre_hook(forget)
    register_optimizer_step_post_hook(forget)


def _compute(program: str, inputs: Sequence[Tensor]) -> list[Tensor]:
    with torch.autocast(inputs[0].device.type, enabled=False):
        return list(_decode_program(program)(*inputs))


def _weight_casts(program: str, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The inputs are weights, and in a backward, also results of this op in the forward. Nothing may write to those."""
    weights, is_cuda = [x for x in inputs if isinstance(x, nn.Parameter)], inputs[0].is_cuda
    if not weights or (is_cuda and torch.cuda.is_current_stream_capturing()):
        return _compute(program, inputs)
    _forget_at_each_step()
    state: list[Any] = [(x.data_ptr(), version_of(x), x.stride()) for x in inputs]
    state.append(is_cuda and graph_capture.current_stream(inputs[0].get_device()))
    kept = _KEPT.setdefault(weights[0], {})
    if program not in kept or kept[program].state != state or any(weight.grad is None for weight in weights):
        kept.pop(program, None)
        kept[program] = _Kept(state, _compute(program, inputs), [x for x in inputs if not isinstance(x, nn.Parameter)])
    return kept[program].results


WEIGHT_CASTS = define(
    "weight_casts(str program, Tensor[] inputs) -> Tensor[]", _weight_casts, None, _compute, keeps_results=True
)
