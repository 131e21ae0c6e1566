"""The gated activations that the experts' kernels compute, as one formula with a few constants."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8pass.kernels._scaling import exp, reciprocal
from fp8pass.kernels._triton import jit, tl


class Gate(NamedTuple):
    """`g * sigmoid(slope * g + cubic * g**3) * (u + shift)`, for the gate g and the up projection u.

    The defaults give SwiGLU. With a `limit`, g is first clamped from above and u from both sides. g and u are the two
    halves of a row, or its even and odd columns if `interleaved`. Ops take a Gate as a list of floats.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = 0.0
    shift: float = 0.0
    interleaved: float = 0.0

    def split(self, h: Tensor) -> Sequence[Tensor]:
        return (h[..., ::2], h[..., 1::2]) if self.interleaved else h.chunk(2, -1)

    def __call__(self, h: Tensor) -> Tensor:
        g, u = self.split(h)
        if self.limit:
            g, u = g.clamp(max=self.limit), u.clamp(-self.limit, self.limit)
        return g * torch.sigmoid(g * (self.slope + self.cubic * g * g if self.cubic else self.slope)) * (u + self.shift)

    def backward(self, h: Tensor, grad: Tensor) -> Tensor:
        g, u = raw_g, raw_u = self.split(h)
        if self.limit:
            g, u = g.clamp(max=self.limit), u.clamp(-self.limit, self.limit)
        bend = self.cubic * g * g if self.cubic else 0.0
        s = torch.sigmoid(g * (self.slope + bend))
        d_g, d_u = grad * (u + self.shift) * s * (1 + g * (1 - s) * (self.slope + 3 * bend)), grad * g * s
        if self.limit:
            d_g, d_u = d_g.masked_fill(raw_g > self.limit, 0), d_u.masked_fill(raw_u.abs() > self.limit, 0)
        return torch.stack([d_g, d_u], -1 if self.interleaved else -2).flatten(-2)

    @property
    def constants(self) -> dict[str, Any]:
        """The activation's constants, as the kernels take them."""
        numbers = {"SLOPE": self.slope, "CUBIC": self.cubic, "LIMIT": self.limit, "SHIFT": self.shift}
        return {name: float(value) for name, value in numbers.items()} | {"INTERLEAVED": bool(self.interleaved)}


GEGLU = Gate(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))  # GELU's tanh approximation


def probe_input(width: int) -> Tensor:
    """Return a matrix on which to try an activation: both signs, and magnitudes from 0.01 to a million."""
    generator, shape = torch.Generator().manual_seed(0), (max(2, 4096 // width), width)
    normal, uniform = (
        draw(shape, generator=generator, dtype=torch.float64, device="cpu") for draw in (torch.randn, torch.rand)
    )
    return normal.sign() * 10 ** (8 * uniform**2 - 2)


def identify(h: Tensor, result: Tensor, constants: Iterable[float]) -> Gate | None:
    """Return the Gate that maps `h` to `result`, if there is one whose slope and limit are among the constants.

    Models spell one activation in many ways, so it is recognised by its values rather than by its ops.
    """
    numbers = sorted({abs(float(number)) for number in constants if math.isfinite(number)} - {0.0})
    curves = [GEGLU[:2], *((slope, 0.0) for slope in {1.0, *numbers})]
    if result.shape == (*h.shape[:-1], h.shape[-1] / 2):
        for limit, shift, interleaved, curve in itertools.product([0.0, *numbers], (0.0, 1.0), (0.0, 1.0), curves):
            gate = Gate(curve[0], curve[1], limit, shift, interleaved)
            if torch.allclose(gate(h), result.to(h.dtype), rtol=1e-5, atol=1e-7):
                return gate
    return None


@jit
def gate_terms(
    g: tl.tensor, u: tl.tensor, SLOPE: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr
) -> tuple:
    """Return the three factors of a Gate. The clamps are written as comparisons, which keep a NaN."""
    if LIMIT != 0:
        g = tl.where(g > LIMIT, LIMIT, g)
        u = tl.where(u > LIMIT, LIMIT, tl.where(u < -LIMIT, -LIMIT, u))
    if SHIFT != 0:
        u += SHIFT
    z = g * (SLOPE + CUBIC * g * g) if CUBIC != 0 else g * SLOPE
    return g, reciprocal(1 + exp(-z)), u
