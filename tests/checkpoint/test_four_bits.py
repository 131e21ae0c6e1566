"""AWQ, GPTQ and NF4 files keep their values. four_bits/write.py says which library wrote each stored one."""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn

from fp8pass import load_, save
from tests.checkpoint.cases import meta, refused, values, write
from tests.checkpoint.test_peers import llama
from tests.checkpoint.test_real_writers import runs_like_its_values
from tests.harness import error

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
CONFIGS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True},
    "gptq": GPTQ,
    "gptq_int8": GPTQ | {"bits": 8},
    "gptq_reordered": GPTQ | {"desc_act": True},
    "gptq_v2": GPTQ | {"checkpoint_format": "gptq_v2"},
}


def stored(name):
    tensors = load_file(Path(__file__).with_name("four_bits") / f"{name}.safetensors")
    return tensors, tensors.pop("expected")


def layer(inputs=64):
    return nn.ModuleDict({"a": nn.Linear(inputs, 32, bias=False)})


@pytest.mark.parametrize("name", CONFIGS)
def test_the_values_are_the_writers_and_stay_packed(name, device, tmp_path):
    tensors, want = stored(name)
    write(tmp_path / "in", tensors, CONFIGS[name])
    report = load_(model := layer(), tmp_path / "in")
    assert report.converted == ["a"] and not report.notes and torch.equal(values(model.a).half(), want)
    assert model.a.weight.codes.nbytes == tensors["a.qweight"].nbytes
    runs_like_its_values(model.a, device)
    save(model, tmp_path / "out")
    load_(again := meta(layer), tmp_path / "out")
    assert torch.equal(again.a.weight.clone(), values(model.a))


def test_a_zero_point_of_zero_borrows_from_its_neighbour(tmp_path):
    tensors, _ = stored("gptq_v2")
    tensors["a.qzeros"] &= ~0xF0F
    write(tmp_path / "v2", tensors, CONFIGS["gptq_v2"])
    write(tmp_path / "v1", tensors | {"a.qzeros": tensors["a.qzeros"] - 0x11111111}, GPTQ)
    models = {name: layer() for name in ("v1", "v2")}
    for name, model in models.items():
        load_(model, tmp_path / name)
    assert torch.equal(*(values(model.a) for model in models.values()))


def test_an_early_gptq_folder_has_its_own_config_and_biases_of_zeros(tmp_path):
    tensors, want = stored("gptq")
    write(tmp_path, tensors | {"a.bias": torch.zeros(32)})
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    load_(model := layer(), tmp_path)
    assert torch.equal(values(model.a).half(), want)


@pytest.mark.parametrize(
    ("config", "changes", "match"),
    [
        (GPTQ | {"bits": 3}, {}, "'bits' is 3"),
        (GPTQ | {"checkpoint_format": "marlin"}, {}, "'checkpoint_format' is 'marlin'"),
        (CONFIGS["awq"] | {"version": "gemv"}, {}, "'version' is 'gemv'"),
        (CONFIGS["awq"], {}, "config belongs to these weights"),
        (GPTQ | {"group_size": 64}, {}, r"a.scales.* needs \(1, 32\)"),
        (None, {}, "no config says how that is packed"),
        (GPTQ, {"a.qzeros": None}, "has no 'a.qzeros'"),
        (GPTQ, {"a.g_idx": torch.full((64,), 2)}, "one of 2 groups"),
        (GPTQ, {"a.scales": torch.full((2, 32), torch.nan)}, "not finite"),
    ],
)
def test_what_cannot_be_read_is_refused(config, changes, match, tmp_path):
    write(tmp_path, {key: value for key, value in (stored("gptq")[0] | changes).items() if value is not None}, config)
    with refused(model := layer(), match):
        load_(model, tmp_path)


@pytest.mark.parametrize("nested", [False, True])
def test_nf4_as_transformers_saves_it(nested, device, tmp_path):
    functional = pytest.importorskip("bitsandbytes.functional")
    model, call = llama()
    model.save_pretrained(tmp_path / "plain")
    config = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested)
    theirs = type(model).from_pretrained(tmp_path / "plain", quantization_config=config, device_map="cpu")
    theirs.save_pretrained(tmp_path / "nf4")
    report = load_(ours := meta(llama)[0], tmp_path / "nf4")
    assert len(report.converted) == 7 and not report.notes
    for name in report.converted:
        weight, frozen = theirs.get_submodule(name).weight, ours.get_submodule(name)
        assert torch.equal(values(frozen), functional.dequantize_4bit(weight.data, weight.quant_state))
        assert torch.equal(frozen.weight.clone(), values(frozen)) and frozen.weight.element_size() == 0.5 + 4 / 64
    runs_like_its_values(frozen, device)
    assert error(call(ours, "cpu"), call(theirs, "cpu")) < 0.02


@pytest.mark.parametrize(("inputs", "kind"), [(96, "nf4"), (35, "nf4"), (64, "fp4")])
def test_bitsandbytes_blocks_that_run_on_into_the_next_row_and_fp4(inputs, kind, tmp_path):
    functional = pytest.importorskip("bitsandbytes.functional")
    data, state = functional.quantize_4bit(torch.randn(32, inputs), quant_type=kind)
    write(
        tmp_path, {"a.weight": data} | {f"a.weight.{key}": value for key, value in state.as_dict(packed=True).items()}
    )
    if kind == "fp4":
        with refused(model := layer(), "'quant_type' is 'fp4'"):
            load_(model, tmp_path)
        return
    report = load_(model := layer(inputs), tmp_path)
    assert bool(report.converted) == (inputs == 96)
    assert torch.equal(model.a.weight.clone(), functional.dequantize_4bit(data, state))
