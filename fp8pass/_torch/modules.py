"""Private APIs of nn.Module, for modules whose weights are stored in another form."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

Conversion = Callable[[Tensor], Tensor]


class SelfConvertingModule(nn.Module):
    """Converts some of its tensors itself in `to()` and its kin, and may rewrite a state dict as it loads."""

    def converted(self, conversion: Conversion) -> Mapping[str, Tensor]:
        """Return the parameters and buffers that the module converts itself, by name, after the conversion."""
        return {}

    def adapt_state(self, state: dict[str, Any], prefix: str, errors: list[str], assign: bool) -> None:
        """`state` is this call's own copy."""

    def _apply(self, fn: Conversion, recurse: bool = True) -> Any:
        """nn.Module would use `swap_tensors` on a tensor subclass, which fails once anything has a weak reference."""
        converted = self.converted(fn)
        tables: dict[str, Any] = {
            name: self._parameters if name in self._parameters else self._buffers for name in converted
        }
        for name, table in tables.items():
            table[name] = None
        try:
            return super()._apply(fn, recurse)
        finally:
            for name, table in tables.items():
                table[name] = converted[name]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        self.adapt_state(state_dict, prefix, args[-1], args[0].get("assign_to_params_buffers", False))
        super()._load_from_state_dict(state_dict, prefix, *args)


def own_parameter(module: nn.Module, name: str) -> Any:
    """Return a parameter whatever the class defines under its name, and far sooner than attribute access does.

    As a method it would cost compiled code several guards for each layer, checked at every call.
    """
    return module._parameters[name]


def put_parameter(module: nn.Module, name: str, value: Tensor) -> None:
    """Set a parameter with no check or hook, in the place of the old one if there is one."""
    module._parameters[name] = value  # type: ignore[assignment]


def put_first(module: nn.Module, first: str) -> None:
    """Make a parameter the module's first, as `weight` is in nn.Linear."""
    others = {name: module._parameters.pop(name) for name in list(module._parameters) if name != first}
    module._parameters.update(others)
