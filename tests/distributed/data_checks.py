"""DDP, FSDP2 and the FP8 all-gather against one process."""

import copy
import functools
import io
import itertools
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import fp8pass
from fp8pass._torch import accumulation
from fp8pass.cost import cards
from fp8pass.cost.cards import Rates
from fp8pass.distributed import enable_fp8_all_gather_
from fp8pass.distributed import shard as gathering
from fp8pass.passes.post_grad import accumulate_gradients
from fp8pass.passes.pre_grad import rewrite
from tests.distributed.case import BF16, Case, gated_layers, gradients, shard, stack, step, whole, world
from tests.experts import Mixture
from tests.harness import QUANTIZED, Module, Net, assert_close, block_layers, eager_fp8, error


def ddp(device, graphs, folder):
    model, backend = Net(3, width=384), fp8pass.fp8_backend(r"^blocks\.[02]", when="always")
    model.head = nn.Linear(384, 384)
    case = Case(model, block_layers(0, 2), device, 384, split={0: world(device)})
    plain, compiled = (  # with buckets small enough to split the graph
        torch.compile(nn.parallel.DistributedDataParallel(twin, bucket_cap_mb=2), backend=compiler)
        for twin, compiler in ((copy.deepcopy(model), "aot_eager"), (model, backend))
    )
    with mock.patch.object(rewrite, "decide", wraps=rewrite.decide) as decide:
        case.check(model, compiled)
    assert backend.report().converted == block_layers(0, 2) and graphs.count > 1
    assert [call.args[1].step_share < 0.7 for call in decide.call_args_list] == [True] * graphs.count
    assert (graphs.forward["_scaled_mm"], graphs.backward["_scaled_mm"]) == (4, 8)
    case.run(compiled), case.run(plain)  # the second step sets the buckets
    case.check_collectives(compiled, plain, 4)


def fsdp(device, graphs, folder, gather=False):
    """With mixed precision, and a verdict that differs between blocks."""
    mesh, model, backend = world(device), stack(3, 256), fp8pass.fp8_backend(r"^blocks\.[02]", when="always")
    case = Case(model, gated_layers(0, 2), device, 256, split={0: mesh}, dtype=torch.bfloat16)
    plain = shard(copy.deepcopy(model), mesh, mp_policy=BF16)
    if gather:
        assert enable_fp8_all_gather_(model, backend).converted == gated_layers(0, 2)
    compiled = torch.compile(shard(model, mesh, mp_policy=BF16), backend=backend)
    case.check(model, compiled)
    assert backend.report().converted == gated_layers(0, 2) and backend.report().total == 9
    assert (graphs.forward["_scaled_mm"], graphs.backward["_scaled_mm"]) == (3, 4)
    case.check_collectives(compiled, plain, 9)
    case.check_nothing_is_kept(compiled)


def _accumulates(case, model, call, set_sync, additions):
    """Two steps of three micro-batches, whose gradients add up to the case's, and of which only the last is reduced."""
    marked = mock.patch.object(accumulation, "mark_as_added", wraps=accumulation.mark_as_added)
    with mock.patch.object(accumulate_gradients, "LEAST_VALUES", 1), marked as mark:
        for _ in range(2):
            model.zero_grad()
            for index, share in enumerate((0.25, 0.5, 0.25)):
                set_sync(index == 2)
                step(call, case.x, case.grad * share * case.split[0].size())
            found = gradients(model)
            assert_close(found, {name: case.want[name] for name in found}, case.budget)
    assert mark.call_count == additions


def ddp_with_accumulation(device, graphs, folder):
    for options in ({}, {"gradient_as_bucket_view": True, "find_unused_parameters": True}):
        model = stack(2, 64)
        case = Case(model, gated_layers(0, 1), device, 64, split={0: world(device)})
        fp8pass.compile_(model, when="always", reuse_casts=bool(options), options={"triton.cudagraphs": False})
        parallel = nn.parallel.DistributedDataParallel(model, **options)
        _accumulates(case, model, parallel, functools.partial(setattr, parallel, "require_backward_grad_sync"), 16)


