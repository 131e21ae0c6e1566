"""Low-precision attention with its casts against PyTorch's own in bf16: speed by shape, and error by length."""

import statistics
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.harness.command import choose_device, make_parser, record
from bench.harness.rows import Row
from bench.harness.tables import Table, listing
from bench.harness.timing import interleave, spread, time_launches, time_steps
from fp8pass.cost import attention as cost
from fp8pass.cost.cards import rates_of
from fp8pass.ops.attention import ATTENTION
from fp8pass.ops.support import describe


class Shape(NamedTuple):
    heads: int
    key_heads: int
    queries: int
    keys: int
    width: int = 128
    causal: bool = False


SHAPES = {
    "wan-14b": Shape(40, 40, 32760, 32760),
    "wan-14b-cross": Shape(40, 40, 32760, 512),
    "flux": Shape(24, 24, 4608, 4608),
    "flux-512px": Shape(24, 24, 1536, 1536),
    "llama-8b-2k": Shape(32, 8, 2048, 2048, causal=True),
    "llama-8b-4k": Shape(32, 8, 4096, 4096, causal=True),
    "llama-8b-8k": Shape(32, 8, 8192, 8192, causal=True),
    "llama-8b-32k": Shape(32, 8, 32768, 32768, causal=True),
    "cogvideox-5b": Shape(48, 48, 17776, 17776, 64),
    "sdxl": Shape(20, 20, 4096, 4096, 64),
}
LENGTHS = (1024, 8192, 32768, 131072)
INPUTS = ("zero mean", "values with a mean", "outlier channel in K", "attention sink")
SECONDS = 0.08  # of one sample; long enough for the card's power limit to count


def _operands(shape: Shape, device: str) -> list[Tensor]:
    """Random queries, keys and values, with the strides that a model's projections give them."""
    torch.manual_seed(0)
    sizes = [(shape.queries, shape.heads), *[(shape.keys, shape.key_heads)] * 2]
    return [torch.randn(1, *size, shape.width, device=device, dtype=torch.bfloat16).transpose(1, 2) for size in sizes]


def _ours(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    return ATTENTION(q, k, v, None, causal, q.dtype, [0, 2, 1, 3])


def _plain(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if q.is_cuda else SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])


def _error(got: Tensor, want: Tensor) -> float:
    return float((got.float() - want.float()).norm() / want.float().norm())


def speed(name: str, shape: Shape, device: str) -> Row:
    q, k, v = _operands(shape, device)
    runs = {key: partial(function, q, k, v, shape.causal) for key, function in (("bf16", _plain), ("fp8", _ours))}
    row: Row = {"workload": name, **shape._asdict(), "error": _error(runs["fp8"](), runs["bf16"]())}
    steps, work = 1, cost.AttentionWork(shape.heads, shape.key_heads, shape.width, shape.causal)
    if card := rates_of(describe(q.device)):
        steps = max(2, round(SECONDS / cost.seconds(card, work, shape.queries, shape.keys, fp8=False)))
        row["predicted_speedup"] = cost.speedup(card, work, shape.queries, shape.keys)
    samples = interleave({key: partial(time_steps, run, steps) for key, run in runs.items()}, rounds=3)
    flops = 4 * shape.heads * shape.queries * shape.keys * shape.width / (1 + shape.causal)
    for key, times in samples.items():
        seconds = statistics.median(times)
        row |= {f"{key}_ms": seconds * 1e3, f"{key}_tflops": flops / seconds / 1e12, f"{key}_spread": spread(times)}
    return {**row, "speedup": row["bf16_ms"] / row["fp8_ms"], "host_ms": time_launches(runs["fp8"]) * 1e3}


def accuracy(inputs: str, keys: int, queries: int, device: str) -> Row:
    """Measures errors against fp32 arithmetic. The operands are standard normal, apart from what `inputs` names."""
    q, k, v = _operands(Shape(2, 2, queries, keys), device)
    if inputs == "values with a mean":
        v += 0.5
    elif inputs == "outlier channel in K":  # an offset of 50 and a deviation of 10, which Q's small channel evens out
        k[..., 5] = 50 + 10 * k[..., 5]
        q[..., 5] /= 10
    elif inputs == "attention sink":  # the first token's logit is about 14 above the rest, and its value is zero
        q[..., :16] = torch.linspace(2, 4, 16)
        k[:, :, 0, :16], v[:, :, 0] = torch.linspace(2.2, 4.2, 16), 0
    want = (q.float() @ k.float().mT * q.shape[3] ** -0.5).softmax(3) @ v.float()
    return {"inputs": inputs, "keys": keys, "error": _error(_ours(q, k, v), want)}


def _rows(measures: Sequence[Callable[[], Row]]) -> Iterator[Row]:
    for measure in measures:
        try:
            yield measure()
        except Exception:
            yield {"failure": traceback.format_exc()}


def speed_table(rows: Sequence[Row]) -> Table:
    columns = {
        "Workload": "{workload}",
        "Heads x queries x keys x size": "{heads} x {queries} x {keys} x {width}",
        "cuDNN bf16 ms": "{bf16_ms:.2f}",
        "TFLOP/s": "{bf16_tflops:.0f}",
        "fp8pass ms": "{fp8_ms:.2f}",
        "Its TFLOP/s": "{fp8_tflops:.0f}",
        "Speed-up": "{speedup:.2f}x",
        "Predicted": "{predicted_speedup:.2f}x",
    }
    return listing([row for row in rows if "workload" in row], columns, labels=2)


def error_table(rows: Sequence[Row]) -> Table:
    lines: dict[str, Row] = {}
    for row in (row for row in rows if "inputs" in row):
        lines.setdefault(row["inputs"], dict(row))[f"at_{row['keys']}"] = row["error"]
    lengths = sorted({row["keys"] for row in rows if "inputs" in row})
    columns = {"Inputs": "{inputs}"} | {f"{keys:,} keys": f"{{at_{keys}:.4f}}" for keys in lengths}
    return listing(list(lines.values()), columns, labels=1)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser("attention", __doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    args = parser.parse_args(arguments)
    device = choose_device(parser, args.tiny)
    shapes = {"tiny": Shape(2, 1, 40, 40, 64, True)} if args.tiny else {name: SHAPES[name] for name in args.shapes}
    lengths, queries = ((256, 4096), 32) if args.tiny else (LENGTHS, 512)
    measures = [partial(speed, name, shape, device) for name, shape in shapes.items()]
    measures += [partial(accuracy, inputs, keys, queries, device) for inputs in INPUTS for keys in lengths]

    def tables(rows: Sequence[Row]) -> Table:
        print(error_table(rows).plain())
        return speed_table(rows)

    return record("attention", args, _rows(measures), tables)


if __name__ == "__main__":
    sys.exit(main())
