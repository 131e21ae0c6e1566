"""Device functions that turn a stored weight's bytes into numbers.

They use no instruction that Ampere lacks. There FP8 bytes are decoded with shifts, since Triton has no e4m3 type.
"""

from __future__ import annotations

from fp8pass.kernels._triton import jit, tl


@jit
def codes_plus_128(raw: tl.tensor) -> tl.tensor:
    """Return each byte's two int4 codes plus 128 in bf16, whose low mantissa bits they fill with no conversion.

    Written with shifts and masks this takes three times the instructions, and they set the matmul's pace.
    """
    pairs = tl.inline_asm_elementwise(
        """{
        .reg .b32 high;
        shr.u32 high, $4, 4;
        prmt.b32 $0, $4, high, 0x4400; lop3.b32 $0, $0, 0x000F000F, 0x43004300, 0xEA;
        prmt.b32 $1, $4, high, 0x5511; lop3.b32 $1, $1, 0x000F000F, 0x43004300, 0xEA;
        prmt.b32 $2, $4, high, 0x6622; lop3.b32 $2, $2, 0x000F000F, 0x43004300, 0xEA;
        prmt.b32 $3, $4, high, 0x7733; lop3.b32 $3, $3, 0x000F000F, 0x43004300, 0xEA;
        }""",
        "=&r,=&r,=&r,=&r,r", [raw], tl.uint32, is_pure=True, pack=4,
    )  # fmt: skip
    even, odd = tl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.bfloat16, tl.bfloat16), is_pure=True, pack=1
    )
    return tl.interleave(even, odd)


@jit
def decode_bytes(raw: tl.tensor, FORMAT: tl.constexpr, DTYPE: tl.constexpr, HAS_FP8: tl.constexpr) -> tl.tensor:
    if FORMAT == "int4":
        if tl.int8 == DTYPE:
            value = tl.interleave(raw & 15, raw >> 4).to(tl.int8) - 8
        elif tl.bfloat16 == DTYPE:
            value = codes_plus_128(raw) - tl.full((), 136, tl.bfloat16)
        else:
            value = codes_plus_128(raw).to(tl.float32) - 136
    elif FORMAT == "int8":
        value = raw
    elif FORMAT == "e5m2":
        value = (raw.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif HAS_FP8:
        value = raw.to(tl.float8e4nv, bitcast=True)
    else:
        wide = raw.to(tl.uint16)
        value = (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.float16, bitcast=True) * 256.0
        value = tl.where((wide & 0x7F) == 0x7F, float("nan"), value)
    if tl.bfloat16 == DTYPE and (FORMAT == "e4m3" or FORMAT == "e5m2"):
        value = value.to(tl.float16).to(tl.float32)  # the direct conversion is an instruction of an eighth the rate
    return value.to(DTYPE)


@jit
def _per_group(
    pointer: tl.tensor, step: tl.tensor, row_scales: tl.tensor, GROUP: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Load the scales or offsets for one step of BLOCK_K columns, given a pointer to each row's first."""
    if GROUP == 0:
        result = tl.load(pointer)
    elif GROUP >= BLOCK_K:
        result = tl.load(pointer + step // (GROUP // BLOCK_K))
    else:
        group = (step * (BLOCK_K // GROUP) + tl.arange(0, BLOCK_K // GROUP))[None, :]
        found = tl.load(pointer + group, mask=group < row_scales, other=0.0)
        result = tl.broadcast_to(found[:, :, None], (found.shape[0], BLOCK_K // GROUP, GROUP))
        result = tl.reshape(result, (found.shape[0], BLOCK_K))
    return result


@jit
def load_weights(
    data: tl.tensor,
    row_bytes: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    step: tl.tensor,
    row_scales: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    SCALED: tl.constexpr,
    OFFSET: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> tl.tensor:
    """Load one step of BLOCK_K columns of the rows that the pointers lead to. Values past the width are finite."""
    PER_BYTE: tl.constexpr = 2 if FORMAT == "int4" else 1
    byte = (step * (BLOCK_K // PER_BYTE) + tl.arange(0, BLOCK_K // PER_BYTE))[None, :]
    raw = tl.load(data + byte, mask=byte < row_bytes, other=0)
    if SCALED:
        WIDE: tl.constexpr = DTYPE if scale.dtype.element_ty == DTYPE else tl.float32
        value = decode_bytes(raw, FORMAT, WIDE, HAS_FP8) * _per_group(scale, step, row_scales, GROUP, BLOCK_K)
        if OFFSET:
            value += _per_group(offset, step, row_scales, GROUP, BLOCK_K)
        result = value.to(DTYPE)
    else:
        result = decode_bytes(raw, FORMAT, DTYPE, HAS_FP8)
    return result


@jit
def times_factors(values: tl.tensor, factors: tl.tensor, k: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Multiply a tile of the columns `k` by their factors, in the tile's own dtype if the factors have it too."""
    found = tl.load(factors + k, mask=k < width, other=0.0)
    if found.dtype == values.dtype:
        result = values * found
    else:
        result = (values.to(tl.float32) * found.to(tl.float32)).to(values.dtype)
    return result
