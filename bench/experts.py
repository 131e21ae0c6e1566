"""A mixture-of-experts layer with its routing, trained or frozen, against the same layer compiled in bf16.

| Contender | Is |
| --- | --- |
| bf16 | Plain Inductor, on transformers' grouped matmuls |
| fp8pass | The default backend |
| float8, float8_blockwise | The experts frozen with that recipe; forward only |

Frozen layers of up to 128 tokens are timed as CUDA graphs, as `generate` runs them. "eager" compiles nothing.
"""

import copy
import importlib
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bench.harness.command import choose_device, make_parser, record
from bench.harness.contenders import inductor
from bench.harness.errors import relative_error
from bench.harness.rows import Row
from bench.harness.tables import Table, listing
from bench.harness.timing import as_cuda_graph, interleave, spread, time_steps
from fp8pass import fp8_backend, quantize_


class Case(NamedTuple):
    layer: str
    tokens: int
    mode: str  # "training", "frozen" or "eager"


SIZES = {  # experts, how many each token chooses, width, and the experts' hidden width
    "qwen3-30b-a3b": (128, 8, 2048, 768),
    "mixtral-8x7b": (8, 2, 4096, 14336),
    "olmoe-1b-7b": (64, 8, 2048, 1024),
    "qwen3-next-80b": (512, 10, 2048, 512),
    "granite-3b": (40, 8, 1536, 512),
    "tiny": (4, 2, 128, 128),
}
CASES = [
    *(f"qwen3-30b-a3b:{tokens}:training" for tokens in (16384, 8192)),
    *(f"mixtral-8x7b:{tokens}:training" for tokens in (16384, 8192)),
    "olmoe-1b-7b:16384:training",
    *(f"qwen3-30b-a3b:{tokens}:frozen" for tokens in (16384, 16)),
    *(f"qwen3-30b-a3b:{tokens}:eager" for tokens in (1024, 16)),
    "granite-3b:512:eager",
]
TINY = ["tiny:24:training", "tiny:24:eager"]
_MOST_GRAPHED = 128
Run = Callable[[], list[Tensor]]


def parse_case(text: str) -> Case:
    layer, tokens, mode = [*text.split(":"), "", ""][:3]
    if layer not in SIZES or not tokens.isdigit() or mode not in ("training", "frozen", "eager"):
        raise ValueError(f"{text!r} is not LAYER:TOKENS:training|frozen|eager, with a layer from {', '.join(SIZES)}")
    return Case(layer, int(tokens), mode)


def build(layer: str, device: str) -> Any:
    """transformers' block of Qwen3-MoE, whose experts are also Mixtral's."""
    source: Any = importlib.import_module("transformers.models.qwen3_moe.modeling_qwen3_moe")
    names = ("num_experts", "num_experts_per_tok", "hidden_size", "moe_intermediate_size")
    config = source.Qwen3MoeConfig(**dict(zip(names, SIZES[layer], strict=True)), norm_topk_prob=True)
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        block = source.Qwen3MoeSparseMoeBlock(config).bfloat16()
    for parameter in block.to_empty(device=device).parameters():
        nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
    return block


def _trained(block: Any, x: Tensor) -> Iterator[tuple[str, Run, Row]]:
    leaves, grad = [x.requires_grad_(), *block.parameters()], torch.randn_like(x)

    def step(compiled: Any) -> list[Tensor]:
        output = compiled(x)
        return [output.detach(), *torch.autograd.grad(output, leaves, grad)]

    yield "bf16", partial(step, torch.compile(block, backend=inductor, dynamic=False)), {}
    backend = fp8_backend("")
    run = partial(step, torch.compile(block, backend=backend, dynamic=False))
    run()
    report = backend.report()
    predicted = [d.predicted_speedup for d in report.decisions if d.converted and d.predicted_speedup]
    yield "fp8pass", run, {"converted": len(report.converted), "predicted": max(predicted, default=None)}


