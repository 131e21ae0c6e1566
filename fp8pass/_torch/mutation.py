"""Private conventions by which graphs record writes: schemas, storages, and AOTAutograd's descriptors."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, fx

from fp8pass._torch.distributed import local_part


def memory_of(value: Any) -> Hashable | None:
    """Return a key that a fake tensor shares with all its aliases, `.data` among them, or None for another value."""
    value = local_part(value)
    if not isinstance(value, Tensor):
        return None
    while torch._C._functorch.is_functorch_wrapped_tensor(value):
        value = torch._C._functorch.get_unwrapped(value)
    return value.untyped_storage()._cdata if torch._C._has_storage(value) else id(value)


def written_by_schema(node: fx.Node) -> list[Any] | None:
    """Return the arguments that the schema of a node's op marks as written, or None if the op has no schema."""
    target = node.target
    if isinstance(target, torch._ops.OpOverloadPacket):
        overloads = [getattr(target, name) for name in target.overloads()]
    elif isinstance(target, torch._ops.OpOverload):
        overloads = [target]
    elif isinstance(target, torch.library.CustomOpDef):
        overloads = [target._opoverload]
    else:
        return None
    return [
        node.args[position] if position < len(node.args) and not slot.kwarg_only else node.kwargs.get(slot.name)
        for overload in overloads
        for position, slot in enumerate(overload._schema.arguments)
        if slot.alias_info is not None and slot.alias_info.is_write
    ]


def is_backward_write(node: fx.Node) -> bool:
    """Return whether AOTAutograd has reserved a write in a joint graph for the backward."""
    return node.meta.get("partitioner_tag") == "must_be_in_backward"


def _whole(descriptor: Any) -> Any:
    """Return the descriptor of the user's tensor, where this one names an inner tensor of a subclass."""
    while type(descriptor).__name__.startswith("SubclassGetAttr"):
        descriptor = descriptor.base
    return descriptor


def _inputs_named_by_outputs(joint_graph: fx.Graph, field: str) -> set[fx.Node]:
    named = {getattr(_whole(output), field, None) for output in joint_graph.output_node().meta.get("desc") or ()}
    named.discard(None)
    return {node for node in joint_graph.find_nodes(op="placeholder") if _whole(node.meta.get("desc")) in named}


def inputs_written_on_return(joint_graph: fx.Graph) -> set[fx.Node]:
    """Return the inputs whose new values the forward returns, for AOTAutograd's wrapper to copy in."""
    return _inputs_named_by_outputs(joint_graph, "mutated_input")


def inputs_with_gradients(joint_graph: fx.Graph) -> set[fx.Node]:
    """Return the inputs whose gradients the backward returns. A nested region's graph does not say, so all count."""
    return _inputs_named_by_outputs(joint_graph, "grad_of") or set(joint_graph.find_nodes(op="placeholder"))
