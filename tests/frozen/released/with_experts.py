"""The models whose files release 72ec0c0 wrote to the folder of that name. Never write them again."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

from tests.frozen.released import models

TOKENS = torch.arange(12)[None]


class GatedExperts(nn.Module):
    """It describes itself as transformers' experts do, so it multiplies in FP8 when it is frozen."""

    num_experts, has_gate, has_bias, is_transposed = 2, True, False, False

    def __init__(self):
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.randn(2, 32, 32) / 6)
        self.down_proj = nn.Parameter(torch.randn(2, 32, 16) / 4)

    def _apply_gate(self, h):
        gate, up = h.chunk(2, -1)
        return F.silu(gate) * up

    def _plain(self, x, choices, weights):
        each = self._apply_gate(x @ self.gate_up_proj.mT) @ self.down_proj.mT
        return each[choices[:, 0], torch.arange(len(x))] * weights

    @functools.wraps(_plain)
    def forward(self, *args):
        return self._plain(*args)


def build():
    return nn.ModuleDict({"layers": models.build(), "gated": GatedExperts()})


@torch.no_grad()
def outputs(model, x):
    rows = x.flatten(0, -2)
    gated = model["gated"](rows, torch.arange(len(rows))[:, None] % 2, torch.ones(len(rows), 1))
    return models.outputs(model["layers"], x) | {"gated": gated}


@torch.no_grad()
def denoise(model):
    x = torch.linspace(-1, 1, 64).view(1, 4, 4, 4)
    return model(x, timestep=torch.tensor([1]), class_labels=torch.tensor([1])).sample
