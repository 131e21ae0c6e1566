"""Predicted time, memory and fusions."""

import json
import re

import pytest
import torch
from torch import nn

from bench import predictions
from bench.experts import SIZES
from bench.harness.contenders import DEFAULT
from bench.harness.rows import RESULTS, read_rows
from fp8pass.demo.llama import Shape, Stack
from fp8pass.diagnosis import explain
from fp8pass.diagnosis.forecast import steps
from tests.experts import Mixture, family
from tests.harness import Module, Net


@pytest.mark.slow
def test_predictions_are_near_the_benchmarks_measurements():
    rows = [row for row in read_rows(RESULTS / "models.jsonl") if row["contender"] == DEFAULT and "speedup" in row]
    compared = list(predictions.compare([rows[0], rows[-1]]))
    assert len(compared) == 2
    for row in compared:
        assert row["predicted_speedup"] == pytest.approx(row["speedup"], rel=0.1)
        assert row["predicted_saved_bytes"] == pytest.approx(row["saved_bytes"], rel=0.05)
        assert row["predicted_converted"] == row["converted"]


@pytest.mark.parametrize(("layer", "tolerance"), [("mixtral-8x7b", 0.1), ("olmoe-1b-7b", 0.2)])
def test_layers_that_the_model_was_not_fitted_to_gain_at_least_what_it_predicts(layer, tolerance):
    """The rates were fitted to dense blocks and to Qwen3's experts. These layers were measured afterwards."""
    rows = read_rows(RESULTS / "experts.jsonl")
    row = next(row for row in rows if (row["layer"], row["mode"], row["contender"]) == (layer, "training", "fp8pass"))
    experts, chosen, width, hidden = SIZES[layer]
    with torch.device("meta"):
        model = family("Qwen3-MoE", width, hidden, num_experts=experts, num_experts_per_tok=chosen)
        x = torch.empty(1, row["tokens"], width).bfloat16().requires_grad_()
    predicted = explain(model, x, filter="experts", backward=True, gpu=row["gpu"]).totals.speedup
    assert 1 - tolerance < predicted / row["speedup"] < 1.02


def test_the_check_fails_on_a_row_that_is_far_off(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(predictions, "predict", lambda row, options: {"miss": 1.5 / row["speedup"] - 1})
    rows = [
        {"workload": "w", "contender": name, "speedup": s} for name, s in [(DEFAULT, 1.4), (DEFAULT, 1), ("bf16", 1)]
    ]
    (tmp_path / "rows").write_text("\n".join(map(json.dumps, rows)))
    assert predictions.main(["--rows", str(tmp_path / "rows")]) == 1
    assert "1 of 2 predicted speed-ups" in capsys.readouterr().out


def llama(layers, tokens):
    with torch.device("meta"):
        return Stack(Shape(4096, 14336, 32, 8, layers, 1, tokens)), torch.empty(1, tokens, 4096)


def test_a_block_is_traced_once_and_its_fusions_reach_every_copy(monkeypatch):
    lowered, lower = [], steps.lower
    monkeypatch.setattr(steps, "lower", lambda *args: lowered.append(args) or lower(*args))
    model, x = llama(6, 8192)
    report = explain(model, x.requires_grad_(), backward=True, gpu="H100")
    assert len(lowered) == 2  # in bf16, which stands for this model's fp32, and in FP8
    assert report.findings["blocks.5.up_proj"].fusions == ["X in norm", "X shared by 2", "G in activation"]
    assert report.findings["blocks.0.down_proj"].fusions == ["X in activation"]
    assert 1.3 < report.totals.speedup < 1.7
    assert 0.5 < report.totals.saved_bytes_after / report.totals.saved_bytes_before < 0.8


def test_int4_weights_gain_in_decoding_and_lose_in_prefill():
    with torch.device("meta"):
        model, x = Net(1, width=8192).bfloat16(), torch.empty(1024, 8192).bfloat16()
    few, many = (explain(model, x[:n], recipe="int4_wo", gpu="H100", cuda_graphs=True) for n in (4, 1024))
    assert few.totals.speedup > 2 > 1 > many.totals.speedup
    assert few.findings["blocks.0.a"].speedup > 2 > 1 > many.findings["blocks.0.a"].speedup
    assert few.bytes_after < 0.33 * few.bytes_before and few.totals.saved_bytes_after is None


def test_frozen_layers_share_and_fuse_their_quantize():
    report = explain(*llama(1, 4096), recipe="float8", gpu="H100")
    assert report.findings["blocks.0.k_proj"].fusions == ["X in norm", "X shared by 3"]
    assert 1.3 < report.findings["blocks.0.up_proj"].speedup < 1.85 and 1.3 < report.totals.speedup < 1.85


def test_a_speedup_that_depends_on_the_host_comes_with_its_range():
    def ranges(tokens, **options):
        report = explain(*llama(1, tokens), recipe="float8", gpu="H100", **options)
        notes = [note for note in report.notes if "depends on the CPU" in note]
        return report.totals.speedup, [float(x) for note in notes for x in re.findall(r"([\d.]+)x", note)]

    middling, (fast, slow) = ranges(256)
    assert fast >= round(middling, 2) >= slow and fast > 1 > slow
    assert ranges(256, cuda_graphs=True)[1] == ranges(16384)[1] == []


def test_a_step_that_only_slow_hosts_hold_up_is_not_predicted_at_its_best():
    def speedup(tokens, **options):
        return explain(*llama(1, tokens), recipe="float8", gpu="H100", **options).totals.speedup

    assert 1 < speedup(512) < 0.98 * speedup(512, cuda_graphs=True)
    assert speedup(16384) == pytest.approx(speedup(16384, cuda_graphs=True))


def test_many_small_experts_gain_as_one_layer():
    with torch.device("meta"):
        model = family("Qwen3-MoE", 2048, 768, num_experts=128, num_experts_per_tok=8)
        x = torch.empty(4, 4096, 2048).bfloat16().requires_grad_()
    report = explain(model, x, filter="experts", backward=True, gpu="H100")
    assert len(report.converted) == 2 and 1.2 < report.totals.speedup < 1.7


def test_wide_experts_gain():
    with torch.device("meta"):
        model, x = Mixture(2048, 4096).bfloat16(), torch.empty(16, 2048, 2048).bfloat16()
    report = explain(model, x, filter="", gpu="H100")
    assert len(report.converted) == 2 and 1.1 < report.totals.speedup < 1.7


def test_sizes_that_depend_on_values_are_taken_from_the_batch():
    model = Module(lambda m, x: m.a(x[x[:, 0] > 0]), a=nn.Linear(32, 32))
    assert explain(model, torch.randn(64, 32), gpu="H100", when="always").totals.speedup < 1


def test_a_model_that_cannot_be_traced_keeps_the_rest_of_its_report():
    @torch.library.custom_op("test_forecast::opaque", mutates_args=())
    def opaque(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    report = explain(Module(lambda m, x: m.a(opaque(x)), a=nn.Linear(32, 32)), torch.randn(8, 32), gpu="H100")
    assert report.totals.speedup is None and report.sensitive == ["a"]
    assert any("cannot be traced" in note for note in report.notes)
