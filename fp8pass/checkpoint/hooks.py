"""What a model does around `load_state_dict` and `from_pretrained` besides copying tensors, done for `load_` too."""

from __future__ import annotations

from typing import Any

from torch import nn

from fp8pass._torch.modules import has_loading_hooks, run_hooks_after_loading, run_loading_hooks
from fp8pass.checkpoint.entries import Entry
from fp8pass.checkpoint.files import Checkpoint
from fp8pass.checkpoint.key_mapping import is_transformers
from fp8pass.checkpoint.lazy import Lazy, converted
from fp8pass.checkpoint.places import walk
from fp8pass.frozen.modules import original_class
from fp8pass.layers.structure import is_wrapped_by


def _modules(root: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return each module with its name, less the wrappers, whose hooks would only put their own names back."""
    return [
        (name, module)
        for name, module, _ in walk(root)
        if not any(is_wrapped_by(module, key) for key, _ in module.named_children())
    ]


def before_loading(root: nn.Module, entries: dict[str, Entry], path: object) -> dict[str, Entry]:
    """Return the entries as the model's `load_state_dict` pre-hooks leave them. No tensor is read yet."""
    hooked = [(name, module) for name, module in _modules(root) if has_loading_hooks(module, original_class(module))]

    def run(state: dict[str, Lazy]) -> dict[str, Lazy]:
        for name, module in hooked:
            prefix = name and f"{name}."
            inside = {key: state.pop(key) for key in list(state) if key.startswith(prefix)}
            try:
                if errors := run_loading_hooks(module, original_class(module), inside, prefix):
                    raise ValueError(errors[0])
            except Exception as error:  # the hook is the model's own code, and expects real tensors
                raise ValueError(
                    f"the load_state_dict hook of {name or type(root).__name__!r} fails on {path} ({error!r:.300}); "
                    "load the 16-bit weights with load_state_dict, and then call quantize_"
                ) from error
            state |= inside
        return state

    return converted(entries, run) if hooked else entries


def after_loading(root: nn.Module, saved_without_hooks: bool) -> None:
    """Run the model's `load_state_dict` post-hooks, a module's after those of its children."""
    for _, module in reversed(_modules(root)):
        run_hooks_after_loading(module, saved_without_hooks)


def generation_config(root: Any, checkpoint: Checkpoint) -> Any:
    """Return the generation config that lies beside the weights of a transformers model, or None."""
    if not is_transformers(root) or not root.can_generate():
        return None
    file, fields = checkpoint.config("generation_config.json")
    try:
        return type(root.generation_config).from_dict(fields) if fields else None
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{file} is not a valid generation config ({error!r:.300}); mend or remove it") from None
