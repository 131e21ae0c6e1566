"""A compiled model and its eager twin go through random sequences of what users do, and must agree after each.

The twin runs the same layers in FP8 eagerly, so the two differ only in the order of sums. For a longer search, set
FP8PASS_SEQUENCES and FP8PASS_SEED.
"""

import copy
import itertools
import os
import pickle

import peft
import pytest
import torch
import transformers as hf
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8pass
from fp8pass import cuda_graphs
from fp8pass._torch import accumulation
from fp8pass.passes.post_grad import accumulate_gradients
from tests import zoo
from tests.harness import count_ops, error

SEQUENCES, SEED = int(os.environ.get("FP8PASS_SEQUENCES", 4)), int(os.environ.get("FP8PASS_SEED", 0))
DEPTH, CONVERTED = 3, r"mlp\.down_proj$"


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up_proj, self.act_fn, self.down_proj = nn.Linear(64, 128), nn.SiLU(), nn.Linear(128, 64)

    def forward(self, x):
        return self.down_proj(self.act_fn(self.up_proj(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.post_attention_layernorm = Mlp(), nn.RMSNorm(64, eps=1e-6)

    def forward(self, x):
        return x + self.mlp(self.post_attention_layernorm(x)) * (1.0 if self.training else 0.5)


class Plain(nn.Module):
    checkpointing = False

    def __init__(self):
        super().__init__()
        self.table, self.layers = nn.Embedding(128, 64), nn.ModuleList(Block() for _ in range(DEPTH))

    def forward(self, input_ids, attention_mask, labels):
        x = self.table(input_ids)
        for block in self.layers:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointing else block(x)
        return hf.modeling_outputs.CausalLMOutput(x.square().mean(), x)


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**zoo.DECODER | {"num_hidden_layers": DEPTH, "initializer_range": 0.1}))


def lora(rank):
    return peft.LoraConfig(r=rank, target_modules=["up_proj"], init_lora_weights=False)


def adapted():
    model = peft.get_peft_model(llama(), lora(4))
    model.add_adapter("second", lora(8))
    return model


class User:
    """What a user can do to one model. Each action takes a block, the index of a module in it, and a factor."""

    def __init__(self, model):
        self.model, self.handles, self.seen, self.grad_mode, self.adapters = model, [], [], torch.enable_grad, {}
        self.accumulates = False

    def block(self, index):
        return next(m.layers for m in self.model.modules() if "layers" in m._modules)[index]

    def module(self, index, part):
        block = self.block(index)
        return [block, block.mlp, block.mlp.act_fn, block.mlp.down_proj][part]

    def forward_hook(self, index, part, factor):
        self.handles.append(self.module(index, part).register_forward_hook(lambda module, args, out: out * factor))

    def pre_hook(self, index, part, factor):
        hook = lambda module, args, kwargs: ((args[0] * factor, *args[1:]), kwargs)  # noqa: E731
        self.handles.append(self.module(index, part).register_forward_pre_hook(hook, with_kwargs=True))

    def recording_hook(self, index, part, factor):
        seen = self.seen
        self.handles.append(self.module(index, part).register_forward_hook(lambda *_: seen.append((index, part))))

    def backward_hook(self, index, part, factor):
        hook = lambda module, grads: (grads[0] * factor, *grads[1:])  # noqa: E731
        self.handles.append(self.module(index, part).register_full_backward_pre_hook(hook))

    def gradient_hook(self, index, part, factor):
        for parameter in self.module(index, part).parameters():
            if parameter.requires_grad:
                self.handles.append(parameter.register_hook(lambda gradient: gradient * factor))

    def hook_after_accumulation(self, index, part, factor):
        def scale(parameter):
            parameter.grad.mul_(factor)

        for parameter in self.module(index, part).parameters():
            if parameter.requires_grad:
                self.handles.append(parameter.register_post_accumulate_grad_hook(scale))

    def change_gradient(self, index, part, factor):
        weight = self.block(index).mlp.down_proj.weight
        if weight.grad is not None and part:
            weight.grad = weight.grad.mul_(factor) if part == 1 else weight.grad * factor if part == 2 else None
        elif weight.grad is not None:
            self.model.zero_grad(set_to_none=False)

    def optimizer_step(self, index, part, factor):
        torch.optim.SGD(self.block(index).parameters(), factor / 64, fused=part % 2 == 1).step()

    def remove_hook(self, index, part, factor):
        if self.handles:
            self.handles.pop(part % len(self.handles)).remove()

    def swap_child(self, index, part, factor):
        self.block(index).mlp.act_fn = [nn.ReLU(), nn.Tanh(), nn.LeakyReLU(factor), nn.Identity()][part]

    def replace_forward(self, index, part, factor):
        self.block(index).mlp.act_fn.forward = [torch.tanh, torch.sin][part % 2]

    def change_attribute(self, index, part, factor):
        norm = self.block(index).post_attention_layernorm
        norm.eps = norm.variance_epsilon = factor

    def write_weight(self, index, part, factor):
        layer = self.block(index).mlp.down_proj
        if hasattr(layer, "frozen_slots"):
            return
        with torch.no_grad():
            if part == 0:
                layer.weight.mul_(factor)
            elif part == 1:
                layer.weight.data.mul_(factor)
            elif part == 2:
                layer.weight.data = layer.weight.data * factor
            else:
                layer.weight = nn.Parameter(layer.weight * factor)

    def toggle_gradient(self, index, part, factor):
        weight = self.block(index).post_attention_layernorm.weight
        weight.requires_grad_(not weight.requires_grad)

    def freeze(self, index, part, factor):
        if not hasattr(self.block(index).mlp.down_proj, "frozen_slots"):
            fp8pass.quantize_(self.block(index), "float8_weight_only", filter=CONVERTED, progress=False)

    def train_or_eval(self, index, part, factor):
        target = self.model if part else self.block(index)
        target.train(not target.training)

    def change_grad_mode(self, index, part, factor):
        self.grad_mode = [torch.enable_grad, torch.no_grad, torch.inference_mode, torch.enable_grad][part]

    def accumulate(self, index, part, factor):
        self.accumulates = not self.accumulates

    def toggle_checkpointing(self, index, part, factor):
        if isinstance(self.model, Plain):
            self.model.checkpointing = not self.model.checkpointing
        elif self.model.is_gradient_checkpointing:
            self.model.gradient_checkpointing_disable()
        else:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})

    def change_adapters(self, index, part, factor):
        if not isinstance(self.model, peft.PeftModel):
            return
        self.adapters = {"adapter_names": ["second", "__base__", "default"]} if part == 0 else {}
        if part == 1:
            self.model.set_adapter("second" if self.model.active_adapter == "default" else "default")
        elif part == 2:
            self.block(index).mlp.up_proj.scale_layer(factor)
        elif part == 3:
            layer = self.block(index).mlp.up_proj
            layer.enable_adapters(layer.disable_adapters)

    def run(self, batch):
        """Return the results of one call. PEFT takes an adapter for each row only in evaluation."""
        self.seen.clear()
        if not self.accumulates:
            self.model.zero_grad()
        evaluates = not any(module.training for module in self.model.modules())
        with self.grad_mode(), torch.autocast("cuda", torch.bfloat16, enabled=batch["labels"].is_cuda):
            output = self.model(**batch, **(self.adapters if evaluates else {}))
        seen = list(self.seen)
        if output.loss.requires_grad and not (evaluates and self.adapters):
            output.loss.backward()
        found = {"logits": output.logits[batch["attention_mask"].bool()].detach(), "loss": output.loss.detach()}
        return seen, found | {name: p.grad for name, p in self.model.named_parameters() if p.grad is not None}


