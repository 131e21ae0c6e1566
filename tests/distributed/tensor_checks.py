"""Tensor and sequence parallelism, alone and under FSDP2, against one process."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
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
from tests.distributed.case import Case, gated_layers, shard, stack, world
from tests.harness import Module, error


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


def example(device, graphs, folder):
    from examples import fsdp_tensor_parallel

    report, losses = fsdp_tensor_parallel.train(device, tensor_parallel=2, steps=6)
    assert len(report.converted) == 15 and "head.logits" in report.converted
    assert losses[-1] < 0.9 * losses[0] and graphs.backward["_scaled_mm"] >= 8
