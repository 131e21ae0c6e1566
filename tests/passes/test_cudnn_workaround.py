import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from fp8pass.passes import pipeline
from fp8pass.passes.post_grad.cudnn_workaround import copy_sliced_attention_gradients
from tests.harness import Net, compile_and_run, count_ops

aten = torch.ops.aten


@pytest.mark.parametrize(("width", "copies"), [(32, 0), (160, 1)])
def test_cudnn_gets_the_same_strides_from_a_slice_as_from_a_dense_gradient(width, copies):
    def backward(wide, q):
        out, lse, cum_q, cum_k, max_q, max_k, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(
            q, q, q, None, True
        )
        grad = aten.slice(wide, 2, 0, 32).view(1, 18, 2, 16).transpose(1, 2)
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
