"""Which weights enable_fp8_all_gather_ marks, and what marked and gathered weights do outside FSDP2."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

import fp8pass
from fp8pass._torch.distributed import GatheredWeight
from fp8pass.distributed import enable_fp8_all_gather_
from fp8pass.ops.library import encode_recipe
from fp8pass.ops.linear.trained import LINEAR
from fp8pass.ops.quantize import quantize
from fp8pass.recipes import RECIPES, ROW
from tests.harness import Module, Net, block_layers, error, fp8_warnings, results


def test_each_weight_that_travels_as_before_has_a_reason():
    names = ["plain", "tied", "normed", "tensorwise", "int8", "frozen", "precise", "excluded"]
    model = Module(None, **{name: nn.Linear(32, 32) for name in names}, conv=Conv1D(32, 32))
    model.embedding, model.attention = nn.Embedding(32, 32), nn.MultiheadAttention(32, 2)
    model.tied.weight = model.embedding.weight
    nn.utils.parametrizations.weight_norm(model.normed)
    model.precise.double()
    fp8pass.quantize_(model, filter="frozen")
    recipes = {"tensorwise": "tensorwise", "int8": "int8_training", "": "rowwise"}
    report = enable_fp8_all_gather_(model, fp8pass.fp8_backend("", exclude="excluded", recipe=recipes))
    expected = {
        **dict.fromkeys(["tied", "attention.out_proj"], "another module reads"),
        **dict.fromkeys(["normed", "conv", "attention.in_proj"], "nn.Linear"),
        **dict.fromkeys(["tensorwise", "int8"], "use 'rowwise_fp8_wgrad'"),
        **{"frozen": "frozen", "precise": "float64", "excluded": "excluded"},
    }
    assert report.converted == ["plain"] and report.skipped.keys() == expected.keys()
    assert all(words in report.skipped[name] for name, words in expected.items()), report.skipped
    assert model.tied.weight is model.embedding.weight


def test_mistakes_are_named(graphs):
    model = Net()
    with pytest.raises(TypeError, match="backend must be what fp8_backend or compile_ returned, not 'fp8pass'"):
        enable_fp8_all_gather_(model, "fp8pass")
    with fp8_warnings() as messages:
        enable_fp8_all_gather_(model, fp8pass.fp8_backend("blocks", recipe="mxfp8"))
    assert len(messages) == 1 and "no weight will be gathered in FP8: the recipe 'mxfp8'" in messages[0]
    enable_fp8_all_gather_(model, backend := fp8pass.fp8_backend("blocks"))
    torch.compile(model, backend=backend)(torch.randn(4, 32))
    assert "call fully_shard" in backend.report().skipped["blocks.0.a"]


def test_a_marked_model_keeps_its_values_and_its_marks():
    model, x, backend = Net(), torch.randn(4, 32), fp8pass.fp8_backend("blocks")
    want = results(model, x)
    for _ in range(2):
        assert enable_fp8_all_gather_(model, backend).converted == block_layers(0, 1)
    model = copy.deepcopy(model).double().float()
    got = results(model, x)
    assert all(torch.equal(got[name], want[name]) for name in want)
    assert hasattr(model.blocks[0].a.weight, "fsdp_pre_all_gather")
    assert {type(value) for value in model.state_dict().values()} == {torch.Tensor}


@pytest.mark.parametrize("name", ["rowwise_fp8_wgrad", "rowwise", "tensorwise"])
def test_a_gathered_weight_gives_the_results_of_its_source(device, name):
    source, x = (torch.randn(shape, device=device) for shape in ((40, 64), (9, 64)))
    rows, scale, _ = quantize([source * 2 ** torch.arange(40, device=device)[:, None].remainder(5)], ROW)
    gathered, found = GatheredWeight(rows, scale, source.shape, source.dtype), []
    for weight in (nn.Parameter(gathered), nn.Parameter(rows.float() * scale)):
        (y,) = LINEAR(x.requires_grad_(), [weight], [None], x.dtype, encode_recipe(RECIPES[name]))
        found.append([y, *torch.autograd.grad(y.square().sum(), [x, weight])])
    assert all(type(a) is torch.Tensor and error(a, b) < 2e-3 for a, b in zip(*found, strict=True))
    assert torch.equal(F.linear(x, gathered), F.linear(x, rows.float() * scale))
    with pytest.raises(RuntimeError, match=r"gathered in FP8; call reshard\(\)"):
        gathered.mul_(2)


def test_a_language_models_head_is_gathered_in_its_own_precision():
    model = Module(None, embedding=nn.Embedding(64, 32), blocks=Net(1).blocks, head=nn.Linear(32, 64))
    report = enable_fp8_all_gather_(model, fp8pass.fp8_backend(""))
    assert report.converted == block_layers(0) and "logits" in report.skipped["head"]
