"""The rows of `bench.jobs` as tables."""

from collections.abc import Sequence

from bench.harness.rows import Row, succeeded
from bench.harness.tables import MISSING, Table, cell, listing
from bench.harness.timing import is_clear
from bench.jobs.contenders import CONTENDERS
from bench.jobs.definitions import JOBS
from bench.jobs.kinds import Finetuning, Generation, Job, Training

SETTLED_STEPS = 20  # the cost of new lengths is shown only after this many steps
MOST_HEADLINES = 8
HEADLINES = (
    ("trl-lora-8b", "fp8pass-float8"),
    ("trl-lora-8b", "fp8pass-float8-budget"),
    ("trl-small-8b", "fp8pass-float8"),
    ("trl-qlora-8b", "fp8pass-int4_wo"),
    ("trl-1b", "fp8pass"),
    ("grpo-1b", "fp8pass"),
    ("generate-4b", "fp8pass-float8"),
    ("pretrain-1b", "fp8pass"),
    ("sft-1b", "fp8pass"),
    ("prefill-8b", "fp8pass-attention"),
    ("lora-8b", "fp8pass-float8"),
    ("mistral-7b", "fp8pass"),
    ("wan", "fp8pass-attention"),
    ("flux", "fp8pass-float8"),
)
MEASURES = {
    "Step ms": "{step_ms:.1f}",
    "Spread": "{spread:.1%}",
    "Speed-up": "{speedup:.2f}x",
    "New lengths": "{new_lengths:+.1%}",
    "Tokens a second": "{tokens_per_second:,.0f}",
    "TFLOP/s": "{tflops:.0f}",
    "Host ms": "{host_ms:.0f}",
    "Kernels ms": "{kernel_ms:.1f}",
    "GPU busy": "{busy:.0%}",
    "Peak GB": "{peak_gb:.1f}",
    "First step s": "{first_step_s:.0f}",
    "Graphs": "{graphs}",
    "FP8 layers": "{converted}/{linears}",
    "Padding skipped": "{padding_skipped:.0%}",
    "First loss": "{first_loss:.3f}",
    "Gradient norm": "{grad_norm:.3g}",
    "Last loss": "{last_loss:.3f}",
    "Error": "{error:.3f}",
}


def summary(row: Row) -> str:
    """One line for the terminal, as soon as a contender has ended."""
    shown = ("Step ms", "GPU busy", "Peak GB", "First step s", "Last loss", "Error")
    found = [f"{name} {text}" for name in shown if (text := cell(_measured(row), MEASURES[name])) != MISSING]
    return ", ".join(found + [f"FAILED: {line[:300]}" for line in row.get("failure", "").strip().splitlines()[-1:]])


def _measured(row: Row) -> Row:
    return {name: value for name, value in row.items() if name != "failure"}


def compared(rows: Sequence[Row]) -> list[Row]:
    """Adds to each row what follows from it, and how it compares with its job's baseline in the same run."""
    timed = [row for row in rows if "step_ms" in row]
    baselines = {(row["job"], row["run"]): row for row in timed if row["contender"] == row["baseline"]}
    return [row | _derived(row, baselines.get((row["job"], row["run"]))) if row in timed else row for row in rows]


def _derived(row: Row, baseline: Row | None) -> Row:
    job, found = JOBS[row["job"]], {}
    if row.get("first_steps", 0) >= SETTLED_STEPS:
        found["new_lengths"] = row["new_lengths_ms"] / row["step_ms"] - 1
    if tokens := job.sizes[0][0] * job.new_tokens if isinstance(job, Generation) else row.get("tokens"):
        found["tokens_per_second"] = tokens / row["step_ms"] * 1e3
    if isinstance(job, Training) and job.flops:
        found |= {"tokens_per_second": job.tokens / row["step_ms"] * 1e3, "tflops": job.flops / row["step_ms"] / 1e9}
    if baseline is not None and len(job.contenders) > 1:
        found["speedup"] = baseline["step_ms"] / row["step_ms"]
        found["memory"] = row.get("peak_bytes") and row["peak_bytes"] / baseline["peak_bytes"]
        found["clear"] = is_clear(found["speedup"], row["spread"], baseline["spread"])
    return found


def published(rows: Sequence[Row]) -> list[Row]:
    """The latest comparison of each contender with its job's baseline, and that baseline's own row.

    A row is left out if its spread or the baseline's could hide the difference, or if it had extra keywords or
    another checkout. A job with one contender shows its latest row.
    """
    latest = {}
    ordered = sorted(compared(succeeded(rows)), key=lambda row: row["run"])
    for row in ordered:
        if row.get("clear") and row["contender"] in CONTENDERS and row["contender"] != row["baseline"]:
            latest[row["job"], row["contender"]] = row
    alone = {row["job"]: row for row in ordered if (row["contender"],) == JOBS[row["job"]].contenders}
    runs = {(row["job"], row["run"]) for row in latest.values()}
    baselines = [row for row in ordered if (row["job"], row["run"]) in runs and row["contender"] == row["baseline"]]
    jobs, names = list(JOBS), list(CONTENDERS)
    kept = [*baselines, *latest.values(), *alone.values()]
    return [
        row | {"title": JOBS[row["job"]].title, "call": CONTENDERS[row["contender"]].title}
        for row in sorted(kept, key=lambda row: (jobs.index(row["job"]), row["run"], names.index(row["contender"])))
    ]


def _measures(rows: Sequence[Row], labels: dict[str, str]) -> Table:
    """Leaves out the columns for which no row has a value."""
    used = {name: text for name, text in MEASURES.items() if any(cell(_measured(row), text) != MISSING for row in rows)}
    return listing(rows, labels | used, len(labels))


def terminal(rows: Sequence[Row]) -> Table:
    ordered = sorted(compared(rows), key=lambda row: (list(JOBS).index(row["job"]), row["contender"]))
    return _measures(ordered, {"Job": "{job}", "Contender": "{contender}"})


def _kind(job: Job) -> str:
    return "trainer" if isinstance(job, Finetuning) else "training" if job.trains else "inference"


def full(kind: str, rows: Sequence[Row]) -> Table:
    """Every published row of the jobs of one kind: "trainer", "training" or "inference"."""
    shown = [row for row in published(rows) if _kind(JOBS[row["job"]]) == kind]
    return _measures(shown, {"Job": "{title}", "Contender": "{call}"})


def names(rows: Sequence[Row]) -> Table:
    """Each job's name on the command line, and what it runs."""
    return Table(["Name", "Job", "A step"], [[f"`{name}`", job.title, job.step] for name, job in JOBS.items()], 3)


def headline(rows: Sequence[Row]) -> Table:
    """The first few of HEADLINES that have been measured, in plain words."""
    found = {(row["job"], row["contender"]): row for row in published(rows)}
    shown = [found[key] for key in HEADLINES if key in found][:MOST_HEADLINES]
    columns = {
        "Job": "{title}",
        "With": "{call}",
        "Against": "{against}",
        "Speed-up": "**{speedup:.2f}x**",
        "Peak memory": "{memory:.2f}x",
    }
    return listing([row | {"against": CONTENDERS[row["baseline"]].title} for row in shown], columns, labels=3)
