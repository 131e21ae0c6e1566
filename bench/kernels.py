"""Each kernel of a Llama-8B block's training step, in GB/s, against a device copy."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

import fp8pass
from bench.harness import tables
from bench.harness.command import record
from bench.harness.rows import Row, add_arguments
from bench.harness.timing import time_kernel
from bench.harness.workloads import LLAMA_8B, Workload
from fp8pass.demo.llama import Shape
from fp8pass.kernels.codegen.program import decode
from fp8pass.ops.library import FUSED_ROWS, FUSED_TRANSPOSE, QUANTIZE_ROWS, TRANSPOSE_CAST


class Kernel(NamedTuple):
    name: str
    op: Any
    args: Any


def _name(op: Any, args: Sequence[Any], backward: bool) -> str:
    if op in (QUANTIZE_ROWS, TRANSPOSE_CAST):
        return "quantize" if op == QUANTIZE_ROWS else f"transpose {str(args[0][0].dtype).removeprefix('torch.')}"
    program = decode(args[0])
    if op == FUSED_TRANSPOSE:
        return "norm + transpose" if program.has("tile") else "transpose bfloat16"
    return f"{'norm' if program.has('sum') else 'activation'}{' backward' if backward else ''} + quantize"


def _random_like(node: fx.Node) -> Tensor:
    like = node.meta["val"]
    extent = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
    return torch.randn(extent, device=like.device).to(like.dtype).as_strided(like.shape, like.stride())


def captured_kernels(shape: Shape, device: str = "cuda") -> Iterator[Kernel]:
    """The distinct launches that the passes make of two blocks, on random inputs."""
    nodes: dict[str, tuple[fx.Node, bool]] = {}
    graphs: list[fx.Graph] = []

    def capture(graph: fx.Graph) -> None:
        graphs.append(graph)

    torch.compiler.reset()
    task = Workload(replace(shape, layers=2)).build(device)
    task.model.compile(backend=fp8pass.fp8_backend("", when="always"), options={"post_grad_custom_post_pass": capture})
    task.step()
    for index, graph in enumerate(graphs):
        for node in graph.nodes:
            if node.target in (QUANTIZE_ROWS, TRANSPOSE_CAST, FUSED_ROWS, FUSED_TRANSPOSE):
                key = fx.node.map_arg(
                    node.args, lambda arg: (arg.meta["val"].numel(), arg.meta["val"].shape[-1], arg.meta["val"].dtype)
                )
                nodes.setdefault(f"{node.target}{key}", (node, index > 0))
    for node, backward in nodes.values():
        args: Any = fx.node.map_arg(node.args, _random_like)
        yield Kernel(_name(node.target, args, backward), node.target, args)


def _measure(shape: Shape, device: str) -> Iterator[Row]:
    seen = set()
    for name, op, args in captured_kernels(shape, device):
        inputs = [tensor for tensor in tree_leaves(args) if isinstance(tensor, Tensor)]
        matrices = [tensor for tensor in inputs if tensor.dim() > 1 and tensor.shape[-1] > 1]
        size = " + ".join(f"{tensor.numel() // tensor.shape[-1]}x{tensor.shape[-1]}" for tensor in matrices)
        if (name, size) in seen:
            continue
        seen.add((name, size))
        traffic = sum(tensor.untyped_storage().nbytes() for tensor in [*inputs, *tree_leaves(op(*args))])
        source = torch.randint(255, (traffic // 2,), dtype=torch.uint8, device=device)
        seconds, copy_seconds = (
            time_kernel(partial(op, *args)),
            time_kernel(partial(torch.empty_like(source).copy_, source)),
        )
        yield {
            "kernel": name,
            "shape": size,
            "us": seconds * 1e6,
            "gbps": traffic / seconds / 1e9,
            "copy_gbps": traffic / copy_seconds / 1e9,  # of a copy that moves as many bytes
            "share_of_copy": copy_seconds / seconds,
        }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--tiny", action="store_true", help="toy sizes on the CPU, to check the command itself")
    args = parser.parse_args()
    if not args.tiny and not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU; --tiny checks the command without one")
    rows = _measure(Workload(LLAMA_8B).tiny().shape, "cpu") if args.tiny else _measure(LLAMA_8B, "cuda")
    return record("kernels", args, rows, tables.kernels)


if __name__ == "__main__":
    sys.exit(main())
