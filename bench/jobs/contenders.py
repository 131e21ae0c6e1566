"""The ways to speed up a whole job. Only `Fp8pass` and `Frozen` use fp8pass."""

import importlib
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8pass
from bench.harness.contenders import INDUCTOR_OPTIONS
from bench.jobs.blocks import block_lists


class Eager:
    """The model as its library runs it."""

    imports: tuple[str, ...] = ()

    def freeze(self, model: nn.Module) -> None:
        """Changes the base model's weights, before any adapters are added."""

    def prepare(self, model: Any, checkpointing: bool) -> None:
        if checkpointing:
            model.gradient_checkpointing_enable()

    def layers(self) -> dict[str, int]:
        """How many layers were converted, for the contenders that can say."""
        return {}


class WholeCompile(Eager):
    def prepare(self, model: Any, checkpointing: bool) -> None:
        super().prepare(model, checkpointing)
        model.compile()


def _run_block(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


def _run_checkpointed(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(partial(_run_block, block, **kwargs), *args, use_reentrant=False)


class Tuned(Eager):
    """The best of plain PyTorch: each block compiled, with any checkpoint inside, and so are the last norm and loss.

    Compiling the whole model is slower, because transformers then builds a dense causal mask.
    """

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


@dataclass
class Torchao(Tuned):
    recipe: str
    imports: tuple[str, ...] = ("torchao.float8",)

    def prepare(self, model: Any, checkpointing: bool) -> None:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        config = Float8LinearConfig.from_recipe_name(self.recipe)
        if next(model.parameters()).is_cpu:
            config = replace(config, emulate=True)
        for blocks in block_lists(model):
            convert_to_float8_training(blocks, config=config, module_filter_fn=lambda _, name: "lora_" not in name)
        super().prepare(model, checkpointing)


class Liger(Eager):
    """What the Trainer's `use_liger_kernel=True` does. Its kernels need a GPU."""

    imports = ("liger_kernel.transformers",)

    def prepare(self, model: Any, checkpointing: bool) -> None:
        super().prepare(model, checkpointing)
        if next(model.parameters()).is_cuda:
            base = model.get_base_model() if hasattr(model, "get_base_model") else model
            importlib.import_module(self.imports[0])._apply_liger_kernel_to_instance(model=base)


@dataclass
class Frozen(Eager):
    """`quantize_` and nothing else."""

    recipe: str | None = None

    def freeze(self, model: nn.Module) -> None:
        if self.recipe is not None:
            fp8pass.quantize_(model, self.recipe, progress=False)


@dataclass
class Fp8pass(Frozen):
    """`compile_`, after `quantize_` if there is a recipe."""

    options: dict[str, Any] = field(default_factory=dict)

    def prepare(self, model: Any, checkpointing: bool) -> None:
        super().prepare(model, checkpointing)
        self.backend = fp8pass.compile_(model, **self.options)

    def layers(self) -> dict[str, int]:
        report = self.backend.report()
        names = {decision.name for decision in report.decisions if "lora_" not in decision.name}
        return {"converted": len(report.converted), "linears": len(names)}


CONTENDERS: dict[str, Eager] = {
    "bf16": Eager(),
    "tuned-bf16": Tuned(),
    "torch.compile": WholeCompile(),
    "liger": Liger(),
    "torchao-tensorwise": Torchao("tensorwise"),
    "torchao-rowwise": Torchao("rowwise"),
    "fp8pass": Fp8pass(),
    "fp8pass-no-logits": Fp8pass(options={"return_logits": False}),
    "fp8pass-always": Fp8pass(options={"when": "always"}),
    "fp8pass-regional": Fp8pass(options={"regional": True}),
    "fp8pass-float8": Fp8pass("float8"),
    "fp8pass-attention": Fp8pass("float8", {"attention": "fp8"}),
    **{recipe: Frozen(recipe) for recipe in ("float8", "int8", "int4_wo")},
}
