"""Which buffers a module leaves out of its state dict."""

from __future__ import annotations

from torch import nn


def is_persistent(module: nn.Module, name: str) -> bool:
    """Return False only for a buffer that was registered with `persistent=False`.

    The one public way to tell is `state_dict()`, whose hooks may copy, rename or drop any tensor.
    """
    return name not in module._non_persistent_buffers_set
