"""The commands and their options."""

from __future__ import annotations

import argparse
import math
from pathlib import Path

from fp8pass._version import __version__


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above zero, got {text!r}")
    return int(text)


def _share(text: str) -> float:
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = math.nan
    if not share > 0:
        raise argparse.ArgumentTypeError(f"expected an error above zero, such as 0.02 or 2%, got {text!r}")
    return share


def _command(
    commands: argparse._SubParsersAction[argparse.ArgumentParser], name: str, summary: str, reports: bool = True
) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    if reports:
        parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--traceback", action="store_true", help="show where an error came from")
    return parser


def _add_model(parser: argparse.ArgumentParser, recipe: str, sample: str, tokens: int) -> None:
    parser.add_argument("model", metavar="MODEL", help="a transformers or diffusers model: a hub name or a folder")
    parser.add_argument("--revision", metavar="NAME", help="a branch, tag or commit on the hub; default: main")
    parser.add_argument("--subfolder", metavar="NAME", help="of a pipeline; default: its transformer or unet")
    parser.add_argument("--recipe", default=recipe, metavar="NAME", help=f"default: {recipe}")
    parser.add_argument("--filter", action="append", metavar="REGEX", help="default: all but embedders and heads")
    parser.add_argument("--exclude", action="append", metavar="REGEX", help="layers to leave alone; may be repeated")
    parser.add_argument("--device", help="where to compute; default: a GPU if there is one")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], help="what to load the model in")
    given = parser.add_mutually_exclusive_group()
    given.add_argument("--text", type=Path, metavar="FILE", help=f"UTF-8 text {sample}")
    given.add_argument("--inputs", type=Path, metavar="FILE", help=f"a safetensors file of keyword inputs {sample}")
    parser.add_argument("--tokens", type=_count, default=tokens, metavar="N", help=f"of the text; default: {tokens}")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fp8pass", description="FP8 training and inference for PyTorch models.")
    parser.add_argument("--version", action="version", version=f"fp8pass {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")

    demo = _command(commands, "demo", "train a small Llama in bf16 and in FP8, and compare loss and speed", False)
    demo.add_argument("--device", choices=["cuda", "cpu"], help="default: a GPU with FP8 if there is one")
    demo.add_argument("--steps", type=_count, help="training steps; default: as many as suit the machine")

    explain = _command(commands, "explain", "measure what a recipe does to each layer, and predict its speed")
    _add_model(explain, "rowwise_fp8_wgrad", "to measure on, in place of a built-in passage", 256)
    explain.add_argument("--config-only", action="store_true", help="read no weights: predict speed, but not errors")
    explain.add_argument("--gpu", metavar="NAME", help="the card to predict for; default: the one in use, or H100")
    explain.add_argument("--batch", type=_count, metavar="N", help="the batch size to predict for")
    explain.add_argument("--sequence", type=_count, metavar="N", help="the sequence length to predict for")
    explain.add_argument(
        "--backward", action=argparse.BooleanOptionalAction, help="judge a training step; default: by the recipe"
    )
    explain.add_argument("--when", choices=["faster", "always"], default="faster", help="which layers to convert")
    explain.add_argument("--attention", choices=["fp8"], help="run attention in low precision too, for inference")
    explain.add_argument("--max-error", type=_share, metavar="SHARE", help="suggest exclusions for this budget, as 2%%")
    explain.add_argument("--html", type=Path, metavar="FILE", help="also write a page with heat maps")
    explain.add_argument("--overwrite", action="store_true", help="replace that page if it exists")

    quantize = _command(commands, "quantize", "freeze a model's weights in low precision, and save it")
    _add_model(quantize, "float8", "to calibrate on", 128 * 2048)
    quantize.add_argument("out", type=Path, metavar="OUT", help="the folder to write")
    quantize.add_argument(
        "--format",
        choices=["pretrained", "fp8pass", "compressed-tensors"],
        default="pretrained",
        help="pretrained, also called fp8pass, is for from_pretrained; compressed-tensors is for vLLM",
    )
    quantize.add_argument("--reader", choices=["vllm", "transformers"], help="which one must be able to run an export")
    quantize.add_argument(
        "--drop-unused", action="store_true", help="leave out tensors that the model has no place for"
    )
    quantize.add_argument("--overwrite", action="store_true", help="replace the checkpoint in OUT")

    _command(commands, "doctor", "show versions, GPUs and which features work here")
    return parser
