import re

import pytest

from bench.harness.rows import RESULTS, ROOT, environment, read_rows, write_rows

publish = pytest.importorskip("bench.publish", reason="needs matplotlib")

MODELS = [
    {"workload": "toy", "contender": "bf16", "speedup": 1.0, "saved_bytes": 4e9},
    {"workload": "toy", "contender": "fp8pass", "speedup": 2.0, "saved_bytes": 1e9},
    {"workload": "toy", "contender": "torchao-rowwise", "failure": "Traceback"},
]
CONVERGENCE = [
    {"run": name, "seed": 0, "parameters": 1e6, "held_out_loss": 2.0, "curve": [[10, 3.0], [20, 2.0]]}
    for name in ("bf16", "fp8pass")
]


def marked(name):
    return f"<!-- table:{name} -->\nstale\n<!-- /table -->\n"


def test_publishing_fills_the_marked_tables_and_is_repeatable(tmp_path):
    for name, rows in {"models": MODELS, "convergence": CONVERGENCE}.items():
        write_rows(tmp_path / f"{name}.jsonl", [{**row, **environment()} for row in rows])
    readme = tmp_path / "README.md"
    readme.write_text(f"Before\n{marked('headline')}Between\n{marked('models')}{marked('sweep')}After\n")
    outputs = [readme, tmp_path / "docs/img/speedup.svg", tmp_path / "docs/img/loss.svg"]

    def run():
        assert publish.main(["--results", str(tmp_path), "--root", str(tmp_path)]) == 0
        return [path.read_text(encoding="utf-8") for path in outputs]

    text, speedup, loss = first = run()
    assert "| toy | 2.00x | - | - | - | 0.25x |" in text
    assert "| toy | torchao-rowwise | failed |" in text
    assert text.startswith("Before\n") and "\nBetween\n" in text and text.endswith(f"{marked('sweep')}After\n")
    assert "2.00" in speedup and "held-out 2.0000" in loss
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


def test_the_jobs_table_puts_each_peer_beside_our_row():
    def row(job, contender, ms, commit="abc"):
        measured = {"step_ms": ms, "peak_bytes": ms * 1e8, "plain_matmul_flops": [1]}
        common = {"baseline": "tuned-bf16", "run": commit, **environment(), "commit": commit}
        return {"job": job, "contender": contender, **measured, **common}

    times = {"liger": 160, "fp8pass": 80, "tuned-bf16": 120, "torchao-tensorwise": 100}
    rows = [row("sft-1b", *entry) for entry in times.items()]
    rows += [row("wan", "tuned-bf16", 10, "def"), row("wan", "fp8pass-float8", 8, "def")]
    text = publish.fill_tables(marked("jobs"), {"jobs": rows})
    assert "| `sft-1b` | `compile_` | **1.50x** | 0.67x | 1.20x | 0.75x |\n\n" in text
    assert "commit abc" in text and "commit def" not in text  # wan is not in this table
    text = publish.fill_tables(marked("all_jobs"), {"jobs": rows})
    assert re.search(r"commit abc, \S+ \(sft-1b\); .* commit def, \S+ \(wan\)", text)
    assert "| `wan` | `compile_` on `float8` | 1.25x |" in publish.fill_tables(marked("inference_jobs"), {"jobs": rows})


def test_the_committed_tables_are_those_of_the_committed_rows():
    for name in publish.PAGES:
        text = (ROOT / name).read_text(encoding="utf-8")
        assert publish.fill_tables(text, publish.read_results(RESULTS)) == text, f"run bench.publish: {name} is stale"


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
