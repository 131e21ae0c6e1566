"""Exports of integers, partial blocks and experts, each loaded and run by transformers."""

import json
import warnings

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from fp8pass import INT4, Cast, Fp8Warning, Matmul, Recipe, get_recipe
from fp8pass.checkpoint import load_, save
from tests import zoo
from tests.checkpoint.cases import E4M3, frozen, meta, values
from tests.checkpoint.test_experts import qwen3_vl, stacks
from tests.checkpoint.test_peers import llama
from tests.checkpoint.test_transformers import EXPERTS
from tests.harness import error

pytest.importorskip("compressed_tensors")
W4A16 = get_recipe("int4").weight_only()


def export(model, folder, **options):
    """The tensors, the quantization_config and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        save(model, folder, format="compressed-tensors", **options)
    said = " | ".join(str(warning.message) for warning in caught if warning.category is Fp8Warning)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    return load_file(folder / "model.safetensors"), config, said


def run_in_transformers(kind, folder, call):
    theirs, info = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return theirs, call(theirs, "cpu")


WEIGHT_ONLY = {
    "int4": W4A16,
    "int4 with zero points": "w4a16",
    "int4 in groups of 128": get_recipe(W4A16, group_size=128),
    "int4 by row": Recipe(Matmul(None, Cast(INT4, levels="tight"))),
    "int8": "int8_wo",
    "int8 in groups": get_recipe("int8_wo", group_size=32),
}


@pytest.mark.parametrize("name", WEIGHT_ONLY)
def test_integers_are_packed_exactly(name, tmp_path):
    model, call = llama()
    tensors, config, said = export(frozen(WEIGHT_ONLY[name], model), tmp_path)
    [group] = config["config_groups"].values()
    assert (config["format"], group["input_activations"], said) == ("pack-quantized", None, "")
    assert tensors["model.layers.0.mlp.down_proj.weight_packed"].shape == (128, 256 * int(name[3]) // 32)
    theirs, logits = run_in_transformers(type(model), tmp_path, call)
    assert error(logits, call(model, "cpu")) < 1e-4
    for layer in (converted := load_(ours := meta(llama)[0], tmp_path).converted):
        want = values(model.get_submodule(layer))
        assert torch.equal(theirs.get_submodule(layer).weight, want)
        assert torch.equal(values(ours.get_submodule(layer)), want)
    assert len(converted) == 7


def test_int4_with_offsets_is_quantized_again_and_says_so(tmp_path):
    model, call = llama()
    original = (layer := model.model.layers[0].mlp.down_proj).weight.detach().clone()
    _, config, said = export(frozen("int4_wo", model), tmp_path)
    assert "quantized a second time" in said and config["config_groups"]["group_0"]["weights"]["num_bits"] == 4
    got = run_in_transformers(type(model), tmp_path, call)[0].model.layers[0].mlp.down_proj.weight
    assert 1.3 < error(got, original) / error(values(layer), original) < 1.6


@pytest.mark.parametrize(
    ("recipe", "sizes", "spared"),
    [
        ("float8_blockwise", {"intermediate_size": 192}, ["gate_proj", "up_proj", "down_proj"]),
        ("float8_blockwise", {"num_key_value_heads": 2}, ["q_proj", "k_proj", "v_proj"]),  # q is whole, but fused
        (W4A16, {"intermediate_size": 48}, ["down_proj"]),
    ],
    ids=["blocks", "fused", "groups"],
)
def test_layers_with_partial_blocks_are_written_plain(recipe, sizes, spared, tmp_path):
    whole = {"hidden_size": 128, "head_dim": 32, "num_key_value_heads": 4, "num_hidden_layers": 1}
    model, call = zoo.llama(**whole | sizes)
    tensors, config, said = export(frozen(recipe, model.bfloat16()), tmp_path)
    assert "only whole blocks" in said and [name.split(".")[-1] for name in config["ignore"]] == [*spared, "lm_head"]
    assert sum(key.endswith("weight_scale") for key in tensors) == 7 - len(spared)
    for name in config["ignore"][:-1]:
        assert torch.equal(tensors[f"{name}.weight"], values(model.get_submodule(name)).bfloat16())
    assert error(run_in_transformers(type(model), tmp_path, call)[1], call(model, "cpu")) < 0.06


def test_a_model_with_only_partial_blocks_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"no layer would be quantized.*whole blocks of \(128, 128\).*'float8'"):
        export(frozen("float8_blockwise", zoo.llama()[0]), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def mixtral():
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "num_key_value_heads": 4}
    return zoo.causal(hf.MixtralConfig(**EXPERTS | sizes, num_local_experts=3))


@pytest.mark.parametrize(
    ("recipe", "options", "reader", "stored"),
    [
        (W4A16, {}, None, torch.int32),
        ("int4_wo", {}, None, torch.int32),
        (W4A16, {"filter": "self_attn"}, None, torch.float32),
        ("int8", {"filter": "self_attn"}, None, torch.float32),
        ("int8", {}, "transformers", torch.int32),
        ("float8", {}, "transformers", E4M3),
        ("float8_blockwise", {}, "transformers", torch.float32),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_transformers_runs_exported_experts(recipe, options, reader, stored, tmp_path):
    model, call = mixtral()
    tensors = export(frozen(recipe, model, **options), tmp_path, reader=reader)[0]
    key = "model.layers.0.block_sparse_moe.experts.2.w3.weight"
    assert tensors.get(key, tensors.get(f"{key}_packed")).dtype == stored
    theirs, logits = run_in_transformers(type(model), tmp_path, call)
    load_(ours := meta(mixtral)[0], tmp_path)
    for key, want in stacks(model).items():
        assert error(stacks(theirs)[key], stacks(ours)[key]) < 0.004
        assert error(stacks(ours)[key], want) < (0.11 if recipe == "int4_wo" else 1e-6)
    assert error(logits, call(ours, "cpu")) < 0.06


@pytest.mark.parametrize("recipe", ["int8", "float8_blockwise"])
def test_experts_that_only_vllm_reads_come_with_a_warning(recipe, tmp_path):
    model = frozen(recipe, mixtral()[0])
    assert "pass reader='transformers'" in export(model, tmp_path / "a")[2]
    assert "transformers" not in export(model, tmp_path / "b", reader="vllm")[2]


@pytest.mark.parametrize("inner", [48, 64], ids=["oblong", "down is square"])
@pytest.mark.parametrize("options", [{}, {"exclude": "experts"}], ids=str)
def test_transformers_runs_qwen3_vl_moe_with_its_experts_plain(inner, options, tmp_path):
    model, call = qwen3_vl(inner)
    tensors, _, said = export(frozen("float8", model.eval(), **options), tmp_path)
    assert ("pass reader='vllm'" in said) != bool(options)
    assert tensors["model.language_model.layers.0.self_attn.q_proj.weight"].dtype == E4M3
    theirs, logits = run_in_transformers(type(model), tmp_path, call)
    load_(ours := meta(qwen3_vl, inner)[0], tmp_path)
    for key, want in stacks(model).items():
        assert torch.equal(tensors[key], want.mT if inner == 48 else want)
        assert torch.equal(stacks(theirs)[key], want) and torch.equal(stacks(ours)[key], want)
    assert error(logits, call(model, "cpu")) < 0.06


def test_for_vllm_qwen3_vl_moe_s_experts_stay_quantized_one_by_one(tmp_path):
    tensors = export(model := frozen("float8", qwen3_vl()[0]), tmp_path, reader="vllm")[0]
    start = "model.language_model.layers.0.mlp.experts"
    up = tensors[f"{start}.2.up_proj.weight"].float() * tensors[f"{start}.2.up_proj.weight_scale"]
    assert torch.equal(up, stacks(model)[f"{start}.gate_up_proj"][2, 48:])
    assert set(stacks(model)) < set(load_(ours := meta(qwen3_vl)[0], tmp_path).converted)
    assert all(map(torch.equal, stacks(ours).values(), stacks(model).values()))
    with pytest.raises(ValueError, match="vllm does not read format='fp8pass'"):
        save(model, tmp_path / "other", reader="vllm")


@pytest.mark.parametrize(
    "recipe",
    [get_recipe("float8_wo", group_size=32), get_recipe(W4A16, group_size=16), get_recipe("int4_wo", group_size=16)],
    ids=["e4m3 in groups", "W4A16", "W4A16 from offsets"],
)
def test_what_vllm_has_no_kernel_for_is_refused_for_it_and_otherwise_named(recipe, tmp_path):
    model = frozen(recipe, llama()[0])
    with pytest.raises(ValueError, match=r"in blocks of \(1, \d+\), and vLLM runs"):
        export(model, tmp_path / "vllm", reader="vllm")
    assert not list(tmp_path.iterdir()) and "only transformers can run" in export(model, tmp_path / "any")[2]
    assert "vLLM" not in export(model, tmp_path / "transformers", reader="transformers")[2]
