"""The rates of the GPU that a prediction is for: one in this machine, or one known by name."""

from __future__ import annotations

import re
from typing import NamedTuple

import torch

from fp8pass.ops import support
from fp8pass.ops.support import Device

# Sustained dense bf16 FLOP/s of one multiprocessor, by major compute capability. Only Hopper's is measured; the rest
# are scaled from data sheets.
FLOPS_PER_SM = {8: 1.3e12, 9: 5.9e12, 10: 10e12, 12: 1.3e12}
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


class Rates(NamedTuple):
    flops: float  # dense bf16
    bandwidth: float
    measured: bool = True  # whether the cost model was fitted on this architecture


def rates_of(device: Device) -> Rates | None:
    if device.type != "cuda":
        return None
    per_processor = FLOPS_PER_SM.get(device.capability[0], FLOPS_PER_SM[9])
    return Rates(per_processor * device.processors, device.bandwidth, device.capability[0] == 9)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", name.lower()))


def named_gpu(name: str) -> Device:
    """Takes a key of CARDS in any case, or a driver's name such as "NVIDIA H100 80GB HBM3"."""
    found = [key for key in CARDS if isinstance(name, str) and _words(key) <= _words(name)]
    if not found:
        raise ValueError(f"unknown gpu {name!r}; choose from {', '.join(map(repr, CARDS))}, or None for the model's")
    key = max(found, key=len)
    capability, processors, bandwidth = CARDS[key]
    return Device(key, "cuda", capability, processors, bandwidth * 1e12)


def local_gpu(device: torch.device) -> Device | None:
    """The card that a model is on. For one on the meta device, this machine's."""
    if device.type == "meta" and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    return support.describe(device) if device.type == "cuda" else None
