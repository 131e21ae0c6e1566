"""Before the partitioner: keep each adapter's projection of its input, even inside a checkpoint."""

from __future__ import annotations

from torch import fx

from fp8pass._torch import inductor
from fp8pass.ops.matmul.low_rank import PROJECT


def keep_thin_products(graph: fx.Graph) -> None:
    """Save X @ A.T. It has only `rank` values for each token, and computing it again would read all of X."""
    for node in graph.find_nodes(op="call_function", target=PROJECT):
        if inductor.is_checkpointed(node):
            inductor.forbid_recompute(node)
    # When Inductor rewrites an adapter's dropout, it copies the checkpoint's mark onto the dynamic sizes of the mask.
    # Those are inputs of the graph, which cannot be recomputed, and the partitioner of torch 2.11 then fails.
    for node in graph.find_nodes(op="placeholder"):
        node.meta.pop("recompute", None)
