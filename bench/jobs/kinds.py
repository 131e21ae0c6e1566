"""The kinds of job: what a step does with a model and a batch."""

import importlib
import random
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from bench.jobs.blocks import block_lists
from bench.jobs.models import DTYPE, Architecture, Batch, LanguageModel, Size

J = TypeVar("J", bound="Job")
S = TypeVar("S", bound="Steps")
SPREAD_OF_LENGTHS = 0.7  # the standard deviation of their logarithm
IGNORED = -100


@dataclass(frozen=True, kw_only=True)
class Job:
    title: str  # in plain words, for the tables
    architecture: Architecture
    contenders: tuple[str, ...]  # the first is the baseline
    compiling_gb: float = 6  # about how much GPU memory a contender keeps while it compiles,
    running_gb: float = 30  # and how much a bf16 one needs to run
    rounds: int = 3
    passes: int = 1  # in a round; every contender takes as many, so that their last losses can be compared
    micro_batches: int = 1
    trains = True

    @property
    def imports(self) -> tuple[str, ...]:
        return self.architecture.imports

    @property
    def step(self) -> str:
        """What one step works on, in words."""
        raise NotImplementedError

    def tiny(self: J) -> J:
        return replace(self, architecture=self.architecture.tiny(), passes=1)


@dataclass(frozen=True, kw_only=True)
class Finetuning(Job):
    """TRL's `SFTTrainer` with its defaults, on conversations of uneven length."""

    architecture: LanguageModel
    rows: int
    median: int
    longest: int = 1024
    rank: int | None = 16  # None trains all the weights
    activations_gb: float = 28  # what a step adds when nothing is recomputed
    timed_steps: int = 4
    seed: int = 0  # of the timed steps' lengths
    rounds: int = 2

    @property
    def imports(self) -> tuple[str, ...]:
        return (*super().imports, "peft", "datasets", "trl.trainer.sft_trainer")

    @property
    def step(self) -> str:
        return f"{self.micro_batches} batches of {self.rows} rows, of {self.median} tokens at the median"

    def conversations(self, steps: int, seed: int) -> list[dict[str, list[int]]]:
        """Random tokens in rows of log-normal length. A row's first third is its prompt, which has no labels."""
        draw, words = random.Random(f"{seed}"), range(4, self.architecture.config["vocab_size"])
        scales = [draw.lognormvariate(0, SPREAD_OF_LENGTHS) for _ in range(steps * self.micro_batches * self.rows)]
        lengths = [max(min(32, self.median // 2), min(self.longest, round(self.median * scale))) for scale in scales]
        rows = [draw.choices(words, k=length) for length in lengths]
        return [{"input_ids": row, "labels": [IGNORED] * (len(row) // 3) + row[len(row) // 3 :]} for row in rows]

    def tiny(self) -> "Finetuning":
        return replace(super().tiny(), rows=2, micro_batches=2, median=24, longest=64, timed_steps=1)


@dataclass(frozen=True, kw_only=True)
class Rollouts(Finetuning):
    """TRL's `GRPOTrainer` with its defaults, so without vLLM. The conversations are its prompts."""

    new_tokens: int = 256
    group: int = 8  # completions of one prompt
    rank: int | None = None
    timed_steps: int = 1

    @property
    def imports(self) -> tuple[str, ...]:
        return (*super().imports, "trl.trainer.grpo_trainer")

    @property
    def step(self) -> str:
        return f"{self.micro_batches * self.rows} completions of {self.new_tokens} tokens"

    def tiny(self) -> "Rollouts":
        return replace(super().tiny(), new_tokens=4, group=2)  # type: ignore[call-arg, return-value]


@dataclass(frozen=True, kw_only=True)
class Steps(Job):
    """A job whose loop is written by hand. A pass takes one step on a batch of each size."""

    sizes: tuple[Size, ...]
    checkpointing: bool = False

    @property
    def step(self) -> str:
        sizes = ", ".join(" x ".join(map(str, size)) for size in self.sizes)
        return sizes if self.micro_batches == 1 else f"{self.micro_batches} batches of {sizes}"

    def adapt(self, model: nn.Module) -> nn.Module:
        return model.train(self.trains)

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer | None:
        return None

    def run(self, model: nn.Module, batch: Batch) -> Tensor | None:
        """Does a step's work apart from the optimizer's, and returns the loss if there is one."""
        self.output(model, batch)
        return None

    @torch.no_grad()
    def output(self, model: nn.Module, batch: Batch) -> Tensor:
        """The result on which an inference job's error is measured."""
        return self.architecture.output(model, batch)

    def tiny(self: S) -> S:
        return replace(Job.tiny(self), sizes=tuple(map(self.architecture.tiny_size, self.sizes)))


@dataclass(frozen=True, kw_only=True)
class Inference(Steps):
    passes: int = 3
    trains = False


@dataclass(frozen=True, kw_only=True)
class Generation(Inference):
    """A whole call of `generate()`, the prompt included."""

    new_tokens: int = 256
    sampling: dict[str, float] = field(default_factory=dict)
    passes: int = 1
    rounds: int = 2

    def _generate(self, model: Any, batch: Batch, count: int, **options: object) -> Any:
        ids, lengths = batch["input_ids"], {"min_new_tokens": count, "max_new_tokens": count}
        return model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **lengths, **options)

    def run(self, model: nn.Module, batch: Batch) -> None:
        self._generate(model, batch, self.new_tokens, do_sample=bool(self.sampling), **self.sampling)

    def output(self, model: nn.Module, batch: Batch) -> Tensor:
        """The logits of three decoding steps. A bias makes every contender choose the same tokens."""
        options = {"sequence_bias": [[[5], 1e4]], "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(self._generate(model, batch, 4, do_sample=False, **options).logits[1:])

    def tiny(self) -> "Generation":
        return replace(super().tiny(), new_tokens=4)


@dataclass(frozen=True, kw_only=True)
class Backward(Steps):
    """Forward and backward, with no optimizer."""

    passes: int = 3
    autocasts = False

    def run(self, model: nn.Module, batch: Batch) -> Tensor:
        with torch.autocast(next(iter(batch.values())).device.type, DTYPE, enabled=self.autocasts):
            loss = self.architecture.loss(model, batch)
        loss.backward()
        return loss.detach()


@dataclass(frozen=True, kw_only=True)
class Training(Backward):
    """A whole step under bf16 autocast, with fused AdamW."""

    rank: int | None = None  # of PEFT's fp32 adapters on the blocks' linear layers; None trains all the weights
    dropout: float = 0.0
    flash_optimizer: bool = False  # FlashOptim's AdamW instead, with 24-bit weights and 8-bit moments. It needs a GPU
    autocasts = True

    @property
    def imports(self) -> tuple[str, ...]:
        return (*super().imports, *(["peft"] if self.rank else []))

    def adapt(self, model: nn.Module) -> nn.Module:
        return super().adapt(add_adapters(model, self.rank, self.dropout) if self.rank else model)

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        if self.flash_optimizer and weights[0].is_cuda:
            return importlib.import_module("flashoptim").FlashAdamW(weights, 1e-5)
        return torch.optim.AdamW(weights, 1e-5, fused=True)

    @property
    def tokens(self) -> int:
        """In a pass."""
        return self.micro_batches * sum(rows * length for rows, length in self.sizes)

    @property
    def flops(self) -> float | None:
        """Of a pass that trains all the weights of a dense language model, without any recomputation."""
        model = self.architecture
        if self.rank or not isinstance(model, LanguageModel) or not model.is_dense:
            return None
        return 3 * self.micro_batches * sum(rows * model.forward_flops(length) for rows, length in self.sizes)


def add_adapters(model: nn.Module, rank: int, dropout: float = 0.0) -> nn.Module:
    peft = importlib.import_module("peft")
    inside = {module for blocks in block_lists(model) for module in blocks.modules()}
    names = [name for name, module in model.named_modules() if module in inside and isinstance(module, nn.Linear)]
    task = "CAUSAL_LM" if hasattr(model, "lm_head") else None
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, lora_dropout=dropout, target_modules=names, task_type=task)
    return peft.get_peft_model(model, config)
