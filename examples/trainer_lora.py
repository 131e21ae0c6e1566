"""Fine-tune a causal LM with the transformers Trainer, PEFT LoRA and gradient checkpointing.

The frozen base runs in FP8 and the adapters keep their precision. Needs transformers, peft and accelerate.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import fp8pass


def main(argv: Sequence[str] | None = None) -> tuple[fp8pass.Report, list[float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hugging Face name or folder")
    parser.add_argument("--text", type=Path, default=Path(argparse.__file__), help="default: a file of Python's own")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=128, help="tokens per sample")
    args = parser.parse_args(argv)

    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(args.text.read_text()).input_ids)
    samples = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, args.length, args.length)]
    base = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))

    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            max_steps=args.steps,
            per_device_train_batch_size=4,
            learning_rate=2e-3,
            gradient_checkpointing=True,
            bf16=torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        trainer = Trainer(model, settings, train_dataset=samples)
        # A model this small gains no speed, so without when="always" its layers would be left alone.
        backend = fp8pass.compile_(trainer, when="always")
        trainer.train()
    print(backend.report())
    return backend.report(), [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    main()
