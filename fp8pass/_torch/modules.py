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

    def adapt_state(self, state: dict[str, Tensor], prefix: str, errors: list[str], assign: bool) -> None:
        """Change a state dict before the module loads it. `state` is a copy that belongs to this call."""

    def amend_saved_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """Change the entries that the module has just written to a state dict."""

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:  # type: ignore[override]
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:  # which asks for the module's very tensors
            self.amend_saved_state(destination, prefix)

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
    """Return a parameter, or None, whatever the class defines under its name. It is quicker than attribute access.

    As a method it would cost compiled code several guards for each layer, checked at every call.
    """
    return module._parameters.get(name)


def put_parameter(module: nn.Module, name: str, value: Tensor) -> None:
    """Set a parameter with no check or hook, in the place of the old one if there is one."""
    module._parameters[name] = value  # type: ignore[assignment]


def put_first(module: nn.Module, first: str) -> None:
    """Make a parameter the module's first, as `weight` is in nn.Linear."""
    others = {name: module._parameters.pop(name) for name in list(module._parameters) if name != first}
    module._parameters.update(others)


def has_loading_hooks(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Return whether a module of the class `kind` can change a state dict before `load_state_dict` copies from it."""
    return bool(module._load_state_dict_pre_hooks) or kind._load_from_state_dict is not nn.Module._load_from_state_dict


def run_loading_hooks(module: nn.Module, kind: type[nn.Module], state: dict[str, Any], prefix: str) -> list[str]:
    """Change `state` as the module's pre-hooks and its class's own `_load_from_state_dict` would, and copy nothing.

    This returns the errors that they report. They run on a stand-in that shares the module's attributes, and in whose
    class the method that would copy the tensors is replaced.
    """

    class CopyNothing(nn.Module):
        def _load_from_state_dict(self, given: dict[str, Any], *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
            for hook in self._load_state_dict_pre_hooks.values():
                hook(given, *args, *kwargs.values())
            if given is not state:
                state.clear()
                state.update(given)

    bases = (CopyNothing,) if kind is nn.Module else (kind, CopyNothing)
    stand_in: Any = object.__new__(type(kind.__name__, bases, {}))
    vars(stand_in).update(vars(module))
    stand_in._load_from_state_dict(state, prefix, {}, True, [], [], errors := list[str]())
    return errors


def run_hooks_after_loading(module: nn.Module, saved_without_hooks: bool) -> None:
    """Run the hooks that follow `load_state_dict`.

    If the module also has a hook on `state_dict`, they may be there to undo it. They are then left out for a file that
    was saved without that hook.
    """
    if not (saved_without_hooks and module._state_dict_hooks):
        for hook in module._load_state_dict_post_hooks.values():
            hook(module, nn.modules.module._IncompatibleKeys([], []))
