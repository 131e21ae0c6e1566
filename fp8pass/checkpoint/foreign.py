"""Other libraries' files: each quantized weight is paired with its scales, under the recipe that runs it as it is."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from fp8pass.checkpoint.entries import Entry, recast, stack
from fp8pass.checkpoint.files import Checkpoint, Stored
from fp8pass.checkpoint.schemes import STATIC, WAY_OUT, Scheme, find_schemes
from fp8pass.formats import BLOCK, E4M3, E5M2, INT8, PER_COLUMN, PER_ROW, PER_TENSOR, Cast, Matmul
from fp8pass.frozen.weights import FrozenWeight
from fp8pass.kernels.reference import Block, scale_shape
from fp8pass.recipes import FROZEN, Recipe

_FORMATS = {format.dtype: format for format in (E4M3, E5M2, INT8)}
# Each name of a scale, and how it becomes the factor of the stored values. In spite of its name, `_inv` is one.
_Names = dict[str, Callable[[Tensor], Tensor]]
_SCALES: _Names = {
    **dict.fromkeys(("weight_scale", "weight_scale_inv", "scale_weight"), torch.clone),
    "SCB": lambda amax: amax / 127,
}
_INPUT_SCALES: _Names = dict.fromkeys(("input_scale", "activation_scale", "scale_input"), torch.clone)
_FLUX_API_SCALES: _Names = {"scale_reciprocal": torch.clone, "scale": torch.reciprocal}
_FLUX_API_INPUT_SCALES: _Names = {f"input_{name}": convert for name, convert in _FLUX_API_SCALES.items()}
_MUST_BE_ZERO = ("weight_zero_point", "input_zero_point", "weight_format")


def _take(left: dict[str, Stored], start: str, names: _Names) -> tuple[Stored, Tensor] | None:
    """A scale that goes by any of these names, checked. One that goes by two must say the same twice."""
    found = [(left.pop(start + name), convert) for name, convert in names.items() if start + name in left]
    scales = [convert(stored.read().float()) for stored, convert in found]
    for (stored, _), scale in zip(found, scales, strict=True):
        if not stored.dtype.is_floating_point:
            raise ValueError(f"{stored} is {stored.dtype}, which is not read as a scale; load the 16-bit weights")
        if len(bad := scale[~(scale.isfinite() & (scale >= 0))]):
            raise ValueError(f"{stored} gives a scale of {bad[0].item()}; the checkpoint must be quantized again")
        if scale.shape != scales[0].shape or not torch.allclose(scale, scales[0], rtol=0.02, atol=0):
            raise ValueError(f"{stored} contradicts {found[0][0].key!r}; remove the one that is stale")
    return (found[0][0], scales[0]) if found else None


def _block(stored: Stored, found: tuple[int, ...], matrix: tuple[int, ...], declared: Block | None) -> Block:
    """Which block gives a matrix a scale of this shape, axes of one aside."""
    blocks: list[Block] = [declared] if declared else [PER_TENSOR, PER_ROW, (BLOCK, BLOCK)]
    if not declared and found == (1, matrix[1]) != (1, 1):  # Llama 4's experts are stored transposed
        return PER_COLUMN
    for block in blocks:
        if [size for size in scale_shape(matrix, block) if size != 1] == [size for size in found if size != 1]:
            return block
    wanted = " or ".join(dict.fromkeys(str(scale_shape(matrix, block)) for block in blocks))
    raise ValueError(
        f"{stored} has shape {stored.shape}, but a weight of {matrix} takes a scale of {wanted}; "
        "check that config.json lies beside the weights and gives their block size"
    )


def _outline(step: Matmul) -> object:
    """All that a file says. How scales are rounded and products summed is our choice."""
    return [replace(cast, exact_scale=True) for cast in step.casts], step.outlier_threshold, step.fixed_outliers


def _recipe(weight: Cast, inputs: Cast | str | None, threshold: float | None) -> Recipe:
    """Rows are more accurate and quicker to quantize than tensors, so they are used unless the file says otherwise."""
    if not isinstance(inputs, Cast) and weight.block == PER_TENSOR:
        weight = replace(weight, block=PER_ROW)
    if isinstance(inputs, str):
        inputs = Cast(INT8 if weight.format == INT8 else E4M3, (1, weight.block[1]))
    kernel = Matmul(inputs, weight).kernel
    # With no kernel, rounding the input would gain nothing.
    step = Matmul(inputs if kernel else None, weight, kernel == "fp8", threshold if kernel == "int8" else None)
    return next((known for known in FROZEN.values() if _outline(known.forward) == _outline(step)), Recipe(step))


def _weight(data: Stored, start: str, scheme: Scheme, left: dict[str, Stored]) -> Entry | None:
    """Takes the scales whose keys begin with `start` out of `left`. None if there are none."""
    format, flux_api = _FORMATS.get(data.dtype) or scheme.format, data.key.endswith("float8_data")
    names = _FLUX_API_SCALES if flux_api else _SCALES
    if start.endswith("_"):  # a stack of experts
        names = {name.removeprefix("weight_"): convert for name, convert in names.items()}
    if format is None or not (found := _take(left, start, names)):
        return None
    (stored, scale), shape = found, data.shape
    for name in _MUST_BE_ZERO:
        if (other := left.pop(start + name, None)) and other.read().float().any():
            raise ValueError(f"{other} is not zero; only symmetric, row-major weights are read, or 16-bit ones")
    left.pop(start + "input_scale_ub", None)  # fbgemm's cap on a dynamic scale: we never clip

    inputs, given = scheme.inputs, _take(left, start, _FLUX_API_INPUT_SCALES if flux_api else _INPUT_SCALES)
    if flux_api:  # it calibrates for e5m2 unless told otherwise, and e5m2 cannot saturate where e4m3 would not
        inputs = replace(STATIC, format=E5M2)
    elif given and inputs == "any" and format != INT8:  # ComfyUI writes 1 for a layer that was not calibrated
        inputs = "dynamic" if bool((given[1] == 1).all()) else STATIC
    elif given and inputs != STATIC and not (inputs is None and scheme.block is None):
        raise ValueError(f"{given[0]} would go unused, as this layer's inputs are not static; mend the config")
    elif not given and inputs == STATIC:
        raise ValueError(f"{data.file}: {start + 'input_scale'!r} is missing, though the config says static; mend it")
    if given and given[1].numel() not in (1, shape[0] if len(shape) == 3 else 1):
        raise ValueError(f"{given[0]} has shape {given[0].shape}, but an input scale is one value; {WAY_OUT}")

    def values() -> Tensor:
        return data.read().view(format.dtype)  # ComfyUI may store FP8 as bytes

    if len(shape) not in (2, 3):  # a convolution, say
        if scale.numel() not in (1, *shape[:1]):
            raise ValueError(f"{stored} has shape {stored.shape}, which does not suit a weight of {shape}; {WAY_OUT}")
        factor = scale.reshape(-1, *[1] * (len(shape) - 1))
        return Entry(str(data), shape, torch.float32, lambda: values().float() * factor, remark="dequantized")

    count, matrix = math.prod(shape[:-2]), (shape[-2], shape[-1])
    if len(shape) == 2 or scale.numel() == 1:
        scale = scale.expand(count, *scale.shape)
    if len(scale) != count:
        raise ValueError(f"{stored} has shape {stored.shape}, but there are {count} experts; {WAY_OUT}")
    cast = Cast(format, _block(stored, tuple(scale.shape[1:]), matrix, scheme.block))
    recipe = _recipe(cast, inputs, scheme.outlier_threshold if stored.key.endswith("SCB") else None)
    as_stored = replace(recipe, forward=replace(recipe.forward, rhs=cast))

    def expert(index: int) -> Entry:
        def read() -> FrozenWeight:
            tensors = {"data": values().view(count, *matrix)[index]}
            tensors["scale"] = scale[index].reshape(scale_shape(matrix, cast.block))
            if recipe.forward.calibrated:
                tensors["input_scale"] = given[1].max() if given else scale.new_zeros(())
            return recast(FrozenWeight(as_stored, matrix, tensors), recipe)

        return Entry(str(data), matrix, torch.float32, read, recipe)

    return expert(0) if len(shape) == 2 else stack([expert(index) for index in range(count)], count)


def read(checkpoint: Checkpoint, prefix: str) -> dict[str, Entry]:
    """The tensors whose keys begin with `prefix`. FP8 ones that rightly have no scale stay plain."""
    schemes = find_schemes(checkpoint)
    left = {key: stored for key, stored in checkpoint.tensors.items() if key.startswith(prefix)}
    entries, unscaled = {}, []
    for key, stored in list(left.items()):
        name, dot, attribute = key.rpartition(".")
        if key.endswith(("scaled_fp8", ".comfy_quant")):
            del left[key]
        elif key in left and (stored.dtype in _FORMATS or (stored.dtype == torch.uint8 and attribute == "weight")):
            linear = attribute in ("weight", "float8_data")
            scheme = schemes(name if linear else key)
            if entry := _weight(stored, name + dot if linear else key + "_", scheme, left):
                del left[key]
                key = name + dot + "weight" if linear else key
                left.pop(key, None)  # flux-fp8-api's placeholder
                entries[key] = entry
            elif stored.dtype.is_floating_point and len(stored.shape) in (2, 3):
                unscaled.append((stored, attribute == "float8_data" or scheme.scaled))
    for stored, scaled in unscaled:
        if scaled or (scaled is None and entries):
            raise ValueError(
                f"{stored} is {stored.dtype} and has no scale beside it, though this checkpoint is scaled. "
                f"Scales are known as {', '.join(_SCALES)}; fetch the checkpoint again, or rename them"
            )
    return entries | {key: Entry.plain(stored) for key, stored in left.items()}
