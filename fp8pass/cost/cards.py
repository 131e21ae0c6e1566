"""The rates of the GPU that a prediction is for: one in this machine, or one known by name."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

import torch

from fp8pass.ops import support
from fp8pass.ops.support import Device


class Card(NamedTuple):
    """The maker's published figures."""

    capability: tuple[int, int]
    processors: int
    bandwidth: float  # TB/s
    peak: float  # dense bf16 TFLOP/s with fp32 accumulation, which GeForce cards run at half rate


CARDS = {
    "H100": Card((9, 0), 132, 3.352, 989),
    "H100 PCIe": Card((9, 0), 114, 2.039, 756),
    "H100 NVL": Card((9, 0), 132, 3.938, 835),
    "H200": Card((9, 0), 132, 4.814, 989),
    "H200 NVL": Card((9, 0), 132, 4.814, 835),
    "GH200": Card((9, 0), 132, 4.023, 989),
    "H20": Card((9, 0), 78, 4.0, 148),
    "B200": Card((10, 0), 148, 7.7, 2250),
    "L4": Card((8, 9), 58, 0.3, 121),
    "L20": Card((8, 9), 92, 0.864, 119.5),
    "L40": Card((8, 9), 142, 0.864, 181),
    "L40S": Card((8, 9), 142, 0.864, 362),
    "RTX 4090": Card((8, 9), 128, 1.008, 165),
    "RTX 6000 Ada": Card((8, 9), 142, 0.96, 364),
    "RTX 5090": Card((12, 0), 170, 1.792, 209.5),
    "RTX PRO 6000": Card((12, 0), 188, 1.792, 504),
    "A100": Card((8, 0), 108, 2.039, 312),
    "A40": Card((8, 6), 84, 0.696, 150),
    "RTX 3090": Card((8, 6), 82, 0.936, 71),
}
MEASURED = ("H100", "H200")  # the cards on which bench/ has run
# Those sustain 5.9 TFLOP/s a multiprocessor. Every other card is taken to reach the same share of its peak.
_SUSTAINED_SHARE = 5.9 * 132 / 989
_GEFORCE = ("RTX 3090", "RTX 4090", "RTX 5090")


class Rates(NamedTuple):
    flops: float  # dense bf16
    bandwidth: float
    measured: bool = True  # whether the cost model was fitted on this card


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", name.lower()))


def _listed(name: str, keys: Iterable[str]) -> str | None:
    return max((key for key in keys if _words(key) <= _words(name)), key=len, default=None)


def _most_alike(device: Device) -> str:
    """For a card that is not listed: the one of its kind with the fastest multiprocessors.

    Too high a rate errs on the side of leaving layers alone, as their matmuls then seem a smaller part of the step.
    """

    def likeness(key: str) -> tuple[float, ...]:
        card = CARDS[key]
        distance = [-abs(ours - theirs) for ours, theirs in zip(device.capability, card.capability, strict=True)]
        return *distance, (key in _GEFORCE) == ("GeForce" in device.name), card.peak / card.processors

    return max(CARDS, key=likeness)


@functools.cache
def rates_of(device: Device) -> Rates | None:
    """A card with fewer multiprocessors than its name says, such as a MIG slice, gets its share of the rate."""
    if device.type != "cuda":
        return None
    key = _listed(device.name, (key for key, card in CARDS.items() if card.capability == device.capability))
    card = CARDS[key or _most_alike(device)]
    flops = _SUSTAINED_SHARE * card.peak * 1e12 * device.processors / card.processors
    return Rates(flops, device.bandwidth, key in MEASURED and device.processors == card.processors)


def named_gpu(name: str) -> Device:
    """Takes a key of CARDS in any case, or a driver's name such as "NVIDIA H100 80GB HBM3"."""
    key = _listed(name, CARDS) if isinstance(name, str) else None
    if key is None:
        raise ValueError(f"unknown gpu {name!r}; choose from {', '.join(map(repr, CARDS))}, or None for the model's")
    card = CARDS[key]
    return Device(key, "cuda", card.capability, card.processors, card.bandwidth * 1e12)


def local_gpu(device: torch.device) -> Device | None:
    """The card that a model is on. For one on the meta device, this machine's."""
    if device.type == "meta" and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    return support.describe(device) if device.type == "cuda" else None
