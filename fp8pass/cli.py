"""The `fp8pass` command."""

import argparse
import sys
from collections.abc import Sequence

from rich.console import Console

from fp8pass import __version__
from fp8pass.demo.comparison import compare, summarise
from fp8pass.demo.machine import DemoError, plan_for


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above zero, got {text!r}")
    return int(text)


def _demo(args: argparse.Namespace) -> None:
    plan, console = plan_for(args.device), Console(highlight=False)
    summarise(compare(plan, console, args.steps), plan, console)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fp8pass", description="FP8 training as a torch.compile backend.")
    parser.add_argument("--version", action="version", version=f"fp8pass {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    summary = "train a small Llama in bf16 and in FP8, and compare loss and speed"
    demo = commands.add_parser("demo", help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    demo.add_argument("--device", choices=["cuda", "cpu"], help="default: a GPU with FP8 if there is one")
    demo.add_argument("--steps", type=_count, help="training steps; default: as many as suit the machine")
    demo.set_defaults(run=_demo)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if "run" not in args:
        parser.print_help()
        return 0
    try:
        args.run(args)
    except (DemoError, FileNotFoundError) as error:
        print(f"fp8pass: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
