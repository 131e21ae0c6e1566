"""Private APIs of Inductor's lowering: how an AOTInductor package calls those of our ops that stay in Python.

A package calls a custom op through its proxy executor. In torch 2.11 that reads a dtype in the numbering of exported
programs as one of C++'s, so float32 arrives as float64 and FP8 as an integer type. An op that takes a dtype is
therefore called through `fp8pass::call_by_name`, whose arguments are a string, tensors and sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fp8pass._torch import encoding
from fp8pass._torch.tensors import Op

_LIBRARY = torch.library.Library("fp8pass", "FRAGMENT")


def _call_by_name(call: str, tensors: Sequence[Tensor], sizes: Sequence[Any]) -> list[Tensor]:
    name, *args = encoding.decode(call, tensors, sizes)
    return tree_leaves(getattr(torch.ops.fp8pass, name).default(*args))


_LIBRARY.define("call_by_name(str call, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
_LIBRARY.impl("call_by_name", _call_by_name, "CompositeExplicitAutograd")
torch.library.register_fake("fp8pass::call_by_name", _call_by_name, lib=_LIBRARY)


def python_call(op: Op) -> Callable[..., Any]:
    """Return the lowering that calls an op through the dispatcher, in compiled code or in a package."""
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    directly, by_name = (
        lowering.fallback_handler(target, add_to_fallback_set=False)
        for target in (op, torch.ops.fp8pass.call_by_name.default)
    )

    def lower(*args: Any) -> Any:
        if not V.graph.aot_mode or not any(isinstance(arg, torch.dtype) for arg in tree_leaves(args)):
            return directly(*args)
        call, tensors, sizes = encoding.encode([op._opname, *args], lambda arg: isinstance(arg, ir.IRNode))
        results = by_name(call, tensors, sizes or [0])  # an empty list would be stored without its type
        return results[0] if [str(result.type) for result in op._schema.returns] == ["Tensor"] else results

    return lower
