"""One contender on one job: everything that is measured inside a worker process."""

import gc
import importlib
import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from bench.harness import profiling
from bench.harness.errors import relative_error
from bench.harness.rows import Row, installed_version
from bench.harness.timing import no_garbage_collection, spread, synchronize
from bench.harness.turns import Seat, alone
from bench.jobs.blocks import forgetting_activations, separate_weights, share_weights
from bench.jobs.contenders import Contender
from bench.jobs.kinds import Job, Steps
from bench.jobs.models import Batch

LIBRARIES = ("transformers", "peft", "trl", "diffusers", "torchao", "liger_kernel", "unsloth", "flashoptim")
ATTEMPTS = 12
RETRY_SECONDS = 3
DRAIN_SECONDS = 0.4  # for the kernels that paused processes have queued, which would stretch the recorded ones
LONG_SECONDS = 2.5  # a pass this long needs no more warming up, and has too many kernels to record unasked
SETTLING_MS = 500  # after which the card has lowered its clock to stay within its power limit
J = TypeVar("J", bound=Job)


@dataclass(frozen=True)
class Settings:
    device: str
    folder: Path  # for saved models, which all the entrants of a run share
    rounds: int | None = None  # None stands for the job's own number
    profile: bool = False
    shares_gpu: bool = True
    first_steps: int = 20


