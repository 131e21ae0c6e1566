"""Counts a job's graphs, and the matmul work that it leaves in bf16."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch._dynamo.output_graph import OutputGraph
from torch.fx import GraphModule

from bench.harness.profiling import record_kernels

# ATen's unquantized matmuls, and the position of the first of their two operands.
MATMULS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}


@contextmanager
def counting_graphs(counts: Counter[str]) -> Iterator[None]:
    """Counts the graphs that Dynamo captures. Those that hold attention are counted again as "block_graphs"."""
    call_backend = OutputGraph.call_user_compiler

    def count(self: OutputGraph, graph: GraphModule, *args: Any, **kwargs: Any) -> Any:
        parts = [part for part in graph.modules() if isinstance(part, GraphModule)]
        calls = [node.target for part in parts for node in part.graph.nodes if node.op == "call_function"]
        counts["graphs"] += 1
        counts["block_graphs"] += any("scaled_dot_product" in str(call) for call in calls)
        return call_backend(self, graph, *args, **kwargs)

    with mock.patch.object(OutputGraph, "call_user_compiler", count):
        yield


def record_ops(step: Callable[[], object]) -> torch.profiler.profile:
    return record_kernels(step, 1, activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True)


def _is_inside_a_matmul(event: Any) -> bool:
    """On a CPU, batched, grouped and FP8 matmuls call `mm` themselves."""
    parent = event.cpu_parent
    return parent is not None and (parent.name.endswith(("mm", "mm_v2")) or _is_inside_a_matmul(parent))


def plain_matmul_flops(events: Iterable[Any]) -> float:
    """The floating-point operations of ATen's unquantized matmuls. Those inside attention kernels are left out."""
    flops = 0
    for event in events:
        first = MATMULS.get(event.name.removeprefix("aten::"))
        if first is not None and not _is_inside_a_matmul(event):
            lhs, rhs = event.input_shapes[first : first + 2]
            flops += 2 * math.prod(lhs) * rhs[-1]
    return flops
