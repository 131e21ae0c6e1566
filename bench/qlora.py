"""Held-out loss of QLoRA on bitsandbytes' NF4, on `int4_wo` under `compile_`, and of the latter's W4A16 export.

The text, the adapters and the schedule are those of `bench.finetune`. The export follows docs/checkpoints.md.
"""

import argparse
import importlib
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import fp8pass
from bench.finetune import RANK, held_out_loss, split_text, train
from bench.harness import tables
from bench.harness.command import record
from bench.harness.rows import Row, add_arguments, installed_version

NF4 = "bitsandbytes-nf4"


def run(args: argparse.Namespace) -> Iterator[Row]:
    transformers, peft, ours = map(importlib.import_module, ("transformers", "peft", "fp8pass.huggingface"))

    def load(name: str | Path, **options: Any) -> Any:
        kind = transformers.AutoModelForCausalLM
        return kind.from_pretrained(name, dtype=torch.bfloat16, device_map=args.device, use_cache=False, **options)

    batches, windows = split_text(transformers.AutoTokenizer.from_pretrained(args.model), args)
    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}
    untuned = held_out_loss(load(args.model), windows)
    for base in args.bases:
        config = transformers.BitsAndBytesConfig(**nf4) if base == NF4 else ours.Fp8PassConfig(base)
        model = load(args.model, quantization_config=config)
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"))
        backend = None if base == NF4 else fp8pass.compile_(model.train(), when="always", regional=True)
        row = {"untuned_bf16": untuned, "before": held_out_loss(model.train(), windows)}
        train(model, batches)
        row["after"] = held_out_loss(model, windows)
        if backend:
            row["expanded"] = len({each.name for each in backend.report().decisions if "expanded" in each.shape})
            with tempfile.TemporaryDirectory() as folder:
                model.save_pretrained(adapter := Path(folder, "adapter"))
                model = fp8pass.merge_(peft.PeftModel.from_pretrained(load(args.model), adapter), progress=False)
                fp8pass.quantize_(model, "w4a16", data=batches.flatten(0, 1).split(16), progress=False)
                fp8pass.save(model, export := Path(folder, "export"), format="compressed-tensors", reader="vllm")
                row["exported"] = held_out_loss(load(export), windows)
        sizes = {"steps": args.steps, "tokens": batches.numel(), "held_out_tokens": windows.numel()}
        yield {
            "model": args.model,
            "contender": base,
            **sizes,
            **row,
            "bitsandbytes": installed_version("bitsandbytes"),
        }


def table(rows: Sequence[Row]) -> tables.Table:
    stages = {"Untuned bf16": "untuned_bf16", "Before": "before", "After QLoRA": "after", "Exported": "exported"}
    columns = {title: f"{{{stage}:.4f}}" for title, stage in stages.items()}
    return tables.listing(rows, {"Base": "{contender}", "Steps": "{steps}", **columns})


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.qlora", description=__doc__)
    add_arguments(parser)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hugging Face name or folder")
    parser.add_argument("--bases", nargs="+", default=[NF4, "int4_wo"], help=f"{NF4!r} or frozen recipes")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--held-out", type=int, default=32, help="windows of --length tokens")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    return record("qlora", args, run(args), table)


if __name__ == "__main__":
    sys.exit(main())
