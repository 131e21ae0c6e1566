"""The attention kernel for Hopper, in Gluon, which is Triton with explicit layouts, barriers and roles for warps.

A tile's softmax takes about as long as its matmuls, so the tensor cores stay busy only if other warps use them then.
Plain Triton keeps a program's warps in step. Here one warp copies tiles into a ring of buffers, and groups of four
warps, each with 64 queries, read them at their own pace. Importing this module needs a Triton that has Gluon.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fp8pass.kernels.attention import steps
from fp8pass.kernels.attention.casts import TILE, head_start
from fp8pass.kernels.launch import Runtime, ceil_div

# Triton 3.6 has the second name of each pair, and later versions have the first.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
# Triton 3.9 gives each matmul its own copy of an operand that is in registers, and 3.6 does not.
COPIES_OPERANDS = gl.constexpr(tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9))

# The number of warp groups, by head size. With heads of 128 the registers hold only two groups.
WARP_GROUPS = {64: 3, 128: 2}
STAGES = 4  # a power of two


@gluon.constexpr_function
def result_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 32])


@gluon.constexpr_function
def shared_layout(columns: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=columns, element_bitwidth=8, rank=2)


@gluon.jit
def copy_tiles(
    key_tiles: tma.tensor_descriptor,
    value_tiles: tma.tensor_descriptor,
    ring: gl.tuple,
    sizes: gl.tuple,
    GROUP: gl.constexpr,
    CAUSAL: gl.constexpr,
    ROWS: gl.constexpr,
) -> None:
    key_ring, value_ring, filled, freed, _ = ring
    blocks, queries, keys, _heads = sizes
    STAGES: gl.constexpr = key_ring.shape[0]
    TILE: gl.constexpr = key_ring.shape[1]
    D: gl.constexpr = key_ring.shape[2]
    turn = 0
    for block in range(gl.program_id(0), blocks, gl.num_programs(0)):
        head, first = steps.place(block, queries, GROUP, ROWS)
        start = head // GROUP * ((keys + TILE - 1) // TILE)
        for tile in range(start, start + steps.count_tiles(first + ROWS, keys, CAUSAL, TILE)):
            slot = turn & (STAGES - 1)
            mbarrier.wait(freed.index(slot), (turn // STAGES & 1) ^ 1)  # a new barrier counts as having ended phase 1
            mbarrier.expect(filled.index(slot), 2 * TILE * D)
            async_load(key_tiles, [tile * TILE, 0], filled.index(slot), key_ring.index(slot))
            async_load(value_tiles, [tile * D, 0], filled.index(slot), value_ring.index(slot))
            turn += 1


@gluon.jit
def wait_for_tile(ring: gl.tuple, turn: gl.tensor) -> gl.tensor:
    """Return the slot that the program's tile number `turn` is in."""
    STAGES: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[2].index(turn & (STAGES - 1)), ((turn & STAGES) != 0).to(gl.int32))
    return turn & (STAGES - 1)


@gluon.jit
def free(ring: gl.tuple, slot: gl.tensor) -> None:
    barrier()  # one thread arrives for all four warps
    mbarrier.arrive(ring[3].index(slot))


