"""What a device is, and which kernels it can run. Support varies with the card and the build, so it is also tried."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp8pass._torch import torch_release
from fp8pass._torch.tensors import outside_tracing, scaled_mm
from fp8pass.formats import E4M3
from fp8pass.kernels import _triton
from fp8pass.kernels.experts import matmul, routing, wgrad
from fp8pass.kernels.matmul import accumulate, blocks
from fp8pass.recipes import Recipe
from fp8pass.report import first_line

MODEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_ADA = (8, 9)


def probe(sample: Callable[..., bool]) -> Callable[..., str | None]:
    """Decorate a function that runs a kernel on a small case, and tells whether the result is right.

    The decorated function runs once for its arguments, and returns how the kernel fails, or None if it works.
    """

    @functools.cache
    def failure(*args: Hashable) -> str | None:
        try:
            with outside_tracing():
                return None if sample(*args) else "it returns wrong values"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's errors have no other common base
            return first_line(error)

    return failure


def rows_agree(got: Tensor, want: Tensor, tolerance: float) -> bool:
    got, want = got.cpu().float(), want.cpu().float()
    return bool(((got - want).norm(dim=-1) <= tolerance * want.norm(dim=-1)).all())


@probe
def probe_rowwise_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    """A card on which we apply the row scales ourselves is tried with one scale per operand."""
    data = torch.ones(32, 32, device=device).to(E4M3.dtype)
    shapes = [(32, 1), (1, 32)] if describe(device).matmul_takes_row_scales else [(), ()]
    a_scale, b_scale = (torch.full(shape, 0.5, device=device) for shape in shapes)
    return bool((scaled_mm(data, data.t(), a_scale, b_scale, None, dtype, True) == 8).all())


@probe
def probe_adding_matmul(device: torch.device) -> bool:
    a, b = (torch.ones(rows, 32, device=device).to(E4M3.dtype) for rows in (24, 48))
    half, results = (
        torch.full((), 0.5, device=device),
        [torch.ones(24, 48, dtype=d, device=device) for d in MODEL_DTYPES],
    )
    for result in results:
        accumulate.add_matmul_(result, a, b, half, half)
    return all(bool((result == 9).all()) for result in results)


@probe
def probe_block_matmul(device: torch.device) -> bool:
    """Both kinds of block are tried, on a shape that needs every padding."""
    a, b = ((torch.arange(n * 300, device=device) % 7).view(n, 300).to(E4M3.dtype) for n in (6, 200))
    for square, rows in ((True, 2), (False, 200)):
        scales = (2.0 ** (torch.arange(n * 3, device=device) % 5) for n in (6, rows))
        arguments = (a, next(scales).view(3, 6), b, next(scales).view(rows, 3), square, torch.float32)
        if not torch.allclose(blocks.block_matmul(*arguments), blocks.block_matmul_reference(*arguments), rtol=1e-2):
            return False
    return True


@probe
def probe_expert_matmuls(device: torch.device) -> bool:
    """Both matmuls depend on how the installed Triton pipelines loops, so two programs each take several tiles.

    The sample has an empty expert and ragged tiles.
    """
    generator = torch.Generator().manual_seed(0)
    with torch.device("cpu"):
        rows, pairs, owners, ends = routing.route_reference(torch.arange(400) % 3 // 2 * 2, 3, wgrad.HEIGHT)
        shapes = [(200, 272), (3, 1, 272, 272), *[(len(owners) * 272, wgrad.HEIGHT)] * 2]
        x, stack, a, b = (torch.randn(shape, generator=generator).to(E4M3.dtype) for shape in shapes)
        x_scale, scale, halves = (torch.ones(shape, dtype=torch.float32) for shape in ((200, 1), (3, 272), (3, 2)))
    forward: tuple[Any, ...] = (x, x_scale, stack, scale, None, pairs, owners, ends, 2, [], False, 2)
    backward = (a, b, halves, ends, 272, 272, torch.bfloat16, 2)
    moved: list[Any] = [
        [arg.to(device) if isinstance(arg, Tensor) else arg for arg in args] for args in (forward, backward)
    ]
    with torch.device("cpu"):
        result, d_stack = matmul.expert_matmul_reference(*forward), wgrad.expert_wgrad_reference(*backward)
    got = matmul.expert_matmul(*moved[0]).cpu()[rows]
    return rows_agree(got, result[rows], 0.02) and rows_agree(wgrad.expert_wgrad(*moved[1]), d_stack, 0.02)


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

    def _failure(self, kind: str, how: str | None) -> str | None:
        """Turn a probe's result into a reason."""
        return how and f"the {kind} FP8 matmul fails on {self.name} with torch {torch.__version__} ({how})"

    @property
    def is_hopper(self) -> bool:
        return self.capability[0] == 9

    @property
    def shared_memory(self) -> int:
        """The bytes that a kernel may fill with tiles, of the 227 KB of a data-centre card or the 99 of any other."""
        return (192 if self.capability in ((9, 0), (10, 0)) else 64) * 1024

    @functools.cached_property
    def matmul_takes_row_scales(self) -> bool:
        """Whether torch's FP8 matmul may be given a scale per row. If not, the kernel after it applies them.

        Before torch 2.12, the row-wise kernel for compute capability 8.9 ignores the current stream, and is reported
        to hang on any but the default one (pytorch issue 177651). CUDA graphs are recorded on such a stream.
        """
        return self.capability != _ADA or torch_release() >= (2, 12)

    @functools.cached_property
    def matmul_can_add(self) -> bool:
        """Whether an FP8 matmul can add to its output."""
        return self.local is None or probe_adding_matmul(self.local) is None

    @functools.cached_property
    def why_no_kernels(self) -> str | None:
        """Why the int8 and weight-only kernels cannot run."""
        return self._why_no_triton((8, 0), "the quantized matmul")

    @functools.cached_property
    def why_no_fp8(self) -> str | None:
        reason = self._why_no_triton(_ADA, "FP8")
        if reason or self.local is None:
            return reason
        return self._failure("row-wise", probe_rowwise_matmul(self.local, torch.bfloat16))

    @functools.cached_property
    def why_no_block_matmul(self) -> str | None:
        if self.type == "cpu" or self.why_no_fp8:
            return self.why_no_fp8
        if self.local is not None:
            return self._failure("block-scaled", probe_block_matmul(self.local))
        reason = f"{self.name} has no block-scaled FP8 matmul, which needs compute capability 9.0"
        return None if self.is_hopper else reason

    @functools.cached_property
    def why_no_grouped_matmul(self) -> str | None:
        """Why experts cannot multiply in FP8, whether trained or frozen, and as a layer or as lone stacks."""
        if self.type == "cpu" or self.why_no_fp8:
            return self.why_no_fp8
        if not self.is_hopper:
            return f"the experts' kernels are only for Hopper (compute capability 9), not for {self.name}"
        return None if self.local is None else self._failure("experts'", probe_expert_matmuls(self.local))

    def lacks_rowwise_output(self, dtype: torch.dtype) -> bool:
        """Whether this build's row-wise matmul cannot write results in a dtype. All can write bfloat16."""
        return self.local is not None and probe_rowwise_matmul(self.local, dtype) is not None

    def why_not(self, recipe: Recipe) -> str | None:
        """Return why a recipe's matmuls cannot run here, if they cannot."""
        if not recipe.needs_fp8:
            return None if all(spec.simulated for spec in recipe.steps) else self.why_no_kernels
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
