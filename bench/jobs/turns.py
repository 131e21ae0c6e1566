"""Compiles many entrants at once, and gives them the GPU one at a time."""

import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass, field

from bench.harness import sharing
from bench.harness.profiling import split
from bench.harness.rows import Row
from bench.harness.workers import Worker, compile_threads

Key = tuple[str, str]  # a job's name and a contender's


@dataclass
class Turns:
    processes: int
    rounds: int
    timeout: float
    profile: bool
    cached: Collection[str] = ()  # the jobs that may find their code in the usual caches
    _workers: list[Worker] = field(default_factory=list)
    _turn: threading.Lock = field(default_factory=threading.Lock)  # held while a model has its real memory
    _building: threading.Lock = field(default_factory=threading.Lock)
    _starting: threading.Lock = field(default_factory=threading.Lock)
    _paused_seconds: float = 0.0

    def clock(self) -> float:
        """Seconds, leaving out those in which compiling workers were paused."""
        return time.monotonic() - self._paused_seconds - sharing.paused_seconds()

    @contextmanager
    def alone(self, worker: Worker) -> Iterator[None]:
        """Pauses the other workers, so that this one has the GPU and the cores to itself."""
        with sharing.alone(), self._starting, sharing.paused(w.process for w in self._workers if w is not worker):
            start = time.monotonic()
            yield
            self._paused_seconds += time.monotonic() - start

    def measure(self, entrants: Mapping[Key, Callable[[], object]]) -> Iterator[tuple[Key, Row, list[Row]]]:
        """Starts the entrants in order, and yields each one's row and kernels as it finishes."""
        pool = ThreadPoolExecutor(self.processes)
        try:
            futures = {pool.submit(self._measure, key, factory): key for key, factory in entrants.items()}
            for future in as_completed(futures):
                yield futures[future], *future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for worker in self._workers:
                worker.close()

    def _timed(self, worker: Worker, method: str) -> float:
        start = self.clock()
        worker.call(method)
        return self.clock() - start

    def _measure(self, key: Key, factory: Callable[[], object]) -> tuple[Row, list[Row]]:
        cold, threads = key[0] not in self.cached, compile_threads(self.processes)
        with self._starting:
            worker = Worker(" ".join(key), factory, timeout=self.timeout, threads=threads, cold=cold)
            self._workers.append(worker)
        worker.call("load_libraries")
        with self._building:
            worker.call("build")
        worker.call("adapt")
        seconds = self._timed(worker, "compile")
        with self._turn:
            seconds += self._timed(worker, "first_step")
            worker.call("warm_up")
            with self.alone(worker):
                worker.call("time", self.rounds)
            if self.profile:  # the profiler slows a process's launches for good, so it comes after the timing
                worker.call("load_profiler")
                with self.alone(worker):
                    worker.call("profile")
            worker.call("release")
        row, kernels = worker.call("finish") or ({"failure": worker.failure}, [])
        with self._starting:
            self._workers.remove(worker)
        worker.close()
        return {**row, "first_step_s": seconds if cold else None, **(split(kernels) if kernels else {})}, kernels
