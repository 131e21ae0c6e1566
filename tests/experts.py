"""A small mixture of experts, spelled with grouped matmuls."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9
_GPU = [pytest.mark.gpu, pytest.mark.skipif(not HOPPER, reason="the grouped FP8 matmul needs compute capability 9")]
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=_GPU)])


class Experts(nn.Module):
    def __init__(self, width, hidden, count):
        super().__init__()
        self.num_experts = count
        self.gate_up = nn.Parameter(torch.randn(count, 2 * hidden, width) / width**0.5)
        self.down = nn.Parameter(torch.randn(count, hidden, width) / hidden**0.5)  # stored as (in, out)

    def forward(self, x, offsets):
        gate, up = F.grouped_mm(x, self.gate_up.transpose(1, 2), offs=offsets).chunk(2, dim=-1)
        return F.grouped_mm(F.silu(gate) * up, self.down, offs=offsets)


class Mixture(nn.Module):
    """Top-2 routing that never chooses the second expert."""

    def __init__(self, width=32, hidden=48, count=4):
        super().__init__()
        self.router, self.experts = nn.Linear(width, count, bias=False), Experts(width, hidden, count)

    def forward(self, x):
        tokens, ids = x.flatten(0, -2), torch.arange(self.experts.num_experts, device=x.device)
        weights, chosen = self.router(tokens).masked_fill(ids == 1, -torch.inf).softmax(-1).topk(2)
        ordered, order = chosen.flatten().sort(stable=True)
        offsets = (ordered <= ids[:, None]).sum(1, dtype=torch.int32)
        results = self.experts(tokens[order // 2], offsets)[order.argsort()]
        return (results.unflatten(0, (-1, 2)) * weights[..., None]).sum(1).view_as(x)
