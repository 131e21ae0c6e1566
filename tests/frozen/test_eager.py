"""The prepared launches that frozen layers make outside any compiler."""

import copy
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from fp8pass import calibrate, quantize_
from fp8pass._torch import replay
from fp8pass.frozen import modules
from fp8pass.ops.linear import eager_frozen
from fp8pass.recipes import FROZEN
from tests.harness import error


def frozen(name, inputs=1024, outputs=256):
    layer = nn.Linear(inputs, outputs).to("cuda", torch.bfloat16)
    quantize_(layer, name, filter="")
    if layer.calibrating:
        with calibrate(layer):
            layer(torch.randn(64, inputs, device="cuda").bfloat16())
    return layer


def on_the_cpu(layer, x):
    return copy.deepcopy(layer).cpu()(x.cpu()).cuda()


def kernels(call):
    call()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        call()
        torch.cuda.synchronize()
    return Counter(event.name for event in trace.events() if event.name.startswith("fp8pass_"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", FROZEN)
@torch.no_grad()
def test_a_few_tokens_take_one_launch(name):
    layer, x = frozen(name), torch.randn(4, 2, 1024, device="cuda").bfloat16()
    assert kernels(lambda: layer(x)) == {"fp8pass_packed_matmul": 1}
    assert layer(x).shape == (4, 2, 256) and error(layer(x), on_the_cpu(layer, x)) < 8e-3


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["float8", "int8", "int4_wo"])
@pytest.mark.parametrize("tokens", [1, 24, 70, 300])
def test_layers_of_one_shape_share_a_prepared_call_with_or_without_autograd(monkeypatch, name, tokens):
    monkeypatch.setattr(replay, "PREPARED", {})
    for layer in (frozen(name), frozen(name)):
        x = torch.randn(1024, tokens, device="cuda").bfloat16().t()
        with torch.no_grad():
            y = layer(x)
        assert error(y, on_the_cpu(layer, x)) < 8e-3 and torch.equal(layer(x.requires_grad_()).relu_(), y.relu())
    assert [prepared is not None for prepared in replay.PREPARED.values()] == [True]


@pytest.mark.gpu
@torch.no_grad()
def test_unaligned_inputs_autocast_and_cuda_graphs():
    layer, x = frozen("float8"), torch.randn(3 * 1024 + 1, device="cuda").bfloat16()[1:].view(3, 1024)
    want, x32 = layer(x.clone()), x.float()
    assert error(layer(x), want) < 8e-3
    with torch.autocast("cuda", torch.bfloat16):
        assert torch.equal(layer(x32), want)
    graph, static = torch.cuda.CUDAGraph(), torch.zeros_like(x)
    with torch.cuda.graph(graph):
        y = layer(static)
    static.copy_(x)
    graph.replay()
    assert torch.equal(y, want)


@pytest.fixture
def launches(monkeypatch):
    """Prepare calls on the CPU, with kernels that only note their name and arguments."""
    triton, noted = pytest.importorskip("triton"), []

    def compile_only(kernel, warmup, grid, **arguments):
        def run(*values):
            noted.append((kernel.fn.__name__, dict(zip(kernel.arg_names, values[9:], strict=True))))

        assert warmup
        return SimpleNamespace(run=run, function=None, packed_metadata=None)

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", torch._C._dynamo.guards._empty_strided_cpu)
    monkeypatch.setattr(eager_frozen, "scaled_mm", lambda x, w, *rest: torch.empty(len(x), w.shape[1], dtype=rest[3]))
    monkeypatch.setattr(replay, "PREPARED", {})
    monkeypatch.setattr(modules, "runs_eagerly", lambda x: True)
    return noted


@torch.no_grad()
def test_torchs_matmul_reads_what_the_quantize_wrote(launches, monkeypatch):
    def scaled_mm(x, w, x_scale, *rest):
        written = launches[0][1]
        assert (x.data_ptr(), x_scale.data_ptr()) == (written["out0"], written["out0_scale"])
        assert (x.shape, x.dtype, x_scale.shape, x_scale.dtype) == ((200, 64), w.dtype, (200, 1), torch.float32)
        return torch.ones(200, 32)

    monkeypatch.setattr(eager_frozen, "scaled_mm", scaled_mm)
    quantize_(layer := nn.Linear(64, 32).bfloat16(), filter="")
    assert layer(torch.randn(200, 64).bfloat16()).eq(1).all()


@pytest.mark.parametrize(
    ("name", "tokens", "expected"),
    [
        ("float8", 16, ["packed_matmul"]),
        ("float8_tensorwise", 32, ["packed_matmul"]),
        ("float8", 32, ["quantize_plain", "packed_matmul"]),
        ("float8", 300, ["quantize_plain"]),
        ("int8", 300, ["quantize_plain", "packed_matmul"]),
        ("int4_wo", 100, ["packed_matmul", "add_splits"]),
        ("int4_wo", 300, ["widen"]),
    ],
)
@torch.no_grad()
def test_a_prepared_call_passes_each_layers_own_addresses(launches, name, tokens, expected):
    for _ in range(2):
        quantize_(layer := nn.Linear(1024, 64).bfloat16(), name, filter="")
        x = torch.randn(2, tokens // 2, 1024).bfloat16()
        launches.clear()
        y = layer(x)
        assert [kernel.removeprefix("fp8pass_") for kernel, _ in launches] == expected
        assert (y.shape, y.dtype) == ((2, tokens // 2, 64), x.dtype)
        assert "widen" in expected or x.data_ptr() in launches[0][1].values()
        for arguments in (arguments for _, arguments in launches if "data" in arguments):
            assert (arguments["data"], arguments["scale"]) == tuple(part.data_ptr() for part in layer.weight.parts[:2])
        assert tokens > 128 or launches[-1][1]["out"] == y.data_ptr()
    assert len(replay.PREPARED) == 1
