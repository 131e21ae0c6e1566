"""Gathering a layer's input range while it calibrates, under torch.compile too.

A count that traced code read would recompile at every call. So compiled code only calls an opaque op, which does the
bookkeeping in Python and clears the layer's `calibrating` flag at the end. Dynamo guards it, and recompiles once.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from fp8pass.kernels._scaling import SMALLEST_SCALE
from fp8pass.kernels.reference import scale_for
from fp8pass.ops.library import LIBRARY

_LAYERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def register(layer: Any) -> Tensor:
    """The key by which the op finds a layer. Being a tensor, it lets layers share compiled code."""
    _LAYERS[id(layer)] = layer
    with torch.inference_mode(False):
        return torch.tensor([id(layer)], device="cpu")


def _observe(x: Tensor, key: Tensor, per_column: bool) -> Tensor:
    layer = _LAYERS[int(key)]
    running = layer.calibration.view(torch.float32)
    if layer.calibrating and x.numel():
        # One overflow must not ruin the scale for good. Zero is kept for "not calibrated".
        amax = x.reshape(-1, x.shape[-1]).abs().nan_to_num(0.0, 0.0).amax(0).float()
        found = amax if per_column else scale_for(amax.amax(), layer.recipe.forward.lhs)
        with torch.inference_mode():
            running.copy_(torch.maximum(running, found.clamp(min=SMALLEST_SCALE)))
        layer.calls_left -= 1
        layer.calibrating = layer.calls_left > 0
    return running.clone()


LIBRARY.define("observe(Tensor x, Tensor key, bool per_column) -> Tensor", tags=(torch.Tag.cudagraph_unsafe,))
LIBRARY.impl("observe", _observe, "CompositeExplicitAutograd")
torch.library.register_fake(
    "fp8pass::observe",
    lambda x, key, per_column: x.new_empty(x.shape[-1:] if per_column else (), dtype=torch.float32),
    lib=LIBRARY,
)
OBSERVE = torch.ops.fp8pass.observe.default
