"""What can be known of the adapters' kernels without a GPU, and their memory accesses with one."""

import pytest

from fp8pass.kernels.matmul.adapted import adapted_matmul
from fp8pass.kernels.matmul.configs import NARROW, WIDE
from tests.harness import assert_fp8, results
from tests.kernels.test_adapters import BF16, launch_matmul, launch_on_copies, launch_thin_kernels, matmul_operands
from tests.kernels.test_builds import AheadOfTime
from tests.passes.test_adapters import adapted, compiled, tokens
from tests.sanitizer import assert_no_bad_access


@pytest.mark.parametrize(("capability", "tile", "memory", "kilobytes"), [(89, NARROW, 64, 99), (90, WIDE, 192, 227)])
def test_the_kernels_compile_and_fit(capability, tile, memory, kilobytes):
    runtime = AheadOfTime(capability)
    launch_matmul("cpu", tile, runtime)
    launch_thin_kernels("cpu", 128, BF16, memory << 10, runtime)
    assert len(runtime.cubins) == 4 and runtime.shared_memory <= kilobytes << 10


def test_hoppers_tensor_cores_run_while_the_next_tile_loads():
    """If ptxas cannot prove that safe, it waits for each of a tile's four instructions, which `gsb0` marks."""
    runtime = AheadOfTime(90)
    adapted_matmul(*matmul_operands("cpu", 256, 1024, [256], 1, 16, BF16, BF16, "rows"), runtime, tile=WIDE)
    instructions = [line for line in runtime.compiled.asm["sass"].splitlines() if "QGMMA" in line]
    assert len(instructions) == 4 * sum("gsb0" in line for line in instructions) > 0


@pytest.mark.parametrize(("card", "ours", "torchs"), [("H100", 2, 0), ("RTX 4090", 0, 3)])
def test_a_card_that_our_matmul_does_not_suit_gets_torchs(fake_cuda, card, ours, torchs):
    fake_cuda.card, fake_cuda.build = card, False
    (model, plain), x = adapted("cpu", dtype=BF16), tokens("cpu", dtype=BF16)
    assert_fp8(results(model, x, call=compiled(model)), results(plain, x))
    forward, backward = fake_cuda.launches("forward"), fake_cuda.launches("backward")
    assert (forward["adapted_matmul"], fake_cuda.matmuls("forward")["_scaled_mm"]) == (ours, torchs)
    assert (backward["adapted_matmul"], fake_cuda.matmuls("backward")["_scaled_mm"]) == (ours, 2 - ours)
    assert (forward["pack_adapters_batch"], forward["project"], backward["adapter_grads"]) == (1, 2, 2)
    assert not fake_cuda.python_calls("forward") and not fake_cuda.python_calls("backward")


@pytest.mark.gpu
def test_compute_sanitizer_finds_nothing_on_ragged_shapes():
    assert_no_bad_access(launch_on_copies)