ACTIONS = [name for name in vars(User) if not name.startswith("_") and name not in ("block", "module", "run")]
STEP = st.tuples(
    st.sampled_from([*ACTIONS, "copy"]), st.integers(0, DEPTH - 1), st.integers(0, 3), st.sampled_from([0.25, 2.0])
)


def make_batch(padded, device):
    tokens = torch.randint(1, 128, (3, 12), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(12) < torch.tensor([12, 5, 9] if padded else [12] * 3)[:, None]
    batch = {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}
    return {name: value.to(device) for name, value in batch.items()}


def assert_agree(ours, twin, batch, budget):
    (seen, got), (expected, want) = ours.run(batch), twin.run(batch)
    assert seen == expected and got.keys() == want.keys()
    for name in want:
        assert want[name].norm() < 1e-6 or error(got[name], want[name]) < budget, name


def assert_copy_is_its_own(model, batch):
    """A copy runs its own weights."""
    model = copy.deepcopy(model).eval()
    with torch.no_grad():
        for module in model.modules():
            if "down_proj" in module._modules:
                module.down_proj = nn.Linear(128, 64, device=batch["labels"].device)
                module.down_proj.weight.fill_(torch.nan)
        assert model(**batch).loss.isnan()


def follow(build, steps, padded, device, budget, **options):
    torch.manual_seed(0)
    ours, batch = User(build().to(device)), make_batch(padded, device)
    twin = User(fp8pass.convert_linears_to_fp8(copy.deepcopy(ours.model), filter=CONVERTED, multi_kernel=False))
    backend = fp8pass.compile_(ours.model, CONVERTED, when="always", **options)
    for name, *values in [("accumulate", 0, 0, 0), *steps] if padded else [("nothing",), *steps]:
        if name == "copy":
            assert_copy_is_its_own(ours.model, batch)
        for user in (ours, twin) if name in ACTIONS else ():
            getattr(user, name)(*values)
        for _ in range(4 if device == "cuda" else 1):  # a call is replayed once it has come before
            assert_agree(ours, twin, batch, budget)
    assert len(backend.report().converted) == DEPTH


def search(check, examples, step=STEP):
    @seed(SEED)
    @settings(max_examples=examples, derandomize=False, phases=[Phase.generate])
    @given(st.lists(step, min_size=5, max_size=7), st.booleans())
    def run(steps, padded):
        check(steps, padded)

    run()


@pytest.mark.parametrize("build", [Plain, llama, adapted])
def test_random_sequences_of_user_actions_do_what_they_do_eagerly(captured, build):
    search(lambda steps, padded: follow(build, steps, padded, "cpu", 0.03), SEQUENCES)
    assert count_ops(*captured)["fp8pass.linear"]


OTHERS = ["write_weight", "write_weight", "remove_hook", "toggle_checkpointing"]
BETWEEN_MICRO_BATCHES = st.tuples(
    st.sampled_from([name for name in ACTIONS if "gradient" in name or "accumul" in name or "step" in name] + OTHERS),
    st.integers(0, DEPTH - 1),
    st.integers(0, 3),
    st.sampled_from([0.25, 2.0]),
)


@pytest.mark.parametrize("reuse_casts", [False, True])
@pytest.mark.parametrize("build", [Plain, llama])
def test_they_do_so_between_micro_batches_with_every_pass(graphs, monkeypatch, build, reuse_casts):
    """A write in place through `.data` is the one thing that `reuse_casts` rules out."""
    added, mark = [], accumulation.mark_as_added
    monkeypatch.setattr(accumulate_gradients, "LEAST_VALUES", 1)
    monkeypatch.setattr(accumulation, "mark_as_added", lambda outputs: added.append(outputs) or mark(outputs))

    def check(steps, padded):
        allowed = [step for step in steps if not (reuse_casts and (step[0], step[2]) == ("write_weight", 1))]
        start = [] if padded else [("accumulate", 0, 0, 0)]
        follow(build, start + allowed, padded, "cpu", 0.03, reuse_casts=reuse_casts)

    search(check, max(2, SEQUENCES // 2), BETWEEN_MICRO_BATCHES)
    assert added and bool(graphs.forward["fp8pass.weight_casts"]) == reuse_casts


@pytest.mark.gpu
@pytest.mark.parametrize("turn", range(9))
def test_they_do_so_with_every_call_replayed(monkeypatch, turn):
    """Most actions cost a compile, so each model gets a few, and between them they get all."""
    build = (Plain, llama, adapted)[turn % 3]
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(cuda_graphs, "_HOST_SHARE", 0)
    monkeypatch.setattr(accumulate_gradients, "LEAST_VALUES", 1)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(1) or replay(graph))
    generator = torch.Generator().manual_seed(SEED + turn)
    order = torch.randperm(len(ACTIONS), generator=torch.Generator().manual_seed(SEED))[turn::9]
    steps = [
        (ACTIONS[n], *(int(torch.randint(top, (), generator=generator)) for top in (DEPTH, 4)), 0.25) for n in order
    ]
    follow(build, steps, turn % 2 == 0, "cuda", 0.2)
    assert len(replays) >= 2 * DEPTH


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("action", ["forward_hook", "pre_hook", "backward_hook", "toggle_gradient", "replace_forward"])
def test_a_change_inside_one_block_takes_effect(captured, action, when):
    ours, batch = User(Plain()), make_batch(False, "cpu")
    twin = User(fp8pass.convert_linears_to_fp8(copy.deepcopy(ours.model), filter=CONVERTED, multi_kernel=False))
    fp8pass.compile_(ours.model, CONVERTED, when="always")
    for _ in range(2 * (when == "after")):
        ours.run(batch)
    for index in (2, 0):
        for user in (ours, twin):
            getattr(user, action)(index, 1, 0.25)
        assert_agree(ours, twin, batch, 1e-3)


@pytest.mark.parametrize("part", [0, 3], ids=["block", "linear"])
def test_a_backward_hook_gets_its_module_and_costs_no_layer_its_precision(captured, part):
    ours, batch, seen = User(Plain()), make_batch(False, "cpu"), []
    twin = User(fp8pass.convert_linears_to_fp8(copy.deepcopy(ours.model), filter=CONVERTED, multi_kernel=False))
    fp8pass.compile_(ours.model, CONVERTED, when="always")
    ours.module(1, part).register_full_backward_hook(lambda module, *gradients: seen.append(module))
    assert_agree(ours, twin, batch, 1e-3)
    assert seen == [ours.module(1, part)]


@pytest.mark.parametrize("build", [Plain, llama])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_an_activation_that_a_hook_keeps_gets_its_gradient(graphs, build, checkpointing):
    ours, batch, gradients = User(build()), make_batch(True, "cpu"), []
    twin = User(fp8pass.convert_linears_to_fp8(copy.deepcopy(ours.model), filter=CONVERTED, multi_kernel=False))
    fp8pass.compile_(ours.model, CONVERTED, when="always")
    for user in (ours, twin):
        kept = []
        user.module(1, 1).register_forward_hook(lambda module, args, output, kept=kept: kept.append(output))
        if checkpointing:
            user.toggle_checkpointing(0, 0, 0)
        loss = user.model(**batch).loss
        gradients += torch.autograd.grad(loss, kept[-1])
    assert error(*gradients) < 0.03


def test_hooks_that_differ_only_in_a_default_argument_each_keep_theirs(captured):
    ours, batch = User(Plain()), make_batch(False, "cpu")
    twin = User(fp8pass.convert_linears_to_fp8(copy.deepcopy(ours.model), filter=CONVERTED, multi_kernel=False))
    fp8pass.compile_(ours.model, CONVERTED, when="always")
    for user, index in itertools.product((ours, twin), range(DEPTH)):
        user.module(index, 1).register_forward_hook(lambda module, args, output, index=index: output * index)
    assert_agree(ours, twin, batch, 1e-3)


@pytest.mark.parametrize("hooked", [0, 1], ids=["earlier", "same"])
def test_a_hook_runs_once_in_the_call_in_which_a_later_block_first_needs_padding(captured, hooked):
    steps = [("recording_hook", hooked, 3, 0), ("nothing",), ("backward_hook", 1, 3, 0.25), ("nothing",)]
    follow(llama, steps, True, "cpu", 0.03)


def test_each_row_gets_its_own_adapter(captured):
    steps = [("train_or_eval", 0, 1, 0), ("change_grad_mode", 0, 1, 0), ("change_adapters", 0, 0, 0)]
    follow(adapted, steps, False, "cpu", 0.01)


class KeepsItsCall(Plain):
    """Like a LightningModule, it does not leave the compiled call out of its state."""

    def __getstate__(self):
        return dict(vars(self))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), "replica"])
def test_a_copy_runs_its_own_modules(captured, clone):
    model, batch = KeepsItsCall(), make_batch(False, "cpu")
    fp8pass.compile_(model, CONVERTED, when="always")
    twin = model._replicate_for_data_parallel() if clone == "replica" else clone(model)
    twin.table = nn.Embedding.from_pretrained(torch.full((128, 64), torch.nan))
    assert twin(**batch).loss.isnan() and model(**batch).loss.isfinite()


def test_a_checkpointed_block_runs_without_gradients(captured):
    model, batch = Plain(), make_batch(False, "cpu")
    model.checkpointing = True
    backend = fp8pass.compile_(model, CONVERTED, when="always")
    with torch.no_grad():
        assert model(**batch).loss.isfinite() and len(backend.report().converted) == DEPTH
