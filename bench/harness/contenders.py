"""The ways to compile a model that the benchmarks compare."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import fx, nn
from torch._inductor import compile_fx

import fp8pass
from fp8pass.demo.llama import block_linears

# fp8pass turns these on for its own graphs, so its rivals get them too. The second avoids a crash of the first.
INDUCTOR_OPTIONS: dict[str, Any] = {"triton.multi_kernel": 1, "bundle_triton_into_fx_graph_cache": False}


def inductor(graph: fx.GraphModule, example_inputs: list[Any]) -> Any:
    """The backend of every contender but ours."""
    return compile_fx.compile_fx(graph, example_inputs, config_patches=INDUCTOR_OPTIONS)


class Contender:
    """`torch.compile` in the model's precision."""

    imports: tuple[str, ...] = ()

    def prepare(self, model: nn.Module) -> Any:
        """Changes the model if it must, and returns the backend to compile it with."""
        return inductor

    def converted(self, model: nn.Module, backend: Any) -> list[str]:
        """The names of the layers that run in FP8, once the model has taken a step."""
        return []


@dataclass
class Torchao(Contender):
    recipe: str
    imports: tuple[str, ...] = ("torchao.float8",)

    def prepare(self, model: nn.Module) -> Any:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        config = Float8LinearConfig.from_recipe_name(self.recipe)
        if next(model.parameters()).is_cpu:
            config = replace(config, emulate=True)
        names = block_linears(model)
        convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: name in names)
        return super().prepare(model)

    def converted(self, model: nn.Module, backend: Any) -> list[str]:
        return [name for name, layer in block_linears(model).items() if type(layer) is not nn.Linear]


@dataclass
class Fp8pass(Contender):
    options: dict[str, Any] = field(default_factory=dict)
    filter: str | None = "blocks"

    def prepare(self, model: nn.Module) -> Any:
        return fp8pass.fp8_backend(self.filter, model=model, **self.options)

    def converted(self, model: nn.Module, backend: Any) -> list[str]:
        return list(backend.report().converted)


BASELINE = "bf16"
DEFAULT = "fp8pass"

STANDARD: dict[str, Contender] = {
    BASELINE: Contender(),
    "torchao-tensorwise": Torchao("tensorwise"),
    "torchao-rowwise": Torchao("rowwise"),
    "torchao-rowwise_with_gw_hp": Torchao("rowwise_with_gw_hp"),
    DEFAULT: Fp8pass(),
    "fp8pass-rowwise": Fp8pass({"recipe": "rowwise"}),
    "fp8pass-activations": Fp8pass({"activations": "fp8"}),
}
CONTENDERS: dict[str, Contender] = {
    **STANDARD,
    "fp8pass-tensorwise": Fp8pass({"recipe": "tensorwise"}),
    "fp8pass-blockwise": Fp8pass({"recipe": "blockwise", "when": "always"}),
    "fp8pass-int8_training": Fp8pass({"recipe": "int8_training", "when": "always"}),
    "fp8pass-switchback": Fp8pass({"recipe": "switchback", "when": "always"}),
    "fp8pass-always": Fp8pass({"when": "always"}),
    "fp8pass-unfused": Fp8pass({"fuse": False}),
    "fp8pass-unshared": Fp8pass({"share": False}),
}
