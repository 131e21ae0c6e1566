"""Private APIs of the autograd engine: which gradients of a compiled backward may go straight into `.grad`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8pass._torch.tensors import is_plain


def _zero_like(gradient: Tensor) -> Tensor:
    """Return a sparse zero, which costs nothing to add. Given None, autograd would not make its streams wait."""
    return torch.empty(gradient.shape, dtype=gradient.dtype, device=gradient.device, layout=torch.sparse_coo)


def _returning_zeros(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a backward so that it returns zeros for the gradients that it has added to `.grad` itself."""

    def run(node: Any, *gradients: Any) -> Any:
        if torch.is_grad_enabled():  # create_graph=True
            return backward(node, *gradients)
        added = node.fp8pass_added = set()
        try:
            results = backward(node, *gradients)
        finally:
            del node.fp8pass_added
        return tuple(_zero_like(x) if n in added else x for n, x in enumerate(results)) if added else results

    run.returns_zeros = True  # type: ignore[attr-defined]
    return run


def _has_hooks(register: Callable[..., Any]) -> bool:
    """A node shows its hooks only through the handle of another one."""
    with register(lambda *_: None) as handle:
        return len(handle.hooks_dict_ref()) > 1


def _only_added_to(accumulator: Any) -> Tensor | None:
    """Return a leaf's `.grad` if the running backward will add to it, and no hook sees the gradient on its way."""
    leaf = getattr(accumulator, "variable", None)
    if leaf is None or not leaf.requires_grad or leaf.grad is None or leaf._backward_hooks:
        return None
    if not (is_plain(leaf) and is_plain(leaf.grad)) or leaf.grad.requires_grad:
        return None
    try:
        if not torch._C._will_engine_execute_node(accumulator):  # type: ignore[attr-defined]
            return None
    except RuntimeError:  # torch.autograd.grad wants this gradient
        return None
    return None if _has_hooks(accumulator.register_prehook) or _has_hooks(accumulator.register_hook) else leaf.grad


def destinations(outputs: Sequence[int], count: int) -> list[Tensor] | None:
    """Return the `.grad` for each of some outputs of the running backward, which has `count` in all, or else None.

    Each compiled graph has an autograd function of its own. The first call only wraps that function's backward.
    """
    node: Any = torch._C._current_autograd_node()
    function = getattr(node, "_forward_cls", None)
    if function is None or not hasattr(function, "_aot_id") or torch.is_anomaly_enabled():
        return None
    if not hasattr(node, "fp8pass_added"):
        if not hasattr(function.backward, "returns_zeros"):
            function.backward = staticmethod(_returning_zeros(function.backward))
        return None
    wanted = [position for position, needed in enumerate(node.needs_input_grad) if needed]
    edges = [following for following, _ in node.next_functions if following is not None]
    if len(node.needs_input_grad) != count or len(wanted) != len(edges):
        return None
    accumulators, found = dict(zip(wanted, edges, strict=True)), []
    for output in outputs:
        if (gradient := _only_added_to(accumulators.get(output))) is None:
            return None
        found.append(gradient)
    return found


def mark_as_added(outputs: Sequence[int]) -> None:
    """Have the running backward return zeros for outputs for which `destinations` has just answered."""
    torch._C._current_autograd_node().fp8pass_added.update(outputs)  # type: ignore[attr-defined]
