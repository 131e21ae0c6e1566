"""The names under which other libraries store scales, and how each becomes the factor of the stored values."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fp8pass.checkpoint.files import FileTensor
from fp8pass.kernels.launch import ceil_div

Names = dict[str, Callable[[Tensor], Tensor]]
# In spite of its name, `weight_scale_inv` multiplies.
WEIGHT: Names = {
    **dict.fromkeys(("weight_scale", "weight_scale_inv", "scale_weight"), torch.clone),
    "SCB": lambda amax: amax / 127,
}
# After the key of a stack of experts and an underscore: ModelOpt's name, then those of fbgemm, Qwen and gpt-oss.
STACK: Names = dict.fromkeys(("weight_scale", "scale", "scale_inv", "scales"), torch.clone)
INPUT: Names = dict.fromkeys(("input_scale", "activation_scale", "scale_input"), torch.clone)
FLUX_API_WEIGHT: Names = {"scale_reciprocal": torch.clone, "scale": torch.reciprocal}
FLUX_API_INPUT: Names = {f"input_{name}": convert for name, convert in FLUX_API_WEIGHT.items()}


class Scale(NamedTuple):
    """A scale in a file. It is not kept in memory, since a model's scales by group can take gigabytes in fp32."""

    stored: FileTensor
    shape: tuple[int, ...]
    convert: Callable[[Tensor], Tensor]

    def read(self, expert: int | None = None) -> Tensor:
        """Return the factors in fp32: with `expert`, only that expert's, unless all experts share one value."""
        raw = self.stored.read()
        raw = raw if expert is None or raw.numel() == 1 else raw[expert]
        return self.convert((raw.view(torch.float8_e8m0fnu) if raw.dtype == torch.uint8 else raw).float())


def take_scale(left: dict[str, FileTensor], start: str, names: Names, exponents: bool = False) -> Scale | None:
    """Remove from `left` the scale whose key is `start` and any of these names, and check it.

    One that goes by two names must say the same twice. With `exponents`, a byte b stands for 2 ** (b - 127).
    """
    stored = [(left.pop(start + name), convert) for name, convert in names.items() if start + name in left]
    found, first = [Scale(each, each.shape, convert) for each, convert in stored], None
    for scale in found:
        if not (scale.stored.dtype.is_floating_point or (exponents and scale.stored.dtype == torch.uint8)):
            raise ValueError(
                f"{scale.stored} is {scale.stored.dtype}, which is not read as a scale; check that config.json lies "
                "beside the weights, or load the 16-bit ones"
            )
        values = scale.read()
        if len(bad := values[~(values.isfinite() & (values >= 0))]):
            raise ValueError(f"{scale.stored} gives a scale of {bad[0].item()}; the checkpoint must be quantized again")
        if first is None:
            first = values
        elif values.shape != first.shape or not torch.allclose(values, first, rtol=0.02, atol=0):
            raise ValueError(f"{scale.stored} contradicts {found[0].stored.key!r}; remove the one that is stale")
    return found[0] if found else None


def untiled(scale: Scale, rows: int, columns: int) -> Scale:
    """Return scales in row order from cuBLAS's order: tiles of 128 by 4, in which rows 32 apart are neighbours."""
    down, across = ceil_div(rows, 128), ceil_div(columns, 4)
    if torch.Size(scale.shape).numel() != down * across * 512:
        raise ValueError(
            f"{scale.stored} has shape {scale.shape}, but {rows} by {columns} scales in tiles take "
            f"{(down * 128, across * 4)}; fetch the checkpoint again"
        )

    def convert(values: Tensor) -> Tensor:
        tiles = scale.convert(values).view(down, across, 32, 4, 4)
        return tiles.permute(0, 3, 2, 1, 4).reshape(down * 128, across * 4)[:rows, :columns]

    return Scale(scale.stored, (rows, columns), convert)
