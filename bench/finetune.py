"""Held-out loss of a pretrained language model before and after LoRA, on an unquantized base and on a frozen one.

The text is the prose of Python's manual. Both runs start from the same adapters and see the same batches.
"""

import argparse
import copy
import importlib
import sys
from collections.abc import Iterator, Sequence
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

import fp8pass
from bench.harness import tables
from bench.harness.command import record
from bench.harness.rows import Row, add_arguments, succeeded

ORIGINAL, RANK, LEARNING_RATE, WARMUP = "original", 16, 5e-4, 10


def split_text(tokenizer: Any, args: argparse.Namespace) -> tuple[Tensor, Tensor]:
    """Return the training batches and the held-out windows. The manual repeats itself, so paragraphs are unique."""
    paragraphs = dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    ids = torch.tensor(tokenizer("\n\n".join(paragraphs), verbose=False)["input_ids"])
    windows = ids.unfold(0, args.length, args.length).to(args.device)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    held_out, rest = windows[: args.held_out], windows[args.held_out :]
    return rest[torch.arange(args.steps * args.batch) % len(rest)].view(args.steps, args.batch, -1), held_out


@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def held_out_loss(model: nn.Module, windows: Tensor) -> float:
    return sum(model(some, labels=some).loss.item() * len(some) for some in windows.split(16)) / len(windows)


def train(model: nn.Module, batches: Tensor) -> None:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], LEARNING_RATE)
    rate = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / WARMUP, 1 - step / len(batches)))
    for batch in batches:
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        rate.step()


def run(args: argparse.Namespace) -> Iterator[Row]:
    transformers: Any = importlib.import_module("transformers")
    peft: Any = importlib.import_module("peft")
    base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_cache=False)
    batches, windows = split_text(transformers.AutoTokenizer.from_pretrained(args.model), args)
    for contender in args.bases:
        torch.manual_seed(0)
        config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
        model = peft.get_peft_model(copy.deepcopy(base).to(args.device), config)
        if contender != ORIGINAL:
            fp8pass.quantize_(model, contender, progress=False)
            fp8pass.compile_(model, regional=True)  # the head stays as it is, so any gap is the blocks'
        losses = {"before": held_out_loss(model, windows)}
        train(model, batches)
        losses["after"] = held_out_loss(model, windows)
        losses["merged"] = held_out_loss(fp8pass.merge_(model, progress=False), windows)
        sizes = {"steps": args.steps, "tokens": batches.numel(), "held_out_tokens": windows.numel()}
        yield {"model": args.model, "contender": contender, **sizes, **losses}


def table(rows: Sequence[Row]) -> tables.Table:
    """Each loss, and its gap from the first row's."""
    stages = {"Before": "before", "After LoRA": "after", "Merged": "merged"}
    columns = {title: f"{{{stage}:.4f}} ({{{stage}_gap:+.2%}})" for title, stage in stages.items()}
    rows = succeeded(rows)
    rows = [row | {f"{stage}_gap": row[stage] / rows[0][stage] - 1 for stage in stages.values()} for row in rows]
    return tables.listing(rows, {"Base": "{contender}", "Steps": "{steps}", **columns})


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.finetune", description=__doc__)
    add_arguments(parser)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hugging Face name or folder")
    parser.add_argument("--bases", nargs="+", default=[ORIGINAL, "float8"], help=f"{ORIGINAL!r} or frozen recipes")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--held-out", type=int, default=64, help="windows of --length tokens")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    return record("finetune", args, run(args), table)


if __name__ == "__main__":
    sys.exit(main())
