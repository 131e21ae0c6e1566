"""explain and suggest on pretrained language models."""

import re
from pydoc_data.topics import topics

import pytest
import torch
import transformers as hf

import fp8pass
from fp8pass import explain
from fp8pass._torch import inductor
from tests.harness import error

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_forecast")]
OUTLIER = 2.0**20


def spoil_gpt2(model):
    block = model.transformer.h[7]
    block.ln_2.weight[0] *= OUTLIER
    block.ln_2.bias[0] *= OUTLIER
    block.mlp.c_fc.weight[0] /= OUTLIER
    return "transformer.h.7.mlp.c_fc"


def spoil_llama(model):
    block = model.model.layers[7]
    block.mlp.up_proj.weight[0] *= OUTLIER
    block.mlp.down_proj.weight[:, 0] /= OUTLIER
    return "model.layers.7.mlp.down_proj"


@pytest.mark.parametrize(
    ("name", "spoil"), [("openai-community/gpt2", spoil_gpt2), ("HuggingFaceTB/SmolLM2-135M", spoil_llama)]
)
def test_a_sensitive_layer_is_singled_out_and_the_budget_holds_on_other_text(name, spoil, monkeypatch):
    """An outlier channel that the weights undo changes nothing in fp32, but flushes its neighbours to zero in FP8."""
    try:
        model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
        tokenizer = hf.AutoTokenizer.from_pretrained(name)
    except OSError as failure:
        pytest.skip(f"cannot download {name}: {failure}")
    texts = (" ".join(topics[key].split())[:2000] for key in ("objects", "execmodel"))
    seen, unseen = (tokenizer(text, return_tensors="pt").input_ids[:, :32] for text in texts)
    sensitive, blocks = spoil(model), r"\.[6-8]\."

    report = explain(model, seen, filter=blocks, use_cache=False)
    worst, runner_up = (report.findings[layer] for layer in report.sensitive[:2])
    assert report.sensitive[0] == sensitive and worst.error_share > 0.8 and worst.underflow["input"] > 0.3
    assert worst.output_snr < 10 < 20 < runner_up.output_snr

    budget = 0.025
    exclude = report.suggest(max_error=budget)
    assert report.totals.output_error > 2 * budget and 0 < len(exclude) < len(report.converted)
    monkeypatch.setattr(inductor, "compile_graph", lambda gm, inputs, settings: gm.forward)
    backend, want = fp8pass.fp8_backend(blocks, exclude=exclude, model=model), model(unseen).logits
    for key, module in model.named_modules():
        if re.search(rf"{blocks}$", f"{key}."):
            module.compile(backend=backend)
    assert 0 < error(model(unseen, use_cache=False).logits, want) <= budget and sensitive in backend.report().skipped
