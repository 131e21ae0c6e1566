"""What frozen layers get from torch.compile with no backend of ours, which is how transformers compiles decoding."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8pass
from tests.experts import family, routed_batch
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
def test_each_layout_gets_its_own_graph():
    def backend(gm, inputs):
        graphs.append(gm)
        return gm

    graphs, x = [], torch.randn(4, 32)
    call = torch.compile(lambda layer: layer(x), backend=backend, fullgraph=True, dynamic=False)
    layers = nn.ModuleList(nn.Linear(32, outputs, bias=False) for outputs in (16, 16, 48, 16))
    fp8pass.quantize_(layers, {"3": "int4_wo", "": "float8"}, filter="")
    for layer, count in zip(layers, (1, 1, 2, 3), strict=True):
        assert torch.equal(call(layer), layer(x)) and len(graphs) == count


def traced(model):
    return torch.compile(model, backend="eager")


@torch.no_grad()
def test_compiled_code_notices_a_weight_that_has_moved():
    fp8pass.quantize_(model := nn.Sequential(nn.Linear(32, 16, bias=False)), filter="")
    compiled, x = traced(model), torch.randn(4, 32)
    assert torch.equal(compiled(x), model(x))
    model.to("meta")
    with pytest.raises(RuntimeError, match="features on meta"):
        compiled(x)


@pytest.mark.parametrize("wrap", [lambda call: call, traced], ids=["eager", "compiled"])
@pytest.mark.parametrize("kind", ["linear", "experts"])
@torch.no_grad()
def test_a_weight_of_another_recipe_is_refused_and_one_of_its_own_is_used(kind, wrap):
    def build(recipe):
        module = nn.Linear(32, 16) if kind == "linear" else family("Mixtral").block.experts
        fp8pass.quantize_(nn.Sequential(module), recipe, filter="")
        return module

    inputs = (torch.randn(4, 32),) if kind == "linear" else tuple(routed_batch(5))
    model, alike, unlike = map(build, ("float8", "float8", "int8"))
    call = wrap(lambda: model(*inputs))
    call()
    model._parameters.update(alike.named_parameters())  # as functional_call swaps them
    assert torch.equal(call(), alike(*inputs))
    model._parameters.update(unlike.named_parameters())
    with pytest.raises(RuntimeError, match=r"must be e4m3 of shape .* given int8"):
        call()
