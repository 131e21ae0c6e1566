"""Compares the speed-ups and saved memory that `explain` predicts with the rows of bench.models. Needs no GPU."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from bench import tables
from bench.contenders import CONTENDERS, Fp8pass
from bench.rows import RESULTS, Row, read_rows, succeeded
from bench.workloads import WORKLOADS, TrainingTask, creating_on
from fp8pass import explain
from fp8pass.demo.llama import Shape
from fp8pass.diagnosis.cards import named_gpu

TOLERANCE = 0.1
OPTIONS = {"recipe", "when", "activations"}
ADAMW_ACCESSES = 7  # a fused step reads the weight, its gradient and two moments, and writes all but the gradient
COLUMNS = {
    "Workload": "{workload}",
    "Contender": "{contender}",
    "GPU": "{gpu}",
    "Measured": "{speedup:.3f}",
    "Predicted": "{predicted_speedup:.3f}",
    "Off by": "{miss:+.1%}",
    "Step ms": "{step_ms:.1f}",
    "Predicted ms": "{predicted_ms:.1f}",
    "Saved GB": "{saved_gb:.2f}",
    "Predicted GB": "{predicted_saved_gb:.2f}",
    "Converted": "{converted}",
    "Predicted layers": "{predicted_converted}",
}


def predict(row: Row, options: Row) -> Row:
    """For the row's own shape and card, on the meta device."""
    workload, shape = WORKLOADS[row["workload"]], Shape(**row["shape"])
    whole_step = workload.task is TrainingTask
    with creating_on("meta"):
        model = workload.architecture(shape)
        tokens = torch.empty(shape.batch, shape.sequence, dtype=torch.long)
        hidden = torch.empty(shape.batch, shape.sequence, shape.width, requires_grad=True)
    optimizer = 0.0
    if whole_step:  # explain stops at the backward
        size = sum(p.nbytes for name, p in model.named_parameters() if name != "head.logits.weight")  # tied
        optimizer = ADAMW_ACCESSES * size / named_gpu(row["gpu"]).card.bandwidth
    inputs = (tokens, tokens) if whole_step else (hidden,)
    report = explain(model, *inputs, filter="blocks", backward=True, gpu=row["gpu"], **options)
    totals = report.totals
    if totals is None or totals.seconds_before is None or totals.seconds_after is None:
        raise RuntimeError(f"no prediction for {row['workload']}: {' '.join(report.notes)}")
    speedup = (totals.seconds_before + optimizer) / (totals.seconds_after + optimizer)
    return {
        "predicted_speedup": speedup,
        "miss": speedup / row["speedup"] - 1,
        "predicted_ms": (totals.seconds_after + optimizer) * 1e3,
        "predicted_saved_bytes": totals.saved_bytes_after,
        "predicted_converted": len(report.converted),
    }


def compare(rows: Sequence[Row]) -> Iterator[Row]:
    """Every measurement of fp8pass whose options `explain` takes too."""
    for row in succeeded(rows):
        contender = CONTENDERS.get(row["contender"])
        if isinstance(contender, Fp8pass) and row.get("speedup") and contender.options.keys() <= OPTIONS:
            yield row | predict(row, contender.options)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.predictions", description=__doc__)
    parser.add_argument(
        "--rows", type=Path, default=RESULTS / "models.jsonl", help="default: bench/results/models.jsonl"
    )
    args = parser.parse_args(argv)
    if not args.rows.is_file():
        parser.error(f"there is no file {args.rows}; write one with python -m bench.models")
    rows = list(compare(read_rows(args.rows)))
    if not rows:
        parser.error(f"{args.rows} has no measurement of fp8pass; write some with python -m bench.models")
    print(tables.listing(rows, COLUMNS, labels=3).plain())
    within = sum(abs(row["miss"]) <= TOLERANCE for row in rows)
    print(f"{within} of {len(rows)} predicted speed-ups are within {TOLERANCE:.0%} of the measured ones")
    return 0 if within == len(rows) else 1


if __name__ == "__main__":
    sys.exit(main())
