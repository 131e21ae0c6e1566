"""The cost model's decisions. A slow imaginary card brings its thresholds down to sizes that a CPU can run."""

import unittest

import pytest
import torch
from torch import nn

import fp8pass
from fp8pass.cost import cards, linears
from fp8pass.cost.cards import Rates
from fp8pass.recipes import ROWWISE_FP8_WGRAD
from tests.experts import Routed, routed_batch
from tests.harness import Module, Net, assert_fp8, block_layers, error, results

H100 = Rates(flops=780e12, bandwidth=3.35e12)
SLOW = Rates(flops=1e11, bandwidth=2.5e9)


def training(inputs, *outputs):
    return linears.Work(inputs, outputs, True, True, ROWWISE_FP8_WGRAD)


def test_wide_layers_win_early_and_narrow_ones_never():
    assert 256 < linears.break_even(H100, training(4096, 14336, 14336)) < 4096
    assert linears.break_even(H100, training(512, 512)) is None
    assert (
        linears.speedup(H100, training(4096, 14336), 16) < 1 < 1.5 < linears.speedup(H100, training(4096, 14336), 16384)
    )


def test_a_narrow_projection_wins_only_beside_its_neighbours():
    assert (
        linears.speedup(H100, training(4096, 512), 4096)
        < 1
        < linears.speedup(H100, training(4096, 4096, 512, 512), 4096)
    )


def test_the_host_holds_back_a_lone_block_but_not_one_of_many():
    block = (training(2048, 2048, 1024, 1024), training(2048, 2048), training(2048, 6144, 6144), training(6144, 2048))
    assert linears.break_even(H100, block[2]) < 4096 < linears.keeps_gpu_busy(H100, block) < 16384
    assert linears.keeps_gpu_busy(H100, block * 28) < linears.keeps_gpu_busy(H100, block, 1 / 28) < 4096


def test_a_ddp_bucket_does_not_pay_for_the_whole_steps_start():
    projection = (training(4096, 4096),)
    assert linears.keeps_gpu_busy(H100, projection, 0.01) < 8192 < linears.keeps_gpu_busy(H100, projection)


def test_cuda_graphs_take_the_host_out_of_the_decision(graphs, slow_card, monkeypatch):
    monkeypatch.setattr(linears, "keeps_gpu_busy", lambda card, works, share: 5000)
    assert "only from 5000 tokens" in run(wide_and_narrow(), fp8pass.fp8_backend(""), 1024).skipped["wide"]
    assert "wide" in run(wide_and_narrow(), fp8pass.fp8_backend(""), 1024, mode="reduce-overhead").converted


@pytest.fixture
def slow_card(monkeypatch):
    monkeypatch.setattr(cards, "rates_of", lambda device: SLOW)


def wide_and_narrow():
    layers = {"wide": nn.Linear(512, 512), "middling": nn.Linear(512, 384), "narrow": nn.Linear(384, 16)}
    return Module(lambda m, x: m.narrow(m.middling(m.wide(x))), **layers)


def run(model, backend, *token_counts, **options):
    compiled = torch.compile(model, backend=backend, **options)
    for tokens in token_counts:
        compiled(torch.randn(tokens, 512, requires_grad=True))
    return backend.report()


def test_losers_are_left_alone_with_the_prediction_and_the_way_out(graphs, slow_card):
    report = run(wide_and_narrow(), fp8pass.fp8_backend(""), 1024)
    assert report.converted == ["wide", "middling"] and graphs.forward["_scaled_mm"] == 2
    assert "when='always'" in report.skipped["narrow"]
    assert [decision.predicted_speedup > 1 for decision in report.decisions] == [True, True, False]
    assert run(wide_and_narrow(), fp8pass.fp8_backend("", when="always"), 2).skipped == {}


def test_a_graph_with_no_winner_gets_plain_inductor(graphs, slow_card):
    report = run(wide_and_narrow(), fp8pass.fp8_backend(""), 2)
    assert not report.converted and "only from" in report.skipped["wide"] and graphs.settings == [{}]


@pytest.mark.parametrize("order", [1, -1])
def test_dynamic_token_counts_take_one_threshold_whatever_comes_first(graphs, slow_card, order):
    report = run(
        wide_and_narrow(), fp8pass.fp8_backend(""), *[2, 5, 17, 33, 64, 100, 257, 1000, 1024][::order], dynamic=True
    )
    assert graphs.count == 2 and graphs.forward["_scaled_mm"] == 2 and report.converted == ["wide", "middling"]


def test_a_promised_range_gets_no_guard(graphs, slow_card):
    x = torch.randn(1024, 512, requires_grad=True)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=4096)
    compiled = torch.compile(wide_and_narrow(), backend=fp8pass.fp8_backend(""))
    compiled(x), compiled(torch.randn(3, 512, requires_grad=True))
    assert graphs.count == 1 and graphs.forward["_scaled_mm"] == 2


@pytest.mark.parametrize("as_json", [False, True])
def test_a_plan_repeats_its_decisions_on_another_card(graphs, monkeypatch, as_json):
    with monkeypatch.context() as patch:
        patch.setattr(cards, "rates_of", lambda device: SLOW)
        plan = run(wide_and_narrow(), fp8pass.fp8_backend("", exclude="middling", recipe="rowwise"), 1024)
    backend = fp8pass.fp8_backend(plan=plan.to_json() if as_json else plan)
    assert run(wide_and_narrow(), backend, 2, dynamic=False).converted == []
    report = run(wide_and_narrow(), backend, 1024, dynamic=False)
    assert report.converted == plan.converted == ["wide"]
    assert {decision.recipe.name for decision in report.decisions if decision.converted} == {"rowwise"}
    assert "plan" in report.skipped["narrow"] and "plan" in report.skipped["middling"]


