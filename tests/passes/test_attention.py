"""attention="fp8": which calls are rewritten, what the report says of the others, and that shared code stays right."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8pass
from fp8pass.cost import cards
from fp8pass.cost.attention import AttentionWork, break_even, speedup
from tests.harness import ONE_MATMUL, QUANTIZED, error

OP = "fp8pass.attend"
ONLY_ATTENTION = {"filter": "sdpa$", "attention": "fp8"}


class Attention(nn.Module):
    def __init__(self, width=64, **options):
        super().__init__()
        self.gain, self.width, self.options = nn.Parameter(torch.ones(3, 1, 1, 1, 1)), width, options

    def forward(self, x):
        q, k, v = torch.stack([x, x.roll(1, 1), x.roll(2, 1)]).unflatten(3, (-1, self.width)) * self.gain
        mixed = F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), **self.options)
        merge = torch.reshape if "dropout_p" in self.options else torch.Tensor.view  # only its own strides allow a view
        return merge(mixed.transpose(1, 2), x.shape)


class Block(Attention):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(128, 128, bias=False), nn.Linear(128, 128, bias=False)


class Stack(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(count))

    def forward(self, x):
        results = []
        for block in self.blocks:
            results.append(block(x))
        return torch.stack(results)


def tokens(count=130, device="cpu"):
    return torch.randn(1, count, 128, device=device)


def compiled(model, dynamic=None, **options):
    backend = fp8pass.fp8_backend(**{**ONLY_ATTENTION, **options})
    return torch.compile(model, backend=backend, dynamic=dynamic), backend


@pytest.mark.parametrize("options", [{}, {"is_causal": True, "scale": 0.1, "width": 128}], ids=str)
@torch.no_grad()
def test_a_call_is_converted_and_disabled_restores_it(graphs, device, options):
    model, x = Attention(**options).to(device), tokens(device=device)
    run, backend = compiled(model, when="always")
    with torch.autocast(device, torch.bfloat16):
        got = run(x)
        with fp8pass.disabled():
            assert error(run(x), model(x)) < QUANTIZED
    assert got.dtype == torch.bfloat16 and QUANTIZED < error(got, model(x)) < ONE_MATMUL
    assert graphs.forward[OP] == 1 and backend.report().converted == ["sdpa"]
    assert "0 of 0 linear layers and 1 of 1 attention calls in FP8" in str(backend.report())


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::fp8pass.Fp8Warning")
@torch.no_grad()
def test_cuda_graphs_replay_it():
    model = Attention(128).to("cuda", torch.bfloat16)
    run = torch.compile(model, backend=fp8pass.fp8_backend(**ONLY_ATTENTION, when="always"), mode="reduce-overhead")
    for _ in range(4):
        x = tokens(300, "cuda").bfloat16()
        assert QUANTIZED < error(run(x), model(x)) < ONE_MATMUL


@torch.no_grad()
def test_it_is_off_by_default(graphs):
    run, backend = compiled(nn.Sequential(nn.Linear(128, 128), Attention()), filter="", attention=None)
    run(tokens())
    assert graphs.forward[OP] == 0 and [decision.name for decision in backend.report().decisions] == ["0"]


@pytest.mark.parametrize(
    ("model", "x", "reason"),
    [
        (Attention(attn_mask=torch.ones(130, 130).tril().bool()), tokens(), "it has an attn_mask"),
        (Attention(dropout_p=0.1), tokens(), "it has dropout"),
        (Attention(32), tokens(), "its head size is 32"),
        (Attention(), tokens(100), "fewer than 128 queries or keys"),
        (Attention().double(), tokens().double(), "torch.float64"),
    ],
    ids=["mask", "dropout", "head size", "short", "float64"],
)
def test_other_calls_stay_as_they_are(model, x, reason):
    report = fp8pass.explain(model, x, **ONLY_ATTENTION, when="always")
    assert reason in report.skipped["sdpa"] and report.totals.output_error == 0


def test_training_keeps_its_precision_even_where_a_checkpoint_turns_gradients_off(graphs):
    model, x = Attention(), tokens().requires_grad_()
    run, backend = compiled(model)
    with torch.no_grad():
        assert error(run(x), model(x)) > QUANTIZED
    assert error(run(x), model(x)) < 1e-5
    assert error(checkpoint(run, x, use_reentrant=True), model(x)) < 1e-5
    reasons = " ".join(decision.reason for decision in backend.report().decisions)
    assert "needs a gradient" in reasons and "reentrant checkpoint" in reasons and graphs.forward[OP] == 1


@torch.no_grad()
def test_blocks_that_share_code_keep_their_own_names_and_verdicts(graphs):
    model, x = Stack(3), tokens()
    want = model(x)
    backend = fp8pass.compile_(model, **ONLY_ATTENTION, exclude=r"blocks\.1")
    assert [error(*pair) > QUANTIZED for pair in zip(model(x), want, strict=True)] == [True, False, True]
    report = backend.report()
    assert report.converted == ["blocks.0.sdpa", "blocks.2.sdpa"] and report.skipped["blocks.1.sdpa"] == "excluded"
    assert graphs.count == 2 and graphs.forward[OP] == 1

    again = fp8pass.compile_(model, plan=report.to_json())
    model(x)
    assert again.report().converted == report.converted


@torch.no_grad()
def test_a_dynamic_length_is_guarded_at_the_threshold(graphs):
    model = Attention(scale=0.1, dropout_p=0.0)
    run, backend = compiled(model, dynamic=True, attention=fp8pass.AttentionRecipe(min_tokens=40))
    assert [error(run(x), model(x)) > QUANTIZED for x in map(tokens, (50, 30, 40, 39))] == [True, False, True, False]
    assert len(graphs.modules["forward"]) == 2 and backend.report().partly_converted == {"sdpa": 40}


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(128, 2, batch_first=True)

    def forward(self, x):
        return checkpoint(lambda x: self.attention(x, x, x, need_weights=False)[0], x, use_reentrant=False)


@torch.no_grad()
def test_a_call_is_found_inside_multihead_attention_and_a_checkpoint(graphs):
    model, x = Checkpointed().eval(), tokens()
    run, backend = compiled(model)
    measured, explained = error(run(x), model(x)), fp8pass.explain(model, x, **ONLY_ATTENTION)
    assert graphs.forward[OP] == 1 and backend.report().converted == explained.converted == ["attention.sdpa"]
    assert QUANTIZED < measured < ONE_MATMUL and explained.totals.output_error == pytest.approx(measured, rel=0.1)


@torch.no_grad()
def test_a_model_without_such_a_call_gets_a_note(graphs):
    run, backend = compiled(nn.Linear(128, 16), filter="")
    run(tokens(4))
    assert any("No call of scaled_dot_product_attention" in note for note in backend.report().notes)


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="attention=True is not an option; choose None, 'fp8'"):
        fp8pass.fp8_backend(attention=True)
    with pytest.raises(ValueError, match=r"min_tokens must be .* not 0"):
        fp8pass.AttentionRecipe(min_tokens=0)


def test_the_cost_model_takes_long_sequences_only():
    card, flux = cards.rates_of(cards.named_gpu("H100")), AttentionWork(24, 24, 128, False)
    assert 512 < break_even(card, flux) < 4608
    assert speedup(card, flux, 1, 32768) < 1 < 1.3 < speedup(card, flux, 32768, 32768)


@pytest.mark.parametrize(("when", "converted"), [("faster", 0), ("always", 1)])
@torch.no_grad()
def test_a_card_on_which_the_plain_kernel_loses_keeps_cudnn(fake_cuda, when, converted):
    fake_cuda.card = "B200"
    call, backend = compiled(Attention(), when=when)
    call(tokens())
    assert fake_cuda.python_calls("forward")["attend"] == converted
    assert converted or "only the plain kernel runs" in backend.report().skipped["sdpa"]


@pytest.mark.parametrize("recipe", ["rowwise", "float8"])
def test_explain_measures_a_short_batch_and_decides_for_the_full_size(recipe):
    model, options = Stack(2), {**ONLY_ATTENTION, "recipe": recipe, "gpu": "H100"}
    short = fp8pass.explain(model, x := tokens(), **options)
    assert "predicted to win only from" in short.skipped["blocks.0.sdpa"] and short.totals.output_error == 0
    report = fp8pass.explain(model, x, **options, full_size=tokens(65536, "meta"))
    assert report.converted == ["blocks.0.sdpa", "blocks.1.sdpa"] and report.totals.speedup > 1.1
    assert QUANTIZED < report.totals.output_error == short.totals.output_error_always < ONE_MATMUL
    found = report.findings["blocks.0.sdpa"]
    assert 25 < found.output_snr < 40 and found.error_share == pytest.approx(0.5, abs=0.1)
    assert len(report.suggest(report.totals.output_error * 0.8, margin=0)) == 1
    assert (
        fp8pass.Report.from_json(report.to_json()).decisions == report.decisions and "FP8 attention" in report.to_html()
    )


@torch.no_grad()
def test_inductor_calls_the_op_once_on_cuda(fake_cuda):
    compiled(Attention(), when="always")[0](tokens())
    assert fake_cuda.python_calls("forward") == {"attend": 1}


@pytest.mark.slow
@torch.no_grad()
def test_a_prefill_in_transformers_stays_causal_and_decoding_keeps_its_precision(graphs):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes)).eval()
    ids = torch.randint(64, (1, 130))
    want = model(ids).logits
    backend = fp8pass.compile_(model, **ONLY_ATTENTION)
    prefill = model(ids, attention_mask=torch.ones_like(ids))
    assert QUANTIZED < error(prefill.logits, want) < ONE_MATMUL
    model(ids[:, :1], past_key_values=prefill.past_key_values)
    assert backend.report().partly_converted == {f"model.layers.{n}.self_attn.sdpa": 128 for n in range(2)}
    assert graphs.forward[OP] == 1
