"""Our head in the place of TRL's, compared with TRL's own. The filter selects only the head, so the rest is exact."""

import copy
import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode

import fp8pass
from fp8pass.compiling import trl_head
from fp8pass.cost import cards
from fp8pass.cost import head as cost
from fp8pass.ops.head.softmax_gradient import SOFTMAX_GRADIENT
from tests import zoo
from tests.harness import error

utils = pytest.importorskip("trl.trainer.utils")
FIELDS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
SIZES = {**zoo.DECODER, "num_hidden_layers": 1, "initializer_range": 0.2}
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**SIZES),
    "tied": lambda: hf.LlamaConfig(**SIZES, tie_word_embeddings=True),
    "capped": lambda: hf.Gemma2Config(**SIZES, final_logit_softcapping=3.0),
    "scaled": lambda: hf.GraniteConfig(**SIZES, logits_scaling=2.0),
    "padded vocabulary": lambda: hf.LlamaConfig(**{**SIZES, "vocab_size": 144}, unpadded_vocab_size=131),
    "biased": lambda: hf.PhiConfig(**SIZES),
    "experts": lambda: hf.MixtralConfig(**SIZES, num_local_experts=4, output_router_logits=True),
}


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args))
        return op(*args, **(kwargs or {}))

    def of(self, *wanted):
        return [args for op, args in self.calls if op in wanted]


def pair(device="cpu", kind="llama", options=None, **head):
    """Return a model with our head, its twin with TRL's, and the backend."""
    ours = hf.AutoModelForCausalLM.from_config(CONFIGS[kind]()).to(device)
    theirs = copy.deepcopy(ours)
    for model in (ours, theirs):
        utils.add_fused_lm_head(model, **{"outputs": FIELDS, **head})
    backend = fp8pass.fp8_backend(**{"filter": "lm_head", "when": "always", "model": ours, **(options or {})})
    trl_head.install_(ours, backend, None)
    return ours, theirs, backend


def batch(device="cpu"):
    """Rows with a prompt and with padding, in which 52 positions predict a label."""
    tokens = torch.randint(1, 128, (3, 24), generator=torch.Generator().manual_seed(0)).to(device)
    labels = tokens.clone()
    labels[0, :8] = labels[1, 14:] = -100
    return {"input_ids": tokens, "labels": labels}


def weighted(values):
    return (values * torch.linspace(-1, 2, values.numel(), device=values.device).view(values.shape)).sum()


