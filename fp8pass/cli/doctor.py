"""fp8pass doctor."""

from __future__ import annotations

import argparse
import json
import platform
from importlib import metadata
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fp8pass._torch import require_supported_version, untested_version
from fp8pass._version import __version__
from fp8pass.demo.machine import DemoError, plan_for
from fp8pass.ops import support
from fp8pass.recipes import get_recipe

_PACKAGES = ("triton", "safetensors", "transformers", "diffusers")
# Each path, and a recipe that takes it.
_PATHS = {
    "FP8 by rows or tensors": "rowwise_fp8_wgrad",
    "FP8 by blocks": "blockwise",
    "int8": "int8_w8a8_dq",
    "Weight-only and int4": "int4_w4a16_wo",
}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _why_no_compile(device: torch.device) -> str | None:
    try:
        require_supported_version()
        plan_for("cpu" if device.type == "cpu" else None)
    except (DemoError, RuntimeError) as error:
        return str(error)
    return None


def _describe(device: torch.device) -> dict[str, Any]:
    found: dict[str, Any] = {"device": str(device), "name": platform.machine(), "emulated": device.type == "cpu"}
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        found |= {"name": card.name, "capability": f"{card.major}.{card.minor}", "memory_bytes": card.total_memory}
    reasons = {"torch.compile": _why_no_compile(device)}
    reasons |= {path: support.describe(device).why_not(get_recipe(recipe)) for path, recipe in _PATHS.items()}
    reasons["FP8 experts"] = support.describe(device).why_no_grouped_matmul
    return found | {"paths": {path: {"works": not reason, "reason": reason} for path, reason in reasons.items()}}


def _why_no_gpu() -> str | None:
    if torch.cuda.is_available():
        return None
    if torch.version.cuda is None:
        return "this build of torch has no CUDA; for an NVIDIA GPU, install one that has"
    return "torch finds no NVIDIA GPU; if there is one, check nvidia-smi and CUDA_VISIBLE_DEVICES"


def _examine() -> dict[str, Any]:
    versions = {"fp8pass": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {"cuda": torch.version.cuda} | {package: _version(package) for package in _PACKAGES}  # type: ignore[arg-type]
    no_gpu = _why_no_gpu()
    # Probing a card opens a context on it, so only the first of each model is tried.
    cards = {torch.cuda.get_device_name(i): i for i in reversed(range(0 if no_gpu else torch.cuda.device_count()))}
    devices = [*(torch.device("cuda", index) for index in sorted(cards.values())), torch.device("cpu")]
    return {
        "versions": versions,
        "untested": untested_version(),
        "no_gpu": no_gpu,
        "devices": list(map(_describe, devices)),
    }


def run(args: argparse.Namespace) -> None:
    found = _examine()
    if args.json:
        print(json.dumps(found, indent=1))
        return
    console, table = Console(highlight=False), Table.grid(padding=(0, 2))
    for package, version in found["versions"].items():
        table.add_row(package, version or "not installed")
    if found["untested"]:
        table.add_row("", Text(found["untested"], "yellow"))
    if found["no_gpu"]:
        table.add_row("GPU", Text(found["no_gpu"], "yellow"))
    for device in found["devices"]:
        details = device["name"]
        if not device["emulated"]:
            details += f", compute capability {device['capability']}, {device['memory_bytes'] / 1e9:.0f} GB"
        table.add_row()
        table.add_row(Text(device["device"]), Text(details), style="bold")
        for path, state in device["paths"].items():
            emulated = device["emulated"] and path != "torch.compile"
            works = Text("emulated: the same numerics, and no speed-up" if emulated else "works", "green")
            table.add_row(path, works if state["works"] else Text(f"no: {state['reason']}", "red"))
    console.print(table)
