import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

import fp8pass
from fp8pass.passes import pipeline
from fp8pass.passes.post_grad.cudnn_workaround import copy_sliced_attention_gradients
from tests.harness import Module, Net, assert_fp8, compile_and_run, count_ops, results

aten = torch.ops.aten


@pytest.mark.parametrize(("width", "by_heads", "copies"), [(32, False, 0), (160, False, 1), (32, True, 1)])
def test_cudnn_gets_the_same_strides_from_every_gradient(width, by_heads, copies):
    def backward(wide, q):
        out, lse, cum_q, cum_k, max_q, max_k, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(
            q, q, q, None, True
        )
        grad = aten.slice(wide, 2, 0, 32).view(1, 18, 2, 16).transpose(1, 2)
        if by_heads:
            grad = wide.view(1, 2, 18, 16)
        return aten._scaled_dot_product_cudnn_attention_backward(
            grad, q, q, q, out, lse, seed, offset, None, cum_q, cum_k, max_q, max_k, 0.0, False
        )

    with FakeTensorMode():
        inputs = [torch.empty(shape, device="cuda", dtype=torch.bfloat16) for shape in ((1, 18, width), (1, 2, 18, 16))]
        gm = make_fx(backward)(*inputs)
    copy_sliced_attention_gradients(gm.graph)
    (node,) = gm.graph.find_nodes(op="call_function", target=aten._scaled_dot_product_cudnn_attention_backward.default)
    assert node.args[0].meta["val"].stride() == (576, 16, 32, 1) and count_ops(gm)["clone"] == copies


@pytest.mark.parametrize("fuse", [True, False])
def test_the_backend_runs_that_pass_both_ways(graphs, fuse, monkeypatch):
    seen = []
    table = [p._replace(run=seen.append) if p.run is copy_sliced_attention_gradients else p for p in pipeline.PIPELINE]
    monkeypatch.setattr(pipeline, "PIPELINE", table)
    compile_and_run(Net(), torch.randn(4, 32), fuse=fuse)
    assert len(seen) == 2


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
