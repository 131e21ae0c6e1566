"""What the passes leave alone, what they log, and that their work grows linearly with depth."""

import io
import logging
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import fp8pass
from fp8pass.ops.quantize import QUANTIZE_ROWS
from fp8pass.passes.post_grad.fuse_quantize import fuse_producers
from fp8pass.passes.producers import Producers
from tests.harness import Module, assert_fp8, compile_and_run, count_ops

WIDTH = 32


def fused(function, *inputs):
    """The graph of a function that ends in quantizes, after the fuser."""
    gm = make_fx(function, tracing_mode="fake")(*inputs)
    fuse_producers(gm.graph)
    gm.recompile()
    return gm


def quantized(x):
    return QUANTIZE_ROWS([x.reshape(-1, WIDTH)], torch.float8_e4m3fn)


NOT_UNDERSTOOD = {
    "select": lambda h: h[:, 0],
    "select twice": lambda h: h[None][0, -1],
    "unbind": lambda h: h.unbind(1)[2],
    "sum over tokens": lambda h: h.sum(1),
    "amax": lambda h: h.amax(0),
    "sum over a last axis": lambda h: torch.stack([h, h.sin()], -1).sum(-1),
    "diagonal": lambda h: h[:, :4].diagonal().t(),
    "one row": lambda h: h[0, 0],
    "broadcast in the middle": lambda h: h[:, None] * h[:, :, None],
    "positional alpha": lambda h: torch.ops.aten.add.Scalar(h, 1, 3),
    "integers that wrap around": lambda h: ((h * 20).to(torch.int8) * 9).float(),
    "fp64": lambda h: (h.double() + 1e9 - 1e9).float(),
}


@pytest.mark.parametrize("kind", NOT_UNDERSTOOD)
def test_the_fuser_stops_at_what_it_does_not_understand(kind):
    def function(h):
        return quantized(NOT_UNDERSTOOD[kind](h).tanh())

    h = torch.randn(4, 8, WIDTH)
    gm = fused(function, h)
    assert count_ops(gm)["fp8pass.fused_rows"] == 1 and not count_ops(gm)["tanh"]
    assert all(torch.equal(got.float(), want.float()) for got, want in zip(gm(h), function(h), strict=True))


def test_the_fusers_work_grows_linearly_along_a_residual_stream(monkeypatch):
    def function(depth, x, weight):
        for _ in range(depth):
            data, scale = quantized(x * (x * x).mean(-1, keepdim=True).rsqrt())
            x = x + (data.float() * scale) @ weight
        return x

    walks, add = [], Producers.add
    monkeypatch.setattr(Producers, "add", lambda self, node: walks.append(node) or add(self, node))
    gm = fused(lambda *inputs: function(20, *inputs), torch.randn(8, WIDTH), torch.randn(WIDTH, WIDTH))
    assert count_ops(gm)["fp8pass.fused_rows"] == len(walks) == 20


UNSELECTED = {
    "linear": lambda m, x, w: F.linear(x, w, w[:, 0]),
    "einsum": lambda m, x, w: torch.einsum("bi,oi->bo", w, m.a.weight).sum() + x,
    "attention": lambda m, x, w: m.attention(x[None], w[None], w[None])[0],
    "attention's fast path": lambda m, x, w: m.attention(*[torch.stack([w, w])] * 3)[0],
}


@pytest.mark.parametrize("kind", UNSELECTED)
def test_a_graph_with_nothing_selected_keeps_its_nodes_and_gains_no_guard(graphs, kind):
    backend = fp8pass.fp8_backend(exclude="")

    def watching(gm, inputs):
        shapes = torch._guards.TracingContext.get().fake_mode.shape_env
        before = gm.code, list(shapes.guards), dict(shapes.replacements)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("fp8pass._torch.inductor.compile_graph", lambda gm, inputs, settings: seen.append(settings))
            backend(gm, inputs)
        assert (gm.code, shapes.guards, shapes.replacements) == before
        return gm.forward

    attention, seen = nn.MultiheadAttention(WIDTH, 2, batch_first=True), []
    model = Module(UNSELECTED[kind], a=nn.Linear(WIDTH, WIDTH), attention=attention).eval()
    compiled = torch.compile(model, backend=watching, dynamic=True)
    with torch.no_grad():
        for rows in (17, 33):
            compiled(torch.randn(5, WIDTH), torch.randn(rows, WIDTH))
    assert len(seen) == 1 and not any("custom" in name for name in seen[0])


def test_the_log_says_what_fused_and_shared_and_why_something_did_not(graphs, monkeypatch):
    def forward(m, x):
        h = m.q(x) * m.k(x)
        m.v.bias.data.zero_()
        return m.out(F.silu(h + m.v(x))) + m.other(h.cumsum(-1))

    model = Module(forward, **{name: nn.Linear(WIDTH, WIDTH) for name in ("q", "k", "v", "out", "other")})
    text, logger = io.StringIO(), logging.getLogger("fp8pass")
    monkeypatch.setattr(logger, "handlers", [logging.StreamHandler(text)])
    logger.setLevel(logging.DEBUG)
    try:
        compile_and_run(model, torch.randn(16, WIDTH))
    finally:
        logger.setLevel(logging.NOTSET)
    for expected in (
        r"k shares its input with q",
        r"v does not share its input with q: zero_ may write to one of its operands in between",
        r"quantize_rows\S* \(\S*out\S*\) is fused with .*\b(sigmoid|exp)",
        r"\(\S*other\S*\) is not fused; it reads cumsum because the kernels do not compute aten.cumsum",
        r"fuse_producers: \d+ nodes to \d+",
    ):
        assert re.search(expected, text.getvalue()), text.getvalue()


@pytest.mark.parametrize(("spoil", "message"), [(1.015, "FP8 was not used"), (float("nan"), "not finite")])
def test_the_harness_takes_neither_bf16s_error_nor_a_nan_reference_for_fp8(spoil, message):
    got = {"output": torch.ones(4, 4), "weight": torch.ones(4, 4)}
    with pytest.raises(AssertionError, match=message):
        assert_fp8(got, {"output": got["output"] * 1.015, "weight": got["weight"] * spoil})


def test_a_scalar_tensor_can_be_an_input_of_a_fused_kernel(fake_cuda):
    model = Module(lambda m, x: m.a(x * m.gate), a=nn.Linear(WIDTH, WIDTH), gate=nn.Parameter(torch.tensor(0.5)))
    got, want, _ = compile_and_run(model.bfloat16(), torch.randn(16, WIDTH).bfloat16())
    assert_fp8(
        {name: got[name] for name in ("output", "a.weight")}, {name: want[name] for name in ("output", "a.weight")}
    )
    assert count_ops(fake_cuda.modules[0])["fp8pass.fused_rows"] == 1 and not fake_cuda.python_calls("forward")
