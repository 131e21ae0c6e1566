"""Frozen models through `save_pretrained` and `from_pretrained`."""

import copy
import gc
import io
import json
import logging
import pickle

import diffusers
import peft
import pytest
import torch
import transformers
from diffusers.quantizers import auto as diffusers_quantizers
from transformers.quantizers import auto as transformers_quantizers

import fp8pass
from fp8pass.frozen import freezing
from fp8pass.frozen.pretrained import loader
from fp8pass.frozen.tensor import FrozenTensor
from fp8pass.huggingface import Fp8PassConfig
from tests.frozen.test_libraries import LANGUAGE_MODELS, SIZES, TOKENS, flux, paint
from tests.harness import error, fp8_warnings

CAUSAL, CLASSIFIER = transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification
MODELS = {
    "Llama": (CAUSAL, lambda: transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)),
    "GPT-2": (CAUSAL, LANGUAGE_MODELS["GPT-2"]),
    "Mixtral": (CAUSAL, LANGUAGE_MODELS["Mixtral"]),
    "RoBERTa": (CLASSIFIER, lambda: transformers.RobertaConfig(**SIZES, num_labels=3)),
}
MIXED = {r"0\.": "int4_wo", "": "float8"}


def plain(kind="Llama", dtype=torch.bfloat16):
    auto, config = MODELS[kind]
    return auto.from_config(config(), dtype=dtype).eval()


@pytest.fixture
def folder(tmp_path):
    plain().save_pretrained(tmp_path / "plain")
    return tmp_path / "plain"


def stored(model):
    state = model.state_dict().items()
    return {key: value.parts if isinstance(value, FrozenTensor) else [value] for key, value in state}


def assert_same_bits(got, want):
    got, want = stored(got), stored(want)
    assert got.keys() == want.keys() and any(len(parts) > 1 for parts in want.values())
    for key, parts in want.items():
        assert all(a.dtype == b.dtype and torch.equal(a.cpu(), b.cpu()) for a, b in zip(got[key], parts, strict=True))


@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
def test_freezing_while_loading_equals_quantize_and_both_round_trip(kind, device, tmp_path):
    auto, model = MODELS[kind][0], plain(kind)
    model.save_pretrained(tmp_path / "plain")
    report = fp8pass.quantize_(model.to(device), MIXED)
    loaded = auto.from_pretrained(tmp_path / "plain", quantization_config=Fp8PassConfig(MIXED), device_map=device)
    assert_same_bits(loaded, model)
    assert loaded.hf_quantizer.report.converted == report.converted
    assert loaded.hf_quantizer.report.bytes_before == report.bytes_before
    for index, source in enumerate((model, loaded)):
        source.save_pretrained(tmp_path / str(index), max_shard_size="10KB")
        back, info = auto.from_pretrained(tmp_path / str(index), device_map=device, output_loading_info=True)
        assert_same_bits(back, model)
        assert not any(info.values()) and back.dtype == torch.bfloat16
        assert torch.equal(back(TOKENS.to(device)).logits, model(TOKENS.to(device)).logits)


def test_ties_generation_config_and_calibration_come_back_and_a_pipeline_takes_the_config(folder, tmp_path):
    config = Fp8PassConfig("float8_static", filter=lambda name, module: True)
    model = CAUSAL.from_pretrained(folder, quantization_config=config)
    assert "tied" in model.hf_quantizer.report.skipped["lm_head"]
    with fp8pass.calibrate(model):
        model(TOKENS)
    model.generation_config.max_new_tokens = 3
    model.save_pretrained(tmp_path)
    back = CAUSAL.from_pretrained(tmp_path)
    assert_same_bits(back, model)
    assert back.lm_head.weight is back.model.embed_tokens.weight and not back.model.layers[0].mlp.up_proj.calibrating
    assert torch.equal(back.generate(TOKENS), model.generate(TOKENS)) and back.generation_config.max_new_tokens == 3
    assert_same_bits(pickle.loads(pickle.dumps(back)), model)
    tokenizer = transformers.ByT5Tokenizer()
    pipeline = transformers.pipeline(
        "text-generation", str(folder), tokenizer=tokenizer, model_kwargs={"quantization_config": Fp8PassConfig("int8")}
    )
    assert pipeline.model.model.layers[0].mlp.up_proj.recipe.name == "int8_w8a8_dq"


