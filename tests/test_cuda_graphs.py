"""A replayed call gives what a launched one gives, and nothing that it returns is ever overwritten."""

import copy
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8pass
from fp8pass import cuda_graphs
from fp8pass.cuda_graphs import Replayed
from tests.compiling.padding.cases import adapted, checkpointed, padded, step
from tests.harness import Block, Net, assert_close, error, results


@pytest.fixture
def replays(monkeypatch):
    """Counts replays, and takes them to pay at any size."""
    found, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(cuda_graphs, "_HOST_SHARE", 0)
    monkeypatch.setattr(cuda_graphs, "_COPY_BYTES_PER_SECOND", 1e15)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: found.append(1) or replay(graph))
    return found


def generated(args):
    count, x, weight = args
    args.clear()
    y = x @ weight * count
    return [y, weight, x, weight.t()[1:], None, count, y, y.int()]


@pytest.mark.gpu
def test_results_are_fresh_and_follow_the_weights_in_one_small_pool(replays):
    weights = [torch.randn(256, 256, device="cuda") for _ in range(3)]
    function = Replayed(generated, lambda: {weight.data_ptr() for weight in weights}, overwrites_inputs=False)
    kept = []
    for turn in range(5):
        for rows in (512, 128):
            for weight in weights:
                x = torch.randn(rows, 256, device="cuda")
                kept.append((function([2, x, weight]), generated([2, x, weight])))
        weights[0].data.mul_(2)
        if turn == 2:
            weights[1].data = weights[1] + 1
    for got, want in kept:
        assert got[1] is want[1] and got[2] is want[2] and got[4:6] == [None, 2] and got[6] is got[0]
        assert all(torch.equal(got[n], want[n]) for n in (0, 3, 7))
    assert len(replays) >= 18 and 0 < cuda_graphs.pool_bytes(weights[0].device) < 80e6  # cuBLAS's workspace is 34 MB


@pytest.mark.gpu
def test_nothing_is_captured_while_the_gpu_is_busy():
    weight, x = torch.randn(8192, 8192, device="cuda"), torch.randn(8192, 8192, device="cuda")
    function = Replayed(generated, lambda: {weight.data_ptr()}, overwrites_inputs=False)
    for _ in range(12):
        function([1, x, weight])
    assert function.replays == 0


@pytest.mark.gpu
def test_a_first_step_that_waits_for_the_allocator_is_no_reason_to_capture():
    weight, x = torch.randn(8192, 8192, device="cuda"), torch.randn(8192, 8192, device="cuda")
    saved = []

    def first_step_is_slow(args):
        if len(saved) < 4:
            saved.append(torch.empty(1 << 29, dtype=torch.uint8, device="cuda"))
            time.sleep(0.2)
        return generated(args)

    torch.cuda.empty_cache()
    function = Replayed(first_step_is_slow, lambda: {weight.data_ptr()}, overwrites_inputs=False)
    for _ in range(12):
        function([1, x, weight])
        torch.cuda.synchronize()
    assert len(saved) == 4 and function.replays == 0


@pytest.mark.gpu
def test_a_capture_leaves_the_random_numbers_of_a_running_replay_alone(replays):
    def slow_noise(args):
        x, weight = args
        torch.cuda._sleep(50_000_000)  # the next capture begins meanwhile
        return [torch.rand_like(x) * weight]

    x, weights, runs = torch.ones(64, device="cuda"), [torch.ones(64, device="cuda") for _ in range(4)], []
    for function in (slow_noise, Replayed(slow_noise, lambda: set(map(torch.Tensor.data_ptr, weights)), False)):
        torch.manual_seed(0)
        runs.append(torch.stack([function([x, weight])[0] for weight in weights * 3]))
    assert len(replays) >= 4 and torch.equal(*runs)


@pytest.mark.gpu
@pytest.mark.parametrize("build", [checkpointed, adapted])
def test_replayed_padded_steps_match_launched_ones(replays, build):
    model = build().cuda().bfloat16()
    launched = copy.deepcopy(model)
    fp8pass.compile_(launched, "layers", when="always", options={"triton.cudagraphs": False})
    fp8pass.compile_(model, "layers", when="always")
    batches = [padded(lengths, device="cuda") for lengths in ((90, 20), (30, 70, 11), (200, 31), (60, 50), (99, 140))]
    want = [step(launched, batch) for batch in batches]
    assert not replays
    for _ in range(2):
        for batch, expected in zip(batches, want, strict=True):
            assert_close(step(model, batch), expected, 0.02)
    assert len(replays) >= 24


class Dropping(Block):
    def forward(self, x):
        return x + self.b(F.dropout(self.a(x), 0.5))


@pytest.mark.gpu
def test_dropout_accumulation_and_two_forwards_before_a_backward_are_as_without_replay(replays):
    def train(model, **options):
        fp8pass.compile_(model, "blocks", when="always", **options)
        torch.manual_seed(1)
        outputs = []
        for _ in range(4):
            outputs += [model(x), model(2 * x)]
            (outputs[-1] + outputs[-2]).square().mean().backward()
        return dict(enumerate(outputs)) | {name: p.grad for name, p in model.named_parameters()}

    model, x = Net(3, Dropping, 64).cuda(), torch.randn(128, 64, device="cuda", requires_grad=True)
    want = train(copy.deepcopy(model), options={"triton.cudagraphs": False})
    got = train(model)
    assert_close(got, want, 1e-3)
    assert error(got[6], got[4]) > 0.1 and len(replays) >= 24


@pytest.mark.gpu
def test_a_block_that_writes_to_its_state_is_launched(replays):
    class Counting(Block):
        def __init__(self, width):
            super().__init__(width)
            self.calls = nn.Buffer(torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    model, x = Net(2, Counting).cuda(), torch.randn(32, 32, device="cuda")
    fp8pass.compile_(model, "blocks", when="always")
    for _ in range(4):
        results(model, x)
    assert [int(block.calls) for block in model.blocks] == [4, 4]
