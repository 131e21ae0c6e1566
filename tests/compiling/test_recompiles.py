"""Blocks share their code where they can, and one that keeps recompiling goes eager around its linears."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8pass
from fp8pass import progress
from fp8pass.compiling.kv_cache import Window
from tests import zoo
from tests.compiling.padding.cases import padded
from tests.harness import Block, Net, assert_close, block_layers, count_ops, eager_fp8, error, results


class Chunked(Block):
    def forward(self, x):
        return torch.cat([super(Chunked, self).forward(chunk) for chunk in x.split(8)])


class Checkpointing(Net):
    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x


@pytest.mark.parametrize("kind", [Net, Checkpointing])
def test_a_block_that_keeps_recompiling_stops_and_its_linears_stay_converted(captured, kind):
    model = kind(2, Chunked)
    twin, counts = eager_fp8(model, block_layers(0, 1)), []
    backend = fp8pass.compile_(model, "blocks", when="always")
    for chunks in range(1, 9):
        x = torch.randn(8 * chunks + 3, 32) / 4
        assert_close(results(model, x), results(twin, x), 1e-4)
        counts.append(len(captured))
    assert counts[-1] == counts[-4] <= 8 and "Chunked kept being compiled" in str(backend.report().notes)


def test_sizes_that_vary_for_the_first_time_are_no_reason_to_stop(captured):
    backend = fp8pass.compile_(model := Net(), "blocks", when="always")
    for shape in ((2, 3, 4), (2, 3, 5), (2, 6, 5), (7, 6, 5), (7, 6, 9), (3, 3, 3)):
        model(torch.randn(*shape, 32, requires_grad=True))
    assert "kept being" not in str(backend.report().notes) and len(captured) == 4


class Dropping(Block):
    def forward(self, x):
        return x + x.new_empty(len(x), 1).bernoulli_(self.keep).div_(self.keep) * self.b(self.a(x)).sigmoid()


def test_blocks_with_their_own_drop_probabilities_share_code_and_keep_them(graphs):
    model, x, seen = Net(5, Dropping), torch.randn(4000, 32, requires_grad=True), []
    for index, block in enumerate(model.blocks):
        block.keep = 0.9 - 0.15 * index
        block.register_forward_hook(lambda block, args, y: seen.append(float((y != args[0]).any(1).float().mean())))
    fp8pass.compile_(model, "blocks", when="always")
    model(x).sum().backward()
    assert graphs.forward["_scaled_mm"] == 4 and seen == pytest.approx([block.keep for block in model.blocks], abs=0.03)


def test_a_run_with_padded_training_and_evaluation_takes_six_graphs(captured):
    model = zoo.llama()[0]
    fp8pass.compile_(model, when="always")
    for training in (True, False, True):
        for lengths in ((20, 9), (7, 31), (12, 5, 8)):
            with torch.set_grad_enabled(training):
                model.train(training)(**padded(lengths))
    assert len(captured) <= 6


def test_arithmetic_on_the_layer_index_is_each_blocks_own_also_with_a_cache(graphs):
    graphs.generate_code = True

    class Alternating(nn.Module):
        def __init__(self, layer_idx):
            super().__init__()
            self.layer_idx = layer_idx

        def forward(self, x):
            return x * ((self.layer_idx % 2) * 0.5 + (-1) ** self.layer_idx)

    model = zoo.llama(use_cache=True, initializer_range=0.2)[0].eval()
    for index, layer in enumerate(model.model.layers):
        layer.mlp = Alternating(index)
    with torch.no_grad():
        want = copy.deepcopy(model)(zoo.tokens()).logits
        fp8pass.compile_(model, "q_proj", when="always", regional=True)
        got = model(zoo.tokens())
    assert error(got.logits, want) < 0.15 and graphs.forward["_scaled_mm"] == 2
    assert any(isinstance(value, hf.Cache) for value in got.values())


def test_a_write_to_a_window_is_seen_by_every_way_of_reading_it():
    window = Window(["a", "b"], 1)
    window[1] = "c"
    assert (window[-1], list(window), "c" in window) == ("c", ["a", "c"], True)
    window[-1] = "d"
    assert window[1] == "d"


def test_a_terminal_shows_what_is_being_compiled(captured, monkeypatch):
    shown, status = [], progress.status
    monkeypatch.setattr(progress, "status", lambda text: shown.append(text) or status(text))
    monkeypatch.setenv("FORCE_COLOR", "1")
    fp8pass.compile_(model := Net(), "blocks")
    model(torch.randn(4, 32, requires_grad=True))
    assert shown == ["fp8pass: compiling Block for training"] and count_ops(*captured)["fp8pass.linear"] == 2
