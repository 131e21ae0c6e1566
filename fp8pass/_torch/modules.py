"""Private APIs of nn.Module and of tensor subclasses, for modules whose weights are stored in another form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only


class Adapting(nn.Module):
    """Follows `to(dtype)` with no float tensor of its own, and may rewrite a state dict as it loads."""

    compute_dtype: torch.dtype

    def adapt_state(self, state: dict[str, Any], prefix: str, errors: list[str]) -> None:
        """`state` is this call's own copy."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.compute_dtype = fn(torch.empty(0, dtype=self.compute_dtype, device="cpu")).dtype
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        self.adapt_state(state_dict, prefix, args[-1])
        super()._load_from_state_dict(state_dict, prefix, *args)


def put_first(module: nn.Module, first: str) -> None:
    """Make a parameter the module's first, as `weight` is in nn.Linear."""
    others = {name: module._parameters.pop(name) for name in list(module._parameters) if name != first}
    module._parameters.update(others)


class Computed(Tensor):
    """A tensor with no storage. Its values are computed for each op that reads them, and writing to it raises."""

    compute: Callable[[], Tensor]
    refusal: str

    @staticmethod
    def __new__(
        cls: Any, shape: Sequence[int], dtype: torch.dtype, device: Any, compute: Callable[[], Tensor], refusal: str
    ) -> Computed:
        tensor: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        tensor.compute, tensor.refusal = compute, refusal
        return tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having this also keeps torch.nn's fused fast paths, which would bypass the module, away from the tensor."""
        if function in (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__deepcopy__, Tensor.__reduce_ex__):
            args = (args[0].compute(), *args[1:])  # these read the storage
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for index, argument in enumerate(op._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                for value in tree_leaves(args[index] if index < len(args) else kwargs.get(argument.name)):
                    if isinstance(value, cls):
                        raise RuntimeError(value.refusal)
        if op.is_view and isinstance(source := args[0], cls):  # writing to a view must raise too
            like = op(torch.empty_strided(source.shape, source.stride(), dtype=source.dtype, device="meta"), *args[1:])
            if isinstance(like, Tensor):
                view = cls.with_strides(like, source.device)
                view.compute, view.refusal = lambda: op(source.compute(), *args[1:], **kwargs), source.refusal
                return view
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.compute(), (args, kwargs))
        return op(*args, **kwargs)

    @classmethod
    def with_strides(cls, like: Tensor, device: torch.device) -> Any:
        return Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=device)

    @property  # type: ignore[misc]
    def data(self) -> Tensor:  # type: ignore[override]
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        raise RuntimeError(self.refusal)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.compute())
