"""Times whole steps of full-size models in fp8pass and its peers, against the best that plain PyTorch gives."""

import argparse
import datetime
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from bench.harness.command import choose_device, make_parser, record
from bench.harness.rows import Row, installed_version
from bench.harness.tables import profile
from bench.harness.workers import cores
from bench.jobs import tables
from bench.jobs.contenders import CONTENDERS
from bench.jobs.definitions import JOBS
from bench.jobs.entrant import Entrant
from bench.jobs.turns import Key, Turns

LIBRARIES = ("transformers", "peft", "diffusers", "torchao", "liger_kernel")


def entries(text: str) -> list[Key]:
    """Reads "job" or "job:contender,contender". The job's baseline always runs."""
    name, _, listed = text.partition(":")
    if name not in JOBS:
        raise argparse.ArgumentTypeError(f"unknown job {name!r}; choose from {', '.join(JOBS)}")
    contenders = listed.split(",") if listed else JOBS[name].contenders
    for contender in contenders:
        if contender not in CONTENDERS:
            raise argparse.ArgumentTypeError(f"unknown contender {contender!r}; choose from {', '.join(CONTENDERS)}")
    return [(name, contender) for contender in (JOBS[name].contenders[0], *contenders)]


def run(args: argparse.Namespace, device: str) -> Iterator[Row]:
    jobs = {name: job.tiny() if args.tiny else job for name, job in JOBS.items()}
    entrants: dict[Key, Callable[[], object]] = {
        (name, contender): partial(Entrant, jobs[name], CONTENDERS[contender], device)
        for keys in args.jobs
        for name, contender in keys
    }
    common: Row = {library: installed_version(library) for library in LIBRARIES}
    common["run"] = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
    profiles = args.out / "jobs-profile.txt"
    if args.profile:
        profiles.write_text("")
    turns = Turns(args.processes, args.rounds, args.timeout, args.profile, args.cached)
    for (name, contender), row, kernels in turns.measure(entrants):
        print(f"{name} {contender}: {'failed' if 'failure' in row else format(row['step_ms'], '.1f') + ' ms'}")
        if kernels:
            with profiles.open("a") as file:
                print(f"== {name} {contender}\n{profile(kernels).plain()}\n", file=file)
        yield {"job": name, "contender": contender, "baseline": jobs[name].contenders[0], **row, **common}


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("jobs", __doc__)
    parser.add_argument(
        "jobs",
        nargs="*",
        type=entries,
        default=[entries(name) for name in JOBS],
        metavar="JOB[:CONTENDER,...]",
        help=f"default: all of {', '.join(JOBS)}. Contenders: {', '.join(CONTENDERS)}",
    )
    parser.add_argument("--processes", type=int, default=min(8, cores()), help="how many compile at once")
    parser.add_argument(
        "--cached",
        nargs="+",
        choices=JOBS,
        default=(),
        metavar="JOB",
        help="let these use Inductor's usual caches; they then report no time to the first step",
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="also write every kernel's time to jobs-profile.txt")
    parser.set_defaults(timeout=900)
    args = parser.parse_args(argv)
    return record("jobs", args, run(args, choose_device(parser, args.tiny)), tables.full)


if __name__ == "__main__":
    sys.exit(main())
