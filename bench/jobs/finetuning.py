"""Runs TRL's `SFTTrainer.train()`, and measures it from a callback."""

import importlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from filelock import FileLock
from torch import nn

from bench.harness.rows import Row
from bench.jobs.blocks import separate_weights, share_weights
from bench.jobs.entrant import Entrant, StepEntrant
from bench.jobs.kinds import Finetuning, Job, Rollouts

if TYPE_CHECKING:  # Unsloth must be imported before these libraries are.
    from transformers import PreTrainedTokenizerFast, TrainerCallback, TrainerControl, TrainerState
    from trl import GRPOTrainer, SFTTrainer

COMPILING_STEPS = 3  # these run before the frozen blocks get memory of their own
OTHER_PASSES = 5  # beside the rounds: the opening one, and up to four for the profiles


def make_tokenizer(size: int) -> "PreTrainedTokenizerFast":
    """Apart from the special tokens, each word is its own id in digits."""
    import tokenizers
    import transformers

    names = {f"{name}_token": f"<{name}>" for name in ("pad", "bos", "eos", "unk")}
    vocabulary = [*names.values(), *map(str, range(len(names), size))]
    words = tokenizers.models.WordLevel({word: index for index, word in enumerate(vocabulary)}, "<unk>")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names)


def follow(script: Iterator[int], logs: list[Row]) -> "TrainerCallback":
    """A callback that trains for as many steps as `script` yields, logs them in `logs`, and asks `script` again."""
    import transformers

    class Follower(transformers.TrainerCallback):
        until = 0

        def on_train_begin(self, args: object, state: "TrainerState", control: "TrainerControl", **_: object) -> None:
            steps = next(script, None)
            self.until = state.global_step + (steps or 0)
            control.should_training_stop = steps is None

        def on_step_end(self, args: object, state: "TrainerState", control: "TrainerControl", **_: object) -> None:
            control.should_log = state.global_step == self.until

        def on_log(self, args: object, state: "TrainerState", control: "TrainerControl", **others: Row) -> None:
            if "loss" in others["logs"]:
                logs.append(others["logs"])
                self.on_train_begin(args, state, control)

    return Follower()


