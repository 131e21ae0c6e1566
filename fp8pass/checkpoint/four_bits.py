"""The four-bit files of AWQ, GPTQ and bitsandbytes, whose keys and packing are their own. Every value is kept."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fp8pass.checkpoint.codes import integers
from fp8pass.checkpoint.entries import Entry
from fp8pass.checkpoint.files import FileTensor, parse_json
from fp8pass.checkpoint.schemes import WAY_OUT, Scheme, Schemes, parsing, unsupported
from fp8pass.formats import INT4, Cast, Matmul
from fp8pass.frozen.weights import FrozenWeight
from fp8pass.kernels import reference
from fp8pass.recipes import Recipe

Read = Callable[[], Tensor]
_BNB_STATE = ".quant_state.bitsandbytes__"
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in its word each of eight outputs lies


def grouped(
    stored: FileTensor, cast: Cast, shape: tuple[int, int], parts: tuple[Read, Read, Read], groups: FileTensor | None
) -> Entry:
    """Return the weight `(codes - zeros) * scales`.

    Args:
        cast: Its format and block.
        parts: They read the signed codes in `shape`, and the fp32 scales and the zeros with a column for each group.
        groups: Each column's group. If those are not runs of columns, the columns are reordered so that they are.
    """
    (codes, scales, zeros), runs = parts, torch.arange(shape[1], device="cpu") // (cast.block[1] or shape[1])
    index = runs if groups is None or bool((groups.read() == -1).all()) else groups.read()
    if index.shape != runs.shape or index.is_floating_point() or index.min() < 0 or index.max() > runs[-1]:
        raise ValueError(f"{groups} does not give one of {int(runs[-1]) + 1} groups for each column; fetch it again")
    order = index.argsort(stable=True)
    if not bool((index[order] == runs).all()):
        remark = "dequantized: its groups are of uneven sizes; pass recipe= to requantize it"

        def values() -> Tensor:
            return (codes() - zeros()[:, index.long()]) * scales()[:, index.long()]

        return Entry(str(stored), shape, torch.float32, values, remark=remark)
    moved = not bool((index == runs).all())
    cast = Cast(cast.format, cast.block, levels="zero_point", columns="reordered" if moved else "plain")
    recipe = Recipe(Matmul(None, cast))

    def read() -> FrozenWeight:
        scale, data = scales().contiguous(), reference.pack(codes()[:, order] if moved else codes(), cast.format)
        tensors = {"data": data, "scale": scale, "offset": -zeros() * scale}
        return FrozenWeight(recipe, shape, tensors | ({"columns": order.int()} if moved else {}))

    return Entry(str(stored), shape, torch.float32, read, recipe)


def _take(
    left: dict[str, FileTensor], weight: FileTensor, key: str, shape: tuple[int, ...] | None = None
) -> FileTensor:
    if key not in left:
        raise ValueError(f"{weight} has no {key!r} beside it; fetch the checkpoint again")
    if shape is not None and left[key].shape != shape:
        raise ValueError(
            f"{left[key]} has shape {left[key].shape}, but {weight.key!r} needs {shape}; "
            "check that the config belongs to these weights"
        )
    return left.pop(key)


def _check_finite(stored: FileTensor, scales: Tensor) -> None:
    if not scales.isfinite().all():
        raise ValueError(f"{stored} gives a scale that is not finite; the checkpoint must be quantized again")


def _words(stored: FileTensor, start: str, scheme: Scheme, left: dict[str, FileTensor]) -> Entry:
    """Return a weight of AWQ or GPTQ. Both store its transpose in int32 words, packed along different axes."""
    format, block, awq = scheme.packed, scheme.block, scheme.words == "awq"
    if (
        not (scheme.words and format and block)
        or stored.dtype != torch.int32
        or len(stored.shape) != 2
        or 0 in stored.shape
    ):
        raise ValueError(
            f"{stored} is {stored.dtype} of shape {stored.shape}, and no config says how that is packed; check that "
            f"the checkpoint's config.json lies beside it, or {WAY_OUT}"
        )
    each, (down, across) = 8 if format == INT4 else 4, stored.shape
    outputs, inputs = (across * each, down) if awq else (across, down * each)
    count = reference.scale_shape((outputs, inputs), block)[1]
    scales = _take(left, stored, start + "scales", (count, outputs))
    zeros = _take(left, stored, start + "qzeros", (count, -(-outputs // each)))
    if zeros.dtype != torch.int32:
        raise ValueError(f"{zeros} is {zeros.dtype}, not packed integers; {WAY_OUT}")
    _check_finite(scales, scales.read().float())

    def by_output(words: Tensor) -> Tensor:
        values = integers(words, format, outputs)
        return (values.unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1) if awq else values).T.contiguous()

    # The first GPTQ format stores each zero less one. Its writers subtract from whole words, so a borrow can cross.
    ones = 0 if scheme.words != "gptq" else 0x11111111 if format == INT4 else 0x01010101
    parts = (
        lambda: by_output(stored.read()) if awq else integers(stored.read().T, format, inputs),
        lambda: scales.read().float().T,
        lambda: by_output(zeros.read() + ones).float(),
    )
    return grouped(stored, Cast(format, block), (outputs, inputs), parts, left.pop(start + "g_idx", None))


def _nf4(state: FileTensor, key: str, left: dict[str, FileTensor]) -> Entry:
    """Return a weight of bitsandbytes. Its blocks are runs of the flattened matrix, with the even index high."""
    fields = parse_json(state.read().view(torch.uint8).numpy().tobytes().decode(errors="replace"), str(state))
    stored, table = _take(left, state, key), _take(left, state, key + ".quant_map")
    with parsing(state):
        shape, size = tuple(fields["shape"]), fields["blocksize"]
        if fields["quant_type"] != "nf4" or table.read().tolist() != list(reference.NF4):
            raise unsupported(state, "quant_type", fields["quant_type"])
        if len(shape) != 2 or not all(type(length) is int and length > 0 for length in (*shape, size)):
            raise unsupported(state, "shape", [shape, size])
        count, nested = math.prod(shape), "nested_offset" in fields
        if math.prod(stored.shape) * stored.dtype.itemsize != -(-count // 2):
            raise ValueError(f"{stored} does not hold the {shape} values that {state.key!r} gives; fetch it again")
        absmax = _take(left, stored, key + ".absmax", (-(-count // size),))
        if nested:  # the scales are quantized too
            run, shift = int(fields["nested_blocksize"]), float(fields["nested_offset"])
            outer = _take(left, stored, key + ".nested_absmax", (-(-absmax.shape[0] // max(run, 1)),))
            levels = _take(left, stored, key + ".nested_quant_map", (256,))
        if absmax.dtype.is_floating_point == nested:
            raise ValueError(f"{absmax} is {absmax.dtype}, which contradicts {state.key!r}; fetch it again")
    group = math.gcd(shape[1], size)  # smaller than a block if blocks run on into the next row
    recipe = Recipe(Matmul(None, Cast(INT4, (1, group), levels="nf4")))

    def scales() -> Tensor:
        found = absmax.read()
        if nested:
            found = levels.read()[found.int()] * outer.read().repeat_interleave(run)[: len(found)] + shift
        return found.float().repeat_interleave(size // group)[: count // group].view(shape[0], -1)

    def read() -> FrozenWeight:
        data = stored.read().view(torch.uint8).reshape(1, -1)
        codes = reference.unpack((data >> 4) | (data << 4), count).view(shape)
        return FrozenWeight(recipe, (shape[0], shape[1]), {"data": reference.pack(codes, INT4), "scale": scales()})

    _check_finite(absmax, scales())
    return Entry(str(stored), shape, torch.float32, read, recipe)


def take_weights(left: dict[str, FileTensor], schemes: Schemes) -> dict[str, Entry]:
    """Take every such weight's tensors out of `left`, and return it under the key of the plain weight."""
    entries = {}
    for key in list(left):
        name, dot, attribute = key.rpartition(".")
        if attribute == "qweight":
            if name + dot + "weight" in left:
                raise ValueError(
                    f"{left[key]} and {name + dot}weight are the same weight; remove the one that is stale"
                )
            entries[name + dot + "weight"] = _words(left.pop(key), name + dot, schemes(name), left)
        elif _BNB_STATE in key:
            target = key.partition(_BNB_STATE)[0]
            entries[target] = _nf4(left.pop(key), target, left)
    return entries
