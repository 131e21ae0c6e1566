import pytest

from bench.harness.rows import environment, read_rows, write_rows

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
