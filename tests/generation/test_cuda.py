"""The step's CUDA code, built without a GPU, and its capture on one."""

import copy
import re
import subprocess
import sys

import pytest
import torch

import fp8pass
from fp8pass.generation import decoder
from tests.generation.cases import RECORDS, build, compare, notes, pair, prompts

WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.05}


@pytest.mark.parametrize(("capability", "kilobytes"), [(80, 99), (90, 56)])
@pytest.mark.parametrize(
    ("rows", "size", "dtype"), [(1, 128, torch.bfloat16), (64, 64, torch.float), (8, 256, torch.bfloat16)]
)
def test_the_kernels_compile_and_fit(capability, kilobytes, rows, size, dtype):
    from fp8pass.kernels.decoding.attention import attend
    from tests.kernels.test_builds import AheadOfTime

    runtime, q = AheadOfTime(capability), torch.empty(rows, 32, 1, size, dtype=torch.bfloat16)
    k, mask = torch.empty(rows, 8, 256, size, dtype=dtype), torch.empty(rows, 1, 1, 256, dtype=torch.bool)
    attend(q, k, k, mask, 0.1, runtime)
    assert len(runtime.cubins) == 1 + (rows < 64) and runtime.shared_memory <= kilobytes * 1024


def test_a_step_updates_its_cache_in_place_and_launches_our_attention(fake_cuda):
    fp8pass.quantize_(model := build(**WIDE).bfloat16(), "float8", progress=False)
    fp8pass.compile_(model)
    for rows in (2, 3):  # the second compiles for any number
        model.generate(**prompts(rows=rows, uneven=False), max_new_tokens=2)
    steps = [code for code in fake_cuda.code["forward"] if "fp8pass_decoding_attention" in code]
    assert len(steps) == 2 and not fake_cuda.python_calls("forward")
    for code in steps:
        shapes = re.findall(r"empty_strided_cuda\(\(([^)]*)\)", code)
        capacity = re.search(r"\(\w+, 2, (s\d+), 64\)", code)[1]
        assert "fp8pass_decoding_merge" in code and not any(capacity in shape for shape in shapes)
        assert len(re.findall(r"^ *\w+\.run\(", code, re.MULTILINE)) <= 13


@pytest.mark.slow
def test_other_prompt_lengths_compile_no_further_cuda_code(fake_cuda):
    fake_cuda.build = False
    fp8pass.quantize_(model := build(**WIDE).bfloat16(), "float8", progress=False)
    backend, counts = fp8pass.compile_(model), set()
    for length in (256, 77, 33, 300):
        model.generate(**prompts(length, rows=8), max_new_tokens=2)
        counts.add(backend.graphs)
    assert len(counts) == 1


@pytest.fixture
def replayed(monkeypatch):
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: graphs.append(graph) or replay(graph))
    return graphs


@pytest.mark.gpu
def test_replays_give_transformers_tokens(replayed, monkeypatch):
    monkeypatch.setattr(decoder, "GRANULE", 12)
    plain, model, backend = pair(build().cuda())
    inputs = prompts(device="cuda")
    stops = compare(plain, model, inputs, 2e-3)[0].sequences[[0, 1, 2], [10, 11, 12]].tolist()
    graph = model.generate.decoder._graph.graph
    compare(plain, model, inputs, 2e-3, eos_token_id=stops)
    for each in (plain, model):
        each.lm_head.weight.data.neg_()
    compare(plain, model, inputs, 2e-3, do_sample=True, temperature=2.0, top_p=0.8)
    assert model.generate.decoder._graph.graph is graph and replayed.count(graph) >= 12
    compare(plain, model, inputs, 2e-3, max_new_tokens=40)
    assert model.generate.decoder.capacity == 48 and model.generate.decoder.is_replaying and not notes(backend)


@pytest.mark.gpu
def test_a_frozen_model_replays_our_attention_and_survives_a_failed_capture(replayed, monkeypatch):
    fp8pass.quantize_(model := build(**WIDE).cuda().bfloat16(), "float8", progress=False)
    plain, backend, inputs = copy.deepcopy(model), fp8pass.compile_(model), prompts(uneven=False, device="cuda")
    forced = {"logits_processor": [lambda ids, scores: scores + 1e4 * (torch.arange(96).cuda() == ids.shape[1])]}

    def logits(each):
        return torch.stack(each.generate(**inputs, max_new_tokens=40, **forced, **RECORDS).logits)

    want, got = logits(plain), logits(model)
    assert (got - want).norm() < 0.1 * want.norm() and not notes(backend)
    assert replayed.count(model.generate.decoder._graph.graph) == 38
    run = decoder.Decoder._run

    def run_or_fail(self):
        result = run(self)
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("spoiled")
        return result

    model.generate.release()
    monkeypatch.setattr(decoder.Decoder, "_run", run_or_fail)
    assert torch.equal(logits(model), got) and "capture failed" in notes(backend)


ABORTED = """
import contextlib, torch
from fp8pass.cuda_graphs import Pool
x = torch.ones(2**24, device="cuda")
with contextlib.suppress(RuntimeError), Pool(0).capturing():
    (x + 1).sum().item()
assert torch.rand(4, device="cuda").max() < 1
reserved = torch.cuda.memory_reserved()
del x
torch.cuda.empty_cache()
assert torch.cuda.memory_reserved() <= reserved - 2**26
"""


@pytest.mark.gpu
def test_the_process_works_on_after_cuda_aborts_a_capture():
    result = subprocess.run([sys.executable, "-c", ABORTED], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
