"""transformers' and PEFT's models, from the files that their own save_pretrained writes."""

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from fp8pass import quantize_
from fp8pass.checkpoint import load_, save
from tests import zoo
from tests.checkpoint.cases import E4M3, bits, frozen, meta, refused, values, write

EXPERTS = {**zoo.DECODER, "num_hidden_layers": 1, "intermediate_size": 48, "num_experts_per_tok": 2}
MODELS = {
    **{name: zoo.ZOO[name][0] for name in ("GPT-2", "Gemma2", "BERT", "T5", "ViT")},
    "Llama": lambda: zoo.llama(tie_word_embeddings=True),
    "Mixtral": lambda: zoo.causal(hf.MixtralConfig(**EXPERTS, num_local_experts=3)),
    "GPT-OSS": lambda: zoo.causal(hf.GptOssConfig(**EXPERTS, num_local_experts=3)),
    "Qwen-MoE": lambda: zoo.causal(hf.Qwen3MoeConfig(**EXPERTS, num_experts=11, moe_intermediate_size=48)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_meta_model_is_quantized_from_save_pretrained_and_then_round_trips(name, tmp_path):
    model, call = MODELS[name]()
    model.eval().save_pretrained(tmp_path / "plain")
    load_(other := meta(MODELS[name])[0].eval(), tmp_path / "plain", recipe="float8")
    assert bits(other) == bits(frozen(model=model)) and torch.equal(call(other, "cpu"), call(model, "cpu"))
    save(other, tmp_path / "frozen")
    load_(other := meta(type(model), hf.AutoConfig.from_pretrained(tmp_path / "frozen")).eval(), tmp_path / "frozen")
    assert bits(other) == bits(model) and torch.equal(call(other, "cpu"), call(model, "cpu"))
    with pytest.raises(OSError):  # it would not apply the scales
        type(model).from_pretrained(tmp_path / "frozen")


@pytest.mark.parametrize("protect", [True, False])
def test_the_gate_of_a_shared_expert_is_a_router_and_loads_as_it_was_saved(protect, tmp_path):
    def qwen():
        sizes = {"num_experts": 3, "moe_intermediate_size": 48, "shared_expert_intermediate_size": 48}
        return zoo.causal(hf.Qwen2MoeConfig(**EXPERTS, **sizes))

    model, layer = qwen()[0], "model.layers.0.mlp.shared_expert"
    report = quantize_(model, protect=protect)
    assert ("router" in report.skipped.get(layer + "_gate", "")) == protect
    save(model, tmp_path)
    converted = load_(other := meta(qwen)[0], tmp_path).converted
    assert bits(other) == bits(model) and layer + ".gate_proj" in converted
    assert (layer + "_gate" in converted) != protect


def test_the_base_model_s_prefix_stale_buffers_and_accelerate_s_broken_ties(tmp_path):
    model, call = MODELS["GPT-2"]()
    stale = {f"h.0.attn.{name}": torch.ones(1, 1, 8, 8) for name in ("bias", "masked_bias")}
    with pytest.importorskip("accelerate").init_empty_weights():
        other = MODELS["GPT-2"]()[0]
    report = load_(other, write(tmp_path, model.transformer.state_dict() | stale))
    assert torch.equal(call(other.eval(), "cpu"), call(model.eval(), "cpu")) and "h.0.attn.bias" in report.notes[0]
    assert other.lm_head.weight is other.transformer.wte.weight
    save(frozen(model=model), tmp_path / "out")
    load_(base := meta(hf.GPT2Model, model.config), tmp_path / "out", strict=False)
    assert bits(base) == bits(model.transformer)


def test_a_plain_cast_of_transposed_layers_keeps_its_values(tmp_path):
    state = {key: value.to(E4M3) for key, value in MODELS["GPT-2"]()[0].state_dict().items()}
    report = load_(model := meta(MODELS["GPT-2"])[0], write(tmp_path, state), recipe="float8")
    assert len(report.converted) == 8
    for name in report.converted:
        assert torch.equal(values(model.get_submodule(name)), state[f"{name}.weight"].float().t())


def test_old_names_are_mapped_and_what_must_stay_in_fp32_does(tmp_path):
    model, other = MODELS["BERT"]()[0], meta(MODELS["BERT"])[0]
    old = {key.replace("LayerNorm.weight", "LayerNorm.gamma"): value for key, value in model.state_dict().items()}
    load_(other, write(tmp_path, old))
    assert bits(other) == bits(model)
    load_(t5 := meta(MODELS["T5"])[0], write(tmp_path, MODELS["T5"]()[0].state_dict()), dtype=torch.float16)
    mlp = t5.encoder.block[0].layer[1].DenseReluDense
    assert (mlp.wi_0.weight.dtype, mlp.wo.weight.dtype) == (torch.float16, torch.float32)


def test_a_tensor_that_transformers_would_rearrange_is_not_taken_as_it_is(tmp_path, monkeypatch):
    from transformers.core_model_loading import Transpose, WeightConverter

    transposing = [WeightConverter("o_proj.weight", "o_proj.weight", [Transpose(0, 1)])]  # square, so its shape fits
    monkeypatch.setattr("transformers.modeling_utils.get_model_conversion_mapping", lambda model: transposing)
    with refused(model := zoo.llama()[0], r"o_proj\.weight' is one that transformers rearranges"):
        load_(model, write(tmp_path, model.state_dict()))


@pytest.mark.parametrize("block", [None, (16, 32), (32, 32)])
def test_experts_that_are_stored_one_by_one_keep_their_own_scales(block, tmp_path):
    MODELS["Mixtral"]()[0].save_pretrained(tmp_path / "plain")
    tensors, want = load_file(tmp_path / "plain" / "model.safetensors"), {}
    for key in [key for key in tensors if ".experts." in key]:
        rows, columns = shape = tensors[key].shape
        height, width = block or shape
        tensors[key], scale = torch.randn(shape).to(E4M3), torch.rand(-(-rows // height), -(-columns // width))
        tensors[key + "_scale_inv"] = scale
        whole = scale.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :columns]
        want[key.partition(".experts.")[2]] = tensors[key].float() * whole
    file = write(tmp_path, tensors, {"quant_method": "fp8", "weight_block_size": block})
    model, call = meta(MODELS["Mixtral"])
    assert len(load_(model, file).converted) == 2
    for attribute, names in {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}.items():
        parts = [want[f"{expert}.{name}.weight"] for expert in range(3) for name in names]
        assert torch.equal(values(model.model.layers[0].mlp.experts, attribute), torch.cat(parts))
    assert call(model, "cpu").isfinite().all()
    with refused(model, r"experts\.2\.w3\.weight' is missing"):
        load_(model, write(tmp_path, {key: value for key, value in tensors.items() if ".2.w3" not in key}))


@pytest.mark.parametrize("shape", [(3,), (3, 64, 1), (3, 1, 48)])
def test_experts_that_are_stored_as_a_stack(shape, tmp_path):
    model, key = MODELS["Mixtral"]()[0], "model.layers.0.mlp.experts.down_proj"
    data, scale = torch.randn(3, 64, 48).to(E4M3), torch.rand(shape)
    report = load_(model, write(tmp_path, model.state_dict() | {key: data, key + "_scale": scale}))
    want = data.float() * (scale if scale.dim() == 3 else scale[:, None, None])
    assert report.converted == [key]
    assert torch.equal(model.model.layers[0].mlp.experts.down_proj.clone(), want)


def test_a_base_checkpoint_loads_under_adapters_and_they_are_saved_too(tmp_path):
    peft = pytest.importorskip("peft")

    def adapted():
        return peft.get_peft_model(zoo.llama()[0], peft.LoraConfig(r=2, init_lora_weights=False))

    base, call = zoo.llama()
    save(frozen(model=base), tmp_path / "base")
    model = adapted()
    assert len(load_(model, tmp_path / "base").converted) == 14
    with model.disable_adapter():
        assert torch.equal(call(model, "cpu"), call(base, "cpu"))
    save(model, tmp_path / "adapted")
    load_(other := adapted(), tmp_path / "adapted")
    assert bits(other) == bits(model) and not torch.equal(call(other, "cpu"), call(base, "cpu"))
    with pytest.raises(ValueError, match="cannot hold adapters"):
        save(model, tmp_path / "export", format="compressed-tensors")


def test_an_offloaded_model_is_refused(tmp_path):
    save(model := zoo.llama()[0], tmp_path / "out")
    pytest.importorskip("accelerate").cpu_offload(model, execution_device="cpu")
    with refused(model, "is offloaded.*call load_ first"):
        load_(model, tmp_path / "out")
    with pytest.raises(ValueError, match="before offloading"):
        save(model, tmp_path / "other")
