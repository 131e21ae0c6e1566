import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from bench import convergence
from bench.convergence import FULL, TINY, Run, Tokens, load_tokenizer, tokenize
from bench.harness import profiling, timing
from bench.harness.errors import relative_error
from bench.harness.timing import interleave
from fp8pass.demo.llama import Llama


def test_relative_error_pools_the_tensors():
    want = [torch.tensor([3.0]), torch.tensor([4.0])]
    assert relative_error([torch.tensor([3.0]), torch.tensor([5.0])], want) == pytest.approx(0.2)


def test_kernels_are_classified_by_their_names():
    want = {
        "nvjet_tst": "matmul",
        "fp8pass_adapted_matmul": "matmul",
        "cudnn_generated_fort_native_sdpa_sm90": "attention",
        "void flash_fwd_kernel<cutlass::bfloat16_t>": "attention",
        "triton_poi_fused__scaled_dot_product_flash_attention_0": "other",
        "fp8pass_rows": "other",
    }
    assert {name: profiling.category(name) for name in want} == want


def test_the_gpu_is_busy_once_for_kernels_that_overlap_and_not_between_them():
    launches = [profiling.Launch("k", start * 10**6, end * 10**6) for start, end in [(7, 8), (0, 3), (1, 2), (2, 5)]]
    assert profiling.busy_ms(launches) == 6
    assert profiling.by_kernel(launches, steps=2) == [
        {"name": "k", "category": "other", "calls": 2, "ms": 4, "idle": 1}
    ]


def test_rounds_rotate_and_leave_out_failures():
    order = []
    samples = interleave({"a": lambda: order.append("a") or 1.0, "b": lambda: order.append("b")}, rounds=3)
    assert "".join(order) == "abbaab"
    assert samples == {"a": [1.0] * 3, "b": []}


def test_a_steps_time_is_the_clocks_advance_divided_by_the_steps(monkeypatch):
    ticks = []
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: sum(ticks)))
    assert timing.time_steps(lambda: ticks.append(3), steps=5) == 3
    assert len(ticks) == 5


def test_no_character_is_lost_between_the_tokenizers_chunks(monkeypatch):
    def encode(chunks, add_special_tokens):
        return [SimpleNamespace(ids=list(map(ord, chunk))) for chunk in chunks]

    monkeypatch.setattr(convergence, "CHUNK_CHARACTERS", 4)
    text = "aé€😀" * 5
    assert "".join(map(chr, tokenize(text.encode(), SimpleNamespace(encode_batch_fast=encode)))) == text


def test_the_convergence_run_is_large_enough():
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in Llama(FULL.shape).parameters()) > 200e6
    assert FULL.steps * FULL.micro_batches * FULL.shape.tokens > 95e6 and FULL.shape.vocabulary >= 32_000


def test_the_convergence_run_trains_its_head_in_fp8_on_a_tokenizers_ids(graphs, tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 300}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(tmp_path / "tokenizer.json"))
    tokens = tokenize(b"a b " * 200, load_tokenizer(str(tmp_path / "tokenizer.json")))
    assert tokens.tolist() == [1, 300] * 200
    shape = replace(TINY.shape, layers=1, vocabulary=304)
    run = Run("fp8pass", 0, replace(TINY, shape=shape, steps=5, held_out_batches=1), "cpu")
    run.compile()
    row = run.train(Tokens(tokens, tokens))
    assert row["converted"] == row["linears"] == 8 and row["held_out_loss"] < 0.8 * math.log(304)


def test_an_fp8_run_is_compared_with_the_bf16_run_of_its_seed():
    losses = [("fp8pass", 1, 4.02), ("bf16", 0, 2.0), ("fp8pass", 2, 3.0), ("bf16", 1, 4.0), ("fp8pass", 0, 1.98)]
    rows = [{"run": run, "seed": seed, "held_out_loss": loss} for run, seed, loss in losses]
    table = convergence.table([*rows, {"run": "bf16", "seed": 2, "failure": "Traceback"}])
    gaps = [line[table.header.index("Against bf16")] for line in table.body]
    assert gaps == ["-", "-1.00%", "-", "+0.50%", "failed", "-"]
