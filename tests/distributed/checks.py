"""Each engine against one process. test_ranks.py launches these checks."""

import copy
import io
import json
import os
import sys
import traceback
from collections import Counter
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import fp8pass
from fp8pass.distributed import enable_fp8_all_gather_
from fp8pass.passes import cost, rewrite
from tests.experts import Mixture
from tests.harness import QUANTIZED, Graphs, Module, Net, assert_close, block_layers, eager_fp8, error, fp8_warnings

BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


class Gated(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate, self.up = nn.Linear(width, hidden, bias=False), nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.ffn = nn.RMSNorm(width), Gated(width, 2 * width)

    def forward(self, x):
        return x + self.ffn(self.norm(x))


def gated_layers(*indices):
    return [f"blocks.{index}.ffn.{name}" for index in indices for name in ("gate", "up", "down")]


def stack(depth, width):
    def forward(model, x):
        for block in model.blocks:
            x = block(x)
        return x

    return Module(forward, blocks=nn.ModuleList(Block(width) for _ in range(depth)))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def step(call, x, grad):
    x = x.detach().requires_grad_()
    output = call(x)
    output.backward(grad.to(output.dtype))
    return {"output": output.detach().float() + 0, "input": x.grad.float() + 0}  # this waits for any collective


def gradients(model):
    named = {name.replace("_checkpoint_wrapped_module.", ""): p for name, p in model.named_parameters()}
    return {name: whole(parameter.grad).float() for name, parameter in named.items()}


class Case:
    """A batch, this rank's part of it, and what one process makes of all of it."""

    def __init__(self, model, layers, device, width, *, split=None, dtype=torch.float32, recipe="rowwise_fp8_wgrad"):
        """`split` lists the meshes that divide the batch and the sequence."""
        self.split, self.device = split or {}, device
        model.bfloat16().float().to(device)  # so that mixed precision starts from the same values
        x, grad = (torch.randn(4, 10, width).to(device, dtype) for _ in range(2))
        twins = [eager_fp8(model, layers, recipe) if layers else copy.deepcopy(model), copy.deepcopy(model)]
        self.want, self.unquantized = (step(twin.to(dtype), x, grad) | gradients(twin) for twin in twins)
        self.batch, self.x, self.grad = (x, grad), self.mine(x), self.mine(grad)
        # On a GPU, compiled kernels round otherwise than eager ones, and FP8 magnifies that.
        self.budget = 0.06 if device == "cuda" else 5e-3 if dtype == torch.float32 else 0.04

    def mine(self, tensor):
        for axis, mesh in self.split.items():
            tensor = tensor.chunk(mesh.size(), axis)[mesh.get_local_rank()]
        return tensor.clone(memory_format=torch.contiguous_format)

    def run(self, call):
        return step(call, self.x, self.grad)

    def check(self, model, call):
        model.zero_grad()
        replicas = self.split[0].size() if 0 in self.split else 1  # data parallelism averages the gradients
        got = self.run(call) | {name: grad * replicas for name, grad in gradients(model).items()}
        want, unquantized = (
            found | {key: self.mine(found[key]) for key in ("output", "input")}
            for found in (self.want, self.unquantized)
        )
        assert_close(got, want, self.budget)
        assert max(error(got[name], unquantized[name]) for name in got) > 2 * QUANTIZED

    def traffic(self, call):
        """How often a step calls each collective, and the bytes that this rank gives to its all-gathers."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            self.run(call)
        events = [event for event in profile.profiler.kineto_results.events() if event.name().startswith("c10d::")]
        sizes = {"unsigned char": 1, "c10::BFloat16": 2, "float": 4}
        gathers = [event for event in events if "gather" in event.name() and event.shapes()[1]]
        sent = sum(torch.Size(event.shapes()[1]).numel() * sizes[event.dtypes()[1]] for event in gathers)
        return Counter(event.name() for event in events), sent

    def check_collectives(self, call, plain, expected):
        """The counts are those of the same model without fp8pass. Returns the bytes gathered, as a share of its."""
        if dist.get_world_size() == 1:  # it skips most collectives
            return None
        self.run(plain)
        (counts, sent), (plain_counts, plain_sent) = self.traffic(call), self.traffic(plain)
        assert counts == plain_counts, (counts, plain_counts)
        assert counts.total() == expected, counts
        return sent / plain_sent if plain_sent else None

    def check_nothing_is_kept(self, call):
        """Of the tensors as large as a weight that the forward saves, none still has storage when it is over."""
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda value: saved.append(value) or value, lambda value: value):
            output = call(self.x.detach().requires_grad_())
        large = [tensor for tensor in saved if tensor.numel() >= 2**16]
        assert large and not [(tensor.shape, tensor.dtype) for tensor in large if tensor.untyped_storage().nbytes()]
        output.backward(self.grad)


def world(device):
    return init_device_mesh(device, (dist.get_world_size(),))


def shard(model, mesh, **options):
    for module in [*getattr(model, "blocks", ()), model]:
        fully_shard(module, mesh=mesh, **options)
    return model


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
    assert [call.args[1].bucket for call in decide.call_args_list] == [True] * graphs.count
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


def fsdp_with_fp8_all_gather(device, graphs, folder):
    fsdp(device, graphs, folder, gather=True)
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
        patch.setattr(cost, "describe_card", lambda device: cost.Card(780e12, 3.35e12))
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


def tensor_parallel(device, graphs, folder):
    """With biases, uneven shards and a checkpoint."""

    def forward(model, x):
        return torch.utils.checkpoint.checkpoint(lambda x: model.b(model.a(x).relu()), x, use_reentrant=False)

    mesh, model = world(device), Module(forward, a=nn.Linear(48, 75), b=nn.Linear(75, 48))
    case, backend = Case(model, "ab", device, 48), fp8pass.fp8_backend("", when="always")
    plan = {"a": ColwiseParallel(use_local_output=False), "b": RowwiseParallel()}
    plain = parallelize_module(copy.deepcopy(model), mesh, plan)
    compiled = torch.compile(parallelize_module(model, mesh, plan), backend=backend)
    case.check(model, compiled)
    assert (graphs.forward["_scaled_mm"], graphs.backward["_scaled_mm"]) == (2, 5)
    half = -(-75 // mesh.size())
    assert [d.shape for d in backend.report().decisions if d.converted] == [f"40 x 48 x {half}", f"40 x {half} x 48"]
    assert all(parameter.grad.placements == parameter.placements for parameter in model.parameters())
    case.check_collectives(compiled, plain, 2)
    with torch.inference_mode():
        for length in (7, 9) if device == "cpu" else ():  # the GPU run is kept to one compile
            got = compiled(case.x[:, :length].clone())
            assert error(got, case.want["output"][:, :length]) < case.budget


def split_sequences(model, mesh):
    plan = {
        "norm": SequenceParallel(),
        "ffn": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        "ffn.gate": ColwiseParallel(),
        "ffn.up": ColwiseParallel(),
        "ffn.down": RowwiseParallel(output_layouts=Shard(1)),
    }
    for block in model.blocks:
        parallelize_module(block, mesh, plan)
    return model


def sequence_parallel(device, graphs, folder):
    mesh, model, backend = world(device), stack(1, 64), fp8pass.fp8_backend("blocks", when="always")
    case = Case(model, gated_layers(0), device, 64, split={1: mesh})
    plain = split_sequences(copy.deepcopy(model), mesh)
    compiled = torch.compile(split_sequences(model, mesh), backend=backend, fullgraph=True)
    case.check(model, compiled)
    assert backend.report().converted == gated_layers(0)
    assert (graphs.forward["_scaled_mm"], graphs.backward["_scaled_mm"]) == (3, 4)  # gate and up still share
    case.check_collectives(compiled, plain, 4)


def replicated_weights_and_other_placements(device, graphs, folder):
    def forward(model, x):
        tokens = DTensor.from_local(x.flatten(0, 1), mesh, [Shard(0)])
        return model.b(model.a(tokens)).redistribute(placements=[Shard(0)]).to_local().view_as(x)

    mesh, model = world(device), Module(lambda m, x: m.b(m.a(x)), a=nn.Linear(32, 32), b=nn.Linear(32, 32))
    case, backend = Case(model, "a", device, 32, split={1: mesh}), fp8pass.fp8_backend("", when="always")
    for layer, placement in ((model.a, Replicate()), (model.b, Shard(0))):
        for name, parameter in list(layer.named_parameters()):
            setattr(layer, name, nn.Parameter(distribute_tensor(parameter, mesh, [placement])))
    model.function = forward
    case.check(model, torch.compile(model, backend=backend))
    assert backend.report().converted == ["a"] and "need a redistribution" in backend.report().skipped["b"]


def tensor_parallel_with_weights_stored_as_in_by_out(device, graphs, folder):
    """Spelled with `@`, in int8, and with dynamic shapes."""

    def forward(model, x):
        hidden = (DTensor.from_local(x, mesh, [Replicate()]) @ model.a).relu()
        return (hidden @ model.b).full_tensor()

    weights = {"a": nn.Parameter(torch.randn(32, 64) / 6), "b": nn.Parameter(torch.randn(64, 32) / 8)}
    mesh, model = world(device), Module(lambda m, x: (x @ m.a).relu() @ m.b, **weights)
    case, backend = Case(model, [], device, 32), fp8pass.fp8_backend("", recipe={"a": "rowwise", "b": "switchback"})
    case.budget, model.function = 0.2, forward  # against unquantized results
    for name, axis in (("a", 1), ("b", 0)):
        setattr(model, name, nn.Parameter(distribute_tensor(getattr(model, name), mesh, [Shard(axis)])))
    case.check(model, torch.compile(model, backend=backend, dynamic=True))
    assert backend.report().converted == ["a", "b"] and graphs.forward["_scaled_mm"] == 1


def two_dimensions(device, graphs, folder):
    """FSDP2 with the FP8 all-gather, over tensor and sequence parallelism."""
    ranks = dist.get_world_size()
    across = 2 if ranks == 4 else 1
    mesh = init_device_mesh(device, (ranks // across, across), mesh_dim_names=("data", "tensor"))
    model = stack(2, 64)
    case = Case(model, gated_layers(0, 1), device, 64, split={0: mesh["data"], 1: mesh["tensor"]})
    plain = shard(split_sequences(copy.deepcopy(model), mesh["tensor"]), mesh["data"])
    backend = fp8pass.compile_(split_sequences(model, mesh["tensor"]), "blocks", regional=True, when="always")
    assert enable_fp8_all_gather_(model, backend).converted == gated_layers(0, 1)
    case.check(shard(model, mesh["data"]), model)
    assert backend.report().converted == gated_layers(0, 1)
    assert graphs.forward["_scaled_mm"] == 3 * graphs.count and graphs.backward["_scaled_mm"] == 4 * graphs.count
    share_of_fp32 = case.check_collectives(model, plain, 16)
    assert ranks == 1 or share_of_fp32 < 0.3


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
    assert graphs.backward["fp8pass.grouped_matmul"] == 4 * graphs.count
    case.check_collectives(compiled, plain, 3)
    case.check_nothing_is_kept(compiled)


def example(device, graphs, folder):
    from examples import fsdp_tensor_parallel

    report, losses = fsdp_tensor_parallel.train(device, tensor_parallel=2, steps=6)
    assert len(report.converted) == 14 and losses[-1] < 0.9 * losses[0] and graphs.backward["_scaled_mm"] >= 8


CHECKS = {
    2: [
        ddp,
        fsdp,
        fsdp_with_fp8_all_gather,
        padded_weights_are_not_kept_either,
        all_gather_halves_the_bytes_whatever_the_cost_model_says,
        all_gather_with_uneven_shards_and_dynamic_shapes,
        checkpoints_resume_with_and_without_us,
        tensor_parallel,
        sequence_parallel,
        replicated_weights_and_other_placements,
        tensor_parallel_with_weights_stored_as_in_by_out,
        sharded_experts,
        all_gather_refuses_shards_that_split_rows,
    ],
    4: [two_dimensions, example],
}


def run(check, device, folder):
    torch.manual_seed(0)
    torch.compiler.reset()
    with pytest.MonkeyPatch.context() as patch, fp8_warnings() as messages:
        check(device, Graphs(patch), folder)
    assert not messages, messages


def run_rank(rank, ranks, folder, rendezvous):
    """Writes what became of each check. It stops at a failure, since the other ranks may be waiting for it."""
    dist.init_process_group("gloo", rendezvous, timedelta(minutes=3), ranks, rank)
    outcomes = {}
    for check in CHECKS[ranks]:
        try:
            run(check, "cpu", folder)
            outcomes[check.__name__] = "passed"
        except BaseException:
            outcomes[check.__name__] = traceback.format_exc()
            raise
        finally:
            (folder / f"rank{rank}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    folder, ranks = Path(sys.argv[1]), int(sys.argv[2])
    if "RANK" in os.environ:
        run_rank(int(os.environ["RANK"]), ranks, folder, "env://")
    else:  # forked ranks share the imports of a first compile, which take longer than their checks
        with pytest.MonkeyPatch.context() as patch, torch.no_grad():  # autograd's threads would not survive a fork
            Graphs(patch)
            torch.compile(Net(1), backend=fp8pass.fp8_backend())(torch.randn(4, 32))
        arguments = (ranks, folder, f"file://{folder}/store")
        torch.multiprocessing.start_processes(run_rank, arguments, ranks, start_method="fork")