class TrainerEntrant(Entrant[Finetuning]):
    """After its first steps, the trainer meets one set of new batches, and then that set again for each round."""

    lead_in_steps = 2
    most_settling_passes = 1
    starts_long = True

    def run(self) -> None:
        self.steps_in_pass = self.job.timed_steps
        # A peer is compared on batches seen before, so it needs no long start.
        wanted = self.settings.first_steps * (self.contender.ours and self.starts_long)
        self.first_steps = max(COMPILING_STEPS + self.lead_in_steps, wanted)
        self.logs: list[Row] = []
        self.start_up()
        model = self.contender.pretrained(self.job, self._build, self._saved, self.device)
        shares = self.job.rank and self.settings.shares_gpu and self.contender.can_share_weights
        self.shared = share_weights(model) if shares else []
        self.make_room()
        self.trainer = self._trainer(model)
        self.start = self.seat.clock()
        self.contender.prepare_trainer(self.trainer)
        self.trainer.train()
        self.seat.report(self.contender.findings())

    def _build(self) -> nn.Module:
        """Makes the same weights in every process. All blocks are equal, so sharing their memory changes no result."""
        torch.manual_seed(0)
        model = self.job.architecture.build(self.device)
        separate_weights(share_weights(model))
        return model

    def _saved(self) -> str:
        """The model as a folder, for the contenders that load it themselves. The first to ask writes it."""
        folder = self.settings.folder / self.job.architecture.name
        with FileLock(f"{folder}.lock"):
            if not (folder / "tokenizer.json").exists():
                self._build().save_pretrained(folder, max_shard_size="2GB")  # type: ignore[operator]
                make_tokenizer(self.job.architecture.config["vocab_size"]).save_pretrained(folder)
                torch.cuda.empty_cache()
        return str(folder)

    def _arguments(self) -> dict[str, object]:
        return {
            "output_dir": str(Path(self.settings.folder, f"trainer-{os.getpid()}")),
            "per_device_train_batch_size": self.job.rows,
            "gradient_accumulation_steps": self.job.micro_batches,
            "num_train_epochs": 1,
            "learning_rate": 2e-5,
            "lr_scheduler_type": "constant",
            "bf16": True,
            "use_cpu": self.device == "cpu",
            "logging_strategy": "no",
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
            **self.contender.trainer_settings,
        }

    def _trainer(self, model: nn.Module) -> "SFTTrainer":
        trl, datasets = map(importlib.import_module, ("trl", "datasets"))
        timed = self.job.conversations(self.job.timed_steps, seed=self.job.seed)
        passes = OTHER_PASSES + (self.settings.rounds or self.job.rounds)
        rows = self.job.conversations(self.first_steps, seed=-1) + timed * passes
        self.seat.report({"tokens": sum(len(row["input_ids"]) for row in timed) / self.job.timed_steps})
        config = trl.SFTConfig(max_length=self.job.longest, train_sampling_strategy="sequential", **self._arguments())
        torch.manual_seed(0)
        return trl.SFTTrainer(
            model=self.contender.with_adapters(model, self.job.rank) if self.job.rank else model,
            args=config,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=make_tokenizer(self.job.architecture.config["vocab_size"]),
            callbacks=[follow(self._script(), self.logs)],
        )

    def _script(self) -> Iterator[int]:
        """Yields how many optimizer steps to take next."""
        yield 1
        seconds, first = self.seat.clock() - self.start, self.logs[0]
        self.seat.report({"first_step_s": seconds, "first_loss": first["loss"], "grad_norm": first.get("grad_norm")})
        self.seat.say(f"first step after {seconds:.0f} s, with a loss of {first['loss']:.3f}")
        yield COMPILING_STEPS - 1
        self.seat.report({"third_step_s": self.seat.clock() - self.start})
        self.seat.hold_memory(True)
        separate_weights(self.shared)
        if steps := self.first_steps - COMPILING_STEPS - self.lead_in_steps:
            yield steps
        yield from self.measure()
        self.seat.report({"losses": [log["loss"] for log in self.logs], "last_loss": self.logs[-1]["loss"]})

    def opening_pass(self, host_ms: float, step_ms: float) -> Row:
        return {"new_lengths_ms": step_ms, "first_steps": self.first_steps}


class RolloutsEntrant(TrainerEntrant):
    """Every step has new prompts, and takes so long that a few of them are enough."""

    job: Rollouts
    lead_in_steps = 0
    starts_long = False

    def _trainer(self, model: nn.Module) -> "GRPOTrainer":
        trl, datasets, job = importlib.import_module("trl"), importlib.import_module("datasets"), self.job
        steps = self.first_steps + job.timed_steps * (OTHER_PASSES + (self.settings.rounds or job.rounds))
        prompts = [{"prompt": " ".join(map(str, row["input_ids"]))} for row in job.conversations(steps, job.seed)]
        self.seat.report({"tokens": job.micro_batches * job.rows * job.new_tokens})
        return trl.GRPOTrainer(
            model=model,
            reward_funcs=_share_of_even_tokens,
            args=trl.GRPOConfig(num_generations=job.group, max_completion_length=job.new_tokens, **self._arguments()),
            train_dataset=datasets.Dataset.from_list(prompts),
            processing_class=make_tokenizer(job.architecture.config["vocab_size"]),
            callbacks=[follow(self._script(), self.logs)],
        )


def _share_of_even_tokens(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [sum(token % 2 == 0 for token in row) / len(row) for row in completion_ids]


def entrant_for(job: Job) -> type[Entrant[Any]]:
    if isinstance(job, Finetuning):
        return RolloutsEntrant if isinstance(job, Rollouts) else TrainerEntrant
    return StepEntrant
