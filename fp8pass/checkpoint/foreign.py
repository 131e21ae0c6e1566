"""Other libraries' files: each quantized weight is paired with its scales, under the recipe that runs it as it is."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from fp8pass.checkpoint import codes as unpacking
from fp8pass.checkpoint import four_bits, scales
from fp8pass.checkpoint.codes import FORMATS, Codes
from fp8pass.checkpoint.entries import Entry, recast, stack, transposed
from fp8pass.checkpoint.files import Checkpoint, FileTensor
from fp8pass.checkpoint.header_schemes import comfy_schemes, torchao_schemes
from fp8pass.checkpoint.scales import Scale, take_scale
from fp8pass.checkpoint.schemes import STATIC, WAY_OUT, Inputs, Scheme, config_schemes
from fp8pass.formats import BLOCK, E4M3, E5M2, INT4, INT8, PER_COLUMN, PER_ROW, PER_TENSOR, Cast, Matmul
from fp8pass.frozen.weights import FrozenWeight
from fp8pass.kernels import reference
from fp8pass.kernels.reference import Block, scale_shape
from fp8pass.recipes import FROZEN, Recipe

_NO_KERNEL = "no kernel multiplies these weights by inputs quantized as the file asks, so the inputs are not quantized"


def _block(scale: Scale, found: tuple[int, ...], matrix: tuple[int, int], declared: Block | None) -> Block:
    """Return the block that gives a matrix a scale of the shape `found`, if axes of length one are ignored."""
    blocks: list[Block] = [declared] if declared else [PER_TENSOR, PER_ROW, (BLOCK, BLOCK)]
    if not declared and found == (1, matrix[1]) != (1, 1):
        return PER_COLUMN
    for block in blocks:
        if [size for size in scale_shape(matrix, block) if size != 1] == [size for size in found if size != 1]:
            return block
    wanted = " or ".join(dict.fromkeys(str(scale_shape(matrix, block)) for block in blocks))
    raise ValueError(
        f"{scale.stored} has shape {scale.stored.shape}, but a weight of {matrix} takes a scale of {wanted}; "
        "check that config.json lies beside the weights and gives their block size"
    )


def _outline(step: Matmul) -> object:
    """Return the part of a matmul that a file can describe. How to round scales and sum is our choice."""
    return [replace(cast, exact_scale=True) for cast in step.casts], step.outlier_threshold, step.fixed_outliers


def _recipe(weight: Cast, inputs: Inputs, threshold: float | None) -> Recipe:
    """Rows are more accurate and quicker to quantize than tensors, so they are used unless the file says otherwise."""
    if not isinstance(inputs, Cast) and weight.block == PER_TENSOR:
        weight = replace(weight, block=PER_ROW)
    if isinstance(inputs, str):
        inputs = Cast(INT8 if weight.format.is_integer else E4M3, (1, weight.block[1]))
    kernel = Matmul(inputs, weight).kernel
    # With no kernel, rounding the input would gain nothing.
    step = Matmul(inputs if kernel else None, weight, kernel == "fp8", threshold if kernel == "int8" else None)
    return next((known for known in FROZEN.values() if _outline(known.forward) == _outline(step)), Recipe(step))


def _inputs(codes: Codes, start: str, scheme: Scheme, left: dict[str, FileTensor]) -> tuple[Inputs, Tensor | None]:
    """Return how a layer's input is cast, and its static scale. This takes the input's keys out of `left`."""
    flux_api, inputs = codes.stored.key.endswith("float8_data"), scheme.inputs
    left.pop(start + "input_scale_ub", None)  # fbgemm's cap on a dynamic scale: we never clip
    given = take_scale(left, start, scales.FLUX_API_INPUT if flux_api else scales.INPUT)
    zero = left.pop(start + "input_zero_point", None)
    if scheme.replaced_inputs:
        return inputs, None
    if zero and zero.read().float().any():
        raise ValueError(f"{zero} is not zero, though this layer's inputs are symmetric; mend the config")
    if given and math.prod(given.shape) not in (1, codes.shape[0] if len(codes.shape) == 3 else 1):
        raise ValueError(f"{given.stored} has shape {given.shape}, but an input scale is one value; {WAY_OUT}")
    if flux_api:  # it calibrates for e5m2 unless told otherwise, and e5m2 cannot saturate where e4m3 would not
        inputs = replace(STATIC, format=E5M2)
    elif given and inputs == "any" and codes.format.is_fp8:
        # ComfyUI casts a layer's input to the format of its weight, and writes 1 for one that was not calibrated.
        inputs = "dynamic" if bool((given.read() == 1).all()) else replace(STATIC, format=codes.format)
    elif given and inputs != STATIC and not (inputs is None and scheme.block is None):
        raise ValueError(f"{given.stored} would go unused, as this layer's inputs are not static; mend the config")
    elif not given and inputs == STATIC:
        raise ValueError(
            f"{codes.stored.file}: {start + 'input_scale'!r} is missing, though the config says static; mend it"
        )
    return inputs, given and given.read().max()


def _scales_columns(codes: Codes, scale: Scale, scheme: Scheme) -> bool:
    """Return whether a stack has a scale for each entry of its last axis, as (experts, inputs, outputs) has."""
    (_, rows, columns), found = codes.shape, scale.shape[1:]
    if columns == 1 or [size for size in found if size != 1] != [columns]:
        return False
    if scheme.block:
        return scheme.block == PER_COLUMN
    if rows == columns and len(found) == 1 and scale.stored.key.endswith("_weight_scale"):
        raise ValueError(f"{scale.stored} could scale the rows or the columns of its square matrices; {WAY_OUT}")
    return rows != columns or found == (1, columns)


def _convolution(codes: Codes, scale: Scale) -> Entry:
    shape = codes.shape
    if math.prod(scale.shape) not in (1, *shape[:1]):
        raise ValueError(f"{scale.stored} has shape {scale.shape}, which does not suit a weight of {shape}; {WAY_OUT}")

    def read() -> Tensor:
        return codes.read().float() * scale.read().reshape(-1, *[1] * (len(shape) - 1))

    return Entry(str(codes.stored), shape, torch.float32, read, remark="dequantized")


def _zero_points(
    codes: Codes, scale: Scale, start: str, scheme: Scheme, left: dict[str, FileTensor]
) -> unpacking.Zeros | None:
    """Return a weight's zero points, or None if it is symmetric. Any that are stored for such a one must be zero."""
    stored, order = left.pop(start + "weight_zero_point", None), left.pop(start + "weight_format", None)
    if order and order.read().float().any():
        raise ValueError(f"{order} is not zero; only row-major weights are read, or 16-bit ones")
    if stored is None and scheme.asymmetric:
        key = start + "weight_zero_point"
        raise ValueError(f"{codes.stored.file}: {key!r} is missing, though the config says asymmetric; mend it")
    if stored is None or (stored.dtype != torch.int32 and not stored.read().float().any()):
        return None
    if scheme.asymmetric is False or not codes.format.is_integer or len(codes.shape) != 2:
        if not stored.read().float().any():
            return None
        raise ValueError(f"{stored} is not zero; that is read only for a matrix of integers declared asymmetric")
    return unpacking.zero_points(stored, codes, scale.shape)


