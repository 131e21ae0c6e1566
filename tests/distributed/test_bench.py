import os
from unittest import mock

import pytest
import torch

from bench import experts, sharded
from bench.harness import contenders, rows


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, run the commands themselves")
@pytest.mark.parametrize(("command", "options"), [(experts, []), (sharded, ["--engines", "fsdp2-fp8-gather"])])
def test_the_benchmarks_measure_fp8_against_bf16(graphs, monkeypatch, tmp_path, capsys, command, options):
    compile = torch.compile  # the baseline would take a C++ build

    def uncompiled_baseline(model, backend, **options):
        return model if backend is contenders.inductor else compile(model, backend=backend, **options)

    monkeypatch.setattr(torch, "compile", uncompiled_baseline)
    with mock.patch.dict(os.environ):
        assert command.main(["--tiny", "--out", str(tmp_path), *options]) == 0
    row = rows.read_rows(next(tmp_path.glob("*.jsonl")))[-1]
    assert row["converted"] >= 2 and 0.002 < row["output_error"] < 0.1 and row["speedup"] > 0
    assert "Speed-up" in capsys.readouterr().out
