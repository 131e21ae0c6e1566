"""Write this folder's files with the layers of AutoAWQ 0.2.9, AutoGPTQ 0.7.1 and AutoRound 0.16.1.

Each file has a layer's state dict, and as `expected` the weight that the same layer multiplies by. The first two
libraries are archived, and their top-level modules no longer import, so those are skipped.
"""

import importlib
import importlib.util
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

OUTPUTS, INPUTS, GROUP = 32, 64, 32


def module(name):
    top = name.partition(".")[0]
    sys.modules.setdefault(top, importlib.util.module_from_spec(importlib.util.find_spec(top)))
    return importlib.import_module(name)


def write(name, make, bits=4, shuffled=False):
    groups = (torch.randperm(INPUTS) if shuffled else torch.arange(INPUTS)).int() // GROUP
    scales = (torch.rand(OUTPUTS, INPUTS // GROUP) / 2**bits + 0.01).half()
    zeros = torch.randint(1, 2**bits, scales.shape)
    linear = nn.Linear(INPUTS, OUTPUTS, bias=False)
    linear.weight.data = (torch.randint(2**bits, (OUTPUTS, INPUTS)) - zeros[:, groups]) * scales[:, groups].float()
    linear.half()
    layer = make(linear, scales, zeros.float(), groups, bits)
    tensors = {f"a.{key}": value.contiguous() for key, value in layer.state_dict().items()}
    expected = layer(torch.eye(INPUTS).half()[None])[0].T.contiguous()
    assert torch.equal(expected, linear.weight)
    save_file(tensors | {"expected": expected}, Path(__file__).with_name(f"{name}.safetensors"))


def awq(linear, scales, zeros, groups, bits):
    gemm = module("awq.modules.linear.gemm")
    gemm.TRITON_AVAILABLE = False
    return gemm.WQLinear_GEMM.from_linear(linear, bits, GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())


def gptq(name, **options):
    def make(linear, scales, zeros, groups, bits):
        layer = module(name).QuantLinear(bits, GROUP, INPUTS, OUTPUTS, bias=False)
        layer.device = "cpu"
        layer.pack(linear, scales, zeros, groups, **options)
        return layer

    return make


if __name__ == "__main__":
    torch.manual_seed(0)
    first = gptq("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    write("awq", awq)
    write("gptq", first)
    write("gptq_int8", first, bits=8)
    write("gptq_reordered", first, shuffled=True)
    write("gptq_v2", gptq("auto_round_extension.torch.qlinear_torch", device="cpu"))
