"""Forward and backward of a language model's head and cross-entropy, against the same code compiled in bf16."""

import statistics
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.harness.command import choose_device, make_parser, record
from bench.harness.rows import Row
from bench.harness.tables import Table, listing
from bench.harness.timing import interleave, spread, time_launches, time_steps
from fp8pass import fp8_backend
from fp8pass.cost.cards import rates_of
from fp8pass.cost.head import HeadWork, break_even
from fp8pass.ops import support


class Size(NamedTuple):
    tokens: int
    width: int
    classes: int
    frozen: bool = False
    softcap: float | None = None


HEADS = {
    "llama-3.2-1b": Size(8192, 2048, 128256),
    "llama-3-8b-frozen": Size(4096, 4096, 128256, frozen=True),
    "qwen2.5-0.5b": Size(4904, 896, 151936),
    "gpt2": Size(8192, 768, 50257),
    "gpt2-16k": Size(16384, 768, 50257),
    "gemma-2-2b": Size(2048, 2304, 256000, softcap=30.0),
    "llama-2-7b": Size(2048, 4096, 32000),
}
TINY = Size(24, 32, 50, softcap=30.0)


class Head(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.head, self.softcap = nn.Linear(size.width, size.classes, bias=False), size.softcap
        nn.init.normal_(self.head.weight, std=2 / size.width**0.5)
        self.requires_grad_(not size.frozen)

    def forward(self, x: Tensor, target: Tensor, returns_logits: bool) -> tuple[Tensor, Tensor | None]:
        logits = self.head(x)
        if self.softcap:
            logits = torch.tanh(logits / self.softcap) * self.softcap
        return F.cross_entropy(logits.float(), target), logits if returns_logits else None


def _error(got: Tensor, want: Tensor) -> float:
    return float(torch.linalg.vector_norm(got - want, dtype=torch.float32) / want.norm(dtype=torch.float32))


def _peak_bytes(run: Callable[[], object]) -> int:
    if not torch.cuda.is_available():
        return 0
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def _default(size: Size, device: torch.device) -> str:
    """What the cost model decides. The benchmark converts every head, to show what a declined one would lose."""
    rates = rates_of(support.describe(device))
    least = break_even(rates, HeadWork(size.width, size.classes, True, not size.frozen)) if rates else 0
    return "converted" if least is not None and size.tokens >= least else "declined"


def _measure(name: str, size: Size, device: str, rounds: int, steps: int) -> Iterator[Row]:
    """The baseline returns no logits, which is its fastest form."""
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.device(device):
        model, target = Head(size).bfloat16(), torch.randint(size.classes, (size.tokens,))
        x = torch.randn(size.tokens, size.width, dtype=torch.bfloat16, requires_grad=True)
    leaves = [x] if size.frozen else [x, model.head.weight]

    def step(compiled: Callable[..., Any], returns_logits: bool) -> list[Tensor]:
        loss, _logits = compiled(x, target, returns_logits)
        return [loss.detach(), *torch.autograd.grad(loss, leaves)]

    backend = fp8_backend(when="always")
    plain, ours = (torch.compile(model, backend=compiler, dynamic=False) for compiler in ("inductor", backend))
    runs = {
        "bf16": partial(step, plain, False),
        "fp8pass": partial(step, ours, False),
        "fp8pass, logits returned": partial(step, ours, True),
    }
    want = runs["bf16"]()
    rows: dict[str, Row] = {}
    for contender, run in runs.items():
        errors = zip(("loss_error", "input_grad_error", "weight_grad_error"), map(_error, run(), want), strict=False)
        rows[contender] = {**dict(errors), "peak_gb": _peak_bytes(run) / 1e9}
        if contender != "bf16":
            decision = backend.report().decisions[-1]
            assert decision.precision == "FP8 gradients", decision.reason
            rows[contender] |= {"predicted_speedup": decision.predicted_speedup, "default": _default(size, x.device)}
    timers = {contender: partial(time_steps, run, steps) for contender, run in runs.items()}
    timers |= {f"{contender} host": partial(time_launches, run, 1) for contender, run in runs.items()}
    samples = interleave(timers, rounds)
    for contender in runs:
        times = samples[contender]
        seconds = statistics.median(times)
        timing = {
            "step_ms": seconds * 1e3,
            "host_ms": statistics.median(samples[f"{contender} host"]) * 1e3,
            "spread": spread(times),
            "speedup": statistics.median(samples["bf16"]) / seconds,
        }
        yield {"head": name, "contender": contender, **size._asdict(), **timing, **rows[contender]}


def _rows(heads: dict[str, Size], device: str, rounds: int, steps: int) -> Iterator[Row]:
    for name, size in heads.items():
        try:
            yield from _measure(name, size, device, rounds, steps)
        except Exception:
            yield {"head": name, "failure": traceback.format_exc()}


def table(rows: Sequence[Row]) -> Table:
    columns = {
        "Head": "{head}",
        "Contender": "{contender}",
        "Shape": "{tokens} x {width} x {classes}",
        "Step ms": "{step_ms:.2f}",
        "Host ms": "{host_ms:.1f}",
        "Speed-up": "{speedup:.2f}",
        "By default": "{default}",
        "Predicted": "{predicted_speedup:.2f}",
        "Peak GB": "{peak_gb:.2f}",
        "Err dX": "{input_grad_error:.4f}",
        "Err dW": "{weight_grad_error:.4f}",
    }
    return listing(rows, columns, labels=2)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser("head", __doc__)
    parser.add_argument("--heads", nargs="+", choices=HEADS, default=list(HEADS))
    args = parser.parse_args(arguments)
    device = choose_device(parser, args.tiny)
    heads = {"tiny": TINY} if args.tiny else {name: HEADS[name] for name in args.heads}
    return record("head", args, _rows(heads, device, *((2, 1) if args.tiny else (5, 5))), table)


if __name__ == "__main__":
    sys.exit(main())
