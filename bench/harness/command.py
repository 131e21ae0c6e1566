"""What the commands have in common: their options, and how they record their rows."""

import argparse
from collections.abc import Callable, Iterable

import torch

from bench.harness.rows import Row, add_arguments, environment, succeeded, write_rows
from bench.harness.tables import Table

FAILURE_CHARACTERS = 1500  # of a traceback's end are printed; its row holds all of it


def make_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m bench.{name}", description=description)
    add_arguments(parser)
    parser.add_argument("--tiny", action="store_true", help="toy sizes, to check the command; needs no GPU")
    return parser


def choose_device(parser: argparse.ArgumentParser, tiny: bool) -> str:
    if torch.cuda.is_available():
        return "cuda"
    if not tiny:
        parser.error("no GPU found; pass --tiny to check the command on a CPU")
    return "cpu"


def record(
    name: str, args: argparse.Namespace, rows: Iterable[Row], table: Callable[[list[Row]], Table], mode: str = "w"
) -> int:
    """Writes the rows as they come, prints the failures and then the table, and returns the exit status."""
    common = environment(args.commit)
    written = write_rows(args.out / f"{name}.jsonl", ({**row, **common} for row in rows), mode)
    for row in written:
        if "failure" in row:
            print(row["failure"][-FAILURE_CHARACTERS:])
    print(table(written).plain())
    return 0 if succeeded(written) == written else 1
