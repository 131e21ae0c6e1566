"""fp8pass explain."""

from __future__ import annotations

import argparse
import inspect
import json
from typing import Any

import torch
from rich.console import Console
from torch import Tensor

from fp8pass.cli.models import choose_device, load
from fp8pass.cli.samples import check_sample, longest_sequence, sample
from fp8pass.cost.cards import named_gpu
from fp8pass.diagnosis import explain
from fp8pass.diagnosis.budget import fold_patterns
from fp8pass.layers.selection import Selection
from fp8pass.recipes import get_recipe

_STEP_TOKENS, _SEQUENCE = 16384, 2048  # a usual step for one card


def _full_size(args: argparse.Namespace, model: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor] | None:
    if args.inputs is None:
        length = args.sequence or min(_SEQUENCE, longest_sequence(model) or _SEQUENCE)
        shape = (args.batch or max(1, _STEP_TOKENS // length), length)
        return {key: torch.empty(shape, dtype=value.dtype, device="meta") for key, value in inputs.items()}
    if args.batch is None:
        return None
    largest = max(inputs.values(), key=Tensor.dim)  # position tables and the like have no batch axis
    batched = {key: value for key, value in inputs.items() if value.shape[:1] == largest.shape[:1]}
    return {key: value.new_empty((args.batch, *value.shape[1:]), device="meta") for key, value in batched.items()}


def _check(args: argparse.Namespace) -> None:
    """Before the model is loaded, which takes a while."""
    check_sample(args)
    Selection(args.filter, args.exclude, args.recipe, protect=True, why_unfit=lambda recipe: None)
    if args.gpu is not None:
        named_gpu(args.gpu)
    if args.inputs is not None and args.sequence is not None:
        raise ValueError(f"--sequence {args.sequence} is for text; with --inputs, save tensors of that length")
    if args.html is not None and args.html.exists() and not args.overwrite:
        raise FileExistsError(f"{args.html} exists already; pass --overwrite to replace it")
    if args.html is not None and not args.html.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {args.html.parent} for --html; create it first")


def _as_code(exclude: list[str], given: int) -> str:
    """Return an `exclude=` argument with a line for each kind of layer. The first `given` patterns are the user's."""
    patterns = [*exclude[:given], *fold_patterns(exclude[given:])]
    return "exclude=[" + "".join(f"\n    {pattern!r}," for pattern in patterns) + ("\n]" if patterns else "]")


def run(args: argparse.Namespace) -> None:
    _check(args)
    device = choose_device(args.device)
    # Most CPUs multiply 16-bit matrices many times slower than fp32 ones.
    loaded = load(args, "float32" if device.type == "cpu" else "auto", writing=False)
    blank = loaded.model.device.type == "meta"
    if blank and args.max_error is not None:
        raise ValueError(f"--max-error needs the weights of {args.model}, to measure errors on; leave it out")
    gpu = args.gpu or (None if device.type == "cuda" else "H100")
    device = loaded.model.device if blank else device
    inputs, model = sample(args, loaded, device), loaded.model.to(device)
    trains = len(get_recipe(args.recipe).steps) > 1 and not args.attention
    backward = trains if args.backward is None else args.backward
    parameters = inspect.signature(model.forward).parameters
    if backward and args.inputs is None and "labels" in parameters and model.can_generate():
        inputs["labels"] = inputs["input_ids"]
    full_size = _full_size(args, model, inputs)
    report = explain(
        model,
        filter=args.filter,
        recipe=args.recipe,
        exclude=args.exclude,
        backward=backward,
        gpu=gpu,
        full_size=full_size,
        when=args.when,
        attention=args.attention,
        **inputs,  # type: ignore[arg-type]
        **({"use_cache": False} if "use_cache" in parameters else {}),  # type: ignore[arg-type]
    )
    if full_size:
        key = max(full_size, key=lambda key: inputs[key].dim())
        small, large = (" x ".join(map(str, batch[key].shape)) for batch in (inputs, full_size))
        errors = "Decisions" if blank else f"Errors are for {key} of {small}; decisions"
        report.notes += (f"{errors}, speed and memory are for {large} (--batch).",)
    report.notes += loaded.notes
    report.notes += (f"Weights are counted as loaded, in {str(model.dtype).removeprefix('torch.')} (--dtype).",)
    if args.html is not None:
        args.html.write_text(report.to_html(), encoding="utf-8")
    if not args.json:
        Console(highlight=False).print(report)
    suggestion = {} if args.max_error is None else {"exclude": report.suggest(args.max_error)}
    if args.json:
        print(json.dumps(json.loads(report.to_json()) | suggestion, indent=1))
    elif suggestion:
        print(f"\nTo keep the output's error within {args.max_error:g}:")
        print(_as_code(suggestion["exclude"], len(args.exclude or ())))
