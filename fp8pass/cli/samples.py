"""The batches that a command runs a model on."""

from __future__ import annotations

import argparse
import inspect
from typing import Any

import torch
from torch import Tensor

from fp8pass.cli.models import Loaded

_WINDOW = 2048  # tokens in each sequence that calibrates
_MOST_CHARACTERS = 16  # for each token, so that a huge file is not tokenized whole
_PASSAGE = """\
The ferry left the harbour at ten past six, twenty minutes late, because a lorry full of apples had stalled on the \
ramp. Most of the passengers did not mind. They had made the crossing hundreds of times, and knew that the captain \
would win the time back once the tide turned. A teacher marked essays by the window. Two brothers argued about whether \
their father's boat was worth repairing, and agreed only that neither of them could pay for it.

Tides are caused by the pull of the Moon and, to a lesser degree, of the Sun. When the three bodies are in line, the \
difference between high and low water is greatest; in some estuaries it exceeds 12 metres. Engineers have long wanted \
to turn this movement into electricity, but salt water corrodes turbines, and a barrage changes the habitat of every \
fish and bird behind it.

"How do I find the average of a list in Python?" asked the younger brother, who was studying for an exam.

def average(values):
    if not values:
        raise ValueError("the list is empty")
    return sum(values) / len(values)

In 1987 the council voted to replace the ferry with a bridge. The cost was 4.5 million, the islanders were divided, \
and after three inquiries the plan was dropped. Today the service carries about 90,000 people a year. Tickets can be \
bought on board, children under five travel free, and in winter the last boat returns at half past eight.
"""


def check_sample(args: argparse.Namespace) -> None:
    """Check `--text` and `--inputs` before the model is loaded, which takes a while."""
    for option, path in (("--text", args.text), ("--inputs", args.inputs)):
        if path is not None and not path.is_file():
            raise FileNotFoundError(f"there is no file {path}; give {option} one that exists")
    _text(args)


def _text(args: argparse.Namespace) -> str:
    try:
        text = _PASSAGE if args.text is None else args.text.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{args.text} is not UTF-8 (at byte {error.start}); save it as UTF-8") from None
    if not text.strip():
        raise ValueError(f"{args.text} is empty; give --text a file with some text")
    return text


def longest_sequence(model: Any) -> int | None:
    return getattr(model.config, "max_position_embeddings", None)


def _from_file(args: argparse.Namespace, model: Any) -> dict[str, Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        inputs = load_file(args.inputs)
        inspect.signature(model.forward).bind(**inputs)
    except (SafetensorError, TypeError) as error:
        raise ValueError(
            f"{args.inputs} does not hold the inputs of a {type(model).__name__} ({error}); "
            "write them with safetensors.torch.save_file, each under its argument's name"
        ) from error
    return {key: value.to(model.dtype) if value.is_floating_point() else value for key, value in inputs.items()}


def _why_no_text(loaded: Loaded) -> str | None:
    if getattr(loaded.model, "main_input_name", None) != "input_ids":
        return "does not read text"
    return "has no tokenizer" if loaded.tokenizer is None and loaded.model.device.type != "meta" else None


def _from_text(args: argparse.Namespace, loaded: Loaded, text: str, count: int, window: int) -> list[dict[str, Tensor]]:
    """Return the first `count` tokens of a text, as batches of one sequence of up to `window` tokens."""
    model, tokenizer = loaded.model, getattr(loaded.tokenizer, "tokenizer", loaded.tokenizer)
    if lack := _why_no_text(loaded):
        raise ValueError(f"{args.model} {lack}; pass --inputs, a safetensors file of its keyword inputs")
    window = min(window, count, longest_sequence(model) or window)
    if model.device.type == "meta":
        rows = [[0] * window]
    else:  # each sequence gets the tokens with which the model expects one to begin and end
        text, marks = text[: count * _MOST_CHARACTERS], tokenizer("")["input_ids"]
        ids, step = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], max(window - len(marks), 1)
        first = int(bool(marks) and marks[0] == tokenizer("a")["input_ids"][0])
        rows = [[*marks[:first], *ids[i : i + step], *marks[first:]] for i in range(0, len(ids), step)]
    names = ("input_ids", "decoder_input_ids") if model.config.is_encoder_decoder else ("input_ids",)
    return [dict.fromkeys(names, torch.tensor([row])) for row in rows[: -(-count // window)]]


def sample(args: argparse.Namespace, loaded: Loaded, device: torch.device) -> dict[str, Tensor]:
    if args.inputs is None:
        inputs = _from_text(args, loaded, _text(args), args.tokens, args.tokens)[0]
    else:
        inputs = _from_file(args, loaded.model)
    return {key: value.to(device) for key, value in inputs.items()}


def calibration_batches(args: argparse.Namespace, loaded: Loaded) -> list[dict[str, Tensor]] | None:
    """Return the batches of `--text` or `--inputs`, or None if neither was given."""
    if args.inputs is not None:
        return [_from_file(args, loaded.model)]
    return args.text and _from_text(args, loaded, _text(args), args.tokens, _WINDOW)


def held_out(args: argparse.Namespace, loaded: Loaded, required: bool) -> dict[str, Tensor] | None:
    """Return the batch to measure a model on: `--inputs`, or else the built-in passage if the model reads text."""
    if args.inputs is not None:
        return _from_file(args, loaded.model)
    return _from_text(args, loaded, _PASSAGE, _WINDOW, _WINDOW)[0] if required or not _why_no_text(loaded) else None
