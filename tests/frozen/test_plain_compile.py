"""What frozen layers get from torch.compile with no backend of ours, which is how transformers compiles decoding."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8pass
from tests.harness import Module, error


def mlp(device="cpu", recipe="float8"):
    def forward(m, x):
        h = F.rms_norm(x, (1024,))
        return m.down(F.silu(m.gate(h)) * m.up(h))

    layers = {name: nn.Linear(1024, 1024, bias=False) for name in ("gate", "up", "down")}
    fp8pass.quantize_(model := Module(forward, **layers).to(device, torch.bfloat16), recipe, filter="")
    return model, torch.randn(1, 2, 1024, device=device).bfloat16()


@torch.no_grad()
def test_inference_shares_launches_and_fuses_quantizes(fake_cuda):
    (model, x), fake_cuda.build = mlp(), False
    torch.compile(model, backend=fake_cuda.inductor, fullgraph=True)(x)
    assert fake_cuda.launches("forward") == {"quantize_norm": 1, "quantize_pointwise": 1, "packed_matmul": 2}


def test_a_graph_with_a_backward_is_left_alone(fake_cuda):
    (model, x), fake_cuda.build = mlp(), False
    torch.compile(model, backend=fake_cuda.inductor, fullgraph=True)(x.requires_grad_())
    assert fake_cuda.launches("forward") == {"quantize_plain": 2, "packed_matmul": 3}


@torch.no_grad()
def test_our_backends_options_still_decide_for_it(fake_cuda):
    (model, x), fake_cuda.build = mlp(), False
    torch.compile(model, backend=fp8pass.fp8_backend(exclude="", fuse=False), fullgraph=True)(x)
    assert fake_cuda.launches("forward") == {"quantize_plain": 3, "packed_matmul": 3}


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["float8", "int4_wo"])
@torch.no_grad()
def test_the_results_are_those_of_eager_calls(recipe):
    model, x = mlp("cuda", recipe)
    assert error(torch.compile(model, fullgraph=True)(x), model(x)) < 0.03


@torch.no_grad()
def test_no_guard_reads_a_weights_parts_and_yet_each_layout_gets_its_own_graph():
    def backend(gm, inputs):
        graphs.append(gm)
        return gm

    graphs, x = [], torch.randn(4, 32)
    call = torch.compile(lambda layer: layer(x), backend=backend, fullgraph=True, dynamic=False)
    layers = nn.ModuleList(nn.Linear(32, outputs, bias=False) for outputs in (16, 16, 48, 16))
    fp8pass.quantize_(layers, {"3": "int4_wo", "": "float8"}, filter="")
    for layer, count in zip(layers, (1, 1, 2, 3), strict=True):
        assert torch.equal(call(layer), layer(x)) and len(graphs) == count
    entries = torch._dynamo.eval_frame._debug_get_cache_entry_list(call.__wrapped__)
    guards = "".join(str(entry.guard_manager) for entry in entries)
    assert "frozen_call" in guards and not any(part in guards for part in ("'].codes", "'].scale", "'].offset"))
