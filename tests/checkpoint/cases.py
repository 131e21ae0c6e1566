"""Small models and files for the checkpoint tests."""

import json
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from fp8pass import calibrate, quantize_
from fp8pass.frozen.calibration import still_calibrating

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


class Net(nn.Module):
    """Its widths leave partial edge blocks, and its head is tied."""

    def __init__(self, width=48, hidden=144):
        super().__init__()
        self.embed = nn.Embedding(20, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), nn.Linear(hidden, width, bias=False))
            for _ in range(2)
        )
        self.head = nn.Linear(width, 20, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("steps", torch.randint(100, ()))

    def forward(self):
        x = self.embed(torch.arange(20, device=self.embed.weight.device))
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


LAYERS = [f"blocks.{block}.{index}" for block in (0, 1) for index in (1, 2)]


def meta(build=Net, *args, **kwargs):
    with torch.device("meta"):
        return build(*args, **kwargs)


def frozen(recipe="float8", model=None, call=lambda model: model(), **options):
    model = Net().bfloat16() if model is None else model
    quantize_(model, recipe, **options)
    if still_calibrating(model):
        with calibrate(model):
            call(model)
    return model


def bits(model):
    return {
        key: (
            value.dtype,
            value.shape,
            None if value.is_meta else value.cpu().flatten().view(torch.uint8).numpy().tobytes(),
        )
        for key, value in model.state_dict().items()
    }


def values(layer, attribute="weight"):
    return layer.frozen_weight(attribute).dequantize(torch.float32)


def write(folder, tensors, config=None, metadata=None, name="model.safetensors"):
    folder.mkdir(exist_ok=True)
    save_file({key: value.contiguous().clone() for key, value in tensors.items()}, folder / name, metadata)
    if config is not None:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder / name


@contextmanager
def refused(model, match, error=ValueError):
    before = bits(model)
    with pytest.raises(error, match=match):
        yield
    assert bits(model) == before