def _weight(codes: Codes, start: str, scheme: Scheme, left: dict[str, FileTensor]) -> Entry | None:
    """Take the scales whose keys begin with `start` out of `left`, and pair them with the codes. None without any."""
    names = scales.STACK if start.endswith("_") else scales.WEIGHT
    names = scales.FLUX_API_WEIGHT if codes.stored.key.endswith("float8_data") else names
    if not (scale := take_scale(left, start, names, scheme.exponents)):
        return None
    if 0 in codes.shape:
        raise ValueError(f"{codes.stored} has shape {codes.shape}, and so no values; fetch the checkpoint again")
    if scheme.tiled and len(codes.shape) == 2:
        scale = scales.untiled(scale, *scale_shape(codes.shape, (1, 32)))
    zeros, (inputs, input_scale) = _zero_points(codes, scale, start, scheme, left), _inputs(codes, start, scheme, left)
    if len(codes.shape) not in (2, 3):
        return _convolution(codes, scale)

    stacked, shared = len(codes.shape) == 3, math.prod(scale.shape) == 1
    if stacked and not shared and scale.shape[0] != codes.shape[0]:
        raise ValueError(f"{scale.stored} has shape {scale.shape}, but there are {codes.shape[0]} experts; {WAY_OUT}")
    turned, matrix = stacked and _scales_columns(codes, scale, scheme), (codes.shape[-2], codes.shape[-1])
    matrix = matrix[::-1] if turned else matrix
    block = PER_ROW if turned else _block(scale, () if shared else scale.shape[stacked:], matrix, scheme.block)
    cast = Cast(codes.format, block, levels="tight" if codes.format == INT4 else "symmetric")
    # Symmetric groups have bf16 scales, so any that need more bits are held as if they had zero points.
    if zeros or (cast.scale_dtype == torch.bfloat16 and bool((scale.read() != scale.read().bfloat16()).any())):
        cast = replace(cast, levels="zero_point")
    if (
        not stacked
        and codes.format.is_integer
        and block[0] == 1
        and block[1]
        and (groups := left.pop(start + "weight_g_idx", None))
    ):
        sizes = scale_shape(matrix, block)
        parts = (
            lambda: reference.unpack(codes.read(), matrix[1]),
            lambda: scale.read().reshape(sizes),
            lambda: zeros().reshape(sizes) if zeros else torch.zeros(sizes, device="cpu"),
        )
        entry = four_bits.grouped(codes.stored, cast, matrix, parts, groups)
        if entry.recipe is None or entry.recipe.forward.rhs.columns != "plain":
            return entry
    recipe = _recipe(cast, inputs, scheme.outlier_threshold if scale.stored.key.endswith("SCB") else None)
    as_stored = replace(recipe, forward=replace(recipe.forward, rhs=cast))

    def factors(expert: int | None) -> dict[str, Tensor]:
        values = scale.read(expert)
        return {"scale": values} | ({"offset": (-zeros() if zeros else 0) * values} if cast.has_offset else {})

    def part(expert: int | None) -> Entry:
        def read() -> FrozenWeight:
            tensors = {
                f: v.reshape(scale_shape(matrix, block)).to(cast.scale_dtype) for f, v in factors(expert).items()
            }
            tensors["data"] = codes.read(expert).t().contiguous() if turned else codes.read(expert)
            if recipe.forward.calibrated:
                tensors["input_scale"] = tensors["scale"].new_zeros(()) if input_scale is None else input_scale
            return recast(FrozenWeight(as_stored, matrix, tensors), recipe)

        return Entry(str(codes.stored), matrix, torch.float32, read, recipe, notes=notes)

    unquantized = inputs not in (None, "any") and recipe.forward.lhs is None and not stacked
    said = (codes.note, _NO_KERNEL if unquantized else scheme.replaced_inputs)
    notes = tuple(filter(None, said))
    if not stacked:
        return part(None)
    whole = stack([part(expert) for expert in range(codes.shape[0])], codes.shape[0])
    return transposed(whole) if turned else whole


