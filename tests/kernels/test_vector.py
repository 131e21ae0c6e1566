import pytest
import torch

from fp8pass.formats import INT4, Cast
from fp8pass.kernels.matmul import packed
from tests.harness import error
from tests.kernels.cases import BF16, F32, WEIGHT_CASTS, stored_weight

GROUPS = WEIGHT_CASTS["int4 groups"]


def assert_matches(weights, x, biases=(None, None, None), tolerance=1e-5):
    (weight, bias), *extra_weights = zip(weights, biases, strict=False)
    arguments = (weight, x, None, bias, [], F32, 1, 1)
    got = packed.packed_matmul(*arguments, extra_weights=extra_weights)
    want = packed.packed_matmul_reference(*arguments, extra_weights=extra_weights)
    peak = want.abs().max()
    assert got.shape == want.shape and error(got / peak, want / peak) < tolerance


@pytest.mark.parametrize(
    ("cast", "width"),
    [(GROUPS, 32), (GROUPS, 8224), (Cast(INT4, (1, 128)), 2112), (WEIGHT_CASTS["int4 rows"], 1024)],
    ids=["one strip", "several steps", "a short last group", "whole rows"],
)
def test_one_token_matches_the_reference(kernel_device, cast, width):
    x, bias = torch.randn(1, width, device=kernel_device).half(), torch.randn(19, device=kernel_device)
    assert_matches([stored_weight(cast, 19, width, kernel_device)], x, [bias])


@pytest.mark.parametrize(("dtype", "stored"), [(BF16, BF16), (torch.float16, torch.float16), (BF16, F32)])
def test_weights_side_by_side_keep_their_own_factors_and_biases(kernel_device, dtype, stored):
    if kernel_device == "cpu" and stored == BF16:
        dtype = F32  # the interpreter cannot compute in bf16
    sizes, x = (64, 64, 5), torch.randn(1, 4096, device=kernel_device).to(dtype)
    weights = [stored_weight(GROUPS, n, 4096, kernel_device) for n in sizes]
    weights = [w._replace(factors=torch.randn(4096, device=kernel_device).exp().to(stored)) for w in weights]
    biases = [torch.randn(n).to(x) * 30 for n in sizes]
    assert_matches(weights, x, biases, 4e-3 if dtype == stored == BF16 else 1e-5)


@pytest.mark.parametrize("size", [1e-16, 1e13])
def test_tiny_and_huge_inputs_keep_their_precision(kernel_device, size):
    assert_matches([stored_weight(GROUPS, 8, 256, kernel_device)], torch.randn(1, 256, device=kernel_device) * size)


def test_a_weight_that_starts_on_an_odd_byte_takes_the_other_kernel(kernel_device, monkeypatch):
    monkeypatch.delattr(packed, "launch_vector")
    weight = stored_weight(GROUPS, 8, 256, kernel_device)
    data = torch.cat([weight.data.new_zeros(1), weight.data.flatten()])[1:].view_as(weight.data)
    assert_matches([weight._replace(data=data)], torch.randn(1, 256, device=kernel_device), tolerance=2e-3)
