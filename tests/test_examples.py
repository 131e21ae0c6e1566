import dataclasses
import re

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from examples import generate, pretrain, train, trainer_lora
from tests import zoo
from tests.harness import count_ops
from tests.test_zoo import linears

# The examples take the GPU if there is one.
ON_THIS_MACHINE = pytest.mark.gpu if torch.cuda.is_available() else lambda test: test


@pytest.fixture
def small_llama(tmp_path):
    """A folder with a random Llama and a character-level tokenizer, and the names of its blocks' linears."""
    model, _ = zoo.llama(initializer_range=0.1)
    tokenizer = Tokenizer(models.WordLevel({chr(code): code for code in range(128)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_input_names=["input_ids"]).save_pretrained(tmp_path)
    model.generation_config.use_cache = True
    model.save_pretrained(tmp_path)
    return str(tmp_path), linears(model)


@ON_THIS_MACHINE
def test_train(graphs, capsys):
    train.main()
    printed = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < losses[0] / 2 and graphs.backward["_scaled_mm"] >= 11


@ON_THIS_MACHINE
def test_pretrain_needs_no_launcher(graphs, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(pretrain, "LARGE", dataclasses.replace(pretrain.LARGE, layers=2))
    for steps in ("2", "3"):
        pretrain.main([str(tmp_path), "--steps", steps, "--micro-batches", "2"])
    assert re.findall(r"step (\d+)", capsys.readouterr().out) == ["1", "2", "3"] and graphs.backward["_scaled_mm"] >= 8


@ON_THIS_MACHINE
def test_trainer_with_lora_and_gradient_checkpointing(graphs, small_llama):
    folder, names = small_llama
    report, losses = trainer_lora.main(["--model", folder, "--length", "32"])
    assert set(report.converted) == {f"base_model.model.{name}" for name in (*names, "lm_head")}
    assert all("LoRA" in reason for reason in report.skipped.values())
    assert sum(losses[-5:]) < 0.9 * sum(losses[:5]) and graphs.backward["fp8pass.adapted_matmul"] >= 7


@ON_THIS_MACHINE
def test_generate(graphs, small_llama):
    folder, names = small_llama
    report, text = generate.main(["--model", folder, "--prompt", "abc", "--tokens", "5"])
    blocks = [count for gm in graphs.modules["forward"] if (count := count_ops(gm)["_scaled_mm"])]
    assert set(report.converted) == names and set(blocks) == {7} and len(blocks) <= 3  # the layers share their code
    assert text.startswith("a b c") and len(text) > 5
