"""The published models' architectures with random weights, and random batches for them."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

DTYPE = torch.bfloat16
Batch = dict[str, Tensor]
Size = tuple[int, ...]


@contextmanager
def creating_on(device: str) -> Iterator[None]:
    """New tensors are on the device, in DTYPE."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(DTYPE)
    try:
        with torch.device(device):
            yield
    finally:
        torch.set_default_dtype(previous)


class Architecture(Protocol):
    imports: ClassVar[tuple[str, ...]]

    def build(self, device: str) -> nn.Module: ...

    def batch(self, size: Size, device: str) -> Batch: ...

    def loss(self, model: nn.Module, batch: Batch) -> Tensor: ...

    def output(self, model: nn.Module, batch: Batch) -> Tensor: ...

    def tiny(self) -> "Architecture": ...

    def tiny_size(self, size: Size) -> Size: ...


@dataclass(frozen=True)
class LanguageModel:
    """A causal language model of transformers. A batch's size is (rows, length)."""

    family: str
    config: dict[str, Any]
    padded: bool = False  # rows are 55 to 100% full, and come with an attention mask
    dtype: torch.dtype = DTYPE
    imports: ClassVar[tuple[str, ...]] = ("transformers.modeling_utils",)

    @property
    def name(self) -> str:
        return "{}-{hidden_size}x{num_hidden_layers}".format(self.family, **self.config)

    @property
    def gigabytes(self) -> float:
        """About how much its weights take."""
        width, ffn, layers = (self.config[name] for name in ("hidden_size", "intermediate_size", "num_hidden_layers"))
        return width * (layers * 3 * (width + ffn) + 2 * self.config["vocab_size"]) * self.dtype.itemsize / 1e9

    @property
    def is_dense(self) -> bool:
        """Whether every token meets every weight and attends to all tokens before it."""
        return not (self.padded or self.config.get("sliding_window") or "num_experts" in self.config)

    def forward_flops(self, length: int) -> int:
        """The matmuls' operations for one row of a dense model. Causal attention counts half of its square."""
        sizes = self.config
        width, queries = sizes["hidden_size"], sizes["num_attention_heads"] * sizes["head_dim"]
        linears = width * (2 * queries + 2 * sizes["num_key_value_heads"] * sizes["head_dim"])
        block = linears + 3 * width * sizes["intermediate_size"] + queries * length
        return 2 * length * (sizes["num_hidden_layers"] * block + width * sizes["vocab_size"])

    def build(self, device: str) -> nn.Module:
        transformers = importlib.import_module("transformers")
        config = transformers.AutoConfig.for_model(self.family, max_position_embeddings=8192, **self.config)
        experts = {"experts_implementation": "grouped_mm"} if "num_experts" in self.config else {}
        with torch.device(device):
            return transformers.AutoModelForCausalLM.from_config(
                config, dtype=self.dtype, attn_implementation="sdpa", **experts
            )

    def batch(self, size: Size, device: str) -> Batch:
        ids = torch.randint(3, self.config["vocab_size"], size, device=device)
        if not self.padded:
            return {"input_ids": ids, "labels": ids}
        rows, length = size
        filled = torch.linspace(1, 0.55, rows, device=device)[:, None] * length
        mask = torch.arange(length, device=device) < filled
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(**batch, use_cache=False).loss

    def output(self, model: nn.Module, batch: Batch) -> Tensor:
        """The logits of a prompt's last token. No key-value cache is kept."""
        return model(batch["input_ids"], use_cache=False, logits_to_keep=1).logits

    def tiny(self) -> "LanguageModel":
        toy = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
        toy |= {"sliding_window": 8, "sliding_window_pattern": 2} if self.config.get("sliding_window") else {}
        toy |= _decoder(width=64, ffn=128, heads=2, kv_heads=1, layers=2, vocabulary=256, head_size=32)
        return replace(self, config={name: toy.get(name, value) for name, value in self.config.items()})

    def tiny_size(self, size: Size) -> Size:
        return 2, max(8, size[1] // 64)


@dataclass(frozen=True)
class DiffusionModel:
    """A transformer of diffusers, with a mean squared error as its loss."""

    config: dict[str, Any]
    imports: ClassVar[tuple[str, ...]] = ("diffusers.models.transformers",)
    class_name = ""

    def build(self, device: str) -> nn.Module:
        constructor = getattr(importlib.import_module("diffusers"), self.class_name)
        with creating_on(device):
            model = constructor(**self.config)
        # With the default weights the gates are near zero, and the output shows nothing of what the blocks computed.
        for name, parameter in model.named_parameters():
            if "blocks." in name and name.endswith(("scale_shift_table", ".linear.bias")):
                nn.init.normal_(parameter)
        return model

    def batch(self, size: Size, device: str) -> Batch:
        raise NotImplementedError

    def output(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(**batch).sample

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return nn.functional.mse_loss(self.output(model, batch).float(), batch["hidden_states"].float())

    def tiny(self) -> "DiffusionModel":
        toy = {"num_attention_heads": 1, "num_layers": 2, "num_single_layers": 2, "ffn_dim": 256}
        return replace(self, config={name: toy.get(name, value) for name, value in self.config.items()})

    def tiny_size(self, size: Size) -> Size:
        return tuple(min(n, 4) for n in size)


class Flux(DiffusionModel):
    """A batch's size is (images, image tokens, prompt tokens)."""

    class_name = "FluxTransformer2DModel"

    def batch(self, size: Size, device: str) -> Batch:
        images, tokens, words = size
        with creating_on(device):
            return {
                "hidden_states": torch.randn(images, tokens, 64),
                "encoder_hidden_states": torch.randn(images, words, 4096),
                "pooled_projections": torch.randn(images, 768),
                "timestep": torch.full((images,), 0.5),
                "img_ids": torch.randint(64, (tokens, 3)).to(DTYPE),
                "txt_ids": torch.zeros(words, 3),
            }


class Wan(DiffusionModel):
    """A batch's size is the latent video's (frames, height, width), then the prompt's tokens. A patch is 2 x 2."""

    class_name = "WanTransformer3DModel"

    def batch(self, size: Size, device: str) -> Batch:
        *video, words = size
        with creating_on(device):
            return {
                "hidden_states": torch.randn(1, 16, *video),
                "timestep": torch.full((1,), 500),
                "encoder_hidden_states": torch.randn(1, words, 4096),
            }


def _decoder(
    *, width: int, ffn: int, heads: int, kv_heads: int, layers: int, vocabulary: int, head_size: int = 128
) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "num_hidden_layers": layers,
        "vocab_size": vocabulary,
        "head_dim": head_size,
    }


_TIED = {"tie_word_embeddings": True}
LLAMA_1B = LanguageModel(
    "llama", _decoder(width=2048, ffn=8192, heads=32, kv_heads=8, layers=16, vocabulary=128256, head_size=64) | _TIED
)
LLAMA_8B = LanguageModel("llama", _decoder(width=4096, ffn=14336, heads=32, kv_heads=8, layers=32, vocabulary=128256))
QWEN3_1_7B = LanguageModel(
    "qwen3", _decoder(width=2048, ffn=6144, heads=16, kv_heads=8, layers=28, vocabulary=151936) | _TIED
)
QWEN3_4B = LanguageModel(
    "qwen3", _decoder(width=2560, ffn=9728, heads=32, kv_heads=8, layers=36, vocabulary=151936) | _TIED
)
# The models below keep their widths and lose layers, so that their optimizer's state fits on one card.
MISTRAL_7B = LanguageModel(
    "mistral",
    _decoder(width=4096, ffn=14336, heads=32, kv_heads=8, layers=10, vocabulary=32768) | {"sliding_window": None},
)
PHI_4_MINI = LanguageModel(
    "phi3",
    _decoder(width=3072, ffn=8192, heads=24, kv_heads=8, layers=16, vocabulary=200064)
    | _TIED
    | {"pad_token_id": 0, "eos_token_id": 2},
)
GEMMA_3_4B = LanguageModel(
    "gemma3_text",
    _decoder(width=2560, ffn=10240, heads=8, kv_heads=4, layers=12, vocabulary=262208, head_size=256)
    | {"sliding_window": 1024, "sliding_window_pattern": 6},
)
QWEN3_30B_A3B = LanguageModel(
    "qwen3_moe",
    _decoder(width=2048, ffn=6144, heads=32, kv_heads=4, layers=2, vocabulary=1024)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
)
FLUX = Flux({"num_attention_heads": 24, "num_layers": 4, "num_single_layers": 8})
WAN_14B = Wan({"num_attention_heads": 40, "num_layers": 2, "ffn_dim": 13824})
