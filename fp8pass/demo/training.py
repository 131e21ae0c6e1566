"""Ordinary mixed-precision training: fp32 weights, bf16 autocast, AdamW and clipping."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fp8pass.demo.llama import Llama, Shape, initialise_

WARM_UP_SHARE = 0.15


def new_model(shape: Shape, device: str, seed: int) -> Llama:
    with torch.device(device):
        model = Llama(shape)
    initialise_(model, seed)
    return model


def learning_rates(peak: float, steps: int) -> list[float]:
    """A linear warm-up, then a cosine down to zero, which lets the noise of single steps die out by the end."""
    warm_up = math.ceil(WARM_UP_SHARE * steps)
    rising = [peak * (step + 1) / warm_up for step in range(warm_up)]
    return rising + [peak * (1 + math.cos(math.pi * step / (steps - warm_up))) / 2 for step in range(steps - warm_up)]


class Trainer:
    """Trains `model` through `forward`, which is the model or its compiled form. Nothing here waits for the GPU."""

    def __init__(self, model: Llama, forward: Callable[[Tensor, Tensor], Tensor]) -> None:
        self.forward = forward
        self.parameters = list(model.parameters())
        matrices, gains = [p for p in self.parameters if p.ndim > 1], [p for p in self.parameters if p.ndim == 1]
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": gains, "weight_decay": 0.0}]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    def loss(self, batch: Tensor) -> Tensor:
        with torch.autocast(batch.device.type, dtype=torch.bfloat16):
            return self.forward(batch[:, :-1].long(), batch[:, 1:].long())

    def rehearse(self, batch: Tensor) -> None:
        """A forward and backward pass that leaves the model as it was. The first one compiles."""
        self.loss(batch).backward()
        self.optimizer.zero_grad()

    def step(self, batch: Tensor, learning_rate: float, micro_batches: int = 1) -> Tensor:
        losses = []
        for part in batch.chunk(micro_batches):
            loss = self.loss(part) / micro_batches
            loss.backward()
            losses.append(loss.detach())
        torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return torch.stack(losses).sum()

    def evaluate(self, batches: Tensor) -> Tensor:
        """The loss of each batch. Gradients stay enabled, because `no_grad` would compile the model again."""
        return torch.stack([self.loss(batch).detach() for batch in batches])
