"""Whole layers of experts through the backend."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fp8pass
from fp8pass.cost.cards import named_gpu, rates_of
from fp8pass.cost.linears import Work, break_even
from fp8pass.recipes import ROWWISE_FP8_WGRAD
from tests.experts import FAMILIES, Mixture, Routed, family, on_each_device, routed_batch
from tests.harness import Module, assert_fp8, error, results

LAYER, ALONE = "fp8pass.experts", "fp8pass.grouped_linear"
MATMUL, WGRAD = "fp8pass.expert_matmul", "fp8pass.expert_wgrad"


def compiled(model, filter="", dynamic=None, mode=None, **options):
    backend = fp8pass.fp8_backend(filter, when="always", **options)
    return torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic, mode=mode), backend


def rewritten(model, *inputs, **options):
    """The results of the graph that the pass leaves, which is run as it is."""
    return results(model, *inputs, call=compiled(model, **options)[0])


@pytest.fixture
def uncompiled(graphs, monkeypatch):
    """Stop after the rewrite."""
    monkeypatch.setattr("fp8pass._torch.inductor.compile_graph", lambda gm, inputs, settings: gm.forward)
    return graphs


@on_each_device
@pytest.mark.parametrize("name", FAMILIES)
def test_each_familys_experts_become_one_op_and_its_router_stays(uncompiled, name, device):
    model, x = family(name).to(device), torch.randn(2, 40, 32, device=device).bfloat16()
    call, backend = compiled(model, filter=r"\.experts|gate$|router")
    assert_fp8(results(model, x, call=call), results(model, x))
    assert backend.report().converted == ["block.experts.gate_up_proj", "block.experts.down_proj"]
    assert uncompiled.after[LAYER] == 1 and uncompiled.before["_grouped_mm"] + uncompiled.before["bmm"] == 2
    assert not any(uncompiled.after[op] for op in ("_grouped_mm", "bmm", ALONE, "sort", "histc"))


def test_another_ranks_experts_add_nothing(uncompiled):
    experts = family("gpt-oss").block.experts
    experts._is_expert_parallel, batch = True, routed_batch(50, experts=(0, 1, 4))
    assert_fp8(rewritten(experts, *batch), results(experts, *batch))
    assert uncompiled.after[LAYER] == 1 and not uncompiled.after["sort"]


@on_each_device
def test_a_negative_choice_goes_to_the_first_expert_as_it_does_eagerly(uncompiled, device):
    model, batch = Routed().bfloat16().to(device), routed_batch(90, device, experts=(-1, 0, 2, -3))
    assert_fp8(rewritten(model, *batch), results(model, *batch))
    assert uncompiled.after[LAYER] == 1 and not uncompiled.after["sort"]


@on_each_device
@pytest.mark.parametrize("name", ["Mixtral", "gpt-oss"])
def test_a_negative_choice_of_frozen_experts_goes_to_the_first_too(name, device):
    plain = family(name, implementation="batched_mm").to(device).block.experts.requires_grad_(False)
    plain._is_expert_parallel = True  # every release of transformers then clamps the choices
    model, batch = copy.deepcopy(plain), routed_batch(90, device, experts=(-1, 0, 2))
    fp8pass.quantize_(model, "float8", filter="", progress=False)
    assert_fp8(results(model, *batch), results(plain, *batch))
    with torch.no_grad():
        assert error(model(*batch), plain(*batch)) < 0.1


@pytest.mark.parametrize(("lowest", "layers"), [(None, 0), (0, 1)])
def test_a_bias_that_a_negative_choice_takes_from_another_expert_is_kept(uncompiled, lowest, layers):
    def forward(m, x, choices, weights):
        ordered, order = choices.flatten().sort()
        offsets = torch.searchsorted(ordered, torch.arange(4), right=True).int()
        h = F.grouped_mm(x[order // 2], m.e.gate_up.mT, offs=offsets) + m.bias[ordered.clamp(lowest, 3)]
        gate, up = h.chunk(2, -1)
        y = F.grouped_mm(F.silu(gate) * up, m.e.down, offs=offsets)
        return (y[order.argsort()].view(-1, 2, 32) * weights[..., None]).sum(1)

    model = Module(forward, e=Routed(), bias=torch.nn.Parameter(torch.randn(4, 96))).bfloat16()
    batch = routed_batch(60, experts=(-1, 0, 2))
    assert_fp8(rewritten(model, *batch), results(model, *batch))
    assert (uncompiled.after[LAYER], uncompiled.after[ALONE]) == (layers, 2 - 2 * layers)


@on_each_device
def test_one_graph_takes_any_routing_and_token_count(graphs, device):
    model = Routed().bfloat16().to(device)
    call, _ = compiled(model, dynamic=True)
    for count, experts in ((37, (0, 2, 3)), (3, (0, 1)), (300, (2,))):
        batch = routed_batch(count, device, experts=experts)
        got = results(model, *batch, call=call)
        assert_fp8(got, results(model, *batch))
    assert not got["gate_up"][0].any() and not got["down"][3].any()
    assert (graphs.count, graphs.forward[MATMUL], graphs.backward[MATMUL], graphs.backward[WGRAD]) == (1, 2, 2, 2)
    assert not any((graphs.forward + graphs.backward)[op] for op in ("_local_scalar_dense", "sort", "_grouped_mm"))
    saved = [node.meta["val"] for node in graphs.modules["backward"][0].graph.find_nodes(op="placeholder")]
    assert all(value.dim() == 2 for value in saved if getattr(value, "dtype", None) == torch.float8_e4m3fn)


@on_each_device
@pytest.mark.parametrize(
    ("spelling", "activation", "recipe"),
    [("scatter", F.silu, "rowwise"), ("gather", lambda g: F.gelu(g, approximate="tanh"), "rowwise_fp8_wgrad")],
    ids=["scatter and a bf16 weight gradient", "GEGLU"],
)
def test_plain_grouped_matmuls_are_matched_with_their_routing(uncompiled, spelling, activation, recipe, device):
    model, batch = Routed(spelling, activation=activation).bfloat16().to(device), routed_batch(90, device)
    assert_fp8(rewritten(model, *batch, recipe=recipe), results(model, *batch))
    assert uncompiled.after[LAYER] == 1 and not uncompiled.after["sort"] + uncompiled.after["argsort"]


def test_routing_that_is_not_known_stays_around_the_op(uncompiled):
    model, x = Mixture(activation=F.silu).bfloat16(), torch.randn(70, 32).bfloat16()
    assert_fp8(rewritten(model, x), results(model, x))
    assert (uncompiled.after[LAYER], uncompiled.after["sort"]) == (1, 1)


def layer(change):
    """A routed layer in which `change(name, value)` may replace each step's value."""

    def forward(m, x, choices, weights):
        ordered, order = choices.flatten().sort()
        offsets = change("offsets", torch.searchsorted(ordered, torch.arange(4), right=True).int())
        h = change("h", F.grouped_mm(x[change("tokens", order // 2)], m.e.gate_up.mT, offs=offsets))
        change("x", x)
        gate, up = h.chunk(2, -1)
        y = change("y", F.grouped_mm(change("a", F.silu(gate) * up), m.e.down, offs=offsets))
        result = (y[change("back", order.argsort())].view(-1, 2, 32) * weights[..., None]).sum(1)
        return result + h.mean() if change("reads h", None) else result

    return Module(lambda m, x, *routing: forward(m, x * 1, *routing), e=Routed()).bfloat16()


NEAR_MISSES = {  # the step, what becomes of it, and how many layers and lone stacks are left
    "tokens": (lambda v: v.flip(0), 1, 0),
    "offsets": (lambda v: v.clamp_(min=5), 1, 0),
    "back": (lambda v: v.roll(1), 1, 0),
    "y": (lambda v: v.mul_(2), 1, 0),
    "x": (lambda v: v.zero_(), 1, 0),
    "h": (lambda v: v + 0.5, 0, 2),
    "a": (lambda v: v * 1.01, 0, 2),
    "reads h": (lambda v: True, 0, 2),
}


@pytest.mark.parametrize("step", NEAR_MISSES)
def test_a_near_miss_keeps_what_differs(uncompiled, step):
    altered, layers, stacks = NEAR_MISSES[step]
    model, batch = layer(lambda name, value: altered(value) if name == step else value), routed_batch(60)
    assert_fp8(rewritten(model, *batch), results(model, *batch))
    assert (uncompiled.after[LAYER], uncompiled.after[ALONE], uncompiled.after["sort"]) == (layers, stacks, 1)


def test_the_error_is_that_of_lone_stacks(uncompiled, monkeypatch):
    model, batch = Routed(width=128, hidden=64).bfloat16(), routed_batch(256, width=128)
    want, whole = results(model, *batch), rewritten(model, *batch)
    torch.compiler.reset()
    monkeypatch.setattr("fp8pass.passes.pre_grad.experts.match_layer", lambda *sites: None)
    apart = rewritten(model, *batch)
    assert (uncompiled.after[LAYER], uncompiled.after[ALONE]) == (1, 2)
    for name in want:
        assert error(whole[name], want[name]) < (1.2 if name == "input 2" else 1.05) * error(apart[name], want[name])


def test_the_cost_model_takes_small_experts_only_with_enough_tokens():
    card, work = rates_of(named_gpu("H100")), Work(2048, (1536, 2048), True, True, ROWWISE_FP8_WGRAD, 128, 8)
    assert 2048 < break_even(card, work) / 8 < 8192
    assert break_even(card, work._replace(chosen=0)) > break_even(card, work)


def test_one_selected_stack_of_a_bmm_is_converted_alone(uncompiled):
    model, x = family("Llama 4"), torch.randn(40, 32).bfloat16()
    assert_fp8(rewritten(model, x, filter=r"\.experts.down"), results(model, x))
    assert (uncompiled.after["fp8pass.batched_linear"], uncompiled.after["bmm"]) == (1, 1)


def test_a_checkpoint_recomputes_only_the_first_matmul_and_frozen_stacks_get_no_gradient(graphs):
    model = Module(lambda m, *batch: checkpoint(m.e, *batch, use_reentrant=False), e=Routed()).bfloat16()
    model.requires_grad_(False)
    batch = routed_batch(50)
    assert_fp8(rewritten(model, *batch), results(model, *batch))
    assert (graphs.forward[MATMUL], graphs.backward[MATMUL], graphs.backward[WGRAD]) == (2, 3, 0)


def test_a_nan_reaches_its_own_token_and_experts_only(uncompiled):
    model, (x, choices, weights) = Routed().bfloat16(), routed_batch(40)
    x[7, 3], choices[7] = torch.nan, 0
    got = rewritten(model, x, choices, weights)
    assert got["output"].isnan().any(1).nonzero().tolist() == [[7]]
    assert got["down"].isnan().flatten(1).any(1).tolist() == [True, False, False, False]


@pytest.mark.parametrize("device", on_each_device.args[1][1:])
def test_a_cuda_graph_follows_the_routing_of_each_replay(device):
    model = Routed().bfloat16().to(device)
    call, _ = compiled(model, mode="reduce-overhead")
    for experts in ((0, 1, 2, 3), (0, 1), (3,), (1, 2), (0,)):
        batch = routed_batch(200, device, experts=experts)
        torch.compiler.cudagraph_mark_step_begin()
        assert_fp8(results(model, *batch, call=call), results(model, *batch))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
