"""Before the partitioner: keep the adapters' thin products, even inside a checkpoint."""

from __future__ import annotations

from torch import fx

from fp8pass._torch import inductor
from fp8pass.ops.matmul.low_rank import PROJECT


def keep_thin_products(graph: fx.Graph) -> None:
    """X @ A.T has only `rank` values for each token, and computing it again would read all of X."""
    for node in graph.find_nodes(op="call_function", target=PROJECT):
        if inductor.is_checkpointed(node):
            inductor.forbid_recompute(node)
