"""compile_ converts a layer however it is reached, or says so with advice that can be followed."""

import threading

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8pass
from fp8pass._torch import dynamo
from fp8pass.layers.structure import Structure
from fp8pass.tracking import reasons
from tests import zoo
from tests.harness import Block, Module, Net, assert_close, block_layers, eager_fp8, fp8_warnings, results
from tests.tracking.test_coverage import EagerBlock
from tests.tracking.test_names import BrokenBlock


class Task(nn.Module):
    """Like a LightningModule, it has no forward, and its step goes straight to a child."""

    def __init__(self):
        super().__init__()
        self.net, self.teacher = Net(), Net()

    def training_step(self, x):
        return self.net(x)


@pytest.mark.parametrize("regional", [None, True, False])
def test_a_child_that_is_called_directly_is_converted(captured, regional):
    task, x, names = Task(), torch.randn(20, 32), [f"net.{name}" for name in block_layers(0, 1)]
    twin = eager_fp8(task, names)
    backend = fp8pass.compile_(task, "blocks", regional=regional, strict=True)
    assert_close(results(task, x, call=task.training_step), results(twin, x, call=twin.training_step), 1e-5)
    assert backend.report().converted == names
    assert backend.report().skipped["teacher.blocks.0.a"] == reasons.UNCALLED


@pytest.mark.parametrize("regional", [None, True, False])
def test_strict_raises_for_a_miss_in_such_a_child_and_advises_no_option_that_is_set(captured, regional):
    task = Task()
    task.net.blocks[1] = EagerBlock()
    fp8pass.compile_(task, "blocks", regional=regional, strict=True)
    with pytest.raises(RuntimeError, match=r"\(net.blocks.1.a, net.blocks.1.b\).*graph_breaks") as caught:
        task.training_step(torch.randn(4, 32))
    assert "compile_" not in str(caught.value) and ("regional" in str(caught.value)) == (regional is False)


def test_layers_that_a_forward_does_not_need_are_no_miss(captured):
    model = Module(lambda m, x: m.text(x), text=Net(), vision=Net(), projector=nn.Linear(32, 32))
    model.text.blocks[0].spare = model.text.blocks[1].spare = nn.Linear(32, 32)
    backend = fp8pass.compile_(model, "", strict=True)
    model(torch.randn(4, 32))
    assert set(backend.report().skipped.values()) == {reasons.UNCALLED} and len(backend.report().skipped) == 7


class CallsForward(Net):
    def forward(self, x):
        for block in self.blocks:
            x = block.forward(x)
        return self.head(x)


class ReadsWeight(Net):
    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return F.linear(x, self.head.weight)


@pytest.mark.parametrize(("kind", "missed"), [(CallsForward, "blocks.0.a"), (ReadsWeight, "head")])
def test_a_module_that_eager_code_bypasses_is_named_and_the_advice_works(captured, kind, missed):
    model, x = kind(), torch.randn(4, 32)
    fp8pass.compile_(model, "")
    with fp8_warnings() as messages:
        model(x)
    assert len(messages) == 1 and missed in messages[0] and "regional=False" in messages[0]
    backend = fp8pass.compile_(model, "", regional=False, strict=True)
    model(x)
    assert not backend.report().skipped


def test_a_weight_in_an_op_that_is_not_rewritten_is_a_miss_in_every_block_that_shares_the_code(captured):
    class WeightFirst(Block):
        def forward(self, x):
            return x + self.b((self.a.weight @ x.T).T)

    model = Net(3, WeightFirst)
    backend = fp8pass.compile_(model, "blocks")
    with fp8_warnings() as messages:
        model(torch.randn(4, 32, requires_grad=True))
    assert len(captured) == len(messages) == 1 and "3 selected layers" in messages[0]
    assert {backend.report().skipped[f"blocks.{n}.a"] for n in range(3)} == {reasons.UNREACHED + reasons.OPAQUE}


def test_a_graph_break_in_a_blocks_own_checkpoint_costs_no_layer(captured):
    class Checkpointed(BrokenBlock):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    model, x = Net(3, Checkpointed), torch.randn(20, 32) / 4
    exact = results(eager_fp8(model, block_layers(0, 1, 2)), x)
    backend = fp8pass.compile_(model, "blocks", strict=True)
    assert_close(results(model, x), exact, 1e-5)
    assert backend.report().converted == block_layers(0, 1, 2) and len(captured) == 2


def test_a_fullgraph_compile_with_another_backend_is_not_silent(captured):
    model = Net()
    backend, x = fp8pass.compile_(model), torch.randn(4, 32)
    with fp8_warnings() as messages:
        torch.compile(lambda x: model(x), backend="eager", fullgraph=True)(x)
    assert len(messages) == 1 and "runs without FP8" in messages[0]
    torch.compile(lambda x: model(x) * 1, backend=backend, fullgraph=True)(x)
    assert backend.report().converted == block_layers(0, 1)


def test_only_experts_that_can_switch_are_told_to():
    def advice(model):
        layers = Structure(model).layers.values()
        (text,) = {reasons.stacked_experts(layer) for layer in layers if layer.role == "experts"}
        return "experts_implementation" in text

    def mixtral(implementation):
        config = hf.MixtralConfig(**zoo.DECODER, num_local_experts=4)
        return hf.AutoModelForCausalLM.from_config(config, experts_implementation=implementation)

    class Experts(nn.Module):
        num_experts = 4

    own = Experts()
    own.up = nn.Parameter(torch.ones(4, 32, 32))
    assert [advice(mixtral("eager")), advice(mixtral("grouped_mm")), advice(own)] == [True, False, False]


def test_overlapping_threads_each_get_the_settings_and_leave_none_behind(captured):
    entered, release, seen = threading.Event(), threading.Event(), []

    def forward(m, x, first):
        if first:
            entered.set()
            release.wait(30)
        else:
            release.set()
            thread.join(30)
        seen.append(getattr(torch._dynamo.config, dynamo.CHECKPOINT_FLAG))
        return m.blocks[1](m.blocks[0](x))

    model, x = Module(forward, blocks=nn.ModuleList([Block(), Block()])), torch.randn(4, 32)
    fp8pass.compile_(model, "")
    thread = threading.Thread(target=model, args=(x, True))
    thread.start()
    entered.wait(30)
    model(x, False)
    assert seen == [True, True] and not getattr(torch._dynamo.config, dynamo.CHECKPOINT_FLAG)
