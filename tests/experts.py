"""A small mixture of experts, spelled with grouped matmuls."""

import importlib
import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.harness import Module

HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9
_GPU = [pytest.mark.gpu, pytest.mark.skipif(not HOPPER, reason="the grouped FP8 matmul needs compute capability 9")]
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=_GPU)])


class Experts(nn.Module):
    """No kernel has the default activation, so each of its stacks is converted alone."""

    def __init__(self, width, hidden, count, activation=torch.sigmoid):
        super().__init__()
        self.num_experts, self.activation = count, activation
        self.gate_up = nn.Parameter(torch.randn(count, 2 * hidden, width) / width**0.5)
        self.down = nn.Parameter(torch.randn(count, hidden, width) / hidden**0.5)  # stored as (in, out)

    def forward(self, x, offsets):
        gate, up = F.grouped_mm(x, self.gate_up.transpose(1, 2), offs=offsets).chunk(2, dim=-1)
        return F.grouped_mm(self.activation(gate) * up, self.down, offs=offsets)


class Mixture(nn.Module):
    """Top-2 routing that never chooses the second expert."""

    def __init__(self, width=32, hidden=48, count=4, activation=torch.sigmoid):
        super().__init__()
        self.router, self.experts = nn.Linear(width, count, bias=False), Experts(width, hidden, count, activation)

    def forward(self, x):
        tokens, ids = x.flatten(0, -2), torch.arange(self.experts.num_experts, device=x.device)
        weights, chosen = self.router(tokens).masked_fill(ids == 1, -torch.inf).softmax(-1).topk(2)
        ordered, order = chosen.flatten().sort(stable=True)
        offsets = (ordered <= ids[:, None]).sum(1, dtype=torch.int32)
        results = self.experts(tokens[order // 2], offsets)[order.argsort()]
        return (results.unflatten(0, (-1, 2)) * weights[..., None]).sum(1).view_as(x)


class Routed(Experts):
    """Experts with their routing, which take the router's choices so that no rounding can change them."""

    def __init__(self, spelling="gather", width=32, hidden=48, count=4, activation=F.silu):
        super().__init__(width, hidden, count, activation)
        self.spelling = spelling

    def forward(self, x, choices, weights):
        chosen, flat = operator.index(choices.shape[1]), choices.flatten()  # a constant, as the size of a topk is
        if self.spelling == "scatter":
            order = flat.argsort(stable=True)
            offsets = torch.histc(flat.float(), self.num_experts, 0, self.num_experts - 1).cumsum(0).int()
            token = order.div(chosen, rounding_mode="floor")
            results = super().forward(x.index_select(0, token), offsets) * weights.flatten()[order, None]
            return torch.zeros_like(x).index_add(0, token, results)
        ordered, order = flat.sort()
        offsets = torch.searchsorted(ordered, torch.arange(self.num_experts, device=x.device), right=True).int()
        results = super().forward(x[order // chosen], offsets)[order.argsort()]
        return (results.unflatten(0, (-1, chosen)) * weights[..., None]).sum(1)


def routed_batch(count, device="cpu", width=32, experts=(0, 2, 3)):
    """Tokens, two choices for each, and their weights."""
    choices = torch.tensor(experts)[torch.randint(len(experts), (count, 2))]
    return [t.to(device) for t in (torch.randn(count, width).bfloat16(), choices, torch.rand(count, 2).bfloat16())]


def family(name, width=32, hidden=48, implementation="grouped_mm", **changes):
    """The mixture-of-experts block of a transformers model with four experts, in bf16."""
    import transformers as hf

    kind, block, options = {
        "Qwen3-MoE": ("qwen3_moe", "Qwen3MoeSparseMoeBlock", {"num_experts": 4}),
        "Mixtral": ("mixtral", "MixtralSparseMoeBlock", {"num_local_experts": 4}),
        "DeepSeek-V3": ("deepseek_v3", "DeepseekV3MoE", {"n_routed_experts": 4, "n_group": 2, "topk_group": 2}),
        "gpt-oss": ("gpt_oss", "GptOssMLP", {"num_local_experts": 4}),
        "Llama 4": ("llama4_text", "Llama4TextMoe", {"num_local_experts": 4}),
    }[name]
    sizes = {"hidden_size": width, "intermediate_size": hidden, "moe_intermediate_size": hidden}
    config = hf.AutoConfig.for_model(
        kind, **sizes | options | {"num_experts_per_tok": 2} | changes, num_attention_heads=2
    )
    config._experts_implementation = implementation
    package = kind.removesuffix("_text")
    module = getattr(importlib.import_module(f"transformers.models.{package}.modeling_{package}"), block)(config)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=width**-0.5)
    return Module(first_result, block=module).bfloat16()


def first_result(model, x):
    result = model.block(x)
    return result[0] if isinstance(result, tuple) else result


FAMILIES = ["Qwen3-MoE", "Mixtral", "DeepSeek-V3", "gpt-oss", "Llama 4"]
