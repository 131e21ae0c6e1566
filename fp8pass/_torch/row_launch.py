"""Private APIs of Triton and CUDA streams: repeat one launch for any number of rows, with little host time."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from fp8pass._torch.replay import _Recorder


class RowLaunch:
    """The one launch of `launcher(runtime)`, which it makes for a single row of output.

    The kernel's tensors come first among its parameters, the others must not depend on the number of rows, and its
    grid must be proportional to that number.
    """

    def __init__(self, launcher: Callable[..., Tensor]) -> None:
        self._device = launcher(recorder := _Recorder()).get_device()
        ((kernel, self._programs, values),) = recorder.launches
        self._run = kernel.run  # this loads the kernel
        self._handles = (kernel.function, kernel.packed_metadata, None, None, None)
        self._constants = [value for value in values if not isinstance(value, Tensor)]

    def __call__(self, rows: int, *addresses: int) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        self._run(rows * self._programs, 1, 1, stream, *self._handles, *addresses, *self._constants)
