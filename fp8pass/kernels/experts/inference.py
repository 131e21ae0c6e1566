"""A frozen expert layer's forward as one launcher, so that an eager call can prepare all its launches at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8pass.kernels import quantize_blocks, quantize_rows
from fp8pass.kernels.experts import matmul, routing
from fp8pass.kernels.launch import EAGER

_OPERANDS = 14
_REFERENCES: dict[Any, Callable[..., Any]] = {
    routing.route: routing.route_reference,
    routing.combine: routing.combine_reference,
    matmul.expert_matmul: matmul.expert_matmul_reference,
    quantize_rows.quantize_rows: quantize_rows.quantize_rows_reference,
    quantize_blocks.quantize_strips: quantize_blocks.quantize_strips_reference,
}


def _layer(
    run: Callable[..., Any],
    x: Tensor,  # (tokens, width)
    choices: Tensor,  # (tokens * chosen,)
    weights: Tensor | None,  # like `choices`, or None
    up: Tensor,  # this and the next five are as `expert_matmul` takes them
    up_scale: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_scale: Tensor,
    down_bias: Tensor | None,
    chosen: int,
    gate: Sequence[float],
    height: int,  # of the RowLayout's tiles
    dtype: torch.dtype,
    processors: int,
) -> Tensor:
    blocked = len(up_scale.shape) == 3

    def quantize(values: Any) -> list[Any]:
        if blocked:
            return run(quantize_blocks.quantize_strips, values, False)
        return run(quantize_rows.quantize_rows, [values], torch.float8_e4m3fn, exact=True)

    rows, *plan = run(routing.route, choices, int(up.shape[0]), height)
    a = run(matmul.expert_matmul, *quantize(x), up, up_scale, up_bias, *plan, chosen, gate, blocked, processors)
    y = run(matmul.expert_matmul, *quantize(a), down, down_scale, down_bias, *plan, 0, (), blocked, processors)
    return run(routing.combine, y, rows, weights, chosen, dtype)


def run_experts_reference(*operands: Any) -> Tensor:
    return _layer(lambda launcher, *args, **options: _REFERENCES[launcher](*args, **options), *operands)


def run_experts(*arguments: Any) -> Any:
    """Takes the operands of `_layer`, which are contiguous, and then a Runtime if it is not the eager one."""
    operands, (runtime,) = arguments[:_OPERANDS], arguments[_OPERANDS:] or (EAGER,)
    return _layer(lambda launcher, *args, **options: launcher(*args, runtime, **options), *operands)
