"""Fine-tune an FP8 checkpoint with LoRA and TRL's SFTTrainer, merge the adapters, and export the model for vLLM.

The base stays in FP8 from the first file to the last. Needs transformers, peft and trl.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import fp8pass


def main(argv: Sequence[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="the folder of a causal LM, such as `hf download` makes")
    parser.add_argument("output", type=Path, help="a new folder for the merged model")
    parser.add_argument("--text", type=Path, default=Path(argparse.__file__), help="default: a file of Python's own")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=512, help="characters per sample")
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    args = parser.parse_args(argv)

    on_gpu = torch.cuda.is_available()
    tokenizer = AutoTokenizer.from_pretrained(args.checkpoint)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.checkpoint))
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    fp8pass.load_(model, args.checkpoint, device=device, dtype=dtype)

    text = args.text.read_text(encoding="utf-8")
    samples = [text[start : start + args.length] for start in range(0, len(text) - args.length, args.length)]
    with tempfile.TemporaryDirectory() as folder:
        settings = SFTConfig(
            folder,
            max_steps=args.steps,
            learning_rate=args.learning_rate,
            gradient_checkpointing=True,
            bf16=on_gpu,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        trainer = SFTTrainer(
            model,
            settings,
            train_dataset=Dataset.from_dict({"text": samples}),
            processing_class=tokenizer,
            peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        )
        fp8pass.compile_(trainer)
        trainer.train()

    fp8pass.save(fp8pass.merge_(trainer.model), args.output, format="compressed-tensors", tokenizer=tokenizer)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    main()
