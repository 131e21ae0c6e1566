"""Time and GPU memory of `quantize_(data=)` on a few random blocks of Llama-3-8B's shape, and so of all 32."""

import argparse
import importlib
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

import fp8pass
from bench.harness import sharing, tables
from bench.harness.command import choose_device, make_parser, record
from bench.harness.rows import Row

BLOCKS = 32
LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
TINY = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}


def run(args: argparse.Namespace, device: str) -> Iterator[Row]:
    """The model starts in host memory, as after `from_pretrained`. Its vocabulary is small, since that stays there."""
    transformers: Any = importlib.import_module("transformers")
    sizes, shape = (TINY, (2, 1, 16)) if args.tiny else (LLAMA, (128, 1, 2048))
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=args.blocks, vocab_size=8192)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cpu()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    batches = list(torch.randint(config.vocab_size, shape))
    with sharing.alone():
        start = time.perf_counter()
        report = fp8pass.quantize_(model, args.recipe, data=batches, device=device, progress=False)
        seconds = time.perf_counter() - start
    frozen = sum(model.get_submodule(name).weight.nbytes for name in report.converted)
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else 0
    whole = {"minutes": seconds / args.blocks * BLOCKS / 60, "frozen_gb": frozen / args.blocks * BLOCKS / 1e9}
    yield {"contender": args.recipe, "blocks": args.blocks, "seconds": seconds, "peak_gb": peak / 1e9, **whole}


def table(rows: Sequence[Row]) -> tables.Table:
    columns = {"Recipe": "{contender}", "Blocks timed": "{blocks}", "Seconds": "{seconds:.1f}"}
    columns |= {"Minutes for 32": "{minutes:.1f}", "Peak GB": "{peak_gb:.1f}", "GB of 32 frozen": "{frozen_gb:.1f}"}
    return tables.listing(rows, columns)


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("calibration", __doc__)
    parser.add_argument("--recipe", default="int4_wo")
    parser.add_argument("--blocks", type=int, default=2)
    args = parser.parse_args(argv)
    return record("calibration", args, run(args, choose_device(parser, args.tiny)), table)


if __name__ == "__main__":
    sys.exit(main())
