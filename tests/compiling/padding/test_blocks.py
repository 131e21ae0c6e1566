"""A block that may read the padding still gets it, and the report says why."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import fp8pass
from tests import zoo
from tests.compiling.padding.cases import SIZES, causal, checkpointed, padded, padding_notes, step, unconverted
from tests.harness import assert_close, count_ops, error

pytestmark = pytest.mark.filterwarnings("ignore:.*selects no layer")


def lfm2(*layer_types):
    sizes = {key: value for key, value in SIZES.items() if key != "head_dim"}
    return causal(hf.Lfm2Config(**sizes, layer_types=list(layer_types), block_auto_adjust_ff_dim=False))


class Centred(nn.Module):
    """It leaks the padding into the real positions."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x - x.mean(1, keepdim=True))


def with_mixing_block():
    model = checkpointed()
    model.model.layers[1].mlp = Centred(model.model.layers[1].mlp)
    return model


NOT_SKIPPED = {
    "convolution first": (lambda: lfm2("conv", "full_attention"), "no boolean attention mask"),
    "convolution last": (lambda: lfm2("full_attention", "conv"), "no boolean attention mask"),
    "recurrent": (lambda: causal(hf.MambaConfig(**zoo.TEXT, state_size=4, use_cache=False)), "no boolean attention"),
    "mean over the row": (with_mixing_block, "calls mean"),
    "eager attention": (lambda: causal(hf.LlamaConfig(**SIZES, attn_implementation="eager")), "sdpa"),
}


@pytest.mark.parametrize("name", NOT_SKIPPED)
def test_a_block_that_may_read_padding_gets_it_and_the_report_says_why(captured, name):
    build, reason = NOT_SKIPPED[name]
    model = build()
    plain, backend = unconverted(model)
    for batch in (padded((6, 2), "left"), padded((6, 3))):
        assert_close(step(model, batch), step(plain, batch), 1e-4)
    assert not backend.report().padding_skipped and reason in " ".join(padding_notes(backend))


def test_a_hook_inside_a_block_runs_once_for_a_call_and_costs_one_whole_batch(captured):
    model, batch, seen = causal(hf.LlamaConfig(**SIZES)), padded(), []
    model.model.layers[0].mlp.register_forward_hook(lambda *_: seen.append(1))
    backend, skipped = fp8pass.compile_(model), []
    for _ in range(2):
        step(model, batch)
        skipped.append(backend.report().padding_skipped)
    assert len(seen) == 2 and skipped[0] == 0 < skipped[1]


class Block(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.qkv, self.extra = nn.Linear(32, 96), extra

    def forward(self, x, mask):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return self.extra(x + F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))


class Encoder(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.blocks = nn.ModuleList(Block(extra) for _ in range(2))

    def forward(self, x, attention_mask):
        for block in self.blocks:
            x = block(x, attention_mask[:, None, None].bool())
        return x


BY_TOKEN = {
    "norm": lambda x: F.layer_norm(x, (32,)).softmax(-1),
    "flattened": lambda x: (x.flatten(0, 1) @ torch.eye(32).flip(0)).view(x.shape),
    "halves": lambda x: torch.cat(x.chunk(2, -1)[::-1], -1) * torch.ones(x.shape[0], x.shape[1], 1),
}
ACROSS_TOKENS = {
    "shift": lambda x: F.pad(x, (0, 0, 1, -1)),
    "roll": lambda x: x.roll(1, 1),
    "cumsum": lambda x: x.cumsum(1),
    "over rows": lambda x: x.softmax(0),
    "over all": lambda x: x / x.abs().max(),
    "length": lambda x: x / x.shape[1],
    "row count": lambda x: x * x.shape[0],
    "positions": lambda x: x + torch.arange(x.shape[1])[:, None],
    "first token": lambda x: x + x[:, :1],
    "scrambled": lambda x: x.transpose(1, 2).reshape(x.shape),
    "rows swapped": lambda x: x.reshape(x.shape[1], x.shape[0], -1).transpose(0, 1),
}


@pytest.mark.parametrize("name", [*BY_TOKEN, *ACROSS_TOKENS])
def test_the_graph_decides_whether_a_block_treats_each_token_by_itself(captured, name):
    model, mask = Encoder((BY_TOKEN | ACROSS_TOKENS)[name]), padded()["attention_mask"]
    plain, backend = unconverted(model, skip_padding=True)
    x = torch.randn(3, 23, 32)
    assert error(model(x, mask)[mask.bool()], plain(x, mask)[mask.bool()]) < 1e-5
    assert (backend.report().padding_skipped > 0) == (name in BY_TOKEN) == (not padding_notes(backend))
    assert not count_ops(*captured)["scaled_dot_product_attention"]
