"""Code that takes a frozen weight out of its module works, or is refused with the model whole."""

import copy

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import fp8pass
from fp8pass.frozen.modules import Frozen
from fp8pass.frozen.tensor import FrozenTensor
from tests.harness import error

X, TOKENS = torch.randn(4, 32), torch.arange(24).view(2, 12)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def layers():
    """A frozen layer, and a plain one with the same values."""
    fp8pass.quantize_(layer := nn.Linear(32, 32), "int8_wo", filter="")
    return layer, fp8pass.dequantize_(copy.deepcopy(layer))


WAYS = {
    "the weight": (
        lambda m: parametrize.register_parametrization(m, "weight", Doubled()),
        lambda m: parametrize.remove_parametrizations(m, "weight"),
    ),
    "the bias": (
        lambda m: parametrize.register_parametrization(m, "bias", Doubled()),
        lambda m: parametrize.remove_parametrizations(m, "bias"),
    ),
    "weight_norm": (parametrizations.weight_norm, lambda m: parametrize.remove_parametrizations(m, "weight")),
    "spectral_norm": (parametrizations.spectral_norm, lambda m: parametrize.remove_parametrizations(m, "weight")),
    "the older weight_norm": (nn.utils.weight_norm, nn.utils.remove_weight_norm),
    "the older spectral_norm": (nn.utils.spectral_norm, nn.utils.remove_spectral_norm),
    "pruning": (lambda m: prune.l1_unstructured(m, "weight", 0.5), lambda m: None),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("thaw", [False, True], ids=["frozen", "then dequantized"])
@pytest.mark.parametrize("way", WAYS)
def test_a_parametrized_frozen_layer_computes_what_a_plain_one_does(way, thaw):
    (add, remove), (layer, plain) = WAYS[way], layers()
    for each in (layer, plain):
        torch.manual_seed(0)
        add(each).eval()
    if thaw:
        assert not isinstance(fp8pass.dequantize_(layer), Frozen)
        assert FrozenTensor not in map(type, layer.parameters())
    assert error(layer(X), plain(X)) < 1e-5
    remove(layer), remove(plain)
    assert error(layer(X), plain(X)) < 1e-5 and layer.state_dict().keys() == plain.state_dict().keys()


def test_a_weight_that_is_put_back_is_frozen_as_before(tmp_path):
    layer, _ = layers()
    weight, want = layer.weight, layer(X)
    parametrize.register_parametrization(layer, "weight", Doubled())
    with pytest.raises(ValueError, match="frozen under a parametrization"):
        fp8pass.save(layer, tmp_path / "refused")
    parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)
    assert layer.weight is weight and torch.equal(layer(X), want) and layer.frozen_weight().recipe == layer.recipe


def test_a_parameter_keeps_no_other_tensor_alive():
    assert layers()[0].weight.alias_of is None


def adapted(model):
    torch.manual_seed(1)
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(r=4, target_modules=["v_proj"], target_parameters=stacks, init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("order", ["frozen first", "adapted first", pytest.param("compiled", marks=pytest.mark.slow)])
def test_adapters_on_frozen_experts_train_and_merge(order, graphs):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = hf.Qwen3MoeConfig(**sizes, vocab_size=64, num_hidden_layers=1, num_experts=4, num_experts_per_tok=2)
    model = hf.Qwen3MoeForCausalLM(config)
    fp8pass.quantize_(rounded := copy.deepcopy(model), "float8", filter="experts")
    reference = adapted(fp8pass.dequantize_(rounded))
    model = adapted(model) if order == "adapted first" else model
    assert len(fp8pass.quantize_(model, "float8", filter="experts").converted) == 2
    model = model if order == "adapted first" else adapted(model)
    if order == "compiled":
        fp8pass.compile_(model, exclude="")
    keys = set(model.state_dict())
    for each in (model, model, reference, reference):
        each(TOKENS, labels=TOKENS).loss.backward()
    pairs = [(p, reference.get_parameter(name)) for name, p in model.named_parameters() if p.requires_grad]
    assert len(pairs) == 6 and all(error(got.grad, want.grad) < 1e-4 for got, want in pairs)
    assert set(model.state_dict()) == keys and list(map(type, model.parameters())).count(FrozenTensor) == 2

    got, want = (each.model.layers[0].mlp.experts for each in (fp8pass.merge_(model), reference.merge_and_unload()))
    assert got.experts_call and all(error(getattr(got, n), getattr(want, n)) < 0.05 for n in got.frozen_slots)
