"""Private APIs of Triton and CUDA streams: record a launcher's work once, and repeat it with little host time."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

ALIGNMENT = 16  # Triton compiles a kernel for pointers that are multiples of this, or that are not


def runs_eagerly(x: Tensor) -> bool:
    """Whether `x` is a real tensor on the current GPU, and nothing traces or transforms the ops that are run on it."""
    return (
        type(x) is Tensor
        and x.is_cuda
        and x.get_device() == torch._C._cuda_getDevice()
        and not x.is_nested
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
        and not torch._C._is_tracing()  # type: ignore[attr-defined]
        and (not torch._C._is_torch_function_mode_enabled() or _only_sets_a_device())
    )


def _only_sets_a_device() -> bool:
    return all(isinstance(mode, DeviceContext) for mode in torch.overrides._get_current_function_mode_stack())


class Recording:
    """The allocations and launches of `launcher(runtime)`, which reads `tensors` and returns a list of allocations.

    Calling it repeats them on other tensors, which must have the same sizes, strides, dtypes and device, and be
    aligned. It keeps no tensor and no address. Triton's own launch spends most of its time on finding the compiled
    kernel from the arguments, and that is what is skipped.
    """

    def __init__(self, launcher: Callable[..., list[Tensor]], tensors: Sequence[Tensor | None]) -> None:
        self._tensors = list(tensors)
        self._allocations: list[tuple[Any, torch.dtype, torch.device]] = []
        self._launched: list[tuple[Any, int, list[Any]]] = []
        results = launcher(self)
        places = {id(tensor): index for index, tensor in enumerate(self._tensors)}
        self._results = [places[id(result)] - len(tensors) for result in results]
        self._device = results[0].get_device()
        self._constants: list[Any] = []
        self._launches = []

        def place(value: Any) -> int:
            """Among the tensors' addresses, followed by the constants."""
            if isinstance(value, Tensor):
                return places[id(value)]
            self._constants.append(value)
            return len(self._tensors) + len(self._constants) - 1

        for kernel, grid, values in self._launched:
            arguments = operator.itemgetter(*map(place, values))
            self._launches.append((kernel.run, grid, kernel.function, kernel.packed_metadata, arguments))
        del self._tensors, self._launched

    def empty(self, shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
        self._allocations.append((tuple(shape), dtype, device))
        self._tensors.append(tensor := torch.empty(shape, dtype=dtype, device=device))
        return tensor

    def launch(self, kernel: Any, grid: int, warps: int, arguments: dict[str, Any]) -> None:
        compiled = kernel.run(**arguments, num_warps=warps, grid=(grid,), warmup=True)
        self._launched.append((compiled, grid, [arguments[name] for name in kernel.arg_names]))

    def reshape_result(self, shape: Sequence[int]) -> None:
        """Allocate the first result in another shape with as many values, which saves a view at each call."""
        self._allocations[self._results[0]] = (tuple(shape), *self._allocations[self._results[0]][1:])

    def __call__(self, addresses: list[int]) -> list[Tensor]:
        """Take each tensor's address, or zero for None."""
        buffers = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in self._allocations]
        values = addresses + [buffer.data_ptr() for buffer in buffers] + self._constants
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        for run, grid, function, metadata, arguments in self._launches:
            run(grid, 1, 1, stream, function, metadata, None, None, None, *arguments(values))
        return [buffers[index] for index in self._results]
