import copy

import pytest
import torch
from torch import nn

import fp8pass
from fp8pass import merge_
from fp8pass.recipes import FROZEN
from tests.harness import Module, error

peft = pytest.importorskip("peft")
NF4 = fp8pass.Recipe(fp8pass.Matmul(None, fp8pass.Cast(fp8pass.INT4, (1, 64), levels="nf4")))


def with_adapter(recipe, size, device="cpu", **options):
    """Return a layer with an adapter whose update is `size` times its weight, and that weight and update."""
    model = Module(lambda m, x: m.a(x), a=nn.Linear(256, 384, device=device))
    nn.init.normal_(model.a.weight, std=0.05)
    if recipe:
        fp8pass.quantize_(model, recipe, filter="", progress=False)
    weight = model.a.weight.detach().clone()
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["a"], init_lora_weights=False, **options))
    model.a.lora_B.default.weight.data *= size * weight.norm() / model.a.get_delta_weight("default").norm().item()
    return model, weight, model.a.get_delta_weight("default").detach()


@pytest.mark.parametrize("recipe", [None, "float8", "float8_tensorwise", "float8_blockwise", "int8", "int4_wo"])
def test_a_small_update_keeps_its_strength(device, recipe):
    model, weight, update = with_adapter(recipe, 0.01, device)
    merged = merge_(model)
    change = merged.a.weight.clone() - weight
    assert 0.95 < (change * update).sum() / update.square().sum() < 1.05
    assert error(weight + change, weight + update) < (0.06 if recipe == "int4_wo" else 0.03)
    assert isinstance(merged, Module) and not any("lora" in key or "base_layer" in key for key in merged.state_dict())
    assert getattr(merged.a, "recipe", None) == (recipe and fp8pass.get_recipe(recipe))


@pytest.mark.parametrize("recipe", ["int4_w4a4", "w4a16", NF4], ids=lambda recipe: getattr(recipe, "name", recipe))
def test_so_it_does_with_a_rotation_zero_points_or_uneven_levels(recipe):
    model, weight, update = with_adapter(recipe, 0.01)
    change = merge_(model).a.weight.clone() - weight
    assert 0.93 < (change * update).sum() / update.square().sum() < 1.07 and error(weight + change, weight) < 0.07


def test_a_large_update_is_rounded_to_the_nearest_and_none_changes_nothing():
    model, weight, update = with_adapter("float8", 0.5)
    assert error(merge_(model).a.weight.clone(), weight + update) < 0.028
    model, weight, _ = with_adapter("float8", 0)
    assert torch.equal(merge_(model).a.weight.clone(), weight)


@pytest.mark.parametrize("recipe", FROZEN)
def test_a_zero_update_changes_no_value_and_a_negligible_one_keeps_the_grid(recipe):
    model, weight, _ = with_adapter(recipe, 0)
    assert torch.equal(merge_(model).a.weight.clone(), weight)
    model, weight, _ = with_adapter(recipe, 1e-5)
    old = [part.clone() for part in model.a.base_layer.weight.parts]
    codes, *grid = merge_(model).a.weight.parts
    assert all(map(torch.equal, grid, old[1:])) and (codes != old[0]).float().mean() < 0.01
    assert error(model.a.weight.clone(), weight) < 0.004


@pytest.mark.parametrize("factor", [4, 0.1])
def test_only_rows_that_leave_their_grid_get_a_new_one(factor):
    model, weight, _ = with_adapter(fp8pass.get_recipe("int4").weight_only(), 0, lora_alpha=8)
    model.a.lora_A.default.weight.data[0] = weight[0]
    model.a.lora_B.default.weight.data[0, 0] = factor - 1
    merged = merge_(model).a.weight.clone()
    assert error(merged[0], factor * weight[0]) < 0.12 and torch.equal(merged[1:], weight[1:])


def test_merging_repeats_and_leaves_the_random_state_alone():
    model, _, _ = with_adapter("float8", 0.01)
    twin, state = copy.deepcopy(model), torch.get_rng_state()
    assert torch.equal(merge_(model).a.weight.clone(), merge_(twin).a.weight.clone())
    assert torch.equal(torch.get_rng_state(), state)


def test_calibration_stays():
    model, _, _ = with_adapter("float8_static", 0.01)
    with fp8pass.calibrate(model):
        model(torch.randn(8, 256))
    scale = model.a.base_layer.calibration.clone()
    layer = merge_(model).a
    assert scale.any() and torch.equal(layer.calibration, scale) and not layer.calibrating


@pytest.mark.parametrize("injected", [False, True], ids=["PeftModel", "injected"])
@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_a_language_model_with_dora_and_a_trained_head(family, injected, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    config = getattr(transformers, f"{family}Config")(vocab_size=48, tie_word_embeddings=False, **sizes)
    base, ids = transformers.AutoModelForCausalLM.from_config(config).eval(), torch.randint(48, (2, 9))
    fp8pass.quantize_(base, "float8_wo", progress=False)
    before = base(ids).logits
    options = {"init_lora_weights": False, "use_dora": True, "fan_in_fan_out": family == "GPT2"}
    adapters = peft.LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"], **options)
    model = base.add_adapter(adapters) or base if injected else peft.get_peft_model(base, adapters)
    base.lm_head.modules_to_save.default.weight.data *= 2
    want = model.eval()(ids).logits

    assert merge_(model) is base and not hasattr(base, "peft_config")
    assert error(base(ids).logits, want) < 0.1 and error(2 * before, want) > 0.3
    fp8pass.save(base, tmp_path / "merged")
    fresh = transformers.AutoModelForCausalLM.from_config(config).eval()
    fp8pass.load_(fresh, tmp_path / "merged", progress=False)
    assert torch.equal(fresh(ids).logits, base(ids).logits)


def test_an_adapter_on_a_tied_head_leaves_the_embedding_alone(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=48, tie_word_embeddings=True, **sizes))
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False))
    ids = torch.randint(48, (2, 9))
    want = model(ids).logits
    merge_(model).save_pretrained(tmp_path)
    assert error(transformers.LlamaForCausalLM.from_pretrained(tmp_path)(ids).logits, want) < 1e-5


def test_bad_input_changes_nothing():
    with pytest.raises(ValueError, match="found no PEFT adapter"):
        merge_(nn.Linear(4, 4))
    model, weight, _ = with_adapter("float8", 0.01)
    with model.disable_adapter(), pytest.raises(ValueError, match="are disabled"):
        merge_(model)
    model.a.lora_A.default.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"lora_A\.default\.weight holds a NaN"):
        merge_(model)
    assert torch.equal(model.a.base_layer.weight.clone(), weight) and not model.a.merged
