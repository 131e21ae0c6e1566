"""Times the MLP of a Llama-3-8B block under each frozen recipe, against the same MLP compiled in bf16."""

import copy
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

import fp8pass
from bench.harness.command import choose_device, make_parser, record
from bench.harness.contenders import BASELINE, inductor
from bench.harness.errors import relative_error
from bench.harness.rows import Row
from bench.harness.tables import Table, listing
from bench.harness.timing import as_cuda_graph, interleave, spread, time_steps
from bench.jobs.layers import LLAMA_8B, Mlp
from bench.jobs.models import creating_on
from fp8pass.frozen.calibration import still_calibrating
from fp8pass.recipes import FROZEN

DECODING = 128  # calls with no more tokens are replayed from a CUDA graph


def _compiled(model: nn.Module, recipe: str, x: Tensor) -> Callable[[], Tensor]:
    if recipe != BASELINE:
        model = copy.deepcopy(model)
        fp8pass.quantize_(model, recipe, filter="", progress=False)
        if still_calibrating(model):
            with fp8pass.calibrate(model):
                model(x)
    backend = inductor if recipe == BASELINE else fp8pass.fp8_backend(exclude="")
    call = partial(torch.compile(model, backend=backend, dynamic=False), x)
    call()
    return as_cuda_graph(call) if x.is_cuda and x.shape[1] <= DECODING else call


def _measure(model: nn.Module, recipes: Sequence[str], x: Tensor) -> Iterator[Row]:
    for recipe in (BASELINE, *recipes):
        try:
            torch.compiler.reset()
            calls = {BASELINE: _compiled(model, BASELINE, x), recipe: _compiled(model, recipe, x)}
            steps = 1 if x.is_cpu else 200 if x.shape[1] <= DECODING else 50
            samples = interleave({name: partial(time_steps, call, steps) for name, call in calls.items()}, rounds=5)
            seconds, baseline = statistics.median(samples[recipe]), statistics.median(samples[BASELINE])
            row = {"ms": seconds * 1e3, "spread": spread(samples[recipe]), "speedup": baseline / seconds}
            yield {"contender": recipe, **row, "error": relative_error([calls[recipe]()], [model(x)])}
        except Exception:
            yield {"contender": recipe, "failure": traceback.format_exc()}


def table(rows: Sequence[Row]) -> Table:
    columns = {"Recipe": "{contender}", "Tokens": "{tokens}", "ms": "{ms:.3f}", "Spread": "{spread:.1%}"}
    return listing(rows, columns | {"Speed-up": "{speedup:.2f}x", "Error": "{error:.4f}"})


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("inference", __doc__)
    parser.add_argument("--recipes", nargs="+", choices=FROZEN, default=list(FROZEN))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 4096])
    args = parser.parse_args(argv)
    shape = (LLAMA_8B.tiny() if args.tiny else LLAMA_8B).shape
    torch.manual_seed(0)
    with creating_on(choose_device(parser, args.tiny)):
        model, inputs = Mlp(shape).eval(), {count: torch.randn(1, count, shape.width) for count in args.tokens}
    rows = (
        {"workload": "llama-8b-mlp", "tokens": count, **row}
        for count, x in inputs.items()
        for row in _measure(model, args.recipes, x)
    )
    return record("inference", args, rows, table)


if __name__ == "__main__":
    sys.exit(main())
