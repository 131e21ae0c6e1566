"""What happens to each row between the experts' matmuls: the gated activation or its gradient, and a quantize.

The routing weight multiplies the activation rather than the layer's result. The down projection's weight gradient then
needs no other operand than the one that the forward quantized, and the routing weight's own gradient is a sum over the
activation, so the experts' results are not saved.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8pass.kernels._scaling import (
    cast_reference,
    exact_scale_and_inverse,
    exact_scale_reference,
    magnitude,
    scale_and_inverse,
    scale_reference,
)
from fp8pass.kernels._triton import jit, tl
from fp8pass.kernels.experts.gates import Gate, gate_terms
from fp8pass.kernels.launch import EAGER, Runtime, next_power_of_two

WIDEST = 32768  # a program holds a whole row
UNQUANTIZED, POWER_OF_TWO, EXACT = range(
    3
)  # how a result is stored: in bf16, or in e4m3 with such a scale for each row
_E4M3 = torch.float8_e4m3fn


def row_specs(pairs: Tensor, width: int, scaling: int, sums: bool) -> list[tuple[tuple[Any, ...], torch.dtype]]:
    """Return the shapes and dtypes of the data, its scales and, with `sums`, each routing weight's gradient."""
    rows = pairs.shape[0] * pairs.shape[1]
    data = ((rows, width), torch.bfloat16 if scaling == UNQUANTIZED else _E4M3)
    return [data, *[((rows, 1), torch.float32)] * (1 + sums)]


def _weighted(values: Tensor, weights: Tensor | None, pairs: Tensor) -> Tensor:
    return values if weights is None else values * weights.flatten()[pairs.flatten().clamp(min=0), None].float()


def _fold(values: Tensor, folded: Tensor | None, pairs: Tensor, owners: Tensor) -> Tensor:
    return values if folded is None else values * folded[owners.repeat_interleave(pairs.shape[1])]


def _stored(values: Tensor, pairs: Tensor, scaling: int) -> list[Tensor]:
    values = torch.where(pairs.view(-1, 1) >= 0, values, 0.0)
    if scaling == UNQUANTIZED:
        return [values.bfloat16(), values.new_ones((len(values), 1))]
    scale = (exact_scale_reference if scaling == EXACT else scale_reference)(values.abs().amax(1, keepdim=True), _E4M3)
    return [cast_reference(values * scale.reciprocal(), _E4M3), scale]


def activate_reference(
    h: Tensor,  # (rows, 2 * width)
    weights: Tensor | None,  # one for each pair
    pairs: Tensor,
    gate: Sequence[float],
    scaling: int,
) -> list[Tensor]:
    return _stored(_weighted(Gate(*gate)(h.float()), weights, pairs), pairs, scaling)


def activate_backward_reference(
    h: Tensor,
    grad: Tensor,  # (rows, width): of the weighted activation
    weights: Tensor | None,
    folded: Tensor | None,  # (experts, 2 * width): factors for the result's columns
    pairs: Tensor,
    owners: Tensor,
    gate: Sequence[float],
    scaling: int,
) -> list[Tensor]:
    d_h = Gate(*gate).backward(h.float(), _weighted(grad.float(), weights, pairs))
    d_weights = (Gate(*gate)(h.float()) * grad).sum(1, keepdim=True)
    return [*_stored(_fold(d_h, folded, pairs, owners), pairs, scaling), d_weights]


