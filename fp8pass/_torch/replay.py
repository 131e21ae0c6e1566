"""Private APIs of Triton and CUDA streams: record a launcher's work once, and repeat it with little host time."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

from fp8pass._torch import TRITON_OPTIONS

ALIGNMENT = 16  # Triton compiles a kernel for pointers that are multiples of this, or that are not
_MOST_PREPARED = 4096  # each length of prompt adds a few
PREPARED: dict[tuple[Any, ...], Any] = {}  # every recording of the process


def is_real(x: Tensor) -> bool:
    """Whether `x` is a plain tensor with values, and nothing traces or transforms the ops that are run on it."""
    return (
        type(x) is Tensor
        and not (x.is_meta or x.is_nested)
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
        and not torch._C._is_tracing()  # type: ignore[attr-defined]
        and (not torch._C._is_torch_function_mode_enabled() or _only_sets_a_device())
    )


def runs_eagerly(x: Tensor) -> bool:
    """Whether `x` is real, and on the current GPU."""
    return x.is_cuda and is_real(x) and x.get_device() == torch._C._cuda_getDevice()


def _only_sets_a_device() -> bool:
    return all(isinstance(mode, DeviceContext) for mode in torch.overrides._get_current_function_mode_stack())


class _Recorder:
    """A runtime that compiles kernels and launches none."""

    def __init__(self) -> None:
        self.allocated: list[Tensor] = []
        self.launches: list[tuple[Any, int, list[Any]]] = []

    def empty(self, shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
        self.allocated.append(torch.empty(shape, dtype=dtype, device=device))
        return self.allocated[-1]

    def descriptor(self, tensor: Tensor, block_shape: Sequence[int]) -> Any:
        from triton.tools.tensor_descriptor import TensorDescriptor

        return TensorDescriptor.from_tensor(tensor, list(block_shape))

    def launch(self, kernel: Any, grid: int, warps: int, arguments: dict[str, Any], **options: Any) -> None:
        compiled = kernel.run(**arguments, **options, **TRITON_OPTIONS, num_warps=warps, grid=(grid,), warmup=True)
        self.launches.append((compiled, grid, [arguments[name] for name in kernel.arg_names]))


class Recording:
    """The allocations and launches of `launcher(runtime)`, which reads `tensors` and returns a list of allocations.

    Calling it repeats them on other tensors, which must have the same sizes, strides, dtypes and device, and be
    aligned. It keeps no tensor and no address. Triton's own launch spends most of its time on finding the compiled
    kernel from the arguments, and that is what is skipped. With `shape`, the first result is allocated in that shape,
    which saves a view.
    """

    def __init__(
        self,
        launcher: Callable[..., list[Tensor]],
        tensors: Sequence[Tensor | None],
        shape: Sequence[int] | None = None,
    ) -> None:
        results = launcher(recorder := _Recorder())
        buffers = results + [tensor for tensor in recorder.allocated if all(tensor is not kept for kept in results)]
        places = {id(tensor): index for index, tensor in enumerate([*tensors, *buffers])}
        layouts = [buffers[0] if shape is None else buffers[0].view(shape), *buffers[1:]]
        self._allocations = [(tuple(tensor.shape), tensor.stride(), tensor.dtype) for tensor in layouts]
        self._device, self._results = results[0].get_device(), len(results)
        self._constants: list[Any] = []
        self._descriptors: list[tuple[int, int]] = []  # the place of each, and that of the tensor it describes

        def place(value: Any) -> int:
            """Return a value's index in the list of the tensors' addresses followed by the constants."""
            if isinstance(value, Tensor):
                return places[id(value)]
            if isinstance(getattr(value, "base", None), Tensor):
                position = len(tensors) + len(buffers) + len(self._constants)
                self._descriptors.append((position, places[id(value.base)]))
                value.base = None
            self._constants.append(value)
            return len(tensors) + len(buffers) + len(self._constants) - 1

        self._launches = [
            (kernel.run, grid, kernel.function, kernel.packed_metadata, operator.itemgetter(*map(place, values)))
            for kernel, grid, values in recorder.launches
        ]

    def __call__(self, addresses: list[int], tensors: Sequence[Tensor | None] = ()) -> list[Tensor]:
        """Take each tensor's address, or zero for None. Allocations and launches are made as Inductor makes them.

        The tensors themselves are needed only if one has a TMA descriptor, which takes just its address from it.
        """
        empty = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
        buffers = [empty(*allocation) for allocation in self._allocations]
        values: list[Any] = addresses + [buffer.data_ptr() for buffer in buffers] + self._constants
        for position, index in self._descriptors:
            values[position] = copy.copy(values[position])
            values[position].base = tensors[index] if index < len(addresses) else buffers[index - len(addresses)]
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        for run, grid, function, metadata, arguments in self._launches:
            run(grid, 1, 1, stream, function, metadata, None, None, None, *arguments(values))
        return buffers[: self._results]


def prepared(key: tuple[Any, ...], prepare: Callable[..., Any], *args: Any) -> Any:
    """Return `prepare(*args)`, which runs once for each key. Its result must keep no tensor alive."""
    try:
        return PREPARED[key]
    except KeyError:
        if len(PREPARED) >= _MOST_PREPARED:
            PREPARED.clear()
    PREPARED[key] = prepare(*args)
    return PREPARED[key]


def _record(record: Callable[..., Recording], tensors: Sequence[Tensor | None], options: tuple[Any, ...]) -> Recording:
    """Record on detached tensors, as a recording tells them apart by identity and one may be passed twice."""
    return record([None if tensor is None else tensor.detach() for tensor in tensors], *options)


def run(record: Callable[..., Recording], tensors: Sequence[Tensor | None], *options: Hashable) -> list[Tensor] | None:
    """Replay `record(tensors, *options)`, which is called once for each layout of the tensors.

    The tensors must be real, and on the current GPU. If one is not aligned, nothing runs and the result is None.
    """
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    if any(address % ALIGNMENT for address in addresses):
        return None
    layouts = [None if t is None else (t.shape, t.stride(), t.dtype, t.get_device()) for t in tensors]
    return prepared((record, options, *layouts), _record, record, tensors, options)(addresses, tensors)
