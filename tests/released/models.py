"""The models whose pickles, plans and results release e95edcd wrote to this folder. Never write them again."""

import torch
from torch import nn

RECIPES = {"first": "rowwise_fp8_wgrad", "subclass": "tensorwise", "blocks": "blockwise", "": "rowwise"}


class Subclass(nn.Linear):
    pass


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.subclass = nn.Linear(16, 32), Subclass(32, 16, bias=False)
        self.blocks, self.rest, self.plain = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        for layer in self.children():
            x = layer(x)
        return x


def results(model, x):
    model.zero_grad()
    output = model(x)
    output.backward(torch.ones_like(output).cumsum(0).cos())
    return {"output": output.detach(), **{name: weight.grad for name, weight in model.named_parameters()}}


def wide():
    """On the meta device. An H100 runs `up` in FP8 from a few thousand tokens on, and `narrow` never."""
    layers = {"up": nn.Linear(4096, 14336, device="meta"), "narrow": nn.Linear(14336, 64, device="meta")}
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer.bfloat16())
    return model