def test_a_saved_model_loads_under_another_head_and_a_base_model_under_one(tmp_path):
    fp8pass.quantize_(model := plain())
    model.save_pretrained(tmp_path / "whole")
    model.model.save_pretrained(tmp_path / "base")
    assert_same_bits(transformers.AutoModel.from_pretrained(tmp_path / "whole"), model.model)
    classifier = CLASSIFIER.from_pretrained(tmp_path / "base", num_labels=3)
    assert_same_bits(classifier.model, model.model)
    assert classifier.score.weight.requires_grad and classifier.score.weight.std() > 0


def test_a_selected_layer_that_the_checkpoint_lacks_is_initialised_and_left_trainable(folder):
    model = CLASSIFIER.from_pretrained(folder, quantization_config=Fp8PassConfig(filter=""))
    assert (
        model.hf_quantizer.report.skipped == {"score": "the checkpoint lacks it"} and model.score.weight.requires_grad
    )


def test_no_more_than_one_plain_weight_is_held_while_loading(folder, monkeypatch):
    put, plain_weights = loader.Loader.put, []

    def counting(self, key, tensor, device=None):
        held = [self._model.get_parameter(key) for key in self.plan]
        plain_weights.append(sum(not p.is_meta and not isinstance(p, FrozenTensor) for p in held))
        return put(self, key, tensor, device)

    monkeypatch.setattr(loader.Loader, "put", counting)
    CAUSAL.from_pretrained(folder, quantization_config=Fp8PassConfig())
    assert plain_weights == [0] * 14


@pytest.mark.gpu
def test_loading_peaks_near_the_quantized_size(tmp_path):
    sizes = {**SIZES, "hidden_size": 2048, "intermediate_size": 4096, "num_hidden_layers": 12}
    with torch.device("cuda"):
        CAUSAL.from_config(transformers.LlamaConfig(**sizes), dtype=torch.bfloat16).save_pretrained(tmp_path / "0")
    for step, options in enumerate(({"quantization_config": Fp8PassConfig()}, {})):
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        model = CAUSAL.from_pretrained(tmp_path / str(step), device_map="cuda", **options)
        report = model.hf_quantizer.report
        assert torch.cuda.max_memory_allocated() - start < 1.2 * report.bytes_after < 0.62 * report.bytes_before
        if options:
            model.save_pretrained(tmp_path / "1")
        del model
        gc.collect()


@pytest.mark.gpu
@torch.no_grad()
def test_a_device_map_may_offload_frozen_layers_to_the_cpu(folder, tmp_path):
    whole = CAUSAL.from_pretrained(folder, quantization_config=Fp8PassConfig(), device_map="auto")
    names = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
    places = {**dict.fromkeys(names, 0), "model.layers.1": "cpu"}
    split = CAUSAL.from_pretrained(folder, quantization_config=Fp8PassConfig(), device_map=places)
    assert split.model.layers[1].mlp.up_proj.weight.is_meta
    assert error(split(TOKENS.cuda()).logits, whole(TOKENS.cuda()).logits) < 0.01
    split.save_pretrained(tmp_path)
    back = CAUSAL.from_pretrained(tmp_path, device_map=places)
    assert torch.equal(back(TOKENS.cuda()).logits, split(TOKENS.cuda()).logits)


@pytest.mark.parametrize("library", ["transformers", "diffusers"])
def test_without_fp8pass_loading_fails(library, tmp_path, monkeypatch):
    model = plain("Mixtral") if library == "transformers" else flux()
    fp8pass.quantize_(model)
    model.save_pretrained(tmp_path)
    registry = transformers_quantizers if library == "transformers" else diffusers_quantizers
    monkeypatch.delitem(registry.AUTO_QUANTIZATION_CONFIG_MAPPING, "fp8pass")
    with pytest.raises((RuntimeError, ValueError), match=r"ignore_mismatched_sizes|Unknown quantization type"):
        type(model).from_pretrained(tmp_path)


def test_a_model_stays_ordinary_after_quantize_and_is_plain_again_after_dequantize(tmp_path):
    config = MODELS["Mixtral"][1]()
    model, twin = transformers.MixtralForCausalLM(config), transformers.MixtralForCausalLM(config)
    fp8pass.quantize_(model)
    assert model.half().get_memory_footprint() < 0.6 * twin.half().get_memory_footprint()
    model.save_pretrained(tmp_path / "frozen")
    thawed = [twin, fp8pass.dequantize_(model), CAUSAL.from_pretrained(tmp_path / "frozen").dequantize()]
    for index, source in enumerate(thawed):
        source.save_pretrained(tmp_path / str(index))
        assert "quantization_config" not in (tmp_path / str(index) / "config.json").read_text()
        back = CAUSAL.from_pretrained(tmp_path / str(index)).state_dict()
        assert all(torch.equal(back[key], value) for key, value in source.state_dict().items())


