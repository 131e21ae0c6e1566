"""Small models, and the comparison of a rank's step with that of one process."""

import copy
from collections import Counter

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from tests.harness import QUANTIZED, Module, assert_close, eager_fp8, error

BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


class Gated(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate, self.up = nn.Linear(width, hidden, bias=False), nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.ffn = nn.RMSNorm(width), Gated(width, 2 * width)

    def forward(self, x):
        return x + self.ffn(self.norm(x))


def gated_layers(*indices):
    return [f"blocks.{index}.ffn.{name}" for index in indices for name in ("gate", "up", "down")]


def stack(depth, width):
    def forward(model, x):
        for block in model.blocks:
            x = block(x)
        return x

    return Module(forward, blocks=nn.ModuleList(Block(width) for _ in range(depth)))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def step(call, x, grad):
    x = x.detach().requires_grad_()
    output = call(x)
    output.backward(grad.to(output.dtype))
    return {"output": output.detach().float() + 0, "input": x.grad.float() + 0}  # this waits for any collective


def gradients(model):
    named = {name.replace("_checkpoint_wrapped_module.", ""): p for name, p in model.named_parameters()}
    return {name: whole(parameter.grad).float() for name, parameter in named.items()}


class Case:
    """A batch, this rank's part of it, and what one process makes of all of it."""

    def __init__(self, model, layers, device, width, *, split=None, dtype=torch.float32, recipe="rowwise_fp8_wgrad"):
        """`split` lists the meshes that divide the batch and the sequence."""
        self.split, self.device = split or {}, device
        model.bfloat16().float().to(device)  # so that mixed precision starts from the same values
        x, grad = (torch.randn(4, 10, width).to(device, dtype) for _ in range(2))
        twins = [eager_fp8(model, layers, recipe) if layers else copy.deepcopy(model), copy.deepcopy(model)]
        self.want, self.unquantized = (step(twin.to(dtype), x, grad) | gradients(twin) for twin in twins)
        self.batch, self.x, self.grad = (x, grad), self.mine(x), self.mine(grad)
        # On a GPU, compiled kernels round otherwise than eager ones, and FP8 magnifies that.
        self.budget = 0.06 if device == "cuda" else 5e-3 if dtype == torch.float32 else 0.04

    def mine(self, tensor):
        for axis, mesh in self.split.items():
            tensor = tensor.chunk(mesh.size(), axis)[mesh.get_local_rank()]
        return tensor.clone(memory_format=torch.contiguous_format)

    def run(self, call):
        return step(call, self.x, self.grad)

    def check(self, model, call):
        model.zero_grad()
        replicas = self.split[0].size() if 0 in self.split else 1  # data parallelism averages the gradients
        got = self.run(call) | {name: grad * replicas for name, grad in gradients(model).items()}
        want, unquantized = (
            found | {key: self.mine(found[key]) for key in ("output", "input")}
            for found in (self.want, self.unquantized)
        )
        assert_close(got, want, self.budget)
        assert max(error(got[name], unquantized[name]) for name in got) > 2 * QUANTIZED

    def traffic(self, call):
        """How often a step calls each collective, and the bytes that this rank gives to its all-gathers."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            self.run(call)
        events = [event for event in profile.profiler.kineto_results.events() if event.name().startswith("c10d::")]
        sizes = {"unsigned char": 1, "c10::BFloat16": 2, "float": 4}
        gathers = [event for event in events if "gather" in event.name() and event.shapes()[1]]
        sent = sum(torch.Size(event.shapes()[1]).numel() * sizes[event.dtypes()[1]] for event in gathers)
        return Counter(event.name() for event in events), sent

    def check_collectives(self, call, plain, expected):
        """The counts are those of the same model without fp8pass. Returns the bytes gathered, as a share of its."""
        if dist.get_world_size() == 1:  # it skips most collectives
            return None
        self.run(plain)
        (counts, sent), (plain_counts, plain_sent) = self.traffic(call), self.traffic(plain)
        assert counts == plain_counts, (counts, plain_counts)
        assert counts.total() == expected, counts
        return sent / plain_sent if plain_sent else None

    def check_nothing_is_kept(self, call):
        """Of the tensors as large as a weight that the forward saves, none still has storage when it is over."""
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda value: saved.append(value) or value, lambda value: value):
            output = call(self.x.detach().requires_grad_())
        large = [tensor for tensor in saved if tensor.numel() >= 2**16]
        assert large and not [(tensor.shape, tensor.dtype) for tensor in large if tensor.untyped_storage().nbytes()]
        output.backward(self.grad)


def world(device):
    return init_device_mesh(device, (dist.get_world_size(),))


def shard(model, mesh, **options):
    for module in [*getattr(model, "blocks", ()), model]:
        fully_shard(module, mesh=mesh, **options)
    return model
