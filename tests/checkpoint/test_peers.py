"""The real compressed-tensors and bitsandbytes, in both directions."""

import json

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from fp8pass.checkpoint import load_, save
from tests import zoo
from tests.checkpoint.cases import bits, frozen, meta, values
from tests.checkpoint.test_transformers import EXPERTS, MODELS
from tests.harness import error, fp8_warnings

EXPORTED = ["float8", "float8_tensorwise", "float8_static", "float8_weight_only", "float8_cast", "float8_blockwise"]


def llama():
    """Every layer is made of whole blocks of 128."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "num_key_value_heads": 4}
    return zoo.llama(**sizes, num_hidden_layers=1, tie_word_embeddings=True)


def read_with_transformers(folder):
    pytest.importorskip("compressed_tensors")
    model, info = hf.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model


@pytest.mark.parametrize("recipe", [*EXPORTED, "int8", {"mlp": "float8_weight_only", "[qkv]_proj": "float8"}], ids=str)
def test_transformers_reads_the_export_and_so_do_we(recipe, tmp_path):
    model, call = llama()
    frozen(recipe, model, lambda model: call(model, "cpu"))
    save(model, tmp_path, format="compressed-tensors", max_shard_bytes=100_000)
    theirs = read_with_transformers(tmp_path)
    assert error(call(theirs, "cpu"), call(model, "cpu")) < 0.06  # the first call decompresses
    report = load_(ours := meta(llama)[0], tmp_path)
    assert len(report.converted) == 6 + isinstance(recipe, str)
    for name in report.converted:
        assert torch.equal(theirs.get_submodule(name).weight, values(model.get_submodule(name))), name
    assert torch.equal(call(ours, "cpu"), call(model, "cpu"))


@pytest.mark.parametrize(
    ("preset", "recipe"),
    [("FP8", "float8_static"), ("FP8_DYNAMIC", "float8"), ("FP8_BLOCK", "float8_blockwise"), ("W8A8", "int8_w8a8_dq")],
)
def test_we_read_what_compressed_tensors_writes(preset, recipe, tmp_path):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import ModelCompressor

    model, call = llama()
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, parameter in model.named_parameters():
        if name.endswith("_scale"):
            parameter.data.uniform_(0.001, 0.002).mul_(10 if "input" in name else 1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    theirs = read_with_transformers(tmp_path)
    report = load_(ours := meta(llama)[0], tmp_path)
    assert error(call(ours, "cpu"), call(theirs, "cpu")) < 0.06
    assert [decision.precision for decision in report.decisions] == [recipe] * 7 + ["unchanged"]
    for name in report.converted:
        assert torch.equal(values(ours.get_submodule(name)), theirs.get_submodule(name).weight), name


@pytest.mark.parametrize(
    ("recipe", "kind", "weights", "inputs"),
    [
        *((recipe, "float", "channel", "token") for recipe in EXPORTED if recipe != "float8_blockwise"),
        ("float8_blockwise", "float", "block", "group"),
        ("int8", "int", "channel", "token"),
    ],
)
def test_experts_are_exported_under_a_scheme_that_vllm_has(recipe, kind, weights, inputs, tmp_path):
    def mixtral():
        sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
        return zoo.causal(hf.MixtralConfig(**EXPERTS | sizes, num_local_experts=3))

    model, call = mixtral()
    frozen(recipe, model, lambda model: call(model, "cpu"))
    with fp8_warnings() as messages:
        save(model, tmp_path, format="compressed-tensors")
    warned = any("quantize the inputs of model.layers.0.mlp.experts.gate_up_proj" in text for text in messages)
    assert warned == (recipe not in ("float8", "float8_blockwise"))  # which quantize them here too
    groups = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["config_groups"].values()
    [group] = (group for group in groups if any("experts" in target for target in group["targets"]))
    assert (group["weights"]["type"], group["weights"]["strategy"]) == (kind, weights)
    assert {"type": kind, "strategy": inputs, "dynamic": True}.items() <= group["input_activations"].items()
    load_(ours := meta(mixtral)[0], tmp_path)
    for stack in ("gate_up_proj", "down_proj"):
        assert torch.equal(*(values(each.model.layers[0].mlp.experts, stack) for each in (ours, model)))


@pytest.mark.filterwarnings("ignore:.*weight-only experts")
@pytest.mark.parametrize(
    "options", [{}, {"filter": "self_attn"}, {"recipe": {"self_attn": "int8", "": "float8"}}], ids=str
)
def test_experts_are_exported_one_by_one_under_their_usual_names(options, tmp_path):
    model, call = MODELS["Mixtral"]()
    model.save_pretrained(tmp_path / "plain")
    save(frozen(model=model, **options), tmp_path / "out", format="compressed-tensors")
    plain, exported = (load_file(tmp_path / name / "model.safetensors") for name in ("plain", "out"))
    assert {key: value.shape for key, value in exported.items() if "scale" not in key} == {
        key: value.shape for key, value in plain.items()
    }
    load_(ours := meta(MODELS["Mixtral"])[0], tmp_path / "out")
    assert bits(ours) == bits(model)
    theirs = read_with_transformers(tmp_path / "out")
    assert error(call(theirs, "cpu"), call(model, "cpu")) < 0.06
    got, want = (each.model.layers[0].mlp.experts.gate_up_proj.clone() for each in (theirs, model))
    assert torch.equal(got, want.to(got.dtype))  # some releases of transformers always widen experts to bf16


def test_the_export_has_its_config_ignore_list_and_tokenizer(tmp_path):
    from tokenizers import Tokenizer, models

    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a")))
    save(frozen(model=llama()[0], exclude="down"), tmp_path, format="compressed-tensors", tokenizer=tokenizer)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["architectures"] == ["LlamaForCausalLM"] and (tmp_path / "generation_config.json").exists()
    assert config["quantization_config"]["ignore"] == ["lm_head", "model.layers.0.mlp.down_proj"]
    assert hf.AutoTokenizer.from_pretrained(tmp_path).get_vocab()["b"] == 1


@pytest.mark.parametrize(
    ("build", "recipe", "message"),
    [
        (llama, {"[qv]_proj": "float8"}, "one layer, but .*q_proj.weight' is float8, .*k_proj.weight' is not frozen"),
        (llama, {"gate": "int8", "": "float8"}, "one layer, but .*gate_proj.weight' is int8_w8a8_dq"),
        (llama, "int4", "q_proj' is frozen as 'int4_w4a8_dq'.*format='fp8pass'"),
        (llama, "llm_int8", "is frozen as 'llm_int8'"),
        (MODELS["GPT-2"], "float8", "c_attn.weight' belongs to a Conv1D"),
        (MODELS["GPT-OSS"], "float8", "no layout for the stack .*gate_up_proj'; exclude it"),
        (llama, None, "no layer of this model is frozen"),
    ],
)
def test_what_its_readers_would_get_wrong_is_not_exported(build, recipe, message, tmp_path):
    model = build()[0]
    with pytest.raises(ValueError, match=message):
        save(frozen(recipe, model) if recipe else model, tmp_path / "out", format="compressed-tensors")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["Llama", "GPT-2"])
def test_we_read_what_bitsandbytes_writes(name, tmp_path):
    pytest.importorskip("bitsandbytes")
    model, call = MODELS[name]()
    model.save_pretrained(tmp_path / "plain")
    options = {"quantization_config": hf.BitsAndBytesConfig(load_in_8bit=True), "device_map": "cpu"}
    theirs = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "plain", **options)
    theirs.save_pretrained(tmp_path / "int8")
    report = load_(ours := meta(MODELS[name])[0].eval(), tmp_path / "int8")
    assert {decision.precision for decision in report.decisions[:-1]} == {"llm_int8"}
    for layer in report.converted:
        weight = theirs.get_submodule(layer).weight
        assert error(values(ours.get_submodule(layer)), weight.data * weight.SCB[:, None] / 127) < 1e-6
    assert error(call(ours, "cpu"), call(theirs, "cpu")) < 0.02
