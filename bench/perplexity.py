"""Perplexity of pretrained language models under every recipe that freezes, on the prose of Python's manual."""

import argparse
import copy
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fp8pass
from bench import tables
from bench.command import record
from bench.rows import Row, add_arguments, installed_version
from fp8pass.frozen.targets import find_targets
from fp8pass.recipes import FROZEN

MODELS = ("HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2")
LENGTH, CALIBRATION_WINDOWS = 512, 2


def windows(tokenizer: Any, count: int) -> tuple[Tensor, Tensor]:
    """Windows spread over the whole text: those to measure on, and others to calibrate on."""
    ids = torch.tensor(tokenizer("\n".join(dict.fromkeys(topics.values())), verbose=False)["input_ids"])
    rows = ids[: len(ids) // LENGTH * LENGTH].view(-1, 1, LENGTH)
    chosen = rows[:: len(rows) // (count + CALIBRATION_WINDOWS)]
    return chosen[:count], chosen[count : count + CALIBRATION_WINDOWS]


def freeze(model: nn.Module, calibration: Tensor, recipe: str) -> Row:
    shapes = {name: target.shape.matrix for name, target in find_targets(model).items()}
    report = fp8pass.quantize_(model, recipe, progress=False)
    if FROZEN[recipe].forward.calibrated:
        with fp8pass.calibrate(model):
            for window in calibration:
                model(window)
    weights = sum(shapes[name][0] * shapes[name][1] for name in report.converted)
    assert report.bytes_before is not None and report.bytes_after is not None
    size = next(model.parameters()).dtype.itemsize - (report.bytes_before - report.bytes_after) / weights
    return {"layers": len(report.converted), "bytes_per_weight": size}


def round_like_torchao(model: nn.Module, calibration: Tensor) -> Row:
    """torchao's row-wise FP8 has no CPU matmul and no Conv1D, so its own quantizer rounds both operands here."""
    ao: Any = importlib.import_module("torchao.quantization")

    def rounded(matrix: Tensor) -> Tensor:
        return ao.Float8Tensor.from_hp(matrix.contiguous(), granularity=ao.PerRow()).dequantize()

    targets = [target for target in find_targets(model).values() if target.layer.role is None]
    for target in targets:
        target.weight.copy_(target.shape.from_matrix(rounded(target.shape.to_matrix(target.weight))))
        target.module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
    return {"layers": len(targets)}


CONTENDERS: dict[str, Callable[[nn.Module, Tensor], Row]] = {
    "original": lambda model, calibration: {},
    **{name: partial(freeze, recipe=name) for name in FROZEN},
    "torchao-rowwise": round_like_torchao,
}


@torch.no_grad()
def run(args: argparse.Namespace) -> Iterator[Row]:
    transformers: Any = importlib.import_module("transformers")
    versions = {package: installed_version(package) for package in ("torchao", "transformers")}
    for name in args.models:
        original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(args.device).eval()
        text, calibration = (
            t.to(args.device) for t in windows(transformers.AutoTokenizer.from_pretrained(name), args.windows)
        )
        wanted: list[Tensor] = []
        for contender in dict.fromkeys(["original", *args.contenders]):
            model = copy.deepcopy(original)
            row, losses, divergences = CONTENDERS[contender](model, calibration), [], []
            for index, window in enumerate(text):
                got = model(window).logits[0, :-1].log_softmax(-1)
                wanted += [got] if contender == "original" else []
                losses.append(F.nll_loss(got, window[0, 1:]))
                divergences.append(F.kl_div(got, wanted[index], reduction="batchmean", log_target=True))
            row |= {"perplexity": torch.stack(losses).mean().exp().item(), "kl": torch.stack(divergences).mean().item()}
            yield {"model": name, "contender": contender, "tokens": text.numel(), **row, **versions}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.perplexity", description=__doc__)
    add_arguments(parser)
    parser.add_argument("--models", nargs="+", default=MODELS, help="Hugging Face names or folders")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--windows", type=int, default=12, help=f"of {LENGTH} tokens")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    return record("perplexity", args, run(args), tables.perplexity)


if __name__ == "__main__":
    sys.exit(main())
