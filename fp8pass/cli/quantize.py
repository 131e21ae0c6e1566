"""fp8pass quantize."""

from __future__ import annotations

import argparse
import warnings
from pathlib import Path

import torch
from rich.console import Console

from fp8pass.checkpoint import save
from fp8pass.cli.models import choose_device, load
from fp8pass.cli.samples import check_sample, sample
from fp8pass.frozen.calibration import calibrate
from fp8pass.frozen.freezing import quantize_
from fp8pass.frozen.targets import Chooser
from fp8pass.recipes import get_recipe
from fp8pass.report import Fp8Warning


def _check(args: argparse.Namespace) -> None:
    """Before the model is loaded, which takes a while."""
    check_sample(args)
    Chooser(args.recipe, args.filter, args.exclude)
    out = args.out.expanduser()
    if out.is_file() or (out.is_dir() and any(out.iterdir()) and not args.overwrite):
        way_out = "choose a folder" if out.is_file() else "choose another, or pass --overwrite to replace a checkpoint"
        raise FileExistsError(f"{args.out} exists already; {way_out}")
    source = Path(args.model).expanduser()
    if source.is_dir() and out.is_dir() and any(out.samefile(p) for p in (source, *source.iterdir()) if p.is_dir()):
        raise ValueError(f"{args.out} holds the model itself, whose weights would be lost; choose another folder")


def run(args: argparse.Namespace) -> None:
    _check(args)
    device, calibrated = choose_device(args.device), get_recipe(args.recipe).forward.calibrated
    loaded = load(args, args.dtype or "auto")
    inputs, model = sample(args, loaded, device) if calibrated else {}, loaded.model
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Fp8Warning)  # the report has them as notes
        report = quantize_(
            model, args.recipe, filter=args.filter, exclude=args.exclude, device=device, offload=not calibrated
        )
    if not report.converted:
        raise ValueError(f"{report.notes[-1]} Nothing was written")
    if calibrated:
        with calibrate(model), torch.no_grad():
            model(**inputs)
    save(model, args.out, format=args.format, overwrite=args.overwrite, tokenizer=loaded.tokenizer)
    if args.json:
        print(report.to_json())
        return
    Console(highlight=False).print(report)
    kind = type(model).__name__
    reader = f"fp8pass.load_(model, {str(args.out)!r}), into a {kind} built from its config.json"
    print(
        f"Wrote {args.out}. Read it with {reader if args.format == 'fp8pass' else 'vLLM, transformers or ' + reader}."
    )
