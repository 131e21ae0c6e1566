import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from bench.jobs import blocks, entrant, tables
from bench.jobs.__main__ import main
from bench.jobs.contenders import CONTENDERS
from bench.jobs.definitions import JOBS
from bench.jobs.turns import Turns

for library in ("transformers", "peft", "diffusers"):
    pytest.importorskip(library)


@pytest.fixture
def measure(monkeypatch):
    """Runs an entrant's methods in this process."""
    monkeypatch.setattr(blocks, "LARGE", 1000)

    def measure(job, contender):
        subject = entrant.Entrant(JOBS[job].tiny(), CONTENDERS[contender], "cpu")
        for method in (subject.build, subject.adapt, subject.compile, subject.first_step):
            method()
        subject.time(rounds=1)
        subject.release()
        return {"job": job, "contender": contender, "baseline": "bf16", "run": "now", **subject.finish()[0]}

    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=False):  # Tuned sets it
        yield measure


@pytest.mark.parametrize("job", JOBS)
def test_every_job_runs_and_those_that_train_change_their_weights(measure, job):
    row = measure(job, "bf16")
    assert row["step_ms"] > 0 and row["graphs"] == 0
    if JOBS[job].trains:
        assert row["last_loss"] != row["first_loss"]
        assert len(row["plain_matmul_flops"]) == len(JOBS[job].sizes)


def test_the_published_models_have_their_sizes():
    for job, billions in {"sft-1b": 1.24, "qwen3-1.7b": 1.72, "lora-8b": 8.03}.items():
        model = JOBS[job].architecture.build("meta")
        assert sum(parameter.numel() for parameter in model.parameters()) / 1e9 == pytest.approx(billions, abs=0.01)


@pytest.mark.parametrize("job", ["sft-1b", "lora-8b"])
def test_tuned_bf16_compiles_one_block_the_norm_and_the_loss(measure, monkeypatch, job):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda graph, inputs, **settings: graph.forward)
    tuned, eager = measure(job, "tuned-bf16"), measure(job, "bf16")
    assert (tuned["graphs"], tuned["block_graphs"]) == (3, 1)
    assert tuned["first_loss"] == eager["first_loss"]


def test_matmul_work_is_counted_exactly(measure):
    job = JOBS["sft-1b"].tiny()
    model, (rows, length) = job.architecture.build("meta"), job.sizes[0]
    weights = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    assert measure("sft-1b", "bf16")["plain_matmul_flops"] == [pytest.approx(6 * rows * length * weights, rel=1e-3)]


def test_weights_are_shared_only_while_compiling():
    model = JOBS["sft-1b"].tiny().architecture.build("cpu")
    count = len({parameter.data_ptr() for parameter in model.parameters()})
    shared = blocks.share_weights(model)
    assert len({parameter.data_ptr() for parameter in model.parameters()}) == count - len(shared) < count
    blocks.separate_weights(shared)
    assert len({parameter.data_ptr() for parameter in model.parameters()}) == count


def test_a_row_is_compared_with_the_baseline_of_its_own_run():
    common = {"job": "padded-1b", "baseline": "tuned-bf16", "run": "a", "peak_bytes": 8}
    ours = {**common, "contender": "fp8pass", "step_ms": 2, "peak_bytes": 6, "plain_matmul_flops": [10, 50]}
    baseline = {**common, "contender": "tuned-bf16", "step_ms": 3, "plain_matmul_flops": [100, 50]}
    _, same_run, other_run = tables.compared([{**ours, "run": "b"}, ours, baseline])
    assert (same_run["speedup"], same_run["memory"], same_run["fp8_shares"]) == (1.5, 0.75, "90%, 0%")
    assert "speedup" not in other_run


def test_an_entrant_that_fails_costs_only_its_own_row():
    methods = dict.fromkeys(["load_libraries", "build", "adapt", "first_step", "warm_up", "time", "release"], int)
    fine = partial(SimpleNamespace, **methods, finish=partial(tuple, [{"step_ms": 1}, []]))
    entrants = {
        ("job", "fine"): partial(fine, compile=partial(time.sleep, 0.2)),
        ("job", "broken"): partial(fine, compile=partial(int, "compile")),
    }
    rows = {key[1]: row for key, row, _ in Turns(processes=2, rounds=1, timeout=120, profile=False).measure(entrants)}
    assert rows["fine"]["step_ms"] == 1 and rows["fine"]["first_step_s"] >= 0.2
    assert "failed in compile" in rows["broken"]["failure"]


@pytest.mark.parametrize(("text", "message"), [("sft", "unknown job 'sft'"), ("moe:ligr", "unknown contender 'ligr'")])
def test_an_unknown_name_is_an_error(capsys, text, message):
    with pytest.raises(SystemExit):
        main([text])
    assert message in capsys.readouterr().err
