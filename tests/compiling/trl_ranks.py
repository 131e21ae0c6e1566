"""One rank's share of the test of our head under DDP and FSDP2. The ranks have unequal numbers of labels."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from tests.compiling.test_trl_head import assert_same, batch, pair, run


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
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
