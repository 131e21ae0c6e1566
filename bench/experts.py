"""Forward and backward of a mixture-of-experts layer, against the same layer compiled with bf16 grouped matmuls."""

import statistics
import sys
import traceback
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.harness.command import choose_device, make_parser, record
from bench.harness.contenders import inductor
from bench.harness.errors import relative_error
from bench.harness.rows import Row
from bench.harness.tables import Table, listing
from bench.harness.timing import interleave, spread, time_steps
from fp8pass import fp8_backend


class Size(NamedTuple):
    experts: int
    chosen: int  # per token
    width: int
    ffn: int
    tokens: int


LAYERS = {
    "mixtral-8x7b": Size(8, 2, 4096, 14336, 16384),
    "mixtral-8x7b-half-batch": Size(8, 2, 4096, 14336, 8192),
    "qwen3-30b-a3b": Size(128, 8, 2048, 768, 8192),
}
TINY = Size(4, 2, 32, 48, 24)


class Mixture(nn.Module):
    """Routing, sorting, gated experts and their weighted sum, with no host synchronization."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.num_experts, self.chosen = size.experts, size.chosen
        self.router = nn.Linear(size.width, size.experts, bias=False)
        self.gate_up = nn.Parameter(torch.randn(size.experts, 2 * size.ffn, size.width) / size.width**0.5)
        self.down = nn.Parameter(torch.randn(size.experts, size.width, size.ffn) / size.ffn**0.5)

    def forward(self, x: Tensor) -> Tensor:
        weights, chosen = self.router(x).float().softmax(-1).topk(self.chosen)
        ordered, order = chosen.flatten().sort(stable=True)
        offsets = torch.searchsorted(ordered, torch.arange(self.num_experts, device=x.device), right=True).int()
        gate, up = F.grouped_mm(x[order // self.chosen], self.gate_up.transpose(1, 2), offs=offsets).chunk(2, dim=-1)
        results = F.grouped_mm(F.silu(gate) * up, self.down.transpose(1, 2), offs=offsets)[order.argsort()]
        return (results.unflatten(0, weights.shape) * weights[..., None]).sum(1).to(x.dtype)


def _measure(name: str, size: Size, device: str, rounds: int, steps: int) -> Iterator[Row]:
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.device(device):
        model = Mixture(size).bfloat16()
        x, grad = (torch.randn(size.tokens, size.width, dtype=torch.bfloat16) for _ in range(2))
    leaves = [x.requires_grad_(), model.gate_up, model.down]

    def step(compiled: Any) -> list[Tensor]:
        output = compiled(x)
        return [output.detach(), *torch.autograd.grad(output, leaves, grad)]

    backends: dict[str, Any] = {"bf16": inductor, "fp8pass": fp8_backend("")}
    rows: dict[str, Row] = {}
    runs, want = {}, None
    for contender in ("bf16", "fp8pass", "always"):
        backend = backends.get(contender) or fp8_backend("", when="always")
        runs[contender] = partial(step, torch.compile(model, backend=backend, dynamic=False))
        got = runs[contender]()
        want = want or got
        errors = [relative_error([a], [b]) for a, b in zip(got, want, strict=True)]
        rows[contender] = {
            "output_error": errors[0],
            "input_grad_error": errors[1],
            "weight_grad_error": max(errors[2:]),
        }
        if contender != "bf16":
            report = backend.report()
            reasons = [reason for layer, reason in report.skipped.items() if layer != "router"]
            rows[contender] |= {"converted": len(report.converted), "reasons": reasons}
            if not reasons:  # forcing it would measure the same again
                break
    samples = interleave({contender: partial(time_steps, run, steps) for contender, run in runs.items()}, rounds)
    for contender, times in samples.items():
        seconds = statistics.median(times)
        timing = {
            "step_ms": seconds * 1e3,
            "spread": spread(times),
            "speedup": statistics.median(samples["bf16"]) / seconds,
        }
        yield {"layer": name, "contender": contender, **size._asdict(), **timing, **rows[contender]}


def _rows(layers: dict[str, Size], device: str, rounds: int, steps: int) -> Iterator[Row]:
    for name, size in layers.items():
        try:
            yield from _measure(name, size, device, rounds, steps)
        except Exception:
            yield {"layer": name, "failure": traceback.format_exc()}


def table(rows: Sequence[Row]) -> Table:
    columns = {
        "Layer": "{layer}",
        "Contender": "{contender}",
        "Tokens": "{tokens}",
        "Step ms": "{step_ms:.2f}",
        "Spread": "{spread:.1%}",
        "Speed-up": "{speedup:.3f}",
        "Err out": "{output_error:.4f}",
        "Err dX": "{input_grad_error:.4f}",
        "Err dW": "{weight_grad_error:.4f}",
        "FP8 stacks": "{converted}/2",
    }
    return listing(rows, columns, labels=2)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser("experts", __doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    args = parser.parse_args(arguments)
    device = choose_device(parser, args.tiny)
    layers = {"tiny": TINY} if args.tiny else {name: LAYERS[name] for name in args.layers}
    return record("experts", args, _rows(layers, device, *((2, 1) if args.tiny else (9, 5))), table)


if __name__ == "__main__":
    sys.exit(main())
