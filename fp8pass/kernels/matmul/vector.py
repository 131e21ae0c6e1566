"""The product of one token and an int4 weight, computed in registers and without tensor cores.

Each thread takes a strip of 32 columns, which is one 16-byte load from each of the program's rows.
"""

from __future__ import annotations

import math

from fp8pass.formats import Cast
from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.matmul.codebooks import format_of

STRIP = 32


def covers(cast: Cast, width: int | None) -> bool:
    """Whether every row has its own scales, and is made of whole strips that each lie within one group."""
    rows, group = cast.block
    return format_of(cast) == "int4" and rows == 1 and bool(width) and math.gcd(width or 0, group or 0) % STRIP == 0


@jit
def choose(which: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    return tl.where(which == 0, first, tl.where(which == 1, second, third))


@jit
def _columns(values: tl.tensor) -> tuple[tl.tensor, ...]:
    """Take apart a tensor whose last two axes are 2 x 2."""
    even, odd = tl.split(values)
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@jit
def _load_eight(pointers: tl.tensor) -> tl.tensor:
    """Load eight neighbours for each thread. A thread loads at most 16 bytes at a time."""
    if pointers.dtype.element_ty.primitive_bitwidth == 32:
        first = pointers[:, None] + tl.arange(0, 4)[None, :]
        values = tl.permute(tl.join(tl.load(first), tl.load(first + 4)), (0, 2, 1))
    else:
        values = tl.load(pointers[:, None] + tl.arange(0, 8)[None, :])
    return tl.reshape(values, (pointers.shape[0], 2, 2, 2))


@jit
def _load_strip(pointers: tl.tensor) -> tuple[tl.tensor, ...]:
    return _load_eight(pointers), _load_eight(pointers + 8), _load_eight(pointers + 16), _load_eight(pointers + 24)


@jit
def fp8pass_vector_matmul(
    out: tl.tensor,
    x: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,
    data1: tl.tensor,
    scale1: tl.tensor,
    offset1: tl.tensor,
    factors1: tl.tensor,
    bias1: tl.tensor,
    start1: tl.tensor,
    data2: tl.tensor,
    scale2: tl.tensor,
    offset2: tl.tensor,
    factors2: tl.tensor,
    bias2: tl.tensor,
    start2: tl.tensor,
    outputs: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    OFFSET: tl.constexpr,
    FACTORS: tl.constexpr,
    BIAS: tl.constexpr,
    EXTRA_WEIGHTS: tl.constexpr,
    RAGGED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """A code that is masked out of its word and read as fp32 is a subnormal number: the code times 2**-149.

    That costs one instruction, and the hardware multiplies subnormals exactly and at full speed. The inputs are
    raised by 2**80 to meet them, which keeps fp32's precision for inputs from 1e-17 to 1e14.
    """
    STRIPS: tl.constexpr = WIDTH // 32
    GROUPS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    leftmost = tl.program_id(0) * OUTPUTS
    output, first = leftmost + tl.arange(0, OUTPUTS), leftmost
    if EXTRA_WEIGHTS:
        which = (leftmost >= start1).to(tl.int32) + (leftmost >= start2).to(tl.int32)
        data, scale = choose(which, data, data1, data2), choose(which, scale, scale1, scale2)
        offset, bias = choose(which, offset, offset1, offset2), choose(which, bias, bias1, bias2)
        factors = choose(which, factors, factors1, factors2)
        first -= choose(which, start1 * 0, start1, start2)
    # Rows and threads share one axis in the loads. With two, Triton's versions differ in which one the threads take.
    cell = tl.arange(0, OUTPUTS * THREADS)
    row = tl.minimum(cell // THREADS, outputs - 1 - leftmost) if RAGGED else cell // THREADS
    data = data.to(tl.pointer_type(tl.uint32)) + first.to(tl.int64) * (WIDTH // 8)
    scale, offset = scale + first.to(tl.int64) * GROUPS, offset + first.to(tl.int64) * GROUPS

    total = tl.zeros((OUTPUTS, THREADS), tl.float32)
    for start in tl.range(0, STRIPS, THREADS, num_stages=1):
        lane = start + tl.arange(0, THREADS)
        strip_x = _load_strip(x + tl.minimum(lane, STRIPS - 1) * 32)
        if FACTORS:
            strip_factors = _load_strip(factors + tl.minimum(lane, STRIPS - 1) * 32)
        # The clamp also keeps Triton from giving a thread its neighbours' scales in one wide load.
        strip = tl.minimum(start + cell % THREADS, STRIPS - 1)
        pointers = (data + strip * 4 + row * (STRIPS * 4))[:, None] + tl.arange(0, 4)[None, :]
        words = _columns(tl.reshape(tl.load(pointers, eviction_policy="evict_first"), (OUTPUTS, THREADS, 2, 2)))
        scales = tl.load(scale + strip * 32 // GROUP + row * GROUPS, eviction_policy="evict_first")
        if OFFSET:
            offsets = tl.load(offset + strip * 32 // GROUP + row * GROUPS, eviction_policy="evict_first")
        # ptxas would delay each load until its use, and the latencies would add up. The barrier keeps the loads
        # above this point, and the branch, which is always taken, keeps the arithmetic below it.
        tl.debug_barrier()
        if start > -outputs:
            dot, inputs = tl.zeros((OUTPUTS, THREADS), tl.float32), tl.zeros((THREADS,), tl.float32)
            for word in tl.static_range(4):
                values = strip_x[word]
                if FACTORS:
                    if values.dtype != tl.bfloat16 or factors.dtype.element_ty != tl.bfloat16:  # fp16 could overflow
                        values = values.to(tl.float32)
                    values *= strip_factors[word].to(values.dtype)
                halves = tl.split(values.to(tl.float32))
                for odd in tl.static_range(2):
                    columns = _columns(halves[odd])
                    for byte in tl.static_range(4):  # the last byte lies in the exponent, so it moves down first
                        code = (words[word] >> (byte // 3 * 8)) & (15 << ((byte - byte // 3) * 8 + odd * 4))
                        raised = columns[byte] * 2.0 ** (80 - (byte - byte // 3) * 8 - odd * 4)
                        dot = tl.fma(code.to(tl.float32, bitcast=True), raised[None, :], dot)
                        inputs += columns[byte]
            part = (dot * 2.0**69 - 8.0 * inputs[None, :]) * tl.reshape(scales, dot.shape).to(tl.float32)
            if OFFSET:
                part += inputs[None, :] * tl.reshape(offsets, dot.shape).to(tl.float32)
            total += part if STRIPS % THREADS == 0 else tl.where(lane[None, :] < STRIPS, part, 0.0)
    result = tl.sum(total, 1)
    if BIAS:
        result += tl.load(bias + first + tl.arange(0, OUTPUTS), mask=output < outputs).to(tl.float32)
    tl.store(out + output, result.to(out.dtype.element_ty), mask=output < outputs)
