"""A linear on DTensors: each rank quantizes and multiplies its own shards, so no collective is added."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8pass._torch.distributed import is_dtensor
from fp8pass.kernels.launch import ceil_div


class _Placements(NamedTuple):
    """How a linear's other tensors are placed along one dimension of the mesh."""

    bias: Any
    output: Any
    grad_input: Any
    grad_weight: Any
    grad_bias: Any


def _rule(x: Any, weight: Any, last: int) -> _Placements | None:
    from torch.distributed.tensor import Partial, Replicate, Shard

    whole, summand = Replicate(), Partial()
    if x == whole and weight == Shard(0):  # column parallel
        return _Placements(weight, Shard(last), summand, weight, weight)
    if x == Shard(last) and weight == Shard(1):  # row parallel
        return _Placements(whole, summand, x, weight, whole)
    if x == whole and weight == whole:
        return _Placements(whole, whole, whole, whole, whole)
    if x in map(Shard, range(last)) and weight == whole:  # sequence parallel
        return _Placements(whole, x, x, summand, summand)
    return None


def _placements(x: Any, weight: Any, bias: Any) -> _Placements | None:
    """Return the placements along every dimension of the mesh, if the ranks' local products make up the result."""
    operands = [x, weight] if bias is None else [x, weight, bias]
    if not all(is_dtensor(operand) and operand.device_mesh == x.device_mesh for operand in operands):
        return None
    rules = [_rule(*pair, x.dim() - 1) for pair in zip(x.placements, weight.placements, strict=True)]
    if None in rules:
        return None
    found = _Placements(*zip(*rules, strict=True))
    return found if bias is None or tuple(bias.placements) == found.bias else None


def why_not_local(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    """Return why a linear with a DTensor operand cannot be computed from each rank's shards, if it cannot."""
    operands = {"input": x, "weight": weight, "bias": bias}
    if not any(map(is_dtensor, operands.values())) or _placements(x, weight, bias):
        return None
    found = ", ".join(
        f"{name} {getattr(value, 'placements', 'plain')}" for name, value in operands.items() if value is not None
    )
    return (
        f"its DTensor placements ({found}) need a redistribution; "
        "place them as ColwiseParallel or RowwiseParallel does, or replicate the weight"
    )


def shard_shape(tensor: Any) -> list[Any]:
    """Return the shape of a DTensor's largest shard, which all ranks agree on, or a plain tensor's shape."""
    shape = list(tensor.shape)
    for axis, placement in enumerate(tensor.placements if is_dtensor(tensor) else ()):
        if placement.is_shard():
            shape[placement.dim] = ceil_div(shape[placement.dim], tensor.device_mesh.size(axis))
    return shape


class _Share(torch.autograd.Function):
    """Divides a bias among the ranks whose outputs are summed. Each rank sees the whole gradient of that sum."""

    @staticmethod
    def forward(ctx: Any, bias: Tensor, ranks: int) -> Tensor:
        return bias / ranks

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _joined(local: Tensor, mesh: Any, placements: Any, shape: Sequence[Any], strides: Any = None) -> Tensor:
    """Make a DTensor of a local shard. Shape and strides are given, since uneven shards do not tell them."""
    from torch.distributed.tensor import DTensor

    strides = strides or tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=strides)


class _Local(torch.autograd.Function):
    """Does what `to_local` does, whose backward guesses strides from an uneven shard and so causes a gather."""

    @staticmethod
    def forward(ctx: Any, tensor: Any, grad_placements: Any, strides: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.layout = (tensor.device_mesh, grad_placements, tensor.shape, strides)
        local = tensor.to_local()
        return local.view_as(local)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if grad is None else _joined(grad, *ctx.layout), None, None


def _local_bias(bias: Any, placements: _Placements) -> Tensor:
    local = _Local.apply(bias, placements.grad_bias, None)
    for axis, placement in enumerate(placements.output):
        if placement.is_partial():
            local = _Share.apply(local, bias.device_mesh.size(axis))
    return local


def on_shards(
    linear: Callable[..., list[Tensor]], x: Any, weights: Sequence[Any], biases: Sequence[Any]
) -> list[Tensor]:
    """Run `linear(x, weights, biases)` on the local shards of DTensors. The weights are all placed alike."""
    placements = _placements(x, weights[0], biases[0])
    if placements is None:
        raise ValueError(f"a linear layer cannot run in FP8: {why_not_local(x, weights[0], biases[0])}")
    results = linear(
        _Local.apply(x, placements.grad_input, None),
        [_Local.apply(weight, placements.grad_weight, weight.stride()) for weight in weights],
        [None if bias is None else _local_bias(bias, placements) for bias in biases],
    )
    return [
        _joined(result, x.device_mesh, placements.output, [*x.shape[:-1], weight.shape[0]])
        for result, weight in zip(results, weights, strict=True)
    ]
