"""The commands account for every tensor, and give one line for a file that they cannot read."""

import itertools
import json
import os
import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import fp8pass
from tests.checkpoint.cases import bits
from tests.checkpoint.test_data_loss import in_a_child, killed_at, posix_only, run_out_of_room
from tests.checkpoint.test_folders import contents
from tests.harness import error
from tests.test_cli import llama, run  # noqa: F401

Q = "model.layers.0.self_attn.q_proj.weight"
POINTER = "version https://git-lfs.example/spec/v1\noid sha256:00\nsize 9\n"


@pytest.fixture
def source(llama, tmp_path):  # noqa: F811
    return shutil.copytree(llama, tmp_path / "in")


def configure(folder, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


def rewrite(folder, change, name="model.safetensors"):
    tensors = {key: value.clone() for key, value in load_file(folder / name).items()}
    save_file(change(tensors), folder / name, {"format": "pt"})


def in_fp8(tensors):
    return tensors | {Q: (tensors[Q] * 100).to(torch.float8_e4m3fn), f"{Q}_scale": torch.tensor(0.01)}


def pickle(folder, change=dict):
    torch.save(change(load_file(folder / "model.safetensors")), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return folder / "pytorch_model.bin"


FAULTS = {
    "keys with a prefix": (lambda f: rewrite(f, lambda t: {f"_orig_mod.{k}": v for k, v in t.items()}), "lacks 21 of"),
    "a missing tensor": (lambda f: rewrite(f, lambda t: {k: v for k, v in t.items() if k != Q}), f"({Q})"),
    "fewer layers": (lambda f: configure(f, num_hidden_layers=1), "holds 9 tensors that a LlamaForCausalLM has no"),
    "no architectures": (lambda f: configure(f, architectures=None), "LlamaModel has no place for (lm_head.weight)"),
    "an unknown head": (lambda f: configure(f, architectures=["LlamaForTea"]), "has no LlamaForTea"),
    "architectures as text": (lambda f: configure(f, architectures="Llama"), "gives its class as 'Llama'"),
    "other sizes": (lambda f: configure(f, vocab_size=300), "has shape (256, 32), but its config.json makes that (300"),
    "a size as text": (lambda f: configure(f, hidden_size="wide"), "transformers cannot load the model"),
    "scales and no config": (lambda f: rewrite(f, in_fp8), "quantized already"),
    "scales in a pickle": (lambda f: pickle(f, in_fp8), "quantized already"),
    "integers": (lambda f: rewrite(f, lambda t: t | {Q: t[Q].to(torch.int8)}), "quantized already"),
    "ModelOpt": (
        lambda f: (f / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}'),
        "quantized already (it has ModelOpt's",
    ),
    "nested settings": (lambda f: configure(f, text_config={"quantization_config": {"a": 1}}), "quantized already"),
    "truncated": (lambda f: (file := f / "model.safetensors").write_bytes(file.read_bytes()[:-9]), "is truncated in"),
    "weights in LFS": (lambda f: (f / "model.safetensors").write_text(POINTER), "safetensors is a Git LFS pointer"),
    "a pickle in LFS": (lambda f: pickle(f).write_text(POINTER), "pytorch_model.bin is a Git LFS pointer"),
    "a tokenizer in LFS": (lambda f: (f / "tokenizer.json").write_text(POINTER), "tokenizer.json is a Git LFS pointer"),
    "a damaged tokenizer": (lambda f: (f / "tokenizer.json").write_text("{}"), "cannot load the tokenizer"),
    "a deep config": (lambda f: (f / "config.json").write_text("[" * 200_000), "nested more than 64 deep"),
    "an adapter": (lambda f: (f / "adapter_config.json").write_text("{}"), "holds an adapter beside its model"),
    "no weights": (lambda f: (f / "model.safetensors").unlink(), "transformers cannot load the model"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_source_is_one_line_and_writes_nothing(fault, source, tmp_path, capfd):
    damage, message = FAULTS[fault]
    damage(source)
    assert run("quantize", source, tmp_path / "out", "--device", "cpu") == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "out").exists()


def written(folder):
    return hf.AutoModelForCausalLM.from_pretrained(folder)


def quantize(source, capsys, *options):
    assert run("quantize", source, source.parent / "out", "--device", "cpu", "--json", *options) == 0
    return fp8pass.Report.from_json(capsys.readouterr().out)


@pytest.mark.parametrize(
    "fields", [{"architectures": ["LLaMAForCausalLM"]}, {"quantization_config": None}], ids=["old name", "null"]
)
def test_every_tensor_of_the_source_is_written(fields, source, tmp_path, capsys):
    configure(source, **fields)
    assert len(quantize(source, capsys).converted) == 14
    before, after = load_file(source / "model.safetensors"), written(tmp_path / "out").state_dict()
    assert set(load_file(tmp_path / "out" / "model.safetensors")) == set(before)
    assert torch.equal(after["lm_head.weight"], before["lm_head.weight"])
    assert error(after[Q], before[Q]) < 0.04


def test_what_is_written_opens_with_from_pretrained_and_with_load(source, tmp_path, capsys):
    fp8pass.save(written(source), tmp_path / "out")
    report = quantize(source, capsys, "--recipe", "int4_wo", "--overwrite")
    model, tokens = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), torch.arange(8)[None]
    assert model.hf_quantizer.report.converted == report.converted and len(report.converted) == 14
    assert 0.002 < error(model(tokens).logits, hf.AutoModelForCausalLM.from_pretrained(source)(tokens).logits) < 0.1
    assert [file.name for file in (tmp_path / "out").glob("*.safetensors")] == ["model.safetensors"]
    fp8pass.load_(loaded := written(source), tmp_path / "out")
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("through_a_link", [False, True])
def test_files_that_the_source_links_to_are_not_overwritten(through_a_link, source, tmp_path, capsys):
    out = shutil.copytree(source, tmp_path / "out")
    if through_a_link:
        (out / "model.safetensors").symlink_to((out / "model.safetensors").rename(tmp_path / "blob"))
    (source / "model.safetensors").unlink()
    (source / "model.safetensors").symlink_to("../out/model.safetensors")
    before = contents(tmp_path)
    assert run("quantize", source, out, "--overwrite") == 1 and "is a link to a file in" in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.slow
@posix_only
def test_a_command_that_is_killed_or_runs_out_of_room_leaves_a_whole_model(source, tmp_path):
    def store(recipe, folder):
        assert run("quantize", source, folder, "--recipe", recipe, "--device", "cpu", "--overwrite", "--json") == 0

    for name in ("tokenizer.json", "tokenizer_config.json"):  # fewer files make fewer steps
        (source / name).unlink(missing_ok=True)
    for recipe in ("int8", "float8"):
        store(recipe, tmp_path / recipe)
    old, new = (bits(written(tmp_path / recipe)) for recipe in ("int8", "float8"))
    before = contents(tmp_path / "int8")
    assert in_a_child(lambda: (run_out_of_room(10_000), store("float8", tmp_path / "int8"))) == 1
    assert contents(tmp_path / "int8") == before and len(os.listdir(tmp_path / "int8")) == len(before)
    outcomes = []
    for step in itertools.count():
        folder = shutil.copytree(tmp_path / "int8", tmp_path / str(step))
        if not killed_at(step, lambda folder=folder: store("float8", folder)):
            break
        try:
            outcomes.append([old, new].index(bits(written(folder))))
        except (OSError, ValueError) as refusal:
            assert not (folder / "model.safetensors").exists(), refusal
        fp8pass.load_(model := written(source), folder)
        assert bits(model) in (old, new)
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


def test_tensors_that_are_left_out_are_named(source, tmp_path, capsys):
    stale = {"model.rotary_emb.inv_freq": torch.ones(8), "value_head.weight": torch.ones(1, 32)}
    rewrite(source, lambda tensors: tensors | stale)
    assert run("quantize", source, tmp_path / "out") == 1 and "(value_head.weight)" in capsys.readouterr().err
    (note,) = quantize(source, capsys, "--drop-unused").notes
    assert "left out (model.rotary_emb.inv_freq, value_head.weight)" in note


def test_bert_s_pretraining_heads_are_left_out_with_a_note(tmp_path, capsys):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    hf.BertForPreTraining(hf.BertConfig(vocab_size=64, **sizes)).save_pretrained(tmp_path / "in")
    configure(tmp_path / "in", architectures=["BertForMaskedLM"])
    assert "4 tensors that a BertForMaskedLM does not use" in quantize(tmp_path / "in", capsys).notes[0]


def test_a_diffusers_model_that_lacks_a_tensor_is_refused(tmp_path, capfd):
    kind = pytest.importorskip("diffusers").DiTTransformer2DModel
    kind(2, 16, num_layers=1, sample_size=8, num_embeds_ada_norm=10).save_pretrained(tmp_path / "in")
    name = "diffusion_pytorch_model.safetensors"
    rewrite(tmp_path / "in", lambda t: {k: v for k, v in t.items() if k != "proj_out_2.bias"}, name)
    assert run("quantize", tmp_path / "in", tmp_path / "out") == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert "proj_out_2.bias" in line


def test_int4_is_exported_as_w4a16_after_one_rounding(source, tmp_path, capsys):
    pytest.importorskip("compressed_tensors")
    (note,) = quantize(source, capsys, "--recipe", "int4_wo", "--format", "compressed-tensors").notes
    theirs = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    theirs(torch.arange(8)[None])
    assert (
        "'int4_w4a16_zp'" in note and error(theirs.get_parameter(Q), load_file(source / "model.safetensors")[Q]) < 0.1
    )


def test_text_calibrates_and_the_loss_is_printed(source, tmp_path, capsys):
    (tmp_path / "text").write_text("The ferry left the harbour at ten past six, and the tide had turned. " * 20)
    command = ["quantize", source, tmp_path / "out", "--recipe", "int4_wo", "--device", "cpu", "--overwrite"]
    assert run(*command) == 0 and "the KL divergence from the original is 0.00" in capsys.readouterr().out
    without = bits(written(tmp_path / "out"))
    assert run(*command, "--text", tmp_path / "text", "--tokens", 100, "--json") == 0
    loss = json.loads(capsys.readouterr().out)["loss"]
    assert 0 < loss["kl"] < 0.01 and loss["perplexity_before"] != loss["perplexity_after"]
    assert bits(written(tmp_path / "out")) != without


def test_a_model_that_needs_more_than_text_is_quantized_without_a_measurement(source, tmp_path, capsys):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.CLIPConfig(text_config=sizes, vision_config=sizes | {"image_size": 32})
    hf.CLIPModel(config).save_pretrained(source)
    assert run("quantize", source, tmp_path / "out", "--device", "cpu") == 0
    assert "was not measured" in capsys.readouterr().out


def test_text_is_utf_8_or_an_error(source, tmp_path, capsys):
    def scale(data):
        (tmp_path / "text").write_bytes(data)
        options = ["--recipe", "float8_static", "--text", tmp_path / "text", "--device", "cpu", "--overwrite"]
        if run("quantize", source, tmp_path / "out", *options):
            return capsys.readouterr().err
        return written(tmp_path / "out").model.layers[1].mlp.down_proj.calibration.item()

    assert scale("é".encode()) == scale("é".encode("utf-8-sig")) != scale(b"e")
    assert "text is not UTF-8 (at byte 3)" in scale("café au lait".encode("cp1252"))
    assert "text is not UTF-8 (at byte 0)" in scale("café".encode("utf-16"))


def test_a_revision_is_what_is_read(source, tmp_path, monkeypatch, capsys):
    """From a hub cache of the test's own, offline."""
    cache = tmp_path / "hub" / "models--owner--model"
    for number, branch in enumerate(("main", "v2")):
        snapshot = shutil.copytree(source, cache / "snapshots" / (str(number) * 40))
        rewrite(snapshot, lambda t, number=number: t | {"model.norm.weight": t["model.norm.weight"] + number})
        (cache / "refs").mkdir(exist_ok=True)
        (cache / "refs" / branch).write_text(snapshot.name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert run("quantize", "owner/model", tmp_path / "out", "--revision", "v2", "--device", "cpu") == 0
    assert (load_file(tmp_path / "out" / "model.safetensors")["model.norm.weight"] == 2).all()
    assert run("quantize", "owner/model", tmp_path / "other", "--revision", "v3") == 1
    assert "at revision 'v3'" in capsys.readouterr().err
    assert run("quantize", source, tmp_path / "other", "--revision", "v2") == 1
    assert "is a folder" in capsys.readouterr().err


def test_explain_predicts_speed_from_a_config_alone(source, tmp_path, capsys):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 1, "num_attention_heads": 32}
    hf.LlamaConfig(**sizes, architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path / "config")
    assert run("explain", tmp_path / "config" / "config.json", "--gpu", "H100", "--json") == 0
    report = fp8pass.Report.from_json(capsys.readouterr().out)
    assert sum(name.startswith("model.layers.0.") for name in report.converted) == 7
    assert report.totals.speedup > 1.05 and report.totals.output_error is None
    (source / "model.safetensors").write_text(POINTER)
    assert run("explain", source, "--config-only", "--recipe", "float8") == 0
    assert "Predicted speed-up" in " ".join(capsys.readouterr().out.split())
    assert run("explain", source, "--config-only", "--max-error", "1%") == 1
    assert "--max-error needs the weights" in capsys.readouterr().err
