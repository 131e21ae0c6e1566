"""Frozen models under FSDP2 and DDP. test_distributed.py runs these checks on one rank, and on two."""

import copy
import io
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import fp8pass
from fp8pass.frozen.sharding import FrozenShard
from tests.harness import Module, error


def frozen(recipe, device, seed=0):
    """Two ranks split the 261 rows unevenly, and inside a block of 128. The stack of three experts is uneven too."""
    torch.manual_seed(seed)
    experts = Module(lambda m, x: x @ m.up[2].t(), up=nn.Parameter(torch.randn(3, 32, 32) / 6), num_experts=3)
    block = nn.Sequential(nn.Linear(32, 261), nn.Tanh(), nn.Linear(261, 32), experts)
    model = nn.Sequential(nn.Linear(32, 32), block, nn.Linear(32, 1)).to(device)
    assert len(fp8pass.quantize_(model, recipe, filter="^[12]").converted) == 4
    return model


def sharded(model, device, dtype=None):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for module in (model[1], model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
    return model


def batch(device):
    return torch.randn(9, 32, generator=torch.Generator().manual_seed(5)).to(device)


def fsdp_shards_the_stored_bytes_and_trains_the_rest(device, folder):
    for recipe in ("float8", "float8_static", "float8_blockwise", "int4_wo"):
        whole, x = frozen(recipe, device), batch(device)
        model = sharded(copy.deepcopy(whole), device)
        shard = model[1][0].weight.to_local()
        assert (
            type(shard) is FrozenShard
            and shard.nbytes < 0.6 * whole[1][0].weight.nbytes * 2 / dist.get_world_size() + 1100
        )
        for _ in range(2):  # the second step fills buffers that the first has freed
            got, want = model(x), whole(x)
            assert torch.equal(got, want), recipe
            got.sum().backward()
            want.sum().backward()
        assert error(model[0].weight.grad.full_tensor(), whole[0].weight.grad) < 1e-5
        assert error(sharded(copy.deepcopy(whole), device, torch.bfloat16)(x), want) < 0.1


def fsdp_blocks_compile(device, folder):
    """On a GPU compiled layers take other kernels than eager ones, so the whole model is compiled too."""
    whole, x = frozen("float8", device), batch(device)
    model, eager = copy.deepcopy(whole), whole(x)
    for each in (model, whole):
        each[1].compile(backend="aot_eager" if device == "cpu" else fp8pass.fp8_backend(exclude=""))
    sharded(model, device)
    for _ in range(2):
        got = model(x)
        errors = error(got, whole(x)), error(got, eager)
        assert errors[0] < 1e-3 and errors[1] < (1e-3 if device == "cpu" else 0.05), errors
        got.sum().backward()


def sharded_checkpoints_hold_frozen_weights(device, folder):
    for recipe in ("float8", "int4_wo"):
        reload_shards(recipe, device, folder / recipe)
    old, x = frozen("int4_wo_v1", device), batch(device)
    dcp.save(get_model_state_dict(sharded(copy.deepcopy(old), device)), checkpoint_id=folder / "old")
    new = sharded(frozen("int4_wo", device, 1), device)
    dcp.load(state := get_model_state_dict(new), checkpoint_id=folder / "old")
    set_model_state_dict(new, state)
    assert error(new(x), old(x)) < 1e-5


def reload_shards(recipe, device, folder):
    whole, x = frozen(recipe, device), batch(device)
    model, others = sharded(copy.deepcopy(whole), device), [sharded(frozen(recipe, device, 1), device) for _ in "abcd"]
    dcp.save(get_model_state_dict(model), checkpoint_id=folder / "dcp")
    dcp.load(state := get_model_state_dict(others[0]), checkpoint_id=folder / "dcp")
    set_model_state_dict(others[0], state)
    torch.save(model.state_dict(), file := io.BytesIO())
    others[1].load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert torch.equal(others[0](x), whole(x)) and torch.equal(others[1](x), whole(x))
    full = StateDictOptions(full_state_dict=True)
    for each in others[:2]:
        each.reshard()
    set_model_state_dict(others[0], get_model_state_dict(model, options=full), options=full)
    assert error(others[0](x), whole(x)) < 1e-3
    if recipe == "float8":
        set_model_state_dict(others[2], get_model_state_dict(model, options=full), options=full)
        assert error(others[2](x), whole(x)) < 1e-3
        set_model_state_dict(others[3], frozen(recipe, device, 2).state_dict(), options=full)
        assert error(others[3](x), frozen(recipe, device, 2)(x)) < 1e-3
    else:  # plain shards get the column factors of the whole weight, and a model's own values keep theirs
        plain = fp8pass.dequantize_(frozen(recipe, device))
        for target in (others[1], others[2]):
            target.load_state_dict(sharded(copy.deepcopy(plain), device).state_dict())
        fp8pass.quantize_(plain, recipe, filter="^[12]")
        assert torch.equal(others[1](x), whole(x)) and torch.equal(others[2](x), plain(x))
    with pytest.raises(ValueError, match="before sharding"):
        fp8pass.dequantize_(model)


def ddp_gives_every_rank_the_first_ones_weights(device, folder):
    for recipe in ("float8", "int4_wo"):
        model, x = frozen(recipe, device), batch(device)
        want = model(x)
        assert torch.equal(nn.parallel.DistributedDataParallel(model)(x), want)
    other = nn.parallel.DistributedDataParallel(frozen("float8", device, dist.get_rank()))
    assert error(other(x), frozen("float8", device)(x)) < 1e-3


CHECKS = [
    fsdp_shards_the_stored_bytes_and_trains_the_rest,
    fsdp_blocks_compile,
    sharded_checkpoints_hold_frozen_weights,
    ddp_gives_every_rank_the_first_ones_weights,
]

if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60))
    for check in CHECKS:
        check("cpu", folder)
        print("passed", check.__name__, flush=True)
    dist.destroy_process_group()
