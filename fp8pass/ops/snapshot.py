"""A copy that Inductor neither removes, as it does a clone, nor repeats in the backward."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8pass.ops.library import LIBRARY


def _allocate(x: Tensor) -> Tensor:
    """The strides are kept even where they leave gaps, because the views that follow were traced for them."""
    return x.new_empty_strided(x.shape, x.stride())


LIBRARY.define("snapshot(Tensor x) -> Tensor", tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
LIBRARY.impl("snapshot", lambda x: _allocate(x).copy_(x), "CompositeExplicitAutograd")
torch.library.register_fake("fp8pass::snapshot", _allocate, lib=LIBRARY)
SNAPSHOT = torch.ops.fp8pass.snapshot.default
