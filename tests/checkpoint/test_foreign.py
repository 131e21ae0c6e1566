"""Other libraries' layouts, written here key by key and compared with a plain dequantization."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fp8pass import Fp8Warning
from fp8pass.checkpoint import load_
from tests.checkpoint.cases import E4M3, E5M2, meta, refused, values, write
from tests.harness import error

N, K = 144, 272


def one_layer():
    return nn.ModuleDict({"p": nn.Linear(K, N, bias=False)})


def quantized(block, dtype=E4M3, scale_dtype=torch.float32):
    """Data, a scale that is no power of two, and their product."""
    rows, columns = block[0] or N, block[1] or K
    data = (torch.randn(N, K) * 30).clamp(-127, 127).to(dtype)
    scale = (torch.rand(-(-N // rows), -(-K // columns)) / 100 + 0.001).to(scale_dtype)
    return data, scale, data.float() * scale.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:N, :K]


def compressed(weights, inputs, target="Linear"):
    common = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {"targets": [target], "weights": common | weights, "input_activations": inputs and common | inputs}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"g": group}}


def comfy(**fields):
    return torch.tensor(list(json.dumps({"format": "float8_e4m3fn", **fields}).encode()), dtype=torch.uint8)


TENSOR, ROW, BLOCKS, INPUT = (None, None), (1, None), (128, 128), torch.tensor(0.011)
FP8, STATIC = {"quant_method": "fp8", "activation_scheme": "dynamic"}, {"activation_scheme": "static"}
CHANNEL, TOKEN = {"strategy": "channel"}, {"strategy": "token", "dynamic": True}
OLD, NEW, GIVEN = {"scaled_fp8": torch.empty(0, dtype=E4M3)}, {"p.comfy_quant": comfy()}, {"p.input_scale": INPUT}
NO_MATMUL = {"scaled_fp8": torch.zeros(2), "p.scale_input": INPUT}
HINT = {"p.comfy_quant": comfy(full_precision_matrix_mult=True)}
ZEROS = {"p.weight_zero_point": torch.zeros(N, 1, dtype=E4M3)}
SCALE, INVERSE = "weight_scale", "weight_scale_inv"
# The config, the weight's block, the scale's name and shape, any other tensors, and the recipe that must result.
LAYOUTS = {
    "compressed static": (compressed({}, {"dynamic": False}), TENSOR, SCALE, (1,), GIVEN, "float8_static"),
    "compressed dynamic": (compressed(CHANNEL, TOKEN, "re:p$"), ROW, SCALE, (N, 1), ZEROS, "float8"),
    "compressed weight-only": (compressed(CHANNEL, None, "p"), ROW, SCALE, (N, 1), {}, "float8_weight_only"),
    "fp8 dynamic": (FP8, TENSOR, SCALE, (), {}, "float8"),
    "fp8 static": (FP8 | STATIC, TENSOR, SCALE, (), GIVEN, "float8_static"),
    "fp8 transformers": (FP8 | STATIC, TENSOR, INVERSE, (), {"p.activation_scale": INPUT}, "float8_static"),
    "fp8 blocks": (FP8 | {"weight_block_size": [128, 128]}, BLOCKS, INVERSE, (2, 3), {}, "float8_blockwise"),
    "fp8 odd blocks": (FP8 | {"weight_block_size": [96, 128.0]}, (96, 128), INVERSE, (2, 3), {}, "custom"),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, ROW, SCALE, (N, 1), {}, "float8"),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8"}, TENSOR, SCALE, (), GIVEN, "float8_static"),
    "modelopt rows": ({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, ROW, SCALE, (N,), {}, "float8"),
    "modelopt blocks": ({"quant_algo": "fp8_pb_wo"}, BLOCKS, SCALE, (2, 1, 3, 1), {}, "custom"),
    "comfy old": (None, TENSOR, "scale_weight", (), OLD, "float8"),
    "comfy old static": (None, TENSOR, "scale_weight", (), OLD | {"p.scale_input": INPUT}, "float8_static"),
    "comfy old uncalibrated": (None, TENSOR, "scale_weight", (), OLD | {"p.scale_input": torch.ones(())}, "float8"),
    "comfy old no matmul": (None, TENSOR, "scale_weight", (), NO_MATMUL, "float8_weight_only"),
    "comfy new": (None, TENSOR, SCALE, (), NEW | GIVEN, "float8_static"),
    "comfy new hint": (None, TENSOR, SCALE, (), HINT, "float8_weight_only"),
    "no config": (None, BLOCKS, INVERSE, (2, 3), {}, "float8_blockwise"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_keeps_its_values_and_runs(layout, device, tmp_path):
    config, block, name, shape, others, recipe = LAYOUTS[layout]
    data, scale, want = quantized(block, scale_dtype=torch.bfloat16 if "compressed" in layout else torch.float32)
    write(tmp_path, {"p.weight": data, f"p.{name}": scale.reshape(shape), **others}, config)
    report = load_(model := meta(one_layer), tmp_path, device=device)
    assert report.converted == ["p"] and model.p.recipe.name == recipe and not model.p.calibrating
    assert torch.equal(values(model.p).cpu(), want) and model.p.weight.dtype == torch.bfloat16
    if recipe == "float8_static":
        assert model.p.frozen_weight().tensors["input_scale"].item() == INPUT.item()
    x = torch.randn(32, K).bfloat16()
    assert error(model.p(x.to(device)).cpu(), F.linear(x.float(), want)) < 0.04


def test_modelopt_s_own_config_file_and_cache_scales(tmp_path):
    data, scale, want = quantized(TENSOR)
    tensors = {"p.weight": data, "p.weight_scale": scale[0, 0], "p.k_scale": INPUT}
    write(tmp_path, tensors)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    with refused(model := one_layer(), "model.safetensors: 'p.input_scale' is missing"):
        load_(model, tmp_path)
    write(tmp_path, tensors | {"p.input_scale": INPUT})
    with pytest.warns(Fp8Warning, match=r"key-value cache is not quantized.*p\.k_scale"):
        load_(model, tmp_path)
    assert torch.equal(values(model.p), want)


def test_a_comfy_bundle_with_bytes_and_a_header(tmp_path):
    data, scale, want = quantized(TENSOR, E5M2)
    tensors = {"p.weight": data.view(torch.uint8), "p.weight_scale": scale[0, 0]}
    tensors = {f"model.diffusion_model.{key}": value for key, value in tensors.items()}
    tensors["text_encoders.t5.p.weight"] = other = torch.randn(N, K)
    header = {"format_version": "1.0", "layers": {"p": {"format": "float8_e5m2"}}}
    file = write(tmp_path, tensors, {"quant_method": "gptq"}, {"_quantization_metadata": json.dumps(header)}, "a.sft")
    load_(model := meta(one_layer), file)
    assert torch.equal(values(model.p), want)
    load_(model := meta(one_layer), file, prefix="text_encoders.t5")
    assert torch.equal(model.p.weight, other)
    with refused(model, "prefix='vae.'; they begin with model, text_encoders"):
        load_(model, file, prefix="vae.")


@pytest.mark.parametrize("marker", [{"p.comfy_quant": comfy(format="float8_e5m2")}, {"scaled_fp8": torch.empty(0)}, {}])
def test_the_input_scale_of_an_e5m2_layer_is_not_used_for_e4m3(marker, tmp_path):
    (data, scale, want), x = quantized(TENSOR, E5M2), torch.randn(32, K)
    tensors = {"p.weight": data, "p.weight_scale": scale[0, 0], "p.input_scale": x.abs().max() / 57344}
    report = load_(model := one_layer(), write(tmp_path, tensors | marker))
    assert torch.equal(values(model.p), want) and error(model.p(x), F.linear(x, want)) < 1e-5
    assert "the inputs are not quantized (p.weight)" in report.notes[0]


@pytest.mark.parametrize(("block", "given"), [(TENSOR, {}), (ROW, {}), (ROW, GIVEN)])
def test_comfy_s_int8(block, given, device, tmp_path):
    (data, scale, want), x = quantized(block, torch.int8), torch.randn(32, K).bfloat16()
    tensors = {"p.weight": data, "p.weight_scale": scale, "p.comfy_quant": comfy(format="int8_tensorwise")}
    report = load_(model := meta(one_layer), write(tmp_path, tensors | given), device=device)
    assert model.p.recipe.name == "int8_w8a8_dq" and torch.equal(values(model.p).cpu(), want)
    assert 0.003 < error(model.p(x.to(device)).cpu(), F.linear(x.float(), want)) < 0.02
    assert ["for each token" in note for note in report.notes] == [True] * len(given)


@pytest.mark.parametrize(
    ("config", "name", "dtype"),
    [
        (None, SCALE, torch.uint8),
        ({"quant_method": "mxfp8"}, INVERSE, torch.uint8),
        (FP8 | {"weight_block_size": [1, 32], "scale_fmt": "ue8m0"}, INVERSE, torch.float8_e8m0fnu),
        ({"quant_algo": "MXFP8"}, SCALE, torch.uint8),
    ],
)
def test_mxfp8_s_bytes_are_exponents(config, name, dtype, tmp_path):
    data, exponents = torch.randn(N, K).to(E4M3), torch.randint(110, 130, (N, 9), dtype=torch.uint8)
    want, marker = data.float() * (2.0 ** (exponents - 127.0)).repeat_interleave(32, 1)[:, :K], {}
    if config is None:  # ComfyUI: a tile's 512 bytes are 32 lines, each with 4 columns of 4 rows that lie 32 apart
        tiles, marker = torch.zeros(256 * 12, dtype=torch.uint8), {"p.comfy_quant": comfy(format="mxfp8")}
        row, column = torch.meshgrid(torch.arange(N), torch.arange(9), indexing="ij")
        tiles[(row // 128 * 3 + column // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4] = exponents
        exponents = tiles.view(256, 12)
    write(tmp_path, {"p.weight": data, f"p.{name}": exponents.view(dtype), **marker}, config)
    assert load_(model := one_layer(), tmp_path).converted == ["p"] and torch.equal(values(model.p), want)


@pytest.mark.parametrize("group", [16, None], ids=["groups", "rows"])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("kind", ["symmetric", "asymmetric", "int8 inputs"])
def test_packed_integers_run(kind, bits, group, device, tmp_path):
    def words(signed):
        return ((signed + half).view(len(signed), -1, 32 // bits) << torch.arange(0, 32, bits)).sum(2).int()

    half, count = 2 ** (bits - 1), K // (group or K)
    codes, zeros = torch.randint(-half, half, (N, K)), torch.randint(-4, 4, (N, count)) * (kind == "asymmetric")
    scale = 2.0 ** torch.randint(-9, -6, (N, count))
    tensors = {"packed": words(codes), "scale": scale.half(), "shape": torch.tensor([N, K])}
    tensors |= {"zero_point": words(zeros.t().contiguous()).t()} if kind == "asymmetric" else {}
    weights = {"type": "int", "num_bits": bits, "symmetric": kind != "asymmetric", "group_size": group}
    weights["strategy"] = "group" if group else "channel"
    config = compressed(weights, TOKEN | {"type": "int"} if kind == "int8 inputs" else None)
    write(tmp_path, {f"p.weight_{key}": value for key, value in tensors.items()}, config)
    report = load_(model := meta(one_layer), tmp_path, device=device)
    want = ((codes.view(N, count, -1) - zeros[..., None]) * scale[..., None]).flatten(1)
    assert torch.equal(values(model.p).cpu(), want) and "rounded" not in str(report.notes)
    for x in (torch.randn(1, K).bfloat16(), torch.randn(200, K).bfloat16()):
        assert error(model.p(x.to(device)).cpu(), F.linear(x.float(), want)) < 0.02


@pytest.mark.parametrize("shuffled", [False, True])
def test_groups_that_are_not_runs_of_columns_are_reordered(shuffled, tmp_path):
    codes, scale = torch.randint(16, (N, K)), torch.rand(N, K // 16).bfloat16()
    groups = (torch.randperm(K) if shuffled else torch.arange(K)) // 16
    words = (codes.view(N, -1, 8) << torch.arange(0, 32, 4)).sum(2).int()
    tensors = {"packed": words, "scale": scale, "shape": torch.tensor([N, K]), "g_idx": groups.int()}
    config = compressed({"type": "int", "num_bits": 4, "strategy": "group", "group_size": 16}, None)
    write(tmp_path, {f"p.weight_{key}": value for key, value in tensors.items()}, config)
    report = load_(model := one_layer(), tmp_path)
    assert torch.equal(model.p.weight.clone(), (codes - 8) * scale.float()[:, groups])
    assert report.converted == ["p"] and (model.p.recipe.forward.rhs.columns == "reordered") == shuffled


@pytest.mark.parametrize("calibrated", [True, False])
def test_flux_fp8_api_s_scales_divide(calibrated, tmp_path):
    data, scale, want = quantized(TENSOR)
    tensors = {"float8_data": data, "weight": torch.zeros(1), "scale": 1 / scale[0, 0], "scale_reciprocal": scale[0, 0]}
    if calibrated:
        tensors |= {"input_scale": torch.tensor(8192.0), "input_scale_reciprocal": torch.tensor(1 / 8192)}
    report = load_(model := one_layer(), write(tmp_path, {f"p.{key}": value for key, value in tensors.items()}))
    assert torch.equal(values(model.p), want)
    assert model.p.calibrating == any("will calibrate" in note for note in report.notes) == (not calibrated)
    x = torch.randn(32, K)  # as e4m3, nearly all of it would saturate
    assert error(model.p(x), F.linear(x, want)) < 0.08


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_a_plain_cast_is_kept_exactly_and_never_saturates_inputs(dtype, tmp_path):
    def build():
        return nn.Sequential(nn.LayerNorm(K), nn.Linear(K, N))

    tensors = {key: (torch.randn_like(value) * 9).to(dtype) for key, value in build().state_dict().items()}
    file, want = write(tmp_path, tensors), tensors["1.weight"].float()
    load_(model := meta(build), file)
    assert torch.equal(values(model[1]), want) and model[1].recipe.forward.lhs is None
    assert model[0].weight.dtype == model[1].bias.dtype == torch.bfloat16
    assert torch.equal(model[0].weight, tensors["0.weight"].bfloat16())
    x = (torch.randn(4, K) * 5000).bfloat16()
    assert error(model[1](x), F.linear(x.float(), want, tensors["1.bias"].float())) < 0.01
    for recipe in ("float8_cast", "float8")[: 1 + (dtype == E4M3)]:
        load_(model := meta(build), file, recipe=recipe)
        assert torch.equal(values(model[1]), want) and model[1].recipe.forward.lhs is not None


def test_int8_with_row_maxima_is_llm_int8(tmp_path):
    data, scale, want = quantized(ROW, torch.int8)
    tensors = {"p.weight": data, "p.SCB": scale[:, 0] * 127, "p.weight_format": torch.tensor(0, dtype=torch.uint8)}
    load_(model := one_layer(), write(tmp_path, tensors))
    assert model.p.recipe.name == "llm_int8" and error(values(model.p), want) < 1e-6
    load_(model, write(tmp_path, tensors, {"quant_method": "bitsandbytes", "llm_int8_threshold": 4.0}))
    assert model.p.recipe.forward.outlier_threshold == 4.0


def test_what_is_not_a_linear_layer_is_dequantized(tmp_path):
    model = nn.ModuleDict({"p": nn.Embedding(N, K), "conv": nn.Conv2d(2, 4, 3, bias=False)})
    (data, scale, want), kernel = quantized(ROW), torch.randn(4, 2, 3, 3).to(E4M3)
    tensors = {"p.weight": data, "p.weight_scale": scale, "conv.weight": kernel, "conv.weight_scale": INPUT}
    report = load_(model, write(tmp_path, tensors))
    assert torch.equal(model.p.weight, want) and torch.equal(model.conv.weight, kernel.float() * INPUT)
    assert report.notes == ("2 weights were dequantized (p.weight, conv.weight)",)


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        (FP8, {"p.weight_scale": None}, "safetensors: 'p.weight' is .* has no scale"),
        (None, {"p.weight_scale": None, "p.w_scale": INPUT}, "safetensors: 'p.w_scale' is an unknown or unused scale"),
        (None, {"p.weight_scale_2": INPUT}, "safetensors: 'p.weight_scale_2' is an unknown or unused scale"),
        (None, {"p.weight": torch.ones(N, K)}, "safetensors: 'p.weight_scale' is an unknown or unused scale"),
        (FP8, {"p.input_scale": INPUT}, "safetensors: 'p.input_scale' would go unused"),
        (None, {"p.input_scale": torch.ones(K)}, r"safetensors: 'p.input_scale' has shape \(272,\)"),
        (None, {"p.scale_weight": INPUT}, "safetensors: 'p.scale_weight' contradicts 'p.weight_scale'"),
        (None, {"p.weight_scale": torch.ones(3, 5)}, r"safetensors: 'p.weight_scale' has shape \(3, 5\)"),
        (None, {"p.weight_scale": torch.tensor(torch.nan)}, "safetensors: 'p.weight_scale' gives a scale of nan"),
        (None, {"p.weight_scale": torch.ones(1, dtype=torch.uint8)}, "safetensors: 'p.weight_scale' is torch.uint8"),
        (None, {"p.weight_zero_point": torch.ones(N, 1)}, "safetensors: 'p.weight_zero_point' is not zero"),
        (None, {"p.weight": torch.ones(N, K, dtype=torch.int8), "p.weight_scale": None}, "'p.weight' is torch.int8"),
        (None, {"p.comfy_quant": comfy(format="nvfp4")}, "'p.comfy_quant': 'format' is 'nvfp4'"),
        (None, {"p.comfy_quant": comfy(format="int8_tensorwise", convrot=True)}, "'convrot' is True"),
        (None, {"p.comfy_quant": comfy(format="int8_tensorwise", params={"convrot": True})}, "'convrot' is True"),
        (None, {"p.comfy_quant": comfy(format="mxfp8")}, r"scales in tiles take \(256, 12\)"),
        (None, {"p.weight": None, "p.weight_packed": torch.ones(N, K // 8).int()}, "no config says how that is packed"),
        (FP8 | {"weight_block_size": [129, 128]}, {}, "config.json: 'weight_block_size' is"),
        ({"quant_method": "hqq"}, {}, "config.json: 'quant_method' is 'hqq'"),
        ({"quant_algo": "NVFP4"}, {}, "config.json: 'quant_algo' is 'NVFP4'"),
        (compressed({"num_bits": 4}, None), {}, "config.json: 'weights.num_bits' is 4"),
        (compressed(CHANNEL, None) | {"transform_config": {"a": 1}}, {}, "config.json: 'transform_config'"),
        (compressed(CHANNEL, None) | {"config_groups": [1]}, {}, "config.json has malformed"),
    ],
)
def test_what_would_load_as_noise_is_refused(config, changes, message, tmp_path):
    data, scale, _ = quantized(ROW)
    tensors = {"p.weight": data, "p.weight_scale": scale} | changes
    write(tmp_path, {key: value for key, value in tensors.items() if value is not None}, config)
    with refused(model := one_layer(), message):
        load_(model, tmp_path, strict=False)


@pytest.mark.parametrize(
    ("algorithm", "shape", "recipe"),
    [("FP8", (), "float8_static"), ("FP8_PER_CHANNEL_PER_TOKEN", (32,), "float8"), ("MXFP8", (32, 2), "custom")],
)
def test_modelopts_layerwise_header(algorithm, shape, recipe, tmp_path):
    data, scale = torch.randn(32, 64).to(E4M3), torch.randint(-3, 3, shape).float().exp2()
    stored = scale.to(torch.float8_e8m0fnu).view(torch.uint8) if algorithm == "MXFP8" else scale
    tensors = {"a.weight": data, "a.weight_scale": stored} | ({} if shape else {"a.input_scale": torch.tensor(0.1)})
    layers = {"format_version": "1.0", "layers": {"a": {"format": algorithm.lower()}}}
    metadata = {
        "_quantization_metadata": json.dumps(layers),
        "quantization_config": json.dumps({"quant_algo": algorithm}),
    }
    load_(model := nn.ModuleDict({"a": nn.Linear(64, 32, bias=False)}), write(tmp_path, tensors, metadata=metadata))
    want = data.float().view(32, 2, 32) * (scale.view(32, -1, 1) if shape else scale)
    assert model.a.recipe.name == recipe and torch.equal(values(model.a), want.flatten(1))
