"""Frozen models under `save_pretrained` and `from_pretrained`, through the libraries' own quantizer interfaces.

Neither library is a dependency, so each one's module here is imported only when it is needed.
"""

from __future__ import annotations

import importlib
import sys
from importlib.util import find_spec
from typing import Any, NamedTuple

from torch import nn


class _Library(NamedTuple):
    module: str
    model_class: str  # the base class of its models, in that module
    interface: str  # a module that every release which can take our quantizer has


_LIBRARIES = {
    "transformers": _Library("transformers.modeling_utils", "PreTrainedModel", "transformers.core_model_loading"),
    "diffusers": _Library("diffusers.models.modeling_utils", "ModelMixin", "diffusers.quantizers"),
}


def _support(name: str) -> Any:
    """Register our quantizer with a library and return its module, or None if the library is missing or too old."""
    usable = find_spec(name) and find_spec(_LIBRARIES[name].interface)
    return usable and importlib.import_module(f"{__name__}.for_{name}")


def register() -> None:
    if not [name for name in _LIBRARIES if _support(name)]:
        raise ImportError("fp8pass.huggingface needs transformers 5 or diffusers; run: pip install 'transformers>=5.8'")


def update_quantizers(model: nn.Module) -> None:
    """Give each Hugging Face model in `model` our quantizer if it has frozen layers, and take it away if not."""
    for name, library in _LIBRARIES.items():
        base = getattr(sys.modules.get(library.module), library.model_class, ())
        for inner in model.modules():
            if isinstance(inner, base) and (support := _support(name)):
                support.update_quantizer(inner)
