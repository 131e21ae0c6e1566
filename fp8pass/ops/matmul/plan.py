"""The one place that chooses how a dense matmul runs, for trained and frozen linears, LoRA and the head.

`dispatch` carries a plan out with ops, and `linear/eager_frozen.py` with recorded launches. Neither chooses anything.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from fp8pass._torch import dynamo
from fp8pass._torch.tensors import Size, size_hint, static_size, statically_known_true
from fp8pass.formats import ALIGNMENT, E4M3, INT8, PER_TENSOR, Cast, Matmul
from fp8pass.kernels.launch import ceil_div, next_power_of_two
from fp8pass.kernels.matmul import configs, packed, prologue, vector
from fp8pass.kernels.matmul.codebooks import OUR_NF4, format_of
from fp8pass.ops import support
from fp8pass.recipes import EXACT_ROW

FEW_TOKENS = 128  # up to here a matmul's time goes on reading the weight
DECODED_TOKENS = 32  # up to here our matmul reads it faster than cuBLAS's FP8 ones
# With a prologue, each program quantizes the whole input. With 32 tokens Llama-8B's down projection then takes 62 us
# on an H100, and 46 in bf16. A second launch costs the host 12 us, which still leaves it under F.linear's time.
_PROLOGUE_TOKENS = 16


class Problem(NamedTuple):
    """The matmuls of one input of (rows, width) by weights of (outputs[i], width), with results in `dtype`."""

    spec: Matmul
    device: support.Device
    rows: Size
    width: Size
    outputs: Sequence[Size]
    dtype: torch.dtype


class MatmulPlan(NamedTuple):
    """How a Problem is computed.

    | `kernel` | Is |
    | --- | --- |
    | scaled | torch's FP8 matmul, with a scale per row or per tensor |
    | blocks | cuBLAS's FP8 matmul, with a scale per block |
    | adapted | our FP8 matmul, which adds LoRA's term in its epilogue |
    | packed | our matmul on a weight as it is stored, or with a tile of one token the `vector` kernel |
    | dense | torch's ordinary matmul, on a weight that is dequantized for the call |

    The `input` is quantized by a kernel of its own, or in the matmul's prologue. It may instead stay plain, or be
    rounded to its format and stay in `dtype`.
    """

    kernel: Literal["scaled", "blocks", "adapted", "packed", "dense"]
    dtype: torch.dtype  # of the result
    product: torch.dtype  # of what the kernel writes
    input: Literal["quantized", "prologue", "plain", "rounded"] = "quantized"
    tile: configs.MatmulConfig | None = None  # for our kernels
    splits: int = 1  # the partial sums that the kernel writes
    applies_scales: bool = True  # otherwise it is given ones, and the next kernel multiplies by the scales
    adds_bias: bool = True  # otherwise the next kernel does


def at_most(rows: Size, limit: int) -> bool:
    """Whether a token count is within a limit. For a dynamic count this is a guard, the only one that these ops add.

    An exported program, or a range given to mark_dynamic, promises one graph for all counts. There the answer is no
    unless the whole range is within the limit.
    """
    if statically_known_true(rows <= limit):
        return True
    if static_size(rows) is not None or size_hint(rows) is None or torch.compiler.is_exporting():
        return False
    return dynamo.is_compiling_a_frame() and dynamo.may_guard_on_sizes() and bool(rows <= limit)


def _fast_e4m3(spec: Matmul) -> bool:
    """Whether our FP8 kernels compute the matmul. They keep the tensor cores' short accumulator."""
    return spec.fast_accumulation and all(cast.format == E4M3 for cast in spec.casts)


def _scaled(problem: Problem, row_scales: bool, scale_after: bool = False) -> MatmulPlan:
    device, dtype = problem.device, problem.dtype
    refused = row_scales and not device.matmul_takes_row_scales
    # torch cannot trace row scales either when the number of rows depends on the data, as an MoE expert's does.
    if device.type == "cpu" or scale_after or refused or size_hint(problem.rows) is None:
        # bf16 has the range for an unscaled product. Where every matmul comes this way, it halves the traffic.
        product = dtype if refused and dtype == torch.bfloat16 and not scale_after else torch.float32
        return MatmulPlan("scaled", dtype, product, applies_scales=False, adds_bias=False)
    product = torch.bfloat16 if row_scales and device.lacks_rowwise_output(dtype) else dtype
    return MatmulPlan("scaled", dtype, product, adds_bias=dtype == torch.bfloat16)  # every build takes a bf16 bias


