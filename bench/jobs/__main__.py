"""Times whole steps of full-size models in fp8pass and its peers. Rows are added to jobs.jsonl as they come."""

import argparse
import ast
import datetime
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from bench.harness.command import choose_device, make_parser, record
from bench.harness.rows import Row
from bench.harness.turns import Task, Turns, cores
from bench.jobs import tables
from bench.jobs.contenders import CONTENDERS, Contender, Fp8pass, Unsloth
from bench.jobs.definitions import JOBS
from bench.jobs.entrant import Settings, enter
from bench.jobs.finetuning import entrant_for
from bench.jobs.kinds import Finetuning

SPARE_GB = 7  # of the card, for the processes that have not entered yet and for the allocators' caches


@dataclass(frozen=True)
class Entry:
    job: str
    label: str  # as the user wrote it
    name: str  # without keywords or a checkout
    contender: Contender
    checkout: Path | None = None


def checkout(text: str) -> Path:
    if not Path(text, "fp8pass", "__init__.py").is_file():
        raise argparse.ArgumentTypeError(f"{text!r} holds no fp8pass package; name the root of a checkout")
    return Path(text).resolve()


def _entry(job: str, label: str) -> Entry:
    chosen, _, folder = label.partition("@")
    name, *keywords = chosen.split("+")
    if name not in CONTENDERS:
        raise argparse.ArgumentTypeError(f"unknown contender {name!r}; choose from {', '.join(CONTENDERS)}")
    contender = CONTENDERS[name]
    if isinstance(contender, Unsloth) and not isinstance(JOBS[job], Finetuning):
        raise argparse.ArgumentTypeError(f"{name} runs only the jobs that use TRL's trainer, not {job}")
    for keyword in keywords:
        key, _, text = keyword.partition("=")
        if not (text and isinstance(contender, Fp8pass)):
            raise argparse.ArgumentTypeError(f"cannot read {label!r}; +KEYWORD=VALUE is for contenders using compile_")
        value = text
        with suppress(ValueError, SyntaxError):  # What is no Python literal is a string.
            value = ast.literal_eval(text)
        contender = replace(contender, options=contender.options | {key: value})
    return Entry(job, label, name, contender, checkout(folder) if folder else None)


def entries(text: str) -> list[Entry]:
    job, _, listed = text.partition(":")
    if job not in JOBS:
        raise argparse.ArgumentTypeError(f"unknown job {job!r}; choose from {', '.join(JOBS)}")
    return [_entry(job, label) for label in (listed.split(",") if listed else JOBS[job].contenders)]


def _with_twins(listed: Sequence[Entry], other: Path | None) -> Iterator[Entry]:
    for entry in listed:
        yield entry
        if other and entry.contender.ours and not entry.checkout:
            yield replace(entry, label=f"{entry.label}@{other.name}", checkout=other)


def _task(entry: Entry, settings: Settings, args: argparse.Namespace) -> Task:
    job = JOBS[entry.job].tiny() if args.tiny else JOBS[entry.job]
    settings = replace(settings, profile=not {entry.label, f"{entry.job}:{entry.label}"}.isdisjoint(args.profile))
    packages = args.unsloth if isinstance(entry.contender, Unsloth) else entry.checkout
    return Task(
        f"{entry.job} {entry.label}",
        partial(enter, entrant_for(job), job, entry.contender, settings),
        *entry.contender.gigabytes(job),
        packages=(packages.resolve(),) if packages else (),
        caches=args.caches and args.caches.resolve() / f"{entry.job}-{entry.name}{'-other' * bool(entry.checkout)}",
    )


def _append(path: Path, heading: str, text: str | None) -> None:
    if text:
        with path.open("a") as file:
            print(f"== {heading}\n{text}\n", file=file)


def run(args: argparse.Namespace, device: str) -> Iterator[Row]:
    listed = list(_with_twins([entry for group in args.jobs for entry in group], args.against))
    gigabytes = torch.cuda.get_device_properties(0).total_memory / 1e9 - SPARE_GB if device == "cuda" else float("inf")
    turns = Turns(args.processes, args.gigabytes or gigabytes, args.timeout)
    started = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
    with tempfile.TemporaryDirectory(prefix="fp8pass-bench-") as folder:
        shares_gpu = min(args.processes, len(listed)) > 1
        settings = Settings(device, Path(folder), args.rounds, shares_gpu=shares_gpu, first_steps=args.first_steps)
        tasks = {_task(entry, settings, args): entry for entry in listed}
        warm = {task for task in tasks if task.caches and task.caches.exists()}
        for task, row, output in turns.run(list(tasks)):
            entry = tasks[task]
            _append(args.out / "jobs-log.txt", task.name, output + row.get("failure", ""))
            for kind in ("kernel", "host"):
                _append(args.out / f"jobs-{kind}-profile.txt", task.name, row.pop(f"{kind}_profile", None))
            turns.say(f"{task.name}: {tables.summary(row)}")
            names = {"job": entry.job, "contender": entry.label, "baseline": JOBS[entry.job].contenders[0]}
            warmed = task in warm or bool(task.caches and row.get("second_attempt"))
            yield {**names, **row, "warm_caches": warmed, "run": started}


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("jobs", __doc__)
    parser.add_argument(
        "jobs",
        nargs="*",
        type=entries,
        default=[entries(name) for name in JOBS],
        metavar="JOB[:CONTENDER[+KEYWORD=VALUE][@CHECKOUT],...]",
        help=f"keywords go to compile_. Default: all of {', '.join(JOBS)}. Contenders: {', '.join(CONTENDERS)}",
    )
    parser.add_argument("--against", type=checkout, metavar="DIR", help="also run ours from this checkout")
    parser.add_argument("--unsloth", type=Path, metavar="DIR", help="the packages and libraries that only it uses")
    parser.add_argument(
        "--profile",
        action="append",
        default=[],
        metavar="[JOB:]CONTENDER",
        help="write its kernels' and Python functions' times beside the rows; may be repeated",
    )
    parser.add_argument("--caches", type=Path, metavar="DIR", help="keep compile caches here; default: start empty")
    parser.add_argument("--processes", type=int, default=max(1, cores() * 3 // 4), help="how many run at once")
    parser.add_argument("--gigabytes", type=float, help="the GPU memory to share out; default: the card's")
    parser.add_argument("--rounds", type=int, help="default: 3, or 2 for trainers and generation")
    parser.add_argument("--first-steps", type=int, default=20, help="that our trainers take before they are timed")
    parser.add_argument("--timeout", type=float, default=240, help="silent seconds after which a process is hung")
    args = parser.parse_args(argv)
    return record("jobs", args, run(args, choose_device(parser, args.tiny)), tables.terminal, mode="a")


if __name__ == "__main__":
    sys.exit(main())
