import ast
import json
import runpy
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

import fp8pass
from fp8pass.checkpoint import load_
from fp8pass.cli import main
from tests.harness import error


def test_the_module_prints_its_version(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["fp8pass", "--version"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_module("fp8pass", run_name="__main__")
    assert stop.value.code == 0
    assert capsys.readouterr().out == f"fp8pass {fp8pass.__version__}\n"


def test_no_command_lists_the_commands(capsys):
    assert main([]) == 0
    assert "demo" in capsys.readouterr().out


@pytest.mark.parametrize("steps", ["0", "-3", "many"])
def test_a_bad_step_count_is_refused(steps, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["demo", "--steps", steps])
    assert stop.value.code == 2
    assert f"above zero, got '{steps}'" in capsys.readouterr().err


def test_a_missing_compiler_is_one_line(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert main(["demo", "--device", "cpu"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "C++ compiler" in line and "no-such-compiler" in line


def test_a_missing_gpu_is_one_line(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["demo", "--device", "cuda"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "--device cpu" in line


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A folder with a tiny language model and its tokenizer."""
    import transformers as hf
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = tmp_path_factory.mktemp("llama")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=256, **sizes)).bfloat16().save_pretrained(folder)
    letters = {letter: index for index, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(letters, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def run(*arguments):
    return main([str(argument) for argument in arguments])


def test_explain_prints_json_with_a_suggestion_and_writes_a_page(llama, tmp_path, capsys):
    page = tmp_path / "page.html"
    options = [
        "--device",
        "cpu",
        "--tokens",
        32,
        "--gpu",
        "H200",
        "--batch",
        4,
        "--when",
        "always",
        "--max-error",
        "0.8%",
    ]
    assert run("explain", llama, *options, "--exclude", "0.mlp", "--json", "--html", page) == 0
    text = capsys.readouterr().out
    report, (own, *suggested) = fp8pass.Report.from_json(text), json.loads(text)["exclude"]
    assert len(report.converted) == 12 and report.decisions[0].shape == "8192 x 32 x 32"
    assert [decision.name for decision in report.decisions if decision.with_loss] == ["lm_head"]
    assert report.totals.gpu == "H200" and report.totals.speedup < 1 and report.totals.output_error > 0.008 / 2
    assert report.findings["model.layers.1.mlp.up_proj"].weight_grad_snr > 20
    assert own == "0.mlp" and suggested and page.read_text() == report.to_html()


def test_explain_judges_attention_for_inference(llama, capsys):
    assert run("explain", llama, "--device", "cpu", "--tokens", 8, "--batch", 1, "--attention", "fp8", "--json") == 0
    assert "its head size is" in json.loads(capsys.readouterr().out)["skipped"]["model.layers.0.self_attn.sdpa"]


def test_explain_prints_a_short_suggestion_that_can_be_pasted(llama, monkeypatch, capsys):
    suggested = [r"x\.0\.own", r"^b\.0\.up$", r"^b\.0\.down$", r"^b\.1\.up$"]
    monkeypatch.setattr(fp8pass.Report, "suggest", lambda report, max_error: suggested)
    options = ["--device", "cpu", "--tokens", 16, "--recipe", "float8", "--filter", "0.mlp", "--max-error", "1%"]
    assert run("explain", llama, *options, "--exclude", suggested[0]) == 0
    printed = capsys.readouterr().out.partition("within 0.01:\nexclude=")[2]
    assert ast.literal_eval(printed) == [suggested[0], r"^b\.(0|1)\.up$", r"^b\.0\.down$"]


@pytest.mark.parametrize(("recipe", "format"), [("int4_wo", "fp8pass"), ("float8_static", "compressed-tensors")])
def test_quantize_writes_a_folder_that_loads_again(recipe, format, llama, tmp_path, capsys):
    import transformers as hf

    out = tmp_path / "out"
    command = ["quantize", llama, out, "--recipe", recipe, "--format", format, "--device", "cpu"]
    assert run(*command) == 0
    assert "model.layers.{0-1}.mlp.up_proj" in capsys.readouterr().out
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(out))
    assert len(load_(model, out).converted) == 14 and model.model.norm.weight.dtype == torch.bfloat16
    tokens = hf.AutoTokenizer.from_pretrained(out)("Tides turn twice a day.", return_tensors="pt").input_ids
    assert 0.002 < error(model(tokens).logits, hf.AutoModelForCausalLM.from_pretrained(llama)(tokens).logits) < 0.1

    assert run(*command) == 1 and "pass --overwrite" in capsys.readouterr().err
    assert run(*command, "--overwrite", "--json", "--filter", "mlp") == 0
    assert len(json.loads(capsys.readouterr().out)["converted"]) == 6
    assert run("quantize", out, tmp_path / "twice") == 1 and "quantized already" in capsys.readouterr().err


@pytest.mark.slow
def test_both_commands_take_a_diffusers_pipeline(tmp_path, capsys):
    from accelerate import init_empty_weights
    from diffusers import DiTTransformer2DModel

    original = DiTTransformer2DModel(2, 16, num_layers=1, sample_size=8, num_embeds_ada_norm=10).half().eval()
    original.save_pretrained(tmp_path / "pipeline" / "transformer")
    (tmp_path / "pipeline" / "model_index.json").write_text('{"_class_name": "DiTPipeline", "transformer": []}')
    steps = torch.tensor([1, 2])
    inputs = {"hidden_states": torch.randn(2, 4, 8, 8).half(), "timestep": steps, "class_labels": steps + 1}
    save_file(inputs, tmp_path / "inputs")

    assert run("quantize", tmp_path / "pipeline", tmp_path / "out") == 0
    with init_empty_weights():
        model = DiTTransformer2DModel.from_config(DiTTransformer2DModel.load_config(tmp_path / "out")).eval()
    frozen = load_(model, tmp_path / "out").converted
    assert len(frozen) == 9 and 0.001 < error(model(**inputs).sample, original(**inputs).sample) < 0.05

    assert run("explain", tmp_path / "pipeline") == 1 and "pass --inputs" in capsys.readouterr().err
    options = ["--inputs", tmp_path / "inputs", "--recipe", "float8", "--batch", 64]
    assert run("explain", tmp_path / "pipeline", *options) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "9 of 11 linear layers" in text and "Predicted speed-up" in text and "are for 64 x 4 x 8 x 8" in text


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("explain ./nowhere", "there is no folder ./nowhere"),
        ("explain owner/unknown", "'owner/unknown' is neither a folder nor a model"),
        ("explain {empty}", "has no config.json"),
        ("explain {model} --gpu TPU", "unknown gpu 'TPU'"),
        ("explain {model} --recipe flaot8", "did you mean 'float8'"),
        ("explain {model} --text {empty}/nothing", "there is no file"),
        ("explain {model} --inputs {model}/config.json", "does not hold the inputs of a LlamaForCausalLM"),
        ("explain {model} --html {model}/config.json", "exists already; pass --overwrite"),
        ("explain {model} --device gpu", "device='gpu' cannot be used"),
        ("quantize {model} {model}/config.json", "exists already; choose a folder"),
        ("quantize {model} {model} --overwrite", "holds the model itself"),
        ("quantize {model} {empty}/out --recipe rowwise", "it is for training"),
        ("quantize {model} {empty}/out --filter nothing", "selects no layer"),
        ("quantize {model} {empty}/out --recipe int4 --format compressed-tensors", "the export holds only"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(command, message, llama, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", mock.Mock(side_effect=FileNotFoundError))
    assert run(*(word.format(model=llama, empty=tmp_path) for word in command.split())) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.iterdir())


def test_a_missing_library_is_one_line(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert run("quantize", llama, tmp_path / "out") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "pip install transformers" in line
    with pytest.raises(ImportError):
        run("quantize", llama, tmp_path / "out", "--traceback")


def test_a_hub_name_without_any_library_asks_for_one_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert run("explain", "owner/model") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "pip install transformers" in line


def test_doctor_says_what_works_here(monkeypatch, capsys):
    assert run("doctor", "--json") == 0
    found = json.loads(capsys.readouterr().out)
    assert found["versions"]["torch"] == torch.__version__ and bool(found["no_gpu"]) != torch.cuda.is_available()
    assert found["devices"][-1]["emulated"] and all(path["works"] for path in found["devices"][-1]["paths"].values())
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert run("doctor") == 0
    assert "no: torch.compile needs a C++ compiler" in capsys.readouterr().out


@pytest.mark.gpu
def test_doctor_finds_the_gpu(capsys):
    assert run("doctor", "--json") == 0
    card = json.loads(capsys.readouterr().out)["devices"][0]
    assert card["name"] == torch.cuda.get_device_name(0) and card["paths"]["FP8 by rows or tensors"]["works"]


@pytest.mark.parametrize("command", ["demo", "explain", "quantize", "doctor"])
def test_help_imports_no_command(command, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, f"fp8pass.cli.{command}", None)
    with pytest.raises(SystemExit) as stop:
        main([command, "--help"])
    assert stop.value.code == 0 and f"usage: fp8pass {command}" in capsys.readouterr().out
