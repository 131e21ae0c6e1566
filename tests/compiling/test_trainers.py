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
from fp8pass.compiling import trainer_loop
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
    assert count_ops(tail)["linear"] == 1  # the logits are dropped only on request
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


@pytest.mark.parametrize("poisoned", [False, True])
def test_bookkeeping_that_overlaps_the_backward_logs_the_same(device, tmp_path, poisoned):
    def train(prepare):
        torch.manual_seed(0)
        model, rows = zoo.llama()[0], [torch.randint(128, (n,)) for n in (5, 9, 7, 3)]
        if poisoned:  # the loss of the second micro-batch is infinite, which the Trainer leaves out of its log
            model.register_forward_hook(
                lambda m, args, out: {"loss": out.loss + 1 / torch.tensor(out.logits.shape[1] - 9)}
            )
        sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "max_steps": 2}
        args = hf.TrainingArguments(tmp_path, use_cpu=device == "cpu", save_strategy="no", report_to=[], **sizes)
        trainer = hf.Trainer(model, args, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
        prepare(trainer)
        return trainer.train().training_loss, trainer.state.total_flos, trainer

    want = train(lambda trainer: None)
    got = train(trainer_loop.overlap_bookkeeping_)
    assert got[0] == pytest.approx(want[0], rel=1e-5) and got[1] == want[1] > 0
    inputs = {"input_ids": zoo.tokens(device), "labels": zoo.tokens(device)}
    assert (type(got[2].training_step(got[2].model, inputs)) is not torch.Tensor) == (device == "cuda")


def test_a_trainer_that_would_replace_its_model_is_refused(tmp_path):
    trainer = hf.Trainer(args=hf.TrainingArguments(tmp_path, **SETTINGS), model_init=llama)
    with pytest.raises(ValueError, match="inside model_init"):
        fp8pass.compile_(trainer)


def trl_trainer(kind, folder, columns, settings, prepare=None, **options):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    llama().save_pretrained(folder)
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    if prepare:
        prepare(model)
    return getattr(trl, f"{kind}Trainer")(
        model,
        args=getattr(trl, f"{kind}Config")(folder, **{**SETTINGS, "bf16": False, **settings}),
        train_dataset=datasets.Dataset.from_dict(columns),
        processing_class=tokenizer(),
        **options,
    )


PAIRS = {"prompt": TEXTS, "chosen": TEXTS[::-1], "rejected": TEXTS[1:] + TEXTS[:1]}


@pytest.mark.parametrize("adapters", [False, True])
def test_dpo_at_a_learning_rate_of_zero_gives_the_log_of_two(captured, tmp_path, adapters):
    config = lora() if adapters else None
    trainer = trl_trainer("DPO", tmp_path, PAIRS, {"learning_rate": 0.0, "beta": 1.0}, peft_config=config)
    backend = fp8pass.compile_(trainer, strict=True)
    assert logged(trainer) == pytest.approx([math.log(2)] * 2, abs=1e-4) and len(backend.report().converted) == 15


def lora():
    return pytest.importorskip("peft").LoraConfig(r=4, target_modules=["q_proj"])


def reward(completions, **columns):
    return [float(sum(map(ord, text)) % 7) for text in completions]


GRPO = {"beta": 0.1, "num_generations": 2, "max_completion_length": 3, "max_steps": 1}
RUNS = {  # each trainer's columns, settings and other arguments
    "SFT": ({"prompt": TEXTS, "completion": TEXTS[::-1]}, {}, {}),
    "DPO": (PAIRS, {"use_weighting": True}, {}),
    "KTO": ({"prompt": TEXTS, "completion": TEXTS[::-1], "label": [True, False] * 2}, {}, {}),
    "GRPO": ({"prompt": TEXTS}, {**GRPO, "temperature": 0.7}, {"reward_funcs": reward}),
}


@pytest.mark.parametrize("kind", RUNS)
@pytest.mark.parametrize("variant", ["all weights", "adapters", "autocast"])
def test_trl_trainers_log_and_learn_as_with_their_own_head(captured, device, tmp_path, kind, variant):
    columns, settings, options = RUNS[kind]
    settings = {**settings, "max_steps": 1, "optim": "sgd", "learning_rate": 0.1, "use_cpu": device == "cpu"}
    settings["bf16"] = variant == "autocast"
    logs, updates = [], []
    for ours in (False, True):
        torch.manual_seed(0)
        config = lora() if variant == "adapters" else None
        trainer = trl_trainer(kind, tmp_path, columns, settings, peft_config=config, **options)
        before = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
        if ours:
            backend = fp8pass.compile_(trainer, exclude="layers", when="always", strict=True)
        elif variant == "autocast":  # the same attention kernel, since another's bf16 rounding would hide the head's
            fp8pass.compile_(trainer, exclude="")
        trainer.train()
        logs.append({key: float(value) for key, value in trainer.state.log_history[0].items() if "time" not in key})
        updates.append(torch.nn.utils.parameters_to_vector(trainer.model.parameters()) - before)
    assert "entropy" in logs[0] and logs[1].pop("grad_norm") == pytest.approx(logs[0].pop("grad_norm"), rel=0.03)
    assert logs[1] == pytest.approx(logs[0], abs=0.05 if variant == "autocast" else 1e-3)
    assert 1e-3 < error(updates[1], updates[0]) < 0.05
    assert [d.precision for d in backend.report().decisions if d.converted] == ["FP8 gradients"]


@pytest.mark.parametrize(
    ("kind", "settings", "adapters"),
    [("DPO", {}, False), ("DPO", {}, True), ("DPO", {"precompute_ref_log_probs": True}, False)]
    + [(kind, {}, False) for kind in ("KTO", "GRPO")],
)
def test_a_reference_that_compile_never_saw_stops_the_training(captured, tmp_path, kind, settings, adapters):
    columns, usual, options = RUNS[kind]
    options = {**options, "peft_config": lora() if adapters else None}
    trainer = trl_trainer(kind, tmp_path, columns, usual | settings, prepare=fp8pass.compile_, **options)
    with pytest.raises(RuntimeError, match=r"call fp8pass.compile_\(trainer\)"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_compiling_the_trainer_after_its_model_covers_the_reference(captured, tmp_path):
    trainer = trl_trainer("DPO", tmp_path, PAIRS, {"learning_rate": 0.0, "beta": 1.0}, prepare=fp8pass.compile_)
    fp8pass.compile_(trainer)
    assert logged(trainer) == pytest.approx([math.log(2)] * 2, abs=1e-4)


@pytest.mark.parametrize(("kind", "adapters"), [("SFT", False), ("SFT", True), ("GRPO", False)])
def test_a_model_that_was_compiled_before_its_trainer_gets_our_head(captured, tmp_path, kind, adapters):
    columns, settings, options = RUNS[kind]
    settings, backends = {**settings, "max_steps": 2, "bf16": True} | ({"beta": 0.0} if kind == "GRPO" else {}), []
    options = {**options, "prepare": lambda model: backends.append(fp8pass.compile_(model))}
    trl_trainer(kind, tmp_path, columns, settings, peft_config=lora() if adapters else None, **options).train()
    assert "lm_head" in backends[0].report().converted


def test_the_report_names_the_models_that_were_left_alone(tmp_path):
    judge = hf.LlamaForSequenceClassification(hf.LlamaConfig(**zoo.DECODER, num_labels=1))
    options = {"reward_funcs": [reward, judge], "reward_processing_classes": [tokenizer(), tokenizer()]}
    trainer = trl_trainer("GRPO", tmp_path, {"prompt": TEXTS}, GRPO, **options)
    (note,) = [note for note in fp8pass.compile_(trainer).report().notes if "left alone" in note]
    assert note.startswith("trainer.reward_funcs[1] (LlamaForSequenceClassification)")


def test_distillation_compiles_the_student_by_blocks_and_leaves_the_teacher_alone(captured, tmp_path):
    settings = {"max_steps": 1, "max_completion_length": 1}
    trainer = trl_trainer("Distillation", tmp_path, {"prompt": TEXTS}, settings, teacher_model=llama())
    backend = fp8pass.compile_(trainer, when="always")
    trainer.train()
    assert max(count_ops(gm)["fp8pass.linear"] for gm in captured) == 4  # one block
    assert any("teacher_model" in note and "left alone" in note for note in backend.report().notes)


def test_code_after_a_graph_break_still_gets_the_logits(captured, tmp_path):
    class Regularized(hf.LlamaForCausalLM):
        def forward(self, input_ids, labels, **unused):
            output = super().forward(input_ids=input_ids, labels=labels)
            torch._dynamo.graph_break()
            return {"loss": output.loss + output.logits.square().mean()}

    trainer = plain_trainer(tmp_path)
    trainer.model.__class__ = Regularized
    want = trainer.model(zoo.tokens(), zoo.tokens())["loss"].item()
    fp8pass.compile_(trainer, "lm_head")
    with fp8_warnings():
        assert logged(trainer)[0] == pytest.approx(want, rel=1e-3)


def test_precomputed_reference_log_probabilities_are_refused(tmp_path):
    trainer = trl_trainer("DPO", tmp_path, PAIRS, {"precompute_ref_log_probs": True})
    with pytest.raises(ValueError, match="set it to False"):
        fp8pass.compile_(trainer)
    assert trainer.model._compiled_call_impl is None


def test_sft_trains_in_fp8(captured, tmp_path):
    trainer = trl_trainer("SFT", tmp_path, {"text": TEXTS[:2]}, {"learning_rate": 0.01})
    backend = fp8pass.compile_(trainer, strict=True)
    first, second = logged(trainer)
    assert second < 0.9 * first and set(backend.report().converted) == {*linears(trainer.model), "lm_head"}


@pytest.mark.parametrize("options", [{"regional": False}, {"regional": True}, {"filter": ""}], ids=str)
def test_sft_gets_our_head_on_every_route(captured, tmp_path, options):
    trainer = trl_trainer("SFT", tmp_path, {"text": TEXTS[:2]}, {"max_steps": 1, "bf16": True})
    backend = fp8pass.compile_(trainer, strict=True, **options)
    trainer.train()
    assert set(backend.report().converted) == {*linears(trainer.model), "lm_head"}
    assert math.isfinite(trainer.evaluate(trainer.train_dataset)["eval_loss"])


def test_grpo_has_no_kl_from_its_reference_before_it_learns(captured, tmp_path):
    trainer = trl_trainer("GRPO", tmp_path, {"prompt": TEXTS}, GRPO, reward_funcs=reward)
    backend = fp8pass.compile_(trainer, strict=True)
    assert logged(trainer, "kl") == [0.0]
    assert set(backend.report().converted) == {*linears(trainer.model), "lm_head"}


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