def fsdp_with_accumulation(device, graphs, folder):
    mesh, model = world(device), stack(2, 64)
    case = Case(model, gated_layers(0, 1), device, 64, split={0: mesh})
    fp8pass.compile_(model, when="always", reuse_casts=True)
    _accumulates(case, model, shard(model, mesh), model.set_requires_gradient_sync, 16)
    assert not graphs.forward["fp8pass.weight_casts"]  # they would be whole copies of sharded weights


def fsdp_with_fp8_all_gather(device, graphs, folder):
    with mock.patch.object(gathering, "quantize_each", wraps=gathering.quantize_each) as quantize:
        fsdp(device, graphs, folder, gather=True)
    assert {len(call.args[0]) for call in quantize.call_args_list} == {3}  # a block's weights, in one call
    quantizes = graphs.forward["fp8pass.quantize_rows"] + graphs.forward["fp8pass.fused_rows"]
    assert quantizes == 2  # the activations, and no weight


def padded_weights_are_not_kept_either(device, graphs, folder):
    mesh, model = world(device), Module(lambda m, x: m.a(x), a=nn.Linear(300, 300))
    case, backend = Case(model, "a", device, 300, split={0: mesh}), fp8pass.fp8_backend("", when="always")
    compiled = torch.compile(shard(model, mesh, reshard_after_forward=True), backend=backend)
    case.check(model, compiled)
    case.check_nothing_is_kept(compiled)


def all_gather_halves_the_bytes_whatever_the_cost_model_says(device, graphs, folder):
    mesh, model, backend = world(device), stack(2, 256), fp8pass.fp8_backend("blocks", recipe="rowwise")
    case = Case(model, gated_layers(0, 1), device, 256, split={0: mesh}, dtype=torch.bfloat16, recipe="rowwise")
    plain = shard(copy.deepcopy(model), mesh, mp_policy=BF16)
    enable_fp8_all_gather_(model, backend)
    compiled = torch.compile(shard(model, mesh, mp_policy=BF16), backend=backend)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cards, "rates_of", lambda device: Rates(780e12, 3.35e12))
        case.check(model, compiled)
    assert backend.report().converted == gated_layers(0, 1)
    assert 0.5 < case.check_collectives(compiled, plain, 6) <= 0.52


def all_gather_with_uneven_shards_and_dynamic_shapes(device, graphs, folder):
    """No width is a multiple of 16, and the second rank has no row of the last layer."""
    layers = {"a": nn.Linear(40, 51), "b": nn.Linear(51, 40), "c": nn.Linear(40, 1)}
    mesh, model = world(device), Module(lambda m, x: m.b(m.a(x).relu()) * m.c(x), **layers)
    case, backend = Case(model, layers, device, 40, split={0: mesh}), fp8pass.fp8_backend("")
    assert enable_fp8_all_gather_(model, backend).converted == list(layers)
    compiled = torch.compile(shard(model, mesh, reshard_after_forward=True), backend=backend, dynamic=True)
    case.check(model, compiled)
    assert compiled(case.x[:, :7].clone().requires_grad_()).shape[1] == 7 and graphs.forward["_scaled_mm"] == 3
    model.reshard()
    with torch.no_grad():  # outside compiled code, the layers read the gathered values
        assert QUANTIZED / 2 < error(model(case.x), case.mine(case.unquantized["output"])) < 0.08


