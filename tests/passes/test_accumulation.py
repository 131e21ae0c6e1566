"""A weight gradient's matmul adds to `.grad` itself only where autograd would have done just that."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8pass
from fp8pass._torch import accumulation
from fp8pass.passes.post_grad import accumulate_gradients
from tests.harness import Module, error

WIDTH, CLASSES = 64, 101


@pytest.fixture
def added(monkeypatch):
    """The number of gradients in each addition that a matmul has made, with no weight too small for that."""
    found, mark = [], accumulation.mark_as_added
    monkeypatch.setattr(accumulate_gradients, "LEAST_VALUES", 1)
    monkeypatch.setattr(accumulation, "mark_as_added", lambda outputs: found.append(len(outputs)) or mark(outputs))
    return found


def mlp(m, x):
    return m.down(F.silu(m.gate(x)) * m.up(x)).float().square().mean()


def gated(function=mlp):
    sizes = {"gate": (WIDTH, 128), "up": (WIDTH, 128), "down": (128, WIDTH)}
    return Module(function, **{name: nn.Linear(*size, bias=name == "up") for name, size in sizes.items()})


class Pair:
    """A compiled model, and a copy whose gradients autograd adds because its weights have hooks."""

    def __init__(self, model, device="cpu", dtype=torch.float32, recipe="rowwise_fp8_wgrad", **options):
        self.models = [model.to(device, dtype), copy.deepcopy(model)]
        for weight in self.models[1].parameters():
            weight.register_hook(lambda gradient: None)
        self.batches = [torch.randn(48, WIDTH, device=device, dtype=dtype) * (n + 1) for n in range(3)]
        backend = fp8pass.fp8_backend("", when="always", recipe=recipe)
        self.run = torch.compile(lambda model, *inputs: model(*inputs), backend=backend, **options)

    def follow(self, step=lambda model, loss: loss.backward(), budget=1e-5):
        """Accumulate one batch, take `step` on each of the others, and compare gradients and what `step` returned."""
        seen = []
        for model in self.models:
            self.run(model, self.batches[0]).backward()
            seen.append([step(model, self.run(model, batch)) for batch in self.batches[1:]])
        torch.testing.assert_close(*seen, rtol=1e-3, atol=1e-6)
        for (name, got), want in zip(self.models[0].named_parameters(), self.models[1].parameters(), strict=True):
            assert got.grad.layout == torch.strided and error(got.grad, want.grad) < budget, name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dynamic", [False, True])
def test_later_micro_batches_add_to_the_very_tensor(graphs, added, device, dtype, dynamic):
    pair = Pair(gated(), device, dtype, dynamic=dynamic)
    held = []
    pair.follow(lambda m, loss: held.append(m.up.weight.grad) or loss.backward(), 1e-4 if dtype.itemsize == 4 else 0.01)
    assert added == [1, 2] * 2 and held[0] is pair.models[0].up.weight.grad
    assert graphs.backward["fp8pass.weight_gradient"] == 2 * graphs.count


def test_a_recipe_with_gradients_in_e5m2_adds_too(graphs, added, device):
    Pair(gated(), device, recipe="tensorwise").follow(budget=1e-4)
    assert added == [1, 2] * 2


def test_weights_that_several_compiled_calls_share_get_every_term(graphs, added, device):
    pair = Pair(gated(), device)
    run = pair.run
    pair.run = lambda model, x: run(model, x) + run(model, x.flip(1))
    pair.follow(budget=1e-4)
    assert added == [1, 2] * 4


def test_a_weight_stored_as_in_by_out_is_added_to_as_it_lies(graphs, added, device):
    model = Module(lambda m, x: (x @ m.weight).square().mean(), weight=nn.Parameter(torch.randn(WIDTH, 128)))
    Pair(model, device).follow(budget=1e-4)
    assert added == [1] * 2


def test_an_overflow_reaches_the_accumulated_gradient(graphs, added, device):
    """A loss scaler must see it."""
    pair = Pair(gated(), device)
    for factor in (1.0, torch.inf):
        (pair.run(pair.models[0], pair.batches[0]) * factor).backward()
    assert added == [1, 2] and not any(weight.grad.isfinite().any() for weight in pair.models[0].parameters())


def test_generated_code_adds_too(graphs, added):
    graphs.generate_code = True
    Pair(gated()).follow()
    assert added == [1, 2] * 2


def test_the_cuda_code_calls_the_op_in_place_of_both_matmuls(fake_cuda, added):
    fake_cuda.build = False
    Pair(gated(), dtype=torch.bfloat16).follow(budget=0.01)
    assert fake_cuda.python_calls("backward")["weight_gradient"] == 2 * len(fake_cuda.code["backward"])
    assert added == [1, 2] * 2


def test_small_weights_are_left_to_autograd(graphs):
    Pair(gated()).follow()
    assert graphs.backward["_scaled_mm"] and not graphs.backward["fp8pass.weight_gradient"]


def test_gradients_that_are_views_of_a_users_buffer_stay_so(graphs, added, device):
    pair = Pair(gated(), device)
    weights = list(pair.models[0].parameters())[::-1]
    flat = torch.zeros(sum(map(torch.numel, weights)), device=device)
    for weight, part in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
        weight.grad = part.view_as(weight)
    pair.follow(budget=1e-4)
    assert added == [1, 2] * 2 and torch.equal(flat, torch.cat([weight.grad.flatten() for weight in weights]))


def accumulator(weight):
    return torch.autograd.graph.get_gradient_edge(weight).node


def hooked(register):
    def step(model, loss):
        seen = []
        with register(model.gate.weight, seen):
            loss.backward()
        assert len(seen) == 1
        return seen

    return step


def in_anomaly_mode(model, loss):
    with torch.autograd.set_detect_anomaly(True):
        loss.backward()


def with_compiled_autograd(model, loss):
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()


def twice(model, loss):
    loss.backward(retain_graph=True)
    loss.backward()


def after_freezing(model, loss):
    model.gate.weight.requires_grad_(False)
    loss.backward()
    model.gate.weight.requires_grad_(True)


def with_gradient(change):
    def step(model, loss):
        model.gate.weight.grad = change(model.gate.weight.grad)
        loss.backward()

    return step


ONLY_DOWN, BOTH = [1] * 2, [1, 2] * 2
STEPS = {
    "tensor hook": (hooked(lambda w, seen: w.register_hook(lambda g: seen.append(g.clone()) or g * 3)), ONLY_DOWN),
    "node's pre-hook": (hooked(lambda w, seen: accumulator(w).register_prehook(seen.append)), ONLY_DOWN),
    "node's hook": (hooked(lambda w, seen: accumulator(w).register_hook(lambda _, g: seen.append(g))), ONLY_DOWN),
    "hook after accumulation": (
        hooked(lambda w, seen: w.register_post_accumulate_grad_hook(lambda w: seen.append(w.grad.clone()))),
        BOTH,
    ),
    "autograd.grad": (lambda m, loss: torch.autograd.grad(loss, list(m.parameters())), []),
    "autograd.grad of a bias": (lambda m, loss: torch.autograd.grad(loss, m.up.bias), []),
    "inputs=": (lambda m, loss: loss.backward(inputs=[m.down.weight, m.up.weight]), ONLY_DOWN),
    "anomaly mode": (in_anomaly_mode, []),
    "compiled autograd": (with_compiled_autograd, []),
    "retain_graph": (twice, BOTH * 2),
    "frozen after the forward": (after_freezing, ONLY_DOWN),
    "one gradient dropped": (with_gradient(lambda gradient: None), ONLY_DOWN),
    "a gradient by columns": (with_gradient(lambda gradient: gradient.t().contiguous().t()), ONLY_DOWN),
}


@pytest.mark.filterwarnings("ignore:grad and param do not obey")
@pytest.mark.parametrize("name", STEPS)
def test_whatever_sees_or_diverts_a_gradient_works_as_before(graphs, added, device, name):
    step, expected = STEPS[name]
    with torch._functorch.config.patch(donated_buffer=False):
        Pair(gated(), device).follow(step, budget=1e-5 if device == "cpu" else 1e-4)
    assert added == expected


def test_deterministic_mode_always_rounds_one_way(graphs, added):
    torch.use_deterministic_algorithms(True)
    try:
        Pair(gated()).follow(budget=1e-30)
    finally:
        torch.use_deterministic_algorithms(False)
    assert not added


def scaled(m, x):
    return F.linear(m.gate(x), m.down.weight * 2).square().mean() + m.up(x.flip(0)).mean()


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda m, x: checkpoint(mlp, m, x, use_reentrant=False), BOTH),
        (lambda m, x: mlp(m, x) + mlp(m, x.flip(1)), []),
        (lambda m, x: mlp(m, x) + m.down.weight.square().sum(), [2] * 2),
        (scaled, [1, 1] * 2),
    ],
    ids=["checkpoint", "called twice", "weight decay in the loss", "computed weight"],
)
def test_a_gradient_with_further_terms_in_the_graph_is_left_to_autograd(graphs, added, function, expected):
    Pair(gated(function)).follow()
    assert added == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_head_that_is_tied_to_an_eager_embedding_gets_both_terms(graphs, added, device, dtype):
    model = Module(lambda m, x, labels: F.cross_entropy(m.head(x).float(), labels), head=nn.Linear(WIDTH, CLASSES))
    pair = Pair(model, device, dtype)
    pair.batches, run = torch.randint(CLASSES // 8, (3, 48), device=device), pair.run
    pair.run = lambda m, ids: run(m, F.embedding(ids.flip(0), m.head.weight), ids)
    pair.follow(budget=1e-4 if dtype.itemsize == 4 else 0.01)
    assert added == [1] * 2
