"""fp8pass demo."""

import argparse

from rich.console import Console

from fp8pass.demo.comparison import compare, summarise
from fp8pass.demo.machine import plan_for


def run(args: argparse.Namespace) -> None:
    plan, console = plan_for(args.device), Console(highlight=False)
    summarise(compare(plan, console, args.steps), plan, console)
