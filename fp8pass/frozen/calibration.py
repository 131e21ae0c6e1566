"""calibrate: fix static activation scales and outlier columns from the calls made inside a block."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from fp8pass.frozen.modules import FrozenLinear
from fp8pass.frozen.observing import ModelState, Watch
from fp8pass.layers.structure import check_model, named_modules
from fp8pass.report import abbreviate, warn


def _calibrated_layers(model: nn.Module) -> dict[str, Any]:
    modules = named_modules(model).items()
    return {name: m for m, name in modules if isinstance(m, FrozenLinear) and m.recipe.forward.calibrated}


def connect_layers(model: nn.Module) -> None:
    """Tell each calibrated layer its name, and give them all one state, so that they agree on what is a warm-up."""
    state = ModelState()
    for index, (name, layer) in enumerate(_calibrated_layers(model).items()):
        layer.watch = Watch(name, index == 0, state)


def still_calibrating(model: nn.Module) -> list[str]:
    return [name for name, layer in _calibrated_layers(model).items() if layer.calibrating]


@contextmanager
def calibrate(model: nn.Module) -> Iterator[None]:
    """Calls made inside the block, and no others, set each layer's input scale or outlier columns.

    They are the running maximum over those calls, less any warm-up on zeros. If the block raises, the earlier
    calibration stays.
    """
    check_model("calibrate", model)
    layers = _calibrated_layers(model)
    if not layers:
        raise ValueError(
            "this model has no layer to calibrate; first call quantize_ with 'float8_static' or 'llm_int8_static'"
        )
    earlier = {name: (layer.calibration.clone(), layer.calibrating, layer.calls_left) for name, layer in layers.items()}
    with torch.inference_mode():
        for layer in layers.values():
            layer.calibration.zero_()
            layer.calibrating, layer.calls_left = True, math.inf
    called = set()
    try:
        yield
        called = {name for name, layer in layers.items() if layer.calibration.any()}
    finally:
        with torch.inference_mode():
            for name, layer in layers.items():
                values, layer.calibrating, layer.calls_left = (None, False, 0) if name in called else earlier[name]
                if values is not None:
                    layer.calibration.copy_(values)
    if missed := [name for name in layers if name not in called]:
        warn(
            f"{len(missed)} layers were not called inside calibrate(), or only on zeros, and are as they were "
            f"({abbreviate(missed)}); run inputs that reach them, or freeze them with a dynamic recipe"
        )