def _frozen(block: Any, x: Tensor, eager: bool) -> Iterator[tuple[str, Run, Row]]:
    for contender in ("bf16", "float8", "float8_blockwise"):
        model, facts = block, {}
        backend: Any = inductor
        if contender != "bf16":
            model, backend = copy.deepcopy(block), fp8_backend()
            frozen = [
                decision for decision in quantize_(model, contender, filter="experts").decisions if decision.frozen
            ]
            facts = {"converted": sum(decision.recipe.name == contender for decision in frozen if decision.recipe)}
        call = model if eager else torch.compile(model, backend=backend, dynamic=False)
        run: Run = torch.no_grad()(lambda call=call: [call(x)])
        run()
        yield contender, as_cuda_graph(run) if x.is_cuda and not eager and x.shape[1] <= _MOST_GRAPHED else run, facts


def _errors(got: list[Tensor], want: list[Tensor]) -> Row:
    """Results are sampled, so that no contender's gradients need be kept."""
    names = ("output_error", "input_grad_error", "up_grad_error", "down_grad_error", "router_grad_error")
    return {name: relative_error([a], [b]) for name, a, b in zip(names, got, want, strict=False)}


def _measure(case: Case, device: str, rounds: int) -> Iterator[Row]:
    torch.compiler.reset()
    torch.manual_seed(0)
    block = build(case.layer, device)
    x = torch.randn(1, case.tokens, SIZES[case.layer][2], dtype=torch.bfloat16, device=device)
    runs, rows, want = {}, {}, None
    entrants = _trained(block, x) if case.mode == "training" else _frozen(block, x, case.mode == "eager")
    for contender, run, facts in entrants:
        got = [result.flatten()[:: 1 + result.numel() // 2**22 * 2].clone() for result in run()]
        want = want or got
        runs[contender], rows[contender] = run, facts | _errors(got, want)
    steps = 1 if device == "cpu" else 50 if case.tokens <= _MOST_GRAPHED else 5
    samples = interleave({contender: partial(time_steps, run, steps) for contender, run in runs.items()}, rounds)
    for contender, times in samples.items():
        seconds, baseline = statistics.median(times), statistics.median(samples["bf16"])
        timing = {"step_ms": seconds * 1e3, "spread": spread(times), "speedup": baseline / seconds}
        yield {**case._asdict(), "contender": contender, **timing, **rows[contender]}


def _rows(cases: Sequence[Case], device: str, rounds: int) -> Iterator[Row]:
    for case in cases:
        try:
            yield from _measure(case, device, rounds)
        except Exception:
            yield {**case._asdict(), "failure": traceback.format_exc()}


def table(rows: Sequence[Row]) -> Table:
    columns = {
        "Layer": "{layer}",
        "Mode": "{mode}",
        "Contender": "{contender}",
        "Tokens": "{tokens}",
        "Step ms": "{step_ms:.3f}",
        "Spread": "{spread:.1%}",
        "Speed-up": "{speedup:.3f}",
        "Err out": "{output_error:.4f}",
        "Err dX": "{input_grad_error:.4f}",
        "Err dW up": "{up_grad_error:.4f}",
        "Err dW down": "{down_grad_error:.4f}",
        "Err dW router": "{router_grad_error:.4f}",
        "FP8 stacks": "{converted}/2",
    }
    return listing(rows, columns, labels=3)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser("experts", __doc__)
    parser.add_argument("--cases", nargs="+", default=CASES, help="each as LAYER:TOKENS:MODE")
    args = parser.parse_args(arguments)
    device = choose_device(parser, args.tiny)
    try:
        cases = list(map(parse_case, TINY if args.tiny else args.cases))
    except ValueError as error:
        parser.error(str(error))
    return record("experts", args, _rows(cases, device, 2 if args.tiny else 7), table)


if __name__ == "__main__":
    sys.exit(main())
