"""Train a Llama under FSDP2 and tensor parallelism, with FP8 matmuls and an FP8 all-gather.

torchrun --nproc-per-node 4 examples/fsdp_tensor_parallel.py --tensor-parallel 2
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from fp8pass import Report, compile_, enable_fp8_all_gather_
from fp8pass.demo.llama import Llama, Shape, initialise_

LARGE = Shape(width=4096, ffn=14336, heads=32, kv_heads=8, layers=4, batch=2, sequence=4096)
SMALL = Shape(width=64, ffn=128, heads=4, kv_heads=2, layers=2, batch=2, sequence=16, vocabulary=32)


def train(device: str, tensor_parallel: int, steps: int) -> tuple[Report, list[float]]:
    shape = LARGE if device == "cuda" else SMALL
    replicas = dist.get_world_size() // tensor_parallel
    mesh = init_device_mesh(device, (replicas, tensor_parallel), mesh_dim_names=("data", "tensor"))
    torch.manual_seed(0)
    with torch.device(device):
        model = Llama(shape)
    initialise_(model, seed=0)

    plan = {f"{name}_proj": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    for block in model.blocks:
        parallelize_module(block, mesh["tensor"], {**plan, "o_proj": RowwiseParallel(), "down_proj": RowwiseParallel()})

    backend = compile_(model)
    enable_fp8_all_gather_(model, backend)  # after parallelize_module, before fully_shard

    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh["data"], mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    # Tensor-parallel weights lie on another mesh than the norms, and one foreach call takes only one.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5 / shape.width, foreach=False)

    torch.manual_seed(mesh["data"].get_local_rank())  # ranks that split a layer read the same batch
    losses = []
    for _ in range(steps):
        tokens = torch.randint(shape.vocabulary, (shape.batch, shape.sequence), device=device)
        loss = model(tokens, (tokens + 1) % shape.vocabulary)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return backend.report(), losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensor-parallel", type=int, default=1, help="ranks that split each layer")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    if "WORLD_SIZE" not in os.environ or int(os.environ["WORLD_SIZE"]) % args.tensor_parallel:
        parser.error(f"start this with torchrun, and a multiple of {args.tensor_parallel} processes")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    report, losses = train(device, args.tensor_parallel, args.steps)
    if dist.get_rank() == 0:
        print(f"{report}\nloss {losses[0]:.3f} -> {losses[-1]:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
