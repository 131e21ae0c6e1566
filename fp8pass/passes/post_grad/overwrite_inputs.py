"""Post-grad: let a fused kernel store its results over the matmuls' results that only it reads.

A checkpointed block's memory peaks in the backward of its activation. Under LoRA that kernel reads three matrices of
the MLP's width and writes four.
"""

from __future__ import annotations

import operator
from typing import Any

from torch import fx

from fp8pass._torch.tensors import fake_value
from fp8pass.kernels.codegen.program import LOADS, Program, decode
from fp8pass.kernels.quantize_rows import choose_tiling
from fp8pass.ops.matmul.dispatch import MATMUL_OPS
from fp8pass.ops.quantize import FUSED_ROWS
from fp8pass.passes.producers import aten, readers, without_views

# In a narrower row several threads may load one value, and one of them could store before another has loaded.
NARROWEST = 1024


def _is_spent(value: fx.Node, kernel: fx.Node) -> bool:
    source: Any = without_views(value)
    producer = source.args[0] if source.target is operator.getitem else source
    of_values = [reader for reader in readers(source) if reader.target != aten.sym_size.int]
    return producer.target in MATMUL_OPS and fake_value(source).is_contiguous() and of_values == [kernel]


def _inputs_by_step(program: Program) -> list[set[int]]:
    """Return the positions of the inputs that each step depends on, and has therefore loaded before it is stored."""
    found: list[set[int]] = []
    loaded = 0
    for step in program.steps:
        found.append({loaded} if step.op in LOADS else set[int]().union(*(found[arg] for arg in step.args)))
        loaded += step.op in LOADS
    return found


def overwrite_spent_inputs(graph: fx.Graph) -> None:
    kernel: Any
    for kernel in graph.find_nodes(op="call_function", target=FUSED_ROWS):
        program, inputs = decode(kernel.args[0]), kernel.args[1]
        if choose_tiling(program).twice:
            continue
        loads, needs = [step for step in program.steps if step.op in LOADS], _inputs_by_step(program)
        wide = (n for n, step in enumerate(loads) if step.op == "input" and step.width >= NARROWEST)
        spent, outputs = {n for n in wide if _is_spent(inputs[n], kernel)}, list(program.outputs)
        stores = [(needs[out.steps[0]], index) for index, out in enumerate(outputs) if out.kind == "store"]
        for needed, index in sorted(stores, key=lambda store: len(store[0])):
            form = (program.width(outputs[index]), outputs[index].dtype)
            if fitting := [n for n in sorted(needed & spent) if (loads[n].width, loads[n].dtype) == form]:
                outputs[index] = outputs[index]._replace(overwrites=fitting[0])
                spent.remove(fitting[0])
        kernel.update_arg(0, program._replace(outputs=tuple(outputs)).encode())
