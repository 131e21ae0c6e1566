import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.pytorch_utils import Conv1D

import fp8pass
from tests.frozen import ranks

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def test_every_check_passes_on_two_ranks(tmp_path):
    options = {
        "env": {**os.environ, **LOOPBACK, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        "cwd": Path(__file__).parents[2],
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
    }
    processes = [subprocess.Popen([sys.executable, "-m", ranks.__name__, tmp_path, rank], **options) for rank in "01"]
    outputs = [process.communicate(timeout=300)[0] for process in processes]
    passed = [output.count("passed ") for output in outputs]
    assert passed == [len(ranks.CHECKS)] * 2, "\n".join(output[-3000:] for output in outputs)


@pytest.fixture
def one_rank(device, monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    dist.init_process_group("nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield device
    dist.destroy_process_group()


@pytest.mark.parametrize("check", ranks.CHECKS)
def test_one_rank(one_rank, check, tmp_path):
    check(one_rank, tmp_path)


@pytest.mark.parametrize("device", ["cpu"])
def test_fsdp_names_a_weight_that_it_would_split_by_inputs(one_rank):
    fp8pass.quantize_(model := nn.Sequential(Conv1D(32, 32)), filter="")
    with pytest.raises(ValueError, match="frozen by fp8pass can only be sharded by its outputs"):
        fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
