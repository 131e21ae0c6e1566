"""The compiler that fp8pass is compared with, and the names that rows give to both."""

import importlib
from collections.abc import Callable
from typing import Any

from torch import fx

BASELINE = "bf16"
DEFAULT = "fp8pass"
# fp8pass turns these on for its own graphs, so its rivals get them too. The second avoids a crash of the first.
INDUCTOR_OPTIONS: dict[str, Any] = {"triton.multi_kernel": 1, "bundle_triton_into_fx_graph_cache": False}


def inductor(graph: fx.GraphModule, example_inputs: list[object]) -> Callable[..., object]:
    """The backend of every contender but ours."""
    compile_fx = importlib.import_module("torch._inductor.compile_fx").compile_fx
    return compile_fx(graph, example_inputs, config_patches=INDUCTOR_OPTIONS)
