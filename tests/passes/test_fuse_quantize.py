"""What is folded into the quantize kernels, however it is spelled, and that folding changes no result."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers import LlamaConfig, Qwen2Config
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm
from transformers.models.qwen2.modeling_qwen2 import Qwen2DecoderLayer

import fp8pass
from fp8pass.demo import llama
from tests.harness import Module, assert_close, assert_fp8, calls, compile_and_run, eager_fp8, op_name, results

WIDTH = 64


def inputs(device, dtype=torch.bfloat16):
    return torch.randn(3, 11, WIDTH, device=device).to(dtype)


def check(model, x, budget=0.02, dynamic=None):
    """Against the same FP8 layers run eagerly. A last bit of bf16 can flip an FP8 rounding, hence the budget."""
    model = model.to(x)
    exact = results(eager_fp8(model, [name for name, m in model.named_modules() if isinstance(m, nn.Linear)]), x)
    rounding_like_eager = {"options": {"emulate_precision_casts": True}, "dynamic": dynamic}
    got, want, report = compile_and_run(model, x, share=False, compile_options=rounding_like_eager)
    assert not report.skipped
    assert_fp8(got, want)
    assert_close(got, exact, budget)


def diffusers_norm():
    return pytest.importorskip("diffusers.models.normalization").RMSNorm(WIDTH, 1e-6)


NORMS = {
    "nn.RMSNorm": lambda: nn.RMSNorm(WIDTH, 1e-6),
    "nn.LayerNorm": lambda: nn.LayerNorm(WIDTH),
    "transformers' Llama": lambda: LlamaRMSNorm(WIDTH),
    "transformers' Gemma": lambda: GemmaRMSNorm(WIDTH),
    "diffusers": diffusers_norm,
}


@pytest.mark.parametrize("kind", NORMS)
def test_a_residual_add_and_norm_fuse_both_ways(graphs, device, kind):
    def forward(m, x):
        x = x + m.a(x)
        return x + m.b(m.norm(x))

    norm = NORMS[kind]()
    for parameter in norm.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    check(Module(forward, a=nn.Linear(WIDTH, WIDTH), b=nn.Linear(WIDTH, WIDTH, bias=False), norm=norm), inputs(device))
    column_sums = " column_sum" * (1 + len(list(norm.parameters())))  # a's bias, and the norm's own gradients
    assert graphs.kernels("forward") == {"norm: quantize store": 1}
    assert graphs.kernels("backward") == {f"norm: quantize{column_sums} store": 1}
    assert (graphs.backward["fp8pass.add_partials"], graphs.backward["sum.dim_IntList"]) == (1, 0)
    assert not any(graphs.forward[op] for op in ("rsqrt", "mean.dim", "var_mean.correction"))


@pytest.mark.parametrize("dynamic", [False, True])
def test_adaptive_layer_norm_fuses_with_its_modulation(graphs, device, dynamic):
    def forward(m, x):
        shift, scale = x[:, 0].repeat(1, 2).sin().chunk(2, dim=1)
        return m.a(F.layer_norm(x + m.positions[: x.shape[1]], (WIDTH,)) * (1 + scale[:, None]) + shift[:, None])

    model = Module(forward, a=nn.Linear(WIDTH, 48, bias=False), positions=nn.Parameter(torch.randn(20, WIDTH)))
    check(model, inputs(device), dynamic=dynamic)
    assert sum(graphs.kernels("forward").values()) == 1 and not graphs.forward["rsqrt"]


def gated(activation):
    layers = {name: nn.Linear(WIDTH, 96, bias=False) for name in ("gate", "up")}
    return Module(lambda m, x: m.down(activation(m.gate(x)) * m.up(x)), **layers, down=nn.Linear(96, WIDTH, bias=False))


def fused_gate_up():
    def forward(m, x):
        gate, up = m.gate_up(x).chunk(2, dim=-1)
        return m.down(F.silu(gate) * up)

    return Module(forward, gate_up=nn.Linear(WIDTH, 192, bias=False), down=nn.Linear(96, WIDTH, bias=False))


def plain(activation):
    return Module(
        lambda m, x: m.down(activation(m.up(x))), up=nn.Linear(WIDTH, 96), down=nn.Linear(96, WIDTH, bias=False)
    )


def written_out_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * torch.pow(x, 3.0))))


# The model, and the outputs of its one backward kernel: a gated one also casts its product for the weight gradient.
ACTIVATIONS = {
    "SwiGLU": (lambda: gated(F.silu), "quantize store"),
    "GeGLU": (lambda: gated(lambda x: F.gelu(x, approximate="tanh")), "quantize store"),
    "fused gate_up": (fused_gate_up, "quantize store"),
    "GELU": (lambda: plain(F.gelu), "quantize column_sum"),
    "GELU written out": (lambda: plain(written_out_gelu), "quantize column_sum"),
    "squared ReLU": (lambda: plain(lambda x: F.relu(x).square()), "quantize column_sum"),
}


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_an_activation_fuses_both_ways_and_takes_the_bias_gradient_along(graphs, device, kind):
    build, backward = ACTIVATIONS[kind]
    got, want, _ = compile_and_run(build().to(device, torch.bfloat16), inputs(device))
    assert_fp8(got, want)
    assert [name.split()[:2] for name in graphs.kernels("forward").elements()] == [["pointwise:", "quantize"]]
    assert graphs.kernels("backward") == {f"pointwise: {backward}": 1}
    assert not any(graphs.forward[op] + graphs.backward[op] for op in ("exp", "sigmoid", "tanh", "erf", "cat"))


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_fusing_an_activation_changes_no_result(graphs, kind):
    check(ACTIVATIONS[kind][0](), inputs("cpu", torch.float32), budget=3e-3)


def decoder(kind):
    shape = llama.Shape(WIDTH, 224, heads=4, kv_heads=2, layers=2, batch=3, sequence=11)
    if kind == "own":
        return llama.Stack(shape)
    config_class, layer_class = {"Llama": (LlamaConfig, LlamaDecoderLayer), "Qwen": (Qwen2Config, Qwen2DecoderLayer)}[
        kind
    ]
    config = config_class(
        hidden_size=WIDTH,
        intermediate_size=224,
        num_attention_heads=4,
        num_key_value_heads=2,
        attn_implementation="sdpa",
    )
    stack = llama.Stack(shape, lambda shape: layer_class(config, 0))
    stack.cos, stack.sin = stack.cos[None], stack.sin[None]
    return stack


@pytest.mark.parametrize("kind", ["own", "Llama", "Qwen"])
def test_decoder_layers_get_the_same_fusions(graphs, device, kind):
    got, want, _ = compile_and_run(decoder(kind).to(device, torch.bfloat16), inputs(device))
    assert_fp8(got, want)
    assert graphs.kernels("forward") == {"norm: quantize": 1, "norm: quantize store": 3, "pointwise: quantize": 2}
    backward = graphs.kernels("backward")
    assert (backward["norm: quantize column_sum store"], backward["pointwise: quantize store"]) == (3, 2)
    assert (graphs.forward["_scaled_mm"], graphs.backward["_scaled_mm"]) == (14, 16)


def test_an_unknown_op_leaves_no_fp32_temporary(graphs):
    check(plain(lambda x: (F.softplus(x.float()) * x.float()).to(x.dtype) * 2), inputs("cpu"))
    fused = [node for node in calls(graphs.modules["forward"][0]) if op_name(node) == "fp8pass.fused_rows"]
    assert all(source.meta["val"].dtype == torch.bfloat16 for node in fused for source in node.args[1])


def test_dropout_keeps_one_mask_for_forward_and_backward(graphs, device):
    graphs.generate_code = True
    model = Module(lambda m, x: m.a(F.dropout(x, 0.5)), a=nn.Linear(WIDTH, WIDTH, bias=False)).to(
        device, torch.bfloat16
    )
    nn.init.eye_(model.a.weight)
    x = torch.ones(32, WIDTH, device=device, dtype=torch.bfloat16, requires_grad=True)
    y = torch.compile(model, backend=fp8pass.fp8_backend("", when="always"))(x)
    y.sum().backward()
    assert set(y.unique().tolist()) == {0, 2} and torch.equal(x.grad, y)
    assert torch.equal(model.a.weight.grad, y.sum(0).expand(WIDTH, -1))


OPERATIONS = [
    lambda m, a, b: a + b,
    lambda m, a, b: a * b.sigmoid(),
    lambda m, a, b: a - b.mean(-1, keepdim=True),
    lambda m, a, b: F.layer_norm(a, (WIDTH,), m.vector),
    lambda m, a, b: a * m.vector + b[:, :1],
    lambda m, a, b: a + b.mean((0, 1)),
    lambda m, a, b: a.transpose(0, 1).tanh().contiguous().transpose(0, 1),
    lambda m, a, b: torch.cat([a[..., :16].tanh(), b[..., 16:]], -1),
    lambda m, a, b: F.rms_norm(a.unflatten(-1, (4, 16)), (16,)).flatten(-2) + b.cos(),
    lambda m, a, b: m.layers[0](a),
    lambda m, a, b: m.layers[1](a) + b,
    lambda m, a, b: m.layers[2](a.tanh() + b),
]
STEPS = st.tuples(st.sampled_from(range(len(OPERATIONS))), st.integers(1, 3), st.integers(1, 4))


@settings(max_examples=12)
@given(steps=st.lists(STEPS, min_size=4, max_size=9), dynamic=st.booleans())
def test_fusing_a_random_graph_changes_no_result(graphs, steps, dynamic):
    def forward(m, x):
        values = [x] * 3 + [m.layers[0](x)]
        for index, a, b in steps:
            values.append(OPERATIONS[index](m, values[-a], values[-b]))
        return m.layers[1](values[-1]) + m.layers[2](values[-2]) + values[-3]

    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
    model = Module(forward, layers=layers, vector=nn.Parameter(torch.rand(WIDTH) + 0.5))
    check(model, inputs("cpu", torch.float32), dynamic=dynamic)
