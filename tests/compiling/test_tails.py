"""Models whose one `forward` holds both the loop over the blocks and the loss."""

import copy
import functools
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8pass
from fp8pass.compiling import routes, tails
from tests.harness import Block, assert_close, block_layers, count_ops, eager_fp8, results


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.blocks = nn.Embedding(64, 32), nn.ModuleList(Block() for _ in range(3))
        self.norm, self.head = nn.LayerNorm(32), nn.Linear(32, 64)

    def features(self, tokens):
        x = self.table(tokens) / 4
        for block in self.blocks:
            x = block(x)
        return x

    def logits(self, x):
        return self.head(self.norm(x))


class Gpt(Base):
    def forward(self, tokens, targets=None, *, scale=1.0, **unused):
        if scale != 1:
            factor = scale
        x = self.table(tokens) / 4
        for block in self.blocks:
            x = block(x)
        logits = super().logits(x)
        if targets is None:
            return logits[:, -1]
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        return loss if scale == 1 else loss * factor


class LoopInHelper(Base):
    def forward(self, tokens, targets):
        return F.cross_entropy(self.logits(self.features(tokens)).flatten(0, 1), targets.flatten())


class LoopAndLossInOneStatement(Base):
    def forward(self, tokens, targets):
        with torch.enable_grad():
            x = self.table(tokens) / 4
            for block in self.blocks:
                x = block(x)
            return F.cross_entropy(self.logits(x).flatten(0, 1), targets.flatten())


class LossInAModule(Base):
    class Head(nn.Linear):
        def forward(self, x, targets):
            return F.cross_entropy(super().forward(x).flatten(0, 1), targets.flatten())

    def __init__(self):
        super().__init__()
        self.head = self.Head(32, 64)

    def forward(self, tokens, targets):
        return self.head(self.features(tokens), targets)


def wrapped_gpt():
    model = Gpt()
    model.forward = functools.partial(lambda self, *args: Gpt.forward(self, *args), model)
    return model


def batch():
    return torch.randint(64, (2, 10)), torch.randint(64, (2, 10))


@pytest.mark.parametrize(
    ("build", "blocks_traced"),
    [(Gpt, 1), (LoopInHelper, 1), (LossInAModule, 1), (LoopAndLossInOneStatement, 3), (wrapped_gpt, 3)],
)
def test_the_head_is_compiled_with_its_loss(captured, build, blocks_traced):
    model, inputs = build(), batch()
    exact = results(eager_fp8(model, block_layers(0, 1, 2)), *inputs)
    backend = fp8pass.compile_(model, strict=True)
    got = results(model, *inputs)
    assert torch.allclose(got["output"], exact["output"], rtol=1e-5)
    assert_close(got, exact, 0.1)
    ops = count_ops(*captured)
    assert (ops["fp8pass.linear"], ops["fp8pass.linear_cross_entropy"]) == (2 * blocks_traced, 1)
    assert backend.report().converted == [*block_layers(0, 1, 2), "head"]


def test_the_cut_forward_keeps_its_defaults_branches_and_hooks(captured):
    model, (tokens, targets), seen = Gpt(), batch(), []
    reference = eager_fp8(model, block_layers(0, 1, 2))
    fp8pass.compile_(model, "blocks")
    model.register_forward_hook(lambda module, args, output: seen.append(module))
    for args, kwargs in [((tokens,), {}), ((tokens, targets), {"other": 1}), ((tokens, targets), {"scale": 3.0})]:
        assert torch.allclose(model(*args, **kwargs), reference(*args, **kwargs), atol=1e-5)
    assert seen == [model] * 3 and "forward" not in vars(copy.deepcopy(model))


SOURCE = """
def forward(self, x):
    {first}
    for block in self.blocks:
        x = block(x)
    x = x * 2
    return cross_entropy(x)
"""


@pytest.mark.parametrize(
    ("first", "edit", "cut"),
    [("pass", "x * 2", 2), ("pass", "x * 3", None), ("peek = lambda: x", "x * 2", None), ("global y", "x * 2", None)],
    ids=["plain", "file edited since", "closure sees the tail's writes", "global"],
)
def test_a_function_is_cut_only_where_that_is_sure_to_change_nothing(tmp_path, first, edit, cut):
    path = tmp_path / "model.py"
    path.write_text(SOURCE.format(first=first))
    forward = runpy.run_path(str(path))["forward"]
    path.write_text(path.read_text().replace("x * 2", edit))
    assert getattr(tails.split(forward), "cut", None) == cut


def test_a_model_without_source_is_compiled_whole():
    scope = {}
    exec(SOURCE.format(first="pass"), scope)
    model = type("Typed", (Base,), {"forward": scope["forward"]})()
    route = routes.fastest(model, set())
    assert route.outer == [model] and not route.blocks
