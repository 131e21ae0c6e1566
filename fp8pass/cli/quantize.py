"""fp8pass quantize."""

from __future__ import annotations

import argparse
import json
import re
import warnings
from pathlib import Path

from rich.console import Console

from fp8pass.checkpoint import save
from fp8pass.checkpoint.export_schemes import describe, exportable
from fp8pass.checkpoint.folders import check_target, recover, replacing
from fp8pass.cli import loss
from fp8pass.cli.models import Loaded, choose_device, load
from fp8pass.cli.samples import calibration_batches, check_sample, held_out
from fp8pass.cli.sources import ModelFiles, locate
from fp8pass.frozen.calibration import calibrate
from fp8pass.frozen.freezing import quantize_
from fp8pass.frozen.targets import Chooser
from fp8pass.ptq.blocks import first_output
from fp8pass.recipes import Recipe, get_recipe
from fp8pass.report import Fp8Warning, Report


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
        describe("each layer", exportable(get_recipe(args.recipe)))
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


def _quantize(loaded: Loaded, recipe: Recipe, args: argparse.Namespace) -> tuple[Report, dict[str, float]]:
    """Freeze the model, and return the report and what the model lost, if there is an input to measure that on."""
    model, device, batches = loaded.model, choose_device(args.device), calibration_batches(args, loaded)
    inputs = held_out(args, loaded, required=recipe.forward.calibrated)
    try:
        before = None if inputs is None else first_output(model, inputs, device)
    except Exception:  # a model such as CLIP needs more than text, and can be quantized all the same
        if batches or recipe.forward.calibrated:
            raise
        before = None
    options = {"filter": args.filter, "exclude": args.exclude, "data": batches, "device": device, "offload": True}
    report = quantize_(model, recipe, **options)
    if not report.converted:
        raise ValueError(f"{report.notes[-1]} Nothing was written")
    if inputs is None or before is None:
        return report, {}
    if recipe.forward.calibrated and not batches:
        with calibrate(model):
            first_output(model, inputs, device)
    return report, loss.measure(loaded, inputs, before, first_output(model, inputs, device))


def run(args: argparse.Namespace) -> None:
    _check(args)
    choose_device(args.device)
    asked = get_recipe(args.recipe)
    recipe = exportable(asked) if args.format == "compressed-tensors" else asked  # or it is rounded twice
    loaded = load(args, "auto", writing=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Fp8Warning)  # the report has them as notes
        report, lost = _quantize(loaded, recipe, args)
    report.notes += loaded.notes
    if recipe != asked:
        advice = "" if args.text or args.inputs else " Calibrating with --text can remove over half of their error."
        report.notes += (f"The weights are {recipe.name!r}, since the export cannot hold {asked.name!r}.{advice}",)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", Fp8Warning)
        _write(loaded, args)
    report.notes += tuple(_for_a_terminal(str(each.message)) for each in caught if each.category is Fp8Warning)
    if args.json:
        print(json.dumps(json.loads(report.to_json()) | {"loss": lost}, indent=1))
        return
    Console(highlight=False).print(report)
    if lost:
        print(
            loss.in_words(lost, f"{args.inputs}, which it was calibrated on" if args.inputs else "a built-in passage")
        )
    else:
        print("What the model lost was not measured, since it does not run on text alone; pass --inputs for that.")
    if args.format == "compressed-tensors":
        reader = args.reader or "vLLM or transformers"
    else:
        reader = f"{type(loaded.model).__name__}.from_pretrained({str(args.out)!r}) after importing fp8pass.huggingface"
    print(f"Wrote {args.out}. Read it with {reader}, or with fp8pass.load_.")
