import runpy
import sys

import pytest
import torch

import fp8pass
from fp8pass.cli import main


def test_the_module_prints_its_version(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["fp8pass", "--version"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_module("fp8pass", run_name="__main__")
    assert stop.value.code == 0
    assert capsys.readouterr().out == f"fp8pass {fp8pass.__version__}\n"


def test_no_command_lists_the_commands(capsys):
    assert main([]) == 0
    assert "demo" in capsys.readouterr().out


@pytest.mark.parametrize("steps", ["0", "-3", "many"])
def test_a_bad_step_count_is_refused(steps, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["demo", "--steps", steps])
    assert stop.value.code == 2
    assert f"above zero, got '{steps}'" in capsys.readouterr().err


def test_a_missing_compiler_is_one_line(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert main(["demo", "--device", "cpu"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "C++ compiler" in line and "no-such-compiler" in line


def test_a_missing_gpu_is_one_line(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["demo", "--device", "cuda"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "--device cpu" in line
