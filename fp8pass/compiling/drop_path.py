"""Let blocks share their code although each drops its paths with another probability.

Dynamo traces a float attribute as a symbol once it has seen two values, but `bernoulli_` demands the value and so
fixes the graph to it. A comparison with uniform noise draws from the same distribution and takes a symbol.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class _BernoulliByComparison(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.bernoulli_ and not kwargs and len(args) == 2 and isinstance(args[1], float):
            return args[0].copy_(torch.rand_like(args[0], dtype=torch.float32) < args[1])
        return func(*args, **(kwargs or {}))


def have_own_probabilities(blocks: Collection[nn.Module]) -> bool:
    """Whether the modules of these blocks hold more than two sets of floats between 0 and 1."""

    def probabilities(block: nn.Module) -> tuple[float, ...]:
        values = (value for module in block.modules() for value in vars(module).values())
        return tuple(value for value in values if type(value) is float and 0 < value < 1)

    return len(set(map(probabilities, blocks))) > 2


def forward(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with _BernoulliByComparison():
        return block.forward(*args, **kwargs)
