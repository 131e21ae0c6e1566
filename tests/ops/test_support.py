import pytest
import torch

import fp8pass
from fp8pass.ops import support
from tests.harness import ONE_MATMUL, Net, assert_close, compile_and_run, error, fp8_warnings, results
from tests.ops.test_linear import operands, run

CUDA = torch.device("cuda", 0)


@pytest.fixture
def card(monkeypatch):
    """Makes every device answer as a GPU of the given capability whose probe has the given outcome."""

    def install(capability, failure=None):
        device = support.Device("NVIDIA Mock", "cuda", capability, 100, 1e12, CUDA)
        monkeypatch.setattr(support, "probe_rowwise_matmul", lambda device, dtype: failure)
        monkeypatch.setattr(support, "describe", lambda _: device)
        return device.why_no_fp8

    return install


@pytest.mark.parametrize("capability", [(8, 9), (9, 0), (12, 0)])
def test_ada_and_newer_are_supported(card, capability):
    assert card(capability) is None


@pytest.mark.parametrize(
    ("capability", "failure", "cause"),
    [
        ((8, 0), None, "capability 8.0"),
        ((8, 6), None, "capability 8.6"),
        ((12, 0), "no kernel image", "no kernel image"),
    ],
)
def test_other_cards_keep_the_models_precision_with_one_warning(graphs, card, capability, failure, cause):
    card(capability, failure)
    with fp8_warnings() as messages:
        got, want, report = compile_and_run(Net(), torch.randn(8, 32), filter="blocks")
    assert len(messages) == 1 and "NVIDIA Mock" in messages[0] and cause in messages[0]
    assert not report.converted and cause in report.skipped["blocks.0.a"]
    assert not any("fp8pass" in op for op in graphs.after)
    assert_close(got, want, 1e-5)


def test_converted_modules_fall_back_too(card):
    card((8, 0))
    model, x = Net(), torch.randn(8, 32)
    want = results(model, x)
    assert_close(results(fp8pass.convert_linears_to_fp8(model, "rowwise", "", multi_kernel=False), x), want, 1e-6)


def test_the_probe_reports_a_matmul_that_raises_or_lies(monkeypatch):
    def refuse(*args):
        raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED\nat some line")

    monkeypatch.setattr(support, "scaled_mm", refuse)
    assert (
        support.probe_rowwise_matmul.__wrapped__(torch.device("cpu"), torch.bfloat16) == "CUBLAS_STATUS_NOT_SUPPORTED"
    )
    monkeypatch.setattr(support, "scaled_mm", lambda *args: torch.zeros(32, 32))
    assert support.probe_rowwise_matmul.__wrapped__(torch.device("cpu"), torch.bfloat16) == "it returns wrong values"


@pytest.mark.gpu
def test_a_build_without_fp32_output_goes_through_bf16(monkeypatch):
    monkeypatch.setattr(
        support, "probe_rowwise_matmul", lambda device, dtype: None if dtype == torch.bfloat16 else "unsupported"
    )
    x, weight, _, grad = operands("cuda", dtype=torch.float32)
    y = run(x, weight, None, grad)[0]
    assert y.dtype == torch.float32 and torch.equal(y, y.bfloat16().float())
    assert error(y, x @ weight.t()) < ONE_MATMUL
