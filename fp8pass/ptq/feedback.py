"""Round a weight a column at a time, so that the later columns make up for the errors of the earlier ones.

This is GPTQ's rounding, in the form that QuIP calls LDLQ, which needs no inverse. The error of a layer's output is
`E @ H @ E.T` for a weight's error E, where H is the sum of `x.T @ x` over its inputs. Write `H = U @ D @ U.T`, with U
upper triangular and ones on its diagonal. Then that error is `E @ U`, squared and weighted by D, and column i of
`E @ U` depends only on columns up to i. So each column is rounded after adding `E[:, :i] @ U[:i, i]` to it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fp8pass.formats import Cast
from fp8pass.kernels import reference

# The shares of a block's range that are tried. The search takes a fifth off SmolLM2's KL divergence.
_RANGES = (1.0, 0.97, 0.94, 0.91, 0.88, 0.85, 1.03, 1.06)
_BATCH = 128  # columns whose errors reach the rest of the matrix in one matmul


def damped_diagonal(moment: Tensor) -> Tensor:
    """Return a larger diagonal for H, so that neither the data's correlations nor its quiet inputs are fully trusted.

    The usual hundredth of the mean is set by a few huge inputs. With it, symmetric int4 that is calibrated on one kind
    of text does worse on another than rounding to the nearest.
    """
    diagonal = moment.diagonal()
    return 1.2 * diagonal + 0.2 * diagonal.median() + 1e-4 * diagonal.mean()


def _factored(moment: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the order in which to round the columns, largest inputs first, and U.T and D's diagonal in that order."""
    rising = moment.diagonal().argsort(stable=True)
    torch.index_select(moment[rising], 1, rising, out=moment)
    moment /= moment.diagonal().mean()
    moment.diagonal().copy_(damped_diagonal(moment))
    lower = torch.linalg.cholesky(moment)
    roots = lower.diagonal().clone()
    return rising.flip(0), moment.copy_(lower.div_(roots).T.flip(0, 1)), roots.square().flip(0)


def _best_scales(values: Tensor, cast: Cast, importance: Tensor) -> tuple[Tensor, Tensor | None]:
    """Try several ranges for each block, and keep the one with the least squared error, weighted by column."""
    best: list[Any] = []
    for share in _RANGES if cast.format.is_integer else (1.0,):
        scale, offset = reference.find_scales(values * share, cast)
        errors = reference.simulate(values, cast, scale, offset).sub_(values).square_().mul_(importance)
        found = [reference.blocked(errors, cast.block).sum((1, 3)).view_as(scale), scale, offset]
        if best:
            better = found[0] < best[0]
            found = [
                None if new is None else torch.where(better, new, old) for new, old in zip(found, best, strict=True)
            ]
        best = found
    return best[1], best[2]


def round_with(moment: Tensor, values: Tensor, cast: Cast) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the codes, scales and offsets of an fp32 matrix of (outputs, inputs). `moment` is H, and is overwritten.

    The scales are chosen first, so the groups remain runs of columns whatever the order of rounding.
    """
    order, shares, importance = _factored(moment)
    scale, offset = _best_scales(values, cast, importance[order.argsort()])
    steps = reference.decode(torch.ones_like(values), scale, None, cast.block)
    centered = reference.decode(values, torch.ones_like(scale), None if offset is None else -offset, cast.block)
    steps, centered = steps.T[order].contiguous(), centered.T[order].contiguous()  # a row is now one of the columns
    errors, codes, reach = torch.empty_like(steps), torch.empty_like(steps), reference.reach(cast)
    for start in range(0, len(order), _BATCH):
        batch = slice(start, start + _BATCH)
        targets = centered[batch].clone().addmm_(shares[batch, :start], errors[:start])
        for i, target in enumerate(targets, start):
            target.addmv_(errors[start:i].T, shares[i, start:i])
            codes[i] = code = reference.to_codes(target.div_(steps[i]).clamp_(*reach), cast)
            torch.addcmul(centered[i], reference.widen(code, cast.levels).float(), steps[i], value=-1, out=errors[i])
    codes = codes[order.argsort()].T
    return (
        (codes.nan_to_num(0.0).to(torch.int8) if cast.format.is_integer else codes.to(cast.format.dtype)),
        scale,
        offset,
    )
