"""Launching. A launcher allocates and launches through a Runtime, so one launcher serves eager calls and Inductor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from fp8pass._torch import TRITON_OPTIONS


class Runtime(Protocol):
    """Tensors given to a launcher need only `shape`, `stride()`, `dtype` and `device`; sizes may be symbolic."""

    def empty(self, shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Any: ...

    def in_place_of(self, tensor: Any, shape: Sequence[Any]) -> Any:
        """Return room for a result as large as a spent input. Only a compiler can hand out that input's own memory."""
        return self.empty(shape, tensor.dtype, tensor.device)

    def descriptor(self, tensor: Any, block_shape: Sequence[int]) -> Any:
        """Return a host-side TMA descriptor, to pass in `arguments` in the tensor's place.

        The tensor's last stride must be 1, and its address and its other strides multiples of 16 bytes.
        """

    def launch(
        self, kernel: Any, grid: Any, warps: int, arguments: dict[str, Any], num_stages: int | None = None
    ) -> None:
        """Run `grid` programs. The first of the arguments is a tensor or a descriptor, and sets the device."""


class _Eager(Runtime):
    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    def descriptor(self, tensor: torch.Tensor, block_shape: Sequence[int]) -> Any:
        from triton.tools.tensor_descriptor import TensorDescriptor

        # Triton refuses to describe an empty tensor. The grid is then empty too, and nothing is launched.
        return TensorDescriptor.from_tensor(tensor, list(block_shape)) if tensor.numel() else None

    def launch(
        self, kernel: Any, grid: Any, warps: int, arguments: dict[str, Any], num_stages: int | None = None
    ) -> None:
        if grid > 0:
            first = next(iter(arguments.values()))
            options = {} if num_stages is None else {"num_stages": num_stages}
            with torch.cuda.device_of(getattr(first, "base", first)):
                kernel[(grid,)](**arguments, num_warps=warps, **options, **TRITON_OPTIONS)


EAGER: Runtime = _Eager()


def ceil_div(size: Any, block: int) -> Any:
    return (size + block - 1) // block


def next_power_of_two(size: int) -> int:
    return 1 << (max(size, 1) - 1).bit_length()
