"""Token counts that vary, under torch.compile and in exported programs."""

import io

import pytest
import torch
from torch import nn

import fp8pass
from fp8pass.recipes import FROZEN
from tests.harness import Module, error


def every_recipe():
    layers = nn.ModuleDict({name: nn.Linear(128, 32) for name in FROZEN})
    model = Module(lambda m, x: [layer(x) for layer in m.layers.values()], layers=layers)
    fp8pass.quantize_(model, {f"{name}$": name for name in FROZEN}, filter="")
    with fp8pass.calibrate(model):
        model(torch.randn(500, 128))
    return model


def assert_same_results(call, model):
    for tokens in (2, 300):
        x = torch.randn(tokens, 128)
        errors = {name: error(*pair) for name, *pair in zip(FROZEN, call(x), model(x), strict=True)}
        assert max(errors.values()) < 2e-3, errors


@torch.no_grad()
def test_a_promised_range_of_tokens_takes_one_graph(graphs):
    model, x = every_recipe(), torch.randn(8, 128)
    compiled = torch.compile(model, backend=fp8pass.fp8_backend(exclude=""), fullgraph=True)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=4096)
    compiled(x)
    assert_same_results(compiled, model)
    assert graphs.count == 1


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_takes_any_number_of_tokens(strict):
    model, file = every_recipe(), io.BytesIO()
    tokens = {0: torch.export.Dim("tokens", min=2, max=4096)}
    program = torch.export.export(model, (torch.randn(8, 128),), dynamic_shapes=((tokens,),), strict=strict)
    torch.export.save(program, file)
    assert_same_results(torch.export.load(file).module(), model)
    if not strict:
        assert_same_results(program.run_decompositions().module(), model)


@pytest.mark.parametrize("strict", [False, True])
def test_a_layer_that_is_still_calibrating_is_not_exported(strict):
    fp8pass.quantize_(model := nn.Sequential(nn.Linear(32, 32)), "float8_static", filter="")
    with pytest.raises(RuntimeError, match="still calibrating"):
        torch.export.export(model, (torch.randn(8, 32),), strict=strict)


@torch.no_grad()
def test_decoding_a_varying_batch_uses_the_decode_kernel_and_shares_it(graphs):
    model = Module(lambda m, x: m.q(x) + m.k(x), q=nn.Linear(64, 64), k=nn.Linear(64, 64))
    fp8pass.quantize_(model, filter="")
    compiled = torch.compile(model, backend=fp8pass.fp8_backend(exclude=""), dynamic=True)
    for batch in (2, 5, 10):
        x = torch.randn(batch, 3, 64)
        assert error(compiled(x), model(x)) < 2e-3
    assert (graphs.count, graphs.forward["fp8pass.packed_matmul"], graphs.forward["_scaled_mm"]) == (1, 1, 0)
    compiled(torch.randn(50, 3, 64))
    assert (graphs.count, graphs.forward["_scaled_mm"]) == (2, 2)


def packaged(model, x, path):
    tokens = {0: torch.export.Dim("tokens", min=2, max=4096)}
    program = torch.export.export(model, (x,), dynamic_shapes=((tokens,),))
    return torch._inductor.aoti_load_package(torch._inductor.aoti_compile_and_package(program, package_path=str(path)))


@pytest.mark.slow
@torch.no_grad()
def test_an_aotinductor_package_runs_any_number_of_tokens(device, tmp_path):
    names = ["float8", "int8", "int4_wo", "float8_blockwise"]
    layers = nn.ModuleDict({name: nn.Linear(128, 64, bias=index % 2 == 0) for index, name in enumerate(names)})
    model = Module(lambda m, x: [layer(x) for layer in m.layers.values()], layers=layers).to(device, torch.bfloat16)
    assert len(fp8pass.quantize_(model, {f"{name}$": name for name in names}, filter="").converted) == len(names)
    run = packaged(model, torch.randn(8, 128, device=device).bfloat16(), tmp_path / "model.pt2")
    for tokens in (2, 300):
        x = torch.randn(tokens, 128, device=device).bfloat16()
        errors = {name: error(*pair) for name, *pair in zip(names, run(x), model(x), strict=True)}
        assert max(errors.values()) < 8e-3, errors
