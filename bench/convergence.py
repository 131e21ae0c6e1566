"""Trains a 200M-parameter Llama from scratch in bf16 and in FP8, and compares held-out losses."""

import argparse
import importlib
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bench.harness.command import choose_device, make_parser, record
from bench.harness.contenders import BASELINE, inductor
from bench.harness.rows import Row, succeeded
from bench.harness.tables import Table, listing
from bench.harness.turns import Seat, Task, Turns
from fp8pass import fp8_backend
from fp8pass.demo.corpus import bytes_needed, make_batches, read_corpus, standard_library
from fp8pass.demo.llama import Shape
from fp8pass.demo.training import Trainer, learning_rates, new_model

STEPS_PER_POINT = 10  # of the loss curve
BYTES_PER_TOKEN = 4  # a little more than these sources have, so that no text is repeated
CHUNK_CHARACTERS = 1 << 16  # the tokenizer works on chunks in parallel
CHUNKS_AT_ONCE = 256  # its results take about 100 bytes a token
SOURCES = (".py", ".pyi", ".h", ".hpp", ".cuh")
SYSTEM_HEADERS = (Path("/usr/include"), Path("/usr/local/cuda/include"))
RUNS_AT_ONCE = 3
TIMEOUT_SECONDS = 3600


@dataclass(frozen=True)
class Settings:
    shape: Shape
    steps: int
    learning_rate: float
    held_out_batches: int
    micro_batches: int = 2  # in a step; `shape` has the size of one
    tokenizer: str | None = None  # without one, a token is a byte


class Tokens(NamedTuple):
    training: Tensor
    held_out: Tensor


FULL = Settings(
    Shape(1024, 2816, 16, 16, layers=8, batch=32, sequence=512, vocabulary=49152),
    steps=3000,
    learning_rate=4e-4,
    held_out_batches=128,
    tokenizer="HuggingFaceTB/SmolLM2-135M",
)
TINY = Settings(Shape(128, 256, 2, 2, layers=2, batch=4, sequence=32), 30, 1e-3, held_out_batches=8)


# Each run's options for `fp8_backend`, or None for bf16.
RUNS: dict[str, dict[str, Any] | None] = {BASELINE: None, "fp8pass": {}, "fp8pass-activations": {"activations": "fp8"}}
DEFAULT_RUNS, DEFAULT_SEEDS = [BASELINE, "fp8pass"], [0, 1, 2]


class Run:
    """The seed decides the initial weights and the order of the batches."""

    def __init__(self, name: str, seed: int, settings: Settings, device: str) -> None:
        self.options, self.seed, self.settings, self.device = RUNS[name], seed, settings, device

    def __call__(self, corpus: Tokens, seat: Seat) -> None:
        self.compile()
        seat.report(self.train(corpus))

    def compile(self) -> None:
        shape = self.settings.shape
        model = new_model(shape, self.device, self.seed)
        backend = None if self.options is None else fp8_backend(model=model, when="always", **self.options)
        for part in (*model.blocks, model.head):
            part.compile(backend=backend or inductor, dynamic=False)
        self.trainer = Trainer(model, model)
        self.trainer.rehearse(torch.randint(shape.vocabulary, (shape.batch, shape.sequence + 1), device=self.device))
        linears = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
        converted = backend.report().converted if backend else []
        if backend and (missed := sorted(set(linears) - set(converted))):
            raise RuntimeError(f"every linear must run in FP8, but these do not: {missed}")
        parameters = sum(parameter.numel() for parameter in model.parameters())
        self.row = {"parameters": parameters, "linears": len(linears), "converted": len(converted)}

    def train(self, corpus: Tokens) -> Row:
        settings = self.settings
        parts = make_batches(corpus.training, settings.shape, settings.steps * settings.micro_batches, self.seed)
        batches = parts.unflatten(0, (settings.steps, -1)).flatten(1, 2).to(self.device)
        held_out = make_batches(corpus.held_out, settings.shape, settings.held_out_batches, seed=0).to(self.device)
        rates = learning_rates(settings.learning_rate, settings.steps)
        steps = zip(batches, rates, strict=True)
        losses = torch.stack([self.trainer.step(batch, rate, settings.micro_batches) for batch, rate in steps])
        windows = enumerate(losses.cpu().split(STEPS_PER_POINT))
        curve = [(index * STEPS_PER_POINT + len(window), round(window.mean().item(), 5)) for index, window in windows]
        held_out_loss = self.trainer.evaluate(held_out).mean().item()
        row: Row = {**self.row, "training_loss": curve[-1][1], "held_out_loss": held_out_loss}
        if self.row["converted"]:
            # Tells what FP8 did to the weights from what it does to one forward pass.
            with torch.compiler.set_stance("force_eager"), torch.no_grad():
                row["held_out_loss_in_bf16"] = self.trainer.evaluate(held_out).mean().item()
        return {**row, "epochs": batches.numel() / len(corpus.training), "curve": curve}


