from collections import Counter
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fp8pass
from fp8pass.demo.llama import Shape, Stack
from fp8pass.kernels.codegen.batch import Batch
from fp8pass.kernels.transpose_cast import transpose_cast
from fp8pass.ops.batch import BATCH, decode_calls
from fp8pass.passes.post_grad import batch_launches
from tests.harness import Net, assert_fp8, calls, compile_and_run, results
from tests.kernels.cases import BF16, E4M3
from tests.kernels.test_builds import AheadOfTime

SHAPE = Shape(width=64, ffn=128, heads=4, kv_heads=2, layers=1, batch=2, sequence=24)


def batches(graphs, stage):
    nodes = [node for gm in graphs.modules[stage] for node in calls(gm) if node.target == BATCH]
    return [Counter(op.name().partition("::")[2] for op, _ in decode_calls(*node.args)) for node in nodes]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_blocks_weights_are_cast_together_and_no_bit_changes(graphs, device, monkeypatch, dynamic):
    model, x = Stack(SHAPE).to(device, torch.bfloat16), torch.randn(2, 24, 64, device=device, dtype=torch.bfloat16)
    got, want, _ = compile_and_run(model, x, compile_options={"dynamic": dynamic})
    assert_fp8(got, want)
    # The partitioner moves a common scale into the forward if that saves fewer bytes than the row scales.
    assert batches(graphs, "forward") == [{"quantize_rows": 7}, {"common_scale": 2}]
    scales, weights, *operands = batches(graphs, "backward")
    assert (scales, weights) == ({"common_scale": 2}, {"transpose_cast": 4})
    assert [batch.total() for batch in operands] == [2] * 3  # the fourth X is cast later, in the SwiGLU kernel

    torch.compiler.reset()
    monkeypatch.setattr(batch_launches, "MOST_CALLS", 1)
    apart = compile_and_run(model, x, compile_options={"dynamic": dynamic})[0]
    assert len(batches(graphs, "forward")) == 2
    assert all(torch.equal(got[name], apart[name]) for name in got)


def test_large_weights_are_cast_only_when_they_are_needed(graphs, monkeypatch):
    monkeypatch.setattr(batch_launches, "MOST_EARLY_BYTES", 2500)  # one of these weights, with its scales
    compile_and_run(Net(2), torch.randn(200, 32), filter="blocks")
    assert max(batch.total() for batch in batches(graphs, "forward")) == 2


def test_a_recomputed_forward_is_batched_too(graphs, device):
    model, x = Net(1).to(device), torch.randn(24, 32, device=device)
    backend = fp8pass.fp8_backend("", when="always")
    call = torch.compile(lambda x: checkpoint(model, x, use_reentrant=False), backend=backend)
    assert_fp8(results(model, x, call=call), results(model, x))
    assert any(batch["quantize_rows"] >= 3 for batch in batches(graphs, "backward"))


@pytest.mark.parametrize("capability", [89, 90])
def test_a_batch_compiles_and_keeps_its_wide_accesses(capability):
    batch = Batch(runtime := AheadOfTime(capability))
    for rows in (256, 1024):
        transpose_cast([torch.empty(rows, 512, dtype=BF16)], [torch.empty(rows, 1)], E4M3, batch)
    batch.flush()
    assert list(runtime.cubins) == ["fp8pass_transpose_batch"]
    assert "ld.global.v4" in runtime.compiled.asm["ptx"] and "st.global.v4" in runtime.compiled.asm["ptx"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_launches_a_batch_from_its_wrapper(fake_cuda, dynamic):
    model, x = Stack(SHAPE).bfloat16(), torch.randn(2, 24, 64).bfloat16()
    compile_and_run(model, x, compile_options={"dynamic": dynamic})
    assert fake_cuda.launches("forward")["quantize_plain_batch"] == 1
    assert fake_cuda.launches("backward")["transpose_batch"] == 4 and not fake_cuda.python_calls("backward")


def test_a_batch_is_a_whole_runtime():
    runtime = mock.Mock()
    batch = Batch(runtime)
    assert batch.descriptor("tensor", (8, 8)) is runtime.descriptor.return_value
    for stages in (2, 3):  # launches that differ in their stages are not merged
        batch.launch("kernel", 5, 4, {}, num_stages=stages)
    batch.flush()
    assert runtime.launch.call_args_list == [mock.call("kernel", 5, 4, {}, num_stages=stages) for stages in (2, 3)]
