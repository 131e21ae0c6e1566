"""The jobs: a model, its batches, what a step does with one, and who competes."""

import importlib
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from bench.harness.workloads import DTYPE
from bench.jobs import models
from bench.jobs.blocks import block_lists
from bench.jobs.models import Architecture, Batch, Size


@dataclass(frozen=True)
class Job:
    """Inference without gradients. A timed pass runs each of the batches once."""

    architecture: Architecture
    sizes: tuple[Size, ...]
    contenders: tuple[str, ...]  # the first is the baseline
    passes: int = 3  # in a round; every contender takes as many, so that their last losses can be compared
    checkpointing: bool = False
    trains = False

    @property
    def imports(self) -> tuple[str, ...]:
        return (self.architecture.library,)

    def adapt(self, model: nn.Module) -> nn.Module:
        return model.train(self.trains)

    def run(self, model: Any, batch: Batch) -> Tensor | None:
        """Does a step's work apart from the optimizer's, and returns the loss if there is one."""
        with torch.no_grad():
            model(**batch)
        return None

    def tiny(self) -> "Job":
        sizes = tuple(map(self.architecture.tiny_size, self.sizes))
        return replace(self, architecture=self.architecture.tiny(), sizes=sizes, passes=1)


@dataclass(frozen=True)
class Prefill(Job):
    """The logits of a prompt's last token. No key-value cache is kept."""

    def run(self, model: Any, batch: Batch) -> None:
        with torch.no_grad():
            model(batch["input_ids"], use_cache=False, logits_to_keep=1)


@dataclass(frozen=True)
class Generation(Job):
    passes: int = 1
    new_tokens: int = 1
    options: dict[str, Any] = field(default_factory=dict)

    def run(self, model: Any, batch: Batch) -> None:
        ids, count = batch["input_ids"], self.new_tokens
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        mask = torch.ones_like(ids)
        model.generate(ids, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths, **self.options)


@dataclass(frozen=True)
class Training(Job):
    """bf16 parameters under autocast, and fused AdamW."""

    trains = True

    def run(self, model: Any, batch: Batch) -> Tensor:
        with torch.autocast(next(iter(batch.values())).device.type, DTYPE):
            loss = self.architecture.loss(model, batch)
        loss.backward()
        return loss.detach()


@dataclass(frozen=True)
class Lora(Training):
    """PEFT's adapters, in its default fp32, on every linear layer in the blocks."""

    rank: int = 16
    dropout: float = 0.0

    @property
    def imports(self) -> tuple[str, ...]:
        return (*super().imports, "peft")

    def adapt(self, model: nn.Module) -> nn.Module:
        peft: Any = importlib.import_module("peft")
        inside = {module for blocks in block_lists(model) for module in blocks.modules()}
        names = [name for name, module in model.named_modules() if module in inside and isinstance(module, nn.Linear)]
        config = peft.LoraConfig(
            r=self.rank,
            lora_alpha=2 * self.rank,
            lora_dropout=self.dropout,
            target_modules=names,
            task_type="CAUSAL_LM" if isinstance(self.architecture, models.LanguageModel) else None,
        )
        return super().adapt(peft.get_peft_model(model, config))


PEERS = ("torchao-tensorwise", "liger", "torch.compile")
_PAIR = ("tuned-bf16", "fp8pass")
_ON_BOTH_BASES = (*_PAIR, "fp8pass-float8")
_WITH_ATTENTION = ("tuned-bf16", "fp8pass-float8", "fp8pass-attention")
_PADDED_SIZES = ((8, 1000), (8, 613), (8, 1190), (8, 787))
JOBS: dict[str, Job] = {
    "sft-1b": Training(models.LLAMA_1B, ((4, 2048),), (*_PAIR, "fp8pass-no-logits", *PEERS)),
    "padded-1b": Training(replace(models.LLAMA_1B, padded=True), _PADDED_SIZES, _PAIR, passes=1),
    "qwen3-1.7b": Training(models.QWEN3_1_7B, ((4, 2048),), _PAIR),
    "qwen3-1.7b-4k": Training(models.QWEN3_1_7B, ((2, 2048),), _PAIR),
    "phi-4-mini": Training(models.PHI_4_MINI, ((4, 2048),), _PAIR),
    "mistral-7b": Training(models.MISTRAL_7B, ((4, 2048),), _PAIR),
    "lora-8b": Lora(models.LLAMA_8B, ((2, 2048),), (*_ON_BOTH_BASES, "liger"), passes=1, checkpointing=True),
    "lora-8b-r64": Lora(
        models.LLAMA_8B, ((2, 2048),), _ON_BOTH_BASES, passes=1, checkpointing=True, rank=64, dropout=0.05
    ),
    "lora-flux": Lora(models.FLUX, ((1, 4096, 512),), _ON_BOTH_BASES),
    "moe": Training(models.QWEN3_30B_A3B, ((4, 4096),), _PAIR, passes=6),
    "eager-8b": Generation(models.LLAMA_8B, ((8, 256),), ("bf16", "float8", "int8", "int4_wo"), new_tokens=8),
    "generate-8b": Generation(
        models.LLAMA_8B, ((1, 256),), ("bf16", "float8"), new_tokens=32, options={"cache_implementation": "static"}
    ),
    "wan": Job(models.WAN_14B, ((21, 60, 104, 512),), _WITH_ATTENTION),
    "flux": Job(models.FLUX, ((1, 4096, 512),), _WITH_ATTENTION, passes=6),
    "prefill-8b": Prefill(models.LLAMA_8B, ((1, 32768),), _WITH_ATTENTION, passes=1),
}
