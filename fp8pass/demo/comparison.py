"""Trains the same model on the same batches in bf16 and in FP8, and shows what changed."""

import statistics
import time
import warnings
from dataclasses import dataclass, field

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from torch import Tensor

from fp8pass import Fp8Backend, Fp8Warning, fp8_backend
from fp8pass.demo.corpus import bytes_needed, make_batches, read_corpus, standard_library
from fp8pass.demo.machine import Plan
from fp8pass.demo.training import Trainer, learning_rates, new_model
from fp8pass.report import Report

STEPS_PER_TURN = 10  # the two runs take turns, so that both see the same clocks and the same load


@dataclass
class Run:
    name: str
    trainer: Trainer
    compile_seconds: float = 0.0
    turns: list[float] = field(default_factory=list)  # seconds per step
    held_out_loss: float = float("nan")

    @property
    def step_seconds(self) -> float:
        return statistics.median(self.turns)


@dataclass(frozen=True)
class Comparison:
    bf16: Run
    fp8: Run
    report: Report

    @property
    def speedup(self) -> float:
        return self.bf16.step_seconds / self.fp8.step_seconds

    @property
    def loss_gap(self) -> float:
        return self.fp8.held_out_loss / self.bf16.held_out_loss - 1


def _now(batch: Tensor) -> float:
    if batch.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter()


def _time_rehearsal(run: Run, batch: Tensor) -> float:
    start = _now(batch)
    run.trainer.rehearse(batch)
    return _now(batch) - start


def _new_run(name: str, plan: Plan, backend: Fp8Backend | str) -> Run:
    model = new_model(plan.shape, plan.device, seed=0)
    return Run(name, Trainer(model, torch.compile(model, backend=backend)))


def _affordable_steps(runs: list[Run], batch: Tensor, plan: Plan) -> int:
    seconds = sum(min(_time_rehearsal(run, batch) for _ in range(2)) for run in runs)
    return min(plan.most_steps, STEPS_PER_TURN * max(1, int(plan.seconds / seconds / STEPS_PER_TURN)))


def _train(runs: list[Run], batches: Tensor, peak_rate: float, console: Console) -> None:
    schedule = list(zip(batches, learning_rates(peak_rate, len(batches)), strict=True))
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TextColumn("{task.fields[loss]}")
    # Redrawn between turns: a thread that redraws would slow whichever step it interrupts.
    with Progress(*columns, console=console, auto_refresh=False) as progress:
        bars = [progress.add_task(run.name, total=len(schedule), loss="") for run in runs]
        for first in range(0, len(schedule), STEPS_PER_TURN):
            turn = schedule[first : first + STEPS_PER_TURN]
            for run, bar in zip(runs, bars, strict=True):
                start = _now(batches)
                losses = [run.trainer.step(batch, rate) for batch, rate in turn]
                run.turns.append((_now(batches) - start) / len(turn))
                progress.update(bar, advance=len(turn), loss=f"loss {torch.stack(losses).mean():.3f}", refresh=True)


def compare(plan: Plan, console: Console, steps: int | None = None) -> Comparison:
    """Trains both models and prints the comparison. Without `steps`, it takes as many as fit the plan's time."""
    shape, most_steps = plan.shape, steps or plan.most_steps
    sizes = bytes_needed(shape, most_steps), bytes_needed(shape, plan.held_out_batches)
    corpus = read_corpus([standard_library()], *sizes)
    batches = make_batches(corpus.training, shape, most_steps, seed=0).to(plan.device)
    held_out = make_batches(corpus.held_out, shape, plan.held_out_batches, seed=0).to(plan.device)

    backend = fp8_backend(filter=r"blocks")
    runs = [_new_run("bf16", plan, "inductor"), _new_run("FP8", plan, backend)]
    parameters = sum(parameter.numel() for parameter in runs[0].trainer.parameters)
    where = torch.cuda.get_device_name() if plan.device == "cuda" else "CPU"
    console.print(f"Training a byte-level Llama on Python's standard library, in bf16 and in FP8, on the {where}.")
    console.print(f"{parameters / 1e6:.1f}M parameters, {shape.tokens:,} tokens a step. The only difference is:")
    console.print('\n    model = torch.compile(model, backend=fp8_backend(filter=r"blocks"))\n', style="bold")

    with warnings.catch_warnings():
        if plan.device == "cpu":
            warnings.simplefilter("ignore", Fp8Warning)  # the summary says that FP8 is emulated
        for run in runs:
            with console.status(f"Compiling the {run.name} model"):
                run.compile_seconds = _time_rehearsal(run, batches[0])
    _train(runs, batches[: steps or _affordable_steps(runs, batches[0], plan)], plan.learning_rate, console)
    for run in runs:
        run.held_out_loss = run.trainer.evaluate(held_out).mean().item()
    return Comparison(runs[0], runs[1], backend.report())


def summarise(comparison: Comparison, plan: Plan, console: Console) -> None:
    table = Table("", "Held-out loss", "Step", "Compile")
    for run in (comparison.bf16, comparison.fp8):
        step, compilation = f"{run.step_seconds * 1e3:.1f} ms", f"{run.compile_seconds:.0f} s"
        table.add_row(run.name, f"{run.held_out_loss:.4f}", step, compilation)
    console.print()
    console.print(comparison.report)
    console.print(table)
    console.print(f"FP8's loss differs from bf16's by {comparison.loss_gap:+.2%}.")
    console.print(f"Speed-up over compiled bf16: {comparison.speedup:.2f}x, not counting compilation.")
    if plan.device == "cpu":
        console.print("On a CPU FP8 is emulated: it shows the accuracy, and no speed-up is expected.")
        console.print("The speed needs a GPU of compute capability 8.9 or above, such as an H100.")
