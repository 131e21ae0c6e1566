"""The GPU that a prediction is for: one in this machine, or one known by name."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import torch

from fp8pass.cost import linears
from fp8pass.ops.linear_experts import why_no_grouped_matmul
from fp8pass.ops.scaled_mm import OLDEST_CAPABILITY, why_not_on
from fp8pass.recipes import Recipe

_HOPPER = 9
# From data sheets: compute capability, multiprocessors, and memory bandwidth in TB/s.
CARDS = {
    "H100": ((9, 0), 132, 3.352),
    "H100 PCIe": ((9, 0), 114, 2.039),
    "H100 NVL": ((9, 0), 132, 3.938),
    "H200": ((9, 0), 132, 4.814),
    "GH200": ((9, 0), 132, 4.023),
    "B200": ((10, 0), 148, 7.7),
    "L4": ((8, 9), 58, 0.3),
    "L40S": ((8, 9), 142, 0.864),
    "RTX 4090": ((8, 9), 128, 1.008),
    "RTX 6000 Ada": ((8, 9), 142, 0.96),
    "RTX 5090": ((12, 0), 170, 1.792),
    "RTX PRO 6000": ((12, 0), 188, 1.792),
    "A100": ((8, 0), 108, 2.039),
    "RTX 3090": ((8, 6), 82, 0.936),
}


class Gpu(NamedTuple):
    name: str
    card: linears.Card
    measured: bool  # whether the cost model's rates were measured on its architecture
    why_not: Callable[[Recipe], str | None]
    why_no_experts: Callable[[], str | None]


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", name.lower()))


def _why_not_named(name: str, recipe: Recipe) -> str | None:
    major, minor = capability = CARDS[name][0]
    if recipe.needs_fp8 and capability < OLDEST_CAPABILITY:
        return f"{name} has compute capability {major}.{minor}, and FP8 needs 8.9 or newer"
    if major != _HOPPER and any(step and step.kernel == "fp8_block" for step in recipe.along_rows().values()):
        return f"{name} has no block-scaled FP8 matmul, which needs compute capability 9.0"
    return None


def named_gpu(name: str) -> Gpu:
    """Takes a key of CARDS in any case, or a driver's name such as "NVIDIA H100 80GB HBM3"."""
    found = [key for key in CARDS if isinstance(name, str) and _words(key) <= _words(name)]
    if not found:
        raise ValueError(f"unknown gpu {name!r}; choose from {', '.join(map(repr, CARDS))}, or None for the model's")
    key = max(found, key=len)
    (major, _), processors, bandwidth = CARDS[key]
    card = linears.Card(linears.FLOPS_PER_SM[major] * processors, bandwidth * 1e12)
    no_experts = None if major == _HOPPER else f"torch has a grouped FP8 matmul only for Hopper, not for {key}"
    return Gpu(key, card, major == _HOPPER, functools.partial(_why_not_named, key), lambda: no_experts)


def local_gpu(device: torch.device) -> Gpu | None:
    """The card that a model is on. For one on the meta device, this machine's."""
    if device.type == "meta" and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    if (card := linears.describe_card(device)) is None:
        return None
    measured = torch.cuda.get_device_capability(device)[0] == _HOPPER
    limits = functools.partial(why_not_on, device), functools.partial(why_no_grouped_matmul, device)
    return Gpu(torch.cuda.get_device_name(device), card, measured, *limits)
