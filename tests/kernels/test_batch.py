import torch

from fp8pass.kernels.codegen.batch import Batch
from fp8pass.kernels.common_scale import common_scale, common_scale_reference
from fp8pass.kernels.launch import EAGER
from fp8pass.kernels.quantize_rows import quantize_rows, quantize_rows_reference
from fp8pass.kernels.transpose_cast import transpose_cast, transpose_cast_reference
from tests.kernels.cases import BF16, E4M3, assert_same_bits


class Counting:
    empty, launches = EAGER.empty, 0

    def launch(self, *args):
        self.launches += 1
        EAGER.launch(*args)


def cast_all(device, quantize, common, transpose, *runtime):
    """Ragged matrices, among them an empty one and a single row."""
    generator = torch.Generator().manual_seed(0)
    shapes = (37, 100), (0, 100), (1, 100), (130, 100), (37, 80)
    matrices = [torch.randn(shape, generator=generator).to(device, BF16) for shape in shapes]
    scales = [2.0 ** torch.randint(-3, 3, (len(m), 1), generator=generator).to(device) for m in matrices]
    results = [result for matrix in matrices for result in quantize([matrix], E4M3, *runtime)]
    results += [*common(scales[2:], 48, *runtime), *common(scales[:1], 1, *runtime)]
    parts = (slice(2, 4), slice(0, 1), slice(4, 5))
    return results + [transpose(matrices[part], scales[part], E4M3, *runtime) for part in parts]


def test_a_batch_gives_the_bits_of_separate_calls_in_one_launch_per_warp_count(kernel_device):
    batch = Batch(runtime := Counting())
    got = cast_all(kernel_device, quantize_rows, common_scale, transpose_cast, batch)
    batch.flush()
    want = cast_all(kernel_device, quantize_rows_reference, common_scale_reference, transpose_cast_reference)
    assert_same_bits(got, want)
    assert runtime.launches == 3
