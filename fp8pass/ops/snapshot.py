"""A copy that Inductor neither removes, as it does a clone, nor repeats in the backward."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8pass.ops.library import define


def _allocate(x: Tensor) -> Tensor:
    """Allocate with the same strides, even where they leave gaps, as the views that follow were traced for them."""
    return x.new_empty_strided(x.shape, x.stride())


SNAPSHOT = define(
    "snapshot(Tensor x) -> Tensor", lambda x: _allocate(x).copy_(x), None, _allocate, torch.Tag.needs_exact_strides
)
