"""fp8pass quantize."""

from __future__ import annotations

import argparse
import re
import warnings
from pathlib import Path

import torch
from rich.console import Console

from fp8pass.checkpoint import save
from fp8pass.checkpoint.export_schemes import describe, without_offsets
from fp8pass.checkpoint.folders import check_target, recover, replacing
from fp8pass.cli.models import Loaded, choose_device, load
from fp8pass.cli.samples import check_sample, sample
from fp8pass.cli.sources import ModelFiles, locate
from fp8pass.frozen.calibration import calibrate
from fp8pass.frozen.freezing import quantize_
from fp8pass.frozen.targets import Chooser
from fp8pass.recipes import get_recipe
from fp8pass.report import Fp8Warning


def _check_apart(source: ModelFiles, out: Path) -> None:
    """Raise if replacing the checkpoint in `out` would change the model that is being read."""
    config = source.find("config.json")
    assert config is not None
    top = Path(source.name) if source.folder else config.parent
    if any(out.samefile(part) for part in (top, config.parent, *top.iterdir()) if part.is_dir()):
        raise ValueError(f"{out} holds the model itself, whose weights would be lost; choose another folder")
    for file in top.rglob("*"):
        link = file
        while link.is_symlink() and link.exists():
            link = link.parent / link.readlink()
            if out.samefile(link.parent):
                raise ValueError(f"{file} is a link to a file in {out}, which would be lost; choose another folder")


def _check(args: argparse.Namespace) -> None:
    """Check the arguments before the model is loaded, which takes a while."""
    check_sample(args)
    Chooser(args.recipe, args.filter, args.exclude)
    if args.format == "compressed-tensors":
        describe("each layer", get_recipe(args.recipe))
    elif args.reader:
        raise ValueError(f"--reader {args.reader} is not for --format {args.format}; pass --format compressed-tensors")
    out, (source, _) = args.out.expanduser(), locate(args.model, args.subfolder, args.revision)
    if source.find("adapter_config.json"):
        raise ValueError(
            f"{source} holds an adapter beside its model, and only one of them could be written. Merge them with "
            "fp8pass.merge_ and save the result, or move adapter_config.json away to quantize the base alone"
        )
    if out.is_dir():
        _check_apart(source, out)
        recover(out)
    check_target(out, args.overwrite, "--overwrite")


def _for_a_terminal(warning: str) -> str:
    """Return a warning of `save` with this command's options in place of the function's."""
    return re.sub(r"reader='(\w+)'", r"--reader \1", warning.replace("from quantize_", "with --exclude"))


def _write(loaded: Loaded, args: argparse.Namespace) -> None:
    if args.format == "compressed-tensors":
        options = {"format": args.format, "reader": args.reader, "overwrite": args.overwrite}
        save(loaded.model, args.out, tokenizer=loaded.tokenizer, **options)
        return
    with replacing(args.out, args.overwrite) as folder:
        loaded.model.save_pretrained(folder)
        if loaded.tokenizer is not None:
            loaded.tokenizer.save_pretrained(folder)


def run(args: argparse.Namespace) -> None:
    _check(args)
    device, asked = choose_device(args.device), get_recipe(args.recipe)
    recipe = without_offsets(asked) if args.format == "compressed-tensors" else asked  # or it is rounded twice
    loaded, calibrated = load(args, "auto", writing=True), recipe.forward.calibrated
    inputs, model = sample(args, loaded, device) if calibrated else {}, loaded.model
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Fp8Warning)  # the report has them as notes
        report = quantize_(
            model, recipe, filter=args.filter, exclude=args.exclude, device=device, offload=not calibrated
        )
    if not report.converted:
        raise ValueError(f"{report.notes[-1]} Nothing was written")
    if calibrated:
        with calibrate(model), torch.no_grad():
            model(**inputs)
    report.notes += loaded.notes
    if recipe != asked:
        report.notes += ("The weights are symmetric, as W4A16 is: compressed-tensors has no offsets.",)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", Fp8Warning)
        _write(loaded, args)
    report.notes += tuple(_for_a_terminal(str(each.message)) for each in caught if each.category is Fp8Warning)
    if args.json:
        print(report.to_json())
        return
    Console(highlight=False).print(report)
    if args.format == "compressed-tensors":
        reader = args.reader or "vLLM or transformers"
    else:
        reader = f"{type(model).__name__}.from_pretrained({str(args.out)!r}) after importing fp8pass.huggingface"
    print(f"Wrote {args.out}. Read it with {reader}, or with fp8pass.load_.")
