"""Perplexity under `float8` and under torchao's row-wise FP8, on enough text to tell a difference from noise."""

import argparse
import sys
from collections.abc import Sequence

import torch

from bench import perplexity
from bench.harness.command import record
from bench.harness.rows import Row, add_arguments
from bench.harness.tables import Table, listing


def table(rows: Sequence[Row]) -> Table:
    columns = {
        "Model": "{model}",
        "Contender": "{contender}",
        "Tokens": "{tokens}",
        "Perplexity": "{perplexity:.3f}",
        "Against torchao": "{gap:+.2%} ± {gap_error:.2%}",
        "KL": "{kl:.4f}",
    }
    return listing(rows, columns, labels=2)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.parity", description=__doc__)
    add_arguments(parser)
    parser.add_argument("--models", nargs="+", default=perplexity.MODELS, help="Hugging Face names or folders")
    parser.add_argument("--windows", type=int, default=100, help=f"of {perplexity.LENGTH} tokens")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    rows = perplexity.run(args.models, ["float8", perplexity.PEER], args.windows, args.device)
    return record("parity", args, rows, table)


if __name__ == "__main__":
    sys.exit(main())
