"""Runs checks.py: with two CPU ranks under torchrun, with four for two dimensions, and with one rank on the GPU."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.distributed import checks

ROOT = Path(__file__).parents[2]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
ON_NCCL = ["ddp", "ddp_with_accumulation", "fsdp", "fsdp_with_accumulation", "fsdp_with_fp8_all_gather"]
ON_NCCL += ["tensor_parallel", "two_dimensions"]


def torchrun(ranks):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    return [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_every_check_passes_on_every_cpu_rank(ranks, tmp_path):
    """One test for a launch, so that parallel test workers do not each repeat it."""
    command = [
        sys.executable,
        *(torchrun(ranks) if ranks == 2 else ()),
        "-m",
        "tests.distributed.checks",
        tmp_path,
        str(ranks),
    ]
    settings = {**os.environ, **LOOPBACK, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=settings, cwd=ROOT, capture_output=True, text=True, timeout=900)
    outcomes = [json.loads(path.read_text()) for path in tmp_path.glob("rank*.json")]
    failures = [f"{name}: {text}" for outcome in outcomes for name, text in outcome.items() if text != "passed"]
    assert not failures, failures[0]
    assert done.returncode == 0, done.stderr[-4000:]
    assert [list(outcome) for outcome in outcomes] == [[check.__name__ for check in checks.CHECKS[ranks]]] * ranks


@pytest.fixture
def one_rank(device, monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    dist.init_process_group("nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield device
    dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("name", ON_NCCL)
def test_one_rank_on_nccl(one_rank, name, tmp_path):
    checks.run(getattr(checks, name), one_rank, tmp_path)


@pytest.mark.parametrize("device", ["cpu"])
def test_one_rank_gathers_new_scales_with_new_weights(one_rank, tmp_path):
    checks.run(checks.checkpoints_resume_with_and_without_us, one_rank, tmp_path)
