"""Llama-8B blocks under DDP, FSDP2 and tensor parallelism, each against bf16 under the same engine.

With one rank this measures what an engine costs the speed-up, apart from communication. torchrun gives it more.
"""

import os
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from bench.harness.command import choose_device, make_parser, record
from bench.harness.contenders import inductor
from bench.harness.errors import relative_error
from bench.harness.rows import Row
from bench.harness.tables import Table, listing
from bench.harness.timing import interleave, spread, time_launches, time_steps
from bench.jobs.layers import LLAMA_8B, Blocks
from fp8pass import fp8_backend
from fp8pass.distributed import enable_fp8_all_gather_

UNSHARDED, GATHERED = "unsharded", "fsdp2-fp8-gather"
ENGINES = (UNSHARDED, "fsdp2", GATHERED, "ddp", "tensor-parallel")


def _prepare(blocks: Blocks, engine: str, backend: Any, mesh: Any) -> Callable[[], list[Tensor]]:
    """A step, which returns the output and the input's gradient."""
    torch.manual_seed(0)
    model: Any = blocks.build(mesh.device_type)
    x, grad = blocks.batch(blocks.size, mesh.device_type).values()
    for block in model.blocks:
        if engine == "tensor-parallel":
            plan: dict[str, Any] = {f"{name}_proj": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
            parallelize_module(block, mesh, {**plan, "o_proj": RowwiseParallel(), "down_proj": RowwiseParallel()})
        block.compile(backend=backend, dynamic=False)
    if engine == GATHERED:
        enable_fp8_all_gather_(model, backend)
    if engine.startswith("fsdp2"):
        for module in [*model.blocks, model]:
            fully_shard(module, mesh=mesh)
    if engine == "ddp":
        model = nn.parallel.DistributedDataParallel(model)

    def step() -> list[Tensor]:
        leaf = x.detach().requires_grad_()
        output = model(leaf)
        output.backward(grad)
        model.zero_grad()
        assert leaf.grad is not None
        return [output.detach(), leaf.grad]

    return step


def _baseline(engine: str) -> str:
    return f"{'fsdp2' if engine == GATHERED else engine} bf16"


def _measure(blocks: Blocks, engines: Sequence[str], device: str, rounds: int, steps: int) -> Iterator[Row]:
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    runs: dict[str, Callable[[], list[Tensor]]] = {}
    rows: dict[str, Row] = {}
    for engine in engines:
        try:
            backend, baseline = fp8_backend("blocks"), _baseline(engine)
            if baseline not in runs:
                plain = _prepare(blocks, baseline.split()[0], inductor, mesh)
                plain()
                runs[baseline] = plain
            run = _prepare(blocks, engine, backend, mesh)
            errors = [relative_error([a], [b]) for a, b in zip(run(), runs[baseline](), strict=True)]
            run()  # DDP sets its buckets in the second step
        except Exception:
            yield {"engine": engine, "failure": traceback.format_exc()}
            continue
        runs[engine], report = run, backend.report()
        rows[engine] = {"output_error": errors[0], "input_grad_error": errors[1]}
        rows[engine] |= {"converted": len(report.converted), "linears": report.total}
    timers = {name: partial(time_steps, run, steps) for name, run in runs.items()}
    samples = interleave({**timers, **{f"{name} host": partial(time_launches, runs[name]) for name in runs}}, rounds)
    times = {name: statistics.median(found) for name, found in samples.items()}
    speedups = {engine: times[_baseline(engine)] / times[engine] for engine in rows}
    for engine, row in rows.items():
        yield {
            "engine": engine,
            "ranks": mesh.size(),
            "bf16_ms": times[_baseline(engine)] * 1e3,
            "bf16_host_ms": times[f"{_baseline(engine)} host"] * 1e3,
            "step_ms": times[engine] * 1e3,
            "host_ms": times[f"{engine} host"] * 1e3,
            "spread": spread(samples[engine]),
            "speedup": speedups[engine],
            "kept": speedups[engine] / speedups[UNSHARDED] if UNSHARDED in speedups else None,
            **row,
        }


def table(rows: Sequence[Row]) -> Table:
    columns = {
        "Engine": "{engine}",
        "Ranks": "{ranks}",
        "bf16 ms": "{bf16_ms:.2f}",
        "bf16 host ms": "{bf16_host_ms:.1f}",
        "Step ms": "{step_ms:.2f}",
        "Host ms": "{host_ms:.1f}",
        "Spread": "{spread:.1%}",
        "Speed-up": "{speedup:.3f}",
        "Of the unsharded speed-up": "{kept:.1%}",
        "Err out": "{output_error:.4f}",
        "Err dX": "{input_grad_error:.4f}",
        "FP8 layers": "{converted}/{linears}",
    }
    return listing(rows, columns)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser("sharded", __doc__)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    args = parser.parse_args(arguments)
    device, blocks = choose_device(parser, args.tiny), LLAMA_8B
    if device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    alone: dict[str, Any] = {}
    if "RANK" not in os.environ:
        alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl" if device == "cuda" else "gloo", **alone)
    try:
        with torch._dynamo.config.patch(recompile_limit=64):  # every contender compiles the same function
            effort = (2, 1) if args.tiny else (5, 5)
            rows = list(_measure(blocks.tiny() if args.tiny else blocks, args.engines, device, *effort))
        return record("sharded", args, rows, table) if dist.get_rank() == 0 else 0
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    sys.exit(main())