def _has_no_scale(stored: FileTensor) -> ValueError:
    return ValueError(
        f"{stored} is {stored.dtype} and has no scale beside it, though this checkpoint is scaled. "
        f"Scales are known as {', '.join(scales.WEIGHT)}; fetch the checkpoint again, or rename them"
    )


def _stack_scheme(scheme: Scheme, name: str, tensors: dict[str, FileTensor]) -> Scheme:
    """fbgemm scales the last axis of both stacks. For `down_proj` it stores [E, N, 1], which reads as rows if square.

    Its `gate_up_proj_scale` of [E, 1, N] shows the layout even if there is no config.
    """
    sibling = tensors.get(f"{name}.gate_up_proj_scale")
    fbgemm = sibling and len(sibling.shape) == 3 and sibling.shape[1] == 1 < sibling.shape[2]
    return scheme._replace(block=PER_COLUMN) if scheme.block is None and (scheme.stacks_by_column or fbgemm) else scheme


def read(checkpoint: Checkpoint, prefix: str) -> dict[str, Entry]:
    """Return the tensors whose keys begin with `prefix`. FP8 ones that rightly have no scale stay plain."""
    schemes, tensors = torchao_schemes(checkpoint)
    schemes = schemes or comfy_schemes(checkpoint) or config_schemes(checkpoint)
    left = {key: stored for key, stored in tensors.items() if key.startswith(prefix)}
    entries, unscaled = four_bits.take_weights(left, schemes), []
    for key, stored in list(left.items()):
        name, dot, attribute = key.rpartition(".")
        linear = attribute in ("weight", "weight_packed", "float8_data")
        blocks = attribute.endswith("_blocks") and key.removesuffix("blocks") + "scales" in left
        narrow = stored.dtype in FORMATS or (stored.dtype == torch.uint8 and attribute == "weight")
        if key.endswith(("scaled_fp8", ".comfy_quant")):
            del left[key]
        if key not in left or not (narrow or blocks or attribute == "weight_packed"):
            continue
        target = name + dot + "weight" if linear else key.removesuffix("_blocks") if blocks else key
        start, scheme = name + dot if linear else target + "_", schemes(name if linear else key)
        codes: Codes | None
        if blocks:
            codes, scheme = unpacking.mxfp4_stack(stored), Scheme(None, (1, 32), exponents=True)
        elif attribute == "weight_packed":
            codes = unpacking.packed(stored, start, scheme, left)
        else:
            codes, scheme = unpacking.plain(stored, scheme), scheme if linear else _stack_scheme(scheme, name, tensors)
        if codes and (entry := _weight(codes, start, scheme, left)):
            del left[key]
            if (other := left.pop(target, None)) and attribute != "float8_data":  # flux-fp8-api has a placeholder
                raise ValueError(f"{stored} and {other.key!r} are the same weight; remove the one that is stale")
            # gpt-oss's blocks are (experts, outputs, inputs), and its module holds their transposes.
            entries[target] = transposed(entry) if blocks else entry
        elif attribute in ("weight_packed", "float8_data"):
            raise _has_no_scale(stored)
        elif stored.dtype.is_floating_point and len(stored.shape) in (2, 3):
            unscaled.append((stored, scheme.scaled))
    for stored, scaled in unscaled:
        if scaled or (scaled is None and entries):
            raise _has_no_scale(stored)
    return entries | {key: Entry.plain(stored) for key, stored in left.items()}
