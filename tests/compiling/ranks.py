"""One rank's share of the test of our head and of skipped padding under DDP and FSDP2, with unequal batches."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from fp8pass._torch import inductor
from tests.compiling.padding import cases as padding
from tests.compiling.test_trl_head import assert_same, batch, pair, run
from tests.harness import assert_close


def ddp(model):
    return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def fsdp(model, *alone):
    for module in [*model.model.layers, *alone, model]:
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    return model


def fsdp_with_the_head_alone(model):
    return fsdp(model, model.lm_head)


def gathered(output, gradients):
    return output, {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in gradients.items()}


def check_padding(wrap, rank):
    """In the last step, one rank has no padding at all."""
    torch.manual_seed(0)
    model = padding.checkpointed()
    plain, backend = padding.unconverted(model)
    models = wrap(model), wrap(plain)
    for lengths in [((23, 9, 14), (40, 3)), ((5, 30), (17, 16, 2)), ((12, 12), (9, 31))]:
        found = [gathered(None, padding.step(each, padding.padded(lengths[rank])))[1] for each in models]
        assert_close(*found, 1e-4)
    assert backend.report().padding_skipped > 0.1


def main(store, rank):
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    for wrap in (ddp, fsdp, fsdp_with_the_head_alone):
        torch.manual_seed(0)
        ours, theirs, backend = pair()
        models = wrap(ours), wrap(theirs)
        for without_labels in (20, 24):  # in the second step, one rank has no label and so runs TRL's head
            inputs = batch()
            inputs["labels"][:, : rank * without_labels] = -100
            assert_same(*(gathered(*run(model, inputs)) for model in models))
        assert backend.report().converted == ["lm_head"] and "entropy" not in str(backend.report())
    inductor.compile_graph = lambda gm, example_inputs, settings: gm.forward
    check_padding(ddp, rank), check_padding(fsdp, rank)
    dist.barrier()
    os._exit(0)  # gloo's threads now and then abort a process that shuts down while its models are alive


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
