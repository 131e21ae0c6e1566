"""What this machine can run, and how large a demo suits it."""

import os
import shutil
import sys
from dataclasses import dataclass

import torch

from fp8pass.demo.llama import Shape


class DemoError(RuntimeError):
    """The demo cannot run here. The message is one line, and says what to do."""


@dataclass(frozen=True)
class Plan:
    device: str
    shape: Shape
    learning_rate: float
    most_steps: int
    seconds: float  # for training both models; a slow machine takes fewer steps
    held_out_batches: int


# Wide and shallow, so that matmuls dominate the step and there is little to compile. Short sequences and low
# learning rates keep training smooth: the two losses should differ by precision, not by luck. At width 128, eager and
# compiled bf16 end 0.4% apart with a rate of 3e-3, and 0.004% with 1e-3. The GPU's rate is that, scaled by 1 / width.
LARGE_GPU = Plan("cuda", Shape(2048, 8192, 16, 4, layers=2, batch=128, sequence=128), 6e-5, 300, 25, 32)
SMALL_GPU = Plan("cuda", Shape(2048, 5632, 16, 4, layers=1, batch=64, sequence=128), 6e-5, 300, 25, 32)
CPU = Plan("cpu", Shape(128, 384, 2, 1, layers=1, batch=8, sequence=64), 1e-3, 300, 15, 32)
LARGE_GPU_BYTES = 14e9


def _has_fp8_gpu() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)


def _require_compiler(language: str, variable: str, defaults: list[str]) -> None:
    names = [os.environ[variable]] if variable in os.environ else defaults
    if not any(shutil.which(name) for name in names):
        wanted = " or ".join(map(repr, names))
        raise DemoError(
            f"torch.compile needs a {language} compiler and cannot find {wanted}; install one or set {variable}"
        )


def plan_for(device: str | None = None) -> Plan:
    """The demo for `device`: by default a GPU with FP8 if there is one, else the CPU."""
    if device == "cuda" and not _has_fp8_gpu():
        raise DemoError("found no GPU with FP8 (compute capability 8.9 or above); pass --device cpu to emulate it")
    if device == "cpu" or not _has_fp8_gpu():
        _require_compiler("C++", "CXX", [{"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")])
        return CPU
    _require_compiler("C", "CC", ["gcc", "clang"])
    free_bytes, _ = torch.cuda.mem_get_info()
    return LARGE_GPU if free_bytes >= LARGE_GPU_BYTES else SMALL_GPU
