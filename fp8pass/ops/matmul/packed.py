"""The ops that read a weight as it is stored: our matmul, and a dequantize. Each takes the weight first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fp8pass._torch.tensors import Size
from fp8pass.formats import Cast
from fp8pass.kernels.matmul import configs, packed
from fp8pass.kernels.matmul.codebooks import OUR_NF4, format_of
from fp8pass.kernels.matmul.stored import StoredWeight
from fp8pass.ops import support
from fp8pass.ops.library import define
from fp8pass.ops.matmul.plan import MatmulPlan
from fp8pass.ops.quantize import Quantized

_WEIGHT = "Tensor data, Tensor scale, Tensor? offset, str format, int[] block, Tensor? factors"


class PackedMatmulArgs(NamedTuple):
    """The arguments of PACKED_MATMUL by name, for code that reads them from a graph."""

    data: fx.Node
    scale: fx.Node
    offset: fx.Node | None
    format: str
    block: list[int]
    factors: fx.Node | None
    x: fx.Node
    x_scale: fx.Node | None
    bias: fx.Node | None
    outliers: list[fx.Node]
    dtype: torch.dtype
    tokens: int
    splits: int
    extra_weights: list[fx.Node | None]


def _packed_matmul(function: Callable[..., Any]) -> Callable[..., Any]:
    """The op's last argument holds each extra weight's data, scale, offset, factors and bias in turn."""

    def spread(*args: Any) -> Any:
        weight, flat = packed.PackedWeight(*args[:6]), args[13]
        extra_weights = [
            (weight._replace(data=data, scale=scale, offset=offset, factors=factors), bias)
            for data, scale, offset, factors, bias in (flat[i : i + 5] for i in range(0, len(flat), 5))
        ]
        return function(weight, *args[6:13], *args[14:], extra_weights=extra_weights)

    return spread


def _dequantize(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: function(packed.PackedWeight(*args[:6]), *args[7:])


def _fake_packed_matmul(
    weight: packed.PackedWeight, x: Tensor, *args: Any, extra_weights: list[packed.ExtraWeight]
) -> Tensor:
    *_, dtype, _, splits = args
    outputs = weight.data.shape[0] + sum(other.data.shape[0] for other, _ in extra_weights)
    return x.new_empty((splits, x.shape[0], outputs), dtype=dtype)


def _fake_dequantize(weight: packed.PackedWeight, width: int, dtype: torch.dtype) -> Tensor:
    return weight.data.new_empty((weight.data.shape[0], width), dtype=dtype)


PACKED_MATMUL = define(
    f"packed_matmul({_WEIGHT}, Tensor x, Tensor? x_scale, Tensor? bias, Tensor[] outliers, ScalarType dtype, "
    "int tokens, int splits, Tensor?[] extra_weights) -> Tensor",
    _packed_matmul(packed.packed_matmul_reference),
    _packed_matmul(packed.packed_matmul),
    _packed_matmul(_fake_packed_matmul),
    torch.Tag.needs_contiguous_strides,
)
# `stage` keeps the backward's call apart from the forward's, whose result would otherwise be saved for it.
_DEQUANTIZE = f"({_WEIGHT}, str stage, SymInt width, ScalarType dtype) -> Tensor"
DEQUANTIZE = define(
    f"widen{_DEQUANTIZE}",
    _dequantize(packed.dequantize_reference),
    _dequantize(packed.dequantize),
    _dequantize(_fake_dequantize),
    torch.Tag.needs_contiguous_strides,
)
# This runs the reference on any device. It is an op so that Inductor writes no FP8 cast for a card that has none.
DEQUANTIZE_REFERENCE = define(
    f"widen_slowly{_DEQUANTIZE}", _dequantize(packed.dequantize_reference), fake=_dequantize(_fake_dequantize)
)


def as_stored(w: Quantized | StoredWeight, cast: Cast) -> packed.PackedWeight:
    offset = None if w.offset is None else w.offset.contiguous()
    factors = w.factors.contiguous() if isinstance(w, StoredWeight) and w.factors is not None else None
    block = [size or 0 for size in cast.block]
    data = w.data.view(torch.uint8) if cast.format.is_fp8 else w.data
    return packed.PackedWeight(data.contiguous(), w.scale.contiguous(), offset, format_of(cast), block, factors)


def dequantize(
    w: Quantized | StoredWeight, cast: Cast, width: Size, dtype: torch.dtype, stage: str = "forward"
) -> Tensor:
    has_kernel = not support.describe(w.data.device).why_no_kernels and format_of(cast) != OUR_NF4
    op = DEQUANTIZE if has_kernel else DEQUANTIZE_REFERENCE
    return op(*as_stored(w, cast), stage, width, dtype)


def packed_matmul(
    plan: MatmulPlan,
    x: Tensor,
    x_scale: Tensor | None,
    weight: packed.PackedWeight,
    bias: Tensor | None,
    outliers: Sequence[Tensor],
) -> Tensor:
    """Return `x @ weight.T + bias` from our kernel, with the plan's partial sums added up."""
    assert plan.tile is not None
    rows = x.shape[0]
    x_scale = None if x_scale is None else x_scale.expand(rows, 1).contiguous()
    operands = (*weight, x.contiguous(), x_scale, None if bias is None else bias.contiguous(), list(outliers))
    parts = PACKED_MATMUL(*operands, plan.product, plan.tile.tokens, plan.splits, [])
    # Inductor adds up to seven terms inside the next kernel, and more in one of their own.
    if plan.splits == configs.MOST_SPLITS:
        parts = parts.unflatten(0, (2, -1)).sum(1)
    return parts.view(rows, parts.shape[2]) if plan.splits == 1 else parts.sum(0).to(plan.dtype)