def test_a_block_pays_its_share_of_the_step(graphs, slow_card, monkeypatch):
    shares = []
    monkeypatch.setattr(linears, "keeps_gpu_busy", lambda card, works, share: shares.append(share) or 1)
    model = Module(lambda m, x: [x := block(x) for block in m.blocks][-1], blocks=Net(8, width=256).blocks)
    fp8pass.compile_(model, regional=True, options={"triton.cudagraphs": False})
    model(torch.randn(4, 256, requires_grad=True))
    assert shares == [pytest.approx(1 / 8, rel=0.05)]
    fp8pass.compile_(model, regional=True)  # blocks that can be replayed launch FP8 as quickly as bf16
    model(torch.randn(4, 256, requires_grad=True))
    assert len(shares) == 1


def test_experts_keep_the_gpu_busy_for_the_attention_beside_them():
    attention = [training(2048, 4096, 512, 512), training(4096, 2048)]
    experts = training(2048, 1536, 2048)._replace(experts=128, chosen=8)
    together, alone = (linears.keeps_gpu_busy(H100, works, 1 / 48) for works in ([*attention, experts], attention))
    assert together < 2048 and alone > 4096


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_host_is_judged_over_routed_experts_and_dense_layers_together(graphs, slow_card, monkeypatch, dynamic):
    asked = []
    monkeypatch.setattr(linears, "keeps_gpu_busy", lambda card, works, share: asked.append(works) or 1 << 16)
    model = Module(lambda m, x, *routing: m.dense(m.experts(x, *routing)), dense=nn.Linear(512, 512))
    model.experts = Routed(width=512, hidden=512)
    backend = fp8pass.fp8_backend(filter="")
    torch.compile(model.bfloat16(), backend=backend, dynamic=dynamic)(*routed_batch(6, width=512))
    assert [[work.chosen for work in works] for works in asked] == [[2, None]]
    thresholds = {decision.name: decision.min_tokens for decision in backend.report().decisions}
    assert thresholds == {"experts.gate_up": 2 << 16, "experts.down": 2 << 16, "dense": 1 << 16}


def forwards_in_every_mode(model, x):
    """With gradients, without them, and as the frozen reference model of DPO."""
    backend = fp8pass.fp8_backend("")
    compiled = torch.compile(model, backend=backend, dynamic=False)
    outputs = [compiled(x).detach()]
    with torch.no_grad():
        outputs.append(compiled(x))
        outputs.append(
            torch.compile(model.eval().requires_grad_(False), backend=fp8pass.fp8_backend(""), dynamic=True)(x)
        )
    model.requires_grad_()
    torch.compiler.reset()
    return outputs, backend.report()


def test_one_batch_gets_one_precision_on_both_sides_of_the_threshold(graphs, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(cards, "rates_of", lambda device: SLOW)
    width, dtype = (512, torch.float32) if device == "cpu" else (4096, torch.bfloat16)
    model = nn.Sequential(nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)).to(device, dtype)
    threshold = run_at(model, 2).decisions[0].min_tokens
    for tokens in (threshold - 1, threshold):
        x = torch.randn(tokens, width, device=device, dtype=dtype)
        (trained, *others), report = forwards_in_every_mode(model, x)
        assert {(d.converted, d.min_tokens) for d in report.decisions} == {(tokens == threshold, threshold)}
        assert {d.training for d in report.decisions} == {True, False}
        assert (error(trained, model(x)) > 0.02) == (tokens == threshold)
        assert all(error(other, trained) < 0.004 for other in others)


def run_at(model, tokens):
    backend, weight = fp8pass.fp8_backend(""), model[0].weight
    torch.compile(model, backend=backend)(weight.new_zeros(tokens, weight.shape[1]))
    torch.compiler.reset()
    return backend.report()


def test_a_layer_keeps_its_threshold_when_the_model_is_cut_into_other_graphs(graphs, slow_card, monkeypatch):
    monkeypatch.setattr(linears, "keeps_gpu_busy", lambda card, works, share: 3000 // len(works))

    def forward(m, x):
        x = m.a(x)
        if torch.is_grad_enabled():  # as DDP cuts only the graphs that have a backward
            torch._dynamo.graph_break()
        return m.b(x)

    model = Module(forward, a=nn.Linear(512, 512), b=nn.Linear(512, 512))
    backend = fp8pass.fp8_backend("", model=model)
    with torch.no_grad():
        run(model, backend, 2000)
    decisions = run(model, backend, 2000).decisions
    assert [(d.converted, d.min_tokens) for d in decisions] == [(True, 1500)] * 4


def test_each_verdict_is_logged(graphs, slow_card):
    with unittest.TestCase().assertLogs("fp8pass", "DEBUG") as logs:
        run(wide_and_narrow(), fp8pass.fp8_backend(""), 1024)
    lines = [record.getMessage() for record in logs.records]
    assert "wide (1024 x 512 x 512): rowwise_fp8_wgrad" in lines
    assert any(line.startswith("narrow (1024 x 384 x 16): FP8 is predicted to lose") for line in lines)


@pytest.mark.gpu
def test_the_real_card_converts_a_wide_block_and_spares_a_small_one():
    for width, tokens, expected in ((4096, 8192, block_layers(0)), (256, 64, [])):
        model, backend = Net(1, width=width).cuda().bfloat16(), fp8pass.fp8_backend("blocks")
        x = torch.randn(tokens, width, device="cuda", dtype=torch.bfloat16)
        got = results(model, x, call=torch.compile(model, backend=backend, dynamic=False))
        assert backend.report().converted == expected
        if expected:
            assert_fp8(got, results(model, x), layers=expected)
