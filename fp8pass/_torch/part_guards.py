"""Private APIs of Dynamo's guards: leaving out those on the tensors inside a module's frozen weight.

Compiled code checks its guards before each call, and in decoding the GPU waits for that. torch 2.11 skips all the
guards of a module whose dicts have not changed, but not if one of them reads an attribute of a parameter. For 16 blocks
of Llama-8B beside an H100, guards and loading the inputs took 0.8 ms a token in bf16, and 1.6 with such guards.
"""

from __future__ import annotations

import itertools
from typing import Any

_RECENT = 100  # one layer's guards are among so many of the last ones


def _drop(context: Any) -> None:
    source = context.get_local("weight")._i_will_not_complain_if_bc_breaks_VariableTracker().source
    if source is None or getattr(getattr(source, "base", None), "member", None) != "_parameters":
        return  # it was passed in, as to functional_call, so its module does not vouch for it
    guards = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.guards.inner
    for guard in list(itertools.islice(reversed(guards), _RECENT)):
        on_a_part = getattr(guard.originating_source, "base", None) == source
        if on_a_part and guard.create_fn_name() in ("TENSOR_MATCH", "CONSTANT_MATCH", "NONE_MATCH"):
            guards.discard(guard)


def trust_parts(weight: Any) -> None:
    """While Dynamo traces, drop its guards on the attributes of a parameter that have just been used.

    The caller must have read something that fixes their shapes and dtypes. Compiled code still takes the tensors from
    the parameter at each call, so it follows a weight that is moved or replaced.
    """
    from torch._dynamo.comptime import comptime

    comptime(_drop)