def load_tokenizer(name: str) -> Any:
    tokenizer = importlib.import_module("tokenizers").Tokenizer
    return tokenizer.from_file(name) if Path(name).is_file() else tokenizer.from_pretrained(name)


def tokenize(text: bytes, tokenizer: Any) -> Tensor:
    if tokenizer is None:
        return torch.frombuffer(bytearray(text), dtype=torch.uint8)
    decoded = text.decode(errors="replace")  # Cutting the bytes first would split characters.
    chunks = [decoded[start : start + CHUNK_CHARACTERS] for start in range(0, len(decoded), CHUNK_CHARACTERS)]
    groups = (chunks[start : start + CHUNKS_AT_ONCE] for start in range(0, len(chunks), CHUNKS_AT_ONCE))
    encodings = (each for group in groups for each in tokenizer.encode_batch_fast(group, add_special_tokens=False))
    return torch.cat([torch.tensor(encoding.ids, dtype=torch.int32) for encoding in encodings])


def machine_corpus(settings: Settings, tokenizer: Any) -> Tokens:
    """The installed Python sources and C++ headers, cut to what a run reads, so that every seed sees the same text."""
    roots = [standard_library(), Path(sysconfig.get_path("purelib")), *SYSTEM_HEADERS]
    counts = settings.steps * settings.micro_batches, settings.held_out_batches
    training, held_out = (bytes_needed(settings.shape, count) for count in counts)
    factor = 1 if tokenizer is None else BYTES_PER_TOKEN
    corpus = read_corpus(roots, training * factor, held_out * factor, SOURCES, skipped={"encodings"})
    return Tokens(tokenize(corpus.training, tokenizer)[:training], tokenize(corpus.held_out, tokenizer))


def run(args: argparse.Namespace, settings: Settings, device: str) -> Iterator[Row]:
    tokenizer = None if settings.tokenizer is None else load_tokenizer(settings.tokenizer)
    if tokenizer is not None:
        settings = replace(settings, shape=replace(settings.shape, vocabulary=tokenizer.get_vocab_size()))
    corpus = machine_corpus(settings, tokenizer)
    print(f"{len(corpus.training):,} tokens to train on", flush=True)
    tasks = {
        Task(f"{name}, seed {seed}", partial(Run(name, seed, settings, device), corpus)): {"run": name, "seed": seed}
        for seed in args.seeds
        for name in args.runs
    }
    for task, row, _ in Turns(RUNS_AT_ONCE, float("inf"), TIMEOUT_SECONDS).run(list(tasks)):
        yield {**tasks[task], **asdict(settings), **row}


def with_gaps(rows: Sequence[Row]) -> list[Row]:
    """Sorts the rows, and gives each FP8 run the relative gap to the held-out loss of bf16 with its seed."""
    baselines = {row["seed"]: row["held_out_loss"] for row in succeeded(rows) if row["run"] == BASELINE}
    return [
        {**row, "gap": row["held_out_loss"] / baselines[row["seed"]] - 1}
        if row["run"] != BASELINE and "held_out_loss" in row and row["seed"] in baselines
        else row
        for row in sorted(rows, key=lambda row: (row["seed"], row["run"]))
    ]


def table(rows: Sequence[Row]) -> Table:
    columns = {
        "Run": "{run}",
        "Seed": "{seed}",
        "FP8 layers": "{converted}/{linears}",
        "Passes over the text": "{epochs:.2f}",
        "Final training loss": "{training_loss:.4f}",
        "Held-out loss": "{held_out_loss:.4f}",
        "Against bf16": "{gap:+.2%}",
        "Held-out loss, evaluated in bf16": "{held_out_loss_in_bf16:.4f}",
    }
    return listing(with_gaps(rows), columns)


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("convergence", __doc__)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=DEFAULT_RUNS, help="default: %(default)s")
    parser.add_argument("--seeds", nargs="+", type=int, default=DEFAULT_SEEDS, help="default: %(default)s")
    parser.add_argument("--steps", type=int, help=f"default: {FULL.steps}")
    parser.add_argument("--learning-rate", type=float, help=f"at its peak; default: {FULL.learning_rate}")
    parser.add_argument("--tokenizer", help=f"a name on the hub, or a tokenizer.json; default: {FULL.tokenizer}")
    args = parser.parse_args(argv)
    base = TINY if args.tiny else FULL
    settings = replace(base, steps=args.steps or base.steps, learning_rate=args.learning_rate or base.learning_rate)
    settings = replace(settings, tokenizer=args.tokenizer or base.tokenizer)
    return record("convergence", args, run(args, settings, choose_device(parser, args.tiny)), table)


if __name__ == "__main__":
    from bench import convergence  # The workers find `Run` under this name, and not in `__main__`.

    sys.exit(convergence.main())
