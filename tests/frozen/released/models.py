"""The model whose state dict, pickle and outputs release e95edcd wrote to this folder. Never write them again."""

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

NAMES = (
    *("float8", "float8_tensorwise", "float8_static", "float8_weight_only", "float8_cast", "float8_blockwise"),
    *("int8", "int8_wo", "int4_wo", "int4", "int4_w4a4", "llm_int8", "llm_int8_static"),
)
RECIPES = {
    **{rf"linears\.{name}$": name for name in NAMES},
    "calibrating": "float8_static",
    "conv1d": "int4_wo",
    "": "float8",
}
SPARED = "plain"


class Experts(nn.Module):
    num_experts = 2

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Parameter(torch.randn(2, 16, 32)), nn.Parameter(torch.randn(2, 32, 16))

    def forward(self, x):
        return sum(x @ up.t() @ down.t() for up, down in zip(self.up, self.down, strict=True))


def build():
    model = nn.ModuleDict(
        {
            "linears": nn.ModuleDict({name: nn.Linear(32, 16) for name in NAMES}),
            "calibrating": nn.Linear(32, 16, bias=False),
            "conv1d": Conv1D(24, 32),
            "experts": Experts(),
            "encoder": nn.TransformerEncoderLayer(32, 2, 16),
            "plain": nn.Linear(32, 4),
        }
    )
    model["calibrating"].weight.requires_grad_(False)
    return model.eval()


@torch.no_grad()
def outputs(model, x):
    layers = {**model["linears"], **{name: layer for name, layer in model.items() if name != "linears"}}
    return {name: layer(x) for name, layer in layers.items()}
