"""Attention's kernels compile without a GPU. With one, their memory accesses are checked, and so is the fallback."""

import re
import subprocess

import pytest
import torch

import fp8pass
from fp8pass._torch import TRITON_OPTIONS
from fp8pass.kernels.attention import portable
from fp8pass.kernels.attention.forward import attention
from fp8pass.kernels.launch import EAGER
from fp8pass.ops.attention import ATTEND, choose_kernel
from tests.kernels.attention_cases import RAGGED, exact, run, worst_row
from tests.sanitizer import assert_no_bad_access

triton = pytest.importorskip("triton")
hopper = pytest.importorskip("fp8pass.kernels.attention.hopper")


class AheadOfTime:
    """It binds arguments with Triton's own launcher, since these kernels take tuples and Gluon's descriptors."""

    empty, descriptor = EAGER.empty, EAGER.descriptor

    def __init__(self, capability):
        self.target, self.compiled = triton.backends.compiler.GPUTarget("cuda", capability, 32), []

    def launch(self, kernel, grid, warps, arguments, num_stages=3):
        from triton.experimental.gluon._runtime import GluonASTSource

        backend = triton.compiler.make_backend(self.target)
        given = {**arguments, "num_warps": warps, "num_stages": num_stages, **TRITON_OPTIONS}
        bind = triton.runtime.jit.create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *description = kernel._pack_args(backend, given, *bind(**given))
        source = (GluonASTSource if kernel.is_gluon() else triton.compiler.ASTSource)(kernel, *description)
        self.compiled.append(triton.compile(source, self.target, vars(options)))


@pytest.mark.parametrize(
    ("capability", "kernel", "kilobytes"), [(89, portable.launch, 99), (90, hopper.launch, 227)], ids=["ada", "hopper"]
)
def test_the_kernels_compile_and_fit(capability, kernel, kilobytes):
    runtime = AheadOfTime(capability)
    run(attention, *RAGGED[1].inputs("cpu"), True, runtime=runtime, kernel=kernel)
    assert len(runtime.compiled) == 3 and all(c.metadata.shared <= kilobytes * 1024 for c in runtime.compiled)
    assert all(f".{types}" in runtime.compiled[2].asm["ptx"] for types in ("s32.s8.s8", "f32.e4m3.e4m3"))
    assert "e4m3x2" not in runtime.compiled[2].asm["ptx"], "ptxas gives a conversion's second reader an undefined half"


def tile_loops(cubin):
    """The machine instructions of each loop over tiles, less those that a tile without an outlier jumps over."""
    text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", cubin], text=True)
    code = {int(address, 16): line for address, line in re.findall(r"/\*(\w{4,5})\*/\s+([^;]*);", text)}
    jumps = {at: int(line.rpartition(" 0x")[2], 16) for at, line in code.items() if re.search(r"\bBRA\b", line)}
    for end, start in jumps.items():
        body = {at: code[at] for at in range(start, end + 1, 16)}
        skipped = {
            at
            for source in jumps.keys() & body.keys()
            if jumps[source] <= end
            for at in range(source + 16, jumps[source])
        }
        lines = [line for at, line in body.items() if at not in skipped]
        if sum("IGMMA" in line and "gsb0" in line for line in lines) == 1 and not any(
            "EXIT" in line or "STG" in line for line in lines
        ):
            yield lines


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("width", "most_instructions"), [(64, 370), (128, 412)])
def test_hoppers_loop_over_tiles_stays_short_and_in_registers(width, most_instructions, causal, tmp_path):
    runtime, x = AheadOfTime(90), torch.empty(1, 8, 1024, width, dtype=torch.bfloat16)
    attention(x, x, x, x, 0.1, causal, runtime=runtime, kernel=hopper.launch)
    (cubin := tmp_path / "attention.cubin").write_bytes(runtime.compiled[2].asm["cubin"])
    loops = list(tile_loops(cubin))
    assert len(loops) == hopper.WARP_GROUPS[width]
    for lines in loops:
        assert len(lines) <= most_instructions and sum(bool(re.search(r"\b(LDL|STL)", line)) for line in lines) <= 10


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::fp8pass.Fp8Warning")
@pytest.mark.parametrize("causal", [False, True])
def test_repeated_launches_read_their_own_operands(causal):
    """There are more blocks than multiprocessors. The first call has one tensor thrice; the last is unaligned."""
    x, q, k, v = torch.randn(4, 3, 9, 1100, 128, device="cuda", dtype=torch.bfloat16)
    shifted = torch.cat([k.new_zeros(1), k.flatten()])[1:].view_as(k)
    for operands in ((x, x, x), (q, k, v), (v, q, k), (q, shifted, v)):
        got = ATTEND(*operands, 0.05, causal, [0, 2, 1, 3])
        assert 0.01 < worst_row(got, exact(*operands, causal, 0.05)) < 0.1


def launch_on_ragged_shapes():
    kernels = [portable.launch, *[hopper.launch] * (torch.cuda.get_device_capability()[0] == 9)]
    for case in RAGGED:
        for kernel in kernels:
            got = run(attention, *case.inputs("cuda"), case.causal, kernel=kernel).cpu()
            assert worst_row(got, exact(*case.inputs("cpu"), case.causal)) < 0.2


@pytest.mark.gpu
def test_compute_sanitizer_finds_nothing_on_ragged_shapes():
    assert_no_bad_access(launch_on_ragged_shapes)


@pytest.mark.gpu
def test_hopper_uses_its_own_kernel_unless_that_gives_wrong_values(monkeypatch):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs compute capability 9")
    variant = (torch.device("cuda", 0), torch.bfloat16, 128, 2, True)
    assert choose_kernel.__wrapped__(*variant) is hopper.launch
    monkeypatch.setattr(hopper, "launch", lambda arguments, runtime: arguments["out"].zero_())
    with pytest.warns(fp8pass.Fp8Warning, match="it returns wrong values"):
        assert choose_kernel.__wrapped__(*variant) is portable.launch
