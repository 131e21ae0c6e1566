"""Times training steps of transformer blocks in fp8pass and torchao against compiled bf16."""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from bench.harness import tables
from bench.harness.command import choose_device, make_parser, record
from bench.harness.contenders import BASELINE, CONTENDERS
from bench.harness.entrant import Entrant
from bench.harness.profiling import split
from bench.harness.rows import Row, installed_version
from bench.harness.scheduling import Job, call_all, ready_jobs
from bench.harness.timing import interleave, spread
from bench.harness.workers import Worker
from bench.harness.workloads import WORKLOADS, Workload


def make_job(name: str, workload: Workload, contenders: Sequence[str] | None, device: str) -> Job:
    chosen = [BASELINE, *(contenders or workload.contenders)]
    factories: dict[str, Callable[[], object]] = {c: partial(Entrant, workload, CONTENDERS[c], device) for c in chosen}
    return Job(name, factories, workload.idle_bytes)


def measure(workers: dict[str, Worker], rounds: int, steps: int, profile: Path | None) -> Iterator[Row]:
    samples = interleave({name: partial(w.call, "time_round", steps) for name, w in workers.items()}, rounds)
    baseline = statistics.median(samples[BASELINE]) if samples[BASELINE] else None
    call_all(list(workers.values()), "load_profiler")
    for name, worker in workers.items():
        row: Row = {"contender": name}
        if samples[name]:
            seconds = statistics.median(samples[name])
            row |= {"step_ms": seconds * 1e3, "spread": spread(samples[name])}
            row |= {"speedup": baseline and baseline / seconds, "rounds_ms": [s * 1e3 for s in samples[name]]}
        if (finished := worker.call("finish")) is None:
            yield {**row, "failure": worker.failure}
            continue
        measurements, kernels = finished
        if profile is not None:
            with profile.open("a") as file:
                print(f"== {worker.name}\n{tables.profile(kernels).plain()}\n", file=file)
        yield {**row, **split(kernels), **measurements}


def run(args: argparse.Namespace, device: str) -> Iterator[Row]:
    workloads = {name: WORKLOADS[name].tiny() if args.tiny else WORKLOADS[name] for name in args.workloads}
    jobs = [make_job(name, workload, args.contenders, device) for name, workload in workloads.items()]
    versions = {package: installed_version(package) for package in ("torchao", "transformers")}
    profile = args.out / "models-profile.txt" if args.profile else None
    if profile is not None:
        profile.write_text("")
    for job, workers in ready_jobs(jobs, timeout=args.timeout, cold=True):
        for row in measure(workers, args.rounds, args.steps, profile):
            yield {"workload": job.name, **row, "shape": asdict(workloads[job.name].shape), **versions}


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("models", __doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, help="bf16 always runs")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=10, help="steps in a round")
    parser.add_argument("--profile", action="store_true", help="also write every kernel's time to models-profile.txt")
    args = parser.parse_args(argv)
    return record("models", args, run(args, choose_device(parser, args.tiny)), tables.models)


if __name__ == "__main__":
    sys.exit(main())
