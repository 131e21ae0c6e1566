"""compile_ on the transformers Trainer and on TRL's trainers."""

import copy
import math
import os

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

import fp8pass
from tests import zoo
from tests.harness import count_ops, error, fp8_warnings
from tests.test_zoo import linears

pytestmark = pytest.mark.slow

SETTINGS = {
    "max_steps": 2,
    "per_device_train_batch_size": 2,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "use_cpu": True,
}
TEXTS = ["the cat sat", "a dog ran on", "birds do fly", "fish swim"]


@pytest.fixture(autouse=True)
def fresh_accelerate(monkeypatch):
    """accelerate keeps its settings in a singleton, and the Trainer passes some to it in the environment."""
    state = pytest.importorskip("accelerate.state")
    monkeypatch.setattr(os, "environ", os.environ.copy())
    yield
    state.AcceleratorState._reset_state(reset_partial_state=True)


def llama():
    return zoo.llama(initializer_range=0.2, eos_token_id=1)[0]


def tokenizer():
    words = Tokenizer(models.WordLevel({chr(code): code for code in range(128)}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    names = ["input_ids", "attention_mask"]
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="\0", eos_token="\1", model_input_names=names)


def plain_trainer(folder, compute_loss_func=None, **settings):
    rows = [{"input_ids": row, "labels": row} for row in torch.cat([zoo.tokens()] * 2)]
    arguments = hf.TrainingArguments(folder, **SETTINGS, **settings)
    return hf.Trainer(llama(), arguments, train_dataset=rows, eval_dataset=rows, compute_loss_func=compute_loss_func)


def logged(trainer, key="loss"):
    trainer.train()
    return [float(entry[key]) for entry in trainer.state.log_history if key in entry]


@pytest.mark.parametrize("settings", [{"bf16": True, "gradient_checkpointing": True}, {"torch_compile": True}], ids=str)
def test_the_trainer_converts_blocks_and_head_and_still_evaluates(captured, tmp_path, settings):
    trainer = plain_trainer(tmp_path, **settings)
    want = trainer.model(zoo.tokens(), labels=zoo.tokens()).loss.item()
    backend = fp8pass.compile_(trainer, strict=True)
    with fp8_warnings() as messages:
        losses = logged(trainer)
    assert losses[0] == pytest.approx(want, rel=0.05) and not messages
    assert set(backend.report().converted) == {*linears(trainer.model), "lm_head"}
    (tail,) = [gm for gm in captured if count_ops(gm)["fp8pass.linear_cross_entropy"]]
    assert count_ops(tail)["linear"] == 0  # the logits are not made
    assert count_ops(*captured)["fp8pass.linear"] == 4  # one block
    assert trainer.predict(trainer.eval_dataset).predictions.shape == (4, 9, 128)


def own_loss(outputs, labels, num_items_in_batch=None):
    return F.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


@pytest.mark.parametrize(
    ("settings", "op"),
    [({"label_smoothing_factor": 0.1}, "log_softmax"), ({"compute_loss_func": own_loss}, "cross_entropy")],
)
def test_a_loss_outside_the_model_is_compiled_and_gets_its_logits(captured, tmp_path, settings, op):
    torch.manual_seed(0)
    want = logged(plain_trainer(tmp_path, **settings))
    torch.manual_seed(0)
    trainer = plain_trainer(tmp_path, **settings)
    fp8pass.compile_(trainer, strict=True)
    assert logged(trainer) == pytest.approx(want, rel=0.05) and count_ops(*captured)[op] == 1


def test_a_trainer_that_would_replace_its_model_is_refused(tmp_path):
    trainer = hf.Trainer(args=hf.TrainingArguments(tmp_path, **SETTINGS), model_init=llama)
    with pytest.raises(ValueError, match="inside model_init"):
        fp8pass.compile_(trainer)


def trl_trainer(kind, folder, columns, settings, **options):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    llama().save_pretrained(folder)
    return getattr(trl, f"{kind}Trainer")(
        hf.AutoModelForCausalLM.from_pretrained(folder),
        args=getattr(trl, f"{kind}Config")(folder, **{**SETTINGS, "bf16": False, **settings}),
        train_dataset=datasets.Dataset.from_dict(columns),
        processing_class=tokenizer(),
        **options,
    )


PAIRS = {"prompt": TEXTS, "chosen": TEXTS[::-1], "rejected": TEXTS[1:] + TEXTS[:1]}


@pytest.mark.parametrize("adapters", [False, True])
def test_dpo_at_a_learning_rate_of_zero_gives_the_log_of_two(captured, tmp_path, adapters):
    config = pytest.importorskip("peft").LoraConfig(r=4, target_modules=["q_proj"]) if adapters else None
    trainer = trl_trainer("DPO", tmp_path, PAIRS, {"learning_rate": 0.0, "beta": 1.0}, peft_config=config)
    backend = fp8pass.compile_(trainer, strict=True)
    assert logged(trainer) == pytest.approx([math.log(2)] * 2, abs=1e-4) and len(backend.report().converted) == 14


def test_dpo_with_only_the_policy_compiled_is_what_goes_wrong(captured, tmp_path):
    trainer = trl_trainer("DPO", tmp_path, PAIRS, {"learning_rate": 0.0, "beta": 1.0, "max_steps": 1})
    fp8pass.compile_(trainer.model)
    assert abs(logged(trainer)[0] - math.log(2)) > 0.01


def test_precomputed_reference_log_probabilities_are_refused(tmp_path):
    trainer = trl_trainer("DPO", tmp_path, PAIRS, {"precompute_ref_log_probs": True})
    with pytest.raises(ValueError, match="set it to False"):
        fp8pass.compile_(trainer)
    assert trainer.model._compiled_call_impl is None


def test_sft_trains_in_fp8(captured, tmp_path):
    trainer = trl_trainer("SFT", tmp_path, {"text": TEXTS[:2]}, {"learning_rate": 0.01})
    backend = fp8pass.compile_(trainer, strict=True)
    first, second = logged(trainer)
    assert second < 0.9 * first and set(backend.report().converted) == linears(trainer.model)


def test_grpo_has_no_kl_from_its_reference_before_it_learns(captured, tmp_path):
    def reward(completions, **columns):
        return [float(sum(map(ord, text)) % 7) for text in completions]

    settings = {"beta": 0.1, "num_generations": 2, "max_completion_length": 3, "max_steps": 1}
    trainer = trl_trainer("GRPO", tmp_path, {"prompt": TEXTS}, settings, reward_funcs=reward)
    backend = fp8pass.compile_(trainer, strict=True)
    assert logged(trainer, "kl") == [0.0] and set(backend.report().converted) == linears(trainer.model)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_policy_and_its_reference_agree_through_the_real_passes(graphs, device, tmp_path, checkpointing):
    """Their graphs are partitioned and fused differently, since only one has a backward."""
    trainer, tokens = plain_trainer(tmp_path), zoo.tokens(device).repeat(4, 4)
    policy = trainer.model.to(device, torch.bfloat16).train()
    trainer.ref_model, plain = copy.deepcopy(policy).eval().requires_grad_(False), policy(tokens).logits
    if checkpointing:
        policy.gradient_checkpointing_enable()
    fp8pass.compile_(trainer, when="always", strict=True)
    got = policy(tokens).logits
    with torch.no_grad():
        assert torch.equal(got, trainer.ref_model(tokens).logits) and error(got, plain) > 0.05
