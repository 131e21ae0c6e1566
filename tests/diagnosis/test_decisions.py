"""explain's decisions are the backend's, and quantize_'s."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import fp8pass
from fp8pass import explain
from fp8pass._torch import inductor
from fp8pass.cost.cards import CARDS, named_gpu
from fp8pass.demo.llama import Shape, Stack
from tests.experts import Mixture, family
from tests.harness import Module, Net, block_layers, error

pytestmark = pytest.mark.usefixtures("no_forecast")


@pytest.fixture
def compiled(monkeypatch):
    """The backend's own output and report, from the graph that it would give Inductor."""
    monkeypatch.setattr(inductor, "compile_graph", lambda gm, inputs, settings: gm.forward)

    def run(model, *inputs, backward=False, **options):
        backend = fp8pass.fp8_backend(**options)
        with torch.set_grad_enabled(backward):
            return torch.compile(model, backend=backend)(*inputs), backend.report()

    return run


class Spellings(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(48, 32)
        self.attention = nn.MultiheadAttention(32, 2, batch_first=True)
        self.normed = weight_norm(nn.Linear(32, 32))
        self.left, self.right = (nn.Parameter(torch.randn(32, 32) / 6) for _ in range(2))
        self.summed, self.added = (nn.Parameter(torch.randn(32, 32) / 6) for _ in range(2))
        self.head = nn.Linear(32, 48, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens)
        x = self.normed(self.attention(x, x, x, need_weights=False)[0]) + x @ self.left.T + x @ self.right
        x = torch.einsum("bsi,oi->bso", x, self.summed)
        return self.head(torch.addmm(self.normed.bias, x.flatten(0, 1), self.added))


@pytest.mark.parametrize("backward", [False, True])
def test_every_spelling_gets_the_backends_decision_and_its_error(backward, compiled):
    model, tokens = Spellings(), torch.randint(48, (2, 16))
    report = explain(model, tokens, filter="", exclude="right", backward=backward)
    got, backends = compiled(model, tokens, filter="", exclude="right", backward=backward)
    assert set(report.decisions) == set(backends.decisions)
    assert len(report.converted) == 7 and set(report.sensitive) == set(report.converted)
    assert report.totals.output_error == pytest.approx(error(got, model(tokens)), rel=0.02)


def test_layers_share_an_input_only_if_nothing_writes_to_it_between_them():
    def forward(m, x, write):
        first = m.wide(x)
        if write:
            x[0].mul_(2)
        return first, m.narrow(x)

    with torch.device("meta"):
        model = Module(forward, wide=nn.Linear(4096, 4096), narrow=nn.Linear(4096, 64))
    shared, apart = (
        explain(model, torch.empty(1 << 14, 4096, device="meta"), write, filter="", gpu="H100", cuda_graphs=True)
        for write in (False, True)
    )
    assert (shared.converted, apart.converted) == (["wide", "narrow"], ["wide"])


def test_experts_get_the_backends_decision_and_its_error(compiled):
    model, x = Mixture().bfloat16(), torch.randn(2, 16, 32).bfloat16()
    report = explain(model, x, filter="", backward=True)
    got, backends = compiled(model, x, filter="", backward=True)
    assert set(report.decisions) == set(backends.decisions)
    assert report.converted == ["experts.gate_up", "experts.down"]
    assert 24 < report.findings["experts.down"].weight_grad_snr < 32
    assert report.totals.output_error == pytest.approx(error(got, model(x)), rel=0.02)
    assert "only for Hopper" in explain(model, x, filter="", gpu="L40S").skipped["experts.down"]


def test_the_experts_of_a_bmm_are_measured():
    report = explain(family("Llama 4"), torch.randn(16, 32).bfloat16(), filter=r"\.experts", backward=True)
    assert len(report.converted) == 2 and 24 < report.findings["block.experts.down_proj"].weight_grad_snr < 34


def test_the_cost_model_decides_as_it_would_on_the_named_card(compiled, monkeypatch):
    with torch.device("meta"):
        model, x = Stack(Shape(1024, 8192, 8, 2, 1, 8, 2048)).bfloat16(), torch.empty(8, 2048, 1024).bfloat16()
    report = explain(model, x.requires_grad_(), backward=True, gpu="H100")
    monkeypatch.setattr(
        "fp8pass.passes.pre_grad.thresholds.support", SimpleNamespace(describe=lambda _: named_gpu("H100"))
    )
    assert set(report.decisions) == set(compiled(model, x, backward=True)[1].decisions)
    assert "blocks.0.up_proj" in report.converted and "only from" in report.skipped["blocks.0.o_proj"]
    assert report.totals.output_error is None and any("No error is measured" in note for note in report.notes)
    with pytest.raises(ValueError, match="no model to run"):
        report.suggest(0.1)


def test_a_layer_that_would_not_gain_is_still_measured():
    report = explain(Net(), torch.randn(8, 32), gpu="h100")
    assert not report.converted and set(report.sensitive) == set(block_layers(0, 1))
    assert report.totals.output_error == 0 < report.totals.output_error_always
    assert explain(Net(), torch.randn(8, 32), gpu="h100", when="always").converted == block_layers(0, 1)


def test_full_size_sets_the_decisions_and_the_batch_the_errors():
    model, x = Module(lambda m, x: m.a(x), a=nn.Linear(2048, 2048)), torch.randn(4, 2048)
    report = explain(model, x, gpu="H100", full_size=torch.empty(1 << 16, 2048, device="meta"))
    assert report.converted == ["a"] and report.decisions[0].shape == "65536 x 2048 x 2048"
    assert 0.03 < report.totals.output_error < 0.045
    small = torch.empty(4096, 2048, device="meta")
    assert explain(model, small, gpu="H100", cuda_graphs=True).converted != explain(model, small, gpu="H100").converted


def test_the_report_is_a_plan_for_the_backend(compiled):
    model, x = Net(), torch.randn(8, 32)
    plan = explain(model, x, exclude=r"1\.a").to_json()
    assert compiled(model, x, filter="", plan=plan)[1].converted == ["blocks.0.a", "blocks.0.b", "blocks.1.b"]


@pytest.mark.parametrize("recipe", ["float8", "int4_wo", "llm_int8", "float8_static"])
def test_a_frozen_recipe_gets_the_decisions_size_and_error_of_quantize(recipe):
    model, x = Net(), torch.randn(16, 32)
    report, frozen = explain(model, x, recipe=recipe), copy.deepcopy(model)
    real = fp8pass.quantize_(frozen, recipe)
    assert report.decisions == real.decisions and len(report.converted) == 4
    assert (report.bytes_before, report.bytes_after) == (real.bytes_before, real.bytes_after)
    assert report.totals.output_error == pytest.approx(error(frozen(x), model(x)), rel=1e-3)


def test_a_layer_that_is_not_called_or_is_frozen_already_is_listed():
    model = Module(lambda m, x: m.b(m.a(x)), a=nn.Linear(32, 32), b=nn.Linear(32, 32), idle=nn.Linear(32, 32))
    fp8pass.quantize_(model, "float8_static", filter="a")
    report = explain(model, torch.randn(4, 32), filter="")
    assert set(report.converted) == {"a", "b"} and report.sensitive == ["b"] and "not called" in report.skipped["idle"]
    assert model.a.calls_left == 24 and not model.a.calibration.any()


def test_cards_are_found_by_their_drivers_names_and_say_what_they_lack():
    assert [named_gpu(name).name for name in CARDS] == list(CARDS)
    assert named_gpu("NVIDIA H100 80GB HBM3").name == "H100" and named_gpu("NVIDIA GH200 480GB").name == "GH200"
    old = explain(Net(), torch.randn(8, 32), gpu="NVIDIA A100-SXM4-80GB", when="always")
    assert not old.converted and "compute capability 8.0" in old.skipped["blocks.0.a"]
    assert any("Only the rates of H100 and H200 are measured" in note for note in old.notes)


@pytest.mark.gpu
def test_this_machines_card_decides_as_the_backend_does(compiled):
    model, x = (
        Stack(Shape(1024, 4096, 8, 2, 2, 8, 1024)).cuda().bfloat16(),
        torch.randn(8, 1024, 1024).cuda().bfloat16(),
    )
    report = explain(model, x, backward=True, cuda_graphs=False)
    assert set(report.decisions) == set(compiled(model, x, backward=True)[1].decisions)
    assert (
        report.totals.gpu == torch.cuda.get_device_name() and 24 < report.findings["blocks.0.up_proj"].output_snr < 32
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": "TPU"}, "unknown gpu 'TPU'; choose from 'H100'"),
        ({"recipe": "rowise"}, "did you mean 'rowwise'"),
        ({"filter": "("}, "not a valid regular expression"),
        ({"recipe": "int8", "filter": "("}, "not a valid regular expression"),
        ({"when": "never"}, "when='never' is not an option"),
        ({"full_size": 8}, "full_size must be a tensor"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        explain(Net(), torch.randn(4, 32), **options)


def test_a_model_that_cannot_be_explained_is_refused():
    x = torch.randn(4, 32)
    with pytest.raises(TypeError, match=r"explain takes an nn\.Module first"):
        explain(F.relu, x)
    with pytest.raises(ValueError, match="no floating-point tensor"):
        explain(Module(lambda m, x: m.a(x).argmax(-1), a=nn.Linear(32, 32)), x)
    with pytest.raises(ValueError, match="uninitialized parameter"):
        explain(nn.LazyLinear(32), x)
    with pytest.raises(ValueError, match="reads the values of a tensor"):
        explain(Module(lambda m, x: m.a(x) * x.max().item(), a=nn.Linear(32, 32)), x.to("meta"))
    assert "selects no layer" in explain(Net(), x, filter="nothing").notes[0]


def test_a_recipe_that_both_routes_take_can_be_explained_for_either():
    model, x = Net(), torch.randn(8, 32)
    stored, compiled = (explain(model, x, recipe="float8", gpu="H100", frozen=frozen) for frozen in (None, False))
    assert stored.converted and all(decision.frozen for decision in stored.decisions if decision.converted)
    assert any("pass frozen=False" in note for note in stored.notes) and stored.bytes_after < stored.bytes_before
    assert not compiled.converted and "predicted to lose" in compiled.skipped["blocks.0.a"]
    assert compiled.bytes_after == compiled.bytes_before
    for recipe, frozen, remedy in (("int4_wo", False, "pass it to quantize_"), ("rowwise", True, "for training")):
        with pytest.raises(ValueError, match=remedy):
            explain(model, x, recipe=recipe, frozen=frozen)
