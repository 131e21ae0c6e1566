"""Times frozen models in fp8pass and torchao against compiled bf16."""

import argparse
import importlib
import itertools
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import fp8pass
from bench.harness import tables
from bench.harness.command import choose_device, make_parser, record
from bench.harness.compiling import compile_only
from bench.harness.contenders import BASELINE, Contender
from bench.harness.entrant import PROFILED_STEPS
from bench.harness.errors import relative_error
from bench.harness.profiling import load_profiler, profile_kernels
from bench.harness.rows import Row, installed_version
from bench.harness.scheduling import Job, call_all, ready_jobs
from bench.harness.serving import CONTENDERS, SERVICES, Service, quantizable
from bench.harness.timing import interleave, spread, time_host, time_launches, time_steps
from bench.harness.workers import Worker
from bench.harness.workloads import Workload
from fp8pass.frozen.calibration import still_calibrating

DECODING = 128  # calls with no more tokens are replayed from a CUDA graph
ROUND_SECONDS = (0.03, 0.2)  # when decoding, and when the card needs time to settle at its power limit


class Server:
    """One contender on one service, inside a worker process."""

    def __init__(self, service: Service, contender: Contender, device: str) -> None:
        self.service, self.contender, self.device = service, contender, device
        torch.set_grad_enabled(False)
        for module in contender.imports:
            importlib.import_module(module)

    def build(self) -> None:
        self.model, self.inputs = self.service.build(self.device)
        self.wanted = [self.service.contribution(x, self.model(x)) for x in self.inputs]
        linears = len(quantizable(self.model))
        backend = self.contender.prepare(self.model)
        self.layers = {"converted": len(self.contender.converted(self.model, backend)), "linears": linears}
        if still_calibrating(self.model):
            with fp8pass.calibrate(self.model):
                for x in self.inputs:
                    self.model(x)
        self.model.compile(backend=backend, dynamic=False)
        torch.cuda.empty_cache()

    def compile(self) -> None:
        seconds = [time_host(partial(compile_only, partial(self.model, x))) for x in self.inputs]
        self.rows: list[Row] = [{"compile_s": each} for each in seconds]

    def first_step(self) -> None:
        """A contender that cannot take one length is still timed at the others."""
        self.calls: dict[int, Callable[[], object]] = {}
        for index, row in enumerate(self.rows):
            try:
                self.calls[index] = self._first_call(self.inputs[index], self.wanted[index], row)
            except RuntimeError:
                row["failure"] = traceback.format_exc()

    def _first_call(self, x: Tensor, want: Tensor, row: Row) -> Callable[[], object]:
        call = partial(self.model, x)
        row["compile_s"] += time_steps(call, 1)
        row["error"] = relative_error([self.service.contribution(x, call())], [want])
        if not (x.is_cuda and (self.service.graphed or x.shape[1] <= DECODING)):
            return call
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call()
        return graph.replay

    def time_round(self, index: int) -> float | None:
        if index not in self.calls:
            return None
        call, seconds = self.calls[index], ROUND_SECONDS[self.inputs[index].shape[1] > DECODING]
        if (once := time_steps(call, 1)) > seconds:
            return once
        self.rows[index]["host_ms"] = time_launches(call) * 1e3
        return time_steps(call, round(seconds / time_steps(call, 2)) or 1)

    def row(self, index: int) -> Row:
        return {**self.rows[index], **self.layers}

    def load_profiler(self) -> None:
        load_profiler(self.device)

    def kernels(self, index: int) -> list[Row]:
        return profile_kernels(self.calls[index], PROFILED_STEPS) if index in self.calls else []


def doubt(row: Row, baseline: Row) -> str | None:
    """Why a quantized contender's row cannot be trusted, if it cannot."""
    if not row["converted"]:
        return "it quantized no layer"
    if row["error"] < 2 * baseline.get("error", 0):
        return f"its error of {row['error']:.4f} is under twice bf16's, so that figure could miss a wrong matmul"
    return None


def write_profiles(workers: dict[str, Worker], lengths: Sequence[int], path: Path) -> None:
    call_all(list(workers.values()), "load_profiler")
    with path.open("a") as file:
        for worker, (index, length) in itertools.product(workers.values(), enumerate(lengths)):
            if kernels := worker.call("kernels", index):
                print(f"== {worker.name}, length {length}\n{tables.profile(kernels).plain()}\n", file=file)


def run(args: argparse.Namespace, device: str) -> Iterator[Row]:
    services = {name: SERVICES[name].tiny() if args.tiny else SERVICES[name] for name in args.workloads}
    jobs = []
    for name, service in services.items():
        chosen = [BASELINE, *(args.contenders or service.contenders)]
        factories: dict[str, Callable[[], object]] = {
            c: partial(Server, service, CONTENDERS[c], device) for c in chosen
        }
        jobs.append(Job(name, factories, 2 * Workload(service.shape).idle_bytes))
    versions = {package: installed_version(package) for package in ("torchao", "diffusers")}
    profile = args.out / "inference-profile.txt"
    if args.profile:
        profile.write_text("")
    for job, workers in ready_jobs(jobs, timeout=args.timeout, cold=True):
        service = services[job.name]
        for index, length in enumerate(service.lengths):
            samples = interleave({c: partial(w.call, "time_round", index) for c, w in workers.items()}, args.rounds)
            baseline = statistics.median(samples[BASELINE]) if samples[BASELINE] else None
            plain = workers[BASELINE].call("row", index) or {}
            for name, worker in workers.items():
                row = worker.call("row", index) or {"failure": worker.failure}
                if "failure" not in row and name != BASELINE and (reason := doubt(row, plain)):
                    row["failure"] = f"{worker.name}: {reason}"
                if "failure" not in row:
                    seconds = statistics.median(samples[name])
                    row |= {
                        "ms": seconds * 1e3,
                        "spread": spread(samples[name]),
                        "speedup": baseline and baseline / seconds,
                    }
                yield {
                    "workload": job.name,
                    "tokens": service.shape.batch * length,
                    "contender": name,
                    **row,
                    **versions,
                }
        if args.profile:
            write_profiles(workers, service.lengths, profile)


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("inference", __doc__)
    parser.add_argument("--workloads", nargs="+", choices=SERVICES, default=list(SERVICES))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, help="bf16 always runs")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--profile", action="store_true", help="also write kernel times to inference-profile.txt")
    parser.set_defaults(timeout=900)  # torchao tunes for minutes
    args = parser.parse_args(argv)
    return record("inference", args, run(args, choose_device(parser, args.tiny)), tables.inference)


if __name__ == "__main__":
    sys.exit(main())
