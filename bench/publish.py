"""Redraws the plot and rewrites the marked tables in the docs and beside the results, from the measured rows."""

import argparse
import math
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from bench import (
    attention,
    attention_accuracy,
    calibration,
    convergence,
    expert_convergence,
    experts,
    finetune,
    head,
    head_accuracy,
    inference,
    loading,
    parity,
    perplexity,
    predictions,
    qlora,
    sharded,
)
from bench.harness import plots, tables
from bench.harness.rows import RESULTS, ROOT, Row, read_rows, succeeded
from bench.harness.timing import is_clear
from bench.jobs import tables as jobs

MARKED_TABLE = re.compile(r"(<!-- table:(\w+) -->).*?(<!-- /table -->)", re.DOTALL)
# Each table's source, which is the name of the command that wrote its rows, perhaps with a suffix.
TABLES: dict[str, tuple[str, Callable[[list[Row]], tables.Table]]] = {
    "headline": ("jobs", jobs.headline),
    "job_names": ("jobs", jobs.names),
    **{f"{kind}_jobs": ("jobs", partial(jobs.full, kind)) for kind in ("trainer", "training", "inference")},
    "blocks": ("models", predictions.blocks_table),
    "blocks_h100": ("models-h100", predictions.blocks_table),
    "convergence": ("convergence", convergence.table),
    "inference": ("inference", inference.table),
    "inference_h100": ("inference-h100", inference.table),
    "perplexity": ("perplexity", perplexity.table),
    "parity": ("parity", parity.table),
    "predictions": ("predictions", predictions.summary),
    "calibration": ("calibration", calibration.table),
    "loading": ("loading", loading.table),
    "sharded": ("sharded", sharded.table),
    "experts": ("experts", experts.table),
    "expert_convergence": ("expert_convergence", expert_convergence.table),
    "head": ("head", head.table),
    "head_accuracy": ("head_accuracy", head_accuracy.table),
    "attention": ("attention", attention.speed_table),
    "attention_error": ("attention", attention.error_table),
    "attention_accuracy": ("attention_accuracy", attention_accuracy.table),
    "finetune": ("finetune", finetune.table),
    "qlora": ("qlora", qlora.table),
}
LOSS_PLOT = "docs/img/loss.svg"


def pages(root: Path) -> list[Path]:
    return sorted([*root.glob("README.md"), *root.glob("docs/**/*.md"), *root.glob("bench/results/README.md")])


def caption(rows: Sequence[Row]) -> str:
    """Names the card, the versions and the commits that the rows were measured with."""
    commits: dict[str, dict[str, None]] = {}
    for row in rows:
        commits.setdefault(tables.cell(row, "{gpu}, torch {torch}, Triton {triton}"), {})[row.get("commit", "")] = None
    places = [f"{place}, commit{'s' * (len(found) > 1)} {', '.join(found)}" for place, found in commits.items()]
    return f"<sub>{'; '.join(places)}</sub>"


def fill_tables(text: str, results: dict[str, list[Row]]) -> str:
    """A table that has no results stays as it is."""

    def fill(match: re.Match[str]) -> str:
        opening, name, closing = match.groups()
        if name not in TABLES:
            raise ValueError(f"unknown table {name!r}; choose from {', '.join(TABLES)}")
        source, table = TABLES[name]
        if source not in results:
            return match.group()
        made = table(results[source])
        parts = [made.markdown() if made.body else "These have not been measured yet."]
        if made.sources:
            parts.append(caption(made.sources))
        return "\n\n".join([opening, *parts, closing])

    return MARKED_TABLE.sub(fill, text)


def read_results(folder: Path) -> dict[str, list[Row]]:
    """The rows of each file, without those whose spread hides their speed-up."""
    results = {path.stem: rows for path in folder.glob("*.jsonl") if succeeded(rows := read_rows(path))}
    for rows in results.values():
        rows[:] = [row for row in rows if is_clear(row.get("speedup") or math.inf, row.get("spread", 0))]
    for row in results.get("perplexity", ()):  # one table has each recipe's size, speed and accuracy
        timed = [
            r
            for r in results.get("inference", ())
            if (r["workload"], r["contender"]) == ("llama-8b-mlp", row["contender"])
        ]
        row["speedups"] = {r["tokens"]: r.get("speedup") for r in timed}
    return results


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.publish", description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS, metavar="DIR", help="default: bench/results")
    parser.add_argument("--root", type=Path, default=ROOT, metavar="DIR", help="holds README.md, docs/ and bench/")
    args = parser.parse_args(argv)
    results = read_results(args.results)
    for source in sorted({source for source, _ in TABLES.values()} - set(results)):
        print(f"no results from bench.{source}: what shows them stays as it is")
    if "convergence" in results:
        plots.save(plots.loss_figure(results["convergence"]), args.root / LOSS_PLOT)
    for page in pages(args.root):
        text = page.read_text(encoding="utf-8")
        try:
            filled = fill_tables(text, results)
        except ValueError as error:
            parser.error(f"{page}: {error}")
        if filled != text:
            page.write_text(filled, encoding="utf-8")
            print(f"wrote {page}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
