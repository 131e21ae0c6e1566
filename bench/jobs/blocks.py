"""Lets a full-size model compile in little GPU memory, so that many can compile at once.

While it compiles, a model's blocks share the first one's weights, and may save no activations. The graphs are those
of the real job, since no shape, stride or module changes.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

LARGE = 1 << 20  # elements


def block_lists(model: nn.Module) -> list[nn.ModuleList]:
    """Finds the outermost module lists. These libraries keep one for each kind of block."""
    if isinstance(model, nn.ModuleList):
        return [model]
    return [found for child in model.children() for found in block_lists(child)]


def _plain_tensors(tensor: Any) -> Iterator[Tensor]:
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _plain_tensors(getattr(tensor, name))
    else:
        yield tensor


def _weights(block: nn.Module) -> list[Tensor]:
    return [plain for tensor in (*block.parameters(), *block.buffers()) for plain in _plain_tensors(tensor)]


def share_weights(model: nn.Module) -> list[Tensor]:
    """Points every later block's weights at the first block's memory, and returns those weights."""
    shared = []
    for first, *others in block_lists(model):
        for block in others:
            for weight, source in zip(_weights(block), _weights(first), strict=True):
                weight.data = source.data
                shared.append(weight)
    return shared


def separate_weights(shared: list[Tensor]) -> None:
    """Gives each weight memory of its own again, and takes it off the list."""
    while shared:
        shared[-1].data = shared[-1].data.clone()
        shared.pop()


def forgetting_activations() -> torch.autograd.graph.saved_tensors_hooks:
    """A context in which large activations are not saved, and backward gets zeros in their place."""

    def pack(tensor: Tensor) -> Any:
        if type(tensor) is Tensor and tensor.is_floating_point() and tensor.numel() >= LARGE:
            return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
        return tensor.detach()

    def unpack(saved: Any) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        shape, stride, dtype, device = saved
        zeros = torch.empty_strided(shape, stride, dtype=dtype, device=device)
        zeros.untyped_storage().fill_(0)  # type: ignore[attr-defined]
        return zeros

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
