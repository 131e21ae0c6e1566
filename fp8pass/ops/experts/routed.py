"""What trained and frozen expert layers share: a layer's routing, and the steps that depend on it alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8pass.kernels.experts.rows import UNQUANTIZED
from fp8pass.ops import support
from fp8pass.ops.experts.primitives import ACTIVATE_BACKWARD, COMBINE, EXPERT_MATMUL, ROUTE


class Routed(NamedTuple):
    """The fields of a RowLayout, and the number of experts that each token chose."""

    rows: Tensor
    pairs: Tensor
    owners: Tensor
    ends: Tensor
    chosen: int

    @classmethod
    def of(cls, choices: Tensor, experts: int, height: int, chosen: int) -> Routed:
        """Sort a flat vector of choices into tiles of `height` rows."""
        return cls._make([*ROUTE(choices, experts, height), chosen])

    @property
    def processors(self) -> int:
        return support.describe(self.rows.device).processors

    def matmul(
        self, a: Sequence[Tensor], w: Tensor, w_scale: Tensor | None, bias: Tensor | None = None, *, gather: bool
    ) -> Tensor:
        """Multiply by `w` of (experts, out, in). `a` is data and scale, with a row for each token if `gather`."""
        blocked = w_scale is not None and w_scale.dim() == 3
        plan = (self.pairs, self.owners, self.ends, self.chosen * gather)
        return EXPERT_MATMUL(a[0], a[1], w[:, None], w_scale, bias, *plan, [], blocked, self.processors)

    def combine(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        return COMBINE(y, self.rows, None, self.chosen, dtype)

    def by_pair(self, column: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.where(self.rows >= 0, column[self.rows.clamp(min=0), 0], 0.0).to(dtype)

    def without_padding(self, values: Tensor) -> Tensor:
        return torch.where(self.pairs.view(-1, 1) >= 0, values, 0.0)

    def unquantized_gradient(self, h: Tensor, d_a: Tensor, weights: Tensor | None, gate: Sequence[float]) -> Tensor:
        """Return the gradient of the first matmul's result in bf16, with zeros for padding."""
        d_h = ACTIVATE_BACKWARD(h, d_a, weights, None, self.pairs, self.owners, gate, UNQUANTIZED)[0]
        return self.without_padding(d_h)

    def sum_by_expert(self, values: Tensor) -> Tensor:
        """Add up rows that have zeros for padding. An `index_add` would add them in no fixed order."""
        by_tile = values.unflatten(0, self.pairs.shape).sum(1, dtype=torch.float32)
        experts = torch.arange(self.ends.shape[0], device=values.device)
        return (self.owners == experts[:, None]).float() @ by_tile


def add_bias(result: Tensor, choices: Tensor, weights: Tensor | None, bias: Tensor | None, chosen: int) -> Tensor:
    """Add the down projection's bias to a layer's result. These are plain ops, which autograd differentiates."""
    if bias is None:
        return result
    shares = (choices.clamp(min=0)[:, None] == torch.arange(bias.shape[0], device=bias.device)).float()
    shares = shares if weights is None else shares * weights[:, None]
    return torch.addmm(result, shares.unflatten(0, (-1, chosen)).sum(1).to(result.dtype), bias.to(result.dtype))


def choices_from_offsets(x: Tensor, offsets: Tensor | None, experts: int) -> Tensor:
    """Return each row's expert, for rows sorted by expert. With no offsets, all experts have equally many."""
    row = torch.arange(x.shape[0], device=x.device)
    return row // (x.shape[0] // experts) if offsets is None else torch.searchsorted(offsets.long(), row, right=True)
