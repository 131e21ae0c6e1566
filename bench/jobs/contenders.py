"""The ways to speed up a job. Each is imported only in its own process, which may have packages of its own."""

import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from bench.harness.contenders import INDUCTOR_OPTIONS
from bench.harness.rows import Row
from bench.jobs.blocks import block_lists
from bench.jobs.kinds import Finetuning, Job, add_adapters
from bench.jobs.models import DTYPE

if TYPE_CHECKING:
    from transformers import Trainer

NF4 = "nf4"
SMALLER_GB = {"float8": 0.43, "int4_wo": 0.6, NF4: 0.62}  # saved by freezing, for each GB of bf16 weights


@dataclass
class Contender:
    """The model as its library runs it."""

    title: str  # in plain words, for the tables
    base: str | None = None  # the recipe of `quantize_` for the base weights, or bitsandbytes' NF4
    trainer_settings: dict[str, object] = field(default_factory=dict)
    imports: ClassVar[tuple[str, ...]] = ()
    ours = False
    can_share_weights = True
    memory_share = 1.0  # of the job's `running_gb`

    def load(self) -> None:
        for module in self.imports:
            importlib.import_module(module)

    def gigabytes(self, job: Job) -> tuple[float, float]:
        """About how much GPU memory this contender needs while it compiles, and while it runs."""
        if not isinstance(job, Finetuning):
            return job.compiling_gb, job.running_gb
        extra, weights = job.activations_gb * self.keeps_activations(), job.architecture.gigabytes
        saved = SMALLER_GB.get(self.base or "", 0) * weights
        running = max(self.memory_share * job.running_gb + extra - saved, weights + 3)  # It is built in bf16.
        return job.compiling_gb + extra if self.can_share_weights else running, running

    def keeps_activations(self) -> bool:
        return False

    def freeze(self, model: nn.Module) -> None:
        """Changes the base model's weights, before any adapters are added."""
        if self.base is not None:
            importlib.import_module("fp8pass").quantize_(model, self.base, progress=False)

    def prepare(self, model: Any, checkpointing: bool) -> None:
        if checkpointing:
            model.gradient_checkpointing_enable()

    def pretrained(self, job: Finetuning, build: Callable[[], nn.Module], saved: Callable[[], str], device: str) -> Any:
        """The model that a trainer starts from. `build` makes it in bf16, and `saved` gives it as a folder."""
        if self.base != NF4:
            self.freeze(model := build())
            return model
        transformers = importlib.import_module("transformers")
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type=NF4, bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=DTYPE
        )
        load, places = transformers.AutoModelForCausalLM.from_pretrained, {"": 0 if device == "cuda" else device}
        return load(saved(), dtype=DTYPE, quantization_config=config, device_map=places)

    def with_adapters(self, model: nn.Module, rank: int) -> nn.Module:
        return add_adapters(model, rank)

    def prepare_trainer(self, trainer: "Trainer") -> None:
        self.prepare(trainer.model, checkpointing=False)  # The trainer switches checkpointing on by itself.

    def findings(self) -> Row:
        """What the contender can say about the run that has ended."""
        return {}


class WholeCompile(Contender):
    def prepare(self, model: Any, checkpointing: bool) -> None:
        super().prepare(model, checkpointing)
        model.compile()


def _run_block(block: nn.Module, *args: object, **kwargs: object) -> object:
    return type(block).forward(block, *args, **kwargs)


def _run_checkpointed(block: nn.Module, *args: object, **kwargs: object) -> object:
    return checkpoint(partial(_run_block, block, **kwargs), *args, use_reentrant=False)


@dataclass
class Tuned(Contender):
    """The best of plain PyTorch: each block compiled, with any checkpoint inside, and so are the last norm and loss.

    Compiling the whole model is slower, because transformers then builds a dense causal mask.
    """

    trainer_settings: dict[str, object] = field(default_factory=lambda: {"gradient_checkpointing": False})
    imports = ("torch._inductor.compile_fx",)

    def prepare(self, model: Any, checkpointing: bool) -> None:
        # With `kernels` installed, transformers' attention sets a context variable and resets it. Dynamo would
        # otherwise refuse that inside a checkpoint.
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
        run = torch.compile(
            _run_checkpointed if checkpointing else _run_block, fullgraph=True, options=INDUCTOR_OPTIONS
        )
        for blocks in block_lists(model):
            for block in blocks:
                block.forward = partial(run, block)
        if checkpointing:
            model.enable_input_require_grads()  # as transformers does; the first block then needs no graph of its own
        for module in model.modules():
            if hasattr(type(module), "loss_function") and hasattr(module, "lm_head"):
                module.loss_function = torch.compile(module.loss_function, options=INDUCTOR_OPTIONS)
                module.model.norm.compile(options=INDUCTOR_OPTIONS)

    def prepare_trainer(self, trainer: "Trainer") -> None:
        self.prepare(trainer.model, checkpointing=True)


@dataclass
class Torchao(Tuned):
    recipe: str = "tensorwise"
    imports = ("torchao.float8",)

    def prepare(self, model: Any, checkpointing: bool) -> None:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        config = Float8LinearConfig.from_recipe_name(self.recipe)
        if next(model.parameters()).is_cpu:
            config = replace(config, emulate=True)
        for blocks in block_lists(model):
            convert_to_float8_training(blocks, config=config, module_filter_fn=lambda _, name: "lora_" not in name)
        super().prepare(model, checkpointing)


