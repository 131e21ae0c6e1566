"""Redraws the plots and rewrites the marked tables in the docs and beside the results, from the measured rows."""

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from bench import (
    attention,
    attention_accuracy,
    compile_time,
    expert_convergence,
    experts,
    finetune,
    head,
    head_accuracy,
    loading,
    parity,
    predictions,
    sharded,
)
from bench.harness import plots, tables
from bench.harness.rows import RESULTS, ROOT, Row, read_rows, succeeded
from bench.jobs import tables as jobs

PAGES = ("README.md", "docs/benchmarks.md", "docs/attention.md", "docs/experts.md", "bench/results/README.md")
MARKED_TABLE = re.compile(r"(<!-- table:(\w+) -->).*?(<!-- /table -->)", re.DOTALL)
# Each table's and plot's source, which is the name of the command that writes the rows, perhaps with a suffix.
TABLES: dict[str, tuple[str, Callable[[list[Row]], tables.Table]]] = {
    "jobs": ("jobs", jobs.training),
    "inference_jobs": ("jobs", jobs.inference),
    "all_jobs": ("jobs", jobs.full),
    "headline": ("models", tables.headline),
    "models": ("models", tables.models),
    "h100": ("models-h100", tables.models),
    "sweep": ("sweep", tables.sweep),
    "sweep_points": ("sweep", tables.sweep_points),
    "convergence": ("convergence", tables.convergence),
    "inference": ("inference", tables.inference),
    "inference_h100": ("inference-h100", tables.inference),
    "float8": ("inference-h100", tables.float8_inference),
    "perplexity": ("perplexity", tables.perplexity),
    "parity": ("parity", parity.table),
    "predictions": ("predictions", predictions.summary),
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
    "kernels": ("kernels", tables.kernels),
    "compile_time": ("compile_time", compile_time.table),
    "matmuls": ("matmuls", tables.matmuls),
}
PLOTS = {
    "docs/img/speedup.svg": ("models", plots.speedup_figure),
    "docs/img/loss.svg": ("convergence", plots.loss_figure),
}


def caption(source: str, rows: Sequence[Row]) -> str:
    """Where the rows come from several cards or commits, it says which workloads come from which."""
    template = "{gpu}, torch {torch}, Triton {triton}, commit {commit}, {date}"
    names: dict[str, dict[str, None]] = {}
    for row in rows:
        name = row.get("job") or row.get("workload") or row.get("engine") or ""
        names.setdefault(tables.cell(row, template), {})[name] = None
    environments = [
        f"{environment} ({', '.join(found)})" if len(names) > 1 and any(found) else environment
        for environment, found in names.items()
    ]
    return f"<sub>`python -m bench.{source.partition('-')[0]}`: {'; '.join(environments)}</sub>"


def fill_tables(text: str, results: dict[str, list[Row]]) -> str:
    """A table that has no results stays as it is."""

    def fill(match: re.Match[str]) -> str:
        opening, name, closing = match.groups()
        if name not in TABLES:
            raise ValueError(f"unknown table {name!r}; choose from {', '.join(TABLES)}")
        source, table = TABLES[name]
        if source not in results:
            return match.group()
        body = table(results[source]).markdown()
        cells = {cell.strip(" `") for cell in body.split("|")}
        shown = [row for row in results[source] if "job" not in row or row["job"] in cells]
        return f"{opening}\n\n{body}\n\n{caption(source, shown)}\n\n{closing}"

    return MARKED_TABLE.sub(fill, text)


def read_results(folder: Path) -> dict[str, list[Row]]:
    results = {path.stem: rows for path in folder.glob("*.jsonl") if succeeded(rows := read_rows(path))}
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
    for name, (source, draw) in PLOTS.items():
        if source in results:
            plots.save(draw(results[source]), args.root / name)
            print(f"wrote {name}")
    for name in PAGES:
        if (page := args.root / name).exists():
            try:
                page.write_text(fill_tables(page.read_text(encoding="utf-8"), results), encoding="utf-8")
            except ValueError as error:
                parser.error(f"{name}: {error}")
            print(f"wrote {name}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