def run(model, inputs, loss=lambda output: weighted(output.log_probs)):
    model.zero_grad()
    output = model(**inputs, fused_lm_head=True)
    loss(output).backward()
    return output, {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


def assert_same(got, want, fp8=True, budget=1e-4):
    assert type(got[0]) is type(want[0]) and got[0].keys() == want[0].keys()
    for name, value in want[0].items():
        torch.testing.assert_close(got[0][name], value, rtol=budget, atol=budget, msg=name)
    errors = [error(got[1][name], gradient) for name, gradient in want[1].items() if "k_proj.bias" not in name]
    assert 1e-3 < max(errors) < 0.05 if fp8 else max(errors) < 1e-4


@pytest.mark.parametrize("kind", CONFIGS)
def test_fields_and_gradients_are_those_of_trl(device, kind):
    ours, theirs, backend = pair(device, kind, temperature=0.7)
    assert_same(run(ours, batch(device)), run(theirs, batch(device)))
    assert [(d.name, d.precision) for d in backend.report().decisions if d.converted] == [("lm_head", "FP8 gradients")]


def test_shifted_labels_a_given_count_and_hits(device):
    ours, theirs, _ = pair(device)
    tokens, labels = batch(device).values()
    best = theirs(tokens).logits.argmax(-1)
    inputs = {"input_ids": tokens, "shift_labels": torch.where(labels % 2 == 1, best, labels), "num_items_in_batch": 99}
    got, want = (run(model, inputs, lambda output: output.loss) for model in (ours, theirs))
    assert_same(got, want)
    assert 10 < got[0].is_top1.sum() < got[0].label_mask.sum()


def test_fp32_weights_under_autocast(device):
    ours, theirs, _ = pair(device, "tied", outputs=("log_probs", "entropy"))
    for model in (ours, theirs):
        model.forward = torch.autocast(device, torch.bfloat16)(model.forward)
    assert_same(run(ours, batch(device)), run(theirs, batch(device)), budget=2e-2)


@pytest.mark.parametrize(("trains_head", "rows", "fp8_matmuls"), [(False, 52, 1), (True, 256, 2)])
def test_only_labelled_positions_are_scored_after_one_wait(device, trains_head, rows, fp8_matmuls):
    ours, theirs, _ = pair(device)
    for model in (ours, theirs):
        model.lm_head.requires_grad_(trains_head)
    with Ops() as ops:
        got = run(ours, batch(device))
    assert_same(got, run(theirs, batch(device)))
    ((x, _, _, target, weight_t, *_),) = ops.of(SOFTMAX_GRADIENT)
    assert len(x) == rows and (target != -100).sum() == 52
    assert (weight_t is not None) + len(ops.of(torch.ops.aten._scaled_mm.default)) == fp8_matmuls
    assert len(ops.of(torch.ops.aten.nonzero.default, torch.ops.aten.masked_select.default)) == 1


def test_without_gradients_the_log_probabilities_are_the_same(device):
    ours, _, _ = pair(device)
    with torch.no_grad():
        reference = ours(**batch(device), fused_lm_head=True).log_probs
    torch.testing.assert_close(run(ours, batch(device))[0].log_probs, reference, rtol=0, atol=1e-5)


def test_an_entropy_bonus_gets_its_gradient_and_then_trl_takes_over(device):
    ours, theirs, backend = pair(device, "capped", temperature=0.7)
    step = functools.partial(
        run, inputs=batch(device), loss=lambda out: out.log_probs.sum() + 9 * weighted(out.entropy)
    )
    assert_same(step(ours), step(theirs))
    assert_same(step(ours), step(theirs), fp8=False)
    assert any("depends on the entropy" in decision.reason for decision in backend.report().decisions)


@pytest.mark.parametrize(
    ("settings", "inputs", "reason"),
    [
        ({"options": {"exclude": "lm_head"}}, {}, "excluded"),
        ({"options": {"recipe": "rowwise"}}, {}, "TRL's own head runs: it feeds a cross-entropy, and the recipe"),
        ({"cast_lm_head_to_fp32": True}, {}, "TRL's own head runs: cast_lm_head_to_fp32"),
        ({}, {"score_ids": torch.ones(3, 24, 2, dtype=torch.long)}, "TRL's own head runs: the call has support_ids"),
    ],
)
def test_trl_runs_where_ours_cannot_and_the_report_says_why(settings, inputs, reason):
    ours, theirs, backend = pair(**settings)
    assert_same(run(ours, batch() | inputs), run(theirs, batch() | inputs), fp8=False)
    assert backend.report().skipped["lm_head"].startswith(reason)


def test_the_cost_model_decides_by_the_number_of_labels(monkeypatch):
    rates = cards.rates_of(cards.named_gpu("H100"))
    assert cost.break_even(rates, cost.HeadWork(4096, 128256, True, False, replaces_trl=True)) == 0
    monkeypatch.setattr(cards, "rates_of", lambda device: rates)
    ours, theirs, backend = pair(options={"when": "faster"})
    for least in (53, 52):
        monkeypatch.setattr(cost, "break_even", lambda card, work, least=least: least)
        assert_same(run(ours, batch()), run(theirs, batch()), fp8=least == 52)
    assert backend.report().partly_converted == {"lm_head": 53}


def test_disabled_a_copy_and_a_batch_without_labels_use_trl():
    ours, theirs, _ = pair()
    want = run(theirs, batch())
    with fp8pass.disabled():
        assert_same(run(ours, batch()), want, fp8=False)
    assert_same(run(copy.deepcopy(ours), batch()), want, fp8=False)
    output, gradients = run(ours, batch() | {"labels": torch.full((3, 24), -100)})
    assert output.loss == 0 and not gradients["lm_head.weight"].any()


def test_hooks_and_a_swapped_head_take_effect():
    ours, theirs, _ = pair()
    run(ours, batch())
    head = torch.nn.Linear(64, 128)
    for model in (ours, theirs):
        model.model.norm.register_forward_hook(lambda module, args, output: output * 2)
        model.lm_head = copy.deepcopy(head)
    assert_same(run(ours, batch()), run(theirs, batch()))


def test_a_wrapper_around_the_forward_is_never_bypassed():
    ours, _, backend = pair()
    inner, seen = ours.forward, []
    ours.forward = functools.wraps(inner)(lambda **inputs: seen.append(1) or inner(**inputs))
    backend = fp8pass.fp8_backend("lm_head", model=ours)
    trl_head.install_(ours, backend, None)
    run(ours, batch())
    assert seen and "another wrapper" in backend.report().skipped["lm_head"]


def test_a_forward_with_unknown_options_is_left_to_trl():
    _, model, _ = pair()
    forward, backend = model.forward, fp8pass.fp8_backend(model=model)
    forward.__func__.__kwdefaults__["from_a_later_release"] = None
    trl_head.install_(model, backend, None)
    assert model.forward is forward and "TRL's own head runs" in backend.report().notes[0]


def test_labels_of_another_length_are_named():
    ours, _, _ = pair()
    with pytest.raises(ValueError, match=r"labels have shape \(3, 20\)"):
        run(ours, batch() | {"labels": batch()["labels"][:, :20]})


@pytest.mark.slow
def test_two_ranks_with_unequal_numbers_of_labels_and_tokens(tmp_path):
    command = [sys.executable, "-m", "tests.compiling.ranks", tmp_path / "store"]
    options = {"cwd": Path(__file__).parents[2], "stderr": subprocess.STDOUT, "text": True}
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}

    def rank(number):
        return subprocess.run([*command, number], env=environment, stdout=subprocess.PIPE, timeout=300, **options)

    with ThreadPoolExecutor(2) as threads:
        for done in list(threads.map(rank, "01")):
            assert done.returncode == 0, done.stdout[-4000:]
