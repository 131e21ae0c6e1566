"""Runs a function's kernels under compute-sanitizer's memcheck, in a process of their own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SECONDS = 240
OPTIONS = {
    "--tool": "memcheck",
    "--kernel-name": "kns=fp8pass",
    "--target-processes": "application-only",  # Triton starts compilers, which need no checking
    "--launch-timeout": str(SECONDS),  # importing torch can take longer than the default of 10 seconds
}


def assert_no_bad_access(function):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs the CUDA toolkit")
    script = (
        f"import faulthandler; faulthandler.dump_traceback_later({SECONDS}, exit=True); "  # shows where a hang is
        f"import torch; from {function.__module__} import {function.__name__} as launch; "
        "launch(); torch.cuda.synchronize(); print('ran')"
    )
    command = ["compute-sanitizer", *(word for pair in OPTIONS.items() for word in pair), sys.executable, "-c", script]
    exact_allocations = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    streams = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    result = subprocess.run(command, env=exact_allocations, cwd=ROOT, timeout=SECONDS + 20, **streams)
    output = result.stdout[-4000:] + result.stderr[-4000:]
    assert "ran" in result.stdout.split() and "ERROR SUMMARY: 0 errors" in result.stdout, output
