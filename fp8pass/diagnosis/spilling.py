"""Hold what a backward pass needs in a fixed amount of memory, and the rest in temporary files."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from fp8pass._torch.tensors import is_plain
from fp8pass._torch.tracing import version

Handle = tuple[Tensor, int] | Path

HOST_BYTES = 1 << 30
_GPU_SHARE = 0.5  # of a card's free memory


class Store:
    def __init__(self, model: nn.Module, folder: Path) -> None:
        weights = [weight for weight in model.parameters() if is_plain(weight)]
        self._held = {weight.untyped_storage().data_ptr() for weight in weights}  # these cost nothing more
        self._room: dict[torch.device, float] = {}
        self._paths = (folder / str(index) for index in itertools.count())

    def put(self, tensor: Tensor) -> Handle:
        tensor, device = tensor.detach(), tensor.device
        if not is_plain(tensor) or tensor.untyped_storage().data_ptr() in self._held:
            return tensor, version(tensor)
        if device not in self._room:
            self._room[device] = _GPU_SHARE * torch.cuda.mem_get_info(device)[0] if tensor.is_cuda else HOST_BYTES
        self._room[device] -= tensor.untyped_storage().nbytes()
        if self._room[device] >= 0:
            self._held.add(tensor.untyped_storage().data_ptr())
            return tensor, version(tensor)
        torch.save(tensor, path := next(self._paths))
        return path

    def get(self, handle: Handle) -> Tensor:
        if isinstance(handle, Path):
            return torch.load(handle, weights_only=True)
        if version(handle[0]) != handle[1]:  # autograd leaves this check to whoever installs hooks
            raise RuntimeError("a tensor that it needs has been modified in place")
        return handle[0]


@contextmanager
def bounded_store(model: nn.Module) -> Iterator[Store]:
    """Open a store that spills tensors to files past a memory limit. Autograd saves into it too."""
    with tempfile.TemporaryDirectory(prefix="fp8pass-") as folder:
        store = Store(model, Path(folder))
        with torch.autograd.graph.saved_tensors_hooks(store.put, store.get):
            yield store
