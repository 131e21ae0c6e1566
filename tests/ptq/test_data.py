"""quantize_(data=): the rounding, and the order in which blocks are run."""

import copy
from collections import Counter

import pytest
import torch
import transformers as hf
from torch import nn

import fp8pass
from fp8pass.frozen.calibration import still_calibrating
from fp8pass.frozen.targets import find_targets
from fp8pass.ptq.blocks import check_data, visit_blocks
from tests.checkpoint.cases import bits
from tests.harness import Module, error

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 32}


def chain(forward=None):
    def plain(m, x):
        for block in m.blocks:
            x = block(x)
        return m.last(x)

    torch.manual_seed(0)
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(160, 160), nn.Dropout()) for _ in range(4))
    return Module(forward or plain, blocks=blocks, last=nn.Linear(160, 160)).eval()


def correlated(count=4):
    mixing = torch.randn(12, 160, generator=torch.Generator().manual_seed(1))
    return [torch.randn(100, 12) @ mixing + torch.randn(100, 160) / 10 for _ in range(count)]


@pytest.mark.parametrize("recipe", ["int4_wo", "w4a16", "int8_wo", "float8_wo", "int4_w4a4", "float8_blockwise"])
def test_data_lowers_the_error_on_other_inputs(recipe, device):
    *batches, x = (batch.to(device) for batch in correlated(5))
    errors = []
    for data in (None, iter(batches)):
        model = chain().to(device)
        want = model(x)
        report = fp8pass.quantize_(model, fp8pass.get_recipe(recipe).weight_only(), filter="", data=data)
        assert len(report.converted) == 5
        errors.append(error(model(x), want))
    assert 0 < errors[1] < 0.6 * errors[0]


def skips(m, x):
    first = m.blocks[0](x)
    return m.last(m.blocks[3](m.blocks[2](m.blocks[1](first)) + first))


def in_place(m, x):
    for block in m.blocks:
        x = block(x).mul_(2)
    return m.last(x)


def t5():
    config = hf.T5Config(vocab_size=64, d_model=32, d_kv=16, d_ff=32, num_layers=2, num_heads=2)
    return hf.T5ForConditionalGeneration(config)


def tokens(*names):
    return [dict.fromkeys(names, torch.randint(64, (2, length))) for length in (9, 12)]


MODELS = {
    "chain": lambda: (chain(), correlated(2)),
    "skip connection": lambda: (chain(skips), correlated(2)),
    "in place": lambda: (chain(in_place), correlated(2)),
    "encoder and decoder": lambda: (t5(), tokens("input_ids", "decoder_input_ids")),
    "masks by layer": lambda: (
        hf.Gemma2ForCausalLM(hf.Gemma2Config(**SIZES, num_hidden_layers=3, num_key_value_heads=1, sliding_window=4)),
        tokens("input_ids"),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_layer_gets_the_inputs_that_the_changed_model_gives_it(name):
    """Each weight is halved in its turn. A whole run of a twin, halved a block at a time, is the reference."""
    model, data = MODELS[name]()
    twin, batches, found = copy.deepcopy(model).eval(), check_data(model, data), {}
    layers = {key: target.layer for key, target in find_targets(model).items() if key != "lm_head"}

    def halve(key, moment):
        found[key] = moment
        layers[key].module.weight.data /= 2

    visit_blocks(model.train(), batches, layers, halve, torch.device("cpu"), progress=False)
    assert found.keys() == layers.keys() and all(m.training and "forward" not in vars(m) for m in model.modules())
    by_block, seen = {}, {}
    for key in found:
        by_block.setdefault(tuple(key.split(".")[: 2 if key[0] == "b" else 3]), []).append(key)
        twin.get_submodule(key).register_forward_pre_hook(lambda _, x, key=key: seen.setdefault(key, []).append(x[0]))
    for keys in by_block.values():
        seen.clear()
        for args, kwargs in batches:
            twin(*args, **kwargs)
        for key in keys:
            x = torch.cat([each.flatten(0, -2) for each in seen[key]])
            assert error(found[key], x.T @ x) < 1e-4, key
            twin.get_submodule(key).weight.data /= 2


def test_a_chain_runs_each_block_twice_for_each_batch():
    model, calls = chain(), Counter()
    for block in model.blocks:
        block[1].register_forward_hook(lambda module, *_: calls.update([module]))
    fp8pass.quantize_(model, "int4_wo", filter="blocks", data=correlated(5))
    assert list(calls.values()) == [2 + 2 * 5] * 4  # and twice for the survey


def test_padding_changes_nothing():
    config = hf.LlamaConfig(**SIZES, num_hidden_layers=1)
    ids, mask = torch.randint(64, (4, 16)), (torch.arange(16) < 9).long().expand(4, -1)
    model, twin = (copy.deepcopy(each) for each in [hf.LlamaForCausalLM(config)] * 2)
    for each, padding in ((model, 0), (twin, 5)):
        batch = hf.BatchEncoding({"input_ids": ids.masked_fill(mask == 0, padding), "attention_mask": mask})
        fp8pass.quantize_(each, "int4_wo", data=[batch])
    assert bits(model) == bits(twin)


def test_a_static_recipe_is_calibrated_on_all_the_data():
    model, batches = chain(), [(x * size,) for size, x in enumerate(correlated(3), 1)]
    fp8pass.quantize_(model, fp8pass.get_recipe("float8_static", calibration_calls=1), filter="", data=batches)
    assert not still_calibrating(model)
    assert model.blocks[0][0].calibration * 448 == pytest.approx(batches[-1][0].abs().max())


def test_a_layer_that_no_batch_reaches_is_frozen_and_says_so():
    report = fp8pass.quantize_(chain(lambda m, x: m.blocks[1](x)), "int4_wo", filter="", data=correlated(1))
    assert len(report.converted) == 5
    assert [d.name for d in report.decisions if "without data" not in d.reason] == ["blocks.1.0"]


@pytest.mark.parametrize(
    ("data", "kind", "match"),
    [
        (torch.ones(2, 160), TypeError, r"not a Tensor.*\[batch\]"),
        ([], ValueError, "is empty"),
        (["some text"], ValueError, "failed on the first item"),
        ([torch.full((2, 160), torch.inf)], ValueError, "'blocks.0.0' holds a NaN or an inf"),
    ],
)
def test_bad_data_changes_nothing(data, kind, match):
    before = bits(model := chain())
    with pytest.raises(kind, match=match):
        fp8pass.quantize_(model, "int4_wo", data=data)
    assert bits(model) == before and not any(m._forward_pre_hooks or "forward" in vars(m) for m in model.modules())


@pytest.mark.gpu
@pytest.mark.parametrize("offload", [False, True])
def test_a_model_on_the_cpu_is_calibrated_on_the_gpu(offload):
    model, data = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, num_hidden_layers=3)), tokens("input_ids")
    want = model(**data[0]).logits
    fp8pass.quantize_(model, "int4_wo", data=data, device="cuda", offload=offload)
    assert {parameter.device.type for parameter in model.parameters()} == {"cpu" if offload else "cuda"}
    assert 0.001 < error(model.cpu()(**data[0]).logits, want) < 0.15
