"""The kernels of LoRA adapters against their references, on shapes that fill no tile."""

import os

import pytest
import torch

from fp8pass.kernels import low_rank
from fp8pass.kernels.launch import EAGER
from fp8pass.kernels.matmul.adapted import Weight, adapted_matmul, adapted_matmul_reference
from fp8pass.kernels.matmul.configs import NARROW, WIDE
from tests.harness import error
from tests.kernels.cases import BF16, E4M3

F16, F32 = torch.float16, torch.float32
MEMORY = 64 << 10


def sixteen_bits(dtype, device):
    """Triton's interpreter multiplies bf16 as if it were an integer."""
    return F16 if dtype == BF16 and device == "cpu" else dtype


def matmul_operands(device, rows, k, widths, adapters, rank, dtype, thin_dtype, scales):
    def scale(count):
        return torch.rand(1 if scales == "tensor" else count, 1) + 0.5

    with torch.device(device):
        weights = [
            Weight(torch.randn(n, k).to(E4M3), scale(n) if scales else None, torch.randn(n) if n % 32 else None)
            for n in widths
        ]
        thin = torch.randn(adapters, rows, rank, dtype=thin_dtype)
        packed = torch.randn(48 + adapters // len(widths) * rank * sum(widths), dtype=thin_dtype)
        return torch.randn(rows, k).to(E4M3), scale(rows), weights, thin, packed, 48, dtype


def launch_thin_kernels(device, rank, dtype, memory, *runtime, widest=10_000):
    widths, padded = [widest, 48, 16], low_rank.padded_rank(rank)
    with torch.device(device):
        x, *grads = (torch.randn(77, width, dtype=dtype) for width in (272, *widths))
        downs, ups = [torch.randn(rank, 272)] * 3, [torch.randn(width, rank) for width in widths]
    packed = low_rank.pack_adapters(downs, ups, dtype, *runtime)
    thin = low_rank.project([x], packed, 0, padded, [2.0] * 3, memory, *runtime)
    low_rank.project(grads, packed, 3 * 272 * padded, padded, [2.0] * 3, memory, *runtime)
    low_rank.adapter_grads([x], grads, thin, thin, rank, F32, memory, *runtime)


def launch_matmul(device, tile, *runtime):
    adapted_matmul(*matmul_operands(device, 131, 144, [272, 32, 16], 3, 16, BF16, BF16, "rows"), *runtime, tile=tile)


class OnCopies:
    """A Runtime that launches on copies of CPU tensors, so that a sanitizer meets none of torch's own kernels."""

    empty = staticmethod(EAGER.empty)

    def launch(self, kernel, grid, warps, arguments):
        copies = {name: value.cuda() if torch.is_tensor(value) else value for name, value in arguments.items()}
        EAGER.launch(kernel, grid, warps, copies)
        torch.cuda.synchronize()


def launch_on_copies():
    for tile in (WIDE, NARROW) if torch.cuda.get_device_capability()[0] == 9 else (NARROW,):
        launch_matmul("cpu", tile, OnCopies())
    launch_thin_kernels("cpu", 5, BF16, MEMORY, OnCopies())


@pytest.mark.parametrize(
    ("rows", "k", "widths", "adapters", "rank", "dtype", "thin_dtype", "scales", "tile"),
    [
        (1, 16, [16], 1, 16, BF16, BF16, "rows", NARROW),
        (131, 144, [288], 3, 16, BF16, BF16, None, WIDE),
        (1100, 256, [272, 32, 16, 64], 4, 128, F16, F16, "rows", WIDE),
        (37, 48, [64, 80], 2, 64, BF16, F32, "tensor", WIDE),
        (130, 272, [144], 1, 32, F32, F32, "rows", NARROW),
    ],
)
def test_the_matmul_adds_low_rank_products(
    kernel_device, rows, k, widths, adapters, rank, dtype, thin_dtype, scales, tile
):
    thin_dtype = sixteen_bits(thin_dtype, kernel_device)
    operands = matmul_operands(kernel_device, rows, k, widths, adapters, rank, dtype, thin_dtype, scales)
    for got, want in zip(adapted_matmul(*operands, tile=tile), adapted_matmul_reference(*operands), strict=True):
        assert got.dtype == dtype and error(got, want) < 4e-3


@pytest.mark.parametrize(
    ("rows", "k", "widths", "rank", "shared", "dtype", "thin_dtype"),
    [
        (1, 16, [16], 4, True, BF16, BF16),
        (77, 272, [80, 16, 48], 16, True, BF16, BF16),
        (150, 48, [272, 16, 32, 80], 24, False, F16, F16),
        (37, 80, [48, 96, 16], 64, True, BF16, F32),
        (40, 32, [16, 48], 128, True, BF16, BF16),
    ],
)
def test_the_thin_matmuls(kernel_device, rows, k, widths, rank, shared, dtype, thin_dtype):
    dtype, thin_dtype = sixteen_bits(dtype, kernel_device), sixteen_bits(thin_dtype, kernel_device)
    with torch.device(kernel_device):
        downs, ups = [torch.randn(rank, k) for _ in widths], [torch.randn(width, rank) for width in widths]
        inputs = [torch.randn(rows, k, dtype=dtype) for _ in widths[: 1 if shared else None]]
        grads = [torch.randn(rows, width, dtype=dtype) for width in widths]
    packed = low_rank.pack_adapters(downs, ups, thin_dtype)
    assert torch.equal(packed, low_rank.pack_adapters_reference(downs, ups, thin_dtype))

    padded, scales, thin = low_rank.padded_rank(rank), [0.3, 2.0, -1.0, 4.0][: len(widths)], []
    for matrices, start in ((inputs, 0), (grads, len(widths) * padded * k)):
        thin.append(low_rank.project(matrices, packed, start, padded, scales, MEMORY))
        want = low_rank.project_reference(matrices, packed, start, padded, scales, MEMORY)
        assert error(thin[-1], want) < (1e-5 if thin_dtype == F32 else 2e-3)
    operands = (inputs, grads, *thin, rank, F32, MEMORY)
    assert error(low_rank.adapter_grads(*operands), low_rank.adapter_grads_reference(*operands)) < 1e-5


class BoundsChecked:
    """A Runtime under which the interpreter compares every address with the tensors of the launch."""

    empty = staticmethod(EAGER.empty)

    def __init__(self, monkeypatch):
        from triton.runtime.interpreter import InterpreterBuilder

        self.accesses = self.strays = 0
        for name, mask_at in (("create_masked_load", 0), ("create_masked_store", 1)):
            monkeypatch.setattr(InterpreterBuilder, name, self._checking(getattr(InterpreterBuilder, name), mask_at))

    def _checking(self, access, mask_at):
        def checked(builder, pointers, *args, **kwargs):
            used = pointers.data[args[mask_at].data.astype(bool)]
            self.accesses += used.size
            self.strays += int((sum((start <= used) & (used < end) for start, end in self._ranges) == 0).sum())
            return access(builder, pointers, *args, **kwargs)

        return checked

    def launch(self, kernel, grid, warps, arguments):
        self._ranges = [(t.data_ptr(), t.data_ptr() + t.nbytes) for t in arguments.values() if torch.is_tensor(t)]
        EAGER.launch(kernel, grid, warps, arguments)


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs Triton's interpreter")
def test_no_access_leaves_its_tensors(monkeypatch):
    runtime = BoundsChecked(monkeypatch)
    launch_matmul("cpu", WIDE, runtime)
    launch_thin_kernels("cpu", 5, F16, MEMORY, runtime, widest=144)
    assert runtime.accesses > 100_000 and runtime.strays == 0

    x, packed = torch.ones(3, 32, dtype=F16), torch.ones(16 * 32 + 1, dtype=F16)
    low_rank.project([x], packed[:-1], 1, 16, [1.0], MEMORY, runtime)
    assert runtime.strays == 1
