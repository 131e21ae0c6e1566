import time
from unittest import mock

import pytest
import torch

import fp8pass
from bench.harness.errors import relative_error
from bench.jobs import blocks, tables
from bench.jobs.__main__ import entries, main
from bench.jobs.contenders import CONTENDERS
from bench.jobs.definitions import JOBS
from bench.jobs.entrant import Settings
from bench.jobs.finetuning import entrant_for
from bench.jobs.kinds import Finetuning, Rollouts
from tests.compiling.conftest import captured  # noqa: F401
from tests.generation.conftest import replays  # noqa: F401

for library in ("transformers", "peft", "diffusers", "trl"):
    pytest.importorskip(library)


@pytest.fixture
def measure(monkeypatch, tmp_path):
    """Runs an entrant in this process, and returns its row."""
    monkeypatch.setattr(blocks, "LARGE", 1000)

    def measure(name, contender, **settings):
        row, job = {}, JOBS[name].tiny()
        seat = mock.Mock(clock=time.monotonic, report=row.update)
        torch._dynamo.utils.counters.clear()
        (entry,) = entries(f"{name}:{contender}")
        entrant_for(job)(job, entry.contender, Settings("cpu", tmp_path, **{"first_steps": 6} | settings), seat).run()
        return row

    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=False):  # Tuned sets it
        yield measure


@pytest.mark.parametrize("job", JOBS)
def test_every_job_runs_and_either_trains_or_measures_its_error(measure, job):
    row = measure(job, "bf16")
    assert len(row["rounds_ms"]) == JOBS[job].rounds and row["launches"] > 0 and row["graphs"] == 0
    assert set(JOBS[job].contenders) <= set(CONTENDERS)
    if not JOBS[job].trains:
        assert row["error"] == 0
    elif isinstance(JOBS[job], Rollouts):
        assert row["grad_norm"] > 0
    elif isinstance(JOBS[job], Finetuning):
        new, *seen = row["losses"][-4:]
        assert seen == pytest.approx([new] * 3, abs=0.03) and seen[-1] < new  # The same batches come again.
    elif JOBS[job].optimizer(torch.nn.Linear(1, 1)):
        assert row["last_loss"] != row["first_loss"]


@pytest.mark.parametrize("job", ["generate-8b", "prefill-8b", "wan", "flux"])
def test_an_inference_jobs_error_sees_rounding_and_a_spoiled_layer(job):
    job = JOBS[job].tiny()
    torch.manual_seed(0)
    model, batch = job.architecture.build("cpu").eval(), job.architecture.batch(job.sizes[0], "cpu")
    want = job.output(model, batch)
    block = blocks.block_lists(model)[0][0]
    layer = [layer for layer in block.modules() if isinstance(layer, torch.nn.Linear)][-1]
    layer.weight.data.neg_()
    spoiled = relative_error([job.output(model, batch)], [want])
    layer.weight.data.neg_()
    fp8pass.quantize_(model, "float8", progress=False)
    assert 0.001 < relative_error([job.output(model, batch)], [want]) < spoiled / 2


def test_the_published_models_have_their_sizes():
    for job, billions in {"sft-1b": 1.24, "qwen3-1.7b": 1.72, "lora-8b": 8.03, "trl-lora-4b": 4.02}.items():
        model = JOBS[job].architecture.build("meta")
        assert sum(parameter.numel() for parameter in model.parameters()) / 1e9 == pytest.approx(billions, abs=0.01)
    assert JOBS["gemma-4b"].architecture.build("meta").config.layer_types.count("sliding_attention") == 10


