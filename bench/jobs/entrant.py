"""One contender on one job: everything that is measured inside a worker process."""

import gc
import importlib
import statistics
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor
from torch._functorch import config as autograd_config

from bench.harness.profiling import load_profiler, record_kernels, summarise_kernels
from bench.harness.rows import Row
from bench.harness.timing import spread, synchronize, time_launches, time_steps
from bench.jobs.blocks import forgetting_activations, separate_weights, share_weights
from bench.jobs.contenders import Eager
from bench.jobs.counting import counting_graphs, plain_matmul_flops, record_ops
from bench.jobs.definitions import Job
from bench.jobs.models import Batch

ATTEMPTS = 12
RETRY_SECONDS = 3


def _when_memory_allows(work: Callable[[], object]) -> None:
    """The other workers' peaks are brief, so work that runs out of memory is tried again."""
    for _ in range(ATTEMPTS - 1):
        with suppress(torch.OutOfMemoryError):
            work()
            return
        gc.collect()
        torch.cuda.empty_cache()
        print(f"out of GPU memory; trying again in {RETRY_SECONDS} s", flush=True)
        time.sleep(RETRY_SECONDS)
    work()


class Entrant:
    """The public methods are called once each, in the order in which they are written."""

    def __init__(self, job: Job, contender: Eager, device: str) -> None:
        self.job, self.contender, self.device = job, contender, device
        self.row: Row = {}
        self.graphs = Counter(graphs=0, block_graphs=0)
        self.optimizer: torch.optim.Optimizer | None = None
        self.kernels: torch.profiler.profile | None = None

    def load_libraries(self) -> None:
        """Builds a toy model and runs it eagerly, so that imports and CUDA's start are charged to nobody."""
        for module in (*self.job.imports, *self.contender.imports):
            importlib.import_module(module)
        toy = self.job.tiny()
        model = toy.adapt(toy.architecture.build(self.device))
        with torch.compiler.set_stance("force_eager"):
            toy.run(model, toy.architecture.batch(toy.sizes[0], self.device))

    def build(self) -> None:
        """The same weights and batches in every process."""

        def build() -> None:
            torch.manual_seed(0)
            self.batches = [self.job.architecture.batch(size, self.device) for size in self.job.sizes]
            model = self.job.architecture.build(self.device)
            self.contender.freeze(model)
            self.shared, self.model = share_weights(model), model

        _when_memory_allows(build)
        torch.cuda.empty_cache()

    def adapt(self) -> None:
        self.model = self.job.adapt(self.model)

    def compile(self) -> None:
        """Runs each batch in little memory. Backward graphs compile with their forward, before the logits exist."""
        self.contender.prepare(self.model, self.job.checkpointing)
        early_backward = autograd_config.patch(force_non_lazy_backward_lowering=True)
        with counting_graphs(self.graphs), forgetting_activations(), early_backward:
            for batch in self.batches:
                _when_memory_allows(partial(self._step, batch))
                torch.cuda.empty_cache()
        synchronize()

    def first_step(self) -> None:
        """Gives the model its real memory and takes a real step on each batch."""
        _when_memory_allows(partial(separate_weights, self.shared))
        if self.job.trains:
            trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
            self.optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)
        with counting_graphs(self.graphs):
            _when_memory_allows(self._pass)
        self.row["first_loss"] = None if self.loss is None else self.loss.item()
        synchronize()

    def warm_up(self) -> None:
        """The optimizer's state now exists, so this pass reserves all the memory that timing needs."""
        with counting_graphs(self.graphs):
            _when_memory_allows(self._pass)
        synchronize()

    def time(self, rounds: int) -> None:
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        with counting_graphs(self.graphs):
            self._pass()  # lets the card's clock settle
            samples = [time_steps(self._pass, self.job.passes) for _ in range(rounds)]
            host = sum(time_launches(partial(self._step, batch), samples=1) for batch in self.batches)
        self.row |= {
            "step_ms": statistics.median(samples) * 1e3,
            "spread": spread(samples),
            "rounds_ms": [seconds * 1e3 for seconds in samples],
            "host_ms": host * 1e3,
            "peak_bytes": torch.cuda.max_memory_allocated() if self.device == "cuda" else None,
            "last_loss": None if self.loss is None else self.loss.item(),
        }

    def load_profiler(self) -> None:
        load_profiler(self.device)

    def profile(self) -> None:
        self.kernels = record_kernels(self._pass, 1)

    def release(self) -> None:
        """Records each training step's ops, and then gives the GPU's memory back."""
        self.ops = [record_ops(partial(self._step, batch)) for batch in self.batches if self.job.trains]
        self.row |= {**self.contender.layers(), **self.graphs}
        synchronize()
        self.optimizer = None
        share_weights(self.model)
        torch.cuda.empty_cache()

    def finish(self) -> tuple[Row, list[Row]]:
        """Returns this entrant's measurements, and its kernels if it was profiled."""
        self.row["plain_matmul_flops"] = [plain_matmul_flops(ops.events() or []) for ops in self.ops]
        return self.row, [] if self.kernels is None else summarise_kernels(self.kernels, 1)

    def _step(self, batch: Batch) -> None:
        try:
            self.loss: Tensor | None = self.job.run(self.model, batch)
            if self.optimizer is not None:
                self.optimizer.step()
        finally:
            (self.optimizer or self.model).zero_grad()

    def _pass(self) -> None:
        for batch in self.batches:
            self._step(batch)
