"""linear_cross_entropy against the plain expression in fp64."""

import math

import pytest
import torch
import torch._dynamo.testing
import torch.nn.functional as F

from fp8pass.ops import support
from fp8pass.ops.disabling import disabled
from fp8pass.ops.head import softmax_gradient
from fp8pass.ops.head.cross_entropy import linear_cross_entropy
from tests.harness import error

BUDGET = 0.03
NOT_EXACT = 1e-3  # an fp32 gradient that errs by less did not go through FP8


def plain(x, weight, target, bias=None, logit_scale=1.0, softcap=None, **options):
    logits = F.linear(x.double(), weight.double(), None if bias is None else bias.double()) * logit_scale
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    losses = F.cross_entropy(logits.flatten(0, -2), target.flatten().long(), **options)
    return losses.view(target.shape) if losses.dim() else losses


def head(device, tokens=(3, 23), features=40, classes=301, dtype=torch.float32):
    x, weight, bias = torch.randn(*tokens, features), torch.randn(classes, features) / 3, torch.randn(classes)
    target = torch.randint(classes, tokens)
    target.view(-1)[1::5] = -100
    return *(tensor.to(device, dtype).requires_grad_() for tensor in (x, weight, bias)), target.to(device)


def results(function, x, weight, bias, target, times=1.0, **options):
    loss = function(x, weight, target, bias=bias, **options)
    weights = torch.linspace(-1, 2, loss.numel(), device=x.device).view(loss.shape) * times
    wanted = [tensor for tensor in (x, weight, bias) if tensor is not None and tensor.requires_grad]
    return loss, *torch.autograd.grad((loss * weights).sum(), wanted)


def assert_head(got, want, loss_budget=1e-5):
    assert got[0].shape == want[0].shape and error(got[0], want[0]) < loss_budget
    for mine, theirs in zip(got[1:], want[1:], strict=True):
        assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape)
        assert NOT_EXACT < error(mine, theirs) < BUDGET


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reduction": "sum", "logit_scale": 0.5},
        {"reduction": "none"},
        {"label_smoothing": 0.1},
        {"softcap": 4.0, "logit_scale": 2.0, "label_smoothing": 0.2},
        {"times": 2.0**16},
        {"times": 2.0**-60},
    ],
    ids=str,
)
def test_the_loss_is_exact_and_the_gradients_are_fp8(device, options):
    inputs = head(device)
    assert_head(results(linear_cross_entropy, *inputs, **options), results(plain, *inputs, **options))


@pytest.mark.parametrize("trained", ["x", "weight", "bias"])
def test_only_the_gradients_that_are_needed_are_computed(device, trained):
    x, weight, bias, target = head(device, classes=320, features=32)
    for name, tensor in {"x": x, "weight": weight, "bias": bias}.items():
        tensor.requires_grad_(name == trained)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        got = results(linear_cross_entropy, x, weight, bias, target)
    assert_head(got, results(plain, x, weight, bias, target))
    assert (320 * 80 in saved) == (trained != "x")  # one byte per logit, with the tokens padded


def test_ignored_tokens_get_no_logits(device, monkeypatch):
    x, weight, bias, target = head(device)
    target[:, :15], heights, linear = -100, [], F.linear
    want = results(plain, x, weight, bias, target, reduction="none")
    monkeypatch.setattr(F, "linear", lambda x, *rest: heights.append(len(x)) or linear(x, *rest))
    assert_head(results(linear_cross_entropy, x, weight, bias, target, reduction="none"), want)
    assert heights == [(target != -100).sum()]


def test_chunks_change_nothing(device, monkeypatch):
    inputs = head(device)
    whole = results(linear_cross_entropy, *inputs)
    monkeypatch.setattr(softmax_gradient, "chunk_tokens", lambda classes: 32)
    for chunked, want in zip(results(linear_cross_entropy, *inputs), whole, strict=True):
        assert error(chunked, want) < 1e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_and_master_weights(device, dtype, autocast):
    inputs = head(device, dtype=torch.float32 if autocast else dtype)
    with torch.autocast(device, dtype, enabled=autocast):
        got = results(linear_cross_entropy, *inputs)
        logits = F.linear(*inputs[:3]).float()
    assert got[0].dtype == torch.float32
    assert error(got[0], F.cross_entropy(logits.flatten(0, 1), inputs[3].flatten())) < 1e-4
    assert_head(got, results(plain, *inputs), loss_budget=2e-3)


def test_rare_classes_keep_their_gradient(device):
    """In e4m3, or scaled by the target's entry, the rows of unlikely classes would be zero."""
    x, weight, bias, target = head(device, tokens=(64,), classes=1000)
    with torch.no_grad():
        weight *= 0.3
        bias.copy_(torch.linspace(0, -16, 1000))
    got, want = (results(f, x, weight, bias, target.clamp(0, 9))[2] for f in (linear_cross_entropy, plain))
    assert ((got - want).norm(dim=1) / want.norm(dim=1)).max() < 0.15


