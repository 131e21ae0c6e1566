"""The input gradient of a frozen linear."""

import copy
import pickle

import pytest
import torch
from torch import nn

import fp8pass
from fp8pass import get_recipe
from tests.harness import ONE_MATMUL, error, results

STORED = ["float8", "float8_tensorwise", "float8_static", "float8_cast", "float8_blockwise", "int8", "llm_int8"]


def frozen(recipe, device, outputs=272):
    """Return a frozen layer whose rows differ widely in scale, and a plain one with the same values."""
    model = nn.Sequential(nn.Linear(144, outputs, device=device))
    model[0].weight.data *= torch.logspace(-1, 2, outputs, device=device)[torch.randperm(outputs), None]
    fp8pass.quantize_(model, recipe, filter="", progress=False)
    return model, fp8pass.dequantize_(copy.deepcopy(model))


def input_error(model, plain, device, call=None):
    x = torch.randn(150, 144, device=device)
    return error(results(model, x, call=call)["input 0"], results(plain, x)["input 0"])


@pytest.mark.parametrize("recipe", STORED)
def test_only_the_gradient_is_rounded(device, recipe):
    """One e4m3 operand errs by 2.6%. Rounding the weight again would make that 3.7%."""
    assert 0.005 < input_error(*frozen(recipe, device), device) < 0.031


@pytest.mark.parametrize(
    ("recipe", "matmul"),
    [("float8", "_scaled_mm"), ("float8_blockwise", "fp8pass.block_matmul"), ("int8", "fp8pass.packed_matmul")],
)
def test_the_compiled_backward_makes_no_wide_copy(graphs, device, recipe, matmul):
    model, plain = frozen(recipe, device)
    assert input_error(model, plain, device, torch.compile(model, backend=fp8pass.fp8_backend())) < ONE_MATMUL
    assert (graphs.backward[matmul], graphs.backward["fp8pass.widen"], graphs.backward["mm"]) == (1, 0, 0)
    assert not graphs.forward["fp8pass.transpose_cast"]


@pytest.mark.parametrize(
    ("recipe", "outputs"),
    [(get_recipe("float8", dequantized_backward=True), 272), ("float8_wo", 272), ("int4", 272), ("float8", 50)],
    ids=["asked for", "weight-only", "int4", "ragged"],
)
def test_the_dequantized_backward_is_exact(recipe, outputs):
    assert input_error(*frozen(recipe, "cpu", outputs), "cpu") < 1e-5


def test_the_option_survives_a_file_and_a_pickle(tmp_path):
    recipe = get_recipe("float8", dequantized_backward=True)
    model, plain = frozen(recipe, "cpu")
    fp8pass.save(model, tmp_path / "model")
    fp8pass.load_(plain, tmp_path / "model", progress=False)
    assert plain[0].recipe == pickle.loads(pickle.dumps(model))[0].recipe == recipe != get_recipe("float8")


def test_a_training_recipe_refuses_the_option():
    with pytest.raises(ValueError, match="is for frozen weights"):
        get_recipe("rowwise", dequantized_backward=True)
