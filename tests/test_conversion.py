import copy
import pickle

import pytest
import torch
from torch import nn
from torch._inductor import config
from torch.nn.utils import parametrizations, parametrize

import fp8pass
from fp8pass import convert_linears_to_fp8
from tests.harness import Module, Net, assert_close, assert_fp8, block_layers, fp8_warnings, results
from tests.ops.test_linear import Ops


@pytest.fixture(autouse=True)
def restore_multi_kernel():
    with config.patch({"triton.multi_kernel": 0, "bundle_triton_into_fx_graph_cache": True}):
        yield


def count_matmuls(model, x):
    with Ops() as ops:
        results(model, x)
    return ops.names.count("_scaled_mm")


def test_conversion_keeps_parameters_keys_and_types_and_runs_eagerly(device):
    model, x = Net().to(device), torch.randn(20, 32, device=device)
    parameters, keys, want = list(model.parameters()), list(model.state_dict()), results(model, x)
    assert convert_linears_to_fp8(model, "rowwise", r"blocks\.1") is model
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True)) and list(model.state_dict()) == keys
    assert isinstance(model.blocks[1].a, nn.Linear) and type(model.blocks[0].a) is nn.Linear
    assert_fp8(results(model, x), want, layers=["blocks.1.a", "blocks.1.b"])
    assert count_matmuls(model, x) == 4 and "recipe=rowwise" in repr(model)
    assert count_matmuls(convert_linears_to_fp8(model, "tensorwise", r"blocks\.1"), x) == 6


@pytest.mark.parametrize("multi_kernel", [True, False])
def test_multi_kernel_is_switched_on_unless_declined(multi_kernel):
    convert_linears_to_fp8(Net(), "rowwise", "blocks", multi_kernel=multi_kernel)
    assert config.triton.multi_kernel == multi_kernel


@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=pytest.mark.gpu)])
def test_a_model_already_compiled_in_bf16_runs_fp8_after_conversion(mode):
    device = "cuda" if mode else "cpu"
    model, x = Net(1).to(device, torch.bfloat16), torch.randn(20, 32, device=device, dtype=torch.bfloat16)
    compiled = torch.compile(model, mode=mode)
    before = [results(model, x, call=compiled) for _ in range(3)][-1]
    convert_linears_to_fp8(compiled, "rowwise_fp8_wgrad", "^blocks")
    after = [results(model, x, call=compiled) for _ in range(3)][-1]
    assert_fp8(after, before, layers=["blocks.0.a", "blocks.0.b"])
    assert_close(after, results(model, x), 0.03)


def test_converted_layers_share_and_are_reported_under_the_backend(graphs):
    model = Module(lambda m, x: m.q(x) * m.k(x), q=nn.Linear(32, 32), k=nn.Linear(32, 32))
    convert_linears_to_fp8(model, "rowwise", "")
    x, backend = torch.randn(20, 32), fp8pass.fp8_backend("")
    assert_close(results(model, x, call=torch.compile(model, backend=backend)), results(model, x), 0.01)
    assert (graphs.before["fp8pass.linear"], graphs.after["fp8pass.linear"], graphs.backward["_scaled_mm"]) == (2, 1, 1)
    assert [(d.name, d.recipe.name) for d in backend.report().decisions] == [("q", "rowwise"), ("k", "rowwise")]


class Tagged(nn.Linear):
    pass


def test_subclasses_convert_copy_and_pickle():
    model, x = nn.Sequential(Tagged(32, 32), nn.Linear(32, 32)), torch.randn(20, 32)
    convert_linears_to_fp8(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert isinstance(twin[0], Tagged) and torch.equal(twin(x), model(x)) and count_matmuls(twin, x) == 6


def test_a_parametrization_survives_conversion_and_can_be_removed():
    layer, x = convert_linears_to_fp8(parametrizations.weight_norm(nn.Linear(32, 32))), torch.randn(20, 32)
    before = layer(x)
    assert count_matmuls(layer, x) == 3
    assert torch.equal(parametrize.remove_parametrizations(layer, "weight")(x), before)


def test_autocast_sets_the_output_dtype():
    with torch.autocast("cpu", torch.bfloat16):
        found = results(convert_linears_to_fp8(nn.Linear(32, 32)), torch.randn(20, 32))
    assert (found["output"].dtype, found["weight"].dtype) == (torch.bfloat16, torch.float32)


def test_what_cannot_be_converted_or_matched_is_said():
    with fp8_warnings() as messages:
        convert_linears_to_fp8(nn.TransformerEncoderLayer(32, 4), "rowwise", "")
        convert_linears_to_fp8(Net(), "rowwise", "layers")
    assert "(self_attn.in_proj, self_attn.out_proj); fp8_backend converts more" in messages[0]
    assert "selects no layer" in messages[1] and block_layers(0)[0] in messages[1]


def test_a_bad_argument_converts_nothing():
    model = Net()
    with pytest.raises(ValueError, match="unknown recipe"):
        convert_linears_to_fp8(model, {"blocks.0": "rowwise", "": "colwise"}, "")
    assert {type(m) for m in model.modules() if isinstance(m, nn.Linear)} == {nn.Linear}
