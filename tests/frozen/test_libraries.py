"""Frozen models inside transformers, diffusers, PEFT and accelerate."""

import copy

import diffusers
import peft
import pytest
import torch
import transformers
from accelerate import cpu_offload, cpu_offload_with_hook
from diffusers.hooks import apply_group_offloading

import fp8pass
from fp8pass import dequantize_, quantize_
from tests.harness import error

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
LANGUAGE_MODELS = {
    "Llama": lambda: transformers.LlamaConfig(**SIZES),
    "GPT-2": lambda: transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=2),
    "Mixtral": lambda: transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=4),
}
TOKENS = torch.arange(12).view(2, 6)


def language_model(kind):
    return transformers.AutoModelForCausalLM.from_config(LANGUAGE_MODELS[kind]()).eval()


@pytest.mark.parametrize(("kind", "layers"), [("Llama", 14), ("GPT-2", 8), ("Mixtral", 12)])
def test_language_models_generate_and_go_back(graphs, kind, layers):
    model = language_model(kind).bfloat16()
    want, shapes = model(TOKENS).logits, {key: value.shape for key, value in model.state_dict().items()}
    report = quantize_(model)
    assert len(report.converted) == layers and all("head" in why or "router" in why for why in report.skipped.values())
    assert model.dtype == torch.bfloat16 and 0.001 < error(model(TOKENS).logits, want) < 0.1
    assert model.generate(TOKENS, min_new_tokens=3, max_new_tokens=3, pad_token_id=0).shape == (2, 9)
    backend = fp8pass.fp8_backend()
    with torch.no_grad():
        assert error(torch.compile(model, backend=backend)(TOKENS).logits, want) < 0.1
    assert sorted(backend.report().converted) == sorted(report.converted)
    assert {key: value.shape for key, value in dequantize_(model).state_dict().items()} == shapes
    assert error(model(TOKENS).logits, want) < 0.1


UNUSUAL = {  # each with the number of layers that are frozen
    "falcon": (8, {"ffn_hidden_size": 64}),  # its linear layers are a subclass with a forward of its own
    "olmo": (14, {"clip_qkv": 1.0}),  # it clamps their results in place
    "llama4_text": (
        18,
        {"intermediate_size_mlp": 64, "num_key_value_heads": 2, "head_dim": 16, "num_local_experts": 2},
    ),
    "mamba": (8, {"time_step_rank": 16}),  # it multiplies by a layer's weight itself
}


@pytest.mark.parametrize("kind", UNUSUAL)
def test_models_that_use_their_layers_in_unusual_ways_run_forward_and_backward(kind):
    def results():
        logits = model(TOKENS).logits
        return logits, *torch.autograd.grad(logits.square().sum(), model.get_input_embeddings().weight)

    layers, options = UNUSUAL[kind]
    config = transformers.AutoConfig.for_model(kind, **SIZES, **options, pad_token_id=0, eos_token_id=2)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    want = results()
    assert len(quantize_(model).converted) == layers
    assert all(1e-4 < error(*pair) < 0.15 for pair in zip(results(), want, strict=True))


@pytest.mark.parametrize("kind", ["roberta", "electra"])
def test_both_layers_of_a_classifiers_head_are_spared_and_train(kind):
    config = transformers.AutoConfig.for_model(kind, **SIZES, num_labels=3)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    assert {"classifier.dense", "classifier.out_proj"} <= quantize_(model).skipped.keys()
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query"]))
    model(input_ids=TOKENS, labels=torch.tensor([0, 2])).loss.backward()
    assert [p.grad.any() for name, p in model.named_parameters() if "modules_to_save" in name] == [True] * 4


def test_t5_reads_its_layers_weight_dtype():
    config = transformers.T5Config(vocab_size=64, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2)
    model = transformers.T5EncoderModel(config).eval()
    want = model(TOKENS)[0]
    assert len(quantize_(model).converted) == 6 and 0.005 < error(model(TOKENS)[0], want) < 0.15