def spread_reference(x: Tensor, folded: Tensor, pairs: Tensor, owners: Tensor, chosen: int) -> list[Tensor]:
    gathered = x[pairs.flatten().clamp(min=0) // chosen].float()
    return _stored(_fold(gathered, folded, pairs, owners), pairs, POWER_OF_TWO)


@jit
def _load_both(at: tl.tensor, WIDTH: tl.constexpr, LANES: tl.constexpr, INTERLEAVED: tl.constexpr) -> tuple:
    if INTERLEAVED:
        both = tl.arange(0, 2 * LANES)
        g, u = tl.split(tl.reshape(tl.load(at + both, mask=both < 2 * WIDTH, other=0.0), (LANES, 2)))
    else:
        lane = tl.arange(0, LANES)
        g, u = (
            tl.load(at + lane, mask=lane < WIDTH, other=0.0),
            tl.load(at + WIDTH + lane, mask=lane < WIDTH, other=0.0),
        )
    return g.to(tl.float32), u.to(tl.float32)


@jit
def _store_scale(at: tl.tensor, magnitudes: tl.tensor, SCALING: tl.constexpr) -> tl.tensor:
    """Return the factor for the row's values."""
    if SCALING == 0:
        scale, inverse = 1.0, 1.0
    elif SCALING == 1:
        scale, inverse = scale_and_inverse(tl.max(magnitudes, 0), 8)
    else:
        scale, inverse = exact_scale_and_inverse(tl.max(magnitudes, 0), 448.0)
    tl.store(at, scale)
    return inverse


@jit
def fp8pass_activate(
    out: tl.tensor,
    scale: tl.tensor,
    h: tl.tensor,
    weights: tl.tensor,
    pairs: tl.tensor,
    WEIGHTED: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SCALING: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    pair = tl.load(pairs + row)
    if pair >= 0:
        raw_g, raw_u = _load_both(h + row * (2 * WIDTH), WIDTH, LANES, INTERLEAVED)
        g, s, u = gate_terms(raw_g, raw_u, SLOPE, CUBIC, LIMIT, SHIFT)
        value = g * s * u
        if WEIGHTED:
            value *= tl.load(weights + pair).to(tl.float32)
        value *= _store_scale(scale + row, magnitude(value), SCALING)
        tl.store(out + row * WIDTH + lane, value.to(out.dtype.element_ty), mask=lane < WIDTH)


@jit
def fp8pass_activate_backward(
    out: tl.tensor,
    scale: tl.tensor,
    d_weights: tl.tensor,
    h: tl.tensor,
    grad: tl.tensor,
    weights: tl.tensor,
    folded: tl.tensor,
    pairs: tl.tensor,
    owners: tl.tensor,
    WEIGHTED: tl.constexpr,
    FOLDS: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SCALING: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    pair = tl.load(pairs + row)
    if pair >= 0:
        raw_g, raw_u = _load_both(h + row * (2 * WIDTH), WIDTH, LANES, INTERLEAVED)
        d = tl.load(grad + row * WIDTH + lane, mask=lane < WIDTH, other=0.0).to(tl.float32)
        weight = tl.load(weights + pair).to(tl.float32) if WEIGHTED else 1.0
        g, s, u = gate_terms(raw_g, raw_u, SLOPE, CUBIC, LIMIT, SHIFT)
        d *= s
        tl.store(d_weights + row, tl.sum(d * g * u, 0))
        d *= weight
        steepness = SLOPE + 3 * CUBIC * g * g if CUBIC != 0 else SLOPE
        d_g, d_u = d * u * (1 + g * (1 - s) * steepness), d * g
        if LIMIT != 0:
            d_g, d_u = tl.where(raw_g > LIMIT, 0.0, d_g), tl.where(tl.abs(raw_u) > LIMIT, 0.0, d_u)
        if FOLDS:
            for_g, for_u = _load_both(folded + tl.load(owners + row // HEIGHT) * (2 * WIDTH), WIDTH, LANES, INTERLEAVED)
            d_g, d_u = d_g * for_g, d_u * for_u
        inverse = _store_scale(scale + row, tl.maximum(magnitude(d_g), magnitude(d_u)), SCALING)
        d_g, d_u, at = d_g * inverse, d_u * inverse, out + row * (2 * WIDTH)
        if INTERLEAVED:
            both = tl.arange(0, 2 * LANES)
            tl.store(at + both, tl.interleave(d_g, d_u).to(out.dtype.element_ty), mask=both < 2 * WIDTH)
        else:
            tl.store(at + lane, d_g.to(out.dtype.element_ty), mask=lane < WIDTH)
            tl.store(at + WIDTH + lane, d_u.to(out.dtype.element_ty), mask=lane < WIDTH)


@jit
def fp8pass_spread(
    out: tl.tensor,
    scale: tl.tensor,
    x: tl.tensor,
    folded: tl.tensor,
    pairs: tl.tensor,
    owners: tl.tensor,
    CHOSEN: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    pair = tl.load(pairs + row).to(tl.int64)
    if pair >= 0:
        value = tl.load(x + pair // CHOSEN * WIDTH + lane, mask=lane < WIDTH, other=0.0).to(tl.float32)
        value *= tl.load(folded + tl.load(owners + row // HEIGHT) * WIDTH + lane, mask=lane < WIDTH, other=0.0)
        value *= _store_scale(scale + row, magnitude(value), 1)
        tl.store(out + row * WIDTH + lane, value.to(out.dtype.element_ty), mask=lane < WIDTH)


def _launch(kernel: Any, width: int, arguments: dict[str, Any], runtime: Runtime) -> None:
    lanes = next_power_of_two(width)
    warps = min(max(lanes // 512, 1), 32)
    runtime.launch(kernel, arguments["out"].shape[0], warps, arguments | {"WIDTH": width, "LANES": lanes})


def activate(
    h: Tensor,
    weights: Tensor | None,
    pairs: Tensor,
    gate: Sequence[float],
    scaling: int,
    runtime: Runtime = EAGER,
) -> list[Tensor]:
    """Return the data and the scales of the weighted activation. Rows of padding get arbitrary values."""
    width = int(h.shape[1]) // 2
    out, scale = (runtime.empty(*spec, h.device) for spec in row_specs(pairs, width, scaling, False))
    arguments = {"out": out, "scale": scale, "h": h, "weights": h if weights is None else weights, "pairs": pairs}
    arguments |= {"WEIGHTED": weights is not None, **Gate(*gate).constants, "SCALING": scaling}
    _launch(fp8pass_activate, width, arguments, runtime)
    return [out, scale]


def activate_backward(
    h: Tensor,
    grad: Tensor,
    weights: Tensor | None,
    folded: Tensor | None,
    pairs: Tensor,
    owners: Tensor,
    gate: Sequence[float],
    scaling: int,
    runtime: Runtime = EAGER,
) -> list[Tensor]:
    """Return the data and the scales of H's gradient, and each row's gradient of its routing weight."""
    width = int(h.shape[1]) // 2
    results = [runtime.empty(*spec, h.device) for spec in row_specs(pairs, 2 * width, scaling, True)]
    arguments = dict(zip(("out", "scale", "d_weights"), results, strict=True))
    arguments |= {"h": h, "grad": grad, "weights": h if weights is None else weights}
    arguments |= {"folded": h if folded is None else folded, "pairs": pairs, "owners": owners}
    arguments |= {"WEIGHTED": weights is not None, "FOLDS": folded is not None, **Gate(*gate).constants}
    arguments |= {"SCALING": scaling, "HEIGHT": int(pairs.shape[1])}
    _launch(fp8pass_activate_backward, width, arguments, runtime)
    return results


def spread(
    x: Tensor, folded: Tensor, pairs: Tensor, owners: Tensor, chosen: int, runtime: Runtime = EAGER
) -> list[Tensor]:
    """Quantize a copy of each token for each of its experts, after multiplying it by that expert's row of `folded`."""
    width = int(x.shape[1])
    out, scale = (runtime.empty(*spec, x.device) for spec in row_specs(pairs, width, POWER_OF_TWO, False))
    arguments = {"out": out, "scale": scale, "x": x, "folded": folded, "pairs": pairs, "owners": owners}
    _launch(fp8pass_spread, width, arguments | {"CHOSEN": chosen, "HEIGHT": int(pairs.shape[1])}, runtime)
    return [out, scale]
