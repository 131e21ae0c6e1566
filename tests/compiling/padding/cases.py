"""Padded batches, and the small models that take them."""

import copy

import peft
import torch
import transformers as hf

import fp8pass
from tests import zoo

LENGTHS = (23, 9, 14)
SIZES = {**zoo.DECODER, "initializer_range": 0.2}  # large enough for a leak between rows to show


def padded(lengths=LENGTHS, side="right", device="cpu"):
    tokens = torch.randint(3, 128, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(sum(lengths)))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask if side == "right" else mask.flip(1)
    batch = {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}
    return {name: value.to(device) for name, value in batch.items()}


def step(model, batch, **options):
    model.zero_grad()
    output = model(**batch, **options)
    output.loss.backward()
    assert output.logits.isfinite().all()
    logits = output.logits[batch["attention_mask"].bool()] if output.logits.dim() == 3 else output.logits
    found = {"loss": output.loss.detach(), "logits": logits.detach()}
    return found | {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def unconverted(model, **options):
    """With no layer in FP8, the results must be the plain model's to fp32's rounding."""
    return copy.deepcopy(model), fp8pass.compile_(model, lambda name, module: False, **options)


def padding_notes(backend):
    return [note for note in backend.report().notes if "adding" in note]


def causal(config):
    return hf.AutoModelForCausalLM.from_config(config)


def checkpointed():
    model = causal(hf.LlamaConfig(**SIZES))
    model.gradient_checkpointing_enable()
    return model


def adapted():
    config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(checkpointed(), config)


WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "Llama": lambda: causal(hf.LlamaConfig(**SIZES)),
    "with a cache": lambda: causal(hf.LlamaConfig(**SIZES | {"use_cache": True})),
    "checkpointed LoRA": adapted,
    "windows": lambda: causal(hf.Gemma3TextConfig(**SIZES, **WINDOWS)),
    "GPT-2": lambda: causal(hf.GPT2Config(vocab_size=128, n_embd=64, n_layer=2, n_head=4, use_cache=False)).eval(),
    "encoder": lambda: hf.BertForMaskedLM(hf.BertConfig(**zoo.TEXT, initializer_range=0.2)).eval(),
}
