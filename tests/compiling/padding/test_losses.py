"""A loss that may read the padding is observed, and skipping ends if it does."""

import pytest
import torch
import transformers as hf
from torch import nn

from tests import zoo
from tests.compiling.padding.cases import MODELS, SIZES, padded, padding_notes, step, unconverted
from tests.harness import assert_close, error, fp8_warnings

pytestmark = pytest.mark.filterwarnings("ignore:.*selects no layer")


class WithZLoss(hf.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, labels):
        output = super().forward(input_ids, attention_mask, labels=labels)
        output.loss = output.loss + self.strength * output.logits.logsumexp(-1).square().mean()
        return output


def z_loss(strength):
    model = WithZLoss(hf.LlamaConfig(**SIZES))
    model.strength = strength
    return model


def hooked():
    model = MODELS["Llama"]()
    model.model.layers[0].register_forward_hook(lambda module, args, x: x - x.mean(1, keepdim=True))
    return model


def with_loss_function():
    model = MODELS["Llama"]()
    model.loss_function = lambda logits, **others: logits.square().mean()
    return model


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(64, 64, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.lstm(x)[0].contiguous()


def with_recurrent_head():
    model = MODELS["Llama"]()
    model.lm_head = Recurrent()
    return model


class Normalizing(hf.BertModel):
    def forward(self, input_ids, attention_mask, labels):
        hidden = super().forward(input_ids, attention_mask).last_hidden_state
        unit = hidden / hidden.norm(dim=-1, keepdim=True)
        return hf.modeling_outputs.CausalLMOutput((unit[..., 0] * attention_mask).sum(), unit)


OBSERVED = {
    "loss function": (with_loss_function, False),
    "recurrent head": (with_recurrent_head, False),
    "division by the norm": (lambda: Normalizing(hf.BertConfig(**zoo.TEXT, initializer_range=0.2)).eval(), True),
    "z-loss": (lambda: z_loss(1.0), False),
    "hook that mixes": (hooked, False),
    "own forward": (lambda: z_loss(0.0), True),
    "classifier": (
        lambda: hf.BertForSequenceClassification(hf.BertConfig(**zoo.TEXT, initializer_range=0.2)).eval(),
        True,
    ),
}


@pytest.mark.parametrize("name", OBSERVED)
def test_any_other_loss_is_observed_for_a_step_before_padding_is_skipped(captured, name):
    build, skips = OBSERVED[name]
    model, batch = build(), padded()
    plain, backend = unconverted(model)
    if name == "classifier":
        batch["labels"] = torch.tensor([0, 1, 1])
    for _ in range(2):
        assert_close(step(model, batch), step(plain, batch), 1e-4)
    assert (backend.report().padding_skipped > 0) == skips == (not padding_notes(backend))


def test_a_trainers_own_loss_is_observed_too(captured, tmp_path):
    class Regularized(hf.Trainer):
        def compute_loss(self, model, inputs, **options):
            output = model(**inputs)
            return output.loss + output.logits.square().mean()

    def train(model):
        args = hf.TrainingArguments(tmp_path, max_steps=2, use_cpu=True, save_strategy="no", report_to=[])
        return Regularized(model, args, lambda rows: padded(), [{"input_ids": [0]}]).train().training_loss

    plain, backend = unconverted(model := MODELS["Llama"]())
    assert train(model) == pytest.approx(train(plain), rel=1e-4) and "has a gradient" in padding_notes(backend)[0]


def test_a_loss_outside_the_model_that_reads_skipped_positions_ends_the_skipping(captured):
    model, batch = MODELS["Llama"](), padded()
    plain, _ = unconverted(model)
    model(**batch).logits.exp().mean().backward()
    with fp8_warnings() as messages:
        assert error(model(**batch).logits, plain(**batch).logits) < 1e-5
    assert len(messages) == 1 and "skip_padding=False" in messages[0]
