"""Models that keep their settings and state in containers of their own."""

from collections import Counter

import pytest
import torch
from torch import nn

from fp8pass import explain
from tests.harness import Module

diffusers = pytest.importorskip("diffusers")
pytestmark = pytest.mark.usefixtures("no_forecast")


def video_transformer():
    sizes = {"text_dim": 16, "freq_dim": 16, "ffn_dim": 64, "num_layers": 1, "rope_max_seq_len": 8}
    model = diffusers.WanTransformer3DModel((1, 2, 2), 2, 24, 2, 2, **sizes)
    return model, (torch.randn(1, 2, 1, 4, 4), torch.tensor([5.0]), torch.randn(1, 3, 16))


def image_transformer():
    sizes = {"joint_attention_dim": 16, "caption_projection_dim": 32, "pooled_projection_dim": 16, "out_channels": 2}
    model = diffusers.SD3Transformer2DModel(8, 2, 2, 1, 16, 2, pos_embed_max_size=8, **sizes)
    return model, (torch.randn(1, 2, 8, 8), torch.randn(1, 3, 16), torch.randn(1, 16), torch.tensor([5.0]))


def unet():
    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("UpBlock2D",)}
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32,), layers_per_block=1, cross_attention_dim=16, **blocks
    )
    return model, (torch.randn(1, 4, 4, 4), torch.tensor([5.0]), torch.randn(1, 3, 16))


@pytest.mark.parametrize("build", [video_transformer, image_transformer, unet])
def test_a_diffusers_model_can_read_its_config(build):
    model, inputs = build()
    config = model.config
    report = explain(model, *inputs, recipe="float8")
    assert report.converted and 0 < report.totals.output_error < 0.1 and model.config is config


def test_subclasses_of_containers_are_left_as_they_were():
    class History(list):
        def last(self):
            return self[-1]

    def forward(m, x):
        m.calls["forward"] += 1
        m.history.append(x * m.history[0])
        return m.a(m.history.last())

    model = Module(forward, a=nn.Linear(32, 32), calls=Counter(built=1), history=History([2]))
    assert explain(model, torch.randn(4, 32)).converted == ["a"]
    assert model.calls == {"built": 1} and model.history == [2] and type(model.history) is History
