"""No pass moves or repeats a read across a write, however the write is spelled."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import fp8pass
from fp8pass.ops.quantize import QUANTIZE_ROWS
from fp8pass.passes.post_grad.fuse_quantize import fuse_producers
from tests.harness import Module, assert_close, assert_fp8, count_ops, results

WIDTH = 32


def build(forward, device="cpu"):
    model = Module(forward, a=nn.Linear(WIDTH, WIDTH), b=nn.Linear(WIDTH, WIDTH))
    model.register_buffer("mean", torch.randn(WIDTH))
    return model.to(device)


def step(model, call=None, autocast=False, around=lambda call, x: call(x.clone())):
    device = model.mean.device
    x = torch.randn(4, 8, WIDTH, generator=torch.Generator().manual_seed(0)).to(device) + 1
    run = torch.autocast(device.type, torch.bfloat16, autocast)(around)
    return results(model, x, call=lambda x: run(model if call is None else call, x)) | dict(model.named_buffers())


def compare(model, autocast=False, options=None, **how):
    want = step(copy.deepcopy(model), autocast=autocast, **how)
    backend = fp8pass.fp8_backend("", when="always", **(options or {}))
    assert_fp8(step(model, torch.compile(model, backend=backend), autocast, **how), want, 0.1)
    return backend.report()


@torch.library.custom_op("fp8pass_tests::negate", mutates_args=["x"])
def negate(result_like: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    x.neg_()
    return result_like.clone()


negate.register_fake(lambda result_like, x: result_like.clone())


@torch.compiler.allow_in_graph
def unseen_negate(x):
    return x.data.neg_().sum()


def assign_data(tensor):
    tensor.data = -tensor.data


def assign_rows(tensor):
    tensor.data[1:] = 0.3


def without_grad(tensor):
    with torch.no_grad():
        tensor *= -1


WRITES = {
    "method on .data": lambda t: t.data.neg_(),
    "operator under no_grad": without_grad,
    "view of a detached alias": lambda t: t.detach().view(-1)[4:].neg_(),
    "setitem": assign_rows,
    "out=": lambda t: torch.neg(t.data, out=t.data),
    "inplace=True": lambda t: F.relu(t.data, inplace=True),
    "_foreach_": lambda t: torch._foreach_mul_([t.data], -1),
    "ATen op": lambda t: torch.ops.aten.neg_.default(t.data),
    "custom op": lambda t: negate(torch.ones(1), t.data),
    "allow_in_graph": unseen_negate,
    "assignment to .data": assign_data,
    "max_norm": lambda t: F.embedding(torch.arange(WIDTH), t.data, max_norm=0.1),
}


@pytest.mark.parametrize("spelling", WRITES)
def test_a_linear_is_not_moved_above_a_write_to_its_weight(graphs, spelling):
    def forward(m, x):
        first = m.a(x)
        WRITES[spelling](m.b.weight)
        return first + m.b(x)

    model, x = build(forward), torch.randn(16, WIDTH)
    with torch.no_grad():
        want = copy.deepcopy(model)(x)
        got = torch.compile(model, backend=fp8pass.fp8_backend("", when="always"), fullgraph=True)(x)
    assert_fp8({"output": got}, {"output": want}, 0.06)
    assert graphs.after["fp8pass.linear"] == 2


@pytest.mark.parametrize(
    ("written", "ops"),
    [(lambda m, x: m.b.bias, 2), (lambda m, x: m.b.weight, 2), (lambda m, x: m.mean, 1)],
    ids=["bias", "weight", "unrelated"],
)
def test_only_a_write_to_an_operand_in_between_prevents_sharing(graphs, written, ops):
    def forward(m, x):
        x = x * 2
        x += 1
        first = m.a(x)
        written(m, x).data.mul_(-3)
        return first * m.b(x)

    assert compare(build(forward)).converted == ["a", "b"] and graphs.after["fp8pass.linear"] == ops


@pytest.mark.parametrize("route", ["selected", "frozen"])
def test_inference_shares_no_quantize_across_a_write_to_the_input(graphs, route):
    def forward(m, x):
        first = m.a(x)
        x[:4].mul_(-2)
        return first + m.b(x)

    model, x = build(forward), torch.randn(8, WIDTH)
    with torch.inference_mode():
        want = {"output": model(changed := x.clone()), "input": changed}
    if route == "frozen":
        fp8pass.quantize_(model, filter="")
    with torch.inference_mode():
        got = torch.compile(model, backend=fp8pass.fp8_backend("", when="always"))(x)
    assert_fp8({"output": got, "input": x}, want, 0.06)


def updates_mean(m, x):
    y = m.a(torch.tanh(x - m.mean))
    m.mean.lerp_(x.detach().mean((0, 1)), 0.9)
    return y


def updates_mean_after_checkpoint(m, x):
    y = checkpoint(lambda x, mean: m.a(torch.tanh(x - mean)), x, m.mean.clone(), use_reentrant=False)
    torch._foreach_mul_([m.mean], -2)
    return y


def scales_weight_first(m, x):
    m.a.weight.data.mul_(-2)
    return m.a(x)


def updates_input(m, x):
    y = m.a(x.tanh())
    x *= -2
    return y + x / 8


@pytest.mark.parametrize("forward", [updates_mean, updates_mean_after_checkpoint, scales_weight_first, updates_input])
def test_the_backward_recomputes_from_the_old_value_of_an_overwritten_input(graphs, device, forward):
    assert compare(build(forward, device)).converted == ["a"]
    assert graphs.forward["fp8pass.snapshot"] == 1 and not graphs.backward["fp8pass.snapshot"]


def test_an_overwritten_input_that_the_backward_does_not_need_is_not_copied(graphs):
    compare(build(lambda m, x: (m.mean.add_(1), m.a(x))[1]))
    assert graphs.forward["copy_"] == 1 and not graphs.forward["fp8pass.snapshot"]


def test_a_buffer_may_be_updated_after_a_graph_break(graphs):
    def forward(m, x):
        y = m.a(torch.tanh(x - m.mean))
        torch._dynamo.graph_break()
        m.mean.data.mul_(-2)
        return y

    assert compare(build(forward)).converted == ["a"]


@pytest.mark.parametrize("recipe", ["rowwise_fp8_wgrad", "int8_training"])
@pytest.mark.parametrize("route", ["inside the graph", "around the graph", "converted"])
def test_a_residual_may_be_added_in_place_under_autocast(graphs, device, route, recipe):
    def around(call, x):
        h = x.clone()
        h += call(h)
        return h

    inside = route == "inside the graph"
    model = build((lambda m, x: around(m.a, x)) if inside else (lambda m, x: m.a(x)), device)
    how = {"autocast": True} if inside else {"autocast": True, "around": around}
    want = step(model, **how)
    if route == "converted":
        got = step(fp8pass.convert_linears_to_fp8(model, recipe, "", multi_kernel=False), **how)
    else:
        got = step(model, torch.compile(model, backend=fp8pass.fp8_backend("", when="always", recipe=recipe)), **how)
        assert graphs.after["fp8pass.linear"] == 1
    assert_close(got, want, 0.06)
    assert not torch.equal(got["output"], want["output"])


def negates_weight_afterwards(m, x):
    y = m.b(m.a(x))
    m.a.weight.data.mul_(-4)
    return y


def test_under_autocast_a_weight_may_be_updated_after_its_use(graphs):
    assert compare(build(negates_weight_afterwards), autocast=True).converted == ["a", "b"]


def test_a_layer_whose_backward_is_meant_to_see_a_later_write_is_left_alone(graphs):
    report = compare(build(negates_weight_afterwards))
    assert report.converted == ["b"] and "weight is overwritten by mul_" in report.skipped["a"]


def test_fp8_activations_do_not_reach_a_running_statistic(graphs):
    def forward(m, x):
        h = F.gelu(m.a(x))
        m.mean.copy_(h.detach()[0, 0])
        return m.b(h)

    model, means = build(forward), []
    for activations in (None, "fp8"):
        compare(model, options={"activations": activations})
        means.append(model.mean.clone())
    assert torch.equal(*means)


@pytest.mark.parametrize(("write", "fused"), [(False, 1), (True, 0)])
def test_the_fuser_moves_no_read_past_a_copy(write, fused):
    def function(x, buffer):
        h = x * buffer
        if write:
            buffer.copy_(x[0])
        return QUANTIZE_ROWS([h], torch.float8_e4m3fn)

    x, buffer = torch.randn(8, WIDTH), torch.randn(WIDTH)
    gm = make_fx(function, tracing_mode="fake")(x, buffer)
    fuse_producers(gm.graph)
    gm.recompile()
    assert count_ops(gm)["fp8pass.fused_rows"] == fused
    assert torch.equal(gm(x, buffer.clone())[0].float(), function(x, buffer.clone())[0].float())
