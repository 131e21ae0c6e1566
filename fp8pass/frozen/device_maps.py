"""Models that accelerate has spread over several devices, as `from_pretrained` does with a `device_map`.

accelerate hooks a module by setting `forward` on the instance, and keeps the bound method that it replaced as
`_old_forward`. Removing the hook leaves that bound method as the instance's `forward`.
"""

from __future__ import annotations

from types import MethodType

import torch
from torch import Tensor, nn

from fp8pass._torch.replay import is_real


def _is_class_forward(module: nn.Module, name: str) -> bool:
    method = vars(module).get(name)
    return isinstance(method, MethodType) and method.__self__ is module and method.__func__ is type(module).forward


def has_replaced_forward(module: nn.Module) -> bool:
    """Return whether a call runs something other than the class's `forward`. accelerate's hooks only wrap it."""
    inner = "_old_forward" if "_hf_hook" in vars(module) else "forward"
    return "forward" in vars(module) and not _is_class_forward(module, inner)


def is_offloaded(module: nn.Module) -> bool:
    """Return whether a hook holds the module's weights between calls, and would put them back over any new ones."""
    hook = vars(module).get("_hf_hook")
    return any(getattr(each, "offload", False) for each in getattr(hook, "hooks", [hook]))


def check_not_offloaded(model: nn.Module, function: str) -> None:
    for name, module in model.named_modules():
        if is_offloaded(module):
            raise ValueError(
                f"{name!r} is offloaded, and its hook would undo what {function} does; call {function} first, "
                "then offload"
            )


def change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """Set a module's class, and make its hook call the new class's `forward`."""
    bound = [name for name in ("forward", "_old_forward") if _is_class_forward(module, name)]
    module.__class__ = kind
    vars(module).update({name: MethodType(kind.forward, module) for name in bound})


def is_on_another_gpu(x: Tensor) -> bool:
    """Return whether `x` is on a GPU other than the current one, which is where prepared launches go."""
    return x.is_cuda and is_real(x) and x.get_device() != torch.cuda.current_device()
