import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

import fp8pass
from fp8pass.passes import pipeline
from fp8pass.passes.post_grad.cudnn_workaround import copy_sliced_attention_gradients, separate_attention_plans
from tests.harness import Module, Net, assert_close, assert_fp8, compile_and_run, count_ops, results

aten = torch.ops.aten


FORWARD = aten._scaled_dot_product_cudnn_attention.default
BACKWARD = aten._scaled_dot_product_cudnn_attention_backward.default


def traced_attention(width=32, by_heads=False, dropout=0.0):
    def backward(wide, q):
        out, lse, cum_q, cum_k, max_q, max_k, seed, offset, _ = FORWARD(q, q, q, None, True, dropout)
        grad = aten.slice(wide, 2, 0, 32).view(1, 18, 2, 16).transpose(1, 2)
        if by_heads:
            grad = wide.view(1, 2, 18, 16)
        return BACKWARD(grad, q, q, q, out, lse, seed, offset, None, cum_q, cum_k, max_q, max_k, dropout, False)

    with FakeTensorMode():
        inputs = [torch.empty(shape, device="cuda", dtype=torch.bfloat16) for shape in ((1, 18, width), (1, 2, 18, 16))]
        return make_fx(backward)(*inputs)


@pytest.mark.parametrize(("width", "by_heads", "copies"), [(32, False, 0), (160, False, 1), (32, True, 1)])
def test_cudnn_gets_the_same_strides_from_every_gradient(width, by_heads, copies):
    gm = traced_attention(width, by_heads)
    copy_sliced_attention_gradients(gm.graph)
    (node,) = gm.graph.find_nodes(op="call_function", target=BACKWARD)
    assert node.args[0].meta["val"].stride() == (576, 16, 32, 1) and count_ops(gm)["clone"] == copies


@pytest.mark.parametrize("dropout", [0.0, 0.1, 0.5, 1.0])
def test_the_dropout_keeps_its_value_and_changes_its_bits(dropout):
    gm = traced_attention(dropout=dropout)
    separate_attention_plans(gm.graph)
    forward, backward = (gm.graph.find_nodes(op="call_function", target=op)[0] for op in (FORWARD, BACKWARD))
    ours = backward.args[13]
    assert math.isclose(ours, dropout, rel_tol=2e-7) and forward.args[5:] == ((ours,) if dropout else ())
    assert torch.tensor(ours).view(torch.int32) != torch.tensor(dropout).view(torch.int32)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("run", [copy_sliced_attention_gradients, separate_attention_plans])
@pytest.mark.parametrize(("release", "runs"), [((2, 15), 2), ((2, 16), 0)])
def test_the_backend_runs_each_pass_both_ways_until_torch_is_fixed(graphs, run, fuse, release, runs, monkeypatch):
    seen = []
    monkeypatch.setattr(pipeline, "torch_release", lambda: release)
    table = [p._replace(run=seen.append) if p.run is run else p for p in pipeline.PIPELINE]
    monkeypatch.setattr(pipeline, "PIPELINE", table)
    compile_and_run(Net(), torch.randn(4, 32), fuse=fuse)
    assert len(seen) == runs


@pytest.mark.gpu
def test_two_attentions_of_one_shape_may_get_gradients_in_different_orders(graphs):
    def forward(m, x):
        q, k, v = m.qkv(x).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        by_tokens = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        by_heads = F.scaled_dot_product_attention(k, q, v).reshape(x.shape)
        return m.a(by_tokens) + m.b(by_heads)

    model = Module(forward, qkv=nn.Linear(128, 384, bias=False), a=nn.Linear(128, 128), b=nn.Linear(128, 128))
    x = torch.randn(2, 48, 128, device="cuda", dtype=torch.bfloat16)
    with sdpa_kernel(SDPBackend.MATH):
        want = results(model.to(x), x)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        got = results(model, x, call=torch.compile(model, backend=fp8pass.fp8_backend("", when="always")))
    assert graphs.backward["_scaled_dot_product_cudnn_attention_backward"] == 2
    assert_fp8(got, want)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "dropout", "eager_first"), [(40, 0.0, True), (56, 0.0, False), (72, 1e-6, True), (88, 1e-6, False)]
)
def test_eager_and_compiled_attention_do_not_read_each_others_layouts(graphs, tokens, dropout, eager_first):
    """This module's gradient has the tokens outermost. Each case has its own shape, since plans are never freed."""
    attention = nn.MultiheadAttention(128, 2, dropout, bias=False)
    model = Module(lambda m, x: m.attention(x, x, x, need_weights=False)[0], attention=attention)
    x = torch.randn(tokens, 3, 128, device="cuda", dtype=torch.bfloat16)
    with sdpa_kernel(SDPBackend.MATH):
        want = results(model.to(x), x)
    compiled = torch.compile(model, backend=fp8pass.fp8_backend("", when="always"))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        found = {call: results(model, x, call=call) for call in (model, compiled)[:: 1 if eager_first else -1]}
    assert graphs.backward["_scaled_dot_product_cudnn_attention_backward"] == 1
    assert_fp8(found[compiled], want)
    assert_close(found[model], want, 0.03)


@pytest.mark.gpu
@pytest.mark.parametrize("dropout", [0.1, 0.5])
def test_the_backward_drops_what_the_forward_dropped(graphs, dropout):
    """With the identity for values and for the gradient, the result and the values' gradient both show the mask."""
    model = Module(lambda m, x, v: F.scaled_dot_product_attention(m.q(x), x, v, dropout_p=dropout), q=nn.Linear(64, 64))
    x = torch.randn(2, 4, 64, 64, device="cuda", dtype=torch.bfloat16)
    v = torch.eye(64).to(x).repeat(2, 4, 1, 1).requires_grad_()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out = torch.compile(model.to(x), backend=fp8pass.fp8_backend("", when="always"))(x, v)
        out.backward(v.detach())
    assert graphs.backward["_scaled_dot_product_cudnn_attention_backward"] == 1
    assert torch.equal(out == 0, v.grad.mT == 0) and abs((out == 0).float().mean() - dropout) < 0.02
