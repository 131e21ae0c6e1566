import math
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fp8pass import StableEmbedding, use_32bit_optimizer_state


def test_it_starts_xavier_uniform_and_normalises_in_fp32():
    embedding, tokens = StableEmbedding(300, 100, padding_idx=0, dtype=torch.bfloat16), torch.arange(300)
    assert embedding.weight.abs().max().item() == pytest.approx(math.sqrt(6 / 400), rel=0.01)
    assert not embedding.weight[0].any()
    assert torch.equal(embedding(tokens), F.layer_norm(embedding.weight.float(), (100,)).bfloat16())


def test_it_works_without_bitsandbytes(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    assert use_32bit_optimizer_state(StableEmbedding(4, 4)) is False
    with pytest.raises(TypeError, match="pass the embedding module itself"):
        use_32bit_optimizer_state(nn.ReLU())


def test_an_8bit_optimizer_keeps_32_bits_for_registered_embeddings():
    optim = pytest.importorskip("bitsandbytes.optim")
    layers = nn.ModuleList([StableEmbedding(100, 64), nn.Embedding(100, 64), nn.Embedding(100, 64)])
    assert use_32bit_optimizer_state(layers[1])
    optimizer = optim.Adam8bit(layers.parameters())
    sum(layer(torch.arange(9)).square().sum() for layer in layers).backward()
    optimizer.step()
    assert [optimizer.state[layer.weight]["state1"].dtype for layer in layers] == [torch.float32] * 2 + [torch.uint8]
