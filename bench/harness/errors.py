"""How far a contender's results are from the reference's."""

from collections.abc import Sequence

import torch
from torch import Tensor


def relative_error(got: Sequence[Tensor], want: Sequence[Tensor]) -> float:
    """norm(got - want) / norm(want) over all the tensors together."""
    difference = torch.stack([(g.float() - w.float()).norm() for g, w in zip(got, want, strict=True)]).norm()
    return (difference / torch.stack([w.float().norm() for w in want]).norm()).item()
