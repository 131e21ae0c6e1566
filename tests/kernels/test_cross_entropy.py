"""The two kernels of the head against their references."""

import functools
import math
import os

import pytest
import torch

from fp8pass.kernels import cross_entropy as kernels
from fp8pass.kernels.cross_entropy import ENTROPY, GRADIENT_DTYPE, IS_TOP1, LOSS, SCALE, STATISTICS, Loss

CASES = {
    "plain": (37, 304, Loss(304), torch.bfloat16),
    "one token of an odd vocabulary": (1, 101, Loss(101), torch.float32),
    "padded vocabulary, several passes": (5, 9008, Loss(9001, ignore_index=0), torch.float16),
    "smoothed": (70, 130, Loss(130, label_smoothing=0.1), torch.bfloat16),
    "scaled, capped and smoothed": (19, 77, Loss(77, -1, 0.2, 0.5, 3.0), torch.bfloat16),
}


@pytest.fixture(autouse=True)
def words_without_assembly(monkeypatch):
    if os.environ.get("TRITON_INTERPRET") == "1":
        import triton.language as tl

        def word_of(*values):
            first, second, third, fourth = (v.to(tl.float8e5).to(tl.uint8, bitcast=True).to(tl.uint32) for v in values)
            return first | second << 8 | third << 16 | fourth << 24

        monkeypatch.setattr(kernels, "word_of", word_of)


def run(statistics_of, cast, logits, target, loss, layouts=(True, True)):
    rows, classes = len(logits), loss.classes
    statistics = logits.new_empty((rows, STATISTICS), dtype=torch.float32)
    statistics_of(logits, target, statistics, loss)
    by_token = logits.new_ones((rows, classes + -classes % 16)).to(GRADIENT_DTYPE)
    wider = logits.new_ones((classes, 32 + rows + -rows % 16)).to(GRADIENT_DTYPE)
    cast(logits, target, statistics, by_token if layouts[0] else None, wider[:, 16:-16] if layouts[1] else None, loss)
    return statistics, by_token.float(), wider.float()


def both(*args):
    got = run(kernels.softmax_statistics, kernels.cast_softmax, *args)
    return got, run(kernels.softmax_statistics_reference, kernels.cast_softmax_reference, *args)


def with_metrics(*args):
    functions = (kernels.softmax_statistics, kernels.softmax_statistics_reference)
    return [run(functools.partial(function, metrics=True), lambda *_: None, *args)[0] for function in functions]


def assert_same_gradient(got, want):
    """The kernel's exp differs in its last bits, which moves a rare value to the next FP8 one."""
    torch.testing.assert_close(got, want, rtol=0.26, atol=1e-2)
    assert (got != want).float().mean() < 0.01


@pytest.mark.parametrize("case", CASES)
def test_the_kernels_match_their_references(kernel_device, case):
    rows, width, loss, dtype = CASES[case]
    logits = (4 * torch.randn(rows, width + 3, device=kernel_device)).to(dtype)[:, :width]
    target = torch.randint(1, loss.classes, (rows,), device=kernel_device)
    target[1::3] = loss.ignore_index
    got, want = both(logits, target, loss)
    torch.testing.assert_close(got[0], want[0], rtol=2e-4, atol=1e-6)
    assert_same_gradient(got[1], want[1])
    assert_same_gradient(got[2], want[2])


@pytest.mark.parametrize("case", CASES)
def test_the_metrics_match_their_references(kernel_device, case):
    rows, width, loss, dtype = CASES[case]
    logits = (4 * torch.randn(rows, width, device=kernel_device)).to(dtype)
    target = torch.randint(1, loss.classes, (rows,), device=kernel_device)
    target[::2], target[1::3] = logits[::2, : loss.classes].argmax(1), loss.ignore_index
    got, want = with_metrics(logits, target, loss)
    torch.testing.assert_close(got[:, :ENTROPY], want[:, :ENTROPY], rtol=2e-4, atol=1e-5)
    torch.testing.assert_close(got[:, ENTROPY:], want[:, ENTROPY:], rtol=2e-4, atol=1e-4)
    assert want[0, ENTROPY] > 0 and want[0, IS_TOP1] == 1


def test_a_tie_goes_to_the_first_class_and_a_masked_class_adds_no_entropy(kernel_device):
    logits = torch.tensor([[0, 2, -math.inf, 2]] * 3, device=kernel_device)
    got, want = with_metrics(logits, torch.tensor([0, 1, 3], device=kernel_device), Loss(4))
    assert got[:, IS_TOP1].tolist() == [0, 1, 0]
    torch.testing.assert_close(got[:, ENTROPY], want[:, ENTROPY])


@pytest.mark.parametrize("layouts", [(True, False), (False, True)])
def test_one_layout_is_written_alone(kernel_device, layouts):
    logits, target = torch.randn(20, 40, device=kernel_device), torch.arange(20, device=kernel_device)
    got, want = both(logits, target, Loss(40), layouts)
    assert_same_gradient(got[1], want[1])
    assert_same_gradient(got[2], want[2])


def test_masked_classes_are_zero_and_broken_logits_are_nan(kernel_device):
    logits, target = torch.randn(6, 50, device=kernel_device), torch.zeros(6, dtype=torch.long, device=kernel_device)
    logits[0, 10:], logits[1, 1:] = -math.inf, -math.inf
    logits[2, 7], logits[3, 7], logits[4, 0], logits[5, 7], target[5] = math.nan, math.inf, math.nan, math.nan, -100
    for statistics, by_token, _ in both(logits, target, Loss(50)):
        plain = torch.nn.functional.cross_entropy(logits, target, reduction="none")
        torch.testing.assert_close(statistics[:, LOSS], plain, equal_nan=True)
        assert statistics[:, SCALE].isnan().tolist() == [False, False, True, True, True, False]
        assert by_token[0, 1:10].all() and not by_token[0, 10:].any() and not by_token[[1, 5]].any()
