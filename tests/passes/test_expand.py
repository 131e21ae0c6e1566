import pytest
import torch
from torch import nn

import fp8pass
from tests.harness import QUANTIZED, Module, assert_close, assert_fp8, compile_and_run, error

ENCODER_LAYERS = ["layer.self_attn.in_proj", "layer.self_attn.out_proj", "layer.linear1", "layer.linear2"]


@pytest.mark.parametrize(
    ("options", "function", "names"),
    [
        ({}, lambda m, x: m.attn(x, x, x)[0], ["in_proj"]),
        ({"batch_first": True}, lambda m, x: m.attn(x, x, x, need_weights=False)[0], ["in_proj"]),
        ({}, lambda m, x: m.attn(x, (y := x.cos()), y)[0], ["in_proj"]),
        ({"kdim": 16, "vdim": 16}, lambda m, x: m.attn(x, x[..., :16], x[..., 16:])[0], ["q_proj", "k_proj", "v_proj"]),
    ],
    ids=["self", "batch first", "cross", "separate weights"],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_multihead_attentions_projections_are_converted(graphs, options, function, names, dynamic):
    model = Module(function, attn=nn.MultiheadAttention(32, 4, **options))
    got, want, report = compile_and_run(model, torch.randn(7, 5, 32), compile_options={"dynamic": dynamic})
    assert report.converted == [f"attn.{name}" for name in [*names, "out_proj"]] and not report.skipped
    assert graphs.forward["_scaled_mm"] > len(names) and not graphs.forward["addmm"] + graphs.forward["mm"]
    assert_fp8(got, want)


def encoder(function=lambda m, x: m.layer(x), **options):
    return Module(function, layer=nn.TransformerEncoderLayer(32, 4, 64, 0.0, "gelu", batch_first=True, **options))


def test_an_encoder_layer_trains_under_autocast(graphs, device):
    with torch.autocast(device, torch.bfloat16):
        got, want, report = compile_and_run(encoder().to(device), torch.randn(3, 7, 32, device=device))
    assert report.converted == ENCODER_LAYERS and graphs.backward["_scaled_mm"] == 8
    assert_fp8(got, want)


PADDING = torch.arange(7) >= torch.tensor([[7], [4], [2]])
CAUSAL = nn.Transformer.generate_square_subsequent_mask(7)
FAST_PATHS = {
    "post-norm": lambda: encoder(),
    "pre-norm": lambda: encoder(norm_first=True),
    "padding": lambda: encoder(lambda m, x: m.layer(x, src_key_padding_mask=PADDING)),
    "causal": lambda: encoder(lambda m, x: m.layer(x, CAUSAL)),
    "attention": lambda: encoder(lambda m, x: m.layer.self_attn(x, x, x, PADDING)[0]),
    "attention weights": lambda: encoder(lambda m, x: m.layer.self_attn(x, x, x, average_attn_weights=False)[1]),
}


@pytest.mark.parametrize("kind", FAST_PATHS)
def test_the_eval_fast_path_is_converted(graphs, kind):
    model, x, backend = FAST_PATHS[kind]().eval(), torch.randn(3, 7, 32), fp8pass.fp8_backend("")
    with torch.no_grad():
        assert QUANTIZED < error(torch.compile(model, backend=backend)(x), model(x)) < 0.06  # in fp32
    assert backend.report().converted == ENCODER_LAYERS[: 2 if "attention" in kind else 4]
    assert graphs.forward["_scaled_mm"] and not graphs.forward["addmm"]
    assert not any("native_multi_head" in op or "encoder_layer" in op for op in graphs.after)


def test_attention_stays_whole_if_nothing_in_it_is_selected(graphs):
    got, want, report = compile_and_run(encoder(), torch.randn(3, 7, 32), filter="linear1")
    assert report.converted == ["layer.linear1"] and graphs.after["multi_head_attention_forward"] == 1
    assert_close(got, want, 0.1)
