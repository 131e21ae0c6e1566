import pytest

from bench.harness.rows import RESULTS, ROOT, environment, read_rows, write_rows
from bench.jobs.definitions import JOBS

publish = pytest.importorskip("bench.publish", reason="needs matplotlib")

CONVERGENCE = [
    {"run": name, "seed": 0, "parameters": 1e6, "held_out_loss": 2.0, "curve": [[10, 3.0], [20, 2.0]]}
    for name in ("bf16", "fp8pass")
]


def marked(name):
    return f"<!-- table:{name} -->\nstale\n<!-- /table -->\n"


def test_publishing_fills_the_marked_tables_and_is_repeatable(tmp_path):
    recipes = [
        {"contender": "clear", "speedup": 2.0, "spread": 0.2},
        {"contender": "hidden", "speedup": 0.92, "spread": 0.18},
        {"contender": "broken", "failure": "Traceback"},
    ]
    for name, rows in {"inference": recipes, "convergence": CONVERGENCE}.items():
        write_rows(tmp_path / f"{name}.jsonl", [{**row, **environment()} for row in rows])
    readme = tmp_path / "README.md"
    readme.write_text(f"Before\n{marked('inference')}Between\n{marked('head')}After\n")

    def run():
        assert publish.main(["--results", str(tmp_path), "--root", str(tmp_path)]) == 0
        return [path.read_text(encoding="utf-8") for path in (readme, tmp_path / publish.LOSS_PLOT)]

    text, loss = first = run()
    assert "| clear | - | - | 20.0% | 2.00x | - |" in text and "| broken | failed |" in text and "hidden" not in text
    assert text.startswith("Before\n") and text.endswith(f"\nBetween\n{marked('head')}After\n")
    assert "held-out 2.0000" in loss
    assert run() == first


def test_the_recipe_table_joins_accuracy_and_speed(tmp_path):
    results = {
        "perplexity": [{"model": "a/lm", "contender": "int8", "bytes_per_weight": 1, "perplexity": 9.5, "kl": 0.25}],
        "inference": [{"workload": "llama-8b-mlp", "contender": "int8", "tokens": n, "speedup": 4 / n} for n in (1, 8)],
    }
    for name, rows in results.items():
        write_rows(tmp_path / f"{name}.jsonl", rows)
    (tmp_path / "README.md").write_text(marked("perplexity"))
    publish.main(["--results", str(tmp_path), "--root", str(tmp_path)])
    assert "| int8 | 1.000 | 4.00x | 0.50x | 9.50 | 0.2500 |" in (tmp_path / "README.md").read_text(encoding="utf-8")


def job_row(job, contender, ms, run, spread=0.01):
    measured = {"step_ms": ms, "spread": spread, "peak_bytes": ms * 1e8, "run": run, **environment(), "commit": run}
    return {"job": job, "contender": contender, "baseline": JOBS[job].contenders[0], **measured}


def test_the_headline_leads_with_trainers_and_shows_each_jobs_latest_clear_comparison():
    rows = [
        *(job_row("sft-1b", name, ms, "a") for name, ms in [("tuned-bf16", 120), ("fp8pass", 100)]),
        *(job_row("sft-1b", name, ms, "b") for name, ms in [("tuned-bf16", 150), ("fp8pass", 100)]),
        job_row("sft-1b", "fp8pass+when=always", 10, "b"),
        job_row("sft-1b", "fp8pass", 10, "c"),  # Its run has no baseline.
        job_row("sft-1b", "tuned-bf16", 110, "d", spread=0.2),
        job_row("sft-1b", "fp8pass", 100, "d"),
        *(job_row("trl-1b", name, ms, "e") for name, ms in [("unsloth", 200), ("fp8pass", 100)]),
    ]
    *_, first, second, _, caption, _, _ = publish.fill_tables(marked("headline"), {"jobs": rows}).splitlines()
    assert first == "| All weights of Llama-3.2-1B in TRL | `compile_` | Unsloth | **2.00x** | 0.50x |"
    assert second == "| All weights of Llama-3.2-1B | `compile_` | tuned bf16 | **1.50x** | 0.67x |"
    assert caption.endswith("commits e, b</sub>")
    assert "when=always" not in publish.fill_tables(marked("training_jobs"), {"jobs": rows})


@pytest.mark.parametrize("page", publish.pages(ROOT), ids=lambda page: str(page.relative_to(ROOT)))
def test_the_committed_tables_are_those_of_the_committed_rows(page):
    text = page.read_text(encoding="utf-8")
    assert publish.fill_tables(text, publish.read_results(RESULTS)) == text, "run python -m bench.publish"


def test_an_unknown_table_is_an_error():
    with pytest.raises(ValueError, match="unknown table 'modles'"):
        publish.fill_tables(marked("modles"), {})


def test_a_row_is_on_disk_before_the_next_is_measured(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"stale": true}\n')

    def rows():
        yield {"first": 1}
        yield {"seen": read_rows(path)}

    assert write_rows(path, rows())[1] == {"seen": [{"first": 1}]}
