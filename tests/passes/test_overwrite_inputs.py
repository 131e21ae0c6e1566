"""In a checkpoint, a fused kernel stores its results over the matmuls' results that nothing else reads."""

import copy
import re

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8pass
from fp8pass.kernels.codegen.program import decode
from fp8pass.passes.post_grad import overwrite_inputs
from tests.harness import Module, calls, op_name, results

WIDTH, HIDDEN = 64, 3072


def gated(m, x):
    return m.down(F.silu(m.gate(x)) * m.up(x))


def reading_the_gate_later(m, x):
    gate = m.gate(x)
    return m.down(F.silu(gate) * m.up(x)) * gate.cumsum(-1)[:, :WIDTH]


def adapted(function=gated):
    sizes = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    layers = {name: nn.Linear(*size, bias=False) for name, size in sizes.items()}
    model = Module(lambda m, x: checkpoint(function, m, x, use_reentrant=False), **layers)
    config = peft.LoraConfig(r=16, target_modules=list(sizes), init_lora_weights=False)
    return peft.inject_adapter_in_model(config, model).bfloat16()


def run(model, x):
    return results(model, x, call=torch.compile(model, backend=fp8pass.fp8_backend("", when="always"), dynamic=True))


def overwritten(modules):
    kernels = [decode(node.args[0]) for gm in modules for node in calls(gm) if op_name(node) == "fp8pass.fused_rows"]
    return sum(output.overwrites is not None for kernel in kernels for output in kernel.outputs)


def test_the_backward_of_a_gated_mlp_allocates_only_its_matmuls_results(fake_cuda):
    run(adapted(), torch.randn(160, WIDTH).bfloat16())
    wide = re.findall(rf"empty_strided_cuda\(\(s\d+, {HIDDEN}\).*bfloat16", "".join(fake_cuda.code["backward"]))
    assert len(wide) == 3 and overwritten(fake_cuda.modules[1:]) == 3


def test_a_result_that_another_kernel_reads_is_left_alone(fake_cuda):
    fake_cuda.build = False
    run(adapted(reading_the_gate_later), torch.randn(160, WIDTH).bfloat16())
    kernels = [node for gm in fake_cuda.modules for node in calls(gm) if op_name(node) == "fp8pass.fused_rows"]
    taken = [
        n.args[1][out.overwrites] for n in kernels for out in decode(n.args[0]).outputs if out.overwrites is not None
    ]
    assert taken and not any(op_name(user) == "cumsum" for node in taken for user in node.users)


@pytest.mark.gpu
@pytest.mark.parametrize("function", [gated, reading_the_gate_later])
def test_it_changes_no_bit(graphs, monkeypatch, function):
    model, x = adapted(function).cuda(), torch.randn(4001, WIDTH, device="cuda").bfloat16()
    got, count = run(copy.deepcopy(model), x), overwritten(graphs.modules["backward"])
    torch.compiler.reset()
    monkeypatch.setattr(overwrite_inputs, "NARROWEST", 2 * HIDDEN)
    want = run(model, x)
    assert count == overwritten(graphs.modules["backward"]) > 0
    assert all(torch.equal(got[name], want[name]) for name in want)
