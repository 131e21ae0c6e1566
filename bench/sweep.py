"""Times one Llama-style block over widths and token counts, to show where FP8 gains and that it never loses."""

import argparse
import math
import statistics
import sys
from collections.abc import Iterator, Sequence
from functools import partial

from bench.harness import tables
from bench.harness.command import choose_device, make_parser, record
from bench.harness.contenders import BASELINE, CONTENDERS, DEFAULT
from bench.harness.rows import Row
from bench.harness.scheduling import Job, ready_jobs
from bench.harness.timing import interleave, spread, time_steps
from bench.harness.workloads import BlocksTask, Workload
from fp8pass.demo.llama import Shape, block_linears

WIDTHS = (512, 1024, 2048, 4096, 8192)
TOKENS = (16, 256, 1024, 4096, 16384, 32768)
LONGEST_SEQUENCE = 2048
SAMPLE_SECONDS = 0.005  # long against a synchronisation, short against drifts of the host and of the GPU's clock
FEWEST_ROUNDS = 6
PRECISION, MOST_BATCHES = 0.007, 6  # a point gets more batches of rounds until its uncertainty is this small
# Each contender's prefix in a row.
PREFIXES = {BASELINE: "bf16", DEFAULT: "fp8pass", "fp8pass-always": "always"}


def block_shape(width: int, tokens: int) -> Shape:
    heads = width // (128 if width >= 2048 else 64)
    batch = math.ceil(tokens / LONGEST_SEQUENCE)
    if width % 256 or tokens % batch:
        raise ValueError(f"width {width} must be a multiple of 256, and {tokens} tokens must make {batch} equal rows")
    return Shape(width, width * 7 // 2, heads, heads // 4, layers=1, batch=batch, sequence=tokens // batch)


def ratios(samples: dict[str, list[float]], name: str) -> list[float]:
    """Ratios within a round cancel whatever slowed both contenders in that round."""
    return [theirs / ours for theirs, ours in zip(samples[BASELINE], samples[name], strict=True)]


def uncertainty(samples: Sequence[float]) -> float:
    """The relative standard error of a median, which for normal noise is 0.93 interquartile ranges over root n."""
    return 0.93 * spread(samples) / math.sqrt(len(samples))


class Point:
    """All the contenders at one size. They share a process and their tensors, so only their code differs."""

    def __init__(self, workload: Workload, contenders: Sequence[str], device: str) -> None:
        self.workload, self.contenders, self.device = workload, contenders, device

    def build(self) -> None:
        self.workload.load_libraries(self.device)
        eager = self.workload.build(self.device)
        self.tasks: dict[str, BlocksTask] = {name: eager.twin() for name in self.contenders}
        self.backends = {name: CONTENDERS[name].prepare(task.model) for name, task in self.tasks.items()}

    def compile(self) -> None:
        for name, task in self.tasks.items():
            task.compile(self.backends[name])

    def first_step(self) -> None:
        for task in self.tasks.values():
            task.step()
        self.tasks[BASELINE].release()

    def measure(self, seconds: float) -> Row:
        for task in self.tasks.values():
            task.step()
        estimate = time_steps(self.tasks[BASELINE].step, 2)
        steps = math.ceil(SAMPLE_SECONDS / estimate)
        rounds = max(FEWEST_ROUNDS, round(seconds / (steps * estimate)))
        timers = {name: partial(time_steps, task.step, steps) for name, task in self.tasks.items()}
        samples = interleave(timers, rounds)
        while len(samples[BASELINE]) < MOST_BATCHES * rounds and uncertainty(ratios(samples, DEFAULT)) > PRECISION:
            samples = {name: samples[name] + more for name, more in interleave(timers, rounds).items()}
        linears = len(block_linears(self.tasks[BASELINE].model))
        row: Row = {"rounds": len(samples[BASELINE]), "steps": steps, "linears": linears}
        for name, task in self.tasks.items():
            fields: Row = {"ms": statistics.median(samples[name]) * 1e3}
            if name != BASELINE:
                found, converted = ratios(samples, name), CONTENDERS[name].converted(task.model, self.backends[name])
                fields |= {"speedup": statistics.median(found), "spread": spread(found), "converted": len(converted)}
                fields["uncertainty"] = uncertainty(found)
            row |= {f"{PREFIXES[name]}_{field}": value for field, value in fields.items()}
        return row


def run(args: argparse.Namespace, shapes: Sequence[Shape], device: str) -> Iterator[Row]:
    contenders = list(PREFIXES) if args.always else [BASELINE, DEFAULT]
    # Largest first: the small ones are bound by the host, so they are timed once nothing is compiling.
    by_name = {f"{s.width}x{s.tokens}": s for s in sorted(shapes, key=lambda s: -(s.width**2) * s.tokens)}
    jobs = [
        Job(name, {"block": partial(Point, Workload(shape), contenders, device)}, Workload(shape).idle_bytes)
        for name, shape in by_name.items()
    ]
    for job, workers in ready_jobs(jobs, timeout=args.timeout, cold=False):
        row = workers["block"].call("measure", args.seconds) or {"failure": workers["block"].failure}
        yield {"width": by_name[job.name].width, "tokens": by_name[job.name].tokens, **row}


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("sweep", __doc__)
    parser.add_argument("--widths", nargs="+", type=int, help=f"default: {WIDTHS}")
    parser.add_argument("--tokens", nargs="+", type=int, help=f"default: {TOKENS}")
    parser.add_argument("--always", action="store_true", help='also time when="always"')
    parser.add_argument("--seconds", type=float, default=0.4, help="each contender's time in a batch of rounds")
    args = parser.parse_args(argv)
    widths, tokens = ((256,), (16,)) if args.tiny else (WIDTHS, TOKENS)
    try:
        shapes = [block_shape(width, count) for width in args.widths or widths for count in args.tokens or tokens]
    except ValueError as error:
        parser.error(str(error))
    return record("sweep", args, run(args, shapes, choose_device(parser, args.tiny)), tables.sweep_points)


if __name__ == "__main__":
    sys.exit(main())
