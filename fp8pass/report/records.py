"""The values that a Report holds."""

from __future__ import annotations

from dataclasses import dataclass, field

from fp8pass.recipes import AttentionRecipe, Recipe


@dataclass(frozen=True)
class Decision:
    """Records whether one layer was converted in one compiled graph, and if not, why."""

    name: str
    converted: bool
    reason: str = ""
    recipe: Recipe | None = None  # None unless the layer was selected
    shape: str = ""
    training: bool = False
    min_tokens: int | None = None  # FP8 is used from this many tokens on; None for never
    predicted_speedup: float | None = None
    frozen: bool = False  # its weight is stored in the recipe's format
    with_loss: bool = False  # a head that runs with its cross-entropy: exact logits, FP8 gradients
    is_attention: bool = False  # a call of scaled_dot_product_attention, which has no `recipe`
    attention: AttentionRecipe | None = None  # None unless it is such a call and was selected

    @property
    def precision(self) -> str:
        if self.converted and self.is_attention:
            return "FP8 attention"
        if not self.converted or self.recipe is None:
            return "unchanged"
        if self.with_loss:
            return "FP8 gradients"
        return f"{self.recipe.name} (simulated)" if self.recipe.simulated else self.recipe.name


@dataclass(frozen=True)
class Finding:
    """What `explain` learnt of one layer. Errors are those of quantizing it alone, whether or not it is converted."""

    output_snr: float | None = None  # in dB: 20 is an error of 10%, and 40 one of 1%
    input_grad_snr: float | None = None
    weight_grad_snr: float | None = None
    # Shares of the values of each operand that is quantized: "input", "weight" and "gradient".
    underflow: dict[str, float] = field(default_factory=dict)
    saturation: dict[str, float] = field(default_factory=dict)
    error_share: float | None = None  # of the squared error at the model's output, were every measured layer converted
    speedup: float | None = None
    fusions: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Totals:
    """What `explain` learnt of the whole model. "Before" is compiled bf16."""

    output_error: float | None = None  # relative, with the converted layers quantized
    output_error_always: float | None = None  # the same, with the layers that the cost model declines too
    gpu: str | None = None
    seconds_before: float | None = None
    seconds_after: float | None = None
    saved_bytes_before: int | None = None  # kept for the backward, besides parameters
    saved_bytes_after: int | None = None

    @property
    def speedup(self) -> float | None:
        return self.seconds_before / self.seconds_after if self.seconds_before and self.seconds_after else None
