"""What explain measures, and that measuring changes nothing."""

import copy
import math
import random
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8pass.diagnosis import explain, measuring, spilling
from tests.harness import Block, Module, Net, block_layers, eager_fp8, error

pytestmark = pytest.mark.usefixtures("no_forecast")


def decibels(got, want):
    return -20 * math.log10(error(got, want))


def single(layer):
    return Module(lambda m, x: m.a(x), a=layer)


def test_the_ratios_are_those_of_the_layer_under_the_models_own_loss(device):
    def loss(m, x):
        return (m.a(x) ** 3).sum()

    model, x = Module(loss, a=nn.Linear(64, 48)).to(device), torch.randn(32, 64, device=device, requires_grad=True)
    finding = explain(model, x, backward=True, when="always").findings["a"]
    want, quantized = model.a(x), eager_fp8(model, ["a"]).a
    got, gradient = quantized(x), 3 * want.detach() ** 2
    wanted = [want, *torch.autograd.grad(want, [x, model.a.weight], gradient)]
    found = [got, *torch.autograd.grad(got, [x, quantized.weight], gradient)]
    ratios = [finding.output_snr, finding.input_grad_snr, finding.weight_grad_snr]
    assert ratios == pytest.approx(list(map(decibels, found, wanted)), abs=0.01)


def test_only_quantized_gradients_have_a_ratio():
    model, x = Net(), torch.randn(16, 32)
    model.blocks[0].a.requires_grad_(False)
    trained, rowwise = (explain(model, x, backward=True, recipe=r).findings for r in ("rowwise_fp8_wgrad", "rowwise"))
    assert trained["blocks.0.a"].weight_grad_snr is None is rowwise["blocks.1.a"].weight_grad_snr
    assert 24 < trained["blocks.1.a"].weight_grad_snr < 34 and 24 < rowwise["blocks.1.a"].input_grad_snr < 34
    assert explain(model, x).findings["blocks.1.a"].input_grad_snr is None


def test_underflow_and_saturation_are_counted_by_operand():
    x = torch.ones(4, 32)
    x[:, :8], x[:, 8:12], x[:, 12:14] = 1e-5, 0, 1000
    cast = explain(single(nn.Linear(32, 32)), x, recipe="float8_cast").findings["a"]
    assert (cast.underflow["input"], cast.saturation) == (8 / 32, {"input": 2 / 32, "weight": 0})
    scaled = explain(single(nn.Linear(32, 32)), x, backward=True).findings["a"]
    assert scaled.underflow["input"] == 8 / 32 and scaled.saturation == {"input": 0, "weight": 0, "gradient": 0}
    assert explain(single(nn.Linear(32, 32)), x, recipe="int8_wo").findings["a"].underflow.keys() == {"weight"}


def test_an_error_share_is_what_the_layer_alone_does_to_the_output():
    model, x = Net(3, width=64), torch.randn(64, 64)
    with torch.no_grad():  # its own output is as clean as any, but counts for more
        model.blocks[1].b.weight *= 6
    report = explain(model, x)
    alone = {name: explain(model, x, filter=name).totals.output_error ** 2 for name in block_layers(0, 1, 2)}
    shares = {name: report.findings[name].error_share for name in alone}
    assert shares == pytest.approx({name: value / sum(alone.values()) for name, value in alone.items()}, abs=0.05)
    assert report.sensitive[0] == max(alone, key=alone.get) and sum(shares.values()) == pytest.approx(1)


