"""The range attention's kernels build for every card, and their tiles fit its shared memory."""

import pytest
import torch

from fp8pass.kernels.range_attention import ranges
from fp8pass.kernels.range_attention.backward import backward
from fp8pass.kernels.range_attention.forward import forward
from fp8pass.kernels.range_attention.tiles import HOPPER, choose_tiles
from fp8pass.kernels.take_rows import take_rows
from tests.kernels.test_builds import AheadOfTime


@pytest.mark.parametrize("size", HOPPER)
@pytest.mark.parametrize(
    ("capability", "kilobytes", "dropout"), [(80, 99, 0.0), (89, 99, 0.1), (90, 227, 0.0), (90, 227, 0.1)]
)
def test_the_attention_kernels_compile_and_fit(capability, kilobytes, dropout, size):
    runtime, tiles = AheadOfTime(capability), choose_tiles(divmod(capability, 10), size, dropout)
    q, k = (torch.empty(1, 256, heads, size, dtype=torch.bfloat16).transpose(1, 2) for heads in (8, 2))
    seed = torch.tensor([1]) if dropout else None
    settings = (torch.empty(1, 4, 256, dtype=torch.int32), seed, 0.1, dropout, tiles, runtime)
    out, log_sum = forward(q, k, k, *settings)
    backward(out, q, k, k, out, log_sum, *settings)
    assert len(runtime.cubins) == 4 and runtime.shared_memory <= kilobytes * 1024
    assert ("wgmma" in runtime.compiled.asm["ptx"]) == (capability == 90)


@pytest.mark.parametrize("length", [1, 37])
def test_the_small_kernels_compile(length):
    runtime, bounds = AheadOfTime(90), torch.zeros(2, length, dtype=torch.int64)
    ranges.make_ranges(bounds, bounds, runtime)
    ranges.mask_spans(torch.ones(2, 1, length, length, dtype=torch.bool), runtime)
    take_rows(torch.ones(2, length), bounds[0].int(), runtime)
    assert len(runtime.cubins) == 3
