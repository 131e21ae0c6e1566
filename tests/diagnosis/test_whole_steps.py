"""A head with its loss, and LoRA adapters, are explained as the backend compiles them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8pass
from fp8pass import explain
from fp8pass.diagnosis.forecast import steps
from tests.harness import Module, op_name


def classifier(features, classes):
    def forward(m, x, target):
        logits = m.head(m.body(x))
        return F.cross_entropy(logits.float(), target), logits

    return Module(forward, body=nn.Linear(features, features), head=nn.Linear(features, classes, bias=False))


def test_a_head_with_its_loss_gets_the_backends_decision_and_adds_no_error(graphs, no_forecast):
    model, batch = classifier(32, 64), (torch.randn(16, 32), torch.randint(64, (16,)))
    report, backend = explain(model, *batch, filter="", backward=True), fp8pass.fp8_backend("")
    torch.compile(model, backend=backend)(*batch)
    assert set(report.decisions) == set(backend.report().decisions)
    assert [decision.name for decision in report.decisions if decision.converted and decision.with_loss] == ["head"]
    assert report.totals.output_error == explain(model, *batch, filter="body").totals.output_error > 0
    assert report.sensitive == ["body"] and any("head runs with its loss" in note for note in report.notes)


def test_a_heads_forecast_counts_the_matmuls_inside_its_op():
    with torch.device("meta"):
        model = classifier(2048, 128256).bfloat16()
        batch = torch.empty(8192, 2048, dtype=torch.bfloat16), torch.zeros(8192, dtype=torch.long)
    report = explain(model, *batch, filter="head", backward=True, gpu="H100")
    (head,) = [decision for decision in report.decisions if decision.converted]
    assert report.totals.speedup == pytest.approx(head.predicted_speedup, rel=0.1)


def test_adapters_are_forecast_fused(monkeypatch):
    peft = pytest.importorskip("peft")
    lowered, lower = [], steps.lower
    monkeypatch.setattr(steps, "lower", lambda *args: lowered.append(lower(*args)) or lowered[-1])
    with torch.device("meta"):
        model = Module(lambda m, x: m.a(x) * m.b(x), a=nn.Linear(4096, 8192), b=nn.Linear(4096, 8192))
        model = peft.inject_adapter_in_model(peft.LoraConfig(r=16, target_modules=["a", "b"]), model).bfloat16()
        x = torch.empty(8192, 4096, dtype=torch.bfloat16, requires_grad=True)
    report = explain(model, x, filter="", recipe="float8", backward=True, gpu="H100")
    (launch,) = (node for node in lowered[-1].forward.nodes if op_name(node) == "fp8pass.adapted_matmul")
    assert [result.shape for result in launch.meta["val"]] == [(8192, 8192)] * 2
    assert report.findings["a"].fusions == ["X shared by 2"] and 1.2 < report.findings["a"].speedup < 1.9
    assert 1.2 < report.totals.speedup < 1.9
