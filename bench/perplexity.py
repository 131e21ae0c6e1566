"""Perplexity of pretrained language models under every recipe that freezes, on the prose of Python's manual."""

import argparse
import copy
import importlib
import math
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fp8pass
from bench.harness.command import record
from bench.harness.rows import Row, add_arguments, installed_version
from bench.harness.tables import Table, cell
from fp8pass.frozen.targets import find_targets
from fp8pass.recipes import FORMER, FROZEN

MODELS = ("HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2")
LENGTH, CALIBRATION_WINDOWS = 512, 2
ORIGINAL, PEER = "original", "torchao-rowwise"
# `data=` gets text that is unlike the manual: the licences that Debian and Ubuntu install.
LICENCES = [Path("/usr/share/common-licenses", name) for name in ("GPL-3", "GFDL-1.3", "Apache-2.0", "MPL-2.0")]
DATA_WINDOWS = 8


def spread(tokenizer: Any, text: str, count: int) -> Tensor:
    """Return windows that are spread over the whole text."""
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    rows = ids[: len(ids) // LENGTH * LENGTH].view(-1, 1, LENGTH)
    return rows[:: len(rows) // count][:count]


def windows(tokenizer: Any, count: int) -> tuple[Tensor, Tensor]:
    """Return windows of the manual to measure on, and others for static recipes to calibrate on."""
    chosen = spread(tokenizer, "\n".join(dict.fromkeys(topics.values())), count + CALIBRATION_WINDOWS)
    return chosen[:count], chosen[count:]


def licence_batches(name: str) -> list[Tensor]:
    tokenizer = importlib.import_module("transformers").AutoTokenizer.from_pretrained(name)
    text = " ".join(word for file in LICENCES for word in file.read_text().split())
    return list(spread(tokenizer, text, DATA_WINDOWS)[:, 0].split(4))


def freeze(model: Any, calibration: Tensor, recipe: str | fp8pass.Recipe, data: bool = False) -> Row:
    shapes = {name: target.shape.matrix for name, target in find_targets(model).items()}
    report = fp8pass.quantize_(
        model, recipe, data=licence_batches(model.name_or_path) if data else None, progress=False
    )
    if fp8pass.get_recipe(recipe).forward.calibrated:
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


def round_like_bitsandbytes(model: nn.Module, calibration: Tensor) -> Row:
    """NF4 in blocks of 64, from bitsandbytes' own quantizer. Its scales stay in fp32, where it is most accurate."""
    bnb: Any = importlib.import_module("bitsandbytes.functional")
    targets = [target for target in find_targets(model).values() if target.layer.role is None]
    for target in targets:
        packed = bnb.quantize_4bit(target.shape.to_matrix(target.weight).contiguous(), quant_type="nf4")
        target.weight.copy_(target.shape.from_matrix(bnb.dequantize_4bit(*packed)))
    return {"layers": len(targets), "bytes_per_weight": 0.5 + 4 / 64}


def round_symmetrically(model: nn.Module, calibration: Tensor) -> Row:
    """The W4A16 export without zero points or data."""
    return freeze(model, calibration, fp8pass.get_recipe("int4").weight_only())


CONTENDERS: dict[str, Callable[[nn.Module, Tensor], Row]] = {
    ORIGINAL: lambda model, calibration: {},
    **{name: partial(freeze, recipe=name) for name in FROZEN | FORMER},
    **{f"{name}+data": partial(freeze, recipe=name, data=True) for name in ("int4_w4a16_wo", "int4_w4a16_zp")},
    "symmetric-w4a16": round_symmetrically,
    "bitsandbytes-nf4": round_like_bitsandbytes,
    PEER: round_like_torchao,
}


@torch.no_grad()
def run(names: Sequence[str], contenders: Sequence[str], count: int, device: str) -> Iterator[Row]:
    transformers: Any = importlib.import_module("transformers")
    versions = {package: installed_version(package) for package in ("torchao", "transformers")}
    for name in names:
        original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).eval()
        text, calibration = (t.to(device) for t in windows(transformers.AutoTokenizer.from_pretrained(name), count))
        models = {contender: copy.deepcopy(original) for contender in [ORIGINAL, *contenders]}
        rows = {contender: CONTENDERS[contender](model, calibration) for contender, model in models.items()}
        losses: dict[str, list[float]] = {contender: [] for contender in models}
        divergences = dict.fromkeys(models, 0.0)
        for window in text:
            for contender, model in models.items():
                got = model(window).logits[0, :-1].log_softmax(-1)
                if contender == ORIGINAL:
                    want = got
                losses[contender].append(F.nll_loss(got, window[0, 1:]).item())
                divergences[contender] += F.kl_div(got, want, reduction="batchmean", log_target=True).item()
        for contender, row in rows.items():
            row |= {"perplexity": math.exp(statistics.fmean(losses[contender])), "kl": divergences[contender] / count}
            if PEER in losses and contender not in (ORIGINAL, PEER) and count > 1:
                row |= against_peer(losses[contender], losses[PEER])
            yield {"model": name, "contender": contender, "tokens": text.numel(), **row, **versions}


def against_peer(losses: Sequence[float], theirs: Sequence[float]) -> Row:
    """The relative difference in perplexity, and its standard error over the windows."""
    differences = [ours - other for ours, other in zip(losses, theirs, strict=True)]
    error = statistics.stdev(differences) / math.sqrt(len(differences))
    return {"gap": math.expm1(statistics.fmean(differences)), "gap_error": error}


def table(rows: Sequence[Row]) -> Table:
    """A line per recipe, with two columns per model. The bytes are those of the first model."""
    found = {(row["contender"], row["model"]): row for row in rows}
    contenders, names = (list(dict.fromkeys(key[part] for key in found)) for part in (0, 1))
    counts = sorted({tokens for row in rows for tokens in row.get("speedups", ())})
    header = ["Recipe", "Bytes per weight", *(f"Speed-up, {tokens} token{'s' * (tokens > 1)}" for tokens in counts)]
    header += [text for name in names for text in (f"{name.rpartition('/')[2]} perplexity", "KL")]
    body = []
    for contender in contenders:
        group = [found.get((contender, name), {}) for name in names]
        cells = [cell(row, template) for row in group for template in ("{perplexity:.2f}", "{kl:.4f}")]
        speedups = [cell({"x": group[0].get("speedups", {}).get(tokens)}, "{x:.2f}x") for tokens in counts]
        body.append([contender, cell(group[0], "{bytes_per_weight:.3f}"), *speedups, *cells])
    return Table(header, body, sources=rows)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.perplexity", description=__doc__)
    add_arguments(parser)
    parser.add_argument("--models", nargs="+", default=MODELS, help="Hugging Face names or folders")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--windows", type=int, default=12, help=f"of {LENGTH} tokens")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    return record("perplexity", args, run(args.models, args.contenders, args.windows, args.device), table)


if __name__ == "__main__":
    sys.exit(main())
