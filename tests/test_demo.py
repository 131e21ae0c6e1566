import io
import math
from dataclasses import replace

import pytest
import torch
from rich.console import Console

from fp8pass.demo.comparison import compare, summarise
from fp8pass.demo.corpus import make_batches, read_corpus
from fp8pass.demo.llama import Shape
from fp8pass.demo.machine import CPU, plan_for
from fp8pass.demo.training import learning_rates


def test_held_out_files_are_not_trained_on(tmp_path):
    for index in range(40):
        (tmp_path / f"file{index}.py").write_text(f"name{index % 20:02}\n")  # every text is there twice
    (tmp_path / "notes.txt").write_text("prose\n")
    corpus = read_corpus([tmp_path], training_bytes=3000, held_out_bytes=1000)
    training, held_out = corpus.training.split(), corpus.held_out.split()
    assert sorted(training + held_out) == [f"name{index:02}".encode() for index in range(20)]
    assert len(held_out) == 5


def test_a_python_without_sources_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="too little Python source"):
        read_corpus([tmp_path], 100, 10)


def test_batches_repeat_nothing_until_the_text_runs_out():
    text, shape = bytes(range(240)), Shape(8, 8, 1, 1, layers=1, batch=2, sequence=9)
    batches = make_batches(text, shape, count=13, seed=0)
    assert batches.shape == (13, 2, 10)
    assert sorted(batches[:12].flatten().tolist()) == list(text)
    assert torch.equal(batches[12], batches[0])
    assert not torch.equal(batches, make_batches(text, shape, count=13, seed=1))


@pytest.mark.parametrize("steps", [1, 2, 300])
def test_every_step_has_a_learning_rate(steps):
    rates = learning_rates(0.5, steps)
    assert len(rates) == steps and min(rates) > 0 and max(rates) == pytest.approx(0.5)


def test_the_cpu_demo_learns_alike_in_both_precisions(monkeypatch):
    # Both backends end in Inductor, whose first C++ build takes a minute. Run the graphs that it would be given.
    run_eagerly = torch._dynamo.lookup_backend("aot_eager")
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda gm, inputs, **_: run_eagerly(gm, inputs))
    plan = replace(CPU, shape=Shape(64, 128, 2, 1, layers=1, batch=4, sequence=32), held_out_batches=8)
    output = io.StringIO()
    console = Console(file=output, width=200)
    comparison = compare(plan, console, steps=50)
    summarise(comparison, plan, console)
    assert len(comparison.report.converted) == 7
    assert comparison.bf16.held_out_loss < 0.8 * math.log(256)
    assert 0 < abs(comparison.loss_gap) < 0.01
    for words in ("blocks.", f"{comparison.fp8.held_out_loss:.4f}", "no speed-up is expected"):
        assert words in output.getvalue()


@pytest.mark.gpu
def test_the_gpu_demo_reaches_the_same_loss_in_fp8():
    plan, console = plan_for("cuda"), Console()
    comparison = compare(plan, console, plan.most_steps)
    summarise(comparison, plan, console)
    assert comparison.report.converted
    assert abs(comparison.loss_gap) < 0.01