def test_masked_outputs_autocast_and_branches_on_values():
    def forward(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            y = m.a(x) if x.sum() > 0 else m.b(x)
        return {"logits": y.relu_().masked_fill(torch.arange(32) < 4, -math.inf), "count": torch.tensor(3)}

    with torch.inference_mode():
        report = explain(Module(forward, a=nn.Linear(32, 32), b=nn.Linear(32, 32)), torch.rand(16, 32), filter="")
    assert report.converted == report.sensitive == ["a"] and report.findings["a"].error_share == 1
    assert 0.01 < report.totals.output_error < 0.06


def test_a_checkpoint_changes_no_finding():
    class Checkpointed(Block):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    plain, other, x = Net(), Net(block=Checkpointed), torch.randn(16, 32)
    other.load_state_dict(plain.state_dict())
    assert explain(other, x, backward=True).findings == explain(plain, x, backward=True).findings


def test_a_model_with_no_backward_still_gets_its_forward_errors():
    report = explain(Module(lambda m, x: m.a(x).exp().add_(1), a=nn.Linear(32, 32)), torch.randn(16, 32))
    assert report.findings["a"].error_share is None and 24 < report.findings["a"].output_snr < 34
    assert any("the backward fails" in note for note in report.notes)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(8, 32, max_norm=1), nn.BatchNorm1d(32)
        self.blocks, self.calls, self.history = nn.ModuleList([Block(), Block()]), 0, []

    def forward(self, x, cache):
        self.calls, self.noise = self.calls + 1, random.random() + np.random.rand()
        self.history.append(self.calls)
        cache.append(x.mul_(2))
        x = F.dropout(self.norm(x + self.embedding.weight.mean() + self.embedding(torch.arange(8))), 0.5)
        return self.blocks[1](self.blocks[0](x))


def test_nothing_changes(monkeypatch):
    monkeypatch.undo()  # with the forecast, too
    model, x, cache, compiles = Stateful(), torch.randn(8, 32), [], []
    model.blocks[0].compile(backend=lambda gm, inputs: compiles.append(gm) or gm)
    model.blocks[0](x).sum().backward()
    model.blocks[1].a.weight.register_hook(lambda gradient: pytest.fail("a hook on a parameter ran"))

    def state():
        tensors = [*model.state_dict().values(), x, torch.get_rng_state(), model.blocks[0].a.weight.grad]
        objects = [{key: id(value) for key, value in vars(module).items()} for module in model.modules()]
        hooks = [len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules()]
        settings = torch._inductor.config.get_config_copy(), torch._dynamo.config.get_config_copy()
        draws = random.getstate(), np.random.get_state()[1:3][1]
        gradients = [(id(p), p.grad is None, p.requires_grad) for p in model.parameters()]
        return [t.tolist() for t in tensors], objects, hooks, settings, draws, gradients, copy.copy(model.history)

    before = state()
    report = explain(model, x, cache, backward=True, gpu="H100", when="always")
    report.suggest(report.totals.output_error)
    with pytest.raises(RuntimeError, match="size of tensor"):
        explain(model, torch.ones(8, 5), cache)
    assert state() == before and not cache and model.calls == 0
    assert report.totals.output_error < 0.1 and report.totals.speedup  # so every run drew the same mask
    model.blocks[0](x)
    assert len(compiles) == 1


def test_memory_does_not_grow_with_the_number_of_layers(monkeypatch):
    class Watched(Block):
        def forward(self, x):
            peaks.append(sum(storage() is not None for storage in seen))
            hidden = self.a(x)
            seen.append(weakref.ref(hidden.untyped_storage()))
            return x + self.b(F.gelu(hidden))

    model, x = Net(6, Watched), torch.randn(16, 32)
    seen, peaks, on_gradient = [], [], measuring._Probe._on_gradient
    unbounded = explain(model, x, backward=True).findings
    assert max(peaks) >= 5

    seen, peaks = [], []
    monkeypatch.setattr(spilling, "HOST_BYTES", 0)
    monkeypatch.setattr(
        measuring._Probe,
        "_on_gradient",
        lambda probe, *args: (
            peaks.append(sum(not isinstance(h, Path) for h in args[-2]) - 1) or on_gradient(probe, *args)
        ),
    )
    assert explain(model, x, backward=True).findings == unbounded
    assert max(peaks) == 0


@pytest.mark.parametrize(
    ("factor", "kind"), [(math.nan, "NaN or infinite"), (math.inf, "NaN or infinite"), (0, "zero")]
)
def test_an_output_with_no_size_has_no_relative_error(factor, kind):
    report = explain(Module(lambda m, x: m.a(x) * factor, a=nn.Linear(32, 32)), torch.randn(16, 32))
    assert report.totals.output_error is None and "Output error" not in str(report)
    assert any(f"output on this batch is {kind}" in note for note in report.notes)
    assert 24 < report.findings["a"].output_snr < 34
    with pytest.raises(ValueError, match=kind):
        report.suggest(0.1)


def test_an_output_that_is_partly_nan_is_measured_on_the_rest():
    x = torch.randn(16, 32)
    x[3, 0] = math.nan
    report = explain(Module(lambda m, x: m.a(x), a=nn.Linear(32, 32)), x)
    assert 0.01 < report.totals.output_error < 0.06 and any("leaves out 32 values" in note for note in report.notes)
