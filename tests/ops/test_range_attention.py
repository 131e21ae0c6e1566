import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fp8pass.ops.range_attention import RANGE_ATTENTION, make_ranges, mask_spans, why_unsupported
from fp8pass.ops.take_rows import take_rows


def inputs(batch, length, device):
    shapes = [(batch, length, 4, 32), (batch, length, 2, 32), (batch, length, 2, 16)]
    q, k, v = (torch.randn(shape, device=device).bfloat16().transpose(1, 2).requires_grad_() for shape in shapes)
    first, end = torch.randint(0, length + 1, (2, batch, length), device=device)
    keys = torch.arange(length, device=device)
    return q, k, v, make_ranges(first, end), ((first[..., None] <= keys) & (keys < end[..., None]))[:, None]


def assert_matches_sdpa(attend, q, k, v, ranges, mask, scale=0.2):
    got = attend(q, k, v, ranges)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        want = F.scaled_dot_product_attention(q.float() * scale, k.float(), v.float(), mask, scale=1, enable_gqa=True)
    grad = torch.randn_like(got)
    assert got.transpose(1, 2).is_contiguous()
    results = [(out, *torch.autograd.grad(out, (q, k, v), grad.to(out.dtype))) for out in (got, want)]
    for a, b in zip(*results, strict=True):
        assert (a.float() - b).norm() <= 0.01 * b.norm()


@pytest.mark.parametrize("scale", [0.2, -0.2, 0.0])
def test_it_matches_sdpa_with_the_same_mask(device, scale):
    assert_matches_sdpa(lambda *args: RANGE_ATTENTION(*args, scale, 0.0), *inputs(2, 37, device), scale)


def test_one_compiled_graph_serves_every_size(device):
    attend = torch.compile(lambda *args: checkpoint(RANGE_ATTENTION, *args, 0.2, 0.0, use_reentrant=False))
    first = inputs(3, 37, device)
    for x in first[:4]:
        torch._dynamo.mark_dynamic(x, [0, 2])
    assert_matches_sdpa(attend, *first)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_matches_sdpa(attend, *inputs(2, 256, device))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_checkpoint_recomputes_the_same_dropout(device, compiled):
    def attend(*args):
        return checkpoint(RANGE_ATTENTION, *args, 0.2, 0.5, use_reentrant=False)

    attend = torch.compile(attend, backend="inductor" if device == "cuda" else "aot_eager") if compiled else attend
    q, k, v, ranges, _ = inputs(2, 37, device)
    out = attend(q, k, v, ranges)
    (grad,) = torch.autograd.grad(out, v, out.detach())
    # The result is linear in v, so these agree only if both passes drop the same weights.
    torch.testing.assert_close((grad.float() * v).sum(), out.float().square().sum(), rtol=0.01, atol=0)
    assert not torch.equal(out, attend(q, k, v, ranges))


def test_inductor_launches_the_kernels_itself(fake_cuda):
    q, k, v, ranges, _ = inputs(3, 37, "cpu")
    for x in (q, k, v, ranges):
        torch._dynamo.mark_dynamic(x, [0, 2])
    attend = torch.compile(lambda *args: RANGE_ATTENTION(*args, 0.2, 0.0), backend=fake_cuda.inductor)
    attend(q, k, v, ranges).sum().backward()
    assert fake_cuda.launches("forward") == {"range_forward": 1}
    assert fake_cuda.launches("backward") == {"range_queries": 1, "range_order": 1, "range_keys": 1}
    with torch.compiler.set_stance("fail_on_recompile"):
        attend(*inputs(2, 256, "cpu")[:4])


@pytest.mark.gpu
def test_a_cuda_graph_draws_new_dropout_at_each_replay():
    q, k, v, ranges = (x.detach() for x in inputs(1, 128, "cuda")[:4])
    RANGE_ATTENTION(q, k, v, ranges, 0.2, 0.5)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = RANGE_ATTENTION(q, k, v, ranges, 0.2, 0.5)
    graph.replay()
    before = out.clone()
    graph.replay()
    assert not torch.equal(before, out)


def test_bad_operands_are_named():
    q, k, v, ranges, mask = inputs(2, 8, "cpu")
    assert why_unsupported(q, k, v) is None
    assert "length" in why_unsupported(q[:, :, :1], k, v) and "dtype" in why_unsupported(q.float(), k, v)
    with pytest.raises(ValueError, match="make_ranges"):
        RANGE_ATTENTION(q, k, v, ranges[:1], 0.2, 0.0)
    with pytest.raises(ValueError, match="boolean"):
        mask_spans(mask.float())


def test_rows_are_taken_at_every_height(device):
    for height, index in ((5, [4, -1, 0]), (9, [8, 8, -3, 1, 2]), (0, [-1]), (3, [])):
        x = torch.randn(height, 4200, device=device).bfloat16()
        got = take_rows(x, torch.tensor(index, dtype=torch.int32, device=device))
        assert got.tolist() == [x[i].tolist() if i >= 0 else [0] * 4200 for i in index]
