"""The rows of `bench.jobs` as tables."""

from collections.abc import Sequence

from bench.harness.rows import Row, succeeded
from bench.harness.tables import Table, listing
from bench.jobs.contenders import CONTENDERS
from bench.jobs.definitions import JOBS

# The contenders that the summaries show, as a user would name them.
CALLS = {
    "fp8pass": "`compile_`",
    "fp8pass-no-logits": "`return_logits=False`",
    "fp8pass-float8": "`compile_` on `float8`",
    "fp8pass-attention": '`compile_` on `float8`, `attention="fp8"`',
    **{recipe: f"`{recipe}`" for recipe in ("float8", "int8", "int4_wo")},
}


def compared(rows: Sequence[Row]) -> list[Row]:
    """Sorts the rows, and adds to each how it compares with its job's baseline in the same run."""
    baselines = {(row["job"], row["run"]): row for row in succeeded(rows) if row["contender"] == row["baseline"]}
    jobs, contenders = list(JOBS), list(CONTENDERS)
    ordered = sorted(rows, key=lambda row: (jobs.index(row["job"]), row["run"], contenders.index(row["contender"])))
    return [{**row, **_ratios(row, baselines.get((row["job"], row["run"])))} for row in ordered]


def _ratios(row: Row, baseline: Row | None) -> Row:
    if baseline is None or "failure" in row:
        return {}
    flops = zip(row["plain_matmul_flops"], baseline["plain_matmul_flops"], strict=True)
    shares = [f"{max(0, 1 - left / whole):.0%}" for left, whole in flops]
    return {
        "speedup": baseline["step_ms"] / row["step_ms"],
        "memory": row["peak_bytes"] and row["peak_bytes"] / baseline["peak_bytes"],
        "fp8_shares": ", ".join(dict.fromkeys(shares)) or None,
    }


def full(rows: Sequence[Row]) -> Table:
    columns = {
        "Job": "{job}",
        "Contender": "{contender}",
        "Step ms": "{step_ms:.1f}",
        "Spread": "{spread:.1%}",
        "Speed-up": "{speedup:.2f}x",
        "Host ms": "{host_ms:.0f}",
        "Peak GB": "{peak_gb:.1f}",
        "First step s": "{first_step_s:.0f}",
        "Matmul work in FP8": "{fp8_shares}",
        "FP8 layers": "{converted}/{linears}",
        "Block graphs": "{block_graphs}",
        "First loss": "{first_loss:.3f}",
        "Last loss": "{last_loss:.3f}",
    }
    return listing(compared(rows), columns, labels=2)


def _ours(rows: Sequence[Row], trains: bool) -> list[Row]:
    """fp8pass's rows, each with the speed-ups of the peers that ran beside it."""
    rows = [row for row in compared(rows) if JOBS[row["job"]].trains == trains]
    lines = []
    for row in rows:
        if row["contender"] in CALLS:
            beside = [other for other in rows if (other["job"], other["run"]) == (row["job"], row["run"])]
            peers = {other["contender"]: other.get("speedup") for other in beside}
            lines.append({**row, **peers, "call": CALLS[row["contender"]]})
    return lines


def training(rows: Sequence[Row]) -> Table:
    """The README's table."""
    columns = {
        "Training job": "`{job}`",
        "fp8pass": "{call}",
        "Speed-up over tuned bf16": "**{speedup:.2f}x**",
        "Peak memory": "{memory:.2f}x",
        "torchao's speed-up": "{torchao-tensorwise:.2f}x",
        "Liger's": "{liger:.2f}x",
    }
    return listing(_ours(rows, trains=True), columns, labels=2)


def inference(rows: Sequence[Row]) -> Table:
    columns = {
        "Inference job": "`{job}`",
        "fp8pass": "{call}",
        "Speed-up over bf16": "{speedup:.2f}x",
        "Peak memory": "{memory:.2f}x",
    }
    return listing(_ours(rows, trains=False), columns, labels=2)
