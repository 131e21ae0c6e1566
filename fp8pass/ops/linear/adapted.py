"""Forward and backward of linears that read one tensor, whose weights do not train, and some of which have adapters.

Only the pass in `passes/pre_grad/adapters.py` makes this op, and it checks what the op assumes: every width is a
multiple of 16, and the adapters are alike in rank and dtype.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8pass._torch.tensors import count_rows
from fp8pass.kernels.low_rank import padded_rank
from fp8pass.kernels.matmul.adapted import Weight
from fp8pass.kernels.matmul.stored import PARTS, Storage, StoredWeight, unflatten
from fp8pass.ops import support
from fp8pass.ops.autograd import first_order_only
from fp8pass.ops.library import decode_recipe, define
from fp8pass.ops.linear.grad_input import (
    expanded_grad_input,
    fp8_grad_input,
    frozen_grad_input,
    grad_input,
    plain_grad_input,
)
from fp8pass.ops.matmul.dispatch import matmul_each, multiply
from fp8pass.ops.matmul.expand import expand_rows
from fp8pass.ops.matmul.low_rank import ADAPTER_GRADS, PACK_ADAPTERS, PROJECT, LowRank, add_low_rank
from fp8pass.ops.quantize import quantize, quantize_matrix
from fp8pass.recipes import Recipe


class _Group(NamedTuple):
    """Everything that describes a call of the op, apart from its tensors."""

    recipe: Recipe
    frozen: bool  # the weights are multiplied as they are stored; otherwise each forward quantizes or expands them
    storage: Storage | None  # of weights that are expanded
    checkpointed: bool
    dtype: torch.dtype  # of the results
    adapter_dtype: torch.dtype  # of the adapters' matmuls
    width: int
    outputs: tuple[int, ...]  # of each linear
    adapted: tuple[int, ...]  # each adapter's linear
    factors: tuple[float, ...]  # each adapter's scale
    rank: int

    def sizes(self, rank: int) -> list[int]:
        """Return how many values each A has at a rank, and then each B."""
        return [rank * self.width] * len(self.adapted) + [rank * self.outputs[index] for index in self.adapted]

    @property
    def first_up(self) -> int:
        """Return where the Bs start among the packed adapters."""
        return len(self.adapted) * padded_rank(self.rank) * self.width


class _Tensors(NamedTuple):
    """The call's tensors by role, or one fact about each. An autograd function takes them as a flat list."""

    weights: Sequence[Any]  # the fields of a StoredWeight for each; one that is not frozen has only its data
    biases: Sequence[Any]
    downs: Sequence[Any]
    ups: Sequence[Any]
    inputs: Sequence[Any]  # each adapter's own, such as a dropout's result; empty if they all read x

    @classmethod
    def from_flat(cls, group: _Group, flat: Sequence[Any]) -> _Tensors:
        bounds = itertools.accumulate([0, PARTS * len(group.outputs), len(group.outputs)] + [len(group.adapted)] * 2)
        return cls(*(list(flat[start:end]) for start, end in itertools.pairwise([*bounds, len(flat)])))


def _for_adapters(matrices: Sequence[Tensor], group: _Group) -> list[Tensor]:
    """Cast matrices to the one dtype that the adapters' kernels read. Those widen it themselves, which saves copies."""
    dtype = group.dtype if group.dtype.itemsize < group.adapter_dtype.itemsize else group.adapter_dtype
    return [matrix.to(dtype).contiguous() for matrix in matrices]


def _base_forward(
    group: _Group,
    x: Tensor,
    calibration: Tensor | None,
    weights: Sequence[StoredWeight],
    biases: Sequence[Tensor | None],
    term: LowRank,
) -> list[Tensor]:
    spec, dtype, members = group.recipe.forward, group.dtype, list(zip(weights, biases, strict=True))
    plain = [index for index in range(len(members)) if index not in group.adapted]
    has_fp8 = spec.kernel == "fp8" and not support.describe(x.device).why_no_fp8
    if has_fp8:
        x_q = quantize_matrix(x, spec.casts[0], calibration) if group.frozen else quantize([x], spec.casts[0])
    results: dict[int, Tensor] = {}
    for indices, added in ((group.adapted, term), (plain, None)):
        chosen = [members[index] for index in indices]
        if has_fp8:
            found = matmul_each(x_q, [Weight(w.data, w.scale, bias) for w, bias in chosen], spec, dtype, added)
        else:  # autograd forbids changing a view in place if a custom function made it, and some kernels return one
            found = add_low_rank([multiply(x, w, spec, dtype, bias, calibration).detach() for w, bias in chosen], added)
        results.update(zip(indices, found, strict=True))
    return [results[index] for index in range(len(members))]