@gluon.jit
def start_matmul(a: gl.tensor, b: gl.shared_memory_descriptor, DTYPE: gl.constexpr) -> gl.tensor:
    """Start `a @ b.T`."""
    COLUMNS: gl.constexpr = b.shape[0]
    unused = gl.zeros((64, COLUMNS), DTYPE, result_layout(COLUMNS))
    return hopper.warpgroup_mma(a, b.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def as_operand(p: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(p, gl.DotOperandLayout(0, result_layout(COLUMNS), 4), assert_trivial=True)


@gluon.jit
def by_row(x: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, result_layout(COLUMNS)), assert_trivial=True)


@gluon.jit
def either(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """Combine two equal values. A reduction with this function drops an axis and costs nothing."""
    return a


@gluon.jit
def add_tile(
    x: gl.shared_memory_descriptor,
    logits: gl.tensor,
    scale: gl.tensor,
    exponent: gl.tensor,
    sums: gl.tuple,
    ring: gl.tuple,
    turn: gl.tensor,
    mask: gl.tensor,
) -> tuple:
    """Return the sums with a tile added, and the next tile's logits, which the tensor cores compute meanwhile.

    A tile with a mask is the last one, and has no next.
    """
    TILE: gl.constexpr = ring[0].shape[1]
    D: gl.constexpr = x.shape[1]
    result, total, levels = sums
    codes, largest = steps.unrounded_codes(logits, mask, scale)
    p, slot = steps.to_e4m3(as_operand(codes, D)), turn & (ring[0].shape[0] - 1)
    if mask is None:
        next_slot = wait_for_tile(ring, turn + 1)
    if COPIES_OPERANDS and D == 64:
        # Three warp groups have no registers for two copies of `p` and the next logits, so one copy is freed first.
        row_sums = start_matmul(as_operand(p, 8), ring[4], gl.float32)
        product = start_matmul(as_operand(p, D), ring[1].index(slot), gl.float32)
        row_sums = hopper.warpgroup_mma_wait(1, deps=[row_sums])
    else:
        product = start_matmul(as_operand(p, D), ring[1].index(slot), gl.float32)
        row_sums = start_matmul(as_operand(p, 8), ring[4], gl.float32)
    if mask is None:
        pending = start_matmul(x, ring[0].index(next_slot), gl.int32)
    carry, result_carry, levels = steps.next_levels(levels, largest, exponent)
    row_sums, product = hopper.warpgroup_mma_wait(1 if mask is None else 0, deps=[row_sums, product])
    free(ring, slot)
    result = result * by_row(result_carry, D)[:, None] + product
    total = total * carry + by_row(gl.reduce(row_sums, 1, either), TILE)
    if mask is None:
        logits = hopper.warpgroup_mma_wait(0, deps=[pending])
    return (result, total, levels), logits


@gluon.jit
def attend(
    operands: gl.tuple,
    ring: gl.tuple,
    sizes: gl.tuple,
    x_shared: gl.shared_memory_descriptor,
    GROUP: gl.constexpr,
    CAUSAL: gl.constexpr,
    ROWS: gl.constexpr,
    OFFSET: gl.constexpr,
) -> None:
    """Compute the results of 64 queries, from `OFFSET` on, in each of the program's blocks of queries."""
    out, q, scales, smoothing, out_strides, q_strides, scale = operands
    blocks, queries, keys, heads = sizes
    TILE: gl.constexpr = ring[0].shape[1]
    D: gl.constexpr = ring[0].shape[2]
    MEMORY: gl.constexpr = gl.BlockedLayout([1, 8], [256 // D, D // 8], [4, 1], [1, 0])
    LOGITS: gl.constexpr = result_layout(TILE)
    turn = 0
    for block in range(gl.program_id(0), blocks, gl.num_programs(0)):
        head, first = steps.place(block, queries, GROUP, ROWS)
        row = first + OFFSET + gl.arange(0, 64, gl.SliceLayout(1, MEMORY))[:, None]
        channel = gl.arange(0, D, gl.SliceLayout(0, MEMORY))
        source = head_start(q, q_strides, head, heads) + row.to(gl.int64) * q_strides[2] + channel[None, :]
        factor = gl.load(smoothing + (head // GROUP * 2 + 1) * D + channel) * scale
        x, x_scale = steps.quantize_queries(gl.load(source, row < queries, other=0.0), factor)
        x_shared.store(x)
        hopper.fence_async_shared()
        barrier()
        x_scale = gl.convert_layout(x_scale, gl.SliceLayout(1, LOGITS))
        sums = gl.zeros((64, D), gl.float32, result_layout(D)), gl.zeros_like(x_scale), steps.first_levels(x_scale)
        tile_scales = scales + (head // GROUP * ((keys + TILE - 1) // TILE)).to(gl.int64) * (2 + TILE)
        last = steps.count_tiles(first + OFFSET + 64, keys, CAUSAL, TILE) - 1  # the only one that may be masked
        key_scale, column = gl.load(tile_scales), gl.arange(0, TILE, gl.SliceLayout(0, LOGITS))
        pending = start_matmul(x_shared, ring[0].index(wait_for_tile(ring, turn)), gl.int32)
        logits = hopper.warpgroup_mma_wait(0, deps=[pending])
        for tile in range(last):
            logits = steps.apply_multiples(logits, key_scale, tile_scales, column)
            unit, exponent = x_scale * gl.abs(key_scale), gl.load(tile_scales + 1)
            tile_scales += 2 + TILE
            key_scale = gl.load(tile_scales)  # a tile ahead, to hide the load
            sums, logits = add_tile(x_shared, logits, unit, exponent, sums, ring, turn + tile, None)
        logits = steps.apply_multiples(logits, key_scale, tile_scales, column)
        column += last * TILE
        mask = steps.visible(first + OFFSET + gl.arange(0, 64, gl.SliceLayout(1, LOGITS)), column, keys, CAUSAL)
        unit, exponent = x_scale * gl.abs(key_scale), gl.load(tile_scales + 1)
        result, total, levels = add_tile(x_shared, logits, unit, exponent, sums, ring, turn + last, mask)[0]
        count = steps.count_tiles(first + ROWS, keys, CAUSAL, TILE)
        if last + 1 < count:  # a causal mask hides the block's last tile from this group
            free(ring, wait_for_tile(ring, turn + last + 1))
        turn += count
        result = gl.convert_layout(steps.normalize(result, by_row(total, D), levels).to(out.dtype.element_ty), MEMORY)
        target = head_start(out, out_strides, head, heads) + row.to(gl.int64) * out_strides[2] + channel[None, :]
        gl.store(target, result, row < queries)


@gluon.jit(do_not_specialize=["queries", "keys", "heads", "blocks"])  # so that one build serves every length
def fp8pass_attention_hopper(
    out: gl.tensor,
    q: gl.tensor,
    key_tiles: tma.tensor_descriptor,
    value_tiles: tma.tensor_descriptor,
    scales: gl.tensor,
    smoothing: gl.tensor,
    out_strides: gl.tuple,
    q_strides: gl.tuple,
    queries: gl.tensor,
    keys: gl.tensor,
    heads: gl.tensor,
    blocks: gl.tensor,
    scale: gl.tensor,
    GROUP: gl.constexpr,
    CAUSAL: gl.constexpr,
    D: gl.constexpr,
    TILE: gl.constexpr,
    WARP_GROUPS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    x = gl.allocate_shared_memory(gl.int8, (WARP_GROUPS, 64, D), shared_layout(D))
    # 0x38 is 1 in e4m3. Given a conversion of 1.0 instead, ptxas 12.8 leaves half of each word undefined.
    ones = gl.full((8, TILE), 0x38, gl.int8, gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
    ones = ones.to(gl.float8e4nv, bitcast=True)
    ring = (
        gl.allocate_shared_memory(gl.int8, (STAGES, TILE, D), key_tiles.layout),
        gl.allocate_shared_memory(gl.float8e4nv, (STAGES, D, TILE), value_tiles.layout),
        gl.allocate_shared_memory(gl.int64, (STAGES, 1), mbarrier.MBarrierLayout()),  # a slot is filled
        gl.allocate_shared_memory(gl.int64, (STAGES, 1), mbarrier.MBarrierLayout()),  # a slot is free again
        gl.allocate_shared_memory(gl.float8e4nv, (8, TILE), shared_layout(TILE), ones),  # to sum the probabilities
    )
    for slot in gl.static_range(STAGES):
        mbarrier.init(ring[2].index(slot), count=1)
        mbarrier.init(ring[3].index(slot), count=WARP_GROUPS)
    hopper.fence_async_shared()
    operands, sizes = (out, q, scales, smoothing, out_strides, q_strides, scale), (blocks, queries, keys, heads)
    ROWS: gl.constexpr = 64 * WARP_GROUPS
    # The last two lists give the warps and the registers of each function but the first.
    if WARP_GROUPS == 2:
        gl.warp_specialize(
            [
                (attend, (operands, ring, sizes, x.index(0), GROUP, CAUSAL, ROWS, gl.constexpr(0))),
                (attend, (operands, ring, sizes, x.index(1), GROUP, CAUSAL, ROWS, gl.constexpr(64))),
                (copy_tiles, (key_tiles, value_tiles, ring, sizes, GROUP, CAUSAL, ROWS)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (attend, (operands, ring, sizes, x.index(0), GROUP, CAUSAL, ROWS, gl.constexpr(0))),
                (attend, (operands, ring, sizes, x.index(1), GROUP, CAUSAL, ROWS, gl.constexpr(64))),
                (attend, (operands, ring, sizes, x.index(2), GROUP, CAUSAL, ROWS, gl.constexpr(128))),
                (copy_tiles, (key_tiles, value_tiles, ring, sizes, GROUP, CAUSAL, ROWS)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )


def launch(arguments: dict[str, Any], runtime: Runtime) -> None:
    """Each multiprocessor gets one program, so that a group's loads and stores overlap with the others' matmuls.

    Under a causal mask the blocks differ in length. Each is then a program, which the card balances better.
    """
    (batch, heads, queries, width), device = arguments["q"].shape, arguments["q"].device
    descriptors = {
        name: TensorDescriptor.from_tensor(arguments[name], block, shared_layout(block[1]))
        for name, block in (("key_tiles", [TILE, width]), ("value_tiles", [width, TILE]))
    }
    blocks = batch * heads * ceil_div(queries, 64 * WARP_GROUPS[width])
    processors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
    arguments = {**arguments, **descriptors, "blocks": blocks, "WARP_GROUPS": WARP_GROUPS[width], "STAGES": STAGES}
    runtime.launch(fp8pass_attention_hopper, blocks if arguments["CAUSAL"] else min(blocks, processors), 4, arguments)