def checkpoints_resume_with_and_without_us(device, graphs, folder):
    """From the meta device, with activation checkpointing, compiled block by block."""
    mesh, source = world(device), stack(2, 64)
    case = Case(source, gated_layers(0, 1), device, 64, split={0: mesh})

    def build(gather):
        with torch.device("meta"):
            model = stack(2, 64)
        for index, block in enumerate(model.blocks):
            model.blocks[index] = checkpoint_wrapper(block)
        if gather:
            backend = fp8pass.fp8_backend("blocks", model=model)
            enable_fp8_all_gather_(model, shared.setdefault("backend", backend))
            for block in model.blocks:
                block.compile(backend=shared["backend"])
        shard(model, mesh).to_empty(device=device)
        for parameter in model.parameters():
            nn.init.ones_(parameter)
        return model, torch.optim.AdamW(model.parameters(), 1e-2, foreach=True)

    def train(model, optimizer):
        optimizer.zero_grad()
        output = case.run(model)["output"]
        optimizer.step()
        return output

    def states(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def resume(model, optimizer, name):
        state = states(model, optimizer)
        dcp.load(state, checkpoint_id=folder / name)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        return model, optimizer

    shared = {}
    model, optimizer = build(gather=True)
    spread = {key: distribute_tensor(value, mesh, [Shard(0)]) for key, value in source.state_dict().items()}
    model.load_state_dict(spread, assign=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=True)
    case.check(model, model)
    assert shared["backend"].report().converted == gated_layers(0, 1) and graphs.count == 1
    assert graphs.forward["fp8pass.quantize_rows"] + graphs.forward["fp8pass.fused_rows"] == 2
    optimizer.step()

    torch.save(model.state_dict(), pickled := io.BytesIO())
    dcp.save(states(model, optimizer), checkpoint_id=folder / "ours")
    assert b"fp8pass" not in b"".join([pickled.getvalue(), *map(Path.read_bytes, (folder / "ours").glob("*.distcp"))])
    dcp.save(states(*resume(*build(gather=False), "ours")), checkpoint_id=folder / "theirs")
    resumed = resume(*build(gather=True), "theirs")
    outputs = [[train(*run) for _ in range(2)] for run in ((model, optimizer), resumed)]
    assert all(map(torch.equal, *outputs)) and error(*outputs[0]) > QUANTIZED and graphs.count == 1

    fresh = eager_fp8(source, gated_layers(0, 1))  # the gathered weights follow the optimizer
    fresh.load_state_dict({key: whole(value) for key, value in model.state_dict().items()})
    assert error(model(case.x), fresh(case.x)) < case.budget


def all_gather_refuses_shards_that_split_rows(device, graphs, folder):
    model, backend = Net().to(device), fp8pass.fp8_backend("blocks")
    enable_fp8_all_gather_(model, backend)
    fully_shard(model, mesh=world(device), shard_placement_fn=lambda weight: Shard(weight.dim() - 1))
    with pytest.raises(RuntimeError, match=r"whole rows of the 64 x 32 weight of blocks.0.a .* Shard\(0\)"):
        model(torch.randn(4, 32, device=device))
    with pytest.raises(ValueError, match="already sharded; call enable_fp8_all_gather_ before fully_shard"):
        enable_fp8_all_gather_(model, backend)


def sharded_experts(device, graphs, folder):
    mesh, model = world(device), Module(lambda m, x: m.blocks[0](x), blocks=nn.ModuleList([Mixture(128, 128)]))
    case, backend = (
        Case(model, [], device, 128, split={0: mesh}, dtype=torch.bfloat16),
        fp8pass.fp8_backend("blocks", when="always"),
    )
    twin = copy.deepcopy(model).bfloat16()
    plain = shard(copy.deepcopy(model), mesh, mp_policy=BF16)
    case.want = step(torch.compile(twin, backend=backend), *case.batch) | gradients(twin)
    compiled = torch.compile(shard(model, mesh, mp_policy=BF16), backend=backend)
    case.check(model, compiled)
    assert backend.report().converted == ["blocks.0.experts.gate_up", "blocks.0.experts.down"]
    assert graphs.backward["fp8pass.expert_matmul"] == graphs.backward["fp8pass.expert_wgrad"] == 2 * graphs.count
    case.check_collectives(compiled, plain, 3)
    case.check_nothing_is_kept(compiled)


def pretraining_example_resumes_where_it_stopped(device, graphs, folder):
    from examples import pretrain

    def run(name):
        return pretrain.train(device, folder / name, steps=6, micro_batches=2, save_every=2)

    unbroken = dict(run("unbroken"))
    assert unbroken[6] < 0.9 * unbroken[1] and graphs.backward["_scaled_mm"] >= 8
    assert dict(itertools.islice(run("stopped"), 3)) == {step: unbroken[step] for step in (1, 2, 3)}
    (folder / "stopped" / "step-00000004").mkdir(exist_ok=True)  # as an interrupted save leaves it
    assert dict(run("stopped")) == {step: unbroken[step] for step in (3, 4, 5, 6)}
