import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import DeviceType

from bench.convergence import FULL, TINY, Run, Tokens, gap, load_tokenizer, tokenize
from bench.harness.entrant import results, saved_bytes
from bench.harness.errors import relative_error
from bench.harness.profiling import gpu_launches
from bench.harness.timing import interleave, time_kernel
from bench.harness.workloads import WORKLOADS
from bench.sweep import TOKENS, WIDTHS, block_shape
from fp8pass.demo.llama import Llama


@pytest.mark.parametrize(("name", "linears"), [("llama-8b", 14), ("gpt2", 8), ("hf-qwen-8b", 14)])
def test_blocks_are_causal_and_the_same_in_every_build(name, linears):
    pytest.importorskip("transformers")
    first, second = (WORKLOADS[name].tiny().build("cpu") for _ in range(2))
    got, want = results(first.twin()), results(second)
    assert [len(tensors) for tensors in got.values()] == [1, 1, linears]
    assert [relative_error(got[key], want[key]) for key in want] == [0, 0, 0]
    with torch.no_grad():
        second.inputs[0][:, -1] *= -1
        changed = (second.forward() != want["output"][0]).any(dim=-1)
    assert changed[:, -1].all() and not changed[:, :-1].any()


def test_saved_bytes_counts_a_storage_once_and_no_parameters():
    model = torch.nn.Linear(8, 8, bias=False)
    x = torch.randn(4, 8, requires_grad=True)
    assert saved_bytes(SimpleNamespace(model=model, forward=lambda: model(x) + model(x[:2]).sum())) == x.nbytes


def test_relative_error_pools_the_tensors():
    want = [torch.tensor([3.0]), torch.tensor([4.0])]
    assert relative_error([torch.tensor([3.0]), torch.tensor([5.0])], want) == pytest.approx(0.2)


def test_kernels_are_classified_by_the_op_that_launched_them():
    def op(name, kernel=None, parent=None):
        kernels = [SimpleNamespace(name=kernel, duration=1.0)] if kernel else []
        return SimpleNamespace(name=name, device_type=DeviceType.CPU, kernels=kernels, cpu_parent=parent)

    def on_gpu(name, annotation=False):
        time_range = SimpleNamespace(elapsed_us=lambda: 1.0)
        return SimpleNamespace(
            name=name, device_type=DeviceType.CUDA, is_user_annotation=annotation, time_range=time_range
        )

    fused = "triton_poi_fused__scaled_dot_product_flash_attention_0"
    want = {"a": "matmul", "b": "attention", fused: "other", "nvjet_tst": "matmul", "fp8pass_rows": "other"}
    attention = op("aten::_scaled_dot_product_cudnn_attention_backward")
    events = [op("aten::_scaled_mm", "a"), op("aten::bmm", "b", attention), op(fused, fused)]
    events += [*map(on_gpu, want), on_gpu("Optimizer.step", annotation=True)]
    assert {name: category for name, category, _ in gpu_launches(events)} == want


def test_rounds_rotate_and_leave_out_failures():
    order = []
    samples = interleave({"a": lambda: order.append("a") or 1.0, "b": lambda: order.append("b")}, rounds=3)
    assert "".join(order) == "abbaab"
    assert samples == {"a": [1.0] * 3, "b": []}


def test_time_kernel_repeats_the_call():
    calls = []
    assert time_kernel(lambda: calls.append(1), repeats=5) >= 0
    assert len(calls) > 5


def test_every_sweep_point_has_the_size_it_is_reported_with():
    for width in WIDTHS:
        for tokens in TOKENS:
            shape = block_shape(width, tokens)
            assert shape.tokens == tokens and shape.sequence <= 2048 and shape.head_size in (64, 128)


def test_the_convergence_run_is_large_enough():
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in Llama(FULL.shape).parameters()) > 100e6
    assert FULL.steps >= 1000 and FULL.shape.vocabulary >= 32_000


def test_the_convergence_run_trains_its_head_in_fp8_on_a_tokenizers_ids(graphs, tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 300}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(tmp_path / "tokenizer.json"))
    tokens = tokenize(b"a b " * 200, load_tokenizer(str(tmp_path / "tokenizer.json")))
    assert tokens.tolist() == [1, 300] * 200
    shape = replace(TINY.shape, layers=1, vocabulary=304)
    run = Run("fp8pass", replace(TINY, shape=shape, steps=5, held_out_batches=1), "cpu")
    run.compile()
    row, _ = run.train(Tokens(tokens, tokens))
    assert row["converted"] == row["linears"] == 8 and row["held_out_loss"] < 0.8 * math.log(304)


def test_the_loss_gap_is_paired_by_batch():
    assert gap([1.02, 3.02], [1.0, 3.0]) == pytest.approx({"gap": 0.01, "gap_error": 0})
