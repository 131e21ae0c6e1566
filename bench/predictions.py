"""Compares the speed-ups and saved memory that `explain` predicts with the measured ones. Needs no GPU."""

import argparse
import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from bench.harness import tables
from bench.harness.rows import RESULTS, Row, read_rows, succeeded, write_rows
from bench.inference import DECODING
from bench.jobs import layers
from bench.jobs.models import creating_on
from fp8pass import Report, explain
from fp8pass.recipes import FROZEN

TOLERANCE = 0.1
SOURCES = ("models", "models-h100", "inference", "inference-h100")
BLOCKS = {"llama-8b": layers.LLAMA_8B, "llama-1b": layers.LLAMA_1B, "gpt2": layers.GPT2}
OPTIONS: dict[str, Row] = {  # of each contender in the rows of bare blocks
    "fp8pass": {},
    "fp8pass-rowwise": {"recipe": "rowwise"},
    "fp8pass-activations": {"activations": "fp8"},
    "fp8pass-blockwise": {"recipe": "blockwise", "when": "always"},
    "fp8pass-int8_training": {"recipe": "int8_training", "when": "always"},
}
RECORDED: tuple[str, ...] = ("workload", "contender", "tokens", "speedup", "predicted_speedup", "miss")
RECORDED += ("gpu", "commit", "date", "torch", "triton")  # of the measurement
COLUMNS = {
    "Workload": "{workload}",
    "Contender": "{contender}",
    "GPU": "{gpu}",
    "Tokens": "{tokens}",
    "Measured": "{speedup:.3f}",
    "Predicted": "{predicted_speedup:.3f}",
    "Off by": "{miss:+.1%}",
    "Step ms": "{step_ms:.3f}",
    "Predicted ms": "{predicted_ms:.3f}",
    "Saved GB": "{saved_gb:.2f}",
    "Predicted GB": "{predicted_saved_gb:.2f}",
    "Converted": "{converted}",
    "Predicted layers": "{predicted_converted}",
}


def _seconds(row: Row, report: Report) -> tuple[float, float]:
    totals = report.totals
    if totals is None or totals.seconds_before is None or totals.seconds_after is None:
        raise RuntimeError(f"no prediction for {row['workload']}: {' '.join(report.notes)}")
    return totals.seconds_before, totals.seconds_after


def predict(row: Row, options: Row) -> Row:
    """Predicts a row of bare blocks for its own card, on the meta device."""
    blocks = BLOCKS[row["workload"]]
    hidden = blocks.batch(blocks.size, "meta")["x"].requires_grad_()
    report = explain(blocks.build("meta"), hidden, filter="blocks", backward=True, gpu=row["gpu"], **options)
    before, after = _seconds(row, report)
    speedup = before / after
    return {
        "predicted_speedup": speedup,
        "miss": speedup / row["speedup"] - 1,
        "predicted_ms": after * 1e3,
        "predicted_saved_bytes": report.totals and report.totals.saved_bytes_after,
        "predicted_converted": len(report.converted),
    }


def predict_frozen(row: Row) -> Row:
    """Predicts a row of bench.inference."""
    shape = layers.LLAMA_8B.shape
    with creating_on("meta"):
        model, x = layers.Mlp(shape), torch.empty(1, row["tokens"], shape.width)
    options = {"recipe": row["contender"], "gpu": row["gpu"], "cuda_graphs": row["tokens"] <= DECODING}
    before, after = _seconds(row, explain(model.eval(), x, filter="", **options))
    miss = before / after / row["speedup"] - 1
    return {"predicted_speedup": before / after, "miss": miss, "predicted_ms": after * 1e3, "step_ms": row["ms"]}


def compare(rows: Sequence[Row]) -> Iterator[Row]:
    """Every measurement of fp8pass whose options `explain` takes too."""
    for row in succeeded(rows):
        if row["contender"] in OPTIONS and row.get("speedup"):
            yield row | predict(row, OPTIONS[row["contender"]])
        elif row["contender"] in FROZEN and row.get("speedup"):
            yield row | predict_frozen(row)


def summary(rows: Sequence[Row]) -> tables.Table:
    """A line per workload and card, with its worst prediction."""
    lines = []
    for _, found in itertools.groupby(rows, lambda row: (row["workload"], row["gpu"])):
        group = list(found)
        worst = max(group, key=lambda row: abs(row["miss"]))
        case = worst["contender"] + (f", {worst['tokens']} tokens" if "tokens" in worst else "")
        within = sum(abs(row["miss"]) <= TOLERANCE for row in group)
        lines.append(worst | {"case": case, "within": f"{within} of {len(group)}"})
    columns = {"Workload": "{workload}", "GPU": "{gpu}", "Worst case": "{case}"}
    columns |= {title: COLUMNS[title] for title in ("Measured", "Predicted", "Off by")}
    return tables.listing(lines, columns | {f"Within {TOLERANCE:.0%}": "{within}"}, labels=3)


def blocks_table(rows: Sequence[Row]) -> tables.Table:
    """The measurements of bare blocks with which the predictions are compared."""
    columns = {
        "Blocks": "{workload}",
        "Contender": "{contender}",
        "Step ms": "{step_ms:.2f}",
        "Spread": "{spread:.1%}",
        "Speed-up": "{speedup:.2f}x",
        "Saved GB": "{saved_gb:.2f}",
        "Output error": "{output_error:.4f}",
        "dX error": "{input_grad_error:.4f}",
        "dW error": "{weight_grad_error:.4f}",
    }
    return tables.listing(rows, columns, labels=2)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.predictions", description=__doc__)
    parser.add_argument("--rows", type=Path, help="default: those in bench/results, and write predictions.jsonl")
    args = parser.parse_args(argv)
    files = [args.rows] if args.rows else [RESULTS / f"{name}.jsonl" for name in SOURCES]
    for file in files:
        if not file.is_file():
            parser.error(f"there is no file {file}; write one with python -m bench.inference")
    rows = [row for file in files for row in compare(read_rows(file))]
    if not rows:
        parser.error(f"{files[0]} has no measurement of fp8pass; write some with python -m bench.inference")
    if not args.rows:
        write_rows(RESULTS / "predictions.jsonl", ({key: row[key] for key in RECORDED if key in row} for row in rows))
    print(tables.listing(rows, COLUMNS, labels=3).plain())
    within = sum(abs(row["miss"]) <= TOLERANCE for row in rows)
    print(f"{within} of {len(rows)} predicted speed-ups are within {TOLERANCE:.0%} of the measured ones")
    return 0 if within == len(rows) else 1


if __name__ == "__main__":
    sys.exit(main())
