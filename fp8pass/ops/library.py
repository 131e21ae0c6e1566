"""The kernels as torch ops: Triton on CUDA, the reference on the CPU.

They stay opaque through the partitioner, so data and scale are always saved or recomputed together.
"""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8pass._torch import inductor, untested_version, wrapper
from fp8pass._torch.tensors import outside_tracing
from fp8pass.formats import E4M3
from fp8pass.kernels import (
    cast_strided,
    column_sums,
    common_scale,
    quantize_blocks,
    quantize_rows,
    transpose_cast,
    wgrad_scales,
)
from fp8pass.kernels.codegen.program import Program, count_rows, decode
from fp8pass.kernels.matmul import packed
from fp8pass.recipes import Recipe
from fp8pass.report import warn

LIBRARY = torch.library.Library("fp8pass", "DEF")
_LAUNCHERS: dict[Any, Callable[..., Any]] = {}
_UNREGISTERED: list[Any] = []


@functools.cache
def source_hash() -> str:
    """torch's compile caches see an op's arguments but not its body, so this travels as an argument."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def encode_recipe(recipe: Recipe) -> str:
    return json.dumps({"recipe": recipe.to_dict(), "source": source_hash()}, separators=(",", ":"))


@functools.cache
def decode_recipe(text: str) -> Recipe:
    return Recipe.from_dict(json.loads(text)["recipe"])


def define(
    schema: str,
    reference: Callable[..., Any],
    launcher: Callable[..., Any],
    fake: Callable[..., Any],
    layout: torch.Tag = torch.Tag.flexible_layout,
) -> Any:
    name = LIBRARY.define(schema, tags=(layout, torch.Tag.pt2_compliant_tag))
    LIBRARY.impl(name, reference, "CPU")
    LIBRARY.impl(name, launcher, "CUDA")
    op = register_fake(name, fake)
    _LAUNCHERS[op] = launcher
    return op


def register_fake(name: str, fake: Callable[..., Any]) -> Any:
    """Finish an op that reaches Inductor, and return it. One that takes a dtype needs this to run in a package."""

    def traced(*args: Any, **kwargs: Any) -> Any:
        """Whatever compiles an op traces it first, even a saved graph that none of our functions has seen."""
        register_with_inductor()
        return fake(*args, **kwargs)

    torch.library.register_fake(f"fp8pass::{name}", traced, lib=LIBRARY)
    op = getattr(torch.ops.fp8pass, name).default
    _UNREGISTERED.append(op)
    return op


def launcher_of(op: Any) -> Callable[..., Any]:
    return _LAUNCHERS[op]


@functools.cache
def _first_use_of_inductor() -> None:
    inductor.add_to_cache_keys(source_hash())
    if note := untested_version():
        warn(note)


def register_with_inductor() -> None:
    """From now on compiled code launches the kernels of every op defined so far directly, with no Python dispatch."""
    while _UNREGISTERED:
        op = _UNREGISTERED.pop()
        with outside_tracing():  # this may be what imports Inductor
            wrapper.launch_from_wrapper(op, _LAUNCHERS.get(op), warn)
            _first_use_of_inductor()


def _decoding(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda program, *args: function(decode(program), *args)


def _fake_rows(program: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
    specs = quantize_rows.output_specs(program, program.rows(inputs))
    return [inputs[0].new_empty(shape, dtype=dtype) for shape, dtype in specs]


def _fake_transposed(like: Tensor, heights: Iterable[Any], width: int, dtype: torch.dtype) -> Tensor:
    return like.new_empty(
        (width, sum(map(transpose_cast.count_aligned_units, heights)) * transpose_cast.ALIGNMENT), dtype=dtype
    )


def _fake_fused_transpose(program: Program, inputs: Sequence[Tensor]) -> Tensor:
    (output,) = program.outputs
    return _fake_transposed(inputs[0], [program.rows(inputs)], program.width(output), output.dtype)


QUANTIZE_ROWS = define(
    "quantize_rows(Tensor[] parts, ScalarType dtype) -> Tensor[]",
    quantize_rows.quantize_rows_reference,
    quantize_rows.quantize_rows,
    lambda parts, dtype: _fake_rows(quantize_rows.quantize_program(parts, dtype), parts),
)
QUANTIZE_ROWS_EXACT = define(
    "quantize_rows_exact(Tensor[] parts, ScalarType dtype) -> Tensor[]",
    functools.partial(quantize_rows.quantize_rows_reference, exact=True),
    functools.partial(quantize_rows.quantize_rows, exact=True),
    lambda parts, dtype: _fake_rows(quantize_rows.quantize_program(parts, dtype), parts),
)
QUANTIZE_STRIPS = define(
    "quantize_strips(Tensor x, bool square) -> Tensor[]",
    quantize_blocks.quantize_strips_reference,
    quantize_blocks.quantize_strips,
    lambda x, square: [
        x.new_empty(x.shape, dtype=E4M3.dtype),
        x.new_empty(quantize_blocks.scale_shape(x, square), dtype=torch.float32),
    ],
)
CAST_STRIDED = define(
    "cast_strided(Tensor x, Tensor scale, ScalarType dtype) -> Tensor",
    cast_strided.cast_strided_reference,
    cast_strided.cast_strided,
    lambda x, scale, dtype: x.new_empty(x.shape, dtype=dtype),
)
TRANSPOSE_CAST = define(
    "transpose_cast(Tensor[] parts, Tensor[] factors, ScalarType dtype) -> Tensor",
    transpose_cast.transpose_cast_reference,
    transpose_cast.transpose_cast,
    lambda parts, factors, dtype: _fake_transposed(parts[0], map(count_rows, parts), int(parts[0].shape[-1]), dtype),
)
BALANCE = define(
    "balance(Tensor g_scale, Tensor x_scale) -> Tensor[]",
    wgrad_scales.balance_reference,
    wgrad_scales.balance,
    lambda g_scale, x_scale: [g_scale.new_empty(shape) for shape in wgrad_scales.balance_shapes(g_scale)],
)
COMMON_SCALE = define(
    "common_scale(Tensor[] scales, int length) -> Tensor[]",
    common_scale.common_scale_reference,
    common_scale.common_scale,
    lambda scales, length: [scales[0].new_empty(1), scales[0].new_empty((length, 1))],
)
# The quantizes and the cast again, with their producers folded in as an encoded Program.
FUSED_ROWS = define(
    "fused_rows(str program, Tensor[] inputs) -> Tensor[]",
    _decoding(quantize_rows.run_rows_reference),
    _decoding(quantize_rows.run_rows),
    _decoding(_fake_rows),
)
FUSED_TRANSPOSE = define(
    "fused_transpose(str program, Tensor[] inputs) -> Tensor",
    _decoding(transpose_cast.run_transposed_reference),
    _decoding(transpose_cast.run_transposed),
    _decoding(_fake_fused_transpose),
)
ADD_PARTIALS = define(
    "add_partials(Tensor[] partials, ScalarType dtype) -> Tensor[]",
    column_sums.add_partials_reference,
    column_sums.add_partials,
    lambda partials, dtype: [partial.new_empty(partial.shape[1], dtype=dtype) for partial in partials],
    torch.Tag.needs_contiguous_strides,
)


# These two take a packed.Weight first, spread over five arguments.
_WEIGHT = "Tensor data, Tensor scale, Tensor? offset, str format, int[] block"


class PackedMatmulArgs(NamedTuple):
    """The arguments of PACKED_MATMUL by name, for code that reads them from a graph."""

    data: Any
    scale: Any
    offset: Any
    format: str
    block: list[int]
    x: Any
    x_scale: Any
    bias: Any
    outliers: list[Any]
    dtype: torch.dtype
    tokens: int
    splits: int
    siblings: list[Any]


def _packed_matmul(function: Callable[..., Any]) -> Callable[..., Any]:
    """The op's last argument holds each sibling's data, scale, offset and bias in turn."""

    def spread(*args: Any) -> Any:
        weight, flat = packed.PackedWeight(*args[:5]), args[12]
        siblings = [
            (packed.PackedWeight._make([*flat[i : i + 3], *weight[3:]]), flat[i + 3]) for i in range(0, len(flat), 4)
        ]
        return function(weight, *args[5:12], *args[13:], siblings=siblings)

    return spread


def _dequantize(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: function(packed.PackedWeight(*args[:5]), *args[6:])


def _fake_packed_matmul(weight: packed.PackedWeight, x: Tensor, *args: Any, siblings: list[packed.Sibling]) -> Tensor:
    *_, dtype, _, splits = args
    outputs = weight.data.shape[0] + sum(other.data.shape[0] for other, _ in siblings)
    return x.new_empty((splits, x.shape[0], outputs), dtype=dtype)


def _fake_dequantize(weight: packed.PackedWeight, width: int, dtype: torch.dtype) -> Tensor:
    return weight.data.new_empty((weight.data.shape[0], width), dtype=dtype)


PACKED_MATMUL = define(
    f"packed_matmul({_WEIGHT}, Tensor x, Tensor? x_scale, Tensor? bias, Tensor[] outliers, ScalarType dtype, "
    "int tokens, int splits, Tensor?[] siblings) -> Tensor",
    _packed_matmul(packed.packed_matmul_reference),
    _packed_matmul(packed.packed_matmul),
    _packed_matmul(_fake_packed_matmul),
    torch.Tag.needs_contiguous_strides,
)
# `stage` keeps the backward's call apart from the forward's, whose result would otherwise be saved for it.
_DEQUANTIZE = f"({_WEIGHT}, str stage, SymInt width, ScalarType dtype) -> Tensor"
DEQUANTIZE = define(
    f"widen{_DEQUANTIZE}",
    _dequantize(packed.dequantize_reference),
    _dequantize(packed.dequantize),
    _dequantize(_fake_dequantize),
    torch.Tag.needs_contiguous_strides,
)
# The reference on any device. It is an op so that Inductor writes no FP8 cast for a card that has none.
LIBRARY.impl(
    LIBRARY.define(f"widen_slowly{_DEQUANTIZE}"), _dequantize(packed.dequantize_reference), "CompositeExplicitAutograd"
)
DEQUANTIZE_REFERENCE = register_fake("widen_slowly", _dequantize(_fake_dequantize))
# The partitioner may move any node that the forward does not need into the backward. So until it has run, the quantize
# of an activation and those of its inputs are one op, which exists only as a node.
LIBRARY.define("quantize_each(Tensor[] matrices, ScalarType[] dtypes) -> Tensor[]")
torch.library.register_fake(
    "fp8pass::quantize_each",
    lambda matrices, dtypes: [
        t for pair in zip(matrices, dtypes, strict=True) for t in QUANTIZE_ROWS([pair[0]], pair[1])
    ],
    lib=LIBRARY,
)
QUANTIZE_EACH = torch.ops.fp8pass.quantize_each.default
