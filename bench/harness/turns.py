"""Runs as many tasks at once as the GPU's memory allows, and gives each the machine to itself while it is timed."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from bench.harness import sharing
from bench.harness.rows import Row
from bench.harness.workers import Worker, WorkerError

MOST_COMPILE_THREADS = 8


def cores() -> int:
    return len(os.sched_getaffinity(0))


@dataclass(frozen=True, eq=False)
class Task:
    """`work` runs in a process of its own. It is given a `Seat`, to which it reports its row."""

    name: str
    work: Callable[["Seat"], object]
    compiling_gb: float = 0  # the GPU memory that it keeps once it has entered
    running_gb: float = 0  # the most that it needs, inside `full_memory`
    packages: tuple[Path, ...] = ()
    caches: Path | None = None  # None stands for empty compile caches


class Memory:
    """Shares out the GPU's memory. A task enters only if each task inside can still grow to its full size."""

    def __init__(self, gigabytes: float) -> None:
        self.gigabytes = gigabytes
        self._held: dict[Task, float] = {}
        self._changed = threading.Condition()

    def hold(self, task: Task, gigabytes: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._fits(task, gigabytes))
            self._held[task] = gigabytes
            self._changed.notify_all()

    def release(self, task: Task) -> None:
        with self._changed:
            self._held.pop(task, None)
            self._changed.notify_all()

    def _fits(self, task: Task, gigabytes: float) -> bool:
        held = self._held | {task: gigabytes}
        growth = max(each.running_gb - each.compiling_gb for each in held)
        needed = max(sum(held.values()), sum(each.compiling_gb for each in held) + growth)
        return len(held) == 1 or needed <= self.gigabytes


class Turns:
    def __init__(self, processes: int, gigabytes: float, timeout: float) -> None:
        self.processes, self.timeout, self.memory = processes, timeout, Memory(gigabytes)
        self._workers: set[Worker] = set()
        self._machine = threading.Lock()  # held while a task is alone, and while a process starts or ends
        self._pauses = (0.0, float("inf"))  # the seconds of all past pauses, and when the present one began
        self._start = time.monotonic()

    def clock(self) -> float:
        """Seconds, leaving out those in which a task had the machine to itself."""
        paused, since = self._pauses
        return min(time.monotonic(), since) - paused - sharing.paused_seconds()

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self._start:4.0f} s] {text}\n", end="", flush=True)

    @contextmanager
    def alone(self, worker: Worker) -> Iterator[None]:
        with self._machine, sharing.alone(), sharing.paused(other.process for other in self._workers - {worker}):
            paused, start = self._pauses[0], time.monotonic()
            self._pauses = (paused, start)
            try:
                yield
            finally:
                self._pauses = (paused + time.monotonic() - start, float("inf"))

    def run(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, Row, str]]:
        """Starts the tasks in order, and yields each with its row and its printed output as it ends."""
        at_once = min(self.processes, len(tasks))
        threads = max(1, min(MOST_COMPILE_THREADS, 2 * (cores() - 2) // at_once))
        pool = ThreadPoolExecutor(self.processes)
        try:
            for future in as_completed([pool.submit(self._run, task, threads, at_once > 1) for task in tasks]):
                yield future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for worker in list(self._workers):
                worker.close()

    def _run(self, task: Task, threads: int, shared: bool) -> tuple[Task, Row, str]:
        """Memory needs are estimates, so a task that runs out beside others is tried once more on an empty GPU."""
        row, output = self._attempt(task, threads)
        if "out of memory" in row.get("failure", "") and shared:
            self.say(f"{task.name}: out of GPU memory; it will run again when the GPU is empty")
            everything = self.memory.gigabytes
            row, output = self._attempt(replace(task, compiling_gb=everything, running_gb=everything), threads)
            row["second_attempt"] = True
        return task, row, output

    def _attempt(self, task: Task, threads: int) -> tuple[Row, str]:
        with self._machine:
            worker = Worker(task.packages, task.caches, threads)
            self._workers.add(worker)
        seat = Seat(self, task, worker)
        try:
            worker.run(task.work, seat, self.timeout, seat.clock)
        except WorkerError as error:
            seat.row["failure"] = f"{task.name} failed: {error}"
        finally:
            seat.stop_being_alone()
            with self._machine:
                self._workers.discard(worker)
                output = worker.close()
            self.memory.release(task)
        return seat.row, output


@dataclass
class Seat:
    """What a task may ask of the process that schedules it."""

    turns: Turns
    task: Task
    worker: Worker
    row: Row = field(default_factory=dict)
    _pause: ExitStack | None = None

    def report(self, fields: Row) -> None:
        """Adds to the task's row, which keeps these fields even if the task fails later."""
        self.row |= fields

    def say(self, text: str) -> None:
        self.turns.say(f"{self.task.name}: {text}")

    def clock(self) -> float:
        """Only differences count. They leave out the time for which this task was paused."""
        return time.monotonic() if self._pause else self.turns.clock()

    def hold_memory(self, full: bool) -> None:
        self.turns.memory.hold(self.task, self.task.running_gb if full else self.task.compiling_gb)

    def be_alone(self) -> None:
        self._pause = ExitStack()
        self._pause.enter_context(self.turns.alone(self.worker))

    def stop_being_alone(self) -> None:
        if self._pause:
            self._pause.close()
        self._pause = None


@contextmanager
def alone(seat: Seat) -> Iterator[None]:
    """Pauses every other task, so that this one has the GPU and the cores to itself."""
    seat.be_alone()
    yield
    seat.stop_being_alone()
