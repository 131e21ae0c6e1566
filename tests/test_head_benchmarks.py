"""The head's two benchmarks, at toy sizes."""

import torch
from torch import nn

from bench import head, head_accuracy
from bench.harness.rows import read_rows


def test_the_timing_sees_fp8_gradients(graphs, tmp_path, monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(  # the baseline needs no C++ compiler here
        torch,
        "compile",
        lambda model, backend, **_: model if backend == "inductor" else compile(model, backend=backend),
    )
    assert head.main(["--tiny", "--out", str(tmp_path)]) == 0
    baseline, *ours = read_rows(tmp_path / "head.jsonl")
    assert baseline["weight_grad_error"] == 0 and len(ours) == 2
    assert all(0.004 < row["weight_grad_error"] < 0.03 and row["loss_error"] < 1e-3 for row in ours)


def test_the_accuracy_figures_see_lost_rows():
    layer = nn.Linear(16, 64, bias=False)
    layer.weight.data[32:] = -1.0
    fused, plain = head_accuracy.compare(1 + torch.randn(48, 16) / 8, layer, torch.randint(8, (48,)))
    assert (fused["lost_rows"], plain["lost_rows"]) == (0, 32) and fused["unseen_row_error"] < 0.05
