"""Unmodified models from transformers, diffusers and timm."""

import copy
import json
import re
from pathlib import Path

import pytest
import torch
import transformers as hf
from torch import nn
from transformers.pytorch_utils import Conv1D

import fp8pass
from tests import zoo
from tests.harness import ABOVE_BF16, QUANTIZED, assert_quantized, error, fp8_warnings, results

IN_A_BLOCK = r"(layers?|h|block|blocks)\.\d+\."


def linears(model, pattern=IN_A_BLOCK):

    return {name for name, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D) and re.search(pattern, name)}


def compare(got, want):
    gradients = [torch.cat([found[name].flatten() for name in want if name != "output"]) for found in (got, want)]
    assert error(got["output"], want["output"]) < 0.15 and error(*gradients) < 0.25
    assert_quantized(got, want)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_every_matched_linear_is_converted_forward_and_backward(graphs, name):
    build, count = zoo.ZOO[name]
    model, call = build()
    want = results(model.eval(), call=lambda: call(model, "cpu"))
    backend = fp8pass.fp8_backend(IN_A_BLOCK)
    compiled = torch.compile(model, backend=backend)
    with fp8_warnings() as messages:
        compare(results(model, call=lambda: call(compiled, "cpu")), want)
    assert set(backend.report().converted) == linears(model) and len(linears(model)) == count and not messages
    assert graphs.forward["_scaled_mm"] >= count and graphs.backward["_scaled_mm"] > count / 2


@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
@pytest.mark.parametrize("name", zoo.HEADS)
def test_classification_heads_and_poolers_run_in_fp8(graphs, name, frozen):
    build, names = zoo.HEADS[name]
    (model, call), heads = build(), [rf"(^|\.){re.escape(name)}$" for name in names]
    want = results(model.eval(), call=lambda: call(model, "cpu"))
    backend = fp8pass.fp8_backend(heads, when="always")
    compiled = torch.compile(model, backend=backend)
    if frozen:
        assert len(fp8pass.quantize_(model, filter=heads).converted) == len(names)
        with torch.no_grad():
            assert QUANTIZED < error(call(compiled, "cpu"), want["output"]) < 0.15
        assert graphs.before["fp8pass.frozen_linear"] == len(names)
    else:
        compare(results(model, call=lambda: call(compiled, "cpu")), want)
        assert len(backend.report().converted) == graphs.forward["_scaled_mm"] == len(names)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Llama", "GPT-2", "T5", "Flux", "timm ViT"])
def test_real_models_train_on_the_gpu_with_dropout_and_autocast(name):
    model, call = zoo.ZOO[name][0]()
    backend = fp8pass.compile_(model.cuda(), IN_A_BLOCK, when="always", strict=True)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-3), []
    for _ in range(30):
        with torch.autocast("cuda", torch.bfloat16):
            loss = (call(model, "cuda").float() - 1).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert set(backend.report().converted) == linears(model) and losses[-1] < 0.6 * losses[0]


def test_diffusers_compiles_repeated_blocks_with_per_block_verdicts(graphs):
    model, call = zoo.flux()
    want, backend = (
        results(model, call=lambda: call(model, "cpu")),
        fp8pass.fp8_backend(r"^single_transformer_blocks|^transformer_blocks\.1"),
    )
    model.compile_repeated_blocks(backend=backend, fullgraph=True)
    compare(results(model, call=lambda: call(model, "cpu")), want)
    assert set(backend.report().converted) == linears(model, r"^single_transformer_blocks|^transformer_blocks\.1")
    assert graphs.count <= 4  # two verdicts for the double blocks; the first single block gets other strides


@pytest.mark.parametrize(
    ("name", "spared"),
    [
        ("Llama", {"lm_head"}),
        ("GPT-2", {"lm_head"}),
        ("ViT", {"classifier"}),
        ("timm ViT", {"head"}),
        ("Flux", {"proj_out", "x_embedder", "context_embedder"}),
    ],
)
def test_no_filter_spares_embedders_and_heads_but_not_a_blocks_proj_out(name, spared):
    model, _ = zoo.ZOO[name][0]()
    roles = {name: layer.role for name, layer in fp8pass.layers.structure.Structure(model).layers.items()}
    assert set(roles) == linears(model, "")
    assert {name for name, role in roles.items() if role} == spared | linears(model, "^time_text_embed")


MIXTURES = {
    "Mixtral": (lambda: hf.MixtralConfig(**zoo.DECODER, num_local_experts=4), torch.bfloat16),
    "Qwen3-MoE in fp32": (
        lambda: hf.Qwen3MoeConfig(**zoo.DECODER, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=32),
        torch.float32,
    ),
}


@pytest.mark.parametrize("name", MIXTURES)
def test_experts_are_converted_and_routers_keep_their_precision(graphs, name):
    config, dtype = MIXTURES[name][0](), MIXTURES[name][1]
    config.num_hidden_layers = 1
    model, call = zoo.causal(config)
    want = results(model.to(dtype), call=lambda: call(model, "cpu"))
    backend = fp8pass.fp8_backend("mlp")
    with fp8_warnings() as messages:
        got = results(model, call=lambda: call(torch.compile(model, backend=backend, fullgraph=True), "cpu"))
    stacks = [f"model.layers.0.mlp.experts.{key}" for key in ("gate_up_proj", "down_proj")]
    assert backend.report().converted == stacks and not messages
    assert "router" in backend.report().skipped["model.layers.0.mlp.gate"]
    assert (graphs.forward["fp8pass.expert_matmul"], graphs.backward["fp8pass.expert_matmul"]) == (2, 2)
    assert graphs.backward["fp8pass.expert_wgrad"] == 2 and not graphs.after["sort"]
    assert error(got["output"], want["output"]) < 0.05
    assert all(ABOVE_BF16 < error(got[stack], want[stack]) < 0.1 for stack in stacks)


def test_pretrained_distilgpt2_fine_tunes_like_fp32(graphs):
    try:
        model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32, use_cache=False)
        tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    except OSError as failure:
        pytest.skip(f"cannot download distilgpt2: {failure}")
    batches = torch.tensor(tokenizer(Path(json.__file__).read_text()[:2600]).input_ids[: 9 * 64]).view(9, 1, 64)
    labels = batches.masked_fill(torch.arange(64) < 16, -100)  # a prompt that is not trained on
    model.transformer.wte.requires_grad_(False)
    backend, losses = fp8pass.fp8_backend(r"\.h\."), []
    for twin in (copy.deepcopy(model), torch.compile(model, backend=backend)):
        optimizer, curve = torch.optim.AdamW(twin.parameters(), 3e-5, fused=True), []
        for index in [*range(4)] * 3:
            loss = twin(batches[index], labels=labels[index]).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            curve.append(loss.item())
        losses.append(torch.tensor(curve))
    assert len(backend.report().converted) == 24 and graphs.backward["_scaled_mm"] == 48
    assert losses[1][-4:].mean() < 0.8 * losses[1][:4].mean()
    assert 1e-4 < error(losses[1], losses[0]) < 0.04
