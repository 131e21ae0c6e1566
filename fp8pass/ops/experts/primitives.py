"""The kernels of kernels/experts as torch ops, and the sizes that they take."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fp8pass._torch.tensors import Op
from fp8pass.formats import ALIGNMENT, E4M3
from fp8pass.kernels.experts import inference, matmul, routing, rows, transposes, wgrad
from fp8pass.ops.library import define


def _define(schema: str, reference: Callable[..., Any], launcher: Callable[..., Any], fake: Callable[..., Any]) -> Op:
    return define(schema, reference, launcher, fake, torch.Tag.needs_contiguous_strides)


def _each(like: Tensor, specs: Iterable[tuple[Any, torch.dtype]]) -> list[Tensor]:
    return [like.new_empty(shape, dtype=dtype) for shape, dtype in specs]


ROUTE = _define(
    "experts_route(Tensor choices, int experts, int height) -> Tensor[]",
    routing.route_reference,
    routing.route,
    lambda choices, *sizes: [
        choices.new_empty(shape, dtype=torch.int32) for shape in routing.layout_shapes(choices.shape[0], *sizes)
    ],
)
COMBINE = _define(
    "experts_combine(Tensor y, Tensor rows, Tensor? weights, int chosen, ScalarType dtype) -> Tensor",
    routing.combine_reference,
    routing.combine,
    lambda y, places, weights, chosen, dtype: y.new_empty((places.shape[0] // chosen, y.shape[1]), dtype=dtype),
)
EXPERT_MATMUL = _define(
    "expert_matmul(Tensor a, Tensor a_scale, Tensor w, Tensor? w_scale, Tensor? bias, Tensor pairs, Tensor owners, "
    "Tensor ends, int chosen, float[] gate, bool blocked, int processors) -> Tensor",
    matmul.expert_matmul_reference,
    matmul.expert_matmul,
    lambda a, _, w, *rest: a.new_empty(matmul.result_shape(w, rest[2], rest[6]), dtype=torch.bfloat16),
)
ACTIVATE = _define(
    "experts_activate(Tensor h, Tensor? weights, Tensor pairs, float[] gate, int scaling) -> Tensor[]",
    rows.activate_reference,
    rows.activate,
    lambda h, weights, pairs, gate, scaling: _each(h, rows.row_specs(pairs, h.shape[1] // 2, scaling, False)),
)
ACTIVATE_BACKWARD = _define(
    "experts_activate_backward(Tensor h, Tensor grad, Tensor? weights, Tensor? folded, Tensor pairs, Tensor owners, "
    "float[] gate, int scaling) -> Tensor[]",
    rows.activate_backward_reference,
    rows.activate_backward,
    lambda h, *rest: _each(h, rows.row_specs(rest[3], h.shape[1], rest[-1], True)),
)
SPREAD = _define(
    "experts_spread(Tensor x, Tensor folded, Tensor pairs, Tensor owners, int chosen) -> Tensor[]",
    rows.spread_reference,
    rows.spread,
    lambda x, folded, pairs, *_: _each(x, rows.row_specs(pairs, x.shape[1], rows.POWER_OF_TWO, False)),
)
TRANSPOSE_STACK = _define(
    "transpose_stack(Tensor stack, Tensor? factor) -> Tensor",
    transposes.transpose_stack_reference,
    transposes.transpose_stack,
    lambda stack, factor: stack.new_empty((stack.shape[0], stack.shape[2], stack.shape[1]), dtype=E4M3.dtype),
)
TRANSPOSE_TILES = _define(
    "transpose_tiles(Tensor x, Tensor factor, Tensor pairs, int chosen) -> Tensor",
    transposes.transpose_tiles_reference,
    transposes.transpose_tiles,
    lambda x, factor, pairs, chosen: x.new_empty((pairs.shape[0] * x.shape[1], pairs.shape[1])),
)
BALANCE_EXPERTS = _define(
    "balance_experts(Tensor token_scale, Tensor row_scale, Tensor pairs, Tensor ends, int chosen) -> Tensor[]",
    wgrad.balance_experts_reference,
    wgrad.balance_experts,
    lambda scale, _, pairs, ends, chosen: [scale.new_empty(shape) for shape in wgrad.balanced_shapes(pairs, ends)],
)
EXPERT_WGRAD = _define(
    "expert_wgrad(Tensor a, Tensor b, Tensor scales, Tensor ends, int m, int n, ScalarType dtype, int processors) "
    "-> Tensor",
    wgrad.expert_wgrad_reference,
    wgrad.expert_wgrad,
    lambda a, b, scales, ends, m, n, dtype, _: a.new_empty((ends.shape[0], m, n), dtype=dtype),
)
RUN_EXPERTS = _define(
    "run_experts(Tensor x, Tensor choices, Tensor? weights, Tensor up, Tensor up_scale, Tensor? up_bias, Tensor down, "
    "Tensor down_scale, Tensor? down_bias, int chosen, float[] gate, int height, ScalarType dtype, int processors) "
    "-> Tensor",
    inference.run_experts_reference,
    inference.run_experts,
    lambda x, *rest: x.new_empty((x.shape[0], rest[5].shape[2]), dtype=rest[-2]),
)


def why_not_sizes(experts: int, width: int, hidden: int, multiple: int = ALIGNMENT) -> str | None:
    """Return why the kernels do not take experts that map `width` features to `hidden` and back, if they do not."""
    if not 0 < experts <= routing.MOST_EXPERTS:
        return f"it has {experts} experts, and the kernels take from 1 to {routing.MOST_EXPERTS}"
    if any(size % multiple or not 0 < size <= rows.WIDEST for size in (width, hidden)):
        return f"its experts are {width} x {hidden}, and the kernels take multiples of {multiple} up to {rows.WIDEST}"
    return None