@pytest.mark.parametrize("backend", [None, "inductor"])
def test_the_weights_rounding_leaves_no_bias_in_the_inputs_gradient(device, backend):
    """Each of four classes is the target as often as the model predicts, so the gradients sum to zero."""
    x, weight = torch.zeros(64, 32, device=device, requires_grad=True), torch.randn(64, 32, device=device)
    bias, target = torch.where(torch.arange(64, device=device) < 4, 0.0, -40.0), torch.arange(64, device=device) % 4
    function = torch.compile(linear_cross_entropy, backend=backend) if backend else linear_cross_entropy
    got, want = (torch.autograd.grad(f(x, weight, target, bias=bias), x)[0] for f in (function, plain))
    assert NOT_EXACT < error(got, want) < 0.04 and got.mean(0).norm() < 0.002 * want[0].norm()


def test_a_frequent_class_sums_its_tokens_in_fp32(device):
    x = (1 + torch.randn(4096, 16, device=device) / 8).bfloat16()
    weight = (torch.randn(32, 16, device=device) / 8).bfloat16().requires_grad_()
    target = torch.full((4096,), 3, device=device)
    got, want = (results(f, x, weight, None, target)[1] for f in (linear_cross_entropy, plain))
    assert error(got[3], want[3]) < 0.005


def test_ignored_tokens_get_no_gradient_and_none_left_is_nan(device):
    x, weight, bias, target = head(device)
    assert not results(linear_cross_entropy, x, weight, bias, target)[1][target == -100].any()
    loss, *gradients = results(linear_cross_entropy, x, weight, bias, torch.full_like(target, -100))
    assert loss.isnan() and not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("where", ["x", "weight", "gradient"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_loss_scaler_sees_every_overflow(device, where, value):
    x, weight, bias, target = head(device)
    if where != "gradient":
        {"x": x, "weight": weight}[where].detach().view(-1)[3] = value
    _, *gradients = results(linear_cross_entropy, x, weight, bias, target, times=value if where == "gradient" else 1.0)
    assert not any(gradient.isfinite().all() for gradient in gradients)


def test_without_gradients_there_is_no_fp8_work(device):
    x, weight, bias, target = head(device)
    with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss = linear_cross_entropy(x, weight, target, bias=bias)
    names = {event.name for event in profile.events()}
    assert "fp8pass::softmax_gradient" in names and not names & {"aten::_scaled_mm", "fp8pass::transpose_cast"}
    assert torch.equal(loss, linear_cross_entropy(x, weight, target, bias=bias))


def test_deterministic_mode(device, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    x, weight, bias, target = head(device, tokens=(500,))
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (results(linear_cross_entropy, x, weight, bias, target % 3) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))
    assert_head(first, results(plain, x, weight, bias, target % 3))


def test_a_second_derivative_raises():
    x, weight, _, target = head("cpu")
    (gradient,) = torch.autograd.grad(linear_cross_entropy(x, weight, target), x, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(gradient.square().sum(), weight)


def test_without_fp8_or_tokens_it_is_the_plain_expression(monkeypatch):
    x, weight, bias, target = head("cpu")
    assert linear_cross_entropy(x[:0], weight, target[:0], reduction="sum") == 0
    assert linear_cross_entropy(*(t.to("meta") for t in (x, weight, target)), reduction="none").shape == target.shape
    monkeypatch.setattr(support, "describe", lambda device: support.Device("A100", "cuda", (8, 0)))
    options = {"softcap": 4.0, "logit_scale": 2.0, "label_smoothing": 0.2}
    got, want = (results(f, x, weight, bias, target, **options) for f in (linear_cross_entropy, plain))
    assert max(map(error, got, want)) < 1e-5


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_disabled_gives_the_plain_gradients(reduction):
    inputs = head("cpu")
    with disabled():
        got = results(linear_cross_entropy, *inputs, reduction=reduction)
    assert max(map(error, got, results(plain, *inputs, reduction=reduction))) < 1e-5


def test_it_compiles_once_for_all_token_counts(device):
    graphs = torch._dynamo.testing.CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(linear_cross_entropy, backend=graphs, fullgraph=True)
    for tokens in (23, 32, 47):
        inputs = head(device, tokens=(3, tokens))
        assert_head(results(compiled, *inputs, softcap=9.0), results(plain, *inputs, softcap=9.0))
    assert graphs.frame_count == 2


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"target": torch.tensor([0, 7])}, RuntimeError, r"out of bounds.*\[0, 7\)"),
        ({"target": torch.tensor([-1, 0])}, RuntimeError, "out of bounds"),
        ({"target": torch.tensor([0])}, ValueError, r"one class per token, \(2,\), not \(1,\)"),
        ({"target": torch.ones(2)}, TypeError, "int64 or int32, not torch.float32"),
        ({"target": [0, 1]}, TypeError, "target must be a tensor, not a list"),
        ({"weight": torch.ones(4, 7)}, ValueError, r"not \(2, 4\) and \(4, 7\)"),
        ({"weight": torch.ones(7, 4).half()}, TypeError, "one floating dtype"),
        ({"weight": torch.ones(7, 4, device="meta")}, ValueError, "weight is on meta"),
        ({"bias": torch.ones(4)}, ValueError, "one value per class"),
        ({"reduction": "batchmean"}, ValueError, "reduction='batchmean'"),
        ({"label_smoothing": 2}, ValueError, "between 0 and 1, not 2"),
        ({"softcap": 0}, ValueError, "above zero"),
        ({"logit_scale": math.nan}, ValueError, "must be finite"),
    ],
)
def test_bad_input_is_named(change, kind, message):
    with pytest.raises(kind, match=message):
        linear_cross_entropy(**{"x": torch.ones(2, 4), "weight": torch.ones(7, 4), "target": torch.arange(2), **change})
