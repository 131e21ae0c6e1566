"""What a device is, and which matmuls it can run. Every other file asks here."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

from fp8pass._torch import torch_release
from fp8pass._torch.tensors import outside_tracing, scaled_mm
from fp8pass.kernels import _triton
from fp8pass.ops.matmul.block_matmul import probe_block_matmul
from fp8pass.recipes import Recipe
from fp8pass.report import first_line

MODEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_ADA, _HOPPER = (8, 9), 9


@functools.cache
def probe_rowwise_matmul(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return how a row-wise matmul with this output dtype fails, if it does. Support varies with card and build.

    A card on which we apply the row scales ourselves is tried with one scale per operand.
    """
    try:
        with outside_tracing():
            data = torch.ones(32, 32, device=device).to(torch.float8_e4m3fn)
            shapes = [(32, 1), (1, 32)] if describe(device).matmul_takes_row_scales else [(), ()]
            a_scale, b_scale = (torch.full(shape, 0.5, device=device) for shape in shapes)
            result = scaled_mm(data, data.t(), a_scale, b_scale, None, dtype, True)
            return None if bool((result == 8).all()) else "it returns wrong values"
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        return first_line(error)


@dataclass(frozen=True)
class Device:
    """A device of this machine, or a card that `explain` knows by name.

    Each `why_no_*` is None if the thing runs, and otherwise a reason for the user. A card in this machine is also
    probed, once. The CPU emulates everything.
    """

    name: str
    type: str
    capability: tuple[int, int] = (0, 0)
    processors: int = 0
    bandwidth: float = 0.0  # of the memory, in bytes a second
    local: torch.device | None = None  # where probes run; None for a card that is only named

    def _why_no_triton(self, oldest: tuple[int, int], subject: str) -> str | None:
        if self.type == "cpu":
            return None
        if self.type == "rocm":
            return f"{self.name} runs under ROCm, and {subject} needs an NVIDIA GPU, since its kernels use PTX"
        if self.type != "cuda":
            return f"{subject} does not run on {self.type} devices"
        if self.capability < oldest:
            found, needed = (".".join(map(str, pair)) for pair in (self.capability, oldest))
            return f"{self.name} has compute capability {found}, and {subject} needs {needed} or newer"
        missing = self.local is not None and not _triton.AVAILABLE
        return f"Triton is not installed, and {subject} on {self.name} needs it" if missing else None

    def failure(self, matmul: str, how: str | None) -> str | None:
        """Turn a probe's result into a reason."""
        return how and f"the {matmul} FP8 matmul of torch {torch.__version__} fails on {self.name} ({how})"

    @functools.cached_property
    def matmul_takes_row_scales(self) -> bool:
        """Whether torch's FP8 matmul may be given a scale per row. If not, the kernel after it applies them.

        Before torch 2.12, the row-wise kernel for compute capability 8.9 ignores the current stream, and is reported
        to hang on any but the default one (pytorch issue 177651). CUDA graphs are recorded on such a stream.
        """
        return self.capability != _ADA or torch_release() >= (2, 12)

    @functools.cached_property
    def why_no_kernels(self) -> str | None:
        """For the int8 and weight-only kernels."""
        return self._why_no_triton((8, 0), "the quantized matmul")

    @functools.cached_property
    def why_no_fp8(self) -> str | None:
        reason = self._why_no_triton(_ADA, "FP8")
        if reason or self.local is None:
            return reason
        return self.failure("row-wise", probe_rowwise_matmul(self.local, torch.bfloat16))

    @functools.cached_property
    def why_no_block_matmul(self) -> str | None:
        if self.type == "cpu" or self.why_no_fp8:
            return self.why_no_fp8
        if self.local is not None:
            return self.failure("block-scaled", probe_block_matmul(self.local))
        hopper = self.capability[0] == _HOPPER
        return None if hopper else f"{self.name} has no block-scaled FP8 matmul, which needs compute capability 9.0"

    @functools.cached_property
    def why_no_grouped_matmul(self) -> str | None:
        """On cards after Hopper the kernel would launch and trap, which no probe survives."""
        if self.type == "cpu" or self.why_no_fp8 or self.capability[0] == _HOPPER:
            return self.why_no_fp8
        return f"torch has a row-wise grouped FP8 matmul only for Hopper (compute capability 9), not for {self.name}"

    def why_not(self, recipe: Recipe) -> str | None:
        """Return why a recipe's matmuls cannot run here, if they cannot."""
        if not recipe.needs_fp8:
            return None if all(step.simulated for step in recipe.steps) else self.why_no_kernels
        in_blocks = not recipe.reuses_rows and any(m and m.kernel == "fp8_block" for m in recipe.along_rows().values())
        return self.why_no_block_matmul if in_blocks else self.why_no_fp8

    def notice(self, recipe: Recipe) -> str | None:
        """Return what a user should hear, once, about running selected layers here."""
        if recipe.simulated:
            return None
        if self.type == "cpu":
            return "FP8 is emulated on the CPU: the numerics are the GPU's, but there is no speed-up"
        reason = self.why_not(recipe)
        return reason and f"{reason}, so the selected layers keep the model's precision"


CPU = Device("the CPU", "cpu")


@functools.cache
def describe(device: torch.device) -> Device:
    if device.type != "cuda":
        return CPU if device.type == "cpu" else Device(str(device), device.type)
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:  # its cards call themselves "cuda", and give capabilities such as 9.4
        return Device(card.name, "rocm")
    bandwidth = 2e3 * card.memory_clock_rate * card.memory_bus_width / 8
    return Device(card.name, "cuda", (card.major, card.minor), card.multi_processor_count, bandwidth, device)
