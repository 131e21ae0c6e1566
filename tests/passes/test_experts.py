"""Grouped matmuls through the backend."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fp8pass
from fp8pass.cost import cards, linears
from fp8pass.cost.cards import Rates
from fp8pass.ops import support
from fp8pass.recipes import ROWWISE_FP8_WGRAD
from tests.experts import Experts, Mixture, on_each_device
from tests.harness import Module, assert_fp8, fp8_warnings, results

STACKS, MATMUL = ["experts.gate_up", "experts.down"], "fp8pass.expert_matmul"
WGRAD = "fp8pass.expert_wgrad"
H100 = Rates(flops=780e12, bandwidth=3.35e12)


def tokens(count, device="cpu"):
    return torch.randn(count, 32, device=device).bfloat16()


def fixed(device="cpu", hidden=48):
    """Routing that no rounding can change."""
    model = Module(lambda m, x: m.experts(x, m.ends.clamp(max=len(x))), experts=Experts(32, hidden, 4)).bfloat16()
    model.register_buffer("ends", torch.tensor([5, 5, 150, 9999], dtype=torch.int32))
    return model.to(device)


def test_one_graph_takes_any_routing_and_token_count(graphs):
    model, backend = Mixture().bfloat16(), fp8pass.fp8_backend("")
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for count in (37, 3, 200):
        x = tokens(count)
        assert_fp8(results(model, x, call=compiled), results(model, x))
    report = backend.report()
    assert report.converted == STACKS and "router" in report.skipped["router"]
    assert report.decisions[-1].shape == "any x 48 x 32 (4 experts)"
    assert (graphs.count, graphs.forward[MATMUL], graphs.backward[MATMUL], graphs.backward[WGRAD]) == (1, 2, 2, 2)
    assert not graphs.after["_grouped_mm"] and not (graphs.forward + graphs.backward)["_local_scalar_dense"]
    assert graphs.kernels("forward") and graphs.kernels("backward")  # the activation is quantized where it is made


@on_each_device
def test_compiled_experts_never_wait_for_the_device(graphs, device):
    model, x, backend = fixed(device), tokens(300, device), fp8pass.fp8_backend("", when="always")
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    assert_fp8(results(model, x, call=compiled), results(model, x))
    assert backend.report().converted == STACKS and graphs.backward[MATMUL] == graphs.backward[WGRAD] == 2
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            compiled(x.requires_grad_()).backward(x.detach())
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_a_token_count_that_depends_on_data_may_be_zero(graphs):
    inner, backend = fixed(), fp8pass.fp8_backend("")
    model = Module(lambda m, x, keep: m.experts(x[keep], keep.cumsum(0)[2::3].int()), experts=inner.experts)
    compiled, x = torch.compile(model, backend=backend, fullgraph=True), tokens(12)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        keep = torch.arange(12) % 5 > 0
        assert_fp8(results(model, x, keep, call=compiled), results(model, x, keep))
        nothing = results(model, x, torch.zeros(12, dtype=torch.bool), call=compiled)
    assert not any(value.any() for value in nothing.values()) and graphs.forward[MATMUL] == 2


@pytest.mark.parametrize(("saved", "matmuls"), [([], 5), ([torch.ops.aten._grouped_mm.default], 4)])
def test_a_selective_checkpoint_that_saves_grouped_matmuls_still_does(graphs, saved, matmuls):
    model, x = fixed(), tokens(200)
    contexts, experts = functools.partial(create_selective_checkpoint_contexts, saved), model.function
    want = results(model, x)
    model.function = lambda m, x: checkpoint(experts, m, x, use_reentrant=False, context_fn=contexts)
    assert_fp8(results(model, x, call=torch.compile(model, backend=fp8pass.fp8_backend(""))), want)
    assert graphs.backward[MATMUL] + graphs.backward[WGRAD] == matmuls


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("tensorwise", "not the recipe 'tensorwise'"),
        ("int8_training", "not the recipe 'int8_training'"),
        ("mxfp8", "not the recipe 'mxfp8'"),
        ("ragged", "needs multiples of 16"),
        ("failing kernel", "returns wrong values"),
        ("small", "when='always' converts it"),
    ],
)
def test_experts_that_are_left_alone_have_a_reason_and_their_own_results(graphs, monkeypatch, case, reason):
    monkeypatch.setattr(cards, "rates_of", lambda device: H100 if case == "small" else None)
    if case == "failing kernel":
        monkeypatch.setitem(vars(support.CPU), "why_no_grouped_matmul", "it returns wrong values")
    model, x = fixed(hidden=24 if case == "ragged" else 48), tokens(200)
    backend = fp8pass.fp8_backend("down", recipe=case if "recipe" in reason else "rowwise")
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(model, backend=backend)(x), model(x), atol=0.03, rtol=0.02)
    assert reason in backend.report().skipped["experts.down"] and not graphs.forward[MATMUL]


def test_as_lone_stacks_large_experts_win_and_many_small_ones_do_not():
    def break_even(experts, inputs, outputs):
        return linears.break_even(H100, linears.Work(inputs, (outputs,), True, True, ROWWISE_FP8_WGRAD, experts)) or 1e9

    assert 1024 < break_even(8, 4096, 28672) < 16384 and 1024 < break_even(8, 14336, 4096) < 16384
    assert min(break_even(128, 2048, 1536), break_even(128, 768, 2048)) > 8 * 16384


def test_frozen_stacks_and_products_of_activations_are_no_sites(graphs):
    model, x, backend = fixed(), tokens(200), fp8pass.fp8_backend("")
    fp8pass.quantize_(model, "float8_weight_only", filter="gate_up")
    experts = model.function
    model.function = lambda m, x: F.grouped_mm(experts(m, x), x[:128].view(4, 32, 32), offs=m.ends.clamp(max=200))
    torch.compile(model, backend=backend, fullgraph=True)(x)
    assert (graphs.after["_grouped_mm"], graphs.after["fp8pass.grouped_linear"]) == (2, 1)
    assert [(d.name, d.frozen) for d in backend.report().decisions] == [("experts.down", False), (STACKS[0], True)]


def test_a_stack_that_no_grouped_matmul_reads_is_reported(graphs):
    model = Module(lambda m, x: m.a(x).view(4, -1, 32) @ m.stack, a=nn.Linear(32, 32), num_experts=4)
    model.stack, backend = nn.Parameter(torch.randn(4, 32, 32)), fp8pass.fp8_backend("")
    with fp8_warnings() as messages:
        torch.compile(model, backend=backend)(torch.randn(8, 32))
    reason = backend.report().skipped["stack"]  # only transformers' own classes can switch their implementation
    assert reason.endswith("no compiled F.grouped_mm reads; exclude it") and len(messages) == 1