def _keeps_fp8_weights(group: _Group) -> bool:
    """Whether the backward of weights that are not frozen takes the forward's FP8 copies.

    A checkpoint makes those again just before the backward, and they are half the bytes to read. Anywhere else they
    would stay in memory from the forward on.
    """
    return group.checkpointed and group.recipe.grad_input is not None


def _base_backward(
    group: _Group, grads: Sequence[Tensor], weights: Sequence[StoredWeight], term: LowRank | None
) -> Tensor:
    """Return dX. `weights` holds the unquantized weights, unless they are stored or `_keeps_fp8_weights`."""
    if group.storage:
        return expanded_grad_input(grads, weights, group.storage, group.recipe, term)
    if group.frozen:
        return frozen_grad_input(grads, weights, group.recipe, group.width, term)
    matrices, scales = [weight.data for weight in weights], [weight.scale for weight in weights]
    if (spec := group.recipe.grad_input) is None:
        return plain_grad_input(grads, matrices, term)
    if _keeps_fp8_weights(group):
        return fp8_grad_input(grads, weights, spec, term)
    return grad_input(quantize(grads, spec.casts[0]), matrices, scales, spec, group.dtype, term)


class _AdaptedLinears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: _Group, x: Tensor, calibration: Tensor | None, *flat: Any) -> tuple[Tensor, ...]:
        given = _Tensors.from_flat(group, flat)
        packed = PACK_ADAPTERS(given.downs, given.ups, group.adapter_dtype)
        inputs = _for_adapters(given.inputs or [x], group)
        projected = PROJECT(
            inputs, packed, 0, padded_rank(group.rank), group.factors, support.describe(x.device).shared_memory
        )

        kept = weights = unflatten(given.weights)
        if group.storage:
            weights = expand_rows(kept, group.storage)
        elif not group.frozen:
            weights = [StoredWeight(*quantize([weight.data], group.recipe.forward.rhs)) for weight in kept]
            plain = [weight._replace(scale=cast.scale) for weight, cast in zip(kept, weights, strict=True)]
            kept = weights if _keeps_fp8_weights(group) else plain
        results = _base_forward(
            group, x, calibration, weights, given.biases, LowRank(projected, packed, group.first_up)
        )

        needs = _Tensors.from_flat(group, ctx.needs_input_grad[3:])
        trains = [ctx.needs_input_grad[1] or bias for bias in needs.biases]
        for index, member in enumerate(group.adapted):
            trains[member] |= needs.downs[index] or needs.ups[index]
        ctx.mark_non_differentiable(*(result for result, flag in zip(results, trains, strict=True) if not flag))
        ctx.set_materialize_grads(False)
        ctx.group, ctx.dtypes = group, [getattr(tensor, "dtype", None) for tensor in (x, calibration, *flat)]
        ctx.save_for_backward(packed, projected, *itertools.chain(*kept), *inputs)
        return tuple(results)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        group, (packed, projected, *saved) = ctx.group, ctx.saved_tensors
        count, adapters, rank = len(given), len(group.adapted), padded_rank(group.rank)
        weights, inputs = unflatten(saved[: PARTS * count]), saved[PARTS * count :]
        needs, memory = (
            _Tensors.from_flat(group, ctx.needs_input_grad[3:]),
            support.describe(projected.device).shared_memory,
        )
        grads = [
            projected.new_zeros((projected.shape[1], width), dtype=group.dtype) if grad is None else grad
            for grad, width in zip(given, group.outputs, strict=True)
        ]
        with torch.autocast(projected.device.type, enabled=False):
            adapted_grads = _for_adapters([grads[member] for member in group.adapted], group)
            d_projected = PROJECT(adapted_grads, packed, group.first_up, rank, group.factors, memory)
            term, d_x = LowRank(d_projected, packed, 0), None
            if ctx.needs_input_grad[1]:
                d_x = _base_backward(group, grads, weights, None if needs.inputs else term)
            d_inputs = [torch.mm(*pair) for pair in term.factors([group.width] * adapters)] if needs.inputs else []
            d_biases = [g.sum(0, dtype=torch.float32) if n else None for g, n in zip(grads, needs.biases, strict=True)]

            dtype = _Tensors.from_flat(group, ctx.dtypes[2:]).downs[0]
            parts = ADAPTER_GRADS(inputs, adapted_grads, projected, d_projected, group.rank, dtype, memory).split(
                group.sizes(group.rank)
            )
            used = [given[member] is not None for member in group.adapted]
            d_downs = [part.view(group.rank, -1) if u else None for part, u in zip(parts, used, strict=False)]
            d_ups = [part.view(-1, group.rank) if u else None for part, u in zip(parts[adapters:], used, strict=True)]

        results = (d_x, None, *[None] * (PARTS * count), *d_biases, *d_downs, *d_ups, *d_inputs)
        wanted = zip(results, ctx.needs_input_grad[1:], ctx.dtypes, strict=True)
        return None, *(result.to(dtype) if need and result is not None else None for result, need, dtype in wanted)


