"""Private APIs for capturing generated code in CUDA graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any
from unittest import mock

import torch
from torch import Tensor

Generated = Callable[[list[Any]], Any]  # it takes its inputs in a list, which it empties

_GUARDS: Any = torch._C._dynamo.guards
empty_on_current_gpu = _GUARDS._empty_strided_cuda  # takes a shape, strides and a dtype
reinterpret = _GUARDS._reinterpret_tensor  # takes a tensor, a shape, strides and a further offset
copy_all = torch._foreach_copy_
_ABORTED: list[torch.cuda.CUDAGraph] = []  # torch's allocator of pinned memory still points to these


def op_name(target: Any) -> str | None:
    """Return a name such as "aten::mm" if a node's target is a registered op, and None for any other function."""
    packet = getattr(target, "overloadpacket", target)
    return packet._qualified_op_name if isinstance(packet, torch._ops.OpOverloadPacket) else None


def current_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def is_current(device: int, stream: int) -> bool:
    return torch._C._cuda_getDevice() == device and torch._C._cuda_getCurrentRawStream(device) == stream


def end_capture(graph: torch.cuda.CUDAGraph, device: int, pool: tuple[int, int]) -> None:
    """End a capture, and raise if CUDA has aborted it.

    torch then skips its own clean-up, so the allocator would never release memory again, and the random generator
    would refuse to work until another capture has ended.
    """
    try:
        graph.capture_end()
    except RuntimeError:
        _ABORTED.append(graph)
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(device, pool)
        with suppress(RuntimeError), torch.inference_mode(False):
            spare = torch.cuda.CUDAGraph()
            spare.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=device)
            spare.capture_end()
        raise


def storage_addresses(tensor: Tensor) -> list[int]:
    """Return where a tensor's storage begins, or for a subclass, those of the tensors inside it."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [address for part in inner if isinstance(part, Tensor) for address in storage_addresses(part)]
    is_stored = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return [tensor.untyped_storage().data_ptr()] if is_stored else []


def borrowed(tensor: Tensor) -> Tensor:
    """Return an alias that does not own its memory, so that the allocator may give that to a later capture too."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), tensor.device, owner.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())  # type: ignore[call-overload]


def without_donated_buffers() -> AbstractContextManager[Any]:
    """Inside this context, a backward is compiled so that it overwrites none of its saved tensors.

    torch allows `retain_graph=True` only for such a backward, or for one that it has not compiled yet. Turning its
    `donated_buffer` setting off would not do, since torch 2.11 reads that again during the backward.
    """
    from torch._functorch._aot_autograd import graph_compile

    return mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", lambda *args: [])


@contextmanager
def wrapping_generated_code(wrap: Callable[[Generated, bool], Generated]) -> Iterator[None]:
    """Wrap the forward and the backward that Inductor compiles, or finds in its caches, inside this context.

    `wrap` also learns whether its function is a backward. Code that writes to its inputs or uses the CPU is left alone.
    `post_compile` is the one step that fresh and cached graphs share, and Dynamo's lock keeps other compiles out.
    """
    from torch._functorch import config
    from torch._inductor.output_code import CompiledFxGraph

    finish = CompiledFxGraph.post_compile

    def finish_and_wrap(graph: Any, example_inputs: Any, constants: Any, options: Any) -> None:
        finish(graph, example_inputs, constants, options)
        if set(graph.device_types) == {"cuda"} and len(graph.device_idxs) == 1 and not graph.mutated_input_idxs:
            graph.current_callable = wrap(graph.current_callable, bool(options.get("is_backward")))

    patched = mock.patch.object(CompiledFxGraph, "post_compile", finish_and_wrap)
    with patched, config.patch(force_non_lazy_backward_lowering=True):
        yield
