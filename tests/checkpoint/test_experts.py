"""Stacks of experts that files and modules hold in different orientations: Llama 4, Qwen3-VL-MoE and gpt-oss."""

import json
from unittest import mock

import pytest
import torch
import transformers as hf

from fp8pass.checkpoint import load_, save
from tests import zoo
from tests.checkpoint.cases import E4M3, meta, refused, write
from tests.checkpoint.test_foreign import CHANNEL, TOKEN, compressed
from tests.checkpoint.test_transformers import EXPERTS
from tests.harness import ONE_MATMUL, error

STACKS = ("gate_up_proj", "down_proj")


def llama4(inner=48):
    sizes = {"intermediate_size": inner, "intermediate_size_mlp": 32, "num_local_experts": 3, "num_experts_per_tok": 1}
    return zoo.causal(hf.Llama4TextConfig(**EXPERTS | sizes))


def qwen3_vl(inner=48, hidden=64):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    text = EXPERTS | {"hidden_size": hidden, "moe_intermediate_size": inner, "num_experts": 3, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": hidden}
    config = hf.Qwen3VLMoeConfig(text_config=text, vision_config=vision | {"deepstack_visual_indexes": [0]})
    return hf.Qwen3VLMoeForConditionalGeneration(config), lambda model, device: model(zoo.tokens(device)).logits


def stacks(model):
    return {
        f"{name}.{attribute}": getattr(module, attribute).clone().detach()
        for name, module in model.named_modules()
        for attribute in STACKS
        if name.endswith(".experts")
    }


def check(build, folder, reference, want, device="cpu"):
    """The stacks stay frozen with exactly the values of `want`, through our own format too."""
    model, call = meta(build)
    report = load_(model, folder, device=device)
    assert report.converted == list(want)
    reference.load_state_dict(want, strict=False)
    expected = call(reference.eval(), "cpu")
    with mock.patch("fp8pass.frozen.experts._has_kernels", lambda device: False):
        assert error(call(model.eval(), device).cpu(), expected) < 1e-3
    if all(decision.recipe.forward.lhs for decision in report.decisions if decision.frozen) and device == "cpu":
        assert 1e-3 < error(call(model, device), expected) < ONE_MATMUL  # the file has their inputs quantized too
    save(model, folder / "ours")
    again = meta(build)[0]
    assert load_(again, folder / "ours").converted == list(want)
    for each in (model, again):
        assert all(torch.equal(value.cpu(), want[key]) for key, value in stacks(each).items())
    return model


@pytest.mark.parametrize("inner", [48, 64, 32], ids=["oblong", "down is square", "gate_up is square"])
@pytest.mark.parametrize("layout", ["compressed-tensors", "modelopt", "fbgemm", "fbgemm without its config"])
def test_llama_4(layout, inner, device, tmp_path):
    model = llama4(inner)[0]
    tensors, want = model.state_dict(), {}
    for key, weight in stacks(model).items():  # (experts, inputs, outputs)
        data = torch.randn(weight.shape).to(E4M3)
        scale = torch.rand(() if layout == "modelopt" else (3, 1, weight.shape[2])) / 10
        tensors[key], want[key] = data, data.float() * scale
        if layout == "modelopt":
            tensors |= {f"{key}_weight_scale": scale, f"{key}_input_scale": torch.tensor(0.1)}
        elif layout != "compressed-tensors":
            tensors[f"{key}_scale"] = scale.mT if key.endswith("down_proj") else scale
        else:
            del tensors[key]
            names = ["down_proj"] if key.endswith("down_proj") else ["gate_proj", "up_proj"]
            for field, whole in {"weight": data, "weight_scale": scale}.items():
                for index in range(3):
                    for name, part in zip(names, whole[index].t().chunk(len(names)), strict=True):
                        tensors[f"{key.rpartition('.')[0]}.{index}.{name}.{field}"] = part
    configs = {"compressed-tensors": compressed(CHANNEL, TOKEN), "modelopt": {"quant_algo": "FP8"}}
    write(tmp_path, tensors, (configs | {"fbgemm": {"quant_method": "fbgemm_fp8"}}).get(layout))
    check(lambda: llama4(inner), tmp_path, model, want, device)


def test_llama_4_as_compressed_tensors_writes_it(tmp_path):
    from transformers.quantizers.base import SequentialLlama4TextExperts

    from tests.checkpoint.test_real_writers import compress

    model, call = llama4(64)
    model.model.layers[0].feed_forward.experts = apart = SequentialLlama4TextExperts(model.config)
    want = call(model.eval(), "cpu")
    compress(model, "FP8_DYNAMIC", tmp_path)
    report = load_(ours := meta(llama4, 64)[0].eval(), tmp_path)
    assert len(report.converted) == 9  # the router has a forward of its own
    down = torch.stack([(expert.down_proj.weight.float() * expert.down_proj.weight_scale).t() for expert in apart])
    assert torch.equal(ours.model.layers[0].feed_forward.experts.down_proj.clone(), down)
    assert error(call(ours, "cpu"), want) < 0.1


def test_a_scale_that_fits_either_axis_of_a_square_stack_is_refused(tmp_path):
    model, key = llama4(64)[0], "model.layers.0.feed_forward.experts.down_proj"
    tensors = {key: torch.ones(3, 64, 64).to(E4M3), f"{key}_weight_scale": torch.rand(3, 64)}
    with refused(model, "could scale the rows or the columns"):
        load_(model, write(tmp_path, model.state_dict() | tensors))


@pytest.mark.parametrize("published", [True, False])
@pytest.mark.parametrize("inner", [48, 64, 32], ids=["oblong", "down is square", "gate_up is square"])
def test_qwen3_vl_moe_in_either_orientation(inner, published, tmp_path):
    model = qwen3_vl(inner)[0]
    want = stacks(model)
    write(tmp_path, model.state_dict() | {key: value.mT if published else value for key, value in want.items()})
    load_(ours := meta(qwen3_vl, inner)[0], tmp_path)
    assert all(torch.equal(value, want[key]) for key, value in stacks(ours).items())


@pytest.mark.parametrize("inner", [48, 96], ids=["partial blocks", "whole blocks"])
def test_qwen3_vl_moe_s_blocks_follow_the_file_s_orientation(inner, device, tmp_path):
    model = qwen3_vl(inner)[0]
    tensors, want = model.state_dict(), {}
    for key, weight in stacks(model).items():
        _, rows, columns = weight.mT.shape
        data, scale = torch.randn(3, rows, columns).to(E4M3), torch.rand(3, -(-rows // 32), -(-columns // 32)) / 10
        tensors |= {key: data, f"{key}_scale_inv": scale}
        want[key] = (data.float() * scale.repeat_interleave(32, 1).repeat_interleave(32, 2)[:, :rows, :columns]).mT
    write(tmp_path, tensors, {"quant_method": "fp8", "weight_block_size": [32, 32]})
    check(lambda: qwen3_vl(inner), tmp_path, model, want, device)


def gpt_oss():
    return zoo.causal(hf.GptOssConfig(**EXPERTS | {"intermediate_size": 64}, num_local_experts=3))


def test_gpt_oss_s_mxfp4_has_the_values_that_transformers_gives_it(device, tmp_path):
    model = gpt_oss()[0]
    model.config.save_pretrained(tmp_path)
    tensors = model.state_dict()
    for key in stacks(model):
        _, inputs, outputs = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = torch.randint(256, (3, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(118, 123, (3, outputs, inputs // 32), dtype=torch.uint8)
    write(tmp_path, tensors, metadata={"format": "pt"})
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    theirs = hf.GptOssForCausalLM.from_pretrained(tmp_path, quantization_config=hf.Mxfp4Config(dequantize=True))
    check(gpt_oss, tmp_path, model, {key: value.float() for key, value in stacks(theirs).items()}, device)
    assert "held exactly" in load_(model, tmp_path).notes[0]


def test_experts_are_not_concatenated_for_a_module_that_interleaves_them(tmp_path):
    model, start = gpt_oss()[0], "model.layers.0.mlp.experts"
    tensors = {key: value for key, value in model.state_dict().items() if key != f"{start}.gate_up_proj"}
    tensors |= {f"{start}.{i}.{name}_proj.weight": torch.ones(64, 64) for i in range(3) for name in ("gate", "up")}
    with refused(model, "interleaves"):
        load_(model, write(tmp_path, tensors))