def _adapted_linear(
    x: Tensor,
    parts: Sequence[Tensor | None],
    biases: Sequence[Tensor | None],
    downs: Sequence[Tensor],
    ups: Sequence[Tensor],
    inputs: Sequence[Tensor],
    calibration: Tensor | None,
    adapted: Sequence[int],
    factors: Sequence[float],
    dtype: torch.dtype,
    adapter_dtype: torch.dtype,
    checkpointed: bool,
    recipe: str,
    format: str | None = None,
    group_size: int = 0,
) -> list[Tensor]:
    """Return each linear's result. To that of linear `adapted[i]`, add `factors[i] * (x @ downs[i].T) @ ups[i].T`.

    With `inputs`, adapter i reads `inputs[i]` in place of x. `parts` holds the fields of a StoredWeight for each
    linear. Only frozen weights have scales, and they are held as `frozen_linear` takes them. With a `format` they are
    expanded to FP8, as in `expanded_linear`.
    """
    weights = unflatten(parts)
    decoded, rows, width, rank = decode_recipe(recipe), count_rows(x), int(x.shape[-1]), int(downs[0].shape[0])
    storage = None if format is None else Storage(format, group_size, width)
    if storage and dtype.itemsize < x.dtype.itemsize:  # one kernel then writes both this and its FP8 form
        x = x.to(dtype)
    frozen = storage is None and weights[0].scale is not None
    outputs = tuple(storage.count_outputs(w.data) if storage else int(w.data.shape[0]) for w in weights)
    group = _Group(
        decoded, frozen, storage, checkpointed, dtype, adapter_dtype, width, outputs, (*adapted,), (*factors,), rank
    )
    if frozen:
        stored = decoded.forward.rhs.format.dtype  # a module holds FP8 data as bytes
        weights = [w if w.data.dtype == stored else w._replace(data=w.data.view(stored)) for w in weights]
    else:
        weights = [weight._replace(data=weight.data.contiguous()) for weight in weights]
    flat = _Tensors([*itertools.chain(*weights)], biases, downs, ups, [each.reshape(rows, width) for each in inputs])
    with torch.autocast(x.device.type, enabled=False):
        results = _AdaptedLinears.apply(group, x.reshape(rows, width), calibration, *itertools.chain(*flat))
    return [result.view(*x.shape[:-1], size) for result, size in zip(results, outputs, strict=True)]


ADAPTED_LINEAR = define(
    "adapted_linear(Tensor x, Tensor?[] parts, Tensor?[] biases, Tensor[] downs, "
    "Tensor[] ups, Tensor[] inputs, Tensor? calibration, int[] adapted, float[] factors, ScalarType dtype, "
    "ScalarType adapter_dtype, bool checkpointed, str recipe, str? format=None, int group_size=0) -> Tensor[]",
    _adapted_linear,
)
