from bench import calibration
from bench.harness.rows import read_rows


def test_the_calibration_benchmark_extrapolates_from_its_blocks(tmp_path):
    assert calibration.main(["--tiny", "--out", str(tmp_path)]) == 0
    [row] = read_rows(tmp_path / "calibration.jsonl")
    assert row["blocks"] == 2 and round(row["frozen_gb"] * 1e9) == 32 * 7 * (64 * 64 * 5 // 8 + 2 * 64)
