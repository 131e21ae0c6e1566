"""bench.loading at toy size."""

import pytest

from bench import loading
from bench.harness.rows import read_rows


@pytest.mark.slow
def test_all_the_ways_agree_and_leave_no_files(tmp_path, capsys):
    pytest.importorskip("diffusers")
    assert loading.main(["--tiny", "--out", str(tmp_path), "--scratch", str(tmp_path)]) == 0
    rows = read_rows(tmp_path / "loading.jsonl")
    assert [row["converted"] for row in rows] == [21] * 5 and len(list(tmp_path.iterdir())) == 1
    assert all(row["quantized_bytes"] < 0.7 * row["bf16_bytes"] for row in rows)
    assert "load_ from quantized" in capsys.readouterr().out
