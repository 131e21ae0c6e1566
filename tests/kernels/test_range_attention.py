import pytest
import torch

from fp8pass.kernels.range_attention import ranges
from fp8pass.kernels.range_attention.backward import backward
from fp8pass.kernels.range_attention.forward import forward
from fp8pass.kernels.range_attention.reference import backward_reference, forward_reference
from fp8pass.kernels.range_attention.tiles import Tile, Tiles, choose_tiles

SMALL = Tiles(Tile(32, 16, 4, 2), Tile(32, 16, 4, 2), Tile(32, 16, 4, 2))


def bounds(pattern, length):
    """Each query's first key and one past its last."""
    i = torch.arange(length)
    start = torch.where(i < length // 4, 0, length // 4)
    return {
        "packed": (start, torch.where(i < length - 5, i + 1, 0)),
        "window": (i - length // 2, i + 1),
        "bidirectional": (i * 0, i * 0 + length - 3),
        "random": torch.randint(-2, length + 3, (2, length)),
        "one gap": (i * 0, torch.where(i == length // 2, 0, length)),
        "empty": (i, i),
    }[pattern]


def table(patterns, length, device):
    first, end = (torch.stack(side) for side in zip(*(bounds(name, length) for name in patterns), strict=True))
    return ranges.make_ranges_reference(first, end).to(device)


def operands(batch, length, heads, sizes, device):
    """Return q, k, v and the result's gradient. The interpreter cannot multiply bf16."""
    shapes = [(heads[0], sizes[0]), (heads[1], sizes[0]), (heads[1], sizes[1]), (heads[0], sizes[1])]
    q, k, v, grad = (torch.randn(batch, length, *shape, device=device).half() for shape in shapes)
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), grad


def tiles_for(device, sizes, dropout=0.0):
    return SMALL if device == "cpu" else choose_tiles(torch.cuda.get_device_capability(), max(sizes), dropout)


def assert_close(got, want):
    for a, b in zip(got, want, strict=True):
        torch.testing.assert_close(a.float(), b.float(), rtol=0.01, atol=0.01)


def check(q, k, v, grad, spans, tiles):
    settings = (spans, None, q.shape[3] ** -0.5, 0.0)
    results = forward(q, k, v, *settings, tiles)
    assert_close(results, forward_reference(q, k, v, *settings))
    arguments = (grad, q, k, v, *results, *settings)
    assert_close(backward(*arguments, tiles), backward_reference(*arguments))


@pytest.mark.parametrize(
    ("patterns", "heads", "sizes"),
    [
        (["packed", "empty"], (4, 2), (128, 128)),
        (["window"], (3, 1), (80, 24)),
        (["bidirectional", "random", "one gap"], (1, 1), (64, 64)),
        (["random", "one gap"], (3, 1), (16, 16)),
        (["window"], (2, 1), (256, 256)),
    ],
)
def test_attention_matches_its_reference(kernel_device, patterns, heads, sizes):
    length, tiles = 53 if kernel_device == "cpu" else 531, tiles_for(kernel_device, sizes)
    if sizes[0] == 256:
        tiles = tiles._replace(keys=tiles.keys._replace(split=True))
    check(*operands(len(patterns), length, heads, sizes, kernel_device), table(patterns, length, kernel_device), tiles)


def test_any_strides_are_read(kernel_device):
    q, k, v, grad = operands(2, 21, (4, 2), (16, 16), kernel_device)
    spans = table(["window"], 21, kernel_device).expand(2, -1, -1)
    q, k, v, grad = q.contiguous(), k.mT.contiguous().mT, v[:1].expand_as(v), grad[..., :1].expand_as(grad)
    check(q, k, v, grad, spans, tiles_for(kernel_device, [16]))


def test_every_kernel_drops_the_same_weights(kernel_device):
    q, k, _, grad = operands(1, 64, (4, 2), (64, 64), kernel_device)
    v = torch.eye(64, device=kernel_device).half().repeat(1, 2, 1, 1)  # so the result is the weights
    spans, tiles = table(["window"], 64, kernel_device), tiles_for(kernel_device, [64], 0.25)
    settings = (spans, torch.tensor([7], device=kernel_device), 0.1, 0.25, tiles)
    out, log_sum = forward(q, k, v, *settings)
    allowed, kept = ranges.allowed_keys(spans[:, 0], spans[:, 1]), out.transpose(1, 2) != 0
    assert abs(kept.sum() / (4 * allowed.sum()) - 0.75) < 0.03
    assert len(kept[0].flatten(1).unique(dim=0)) == 4

    leaves = [x.float().requires_grad_() for x in (q, k, v)]
    keys, values = (x.repeat_interleave(2, 1) for x in leaves[1:])
    weights = (leaves[0] @ keys.mT * 0.1).masked_fill(~allowed, -torch.inf).softmax(3)
    want = ((weights * kept / 0.75) @ values).transpose(1, 2)
    got = backward(grad, q, k, v, out, log_sum, *settings)
    assert_close([out, *(x.transpose(1, 2) for x in got)], [want, *torch.autograd.grad(want, leaves, grad.float())])


@pytest.mark.parametrize("pattern", ["packed", "random", "one gap"])
def test_the_table_matches_its_reference(kernel_device, pattern):
    length = 520 if pattern == "random" else 21
    first, end = (x.to(kernel_device).expand(1 if pattern == "random" else 2, -1) for x in bounds(pattern, length))
    assert torch.equal(ranges.make_ranges(first, end), ranges.make_ranges_reference(first, end))


def test_the_spans_of_a_mask_are_found(kernel_device):
    mask = torch.rand(2, 1, 11, 600, device=kernel_device) < 0.003
    mask[0, 0, 0], mask[0, 0, 1] = False, torch.isin(torch.arange(600), torch.tensor([3, 9, 550]))
    assert [x[0, :2].tolist() for x in ranges.mask_spans(mask)] == [[0, 3], [0, 551], [0, 3]]
    for view in (mask, mask[:, :, 1:2].expand_as(mask), mask[..., :20].mT):
        assert torch.equal(torch.stack(ranges.mask_spans(view)), torch.stack(ranges.mask_spans_reference(view)))