def edited(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config["quantization_config"])
    (folder / "config.json").write_text(json.dumps(config))


DAMAGE = {
    "upgrade fp8pass": lambda fields: fields.update(version=2),
    "is damaged": lambda fields: fields["weights"][0].pop("recipe"),
    "does not list": lambda fields: fields["weights"][0]["keys"].pop(),
    "has 1152 bytes": lambda fields: fields["weights"][0].update(recipe=fp8pass.get_recipe("int4_wo").to_dict()),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_config_that_does_not_fit_the_files_is_named(message, tmp_path, monkeypatch):
    """transformers puts an error about one weight into a logged report, and raises its own."""
    monkeypatch.setattr(logging.getLogger("transformers"), "handlers", [logging.StreamHandler(log := io.StringIO())])
    fp8pass.quantize_(model := plain())
    model.save_pretrained(tmp_path)
    edited(tmp_path, DAMAGE[message])
    with pytest.raises((ValueError, RuntimeError)) as caught:
        CAUSAL.from_pretrained(tmp_path)
    assert message in str(caught.value) + log.getvalue()


def test_bad_options_are_named(folder):
    with pytest.raises(ValueError, match="did you mean 'float8'"):
        Fp8PassConfig("flot8")
    with pytest.raises(ValueError, match="layers on disk"):
        CAUSAL.from_pretrained(folder, quantization_config=Fp8PassConfig(), device_map={"": "disk"})
    with fp8_warnings() as messages:
        CAUSAL.from_pretrained(folder, quantization_config=Fp8PassConfig(filter="nothing"))
    assert len(messages) == 1 and "nothing" in messages[0]
    config = Fp8PassConfig({"mlp": "int8"}, exclude=["up"])
    assert Fp8PassConfig.from_dict(json.loads(config.to_json_string())).exclude == ["up"] and config != Fp8PassConfig()


def test_the_trainer_trains_adapters_which_load_onto_a_frozen_base(folder, tmp_path):
    def base():
        return CAUSAL.from_pretrained(folder, quantization_config=Fp8PassConfig(), dtype=torch.float32)

    model = peft.get_peft_model(base(), peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    before = model(TOKENS, labels=TOKENS).loss
    options = transformers.TrainingArguments(
        tmp_path, max_steps=5, learning_rate=1e-2, use_cpu=True, report_to=[], gradient_checkpointing=True
    )
    transformers.Trainer(model, options, train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS]).train()
    back = peft.PeftModel.from_pretrained(base(), tmp_path / "checkpoint-5")
    assert model.eval()(TOKENS, labels=TOKENS).loss < before - 0.05
    assert torch.equal(back(TOKENS).logits, model(TOKENS).logits)


def test_a_diffusers_pipeline_freezes_while_loading_round_trips_and_takes_a_lora(tmp_path):
    def load(folder, **options):
        absent = dict.fromkeys(["vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
        return diffusers.FluxPipeline.from_pretrained(tmp_path / folder, **absent, **options)

    model = flux()
    tuned, untuned = copy.deepcopy(model), paint(model)
    diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), *[None] * 5, model).save_pretrained(
        tmp_path / "0"
    )
    fp8pass.quantize_(model)
    mapping = diffusers.PipelineQuantizationConfig(quant_mapping={"transformer": Fp8PassConfig()})
    load("0", quantization_config=mapping).save_pretrained(tmp_path / "1")
    model.save_pretrained(tmp_path / "2")
    pipeline = load("1")
    for back in (pipeline.transformer, type(model).from_pretrained(tmp_path / "2", device_map="cpu")):
        assert_same_bits(back, model)
        assert torch.equal(paint(back), paint(model))

    tuned.add_adapter(peft.LoraConfig(r=4, lora_alpha=4, target_modules=["to_k", "to_v"], init_lora_weights=False))
    pipeline.load_lora_weights({f"transformer.{k}": v for k, v in peft.get_peft_model_state_dict(tuned).items()})
    assert error(paint(pipeline.transformer), paint(tuned)) < 0.5 * error(untuned, paint(tuned))
    freezing.dequantize_(model).save_pretrained(tmp_path / "3")
    assert error(paint(type(model).from_pretrained(tmp_path / "3")), paint(model)) < 1e-5
