"""Packed integers, microscaling and torchao's tensors, from files that compressed-tensors and torchao write."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from safetensors.torch import save_file
from torch import nn

from fp8pass.checkpoint import load_, save
from tests.checkpoint.cases import E4M3, bits, meta, refused, values
from tests.checkpoint.test_peers import llama, read_with_transformers
from tests.harness import error


def compress(model, preset, folder, **changes):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import ModelCompressor

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    for side, fields in changes.items():
        setattr(scheme, side, quantization.QuantizationArgs(**fields))
    config = quantization.QuantizationConfig(config_groups={"group": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    step = {4: 0.008, 8: 0.0005}[scheme.weights.num_bits]
    for name, parameter in model.named_parameters():
        if name.endswith("_scale") and "MX" in preset:
            parameter.data.copy_(2.0 ** torch.randint(-8, -5, parameter.shape))
        elif name.endswith("_scale"):
            parameter.data.uniform_(step, 2 * step).mul_(25 if "input" in name else 1)
        elif name.endswith("weight_zero_point") and not scheme.weights.symmetric:
            parameter.data.random_(-3, 4)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def runs_like_its_values(layer, device, budget=0.01):
    """On a GPU, one token and many take different kernels."""
    want = values(layer).cpu()
    for tokens in (1, 200):
        x = torch.randn(tokens, want.shape[1]).to(layer.weight.dtype)
        assert error(copy.deepcopy(layer).to(device)(x.to(device)).cpu(), F.linear(x.float(), want)) < budget


INT = {"type": "int", "strategy": "channel"}
# The preset, changes to it, the model's dtype, our weight's format and block, and words of the report's notes.
COMPRESSED = {
    "W4A16": ("W4A16", {}, torch.bfloat16, "int4", (1, 128), []),
    "W4A16 in fp16": ("W4A16", {}, torch.float16, "int4", (1, 128), []),
    "W4A16 with zero points": ("W4A16_ASYM", {}, torch.bfloat16, "int4", (1, 128), []),
    "W4A16 by row": ("W4A16", {"weights": INT | {"num_bits": 4}}, torch.float16, "int4", (1, None), []),
    "W8A16": ("W8A16", {}, torch.bfloat16, "int8", (1, 128), []),
    "W8A16 by row": ("W8A16", {"weights": INT}, torch.bfloat16, "int8", (1, None), []),
    "static int8": ("W8A8", {"input_activations": {"type": "int"}}, torch.bfloat16, "int8", (1, None), ["each token"]),
    "MXFP8": ("MXFP8", {}, torch.bfloat16, "e4m3", (1, 32), ["inputs are not quantized"]),
    "MXFP4": ("MXFP4A16", {}, torch.bfloat16, "e4m3", (1, 32), ["held exactly"]),
}


@pytest.mark.parametrize("name", COMPRESSED)
def test_compressed_tensors(name, device, tmp_path):
    preset, changes, dtype, format, block, notes = COMPRESSED[name]
    model, call = llama()
    compress(model.to(dtype), preset, tmp_path, **changes)
    report = load_(ours := meta(llama)[0], tmp_path)
    theirs = read_with_transformers(tmp_path)
    budget = 0.15 if name == "static int8" else 0.06  # its inputs are rounded by a scale that was not calibrated
    assert error(call(ours, "cpu"), call(theirs, "cpu")) < budget  # their first call decompresses
    assert len(report.converted) == 7 and len(report.notes) == len(notes) and all(map(str.count, report.notes, notes))
    for layer in report.converted:
        got, want = ours.get_submodule(layer), theirs.get_submodule(layer).weight
        assert (str(got.recipe.forward.rhs.format), got.recipe.forward.rhs.block) == (format, block)
        assert torch.equal(values(got).to(dtype), want)
    runs_like_its_values(got, device, 0.02)
    save(ours, tmp_path / "ours")
    load_(again := meta(llama)[0], tmp_path / "ours")
    assert bits(again) == bits(ours)


TORCHAO = {
    "float8": lambda ao: ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()),
    "float8 by tensor": lambda ao: ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerTensor()),
    "float8_weight_only": lambda ao: ao.Float8WeightOnlyConfig(),
    "int8_w8a8_dq": lambda ao: ao.Int8DynamicActivationInt8WeightConfig(version=2),
    "int8_w8a16_wo": lambda ao: ao.Int8WeightOnlyConfig(version=2),
}


@pytest.mark.parametrize("name", TORCHAO)
def test_torchao_through_transformers(name, tmp_path, monkeypatch):
    config = TORCHAO[name](pytest.importorskip("torchao.quantization"))
    config.set_inductor_config, settings = False, hf.TorchAoConfig(config)
    monkeypatch.setattr("torchao.quantization.quant_api._check_hardware_support", lambda granularities: None)
    llama()[0].bfloat16().save_pretrained(tmp_path / "plain")
    theirs = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "plain", quantization_config=settings, device_map="cpu")
    theirs.save_pretrained(tmp_path / "ao", max_shard_size=40_000)
    report = load_(ours := meta(llama)[0], tmp_path / "ao")
    assert [decision.precision for decision in report.decisions] == [name.split()[0]] * 7 + ["unchanged"]
    for layer in report.converted:
        weight = theirs.get_submodule(layer).weight
        assert torch.equal(values(ours.get_submodule(layer)), weight.qdata.float() * weight.scale)
        assert error(values(ours.get_submodule(layer)), weight.dequantize()) < 0.004


def flattened(folder, state):
    support = pytest.importorskip("torchao.prototype.safetensors.safetensors_support")
    tensors, metadata = support.flatten_tensor_state_dict(state)
    save_file({key: value.contiguous() for key, value in tensors.items()}, folder / "model.safetensors", metadata)
    return folder


@pytest.mark.parametrize("kind", ["blocks", "groups", "zero points", "mx", "mx in tiles"])
def test_torchao_s_other_tensors(kind, device, tmp_path):
    ao, weight = pytest.importorskip("torchao.quantization"), torch.randn(256, 384).bfloat16() + 1
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    theirs = {
        "blocks": lambda: ao.Float8Tensor.from_hp(weight, granularity=ao.PerBlock([128, 128])),
        "groups": lambda: ao.Int8Tensor.from_hp(weight, ao.PerGroup(32)),
        "zero points": lambda: ao.Int8Tensor.from_hp(weight, ao.PerRow(), mapping_type=ao.MappingType.ASYMMETRIC),
        "mx": lambda: MXTensor.to_mx(weight, E4M3),
        "mx in tiles": lambda: MXTensor.to_mx(weight, E4M3, is_swizzled_scales=True),
    }[kind]()
    model = nn.ModuleDict({"p": nn.Linear(384, 256, bias=False, dtype=torch.bfloat16)})
    assert load_(model, flattened(tmp_path, {"p.weight": theirs})).converted == ["p"]
    assert error(values(model.p), theirs.dequantize(torch.float32)) < (0.004 if kind == "groups" else 1e-6)
    runs_like_its_values(model.p, device)


def test_torchao_s_stacks_and_what_is_refused(tmp_path):
    ao, model = pytest.importorskip("torchao.quantization"), nn.ModuleDict({"p": nn.Module()})
    model.p.num_experts, model.p.down_proj = 2, nn.Parameter(torch.randn(2, 32, 32))
    for axis in (-1, 1):
        theirs = ao.Float8Tensor.from_hp(torch.randn(2, 32, 32), granularity=ao.PerRow(axis))
        want = theirs.dequantize()
        assert load_(model, flattened(tmp_path, {"p.down_proj": theirs})).converted == ["p.down_proj"]
        assert torch.equal(values(model.p, "down_proj"), (want.mT if axis == 1 else want).flatten(0, 1))
    smoothed = ao.Int8Tensor.from_hp(torch.randn(32, 32), ao.PerRow())
    smoothed.act_pre_scale = torch.rand(32)
    with refused(model := nn.ModuleDict({"p": nn.Linear(32, 32, bias=False)}), "act_pre_scale"):
        load_(model, flattened(tmp_path, {"p.weight": smoothed}))
    with refused(model, "needs the header to describe 'p.weight'"):
        save_file(
            {"p._weight_qdata": smoothed.qdata, "p._weight_scale": smoothed.scale}, tmp_path / "model.safetensors"
        )
        load_(model, tmp_path)
