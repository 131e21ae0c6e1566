"""LoRA from a checkpoint to an export: the example, and the benchmark of its quality."""

import argparse
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import fp8pass
from bench import finetune
from bench.harness.rows import read_rows
from tests.test_examples import ON_THIS_MACHINE, small_llama  # noqa: F401


def loaded(folder):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).eval()
    return model, fp8pass.load_(model, folder, progress=False)


@pytest.mark.slow
@ON_THIS_MACHINE
def test_from_an_fp8_checkpoint_through_sft_to_an_export(graphs, small_llama, tmp_path):  # noqa: F811
    pytest.importorskip("trl")
    from examples import sft_fp8_checkpoint

    (folder, names), source, output = small_llama, tmp_path / "fp8", tmp_path / "merged"
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder, eos_token="~"),
    )
    fp8pass.quantize_(model, progress=False)
    fp8pass.save(model, source, format="compressed-tensors", tokenizer=tokenizer)

    losses = sft_fp8_checkpoint.main([str(source), str(output), "--length", "32", "--learning-rate", "5e-3"])
    assert graphs.backward["fp8pass.adapted_matmul"] >= 7 and not graphs.backward["fp8pass.widen"]
    merged, report = loaded(output)
    assert set(report.converted) == names
    ids = torch.tensor(tokenizer(Path(argparse.__file__).read_text(encoding="utf-8")[-2048:]).input_ids).view(-1, 32)
    before, after = (each(ids, labels=ids).loss.item() for each in (model, merged))
    assert before - after > 0.5 * (losses[0] - losses[-1]) > 0.2


@pytest.mark.slow
@ON_THIS_MACHINE
def test_the_benchmark_trains_both_bases(graphs, small_llama, tmp_path):  # noqa: F811
    sizes = ["--steps", "12", "--length", "32", "--held-out", "4"]
    assert finetune.main(["--model", small_llama[0], "--out", str(tmp_path), *sizes]) == 0
    original, frozen = read_rows(tmp_path / "finetune.jsonl")
    assert original["after"] < original["before"] and frozen["merged"] < frozen["before"]
    assert 0 < abs(frozen["after"] / original["after"] - 1) < 0.02 and graphs.backward["fp8pass.adapter_grads"] >= 4
