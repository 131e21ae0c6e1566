"""The `fp8pass` command. A command's own module is imported only when it runs."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence

from fp8pass.cli.arguments import make_parser

# What a user can cause or cure. Any other exception is a bug, and keeps its traceback.
_EXPECTED = (OSError, ValueError, RuntimeError, ImportError, MemoryError)


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        return 0
    try:
        importlib.import_module(f"fp8pass.cli.{args.command}").run(args)
    except _EXPECTED as error:
        if args.traceback:
            raise
        print(f"fp8pass: {' '.join(str(error).split()) or type(error).__name__}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
