import pytest
import torch

from fp8pass.kernels.attention import casts, portable
from fp8pass.kernels.attention.forward import attention
from fp8pass.kernels.attention.steps import attention_reference
from tests.kernels.attention_cases import RAGGED, Case, exact, run, worst_row

THREE_TILES = Case(1, 1, 1, 40, 300, 64, False)


@pytest.fixture(params=["portable", pytest.param("hopper", marks=pytest.mark.gpu)])
def attend(request, kernel_device):
    kernel = portable.launch
    if request.param == "hopper":
        if kernel_device != "cuda" or torch.cuda.get_device_capability()[0] != 9:
            pytest.skip("needs compute capability 9")
        from fp8pass.kernels.attention.hopper import launch as kernel
    return lambda *inputs, **options: run(attention, *inputs, kernel=kernel, **options)


@pytest.mark.parametrize("case", RAGGED[:2], ids=str)
def test_the_casts_match_their_reference(case, kernel_device):
    inputs = case.inputs(kernel_device)
    got, want = casts.cast_tiles(*inputs), casts.cast_tiles_reference(*inputs)
    assert torch.equal(got.values.view(torch.uint8), want.values.view(torch.uint8))
    torch.testing.assert_close((got.scales, got.smoothing), (want.scales, want.smoothing))
    steps = (got.keys.int() - want.keys.int()).abs()  # the mean is summed in another order, which can move a tie
    assert steps.max() <= 1 and steps.float().mean() < 1e-3


@pytest.mark.parametrize("case", RAGGED, ids=str)
def test_the_kernel_matches_its_reference(case, attend, kernel_device):
    inputs = (*case.inputs(kernel_device), case.causal)
    got = attend(*inputs)
    assert worst_row(got, run(attention_reference, *inputs)) < 0.02
    assert worst_row(got, exact(*inputs)) < 0.1


@pytest.mark.parametrize("scale", [0.0, -0.1])
def test_padding_gets_no_weight_whatever_the_scale(scale, attend, kernel_device):
    q, k, v = THREE_TILES.inputs(kernel_device)
    want = (q.float() @ k.float().mT * scale).softmax(3) @ v.float()
    assert worst_row(attend(q, k, v, False, scale=scale), want) < 0.05


@pytest.mark.parametrize("factors", [(1e30, 0, 1), (0, 1e-30, 0), (1e-9, 1e9, 1e-9)], ids=str)
def test_tiles_of_very_different_sizes_neither_overflow_nor_vanish(factors, attend, kernel_device):
    q, k, v = THREE_TILES.inputs(kernel_device)
    for tile, factor in zip(v.split(casts.TILE, 2), factors, strict=True):
        tile *= factor
    assert worst_row(attend(q, k, v, False) / max(factors), exact(q, k, v, False) / max(factors)) < 0.1


def test_tiles_far_below_a_sink_keep_their_weight(attend, kernel_device):
    """Relative to the sink, every other probability is below e4m3's range. The result comes from them alone."""
    q, k, v = THREE_TILES.inputs(kernel_device)
    q[..., 0], k[..., 0], v[:, :, : casts.TILE] = 12, 0, 0
    k[:, :, 0, 0] = 16
    got, want = attend(q, k, v, False).float(), exact(q, k, v, False)
    sizes = [x.norm(dim=3, keepdim=True) for x in (got, want)]  # rounding the sink's logit of 24 scales a whole row
    assert worst_row(got / sizes[0], want / sizes[1]) < 0.05 and (sizes[0] / sizes[1]).log().abs().max() < 1


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("operand", range(3))
def test_a_value_that_is_not_finite_reaches_the_result(operand, value, attend, kernel_device):
    inputs = THREE_TILES.inputs(kernel_device)
    inputs[operand][0, 0, 2, 3] = value
    for result in (attend(*inputs, False), run(attention_reference, *inputs, False)):
        assert not result[0, 0, 2].isfinite().all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
def test_one_bad_query_leaves_the_others_alone(value, attend, kernel_device):
    q, k, v = THREE_TILES.inputs(kernel_device)
    want = exact(q, k, v, False)[:, :, 1:]
    q[0, 0, 0, 3] = value
    for result in (attend(q, k, v, False), run(attention_reference, q, k, v, False)):
        assert worst_row(result[:, :, 1:], want) < 0.1


def test_a_key_that_is_not_finite_leaves_the_causal_results_of_earlier_tiles_alone(attend, kernel_device):
    q, k, v = Case(1, 1, 1, 256, 256, 64, True).inputs(kernel_device)
    want = exact(q, k, v, True)[:, :, : casts.TILE]
    k[0, 0, 201, 3] = torch.nan  # one of the sampled keys
    assert worst_row(attend(q, k, v, True)[:, :, : casts.TILE], want) < 0.1


@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize(
    ("tokens", "factor"), [([0], 100), ([101, 127], 100), ([3, 140, 290], 30), ([199], 1000)], ids=str
)
def test_large_keys_leave_the_other_keys_their_precision(tokens, factor, width, attend, kernel_device):
    """Where a large key competes for a query, the query's own rounding decides, so those few rows are left out."""
    q, k, v = Case(1, 1, 1, 300, 300, width, True).inputs(kernel_device)
    k[:, :, tokens] *= factor
    logits = (q.float() @ k.float().mT * width**-0.5)[0, 0, :, tokens]
    hidden = torch.tensor(tokens, device=kernel_device) > torch.arange(300, device=kernel_device)[:, None]
    rows = (hidden | (logits < -0.2 * factor)).all(1)
    assert rows.sum() > 40
    want = exact(q, k, v, True)
    for result in (attend(q, k, v, True), run(attention_reference, q, k, v, True)):
        assert worst_row(result[:, :, rows], want[:, :, rows]) < 0.1
        assert (result - want).norm() < 0.1 * want.norm()


def test_only_a_tile_with_an_outlier_takes_the_slower_path(kernel_device):
    q, k, v = Case(1, 1, 1, 40, 1000, 64, False).inputs(kernel_device)
    k[0, 0, 300] *= 100
    got, want = casts.cast_tiles(q, k, v).scales, casts.cast_tiles_reference(q, k, v).scales
    assert (got[:, 0] < 0).tolist() == [tile == 2 for tile in range(8)]
    torch.testing.assert_close(got[:, :2], want[:, :2])
    assert (got[:, 2:] - want[:, 2:]).abs().max() <= 1 and got.max() == casts.LARGEST_MULTIPLE
