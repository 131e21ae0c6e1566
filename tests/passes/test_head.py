"""The pass finds a head with its cross-entropy, and leaves the near misses in the model's precision."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8pass
from fp8pass.ops.head.cross_entropy import linear_cross_entropy
from tests.harness import Module, error

CLASSES, WIDTH = 101, 32
OP = "fp8pass.linear_cross_entropy"


def language_model(function, bias=False):
    """`function(m, hidden, target)` follows an embedding, so that the head's input gradient shows in a parameter."""
    members = {"embed": nn.Embedding(CLASSES, WIDTH), "head": nn.Linear(WIDTH, CLASSES, bias=bias)}
    return Module(lambda m, ids, target: function(m, m.embed(ids), target), **members)


def batch(tokens=12, device="cpu"):
    ids, target = torch.randint(CLASSES - 5, (2, 3, tokens), device=device)
    target[:, 2] = -100
    return ids, target


def flat(logits, target, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), target.reshape(-1), **options)


def plain(m, h, y):
    return flat(m.head(h), y)


def step(model, call, inputs, total=lambda output: output):
    model.zero_grad()
    output = call(*inputs)
    loss = total(output)
    (loss * torch.linspace(1, 2, loss.numel(), device=loss.device).view(loss.shape)).sum().backward()
    return output, loss, {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def compare(model, inputs=None, total=lambda output: output, call=None, **options):
    """Return the compiled output, the largest error of a gradient, and the head's decision. The loss must be exact."""
    inputs, backend = inputs or batch(), fp8pass.fp8_backend(**{"when": "always", **options})
    _, want_loss, want = step(model, model, inputs, total)
    call = torch.compile(model, backend=backend) if call is None else call
    output, loss, got = step(model, call, inputs, total)
    assert (loss.dtype, loss.shape, got.keys()) == (want_loss.dtype, want_loss.shape, want.keys())
    assert error(loss, want_loss) < max(1e-5, torch.finfo(loss.dtype).eps)
    decision = next((d for d in backend.report().decisions if d.shape.endswith(f"x {CLASSES}")), None)
    return output, max(error(got[name], want[name]) for name in want), decision


def assert_fused(graphs, worst, decision):
    assert (decision.converted, decision.precision) == (True, "FP8 gradients"), decision.reason
    assert graphs.after[OP] == 1 and graphs.forward["fp8pass.softmax_gradient"] == 1
    assert not graphs.backward["mm"] and not graphs.forward["_log_softmax"]
    assert 5e-4 < worst < 0.03


def soft_capped(z):
    return torch.tanh(z / 0.5) * 0.5


SPELLINGS = {
    "plain": plain,
    "shifted": lambda m, h, y: flat(m.head(h).float()[..., :-1, :].contiguous(), y[:, 1:]),
    "classes second": lambda m, h, y: F.cross_entropy(m.head(h)[:, :-1].transpose(1, 2), y[:, 1:], reduction="none"),
    "sliced twice": lambda m, h, y: F.cross_entropy(m.head(h)[1:].flatten(0, 1)[::2], y[1:].flatten()[::2]),
    "last token": lambda m, h, y: nn.CrossEntropyLoss(label_smoothing=0.1)(m.head(h)[:, -1], y[:, -1]),
    "capped": lambda m, h, y: flat(soft_capped(3 * m.head(h)), y, reduction="sum") / (y >= 0).sum(),
    "padded vocabulary": lambda m, h, y: flat(m.head(h)[..., :96], y),
    "log_softmax": lambda m, h, y: F.nll_loss(F.log_softmax(m.head(h), dim=-1).permute(0, 2, 1), y),
    "gathered": lambda m, h, y: m.head(h).float().log_softmax(-1)[:, :-1].gather(-1, y[:, 1:, None].abs() % 7),
    "tied by matmul": lambda m, h, y: flat(h @ m.embed.weight.T / 4, y.abs() % 7, ignore_index=0),
    "einsum": lambda m, h, y: flat(torch.einsum("btd,vd->btv", h, m.head.weight), y),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_becomes_one_op_that_stores_no_logits(graphs, spelling):
    assert_fused(graphs, *compare(language_model(SPELLINGS[spelling], bias=spelling == "capped"))[1:])
    assert not graphs.forward["mm"] + graphs.forward["addmm"]


@pytest.mark.parametrize("options", [{"filter": ""}, {"filter": "head", "recipe": "tensorwise"}], ids=str)
def test_a_filter_that_matches_the_head_takes_this_route(graphs, options):
    assert_fused(graphs, *compare(language_model(plain), **options)[1:])
    assert not graphs.after["fp8pass.linear"]


@pytest.mark.parametrize("options", [{"exclude": "head"}, {"filter": "blocks"}, {"recipe": "int8_training"}], ids=str)
def test_options_that_leave_the_head_alone(graphs, options):
    _, worst, decision = compare(language_model(plain), **options)
    assert graphs.after == graphs.before and worst < 1e-5 and not decision.converted


def with_z_loss(m, h, y):
    z = m.head(h)
    return flat(z, y) + z.logsumexp(-1).square().mean()


def masked_in_place(m, h, y):
    z = m.head(h)
    z[..., -1] = -10.0
    return flat(z, y)


def first(output):
    return output[0] if isinstance(output, tuple) else output


NEAR_MISSES = {
    "gradient from logsumexp": with_z_loss,
    "through add": lambda m, h, y: flat(m.head(h) + torch.arange(CLASSES), y),
    "through getitem": lambda m, h, y: flat(m.head(h)[..., 1:], y),
    "setitem may overwrite": masked_in_place,
    "class weights": lambda m, h, y: flat(m.head(h), y, weight=torch.linspace(1, 2, CLASSES)),
    "class numbers": lambda m, h, y: F.cross_entropy(m.head(h)[0], F.one_hot(y[0].abs(), CLASSES).float()),
    "not on the axis": lambda m, h, y: F.cross_entropy(m.head(h), y.new_zeros(3, CLASSES)),
    "without a log_softmax": lambda m, h, y: F.nll_loss(m.head(h)[0], y[0]),
    "returned sliced": lambda m, h, y: (flat(z := m.head(h)[:, 1:], y[:, 1:]), z),
    "inside a checkpoint": lambda m, h, y: checkpoint(functools.partial(plain, m), h, y, use_reentrant=False),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_a_near_miss_keeps_its_precision_even_if_the_filter_matches(graphs, reason):
    _, worst, decision = compare(language_model(NEAR_MISSES[reason]), total=first, filter="")
    assert reason in decision.reason
    assert graphs.after == graphs.before and worst < 1e-5


def test_a_frozen_head_has_one_fp8_matmul_and_suits_the_rowwise_recipe(graphs):
    model = language_model(plain)
    assert "keeps one of its gradients out of FP8" in compare(model, recipe="rowwise")[2].reason
    model.head.requires_grad_(False)
    _, worst, decision = compare(model, recipe="rowwise")
    assert decision.converted and 5e-4 < worst < 0.03 and not graphs.backward["_scaled_mm"]


def returning(m, h, y, form=lambda z: z):
    z = form(m.head(h))
    return flat(z[:, :-1], y[:, 1:]), z, z.argmax(-1)


def test_returned_logits_are_exact_and_cost_no_gradient_matmul(graphs, device):
    model, inputs = language_model(returning).to(device), batch(device=device)
    (_, logits, best), *found = compare(model, inputs, first)
    assert_fused(graphs, *found)
    assert logits.requires_grad and error(logits, model(*inputs)[1]) < 1e-6 and torch.equal(best, logits.argmax(-1))
    assert graphs.forward["mm"] == 1
    logits.mul_(2)


@pytest.mark.parametrize("form", [lambda z: z, lambda z: soft_capped(-2 * z[..., :96]).float()], ids=["raw", "capped"])
def test_a_loss_on_the_returned_logits_gets_its_gradients(graphs, form):
    model = language_model(functools.partial(returning, form=form), bias=True)
    call = torch.compile(model, backend=fp8pass.fp8_backend())
    with pytest.warns(fp8pass.Fp8Warning, match="computed twice"):
        assert compare(model, total=lambda output: output[1].square().mean(), call=call)[1] < 1e-5
        assert 5e-4 < compare(model, total=lambda output: output[0] + output[1].square().mean(), call=call)[1] < 0.03
    assert graphs.after[OP] == 1


def test_logits_are_dropped_in_training_only(graphs):
    model = language_model(lambda m, h, y: returning(m, h, y)[:2])
    backend, inputs = fp8pass.fp8_backend(return_logits=False), batch()
    call = torch.compile(model, backend=backend)
    (loss, logits), worst, _ = compare(model, inputs, first, call=call)
    assert logits is None and 5e-4 < worst < 0.03 and not graphs.forward["mm"]
    with torch.no_grad():
        evaluated, logits = call(*inputs)
    assert error(evaluated, loss) < 1e-6 and logits.shape == (3, 12, CLASSES) and graphs.after[OP] == 1


def test_master_weights_under_autocast(graphs, device):
    def mixed(m, h, y):
        with torch.autocast(device, torch.bfloat16):
            return returning(m, h, y)

    model, inputs = language_model(mixed, bias=True).to(device), batch(device=device)
    _, _, want = step(model, model, inputs, lambda output: output[0] + output[1].float().mean())
    compiled = torch.compile(model, backend=fp8pass.fp8_backend(when="always"))
    (loss, logits, _), _, got = step(model, compiled, inputs, lambda output: output[0] + output[1].float().mean())
    assert (loss.dtype, logits.dtype, graphs.after[OP]) == (torch.float32, torch.bfloat16, 1)
    assert all(got[name].dtype == torch.float32 and error(got[name], want[name]) < 0.03 for name in want)


def test_a_bf16_loss_stays_bf16(graphs):
    assert_fused(graphs, *compare(language_model(plain).bfloat16())[1:])


@pytest.mark.parametrize("dynamic", [None, pytest.param(True, marks=pytest.mark.slow)])
def test_one_dynamic_graph_serves_every_token_count(graphs, device, dynamic):
    model = language_model(lambda m, h, y: returning(m, h, y, lambda z: torch.tanh(z / m.cap) * m.cap)).to(device)
    model.cap = 2.0
    call = torch.compile(model, backend=fp8pass.fp8_backend(when="always"), dynamic=dynamic)
    for tokens in (12, 16, 21, 48):
        assert 5e-4 < compare(model, batch(tokens, device), first, call=call)[1] < 0.03
    assert len(graphs.modules["forward"]) == (1 if dynamic else 2)


def test_a_call_of_the_public_function_is_reported(graphs):
    model = language_model(lambda m, h, y: linear_cross_entropy(h, m.head.weight, y))
    _, worst, decision = compare(model, filter="")
    assert (decision.name, decision.precision) == ("head", "FP8 gradients") and worst < 1e-3


def test_a_plan_never_gives_the_head_fp8_logits(graphs):
    model = language_model(lambda m, h, y: m.head(h) if y is None else plain(m, h, y))
    first = fp8pass.fp8_backend()
    torch.compile(model, backend=first)(*batch())
    planned = fp8pass.fp8_backend("", plan=first.report().to_json())
    compiled = torch.compile(model, backend=planned)
    compiled(*batch()), compiled(batch()[0], None)
    assert [d.precision for d in planned.report().decisions] == ["FP8 gradients", "unchanged"]
    assert (graphs.after[OP], graphs.after["fp8pass.linear"]) == (2, 0)


@pytest.mark.parametrize("function", [SPELLINGS["classes second"], SPELLINGS["log_softmax"], returning])
def test_an_exported_graph_is_converted_unless_it_returns_its_logits(function):
    model, inputs = language_model(function), batch()
    rewritten = fp8pass.rewrite(torch.export.export(model, inputs).module(), when="always")
    (decision,) = rewritten.meta["fp8pass"].decisions
    if function is returning:
        assert "returns its logits" in decision.reason
    else:
        (_, loss, got), (_, want_loss, want) = step(rewritten, rewritten, inputs), step(model, model, inputs)
        assert decision.converted and error(loss, want_loss) < 1e-5
        assert all(5e-4 < error(got[name], want[name]) < 0.03 for name in want)


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="needs a newer torch")
def test_torchs_own_linear_cross_entropy(graphs):
    model = language_model(lambda m, h, y: F.linear_cross_entropy(h.flatten(0, 1), m.head.weight, y.flatten()))
    assert_fused(graphs, *compare(model)[1:])


def test_a_linear_may_read_a_spelled_out_op(graphs):
    model = Module(lambda m, x: m.b(torch.einsum("td,vd->tv", x, m.a.weight)), a=nn.Linear(32, 32), b=nn.Linear(32, 32))
    x = torch.randn(16, 32)
    assert error(torch.compile(model, backend=fp8pass.fp8_backend("", when="always"))(x), model(x)) < 0.07
    assert graphs.after["fp8pass.linear"] == 2
