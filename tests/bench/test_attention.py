"""Attention's two benchmarks, at toy sizes."""

import torch
import torch.nn.functional as F

from bench import attention, attention_accuracy
from bench.harness.rows import read_rows


def test_the_error_does_not_grow_with_the_length_or_an_outlier_channel(tmp_path):
    assert attention.main(["--tiny", "--out", str(tmp_path)]) == 0
    timed, *rows = read_rows(tmp_path / "attention.jsonl")
    errors = {(row["inputs"], row["keys"]): row["error"] for row in rows}
    assert 0.01 < timed["error"] < 0.05
    assert all(0.002 < errors[inputs, 4096] < 1.1 * errors[inputs, 256] for inputs in attention.INPUTS)
    assert errors["outlier channel in K", 4096] < 1.2 * errors["zero mean", 4096]


def test_the_accuracy_figures_see_the_conversion():
    x = torch.randn(3, 1, 2, 20, 64)
    row = attention_accuracy.compare(lambda: F.scaled_dot_product_attention(*x)[0], torch.zeros(2, 20).long())
    assert row["calls"] == 1 and 0.995 < row["cosine"] < 0.9999 and 0 < abs(row["perplexity_change"]) < 0.01
