"""The models that `bench.inference` runs, and the ways to freeze them."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fp8pass
from bench.harness.contenders import BASELINE, Contender
from bench.harness.workloads import DTYPE, LLAMA_8B, Workload
from fp8pass.demo.llama import Shape, Stack, initialise_
from fp8pass.recipes import FROZEN


class Mlp(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(shape.width, shape.ffn, bias=False) for _ in range(2))
        self.down = nn.Linear(shape.ffn, shape.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Linears(nn.Module):
    """A block's seven linears, with a sum standing in for attention."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.q, self.o = (nn.Linear(shape.width, shape.width, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(shape.width, shape.kv_heads * shape.head_size, bias=False) for _ in range(2))
        self.mlp, self.groups = Mlp(shape), shape.heads // shape.kv_heads

    def forward(self, x: Tensor) -> Tensor:
        return self.mlp(self.o(self.q(x) + (self.k(x) + self.v(x)).repeat(1, 1, self.groups)))


class OneBlock(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.blocks = nn.Sequential(block)

    def forward(self, x: Tensor) -> Tensor:
        return self.blocks(x)


class Flux(nn.Module):
    """diffusers' Flux with one double and two single blocks. Its input is the image's tokens."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        diffusers: Any = importlib.import_module("diffusers")
        size = shape.head_size
        self.model = diffusers.FluxTransformer2DModel(
            num_layers=1,
            num_single_layers=2,
            num_attention_heads=shape.heads,
            attention_head_dim=size,
            axes_dims_rope=(size // 8, size * 7 // 16, size * 7 // 16),
        )
        # With the default weights the gates are near zero, and the output shows nothing of what the blocks computed.
        for name, layer in self.model.named_modules():
            if isinstance(layer, nn.Linear) and "blocks" in name:
                nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
                nn.init.normal_(layer.bias, std=1.0 if ".norm" in name else 0.02)
        words = shape.sequence // 8
        self.register_buffer("prompt", torch.randn(1, words, self.model.config.joint_attention_dim))
        self.register_buffer("pooled", torch.randn(1, self.model.config.pooled_projection_dim))
        self.register_buffer("timestep", torch.full((1,), 0.5))
        self.register_buffer("image_ids", torch.randint(64, (shape.sequence, 3)).float())
        self.register_buffer("text_ids", torch.zeros(words, 3))

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x[..., :64], self.prompt, self.pooled, self.timestep, self.image_ids, self.text_ids).sample


def quantizable(model: nn.Module) -> dict[str, nn.Linear]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and "blocks" in name}


@dataclass
class Frozen(Contender):
    recipe: str
    attention: Literal["fp8"] | None = None

    def prepare(self, model: nn.Module) -> Any:
        self.report = fp8pass.quantize_(model, self.recipe, filter="blocks", progress=False)
        return fp8pass.fp8_backend(exclude=r"(?<!sdpa)$", model=model, attention=self.attention)

    def converted(self, model: nn.Module, backend: Any) -> list[str]:
        return self.report.converted


@dataclass(frozen=True)
class TorchaoConfig(Contender):
    """With its default of switching Inductor's tuning on, which compiles for minutes."""

    config: str
    options: dict[str, Any] = field(default_factory=dict)
    granularity: str | None = None
    imports: tuple[str, ...] = ("torchao.quantization",)

    def prepare(self, model: nn.Module) -> Any:
        ao: Any = importlib.import_module("torchao.quantization")
        options = {**self.options, **({"granularity": getattr(ao, self.granularity)()} if self.granularity else {})}
        names = quantizable(model)
        ao.quantize_(model, getattr(ao, self.config)(**options), lambda _, name: name in names)
        return super().prepare(model)

    def converted(self, model: nn.Module, backend: Any) -> list[str]:
        return [name for name, layer in quantizable(model).items() if type(layer.weight) is not nn.Parameter]


_DYNAMIC_FP8 = "Float8DynamicActivationFloat8WeightConfig"
_TORCHAO = {
    "torchao-rowwise": TorchaoConfig(_DYNAMIC_FP8, granularity="PerRow"),
    "torchao-tensorwise": TorchaoConfig(_DYNAMIC_FP8, granularity="PerTensor"),
    "torchao-float8_wo": TorchaoConfig("Float8WeightOnlyConfig"),
    "torchao-int8": TorchaoConfig("Int8DynamicActivationInt8WeightConfig"),
    "torchao-int8_wo": TorchaoConfig("Int8WeightOnlyConfig"),
    "torchao-int4_wo": TorchaoConfig(
        "Int4WeightOnlyConfig", {"group_size": 32, "int4_packing_format": "tile_packed_to_4d"}
    ),
}
CONTENDERS: dict[str, Contender] = {
    BASELINE: Contender(),
    **{name: Frozen(name) for name in FROZEN},
    "float8-attention": Frozen("float8", "fp8"),
    **_TORCHAO,
}


@dataclass(frozen=True)
class Service:
    """A model, the token counts per sequence to call it with, and its contenders besides bf16."""

    shape: Shape
    architecture: Callable[[Shape], nn.Module]
    lengths: tuple[int, ...]
    contenders: tuple[str, ...]
    graphed: bool = False  # replay even long calls from a CUDA graph, so that the host's speed does not count

    def build(self, device: str) -> tuple[nn.Module, list[Tensor]]:
        """The same weights and inputs in every process."""
        torch.manual_seed(0)
        with torch.device(device):
            model = self.architecture(self.shape)
            for parameter in model.parameters():
                parameter.data = parameter.data.to(DTYPE)
            for name in ("prompt", "pooled") if isinstance(model, Flux) else ():
                setattr(model, name, getattr(model, name).to(DTYPE))
            return model.eval(), [torch.randn(self.shape.batch, n, self.shape.width).to(DTYPE) for n in self.lengths]

    def contribution(self, x: Tensor, output: Tensor) -> Tensor:
        """The part of the output that errors are measured on: of a residual stream, what the blocks added to it."""
        return output.float() - x if self.architecture is _stack else output

    def tiny(self) -> "Service":
        shape = replace(Workload(self.shape).tiny().shape, batch=self.shape.batch)
        return replace(self, shape=shape, lengths=tuple(dict.fromkeys(min(n, shape.sequence) for n in self.lengths)))


def _stack(shape: Shape) -> nn.Module:
    stack = Stack(shape)
    if not stack.cos.is_meta:
        initialise_(stack, seed=0)
    return stack


def _linears(shape: Shape) -> nn.Module:
    return OneBlock(Linears(shape))


def _mlp(shape: Shape) -> nn.Module:
    return OneBlock(Mlp(shape))


_FLUX = Shape(3072, 12288, 24, 24, layers=3, batch=1, sequence=4096)
_ONE_SEQUENCE = replace(LLAMA_8B, batch=1, layers=1)
SERVICES = {
    "flux": Service(_FLUX, Flux, (4096,), ("float8", "float8-attention")),
    "flux-graphed": Service(
        _FLUX, Flux, (4096,), ("float8", "float8-attention", "torchao-rowwise", "torchao-tensorwise"), graphed=True
    ),
    "llama-8b-prefill": Service(LLAMA_8B, _stack, (LLAMA_8B.sequence,), ("float8",)),
    "llama-8b-linears": Service(_ONE_SEQUENCE, _linears, (1, 16), ("float8", "float8_weight_only")),
    "llama-8b-mlp": Service(_ONE_SEQUENCE, _mlp, (1, 16, 4096), tuple(FROZEN)),
    "llama-8b-mlp-batched": Service(
        _ONE_SEQUENCE, _mlp, (32, 64, 128, 512), ("float8", "float8_weight_only", "int4_w4a16_wo")
    ),
}
