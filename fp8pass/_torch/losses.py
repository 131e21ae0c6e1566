"""Private APIs around torch's cross-entropy."""

from __future__ import annotations

import torch
from torch import Tensor


def assert_on_device(condition: Tensor, message: str) -> None:
    """Raise on the CPU, and trip a device-side assertion on CUDA, for which the host does not wait."""
    torch.ops.aten._assert_async.msg(condition, message)
