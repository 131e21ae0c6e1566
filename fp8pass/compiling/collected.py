"""Let blocks share their code while transformers collects their inner outputs, such as each router's logits.

A hook inside the block appends to a list that all blocks share. Dynamo guards on that list's length, so each block
would be compiled anew. Instead each block appends to empty lists, which then join the shared ones.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

_BY_POSITION = "hidden_states"  # its hook reads how many there are so far


def with_own_lists(run: Callable[[], Any]) -> Any:
    variable = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)
    shared = variable and variable.get()
    if variable is None or not shared:
        return run()
    own: dict[str, list[Any]] = {key: [] for key in shared if key != _BY_POSITION and type(shared[key]) is list}
    token = variable.set(shared | own)
    try:
        return run()
    finally:
        variable.reset(token)
        for key, outputs in own.items():
            shared[key] += outputs
