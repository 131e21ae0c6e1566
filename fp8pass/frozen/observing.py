"""Gathering a layer's input range while it calibrates, under torch.compile too, and checking inputs against it later.

A count that traced code read would recompile at every call. So compiled code only calls an opaque op, which does the
bookkeeping in Python and clears the layer's `calibrating` flag at the end. Dynamo guards it, and recompiles once.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fp8pass._torch.replay import is_real
from fp8pass.kernels._scaling import SMALLEST_SCALE
from fp8pass.kernels.reference import scale_for
from fp8pass.ops.library import define
from fp8pass.recipes import Recipe
from fp8pass.report import warn

_LAYERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_MOST_CLIPPED = 0.2  # of an input's norm; rounding to e4m3 changes it by 0.03
_CHECK_EVERY = 256  # calls on a GPU, where a check makes the host wait


@dataclass
class ModelState:
    """What the calibrated layers of one model share."""

    warming_up: bool = False  # the first layer's latest input was all zero, so the others see only biases
    warned: bool = False


@dataclass
class Watch:
    """A calibrated layer's place in its model, and its count of eager calls since calibration."""

    name: str = ""
    first: bool = True
    model: ModelState = field(default_factory=ModelState)
    calls: int = 0

    def check_saturation(self, x: Tensor, scale: Tensor, recipe: Recipe) -> None:
        """Warn, once for the model, if a static scale clips much of an input.

        On a GPU only the calls numbered by a power of two or a multiple of _CHECK_EVERY are checked.
        """
        self.calls += 1
        due = not x.is_cuda or self.calls & (self.calls - 1) == 0 or self.calls % _CHECK_EVERY == 0
        if not due or self.model.warned or not is_real(x) or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        assert recipe.forward.lhs is not None
        sizes, reach = x.detach().abs().float(), scale * recipe.forward.lhs.format.largest
        clipped = float((sizes - reach).clamp(min=0).norm() / sizes.norm())
        if clipped > _MOST_CLIPPED:
            self.model.warned = True
            warn(
                f"an input of {self.name or 'a frozen layer'} reaches {float(sizes.max()):.3g}, but its static scale "
                f"was calibrated up to {float(reach):.3g}, so {clipped:.0%} of it is clipped; run typical inputs "
                "inside fp8pass.calibrate(model), or use the 'float8' recipe"
            )


def register(layer: Any) -> Tensor:
    """Return the key by which the op finds a layer. It is a tensor so that layers can share compiled code."""
    _LAYERS[id(layer)] = layer
    with torch.inference_mode(False):
        return torch.tensor([id(layer)], device="cpu")


def _observe(x: Tensor, key: Tensor, per_column: bool) -> Tensor:
    """Return the calibration to use for this call. A warm-up on zeros is neither recorded nor counted."""
    layer = _LAYERS[int(key)]
    running, watch = layer.calibration, layer.watch
    if not layer.calibrating or not x.numel():
        return running.float().clone()
    # One overflow must not ruin the scale for good. Zero is kept for "not calibrated".
    amax = x.reshape(-1, x.shape[-1]).abs().nan_to_num(0.0, 0.0).amax(0).float()
    found = amax if per_column else scale_for(amax.amax(), layer.recipe.forward.lhs)
    found, all_zero = torch.maximum(running, found.clamp(min=SMALLEST_SCALE)), not amax.any()
    if watch.first:
        watch.model.warming_up = all_zero
    if not (all_zero or watch.model.warming_up):
        with torch.inference_mode():
            running.copy_(found)
        layer.calls_left -= 1
        layer.calibrating = layer.calls_left > 0
        watch.calls, watch.model.warned = 0, False
    return found


def _fake_observe(x: Tensor, key: Tensor, per_column: bool) -> Tensor:
    if torch.compiler.is_exporting():  # the key would mean nothing in another process
        raise RuntimeError(
            "a frozen layer is still calibrating, which an exported program cannot do; run typical inputs inside "
            "fp8pass.calibrate(model), and export after that block"
        )
    return x.new_empty(x.shape[-1:] if per_column else (), dtype=torch.float32)


define(
    "observe(Tensor x, Tensor key, bool per_column) -> Tensor",
    _observe,
    None,
    _fake_observe,
    torch.Tag.cudagraph_unsafe,
)
OBSERVE = torch.ops.fp8pass.observe.default
