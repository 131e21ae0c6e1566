"""torch.distributed's wrappers, with one rank."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fp8pass
from tests.harness import Net, assert_close, block_layers, eager_fp8, fp8_warnings, results


@pytest.fixture(scope="module")
def mesh():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        yield init_device_mesh("cpu", (1,))
        dist.destroy_process_group()


def whole(found):
    return {name: getattr(value, "full_tensor", value.clone)() for name, value in found.items()}


def data_parallel(model, mesh):
    return torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)  # small enough to split the graph


def sharded(model, mesh):
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh)
    return model


@pytest.mark.parametrize("wrap", [data_parallel, sharded])
def test_wrapped_models_keep_their_names_and_gradients(graphs, mesh, wrap):
    model, x, backend = Net(3, width=384), torch.randn(20, 384), fp8pass.fp8_backend(r"^blocks\.[02]")
    exact = results(eager_fp8(model, block_layers(0, 2)), x)
    with fp8_warnings() as messages:
        got = results(model, x, call=torch.compile(wrap(model, mesh), backend=backend))
    assert_close(whole(got), exact, 5e-3)
    assert backend.report().converted == block_layers(0, 2) and not messages and graphs.count > 1


def test_tensor_parallel_layers_run_in_fp8_compiled_or_converted(graphs, mesh):
    model, x, backend = Net(), torch.randn(20, 32), fp8pass.fp8_backend("blocks")
    converted = eager_fp8(model, block_layers(0, 1))
    want = results(converted, x)
    for twin, call in ((model, torch.compile(model, backend=backend)), (converted, converted)):
        parallelize_module(twin.blocks[0], mesh, {"a": ColwiseParallel(), "b": RowwiseParallel()})
        assert_close(whole(results(twin, x, call=call)), want, 5e-3)
    assert backend.report().converted == block_layers(0, 1) and graphs.backward["_scaled_mm"] == 8


@pytest.mark.parametrize("recipe", ["float8", "int4_wo"])
def test_ddp_broadcasts_a_frozen_model_and_trains_the_rest(mesh, recipe):
    model, x = Net(), torch.randn(4, 32)
    fp8pass.quantize_(model, recipe)
    assert_close(results(model, x, call=data_parallel(model, mesh)), results(model, x), 1e-6)