class Liger(Contender):
    """What the Trainer's `use_liger_kernel=True` does. It compiles nothing, and its kernels need a GPU."""

    imports = ("liger_kernel.transformers",)

    def prepare(self, model: Any, checkpointing: bool) -> None:
        super().prepare(model, checkpointing)
        if next(model.parameters()).is_cuda:
            base = model.get_base_model() if hasattr(model, "get_base_model") else model
            importlib.import_module(self.imports[0])._apply_liger_kernel_to_instance(model=base)


@dataclass
class Unsloth(Contender):
    """Unsloth's loader and adapters, and the trainer as Unsloth patches it: with 8-bit Adam and no padding."""

    checkpointing: bool = True
    can_share_weights = False
    memory_share = 0.8

    def load(self) -> None:
        os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
        self.loader = importlib.import_module("unsloth").FastLanguageModel
        self.options = {} if self.checkpointing else {"use_gradient_checkpointing": False}
        self.trainer_settings = {"dataset_num_proc": 1, "gradient_checkpointing": self.checkpointing}

    def keeps_activations(self) -> bool:
        return not self.checkpointing

    def pretrained(self, job: Finetuning, build: Callable[[], nn.Module], saved: Callable[[], str], device: str) -> Any:
        kind = {"load_in_4bit": self.base == NF4, "full_finetuning": job.rank is None, "max_seq_length": job.longest}
        return self.loader.from_pretrained(saved(), dtype=DTYPE, fix_tokenizer=False, **kind, **self.options)[0]

    def with_adapters(self, model: nn.Module, rank: int) -> nn.Module:
        return self.loader.get_peft_model(model, r=rank, lora_alpha=2 * rank, **self.options)


class Frozen(Contender):
    """`quantize_` and nothing else."""

    imports = ("fp8pass",)
    ours = True


class StaticCache(Frozen):
    """`generate()` with a static cache, which makes transformers compile the model and replay CUDA graphs."""

    def prepare(self, model: Any, checkpointing: bool) -> None:
        model.generation_config.cache_implementation = "static"


@dataclass
class Fp8pass(Frozen):
    """`compile_`, after `quantize_` if the base is frozen."""

    options: dict[str, object] = field(default_factory=dict)

    def keeps_activations(self) -> bool:
        return bool(self.options.get("memory_budget"))

    def prepare(self, model: Any, checkpointing: bool) -> None:
        super().prepare(model, checkpointing)
        self.backend = importlib.import_module("fp8pass").compile_(model, **self.options)

    def prepare_trainer(self, trainer: "Trainer") -> None:
        self.prepare(trainer, checkpointing=False)

    def findings(self) -> Row:
        report = self.backend.report()
        print(importlib.import_module("fp8pass").__file__, report, sep="\n")
        names = {decision.name for decision in report.decisions if "lora_" not in decision.name}
        skipped = getattr(report, "padding_skipped", None)  # Another checkout's report may lack it.
        return {"converted": len(report.converted), "linears": len(names), "padding_skipped": skipped}


_BUDGET: dict[str, object] = {"memory_budget": 0.9}
CONTENDERS: dict[str, Contender] = {
    "bf16": Contender("plain bf16"),
    "tuned-bf16": Tuned("tuned bf16"),
    "torch.compile": WholeCompile("`torch.compile(model)`"),
    "liger": Liger("Liger, which runs eagerly"),
    "torchao-tensorwise": Torchao("torchao, tensorwise"),
    "torchao-rowwise": Torchao("torchao, row-wise", recipe="rowwise"),
    "unsloth": Unsloth("Unsloth"),
    "unsloth-no-checkpoints": Unsloth("Unsloth without checkpointing", checkpointing=False),
    "unsloth-nf4": Unsloth("Unsloth on NF4", NF4),
    "fp8pass": Fp8pass("`compile_`"),
    "fp8pass-budget": Fp8pass("`compile_`, `memory_budget=0.9`", options=_BUDGET),
    "fp8pass-no-logits": Fp8pass("`compile_`, `return_logits=False`", options={"return_logits": False}),
    "fp8pass-reuse": Fp8pass("`compile_`, `reuse_casts=True`", options={"reuse_casts": True}),
    "fp8pass-always": Fp8pass('`compile_`, `when="always"`', options={"when": "always"}),
    "fp8pass-float8": Fp8pass("`compile_` on `float8`", "float8"),
    "fp8pass-float8-budget": Fp8pass("`compile_` on `float8`, `memory_budget=0.9`", "float8", options=_BUDGET),
    "fp8pass-int4_wo": Fp8pass("`compile_` on `int4_wo`", "int4_wo"),
    "fp8pass-nf4": Fp8pass("`compile_` on NF4", NF4),
    "fp8pass-attention": Fp8pass('`compile_` on `float8`, `attention="fp8"`', "float8", options={"attention": "fp8"}),
    **{recipe: Frozen(f"`{recipe}`, not compiled", recipe) for recipe in ("float8", "int8", "int4_wo")},
    "static-bf16": StaticCache("bf16 with a static cache"),
    "static-float8": StaticCache("`float8` with a static cache", "float8"),
}
