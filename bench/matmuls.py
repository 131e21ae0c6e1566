"""Alternatives to the matmuls that fp8pass emits: merged projections, and epilogues for SwiGLU and for LoRA."""

import argparse
import sys
from collections.abc import Callable, Iterator
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from bench.harness import tables
from bench.harness.command import record
from bench.harness.rows import Row, add_arguments
from bench.harness.timing import time_kernel
from bench.harness.workloads import LLAMA_1B, LLAMA_8B
from bench.kernels import captured_kernels
from fp8pass.demo.llama import Shape
from fp8pass.formats import Matmul
from fp8pass.kernels.matmul.adapted import Weight
from fp8pass.ops.linear.low_rank import LowRank, matmuls_plus
from fp8pass.ops.matmul.scaled_mm import scaled_matmul
from fp8pass.ops.quantize import Quantized, quantize
from fp8pass.recipes import ROW

TILE, RANK = 128, 16


@triton.jit
def gated_matmul(
    x: tl.tensor,
    weights: tl.tensor,
    x_scale: tl.tensor,
    weight_scale: tl.tensor,
    gate_out: tl.tensor,
    up_out: tl.tensor,
    product_out: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    TILE: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    """A persistent matmul whose weight rows alternate, in runs of TILE, between gate and up."""
    across: tl.constexpr = N // TILE
    for tile in tl.range(tl.program_id(0), M // TILE * across, tl.num_programs(0), flatten=FLATTEN):
        top = (tile // (8 * across) * 8 + tile % 8) * TILE  # eight row tiles at a time share the weights in L2
        left = tile % (8 * across) // 8 * TILE
        total = tl.zeros((TILE, 2 * TILE), tl.float32)
        for k in range(K // TILE):
            total = tl.dot(x.load([top, k * TILE]), weights.load([2 * left, k * TILE]).T, total)
        total *= tl.load(x_scale + top + tl.arange(0, TILE))[:, None]
        total *= tl.load(weight_scale + 2 * left + tl.arange(0, 2 * TILE))[None, :]
        gate, up = total.reshape(TILE, 2, TILE).permute(0, 2, 1).split()
        gate_out.store([top, left], gate.to(tl.bfloat16))
        up_out.store([top, left], up.to(tl.bfloat16))
        product_out.store([top, left], (gate * tl.sigmoid(gate) * up).to(tl.bfloat16))


def _with_epilogue(x: Quantized, weights: Quantized, flatten: bool) -> Quantized:
    (rows, depth), width = x.data.shape, weights.data.shape[0] // 2
    results = [x.data.new_empty(rows, width, dtype=torch.bfloat16) for _ in range(3)]
    gated_matmul[(torch.cuda.get_device_properties(0).multi_processor_count,)](
        TensorDescriptor.from_tensor(x.data, [TILE, TILE]),
        TensorDescriptor.from_tensor(weights.data, [2 * TILE, TILE]),
        x.scale,
        weights.scale,
        *(TensorDescriptor.from_tensor(result, [TILE, TILE]) for result in results),
        rows,
        width,
        depth,
        TILE,
        flatten,
        num_warps=8,
        num_stages=3,
    )
    return quantize(results[-1:], ROW)  # a tile cannot know its rows' maxima


def _separately(x: Quantized, *weights: Quantized) -> list[Tensor]:
    return [scaled_matmul(x, weight, torch.bfloat16, fast=True) for weight in weights]


def _cases(shape: Shape) -> Iterator[tuple[str, int, Callable[[], object]]]:
    def operand(rows: int, size: float = 0.02) -> Quantized:
        return quantize([torch.randn(rows, shape.width, device="cuda") * size], ROW)

    x, kv = operand(shape.tokens, 1), shape.kv_heads * shape.head_size
    yield (
        "q, k, v: three matmuls (used)",
        shape.width + 2 * kv,
        partial(_separately, x, *map(operand, (shape.width, kv, kv))),
    )
    qkv = operand(shape.width + 2 * kv)
    yield "q, k, v: one matmul, v copied out", shape.width + 2 * kv, lambda: _separately(x, qkv)[0][:, -kv:].clone()
    both = operand(2 * shape.ffn)
    gate, up = (
        Quantized(*(t.view(-1, 2, TILE, t.shape[1])[:, half].flatten(0, 1) for t in both[:2])) for half in (0, 1)
    )
    yield "gate, up: two matmuls (used)", 2 * shape.ffn, partial(_separately, x, gate, up)
    yield "gate, up: one matmul", 2 * shape.ffn, partial(_separately, x, both)

    swiglu = next(k for k in captured_kernels(shape) if k.name == "activation + quantize")

    def unfused() -> list[Tensor]:
        return swiglu.op(swiglu.args[0], _separately(x, gate, up))

    data, scale = unfused()
    yield "gate, up, then SwiGLU + quantize (used)", 2 * shape.ffn, unfused
    for flatten, loop in ((True, "flattened"), (False, "nested")):
        got = _with_epilogue(x, both, flatten)
        _check(got.data.float() * got.scale, data.float() * scale)
        case = f"Triton matmul with SwiGLU epilogue, {loop} loops, then quantize"
        yield case, 2 * shape.ffn, partial(_with_epilogue, x, both, flatten)
    yield from _adapter_cases(x, gate, up)


def _adapter_cases(x: Quantized, *bases: Quantized) -> Iterator[tuple[str, int, Callable[[], object]]]:
    weights, outputs = [Weight(base.data, base.scale, None) for base in bases], sum(len(base.data) for base in bases)
    thin = torch.randn(len(bases), len(x.data), RANK, device="cuda", dtype=torch.bfloat16)
    ups = torch.randn(len(bases), RANK, len(bases[0].data), device="cuda", dtype=torch.bfloat16)

    def apart() -> list[Tensor]:
        return [result.addmm_(t, up) for result, t, up in zip(_separately(x, *bases), thin, ups, strict=True)]

    term = LowRank(thin, ups.flatten(), 0)
    fused = partial(matmuls_plus, x, weights, Matmul(ROW, ROW, fast_accumulation=True), torch.bfloat16, term)
    _check(torch.cat(fused()).float(), torch.cat(apart()).float())
    yield "gate, up, then their adapters' `addmm_`", outputs, apart
    yield "gate, up, with their adapters in the epilogue (used)", outputs, fused


def _check(got: Tensor, want: Tensor) -> None:
    if not (got - want).norm() <= 0.03 * want.norm():
        raise RuntimeError("the Triton matmul's result is wrong, so its time means nothing")


def _measure() -> Iterator[Row]:
    for shape in (LLAMA_8B, LLAMA_1B):
        for case, outputs, run in _cases(shape):
            seconds = time_kernel(run)
            tflops = 2e-12 * shape.tokens * shape.width * outputs / seconds
            yield {
                "case": case,
                "shape": f"{shape.tokens}x{shape.width}x{outputs}",
                "us": seconds * 1e6,
                "tflops": tflops,
            }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a Hopper GPU")
    return record("matmuls", args, _measure(), tables.matmuls)


if __name__ == "__main__":
    sys.exit(main())
