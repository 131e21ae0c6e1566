"""`reuse_casts=True` casts each weight once for an optimizer step, and changes no result."""

import copy
import gc
import re

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import fp8pass
from fp8pass.ops import weight_casts
from tests import zoo
from tests.experts import Mixture
from tests.harness import Module, Net, assert_close


@pytest.fixture
def casts(monkeypatch):
    """The programs that have run, as opposed to being answered from memory."""
    found, compute = [], weight_casts._compute
    monkeypatch.setattr(
        weight_casts, "_compute", lambda program, inputs: found.append(program) or compute(program, inputs)
    )
    weight_casts._KEPT.clear()
    return found


class Twins:
    """One model that reuses its casts and one that does not, which must have equal gradients after each micro-batch."""

    def __init__(self, model, loss, budget=1e-6, **options):
        self.models, self.loss, self.budget, self.batches = [model, copy.deepcopy(model)], loss, budget, 0
        for each, reuse in zip(self.models, (True, False), strict=True):
            fp8pass.compile_(each, when="always", reuse_casts=reuse, **options)

    def micro_batch(self):
        self.batches += 1
        for model in self.models:
            torch.manual_seed(self.batches)
            self.loss(model).backward()
        assert_close(*({name: p.grad for name, p in m.named_parameters()} for m in self.models), self.budget)

    def each(self, action):
        with torch.no_grad():
            for model in self.models:
                action(model)


def net(device="cpu", **options):
    return Twins(Net(2).to(device), lambda model: model(torch.randn(24, 32, device=device)).square().mean(), **options)


def step(model):
    torch.optim.SGD(model.parameters(), 0.5, fused=True).step()


def llama(device, checkpointing):
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**zoo.DECODER, tie_word_embeddings=True)).to(device)
    if checkpointing:
        model.gradient_checkpointing_enable()

    def loss(model):
        ids = torch.randint(128, (2, 32), device=device)
        with torch.autocast(device, torch.bfloat16):
            return model(ids, labels=ids, use_cache=False).loss

    return Twins(model, loss, budget=1e-6 if device == "cpu" else 0.02)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_language_model_casts_in_the_first_micro_batch_only(graphs, casts, device, checkpointing):
    twins, counts = llama(device, checkpointing), []
    for _ in range(2):
        for _ in range(3):
            casts.clear()
            twins.micro_batch()
            counts.append(len(casts))
        twins.each(step)
        twins.models[1].load_state_dict(twins.models[0].state_dict())
        assert not weight_casts._KEPT
        twins.each(lambda model: model.zero_grad(set_to_none=False))
    each_step = [2 * zoo.DECODER["num_hidden_layers"] + 1, 0, 0]  # a block's forward and backward, and the head
    assert counts == each_step * 2
    with_op = [gm for stage in graphs.modules.values() for gm in stage if "weight_casts" in gm.code]
    assert len(with_op) == 3 and not any("common_scale" in re.sub(r"weight_casts.*", "", gm.code) for gm in with_op)


@pytest.mark.parametrize("recipe", ["rowwise_fp8_wgrad", "tensorwise", "blockwise", "int8_training"])
def test_generated_code_leaves_the_kept_tensors_as_they_are(graphs, casts, device, recipe):
    graphs.generate_code = recipe == "rowwise_fp8_wgrad"  # on the CPU, one C++ build is enough
    twins = net(device, recipe=recipe, budget=1e-6 if recipe == "rowwise_fp8_wgrad" else 0.02)
    twins.micro_batch()
    kept = [x for programs in weight_casts._KEPT.values() for entry in programs.values() for x in entry.results]
    before, count = [x.float().clone() for x in kept], len(casts)
    twins.micro_batch()
    assert (
        kept and len(casts) == count and all(torch.equal(x.float(), old) for x, old in zip(kept, before, strict=True))
    )


def test_the_cuda_code_reuses_none_of_their_buffers(fake_cuda):
    fake_cuda.build = False
    llama("cpu", False).micro_batch()
    for code in filter(re.compile("weight_casts").search, [*fake_cuda.code["forward"], *fake_cuda.code["backward"]]):
        call = re.search(r"(\w+) = torch.ops.fp8pass.weight_casts", code)[1]
        kept = re.findall(rf"(\w+) = {call}\[\d+\]", code)
        assert kept and not [name for name in kept if re.search(rf"del {name}  # reuse", code)]


def test_experts_are_cast_once_too(graphs, casts):
    model = Module(lambda m, x: m.layer(x), layer=Mixture()).bfloat16()
    twins = Twins(model, lambda model: model(torch.randn(64, 32).bfloat16()).square().mean())
    twins.micro_batch()
    count = len(casts)
    twins.micro_batch()
    assert count == len(casts) == 2


def through_data(weight):
    weight.data = weight.data * 2


CHANGES = {
    "in place": lambda model: model.blocks[1].a.weight.mul_(2),
    "new data": lambda model: through_data(model.blocks[1].b.weight),
    "loaded": lambda model: model.load_state_dict({name: x * 2 for name, x in model.state_dict().items()}),
    "optimizer": step,
    "by hand between steps": lambda model: [model.zero_grad(), *(x.data.mul_(2) for x in model.parameters())],
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_weight_is_cast_again(graphs, casts, name):
    twins = net()
    for _ in range(2):
        twins.micro_batch()
    twins.each(CHANGES[name])
    for _ in range(2):
        twins.micro_batch()


def test_evaluation_sees_weights_swapped_in_through_data(graphs, casts):
    twins, x = net(), torch.randn(24, 32)
    twins.micro_batch()
    twins.each(lambda model: model.blocks[0].a.weight.data.mul_(2))
    with torch.no_grad():
        assert torch.equal(*(model(x) for model in twins.models))


def test_the_casts_go_with_their_model(graphs, casts):
    net().micro_batch()
    assert weight_casts._KEPT
    torch.compiler.reset()
    gc.collect()
    assert not weight_casts._KEPT


def test_what_the_caller_gets_or_the_graph_writes_to_is_never_kept(graphs, casts):
    def forward(m, x):
        written = (m.b.weight * 2).index_put((torch.tensor([0]),), x[0])
        return F.linear(m.a(x), written), m.c.weight.exp()

    model = Module(forward, **{name: nn.Linear(32, 32) for name in "abc"})
    compiled = torch.compile(model, backend=fp8pass.fp8_backend("a", when="always", reuse_casts=True))
    for _ in range(2):
        result, returned = compiled(torch.randn(24, 32))
        assert torch.equal(returned, model.c.weight.exp())
        (result.sum() + returned.sum()).backward()
        returned.detach().zero_()
    assert casts and not any("exp.default" in program or "mul.Tensor" in program for program in casts)


def test_it_is_off_by_default_and_takes_only_a_bool(graphs):
    torch.compile(Net(1), backend=fp8pass.fp8_backend("", when="always"))(torch.randn(24, 32)).sum().backward()
    assert graphs.forward["_scaled_mm"] and not graphs.forward["fp8pass.weight_casts"]
    with pytest.raises(ValueError, match="reuse_casts"):
        fp8pass.fp8_backend(reuse_casts="yes")
