"""Pretrain a Llama on Python's own source, with FSDP2, fp32 weights and accumulated gradients.

    python examples/pretrain.py run/
    torchrun --nproc-per-node 8 examples/pretrain.py run/

The same command resumes from the last checkpoint in that folder.
"""

import argparse
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import fp8pass
from fp8pass.demo.corpus import bytes_needed, make_batches, read_corpus, standard_library
from fp8pass.demo.llama import Shape
from fp8pass.demo.training import learning_rates, new_model

LARGE = Shape(width=2048, ffn=8192, heads=32, kv_heads=8, layers=16, batch=4, sequence=2048)
SMALL = Shape(width=64, ffn=128, heads=4, kv_heads=2, layers=2, batch=4, sequence=32)


def last_checkpoint(folder: Path) -> Path | None:
    """torch writes `.metadata` last, so a save that was interrupted has none."""
    return max((path.parent for path in folder.glob("step-*/.metadata")), default=None)


def train(device: str, folder: Path, steps: int, micro_batches: int, save_every: int) -> Iterator[tuple[int, float]]:
    """Yields each step's number and its loss on all ranks."""
    shape, rank, ranks = LARGE if device == "cuda" else SMALL, dist.get_rank(), dist.get_world_size()
    count = steps * micro_batches * ranks
    text = read_corpus([standard_library()], bytes_needed(shape, count), 1).training
    batches = make_batches(text, shape, count, seed=0).unflatten(0, (steps, ranks, micro_batches))[:, rank]

    model = new_model(shape, device, seed=0)
    backend = fp8pass.compile_(model)  # the only line that FP8 needs
    mesh = init_device_mesh(device, (ranks,))
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=device == "cuda")

    def state(done: int) -> dict[str, Any]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "done": done}

    start = 0
    if checkpoint := last_checkpoint(folder):
        dcp.load(saved := state(0), checkpoint_id=checkpoint)
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        start = saved["done"]

    for step, rate in enumerate(learning_rates(0.5 / shape.width, steps)[start:], start + 1):
        total = torch.zeros((), device=device)
        for batch in batches[step - 1].to(device).long():
            loss = model(batch[:, :-1], batch[:, 1:]) / micro_batches
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        if step % save_every == 0 or step == steps:
            dcp.save(state(step), checkpoint_id=folder / f"step-{step:08}")
        if step == start + 1 and rank == 0:
            print(backend.report())
        dist.all_reduce(total)
        yield step, total.item() / ranks


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the checkpoints go")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--micro-batches", type=int, default=4, help="for each rank, in one step")
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    args = parser.parse_args(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    alone: dict[str, Any] = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("nccl" if device == "cuda" else "gloo", **alone)
    try:
        for step, loss in train(device, args.folder, args.steps, args.micro_batches, args.save_every):
            if dist.get_rank() == 0:
                print(f"step {step}: loss {loss:.4f}")
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
