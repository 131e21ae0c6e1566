"""On the joint graph: keep the backward from reading a graph input that the forward has overwritten."""

from __future__ import annotations

from torch import fx

from fp8pass._torch import inductor, mutation
from fp8pass._torch.tensors import call
from fp8pass.ops.snapshot import SNAPSHOT
from fp8pass.passes import editing
from fp8pass.report import log


def snapshot_overwritten_inputs(graph: fx.Graph) -> None:
    """Copy each input that the forward overwrites and that the backward depends on, and read the copy instead.

    A joint graph has no writes but a `copy_` into each changed input at its end, so every read of an input means its
    old value. The partitioner of torch 2.11 to 2.16 may nevertheless save such an input and recompute from it, by
    which time it holds the new one. Our passes invite recomputation, so they close that route first. The copy is
    opaque, and the partitioner therefore saves either it or something computed from it.
    """
    writes = {write: write.all_input_nodes[0] for write in editing.writes(graph)}
    overwritten = {target for write, target in writes.items() if not mutation.is_backward_write(write)}
    overwritten |= mutation.inputs_written_on_return(graph)
    if not overwritten:
        return
    needed = editing.ancestors(set(graph.output_node().all_input_nodes) - set(inductor.forward_outputs(graph)))
    inputs = graph.find_nodes(op="placeholder")
    start = max(inputs).next
    for node in inputs:
        if node in overwritten and node in needed:
            readers = {user for user in node.users if user.op != "output" and writes.get(user) is not node}
            with graph.inserting_before(max(min(readers, default=start), start)):
                copy = call(graph, SNAPSHOT, node)
            inductor.forbid_recompute(copy)
            node.replace_all_uses_with(copy, readers.__contains__)
            log.debug("%s is copied for the backward, because the forward overwrites it", node)
