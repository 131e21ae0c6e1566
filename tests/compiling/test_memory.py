"""memory_budget, on a simulated card whose memory holds what autograd has saved."""

import copy

import pytest

import fp8pass
from fp8pass.compiling import memory
from tests import zoo
from tests.compiling.padding.cases import padded, step
from tests.harness import assert_close, count_ops

GB = 10**9


def llama():
    model = zoo.llama(num_hidden_layers=4)[0]
    model.gradient_checkpointing_enable()
    return model


@pytest.mark.parametrize(("budget", "kept"), [(0.3, 0), (0.56, 2), (0.9, 4)])
def test_only_as_many_blocks_are_recomputed_as_the_step_needs(captured, monkeypatch, budget, kept):
    """The weights take 2 GB of 10, a step that recomputes takes 1 GB more, and each block that does not, another."""
    keeps, held, peak, measure = [], [2 * GB], [2 * GB], memory.MemoryBudget.measure

    def keep(self, kind, device, run):
        keeps.append(kind)
        return measure(self, kind, device, lambda: (held.append(GB), run())[1])

    monkeypatch.setattr(memory, "read_memory", lambda device: memory.Memory(10 * GB, sum(held), peak[0], 0))
    monkeypatch.setattr(memory.MemoryBudget, "measure", keep)
    model = llama()
    plain, counts = copy.deepcopy(model), []
    fp8pass.compile_(plain, "layers", when="always")
    fp8pass.compile_(model, "layers", when="always", memory_budget=budget)
    want = step(plain, padded())
    captured.clear()
    for _ in range(3):
        assert_close(step(model, padded()), want, 1e-5)
        counts.append(len(keeps))
        peak[0], held[1:], keeps[:] = 3 * GB, [], []
    assert counts[0] == 0 and counts[2] == kept and counts[1] <= kept
    assert (count_ops(*captured)["tag_activation_checkpoint"], count_ops(*captured)["wrap"]) == (1, kept > 0)


@pytest.mark.parametrize(("peak", "suggested"), [(2 * GB, True), (8 * GB, False)])
def test_the_report_suggests_a_budget_on_a_mostly_empty_card(captured, monkeypatch, peak, suggested):
    monkeypatch.setattr(memory, "read_memory", lambda device: memory.Memory(10 * GB, GB, peak, 0))
    backend = fp8pass.compile_(model := llama())
    step(model, padded())
    assert ("memory_budget=0.9" in " ".join(backend.report().notes)) == suggested


@pytest.mark.parametrize("budget", [0, 90, "0.9", True])
def test_a_budget_is_a_share(budget):
    with pytest.raises(ValueError, match=f"memory_budget must be a share.*{budget}"):
        fp8pass.compile_(llama(), memory_budget=budget)


@pytest.mark.gpu
def test_blocks_that_keep_their_activations_give_the_same_gradients_on_the_gpu(graphs):
    model, batch = llama().cuda().bfloat16(), padded((200, 90), device="cuda")
    fp8pass.compile_(model, "layers", when="always", memory_budget=1.0)
    want = step(model, batch)
    recomputing = graphs.backward["fp8pass.range_forward"], len(graphs.modules["backward"])
    assert_close(step(model, batch), want, 0.1)
    assert recomputing == (graphs.backward["fp8pass.range_forward"], len(graphs.modules["backward"]) - 1)
