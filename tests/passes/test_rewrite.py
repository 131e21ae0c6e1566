"""Spellings, near misses and sharing, counted before and after the pass."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

import fp8pass
from tests.harness import Module, Net, assert_close, assert_fp8, block_layers, compile_and_run, eager_fp8, results


def parameter(*shape):
    return nn.Parameter(torch.randn(shape) / shape[-1] ** 0.5)


@pytest.mark.parametrize(("recipe", "in_backward"), [("rowwise_fp8_wgrad", 8), ("rowwise", 4), ("tensorwise", 8)])
def test_matching_linears_become_scaled_mm_forward_and_backward(graphs, device, recipe, in_backward):
    model, x = Net().to(device), torch.randn(3, 11, 32, device=device)
    exact = results(eager_fp8(model, block_layers(0, 1), recipe), x)
    got, want, report = compile_and_run(model, x, filter="blocks", recipe=recipe)
    assert (graphs.before["linear"], graphs.after["linear"], graphs.after["fp8pass.linear"]) == (5, 1, 4)
    assert (graphs.forward["_scaled_mm"], graphs.backward["_scaled_mm"]) == (4, in_backward)
    assert graphs.backward["mm"] == 2 + 8 - in_backward  # the head, and what the recipe leaves alone
    assert (report.converted, report.skipped) == (block_layers(0, 1), {"head": "not matched by the filter"})
    assert_fp8(got, want)
    assert_close(got, exact, 5e-3)


def test_frozen_weights_and_inputs_get_no_gradient_matmul(graphs):
    model = Net()
    model.blocks[1].requires_grad_(False)
    torch.compile(model, backend=fp8pass.fp8_backend("blocks"))(torch.randn(8, 32)).sum().backward()
    assert graphs.backward["_scaled_mm"] == 3 + 2  # input gradients but the first; block 0's weights


SPELLINGS = {
    "F.linear": lambda m, x: F.linear(x, m.w, m.bias),
    "keywords": lambda m, x: F.linear(input=x, bias=m.bias, weight=m.w),
    "x @ w.T": lambda m, x: x @ m.w.T,
    "x @ w.t()": lambda m, x: x @ m.w.t(),
    "matmul of a transpose": lambda m, x: torch.matmul(x, m.w.transpose(0, 1)),
    "mm": lambda m, x: x.flatten(0, 1).mm(m.w.mT),
    "addmm": lambda m, x: torch.addmm(m.bias, x.view(-1, 32), m.w.view(32, 48)),
    "a cast weight": lambda m, x: F.linear(x.bfloat16(), m.w.bfloat16()),
    "einsum": lambda m, x: torch.einsum("bsk,nk->bsn", x, m.w),
    "einsum with an ellipsis": lambda m, x: torch.einsum("kn, ...k -> ...n", m.w.t(), x),
    "einsum into heads": lambda m, x: torch.einsum("bsk,hdk->bhsd", [x, m.w.view(4, 12, 32)]),
    "einsum out of heads": lambda m, x: torch.einsum("bshd,nhd->bsn", x.view(2, 9, 2, 16), m.w.view(48, 2, 16)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_is_found_and_named(graphs, spelling):
    model = Module(SPELLINGS[spelling], w=parameter(48, 32), bias=parameter(48))
    got, want, report = compile_and_run(model, torch.randn(2, 9, 32))
    assert report.converted == ["w"]
    assert (graphs.forward["_scaled_mm"], graphs.backward["_scaled_mm"], graphs.backward["mm"]) == (1, 2, 0)
    assert_fp8(got, want)


NEAR_MISSES = {
    "two activations": lambda m, x: x[0] @ x[1].T,
    "two parameters": lambda m, x: x.sum() * (m.w @ m.w.T),
    "a buffer": lambda m, x: x @ m.rotation,
    "addmm with alpha": lambda m, x: torch.addmm(m.bias, x[0], m.w.T, alpha=2),
    "addmm with a matrix": lambda m, x: torch.addmm(m.bias.expand(9, 48), x[0], m.w.T),
    "a vector weight": lambda m, x: F.linear(x, m.w[0]),
    "a batched einsum": lambda m, x: torch.einsum("bsk,bnk->bsn", x, m.w.view(2, 24, 32)),
    "an einsum that also sums": lambda m, x: torch.einsum("bsk,nk->bn", x, m.w),
}


@pytest.mark.parametrize("spelling", NEAR_MISSES)
@pytest.mark.filterwarnings("ignore::fp8pass.Fp8Warning")
def test_near_misses_are_left_alone(graphs, spelling):
    model = Module(
        NEAR_MISSES[spelling], w=parameter(48, 32), bias=parameter(48), rotation=nn.Buffer(torch.randn(32, 32))
    )
    got, want, report = compile_and_run(model, torch.randn(2, 9, 32))
    assert not report.converted and graphs.after == graphs.before and graphs.settings == [{}]
    assert_close(got, want, 1e-5)


class Scaled(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight * 2, self.bias) / 2


LAYERS = {
    "subclass": lambda: Scaled(32, 32),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(32, 32)),
    "pruned": lambda: prune.l1_unstructured(nn.Linear(32, 32), "weight", 0.3),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_subclasses_and_computed_weights_keep_their_modules_name(graphs, kind):
    model = Module(lambda m, x: m.second(m.first(x)), first=LAYERS[kind](), second=LAYERS[kind]())
    got, want, report = compile_and_run(model, torch.randn(20, 32), filter="second")
    assert (report.converted, list(report.skipped)) == (["second"], ["first"])
    assert graphs.forward["_scaled_mm"] == 1
    assert_fp8(got, want)


def test_a_tied_head_has_its_own_name_and_a_shared_module_its_first(graphs):
    embedding, head, shared = nn.Embedding(48, 32), nn.Linear(32, 48), nn.Linear(32, 32)
    head.weight = embedding.weight
    model = Module(
        lambda m, x: m.head(m.first(m.alias(m.wte(x)))), wte=embedding, first=shared, alias=shared, head=head
    )
    got, want, report = compile_and_run(model, torch.randint(48, (20,)), filter=["head", "first"])
    assert report.converted == ["first", "head"] and graphs.forward["_scaled_mm"] == 3
    assert_fp8(got, want)


def three(function):
    return Module(function, q=nn.Linear(32, 64), k=nn.Linear(32, 64), v=nn.Linear(32, 64, bias=False))


@pytest.mark.parametrize(("share", "groups"), [(True, 1), (False, 3)])
def test_linears_on_one_input_share_its_quantization_and_their_backward(graphs, device, share, groups):
    model = three(lambda m, x: m.q(x).sin() * m.k(x).sin() + m.v(x)).to(device)
    got, want, _ = compile_and_run(model, torch.randn(2, 20, 32, device=device), share=share, fuse=False)
    assert graphs.after["fp8pass.linear"] == groups
    assert (graphs.backward["fp8pass.quantize_rows"], graphs.backward["_scaled_mm"]) == (groups, 2 * groups)
    assert graphs.forward["fp8pass.quantize_rows"] <= 3 + groups
    assert_fp8(got, want)


def test_transposed_weights_share_too(graphs):
    model = three(lambda m, x: (x @ m.q.weight.T).sin() * (x @ m.k.weight.t()))
    got, want, _ = compile_and_run(model, torch.randn(20, 32), exclude="v")
    assert graphs.after["fp8pass.linear"] == 1
    assert_fp8(got, want)


def overwrite_input(m, x):
    x = x * 1
    q = m.q(x)
    x[:, :16].mul_(-3)
    return q + m.k(x) + m.v(x)


def switch_autocast(m, x):
    q = m.q(x)
    with torch.autocast("cpu"):
        return q + m.k(x) + m.v(x)


@pytest.mark.parametrize("function", [overwrite_input, switch_autocast])
def test_sharing_stops_at_a_side_effect(graphs, function):
    model, x = three(function), torch.randn(20, 32)
    with torch.no_grad():
        got = torch.compile(model, backend=fp8pass.fp8_backend(""))(x)
        assert_fp8({"output": got}, {"output": model(x)})
    assert graphs.after["fp8pass.linear"] == 2


def test_an_output_may_be_changed_in_place(graphs):
    got, want, _ = compile_and_run(
        three(lambda m, x: m.q(x).mul_(2) + m.k(x).sigmoid_() + m.v(x)), torch.randn(2, 9, 32)
    )
    assert_fp8(got, want)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.t() @ x


UNSUITABLE = {
    "float64": (lambda m, x: F.linear(x.double(), m.a.weight.double()), "float64"),
    "custom backward": (lambda m, x: Square.apply(x, m.a.weight), "own backward"),
    "vmap": (lambda m, x: torch.vmap(m.a)(x), "torch.func"),
    "cond": (lambda m, x: torch.cond(x.sum() > 0, m.a, lambda x: -m.a(x), (x,)), "inside cond"),
}


@pytest.mark.parametrize("kind", UNSUITABLE)
def test_an_unsuitable_layer_keeps_its_precision_with_a_reason(graphs, kind):
    function, reason = UNSUITABLE[kind]
    graphs.generate_code = kind == "cond"
    got, want, report = compile_and_run(Module(function, a=nn.Linear(32, 32)), torch.randn(20, 32))
    assert not report.converted and reason in report.skipped["a"]
    assert_close(got, want, 1e-5)
