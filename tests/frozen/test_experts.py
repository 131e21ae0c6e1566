"""Frozen experts that multiply in FP8."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import fp8pass
from tests import zoo
from tests.experts import FAMILIES, family, on_each_device, routed_batch
from tests.harness import ABOVE_BF16, assert_close, assert_fp8, error, results

STACKS = r"\.experts"


def frozen(name, recipe="float8", device="cpu", **options):
    """A frozen block, its report, and a plain block with the same rounded weights."""
    model = family(name, **options).to(device)
    report = fp8pass.quantize_(model, recipe, filter=STACKS)
    rounded = copy.deepcopy(model)
    fp8pass.dequantize_(rounded)
    for parameter_name, parameter in rounded.named_parameters():
        parameter.requires_grad_(not parameter_name.endswith("_proj"))
    return model, report, rounded


@on_each_device
@pytest.mark.parametrize(
    ("name", "recipe"),
    [*((name, "float8") for name in FAMILIES), ("DeepSeek-V3", "float8_blockwise"), ("gpt-oss", "float8_blockwise")],
)
def test_each_family_runs_and_trains_through_its_stored_bytes(monkeypatch, name, recipe, device):
    sizes = {"width": 128, "hidden": 256} if "block" in recipe else {"width": 32}
    model, report, rounded = frozen(name, recipe, device, **sizes)
    assert {decision.recipe.name for decision in report.decisions if decision.frozen} == {recipe}
    monkeypatch.setattr("fp8pass.frozen.tensor.FrozenTensor.compute", lambda self: pytest.fail("it was dequantized"))
    x = torch.randn(1, 150, sizes["width"], device=device).bfloat16()
    assert_fp8(results(model, x), results(rounded, x), 0.1)
    with torch.no_grad():
        for count in (1, 1, 60, 150):
            part = x[:, -count:].clone()
            assert 0.002 < error(model(part), rounded(part)) < 0.08


@on_each_device
@pytest.mark.parametrize("recipe", ["float8", "float8_blockwise"])
def test_layers_of_one_shape_each_read_their_own_weights(recipe, device):
    """They share prepared launches, in which taller tiles reach the weights through descriptors."""
    layers = [frozen("Qwen3-MoE", recipe, device, width=256, hidden=128) for _ in range(2)]
    assert error(*(rounded.block.experts.down_proj for _, _, rounded in layers)) > 1
    with torch.no_grad():
        for count in (5, 100, 300):
            for model, _, rounded in layers * 2:
                batch = routed_batch(count, device, width=256)
                assert 0.002 < error(model.block.experts(*batch), rounded.block.experts(*batch)) < 0.08


@on_each_device
def test_compiled_experts_take_one_token_or_many(graphs, device):
    model, _, rounded = frozen("Qwen3-MoE", device=device, implementation="eager")
    compiled = torch.compile(model, backend=fp8pass.fp8_backend(), fullgraph=True)
    with torch.no_grad():
        for count in (1, 150, 300):
            x = torch.randn(1, count, 32, device=device).bfloat16()
            assert error(compiled(x), model(x)) < ABOVE_BF16
    assert graphs.count == graphs.forward["fp8pass.run_experts"] == 2
    assert_fp8(results(model, x, call=compiled), results(rounded, x), 0.1)
    assert graphs.backward["fp8pass.expert_matmul"] == 2 and not graphs.forward["fp8pass.widen"]


@pytest.mark.parametrize(
    ("case", "reason"),
    [("int8", "only 'float8' and"), ("float8_blockwise", "multiples of 128"), ("activation", "gated experts")],
)
def test_other_experts_are_weight_only_and_say_why(case, reason):
    model = family("Mixtral")
    if case == "activation":
        model.block.experts.act_fn = nn.Tanh()
    report = fp8pass.quantize_(model, "float8" if case == "activation" else case, filter=STACKS)
    assert all(reason in d.reason and d.recipe.forward.lhs is None for d in report.decisions if d.frozen)
    x = torch.randn(1, 9, 32).bfloat16()
    got = model(x)
    fp8pass.dequantize_(model)
    assert torch.equal(got, model(x))


def test_adapters_on_attention_train_through_frozen_experts():
    peft, hf = pytest.importorskip("peft"), pytest.importorskip("transformers")
    model = hf.MixtralForCausalLM(hf.MixtralConfig(**zoo.DECODER | {"num_hidden_layers": 1}, num_local_experts=2))
    nn.init.normal_(model.model.layers[0].mlp.experts.down_proj)  # so that most of the gradient passes through them
    fp8pass.quantize_(model, "float8", filter=STACKS)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    tokens = torch.randint(64, (2, 16))
    got = results(model, call=lambda: model(tokens).logits)
    with mock.patch("fp8pass.frozen.experts._has_kernels", lambda device: False):
        assert_fp8(got, results(model, call=lambda: model(tokens).logits), 0.1)
    assert sum("lora" in name for name in got) == 2


def test_a_card_without_the_kernels_dequantizes(monkeypatch):
    model, _, rounded = frozen("gpt-oss")
    monkeypatch.setattr("fp8pass.frozen.experts._has_kernels", lambda device: False)
    x = torch.randn(1, 9, 32).bfloat16()
    assert torch.equal(model(x), rounded(x))


def test_no_tokens_keywords_and_wrong_shapes_are_treated_as_the_module_treats_them():
    experts, (x, choices, weights) = frozen("Mixtral", implementation="eager")[0].block.experts, routed_batch(5)
    assert torch.equal(experts(x, top_k_weights=weights, top_k_index=choices), experts(x, choices, weights))
    assert experts(x[:0], choices[:0], weights[:0]).shape == (0, 32)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        experts(x[:, :16], choices, weights)


def test_transposed_experts_survive_pickles_files_and_the_released_state_dict(tmp_path):
    plain, x = family("gpt-oss", hidden=32), torch.randn(1, 20, 32).bfloat16()  # the down projection is square
    model, former, loaded = (copy.deepcopy(plain) for _ in range(3))
    fp8pass.quantize_(model, "float8", filter=STACKS)
    fp8pass.save(model, tmp_path / "model")
    fp8pass.load_(loaded, tmp_path / "model")
    want = model(x)
    assert torch.equal(loaded(x), want) and torch.equal(pickle.loads(pickle.dumps(model.block))(x)[0], want)
    fp8pass.quantize_(former, "float8_weight_only", filter=STACKS)
    state = former.state_dict()
    for key in [key for key in state if key.endswith("_proj")]:
        stack = state.pop(key)
        state |= {f"{key}_e4m3": stack.codes, f"{key}_scale_bits": stack.scale.view(torch.int32)}
    model.load_state_dict(state)
    assert_close({"output": model(x)}, {"output": former(x)}, 0.1)


@torch.no_grad()
def test_a_negative_choice_reads_the_expert_that_the_module_would():
    model, _, rounded = frozen("Mixtral", implementation="batched_mm")
    batch = routed_batch(50, experts=(-1, 0, 1))
    assert 0.002 < error(model.block.experts(*batch), rounded.block.experts(*batch)) < 0.08
