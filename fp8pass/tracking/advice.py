"""The gains that a graph misses through the way it was captured. These are notes in the report, not warnings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import fx, nn

from fp8pass.layers.structure import outermost_blocks
from fp8pass.passes.pre_grad.group import Candidate
from fp8pass.report import Decision


def _has_masked_attention(gm: fx.GraphModule) -> bool:
    graphs = [module.graph for module in gm.modules() if isinstance(module, fx.GraphModule)]
    found = (n for graph in graphs for n in graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention))
    return any(node.kwargs.get("attn_mask", node.args[3] if len(node.args) > 3 else None) is not None for node in found)


def missed_gains(
    gm: fx.GraphModule,
    verdicts: Sequence[tuple[Candidate, Decision]],
    models: Collection[nn.Module],
    traced: Collection[nn.Module],
) -> Iterator[str]:
    """`traced` holds the modules that Dynamo met while it made the graph."""
    for model in models:
        yield from _missed_by_tracing_blocks(gm, model, traced)
    for candidate, decision in verdicts:
        inputs, outputs = candidate.site.widths
        if candidate.layer.role == "head" and outputs > inputs and decision.training and not decision.with_loss:
            yield (
                f"{decision.name} was not compiled together with a cross-entropy. If it feeds one, compute the loss in "
                "the model (in transformers, pass labels=) or with fp8pass.linear_cross_entropy, for FP8 gradients."
            )


def _missed_by_tracing_blocks(gm: fx.GraphModule, model: nn.Module, traced: Collection[nn.Module]) -> Iterator[str]:
    blocks = Counter(type(block).__name__ for block in outermost_blocks(model) if block in traced)
    name, count = max(blocks.items(), key=lambda item: item[1], default=("", 0))
    if count < 2:
        return
    one_line = "fp8pass.compile_(model) with no options"
    if not gm.graph.find_nodes(op="call_function", target=torch.ops.higher_order.invoke_subgraph):
        yield f"{count} blocks of class {name} were compiled in one graph; {one_line} compiles such a block once."
    if any(getattr(module, "is_causal", False) is True for module in traced) and _has_masked_attention(gm):
        yield (
            "Causal attention runs with a dense mask, on a slower kernel, as transformers builds one whenever it is "
            f"traced; {one_line} keeps batches without padding on the causal kernel."
        )