def test_conversations_fill_about_half_of_their_padded_batches():
    job = JOBS["trl-lora-8b"]
    rows = job.conversations(job.timed_steps, job.seed)
    lengths = torch.tensor([len(row["input_ids"]) for row in rows]).view(-1, job.rows)
    assert lengths.sum() / job.timed_steps == pytest.approx(7900, rel=0.01)
    assert lengths.sum() / (job.rows * lengths.amax(1).sum()) == pytest.approx(0.55, abs=0.02)
    assert all(row["labels"].count(-100) == len(row["labels"]) // 3 for row in rows)


@pytest.mark.parametrize("job", ["sft-1b", "lora-8b", "gemma-4b", "trl-lora-8b"])
def test_tuned_bf16_compiles_and_keeps_the_loss(measure, monkeypatch, job):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda graph, inputs, **settings: graph.forward)
    torch.compiler.reset()
    tuned, eager = measure(job, "tuned-bf16"), measure(job, "bf16")
    assert tuned["graphs"] == {"gemma-4b": 4, "trl-lora-8b": mock.ANY}.get(job, 3) and tuned["graphs"] > 0
    assert tuned["first_loss"] == eager["first_loss"]


@pytest.mark.parametrize(("job", "layers"), [("trl-lora-8b", 14), ("stacks-mixtral", 2), ("blocks-gpt2", 8)])
def test_keywords_reach_compile_and_profiles_are_written(graphs, measure, job, layers):
    row = measure(job, "fp8pass+when=always", profile=True)
    assert row["converted"] >= layers
    assert "tottime" in row["host_profile"] and "Calls in a step" in row["kernel_profile"]


@pytest.mark.parametrize("job", ["generate-8b", "generate-8b-64", "generate-8b-sampled", "generate-4b", "grpo-1b"])
def test_the_generating_jobs_replay_their_tokens(replays, measure, capsys, job):  # noqa: F811
    row = measure(job, JOBS[job].contenders[-1])
    assert replays.replays >= 10 and "generate()" not in capsys.readouterr().out
    assert JOBS[job].trains or (replays.captures <= 2 and row["graphs_while_timed"] == 0 and row["error"] < 0.4)


def test_sharing_a_frozen_bases_weights_changes_no_loss(measure):
    shared, apart = (measure("trl-lora-8b", "float8", shares_gpu=shares) for shares in (True, False))
    assert shared["losses"] == apart["losses"] and shared["first_steps"] == 6


def test_weights_are_shared_only_while_compiling():
    model = JOBS["sft-1b"].tiny().architecture.build("cpu")
    count = len({parameter.data_ptr() for parameter in model.parameters()})
    shared = blocks.share_weights(model)
    assert len({parameter.data_ptr() for parameter in model.parameters()}) == count - len(shared) < count
    blocks.separate_weights(shared)
    assert len({parameter.data_ptr() for parameter in model.parameters()}) == count


def test_a_row_is_compared_with_the_baseline_of_its_own_run():
    common = {"job": "trl-1b", "baseline": "unsloth", "run": "a", "peak_bytes": 8, "spread": 0}
    ours = {**common, "contender": "fp8pass", "step_ms": 2, "peak_bytes": 6, "new_lengths_ms": 2.5, "first_steps": 20}
    other_run, same_run, _ = tables.compared(
        [{**ours, "run": "b"}, ours, {**common, "contender": "unsloth", "step_ms": 3}]
    )
    assert (same_run["speedup"], same_run["memory"], same_run["new_lengths"]) == (1.5, 0.75, 0.25)
    assert "speedup" not in other_run


def test_keywords_are_read_as_python_values_or_else_as_strings():
    (entry,) = entries("trl-1b:fp8pass-budget+skip_padding=False+when=always")
    assert entry.contender.options == {"memory_budget": 0.9, "skip_padding": False, "when": "always"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sft", "unknown job 'sft'"),
        ("moe:ligr", "unknown contender 'ligr'"),
        ("moe:unsloth", "only the jobs that use TRL's trainer"),
        ("moe:liger+when=always", "is for contenders using compile_"),
        ("moe:fp8pass@nowhere", "'nowhere' holds no fp8pass package"),
    ],
)
def test_a_bad_entry_is_an_error(capsys, text, message):
    with pytest.raises(SystemExit):
        main([text])
    assert message in capsys.readouterr().err
