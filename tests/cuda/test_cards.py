"""Cards other than the one that the tests run on."""

import types

import pytest
import torch
from torch import nn

import fp8pass
from fp8pass._torch import torch_release
from fp8pass.cost.cards import CARDS, named_gpu, rates_of
from fp8pass.ops import support
from fp8pass.recipes import RECIPES
from tests.harness import Net, assert_close, assert_fp8, calls, compile_and_run, error, fp8_warnings, op_name, results


def driver_says(monkeypatch, name, capability, processors):
    found = types.SimpleNamespace(name=name, major=capability[0], minor=capability[1], multi_processor_count=processors)
    found.memory_clock_rate, found.memory_bus_width = 2_000_000, 4096
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)
    return support.describe.__wrapped__(torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("name", "capability", "processors", "peak"),
    [
        ("NVIDIA H100 PCIe", (9, 0), 114, 756),
        ("NVIDIA H20-3e", (9, 0), 78, 148),
        ("NVIDIA L40", (8, 9), 142, 181),
        ("NVIDIA L40S", (8, 9), 142, 362),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", (12, 0), 188, 504),
        ("NVIDIA H100 80GB HBM3 MIG 1g.20gb", (9, 0), 26, 989 * 26 / 132),
        # These are not listed.
        ("NVIDIA A800-SXM4-40GB", (8, 0), 108, 312),
        ("NVIDIA GeForce RTX 4080", (8, 9), 76, 97.5),
        ("NVIDIA RTX A6000", (8, 6), 84, 155),
        ("NVIDIA H800", (9, 0), 132, 989),
    ],
)
def test_a_cards_rate_follows_its_own_peak(monkeypatch, name, capability, processors, peak):
    rates = rates_of(driver_says(monkeypatch, name, capability, processors))
    assert 0.7 < rates.flops / (peak * 1e12) < 0.9 and not rates.measured


def test_only_the_benchmarked_cards_count_as_measured():
    assert [name for name in CARDS if rates_of(named_gpu(name)).measured] == ["H100", "H200"]
    assert rates_of(named_gpu("H100")).flops == pytest.approx(779e12, rel=1e-3)


def test_rocm_is_declined_with_a_reason(monkeypatch, graphs):
    with monkeypatch.context() as patch:
        patch.setattr(torch.version, "hip", "7.0")
        card = driver_says(patch, "AMD Instinct MI300X", (9, 4), 304)
    real = [recipe for recipe in RECIPES.values() if not any(step.simulated for step in recipe.steps)]
    assert real and all("MI300X runs under ROCm" in card.why_not(recipe) for recipe in real)
    assert "ROCm" in card.why_no_grouped_matmul and rates_of(card) is None

    monkeypatch.setattr(support, "describe", lambda device: card)
    model, x = Net(), torch.randn(8, 32)
    want = results(model, x)
    with fp8_warnings() as messages:
        report = compile_and_run(model, x)[2]
    assert not report.converted and "ROCm" in report.skipped["head"] and len(messages) == 1
    assert_close(results(fp8pass.convert_linears_to_fp8(model, filter="", multi_kernel=False), x), want, 1e-6)


@pytest.mark.parametrize("card", ["RTX 4090", "H100"])
def test_ada_gets_no_row_scales_from_a_torch_whose_kernel_ignores_the_stream(fake_cuda, card):
    fake_cuda.card, fake_cuda.build = card, False
    got, want, _ = compile_and_run(nn.Linear(64, 64).bfloat16(), torch.randn(48, 64, dtype=torch.bfloat16))
    assert_fp8(got, want, 0.07)
    matmuls = [node for gm in fake_cuda.modules for node in calls(gm) if op_name(node) == "_scaled_mm"]
    by_rows = [node for node in matmuls if node.args[2].meta["val"].numel() > 1]
    assert len(matmuls) == 3 and bool(by_rows) == (card == "H100" or torch_release() >= (2, 12))


@pytest.mark.gpu
def test_row_scales_applied_after_the_matmul_give_the_same_results_on_any_stream(monkeypatch):
    layer = fp8pass.convert_linears_to_fp8(nn.Linear(512, 512).cuda().bfloat16(), filter="", multi_kernel=False)
    x = torch.randn(512, 512, device="cuda", dtype=torch.bfloat16)
    want = results(layer, x)
    monkeypatch.setitem(vars(support.describe(x.device)), "matmul_takes_row_scales", False)
    assert support.probe_rowwise_matmul.__wrapped__(x.device, torch.bfloat16) is None
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        got = results(layer, x)
        assert all(error(got[name], want[name]) < 0.006 for name in want)
