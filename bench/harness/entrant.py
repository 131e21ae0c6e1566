"""One contender on one workload: everything that `bench.models` measures inside a worker process."""

import importlib
import statistics

import torch
from torch import Tensor

from bench.harness.contenders import Contender
from bench.harness.errors import relative_error
from bench.harness.profiling import load_profiler, profile_kernels
from bench.harness.rows import Row
from bench.harness.timing import time_host, time_launches, time_steps
from bench.harness.workloads import BlocksTask, Workload
from fp8pass.demo.llama import block_linears

PROFILED_STEPS = 3


def results(task: BlocksTask) -> dict[str, list[Tensor]]:
    """The output and gradients of one forward and backward pass. A scalar loss would hide errors, so it is left out."""
    output = task.forward_backward()
    weights = [layer.weight for layer in block_linears(task.model).values()]
    return {
        "output": [output] if output.ndim else [],
        "input_grad": [x.grad for x in task.inputs if x.grad is not None],
        "weight_grad": [weight.grad for weight in weights if weight.grad is not None],
    }


def saved_bytes(task: BlocksTask) -> int:
    """The size of the distinct storages that a forward pass keeps for backward, parameters excluded."""
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        task.forward()
    parameters = {parameter.untyped_storage().data_ptr() for parameter in task.model.parameters()}
    return sum(size for address, size in sizes.items() if address not in parameters)


class Entrant:
    """Every method that runs the model gives its GPU memory back before it returns."""

    def __init__(self, workload: Workload, contender: Contender, device: str) -> None:
        self.workload, self.contender, self.device = workload, contender, device
        self.row: Row = {}
        self.host_samples: list[float] = []
        for module in (*workload.imports, *contender.imports):
            importlib.import_module(module)

    def build(self) -> None:
        self.workload.load_libraries(self.device)
        self.eager = self.workload.build(self.device)
        self.task: BlocksTask = self.eager.twin()
        self.backend = self.contender.prepare(self.task.model)
        self.task.release()

    def compile(self) -> None:
        self.row["codegen_s"] = time_host(lambda: self.task.compile(self.backend))
        self.row["compile_threads"] = torch._inductor.config.compile_threads

    def first_step(self) -> None:
        want = results(self.eager)
        self.row["first_step_s"] = time_steps(self.task.forward_backward, 1)  # mostly Inductor's autotuning
        self.row["compile_s"] = self.row["codegen_s"] + self.row["first_step_s"]
        got = results(self.task)
        self.row |= {f"{name}_error": relative_error(got[name], want[name]) for name in want if want[name]}
        del got, want
        self.row["saved_bytes"] = saved_bytes(self.task)
        self.row["converted"] = len(self.contender.converted(self.task.model, self.backend))
        self.row["linears"] = len(block_linears(self.task.model))
        self.task.release()

    def time_round(self, steps: int) -> float:
        self.task.step()  # takes the memory back from the driver
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        seconds = time_steps(self.task.step, steps)
        self.row["peak_bytes"] = torch.cuda.max_memory_allocated() if self.device == "cuda" else None
        self.host_samples.append(time_launches(self.task.step, samples=1))
        self.row["host_ms"] = statistics.median(self.host_samples) * 1e3
        self.task.release()
        return seconds

    def load_profiler(self) -> None:
        load_profiler(self.device)

    def finish(self) -> tuple[Row, list[Row]]:
        """Returns this entrant's measurements, and its kernels."""
        self.task.step()
        kernels = profile_kernels(self.task.step, PROFILED_STEPS)
        self.task.release()
        return self.row, kernels