@pytest.mark.parametrize("kind", ["Llama", "GPT-2"])
@pytest.mark.parametrize("frozen_first", [True, False])
def test_adapters_train_and_switch_on_a_frozen_base(kind, frozen_first):
    def config(rank):
        return peft.LoraConfig(
            r=rank, target_modules="all-linear", init_lora_weights=False, fan_in_fan_out=kind == "GPT-2"
        )

    model = language_model(kind).bfloat16()
    report = quantize_(model) if frozen_first else None
    model = peft.get_peft_model(model, config(4), autocast_adapter_dtype=False).eval()
    report = report or quantize_(model)
    model.add_adapter("other", config(16))
    adapters = {name: p for name, p in model.named_parameters() if "lora" in name and "default" in name}
    assert {p.dtype for p in adapters.values()} == {torch.bfloat16} and len(adapters) == 2 * len(report.converted)
    first = model(TOKENS, labels=TOKENS)
    first.loss.backward()
    assert all(p.grad.any() for p in adapters.values())
    with model.disable_adapter():
        assert error(model(TOKENS).logits, first.logits) > 0.05
    model.set_adapter("other")
    assert error(model(TOKENS).logits, first.logits) > 0.05
    model.set_adapter("default")
    for safe in (False, True):
        with pytest.raises(RuntimeError, match="dequantize_"):
            model.merge_and_unload(safe_merge=safe)
    assert torch.equal(model(TOKENS).logits, first.logits)
    assert error(dequantize_(model).merge_and_unload()(TOKENS).logits, first.logits) < 0.1


def flux():
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    return diffusers.FluxTransformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=1, axes_dims_rope=(4, 4, 8), **sizes
    ).eval()


def paint(transformer):
    pipeline = diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), *[None] * 5, transformer)
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(0)
    prompt = {
        "prompt_embeds": torch.randn(1, 5, 32, generator=generator),
        "pooled_prompt_embeds": torch.randn(1, 32, generator=generator),
    }
    return pipeline(**prompt, height=64, width=64, num_inference_steps=4, generator=generator, output_type="latent")[0]


def test_a_flux_pipeline_spares_embedders_and_keeps_modulation_weight_only():
    model = flux()
    want = paint(model)
    report = quantize_(model)
    weight_only = {d.name for d in report.decisions if d.converted and d.recipe.name == "float8_weight_only"}
    assert weight_only == {
        "transformer_blocks.0.norm1.linear",
        "transformer_blocks.0.norm1_context.linear",
        "single_transformer_blocks.0.norm.linear",
        "norm_out.linear",
    }
    assert all("embed" in name or name == "proj_out" for name in report.skipped) and len(report.skipped) == 7
    assert 0.001 < error(paint(model), want) < 0.05


def test_diffusers_loads_an_adapter_in_the_compute_dtype():
    model, config = flux().bfloat16(), peft.LoraConfig(r=4, target_modules=["to_q"], init_lora_weights=False)
    donor = copy.deepcopy(model)
    donor.add_adapter(config)
    quantize_(model)
    model.load_lora_adapter(peft.get_peft_model_state_dict(donor), prefix=None, adapter_name="default")
    loaded, original = (m.transformer_blocks[0].attn.to_q.lora_A["default"].weight for m in (model, donor))
    assert loaded.dtype == torch.bfloat16 and torch.equal(loaded, original)
    with pytest.raises(RuntimeError, match="dequantize_"):
        model.fuse_lora()


OFFLOADS = {
    "model": lambda model, device: cpu_offload_with_hook(model, device),
    "sequential": lambda model, device: cpu_offload(model, device),
    "groups": lambda model, device: apply_group_offloading(
        model, device, offload_type="leaf_level", use_stream=device.type == "cuda"
    ),
}


@pytest.mark.parametrize("kind", OFFLOADS)
def test_offloading_moves_data_and_scales_together(device, kind):
    model = language_model("Llama")
    quantize_(model, {"mlp": "int4_wo", "": "float8_static"})
    with fp8pass.calibrate(model):
        model(TOKENS)
    want = copy.deepcopy(model).to(device)(TOKENS.to(device)).logits
    OFFLOADS[kind](model, torch.device(device))
    with torch.no_grad():
        assert all(torch.equal(model(TOKENS.to(device)).logits, want) for _ in range(2))
    if kind != "model":
        assert not any(parameter.is_cuda for parameter in model.model.layers.parameters())