class Entrant(Generic[J]):
    """What is measured in the same way for every job. A pass runs each of the job's timed batches once."""

    steps_in_pass = 1
    most_settling_passes = 8
    lead_in_steps = 0  # taken just before the opening pass, while the paused processes' last kernels finish

    def __init__(self, job: J, contender: Contender, settings: Settings, seat: Seat) -> None:
        self.job, self.contender, self.settings, self.seat = job, contender, settings, seat
        self.device = settings.device

    def run(self) -> None:
        raise NotImplementedError

    def start_up(self) -> None:
        """Imports the libraries, so that no contender's time includes that, and waits for room on the GPU."""
        self.contender.load()
        for module in self.job.imports:
            importlib.import_module(module)
        self.seat.report({name: version for name in LIBRARIES if (version := installed_version(name))})
        self.seat.hold_memory(False)
        self.seat.hold_memory(True)

    def make_room(self) -> None:
        """Hands back the memory that only building the model needed."""
        gc.collect()
        torch.cuda.empty_cache()
        self.seat.hold_memory(False)

    def measure(self) -> Iterator[int]:
        """Yields how many steps the caller is to take next. That way a trainer's own loop can take them too."""
        graphs, samples = _count_graphs(), []
        with alone(self.seat), no_garbage_collection():
            if self.lead_in_steps:
                yield self.lead_in_steps
            if self.device == "cuda":
                torch.cuda.reset_peak_memory_stats()
            for passes in (1, *[self.job.passes] * (self.settings.rounds or self.job.rounds)):
                synchronize()
                start = time.perf_counter()
                for _ in range(passes):
                    yield self.steps_in_pass
                launched = time.perf_counter() - start
                synchronize()
                samples.append((launched * 1e3, (time.perf_counter() - start) * 1e3 / passes))
        (host_ms, opening_ms), *rounds = [(a / self.steps_in_pass, b / self.steps_in_pass) for a, b in samples]
        times = [ms for _, ms in rounds]
        step_ms = statistics.median(times)
        self.seat.report({"step_ms": step_ms, "spread": spread(times), "rounds_ms": times, **_peak_memory()})
        self.seat.report({"graphs": _count_graphs(), "graphs_while_timed": _count_graphs() - graphs})
        self.seat.report(self.opening_pass(host_ms, opening_ms))
        if self.settings.profile:
            with alone(self.seat), profiling.recording_host() as host:
                yield self.steps_in_pass
            self.seat.report({"host_profile": host.getvalue()})
        if self.settings.profile or step_ms < LONG_SECONDS * 1e3:
            yield from self._record_kernels(step_ms)

    def opening_pass(self, host_ms: float, step_ms: float) -> Row:
        """What to keep of the pass before the rounds, which starts on an idle GPU and lets its clock settle."""
        return {"host_ms": host_ms}

    def _record_kernels(self, step_ms: float) -> Iterator[int]:
        with profiling.recording_launches():  # The first use takes seconds, which need not hold up anybody else.
            torch.ones(1, device=self.device)
        with alone(self.seat), profiling.recording_launches() as launches:
            time.sleep(DRAIN_SECONDS * (self.device == "cuda" and self.settings.shares_gpu))
            yield self.steps_in_pass
        kernels = profiling.by_kernel(launches, self.steps_in_pass)
        kernel_ms = profiling.busy_ms(launches) / self.steps_in_pass
        self.seat.report({"kernel_ms": kernel_ms, "busy": kernel_ms / step_ms, **profiling.by_category(kernels)})
        if self.settings.profile:  # The last pass has the clock and the queue of a long run.
            passes = 1 + min(self.most_settling_passes, math.ceil(SETTLING_MS / step_ms))
            with alone(self.seat), profiling.recording_launches() as launches:
                for _ in range(passes):
                    yield self.steps_in_pass
            last = sorted(launches, key=lambda launch: launch.start)[-len(launches) // passes :]
            self.seat.report({"kernel_profile": profiling.kernel_table(profiling.by_kernel(last, self.steps_in_pass))})


def _count_graphs() -> int:
    return importlib.import_module("torch._dynamo.utils").counters["stats"]["unique_graphs"]


def _peak_memory() -> Row:
    """A CUDA graph works in a pool of its own, which does not count as allocated while the graph is replayed."""
    if not torch.cuda.is_available():
        return {}
    pools = [segment for segment in torch.cuda.memory_snapshot() if any(segment.get("segment_pool_id", ()))]
    idle = sum(segment["total_size"] - segment["allocated_size"] for segment in pools)
    return {"peak_bytes": torch.cuda.max_memory_allocated() + idle, "reserved_bytes": torch.cuda.max_memory_reserved()}


def _when_memory_allows(work: Callable[[], object]) -> None:
    """The other workers' peaks are brief, so work that runs out of memory is tried again."""
    for _ in range(ATTEMPTS - 1):
        with suppress(torch.OutOfMemoryError):
            work()
            return
        gc.collect()
        torch.cuda.empty_cache()
        print(f"out of GPU memory; trying again in {RETRY_SECONDS} s")
        time.sleep(RETRY_SECONDS)
    work()


class StepEntrant(Entrant[Steps]):
    """Runs a job whose loop is written by hand."""

    model: nn.Module
    loss: Tensor | None = None
    optimizer: torch.optim.Optimizer | None = None

    def run(self) -> None:
        self.start_up()
        _when_memory_allows(self._build)
        self.make_room()
        self.model = self.job.adapt(self.model)
        seconds = self._timed(self._compile)
        self.seat.say(f"compiled in {seconds:.0f} s")
        self.seat.hold_memory(True)
        _when_memory_allows(partial(separate_weights, self.shared))
        self.optimizer = self.job.optimizer(self.model)
        first = self._timed(partial(_when_memory_allows, self._pass))
        self.seat.report({"first_step_s": seconds + first, **self._loss("first_loss")})
        for _ in range(2 if self.job.trains or first < LONG_SECONDS else 0):
            _when_memory_allows(self._pass)
        for _ in self.measure():
            self._pass()
        self.seat.report({**self._loss("last_loss"), **self.contender.findings()})
        if not self.job.trains:
            error = relative_error([self.job.output(self.model, self.batches[0])], [self.wanted])
            self.seat.report({"error": error})

    def _build(self) -> None:
        """Makes the same weights and batches in every process."""
        torch.manual_seed(0)
        self.batches = [self.job.architecture.batch(size, self.device) for size in self.job.sizes]
        model = self.job.architecture.build(self.device)
        if not self.job.trains:
            separate_weights(share_weights(model))  # The reference needs the values that the blocks will end up with.
            self.wanted = self.job.output(model.eval(), self.batches[0])
        self.contender.freeze(model)
        self.shared, self.model = share_weights(model), model

    def _compile(self) -> None:
        """Runs each batch in little memory. Backward graphs compile with their forward, before the logits exist."""
        self.contender.prepare(self.model, self.job.checkpointing)
        autograd_config = importlib.import_module("torch._functorch.config")
        with forgetting_activations(), autograd_config.patch(force_non_lazy_backward_lowering=True):
            for batch in self.batches:
                _when_memory_allows(partial(self._step, batch, micro_batches=1))
                torch.cuda.empty_cache()

    def _timed(self, work: Callable[[], object]) -> float:
        start = self.seat.clock()
        work()
        synchronize()
        return self.seat.clock() - start

    def _loss(self, name: str) -> Row:
        return {} if self.loss is None else {name: self.loss.item()}

    def _step(self, batch: Batch, micro_batches: int) -> None:
        try:
            for _ in range(micro_batches):
                self.loss = self.job.run(self.model, batch)
            if self.optimizer is not None:
                self.optimizer.step()
        finally:
            if self.job.trains:
                (self.optimizer or self.model).zero_grad()

    def _pass(self) -> None:
        for batch in self.batches:
            self._step(batch, self.job.micro_batches)


def enter(kind: type[Entrant[J]], job: J, contender: Contender, settings: Settings, seat: Seat) -> None:
    """The task that a worker process runs."""
    kind(job, contender, settings, seat).run()
