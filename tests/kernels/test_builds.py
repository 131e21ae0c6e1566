"""What can be known of the kernels without a GPU, and their memory accesses with one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fp8pass._torch import TRITON_OPTIONS
from fp8pass.kernels.cast_strided import cast_strided
from fp8pass.kernels.column_sums import add_partials
from fp8pass.kernels.common_scale import common_scale
from fp8pass.kernels.experts import matmul, routing, wgrad
from fp8pass.kernels.launch import EAGER
from fp8pass.kernels.matmul import expand, packed
from fp8pass.kernels.quantize_blocks import quantize_strips
from fp8pass.kernels.quantize_rows import quantize_rows, run_rows
from fp8pass.kernels.transpose_cast import transpose_cast
from fp8pass.kernels.wgrad_scales import balance
from tests.kernels.cases import (
    BF16,
    E4M3,
    E5M2,
    WEIGHT_CASTS,
    gated,
    inputs_for,
    int8_input,
    modulated_norm,
    outliers_of,
    stored_weight,
)
from tests.kernels.test_decode import in_one_launch, operands
from tests.kernels.test_expand import weight_of
from tests.sanitizer import ROOT, assert_no_bad_access

triton = pytest.importorskip("triton")
FOLDER = Path(__file__).parent


def launch_every_kernel(device, *runtime):
    """On ragged shapes."""
    x, scale = torch.randn(37, 100, device=device), torch.ones(37, 1, device=device)
    for source, dtype in ((BF16, E4M3), (torch.float16, E5M2), (torch.float32, E4M3), (E4M3, E4M3)):
        transpose_cast([x.to(source)] * 2, [scale] * 2, dtype, *runtime)
        if source != E4M3:
            quantize_rows([x.to(source), x.to(source)[:, 3:20]], dtype, *runtime)
    for case in (gated(3001), gated(20001), modulated_norm(777)):
        run_rows(case[0], inputs_for(case, device), *runtime)
    quantize_strips(x, False, *runtime)
    quantize_strips(x.t(), True, *runtime)
    weight = stored_weight(WEIGHT_CASTS["e4m3 rows"], 150, 100, device)
    packed.packed_matmul(weight, x.to(E4M3), scale, None, [], BF16, 32, 1, *runtime)
    for kind in ("int4", "int8"):
        stored, storage, _ = weight_of(kind, 48, 592, device)
        scales = [expand.row_scales(stored, storage, *runtime)]
        for count, transposed in ((1, False), (2, True)):
            expand.expand([stored] * count, scales * count, storage, transposed, *runtime)
    balance(scale, scale, *runtime)
    common_scale([scale, scale], 100, *runtime)
    add_partials([x, scale], BF16, *runtime)


def launch_packed_kernels(device, *runtime):
    """The ones that must also run on Ampere, with the largest tile of each kind."""
    x = torch.randn(37, 301, device=device)
    quantize_rows([x], torch.int8, *runtime, exact=True)
    cast_strided(x.t(), x[:1].t(), torch.int8, *runtime)
    for name, dtype in (("e4m3 squares", torch.float32), ("int4 groups", BF16)):
        weight = stored_weight(WEIGHT_CASTS[name], 150, 301, device)
        packed.dequantize(weight, 301, dtype, *runtime)
        for tokens in (8, 64, 128):
            packed.packed_matmul(weight, x.to(dtype), None, x[0], [], torch.float32, tokens, 2, *runtime)
    for name, tokens in (("int4 groups", 32), ("int4 groups", 64), ("int4 groups", 128), ("int8 rows", 64)):
        weight = stored_weight(WEIGHT_CASTS[name], 150, 512, device)._replace(factors=x.new_ones(512))
        packed.packed_matmul(weight, x.new_ones(37, 512).to(BF16), None, None, [], BF16, tokens, 1, *runtime)
    weight = stored_weight(WEIGHT_CASTS["int4 groups"], 150, 1056, device)._replace(factors=x.new_ones(1056))
    packed.packed_matmul(weight, x.new_ones(1, 1056).to(BF16), None, x.new_ones(150), [], BF16, 1, 1, *runtime)
    weight, outliers = stored_weight(WEIGHT_CASTS["int8 rows"], 150, 304, device), outliers_of(37, 304, 3, device)
    packed.packed_matmul(weight, *int8_input(37, 304, device), None, outliers, BF16, 128, 1, *runtime)


def is_aligned(argument):
    return torch.is_tensor(argument) or (isinstance(argument, int) and argument % 16 == 0)


class AheadOfTime:
    def __init__(self, capability):
        self.target, self.cubins = triton.backends.compiler.GPUTarget("cuda", capability, 32), {}
        self.shared_memory = 0

    def empty(self, shape, dtype, device):
        return torch.empty(shape, dtype=dtype, device=device)

    def descriptor(self, tensor, block_shape):
        return EAGER.descriptor(tensor, block_shape)

    def launch(self, kernel, grid, warps, arguments, num_stages=3):
        ones = {name for name, value in arguments.items() if type(value) is int and value == 1}  # as Triton's launcher
        constants = {p.name: arguments[p.name] for p in kernel.params if p.is_constexpr or p.name in ones}
        signature = {
            name: "constexpr" if name in constants else triton.runtime.jit.mangle_type(arguments[name], False)
            for name in kernel.arg_names
        }
        aligned = {  # as the launcher tells the compiler; only then does it buffer loads in shared memory
            (index,): [["tt.divisibility", 16]]
            for index, name in enumerate(kernel.arg_names)
            if name not in constants and is_aligned(arguments[name])
        }
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        self.compiled = triton.compile(
            source, self.target, {**TRITON_OPTIONS, "num_warps": warps, "num_stages": num_stages}
        )
        self.cubins[kernel.fn.__name__] = self.compiled.asm["cubin"]
        self.shared_memory = max(self.shared_memory, self.compiled.metadata.shared)


@pytest.mark.parametrize("capability", [89, 90])
def test_every_kernel_compiles(capability):
    runtime = AheadOfTime(capability)
    launch_every_kernel("cpu", runtime)
    assert len(runtime.cubins) == 12
    assert all(cubin.startswith(b"\x7fELF") for cubin in runtime.cubins.values())


@pytest.mark.parametrize(("capability", "kilobytes"), [(80, 99), (89, 99), (90, 227)])
def test_the_packed_kernels_compile_and_fit(capability, kilobytes, monkeypatch):
    monkeypatch.setattr(packed, "has_e4m3", lambda device: capability >= 89)
    runtime = AheadOfTime(capability)
    launch_packed_kernels("cpu", runtime)
    assert len(runtime.cubins) == 5 and runtime.shared_memory <= kilobytes * 1024


@pytest.mark.parametrize(("capability", "name"), [(80, "llm_int8"), (89, "float8_blockwise"), (90, "float8")])
def test_the_matmul_compiles_with_its_prologue(capability, name, monkeypatch):
    monkeypatch.setattr(packed, "has_e4m3", lambda device: capability >= 89)
    runtime, (weight, x, bias, calibration, spec, _) = AheadOfTime(capability), operands(name, 8, 1024, "cpu")
    in_one_launch(weight, x.to(BF16), bias, calibration, spec, BF16, runtime=runtime)
    assert list(runtime.cubins) == ["fp8pass_packed_matmul"] and runtime.shared_memory <= 99 * 1024


@pytest.mark.parametrize("capability", [80, 89, 90])
def test_one_token_reads_whole_vectors_and_keeps_them_in_registers(capability):
    runtime, x = AheadOfTime(capability), torch.ones(1, 4096, dtype=BF16)
    weight = stored_weight(WEIGHT_CASTS["int4 groups"], 64, 4096, "cpu")._replace(factors=x[0])
    packed.packed_matmul(weight, x, None, None, [], BF16, 1, 1, runtime, [(weight, None)])
    assert re.search(r"ld\.global\S*evict_first\S*\.v4\.b32", runtime.compiled.asm["ptx"])
    assert runtime.shared_memory <= 256 and runtime.compiled.asm["ptx"].count("st.shared") < 20  # the final sum's


def test_the_experts_matmuls_compile_and_fit_on_hopper():
    runtime, tiles, ones = AheadOfTime(90), torch.empty(1024, 128, dtype=E4M3), torch.ones(2, 256)
    _, *plan = routing.route_reference(torch.zeros(8), 2, 128)
    stack = torch.empty(2, 1, 256, 512, dtype=E4M3)
    matmul.expert_matmul(stack[0, 0], ones, stack, ones, None, *plan, 2, [], False, 132, runtime)
    wgrad.expert_wgrad(tiles, tiles, ones, plan[-1], 256, 256, torch.float32, 132, runtime)
    assert len(runtime.cubins) == 3 and runtime.shared_memory <= 227 * 1024


@pytest.mark.parametrize("rows", [1, 32], ids=["one row", "one row repeated"])
def test_no_word_takes_both_halves_from_one_fp8_conversion(rows):
    """ptxas leaves the upper half of such a word undefined."""
    runtime = AheadOfTime(90)
    transpose_cast([torch.ones(1, 64, dtype=BF16).expand(rows, 64)], [torch.ones(1, 1).expand(rows, 1)], E4M3, runtime)
    assert_no_word_repeats_a_conversion(runtime.compiled.asm["ptx"])


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("kind", ["int4", "nf4 nested"])
def test_an_expansion_stores_whole_vectors_and_repeats_no_conversion(kind, transposed):
    runtime, (weight, storage, _) = AheadOfTime(90), weight_of(kind, 144, 576, "cpu")
    expand.expand([weight], [torch.ones(144, 1)], storage, transposed, runtime)
    ptx = runtime.compiled.asm["ptx"]
    assert set(re.findall(r"st\.global\S*", ptx)) == {"st.global.v4.b32"}
    assert_no_word_repeats_a_conversion(ptx)


def assert_no_word_repeats_a_conversion(ptx):
    converted = set(re.findall(r"cvt\.rn\.satfinite\.e4m3x2\.f32\s+(%rs\d+)", ptx))
    words = [pair for pair in re.findall(r"mov\.b32\s+%r\d+, \{(%rs\d+), (%rs\d+)\}", ptx) if pair[1] in converted]
    assert words and all(low != high for low, high in words)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the same tests run on the GPU itself")
def test_kernels_match_their_references_under_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", str(FOLDER), "--ignore", __file__]
    result = subprocess.run(
        command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True, cwd=ROOT
    )
    assert result.returncode == 0, result.stdout[-4000:]
    assert "skipped" not in result.stdout.splitlines()[-1]


def launch_on_the_gpu():
    launch_every_kernel("cuda")
    launch_packed_kernels("cuda")


@pytest.mark.gpu
def test_compute_sanitizer_finds_nothing_on_ragged_shapes():
    assert_no_bad_access(launch_on_the_gpu)
