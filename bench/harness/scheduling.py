"""Compiles many models at once while the GPU runs one at a time.

A worker's object has three methods, called in this order:

- `build` puts the model on the GPU. Many run at once, but never while something is timed.
- `compile` generates the code and runs nothing. Many run at once, on all but two cores, whatever the GPU is doing.
- `first_step` runs alone, because Inductor picks launch configurations by timing them.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import torch

from bench.harness.workers import Worker, compile_threads, cores

SPARE_CORES = 2  # for the forward and the backward thread of the step that is being timed
CONTEXT_BYTES = 800e6  # allowed for a process's CUDA context and libraries
IDLE_SHARE = 0.55  # of GPU memory, for models that wait; the rest is for the one that runs


@dataclass(frozen=True)
class Job:
    """Workers that are measured against each other, and so must be on the GPU together."""

    name: str
    factories: dict[str, Callable[[], object]]
    idle_bytes: float  # the tensors that each worker keeps between steps

    @property
    def footprint(self) -> float:
        return len(self.factories) * (self.idle_bytes + CONTEXT_BYTES)


def call_all(workers: Sequence[Worker], method: str) -> None:
    """Calls a method in every worker at once."""
    with ThreadPoolExecutor(max(1, len(workers))) as pool:
        list(pool.map(lambda worker: worker.call(method), workers))


def ready_jobs(jobs: Sequence[Job], *, timeout: float, cold: bool) -> Iterator[tuple[Job, dict[str, Worker]]]:
    """Yields each job once its workers have taken a step or failed. Until the next, the GPU is the caller's."""
    start = time.monotonic()
    count = sum(len(job.factories) for job in jobs)
    gpu_bytes = torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else float("inf")
    workers: dict[str, dict[str, Worker]] = {job.name: {} for job in jobs}
    waiting, admitted = deque(jobs), deque[Job]()
    compiling: dict[Future[Any], Worker] = {}
    builders, compilers = ThreadPoolExecutor(count), ThreadPoolExecutor(max(2, cores() - SPARE_CORES))
    try:
        for job in jobs:
            for name, factory in job.factories.items():
                label, threads = f"{job.name} {name}", compile_threads(count)
                workers[job.name][name] = Worker(label, factory, timeout=timeout, threads=threads, cold=cold)
        while waiting or admitted:
            builds = []
            while waiting and (not admitted or _footprint([*admitted, waiting[0]]) <= IDLE_SHARE * gpu_bytes):
                admitted.append(waiting.popleft())
                for worker in workers[admitted[-1].name].values():
                    builds.append(builders.submit(worker.call, "build"))
                    compiling[compilers.submit(_compile_after, builds[-1], worker)] = worker
            wait(builds)
            job = admitted.popleft()
            members = list(workers[job.name].values())
            _take_first_steps(compiling, members)
            print(f"[{time.monotonic() - start:4.0f} s] timing {job.name}", flush=True)
            yield job, workers[job.name]
            _close(members)
        print(f"[{time.monotonic() - start:4.0f} s] done", flush=True)
    finally:
        _close([worker for group in workers.values() for worker in group.values()])
        builders.shutdown(cancel_futures=True)
        compilers.shutdown(cancel_futures=True)


def _footprint(jobs: Sequence[Job]) -> float:
    return sum(job.footprint for job in jobs)


def _compile_after(build: Future[Any], worker: Worker) -> None:
    build.result()
    worker.call("compile")


def _take_first_steps(compiling: dict[Future[Any], Worker], needed: list[Worker]) -> None:
    """Steps every needed worker as it finishes compiling, and fills the waits with the workers of later jobs."""
    while any(worker in needed for worker in compiling.values()):
        done, _ = wait(compiling, return_when=FIRST_COMPLETED)
        future = max(done, key=lambda future: compiling[future] in needed)
        future.result()
        compiling.pop(future).call("first_step")


def _close(workers: Sequence[Worker]) -> None:
    for worker in workers:
        worker.stop()
    for worker in workers:
        worker.close()