def _packed(problem: Problem, operand: torch.dtype, splittable: bool = True) -> MatmulPlan:
    """`operand` is the dtype in which the kernel reads the input."""
    spec, _, rows, width, (outputs,), dtype = problem
    few, tokens = at_most(rows, FEW_TOKENS), 128
    if few:
        tokens = min(64 if operand.itemsize == 1 else 128, max(8, next_power_of_two(static_size(rows) or 32)))
    if static_size(rows) == 1 and operand.itemsize > 1 and vector.covers(spec.rhs, static_size(width)):
        tokens = 1
    tile = configs.choose_config(tokens, operand, str(spec.rhs.format))
    splits = configs.count_splits(tile, int(outputs), size_hint(width)) if few and splittable else 1
    if operand == torch.int8:
        splits = max(splits, int(ceil_div(width, packed.MOST_INT32_TERMS)))
    return MatmulPlan("packed", dtype, dtype if splits == 1 else torch.float32, tile=tile, splits=splits)


def _weight_only(problem: Problem, input: Literal["plain", "rounded"]) -> MatmulPlan:
    has_kernel = not problem.device.why_no_kernels and format_of(problem.spec.rhs) != OUR_NF4
    if has_kernel and at_most(problem.rows, FEW_TOKENS):
        return _packed(problem, problem.dtype)._replace(input=input)
    return MatmulPlan("dense", problem.dtype, problem.dtype, input)


def runnable(spec: Matmul, device: support.Device) -> Matmul:
    """Return the matmul, or its weight-only form if the device cannot multiply in the input's format."""
    lacking = spec.lhs is not None and (device.why_no_fp8 if spec.lhs.format.is_fp8 else device.why_no_kernels)
    return Matmul(None, spec.rhs) if lacking else spec


def for_fp8_operands(problem: Problem, row_scales: bool, low_rank: bool = False) -> MatmulPlan:
    """Plan for operands that are in FP8 already, with a scale per row or per tensor. It adds no guard."""
    device, rows = problem.device, size_hint(problem.rows) or 0
    tuned = device.is_hopper and rows >= configs.WIDE.tokens
    if low_rank and _fast_e4m3(problem.spec) and (tuned or device.type == "cpu"):
        tile = configs.choose_adapted_config(rows, list(map(int, problem.outputs)), device.processors or 1)
        return MatmulPlan("adapted", problem.dtype, problem.dtype, tile=tile)
    return _scaled(problem, row_scales)


def for_stored_weight(problem: Problem) -> MatmulPlan:
    """Plan for a plain input and one weight in any stored format."""
    spec, device, rows, width, outputs, dtype = problem
    if runnable(spec, device).lhs is None:
        return _weight_only(problem, "plain")
    if spec.kernel == "int8":
        return _packed(problem, torch.int8)
    if spec.kernel == "fp8" and all(statically_known_true(size % ALIGNMENT == 0) for size in (*outputs, width)):
        if _fast_e4m3(spec) and at_most(rows, DECODED_TOKENS):
            return _packed(problem, E4M3.dtype)
        # For few tokens the row-wise kernel takes a quarter longer than the per-tensor one.
        row_scales = any(cast.block != PER_TENSOR for cast in spec.casts)
        return _scaled(problem, row_scales, row_scales and statically_known_true(rows <= FEW_TOKENS))
    if spec.kernel == "fp8_block" and not device.why_no_block_matmul and not at_most(rows, DECODED_TOKENS):
        return MatmulPlan("blocks", dtype, dtype, adds_bias=False)
    return _weight_only(problem, "rounded")


def for_eager_call(problem: Problem, input_dtype: torch.dtype) -> MatmulPlan | None:
    """Plan for a stored weight outside a compiler, where each launch costs the host more than it can save the GPU.

    Returns None unless the plan needs no more than our own launches and one matmul of torch's.
    """
    spec, device, rows, width, _, dtype = problem
    if format_of(spec.rhs) == OUR_NF4:  # only the expansion to FP8 has a kernel for it
        return None
    spec, short = runnable(spec, device), width <= packed.MOST_INT32_TERMS
    int8 = spec.kernel == "int8" and spec.lhs == Cast(INT8) and spec.outlier_threshold is None
    fp8 = spec.kernel == "fp8" and spec.lhs == EXACT_ROW and _fast_e4m3(spec)
    plain = spec.lhs is None and input_dtype == dtype
    in_two = (int8 and short) or (rows <= FEW_TOKENS and (fp8 or plain))
    if rows <= (_PROLOGUE_TOKENS if in_two else prologue.MOST_TOKENS) and prologue.input_scaling(spec) and short:
        tile = configs.choose_decode_config(rows, max(input_dtype.itemsize, dtype.itemsize), str(spec.rhs.format))
        return MatmulPlan("packed", dtype, dtype, "prologue", tile)
    if in_two and spec.lhs is not None:  # adding up splits would take a third launch
        return _packed(problem, spec.lhs.format.dtype, splittable=False)
    plan = for_stored_weight(problem)
    row_wise = fp8 and spec.rhs.per_row and dtype == torch.bfloat16 and device.matmul_takes_row_scales
    return plan if plain or (row_wise and plan.kernel == "scaled") else None
