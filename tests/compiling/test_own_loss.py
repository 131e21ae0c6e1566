"""Models whose one `forward` holds both the loop over the blocks and the loss."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8pass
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
    [(Gpt, 3), (LoopInHelper, 1), (LossInAModule, 1), (LoopAndLossInOneStatement, 3), (wrapped_gpt, 3)],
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


def test_a_forward_that_is_replaced_on_the_class_afterwards_is_the_one_that_runs(captured, monkeypatch):
    model, inputs, old = Gpt(), batch(), Gpt.forward
    fp8pass.compile_(model, "blocks")
    before = model(*inputs)
    monkeypatch.setattr(Gpt, "forward", lambda self, *args: 100 * old(self, *args))
    assert torch.allclose(model(*inputs), 100 * before)
