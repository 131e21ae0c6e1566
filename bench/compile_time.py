"""How the time of our passes grows with a model's depth, and that of `quantize_` with its layers. Needs no GPU.

Times are this process's CPU seconds, without garbage collection, whose cost follows the whole heap. Dynamo, AOTAutograd
and the partitioner run but are not counted, and Inductor generates no code. Exits with 1 if ten times the size takes
more than LIMIT times as long.
"""

import argparse
import contextlib
import functools
import gc
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import fx, nn
from torch._inductor import compile_fx, config

import fp8pass
from bench.harness.command import record
from bench.harness.rows import Row, add_arguments, read_rows
from bench.harness.tables import Table, listing
from fp8pass._torch import inductor
from fp8pass.cost.cards import named_gpu
from fp8pass.demo import llama
from fp8pass.passes import pipeline
from fp8pass.passes.pre_grad import rewrite

LIMIT = 12
BEFORE_AUTOGRAD = "before autograd"  # naming, matching, deciding, rewriting and guarding


@contextlib.contextmanager
def timed(seconds: Counter[str], part: str) -> Iterator[None]:
    gc.disable()
    start = time.process_time()
    try:
        yield
    finally:
        seconds[part] += time.process_time() - start  # type: ignore[assignment]
        gc.enable()


def _run_post_grad_passes(gm: fx.GraphModule, inputs: Any, **options: Any) -> Callable[..., Any]:
    compile_fx.view_to_reshape(gm)
    config.post_grad_custom_post_pass(gm.graph)  # type: ignore[misc,operator]
    gm.recompile()
    return torch._functorch.aot_autograd.make_boxed_func(gm.forward)


def _decide_twice(decide: Callable[..., Any], candidates: Any, policy: Any) -> Any:
    """The cost model declines layers this small, so it is run for an H100 and then overruled."""
    decide(candidates, policy._replace(always=False, device=named_gpu("H100")))
    return decide(candidates, policy)


def time_passes(blocks: int, frozen: bool) -> Counter[str]:
    """Return each pass's seconds on one graph of Llama blocks: a training step, or a frozen model's forward."""
    seconds: Counter[str] = Counter()
    model = llama.Stack(llama.Shape(64, 224, heads=4, kv_heads=2, layers=blocks, batch=2, sequence=8)).bfloat16()
    if frozen:
        fp8pass.quantize_(model, filter="")
    backend = fp8pass.fp8_backend("", when="always", activations=None if frozen else "fp8")

    def compile_without_code(gm: fx.GraphModule, inputs: Any, settings: dict[str, Any]) -> Callable[..., Any]:
        uncached = {**settings, "fx_graph_cache": False}
        compiled = compile_fx.compile_fx(gm, inputs, inner_compile=_run_post_grad_passes, config_patches=uncached)
        return compiled  # type: ignore[return-value]

    def timed_backend(gm: fx.GraphModule, inputs: Any) -> Callable[..., Any]:
        with mock.patch.object(inductor, "compile_graph") as handed_over, timed(seconds, BEFORE_AUTOGRAD):
            backend(gm, inputs)
        return compile_without_code(*handed_over.call_args.args)

    passes = [entry._replace(run=timed(seconds, entry.run.__name__)(entry.run)) for entry in pipeline.PIPELINE]
    torch.compiler.reset()
    with (
        mock.patch.object(pipeline, "PIPELINE", passes),
        mock.patch.object(rewrite, "decide", functools.partial(_decide_twice, rewrite.decide)),
        torch._functorch.config.patch(enable_autograd_cache=False),
        torch.set_grad_enabled(not frozen),
    ):
        x = torch.randn(2, 8, 64, dtype=torch.bfloat16, requires_grad=not frozen)
        y = torch.compile(model, backend=timed_backend, fullgraph=True)(x)
        if not frozen:
            y.sum().backward()
    return seconds


def time_quantize(layers: int) -> Counter[str]:
    seconds: Counter[str] = Counter()
    model = nn.Sequential(*(nn.Sequential(*(nn.Linear(32, 32) for _ in range(4))) for _ in range(layers // 4)))
    with timed(seconds, "quantize_"):
        fp8pass.quantize_(model, filter="")
    return seconds


def measure(job: str, run: Callable[[int], Counter[str]], size: int) -> Iterator[Row]:
    """The small size runs three times, after a warm-up, and its median counts."""
    run(max(size // 8, 1))
    small = sorted((run(size) for _ in range(3)), key=Counter.total)[1]
    large = run(10 * size)
    parts = [(part, small[part], large[part]) for part in large if len(large) > 1]
    for part, before, after in [*parts, ("all", small.total(), large.total())]:
        times = {"small_s": round(before, 4), "large_s": round(after, 4), "ratio": round(after / max(before, 1e-9), 1)}
        yield {"job": job, "part": part, "small": size, "large": 10 * size, **times}


def table(rows: list[Row]) -> Table:
    columns = {"Job": "{job}", "Part": "{part}", "Sizes": "{small}, {large}", "Small (s)": "{small_s:.3f}"}
    return listing(rows, {**columns, "Large (s)": "{large_s:.3f}", "Ratio": "{ratio:.1f}"}, labels=2)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.compile_time", description=__doc__)
    add_arguments(parser)
    parser.add_argument("--blocks", type=int, default=8, help="the smaller depth (default: 8)")
    parser.add_argument("--layers", type=int, default=200, help="the smaller count for quantize_ (default: 200)")
    args = parser.parse_args(arguments)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", fp8pass.Fp8Warning)
    jobs: list[tuple[str, Callable[[int], Counter[str]], int]] = [
        ("quantize_", time_quantize, args.layers),
        ("frozen", functools.partial(time_passes, frozen=True), args.blocks),
        ("training", functools.partial(time_passes, frozen=False), args.blocks),
    ]
    record("compile_time", args, (row for job in jobs for row in measure(*job)), table)
    return int(any(row["ratio"] > LIMIT for row in read_rows(args.out / "compile_time.jsonl") if row["part"] == "all"))


if __name__ == "__main__":
    sys.exit(main())
