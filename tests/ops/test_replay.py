"""The one cache of recorded launches, and the hash that keeps compile caches fresh."""

from pathlib import Path

import pytest
import torch

import fp8pass
from fp8pass._torch import replay
from fp8pass.distributed.quantizing import quantize_each
from fp8pass.kernels.attention import portable
from fp8pass.ops import attention, library
from tests.experts import family, routed_batch
from tests.frozen.test_eager import launches  # noqa: F401


@pytest.fixture
def noted(launches, monkeypatch):  # noqa: F811
    monkeypatch.setattr(replay, "runs_eagerly", lambda x: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: -1)
    return launches


def addresses(noted):
    return {value for _, arguments in noted for value in arguments.values() if type(value) is int}


@torch.no_grad()
def test_experts_attention_and_shards_each_record_once_and_read_each_calls_tensors(noted):
    for _ in range(2):
        noted.clear()
        model, (x, choices, weights) = family("Mixtral"), routed_batch(5)
        fp8pass.quantize_(model, "float8", filter="experts", progress=False)
        result = model.block.experts(x, choices, weights)
        q, out, shard = torch.randn(1, 1, 8, 64), torch.empty(1, 1, 8, 64), torch.randn(8, 32)
        attention._launch(portable.launch, q, q, q, out, 0.1, False)
        ((data, scale),) = quantize_each([shard], [torch.float8_e4m3fn])
        used = (x, choices, model.block.experts.down_proj.codes, result, q, out, shard, data, scale)
        assert {tensor.data_ptr() for tensor in used} <= addresses(noted) and len(replay.PREPARED) == 3


def test_a_misaligned_tensor_is_not_replayed_and_the_cache_is_bounded(noted, monkeypatch):
    assert replay.run(pytest.fail, [torch.ones(9)[1:]]) is None
    monkeypatch.setattr(replay, "_MOST_PREPARED", 2)
    assert [replay.prepared((key,), str, key) for key in range(5)] == list("01234") and len(replay.PREPARED) <= 2


def test_only_files_that_generate_code_are_hashed(monkeypatch):
    package, read = Path(fp8pass.__file__).parent, []
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path.relative_to(package).as_posix()) or b"")
    library.source_hash.__wrapped__()
    assert {"recipes.py", "ops/matmul/plan.py", "kernels/launch.py", "passes/pipeline.py"} <= set(read)
    assert not [name for name in read if name.startswith(("cli/", "demo/", "report/", "checkpoint/", "diagnosis/"))]
