"""Real commands, which import nothing heavy."""

import os
from pathlib import Path

import pytest

from bench import together

TICKER = """
import pathlib, time
while not pathlib.Path("done").exists():
    with open("ticks", "a") as file:
        file.write(".")
    time.sleep(0.01)
print("ticker ended")
"""
TIMER = """
import os, pathlib, sys, time
from bench.harness import sharing
ticks = pathlib.Path("ticks")
while not ticks.exists():
    time.sleep(0.01)
with sharing.alone():
    time.sleep(0.1)
    before = ticks.read_text()
    time.sleep(0.2)
    print("ticks while alone:", len(ticks.read_text()) - len(before))
    pathlib.Path("done").touch()
    if "die" in sys.argv:
        os._exit(3)
"""


@pytest.mark.parametrize(("timer", "status"), [("timer", 0), ("timer die", 1)])
def test_the_others_pause_for_a_timing_and_go_on_afterwards(tmp_path, monkeypatch, capsys, timer, status):
    (tmp_path / "ticker.py").write_text(TICKER)
    (tmp_path / "timer.py").write_text(TIMER)
    monkeypatch.setenv("PYTHONPATH", str(Path(together.__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    assert together.main(["ticker", timer]) == status
    output = capsys.readouterr().out
    assert "ticks while alone: 0" in output and "ticker ended" in output
    assert ("failed: timer die" in output) == bool(status)
