"""What can be known of the kernels without a GPU, and their memory accesses with one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fp8pass.kernels.balance import balance
from fp8pass.kernels.common_scale import common_scale
from fp8pass.kernels.rowwise import quantize_rows, run_rows
from fp8pass.kernels.transposed import transpose_cast
from tests.kernels.cases import BF16, E4M3, E5M2, gated, inputs_for, modulated_norm

triton = pytest.importorskip("triton")
FOLDER = Path(__file__).parent
ROOT = FOLDER.parents[1]


def launch_every_kernel(device, *runtime):
    """On ragged shapes."""
    x, scale = torch.randn(37, 100, device=device), torch.ones(37, 1, device=device)
    for source, dtype in ((BF16, E4M3), (torch.float16, E5M2), (torch.float32, E4M3), (E4M3, E4M3)):
        transpose_cast([x.to(source)] * 2, [scale] * 2, dtype, *runtime)
        if source != E4M3:
            quantize_rows([x.to(source), x.to(source)[:, 3:20]], dtype, *runtime)
    for case in (gated(3001), gated(20001), modulated_norm(777)):
        run_rows(case[0], inputs_for(case, device), *runtime)
    balance(scale, scale, *runtime)
    common_scale([scale, scale], 100, *runtime)


class AheadOfTime:
    def __init__(self, capability):
        self.target, self.cubins = triton.backends.compiler.GPUTarget("cuda", capability, 32), {}

    def empty(self, shape, dtype, device):
        return torch.empty(shape, dtype=dtype, device=device)

    def launch(self, kernel, programs, warps, arguments):
        constants = {p.name: arguments[p.name] for p in kernel.params if p.is_constexpr}
        signature = {
            name: "constexpr"
            if name in constants
            else triton.runtime.jit.mangle_type(arguments[name], False).replace("constexpr", "i32")
            for name in kernel.arg_names
        }
        source = triton.compiler.ASTSource(kernel, signature, constants)
        self.cubins[kernel.fn.__name__] = triton.compile(source, self.target, {"num_warps": warps}).asm["cubin"]


@pytest.mark.parametrize("capability", [89, 90])
def test_every_kernel_compiles(capability):
    runtime = AheadOfTime(capability)
    launch_every_kernel("cpu", runtime)
    assert len(runtime.cubins) == 6
    assert all(cubin.startswith(b"\x7fELF") for cubin in runtime.cubins.values())


@pytest.mark.skipif(torch.cuda.is_available(), reason="the same tests run on the GPU itself")
def test_kernels_match_their_references_under_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", str(FOLDER), "--ignore", __file__]
    result = subprocess.run(
        command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True, cwd=ROOT
    )
    assert result.returncode == 0, result.stdout[-4000:]
    assert "skipped" not in result.stdout.splitlines()[-1]


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit")
def test_compute_sanitizer_finds_nothing_on_ragged_shapes():
    script = (
        "from tests.kernels.test_builds import *; launch_every_kernel('cuda'); torch.cuda.synchronize(); print('ran')"
    )
    command = ["compute-sanitizer", "--tool", "memcheck", "--kernel-name", "kns=fp8pass", sys.executable, "-c", script]
    exact_allocations = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run(command, env=exact_allocations, capture_output=True, text=True, cwd=ROOT)
    assert "ran" in result.stdout and "ERROR SUMMARY: 0 errors" in result.stdout, (
        result.stdout[-4000:] + result.stderr[-4000:]
    )
