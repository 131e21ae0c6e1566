"""Private APIs of Inductor's lowering: how an AOTInductor package calls those of our ops that stay in Python.

A package calls a custom op through its proxy executor. In torch 2.11 that reads a dtype in the numbering of exported
programs as one of C++'s, so float32 arrives as float64 and FP8 as an integer type. An op that takes a dtype is
therefore called through `fp8pass::call_by_name`, whose arguments are a string, tensors and sizes.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

_LIBRARY = torch.library.Library("fp8pass", "FRAGMENT")


def _call_by_name(call: str, tensors: Sequence[Tensor], sizes: Sequence[Any]) -> list[Tensor]:
    """`call` is JSON: an op's name and its arguments, of which a dtype, a tensor or a size is an object of one key."""
    tables: dict[str, Any] = {"dtype": vars(torch), "tensor": tensors, "size": sizes}
    name, *args = json.loads(call, object_hook=lambda entry: next(tables[kind][key] for kind, key in entry.items()))
    return tree_leaves(getattr(torch.ops.fp8pass, name).default(*args))


_LIBRARY.define("call_by_name(str call, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
_LIBRARY.impl("call_by_name", _call_by_name, "CompositeExplicitAutograd")
torch.library.register_fake("fp8pass::call_by_name", _call_by_name, lib=_LIBRARY)


def python_call(op: Any) -> Callable[..., Any]:
    """Return the lowering that calls an op through the dispatcher, in compiled code or in a package."""
    import sympy
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    directly, by_name = (
        lowering.fallback_handler(target, add_to_fallback_set=False)
        for target in (op, torch.ops.fp8pass.call_by_name.default)
    )

    def lower(*args: Any) -> Any:
        if not V.graph.aot_mode or not any(isinstance(arg, torch.dtype) for arg in tree_leaves(args)):
            return directly(*args)
        tensors: list[Any] = []
        sizes: list[Any] = [0]  # an empty list would be stored without its type

        def encode(arg: Any) -> Any:
            if isinstance(arg, torch.dtype):
                return {"dtype": str(arg).removeprefix("torch.")}
            if not isinstance(arg, ir.IRNode | sympy.Expr):
                return arg
            kind, table = ("tensor", tensors) if isinstance(arg, ir.IRNode) else ("size", sizes)
            table.append(arg)
            return {kind: len(table) - 1}

        results = by_name(json.dumps([op._opname, *tree_map(encode, args)]), tensors, sizes)
        return results[0] if [str(result.type) for result in op._schema.returns] == ["Tensor"] else results

    return lower
