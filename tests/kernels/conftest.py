"""Kernel tests run on the GPU, and once more on the CPU under Triton's interpreter (see test_builds.py)."""

import os

import numpy as np
import pytest
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def round_like_the_hardware():
    """The interpreter's own casts to bf16 and FP8 round wrongly and do not saturate."""
    import triton.language as tl
    from triton.runtime import interpreter

    narrow = {tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}
    bits = {1: torch.uint8, 2: torch.uint16}
    original = interpreter.InterpreterBuilder.cast_impl

    def cast(self, source, dtype, rounding=None):
        old, new = narrow.get(source.dtype.scalar), narrow.get(dtype.scalar)
        if old is None and new is None:
            return original(self, source, dtype)
        value = torch.from_numpy(np.array(source.data))
        if old is not None:
            value = value.view(old).float()
        if new is None:
            return original(self, interpreter.TensorHandle(value.numpy(), tl.float32), dtype)
        value = value.float()
        if new.itemsize == 1:
            value = value.clamp(torch.finfo(new).min, torch.finfo(new).max)
        return interpreter.TensorHandle(value.to(new).view(bits[new.itemsize]).numpy(), dtype.scalar)

    interpreter.InterpreterBuilder.cast_impl = cast
    interpreter.InterpreterBuilder.create_fp_to_fp = cast


def run_look_up(raw, ptx):
    """Run the PTX of a codebook's look-up on a matrix of bytes, and return two fp32 values for each."""

    def permute(a, b, selector):
        assert not np.any(selector & 0x8888), "a nibble's top bit would replicate a sign"
        return sum((((b << 32 | a) >> (selector >> 4 * i & 7) * 8) & 0xFF) << 8 * i for i in range(4))

    operations = {"shr.u32": np.right_shift, "and.b32": np.bitwise_and, "or.b32": np.bitwise_or, "prmt.b32": permute}
    registers = {"$4": np.ascontiguousarray(raw).view(np.uint32).astype(np.int64)}
    for line in ptx.split(";")[1:-1]:
        name, result, *operands = line.replace(",", "").split()
        values = [np.int64(int(operand, 0)) if operand[0].isdigit() else registers[operand] for operand in operands]
        registers[result] = operations[name](*values)
    pairs = np.stack([registers[f"${index}"] for index in range(4)], axis=2).astype(np.uint32)
    return pairs.reshape(len(raw), -1).view(np.float16).astype(np.float32)


def fill_gaps():
    """The interpreter has no inline assembly, and in 3.6 it calls int() on arrays, which NumPy 2.4 refuses.

    It also gives a comparison of scalars its operands' type, so the mask made from one is not boolean, and 3.9
    refuses that.
    """
    import triton.language as tl
    from triton.runtime import interpreter

    from fp8pass.kernels import _scaling, cast_strided
    from fp8pass.kernels.attention import steps
    from fp8pass.kernels.experts import gates, matmul
    from fp8pass.kernels.matmul import expand, prologue, unpack

    _scaling.reciprocal = gates.reciprocal = matmul.reciprocal = lambda x: 1.0 / x
    _scaling.nearest_integer = prologue.nearest_integer = cast_strided.nearest_integer = lambda x: tl.tensor(
        interpreter.TensorHandle(np.rint(np.nan_to_num(x.handle.data)), tl.float32), x.type
    )

    steps.to_e4m3 = lambda codes: (tl.maximum(codes, 0.0) * 2**24 + 0.5).to(tl.int8).to(tl.float8e4nv, bitcast=True)
    unpack.codes_plus_128 = lambda raw: (tl.interleave(raw & 15, raw >> 4).to(tl.float32) + 128).to(tl.bfloat16)

    expand.look_up = lambda raw, ptx: tl.tensor(
        interpreter.TensorHandle(run_look_up(raw.handle.data, getattr(ptx, "value", ptx)), tl.float32),
        tl.block_type(tl.float32, [raw.shape[0], 2 * raw.shape[1]]),
    )

    original = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch

    splat = interpreter.InterpreterBuilder.create_splat

    def keep_booleans(self, kind, scalar):
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, tl.int1)
        return splat(self, kind, scalar)

    interpreter.InterpreterBuilder.create_splat = keep_booleans


if INTERPRETED:
    round_like_the_hardware()
    fill_gaps()


@pytest.fixture(scope="session", params=["cpu" if INTERPRETED else pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request):
    return request.param
