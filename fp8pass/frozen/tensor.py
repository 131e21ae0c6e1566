"""A frozen weight as a tensor: floating-point and of the weight's own shape, with the stored form inside it.

So code that walks parameters or state dicts finds `weight` where it was. Moving, casting, copying and pickling the
tensor keep the stored bits. Any other op reads its dequantized values.
"""

from __future__ import annotations

import copy
import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any, ClassVar, NoReturn, SupportsIndex

import torch
from torch import Tensor, nn

from fp8pass._torch import read_only
from fp8pass._torch.read_only import LazyView, ReadOnlyError, ReadOnlyTensor, aten
from fp8pass.formats import Cast, Matmul
from fp8pass.frozen.weights import FrozenWeight, Shape, freeze, layout
from fp8pass.ops.library import encode_recipe
from fp8pass.ops.linear.frozen import FROZEN_WEIGHT
from fp8pass.ptq.columns import from_stored, unchanged
from fp8pass.recipes import Recipe

READ_ONLY = (
    "this weight is frozen by fp8pass and cannot be trained or changed in place, as rescaling it or PEFT's merge "
    "would. Merge adapters with fp8pass.merge_(model), leave the layer out with exclude=, or call "
    "fp8pass.dequantize_(model) first"
)
_PARTS = ("codes", "scale", "offset", "columns")


@functools.cache
def _encoded(cast: Cast) -> str:
    return encode_recipe(Recipe(Matmul(None, cast)))


class FrozenTensor(ReadOnlyTensor):
    """`codes`, `scale`, `offset` and `columns` are a FrozenWeight's fields, with FP8 data as bytes. See `wrap`."""

    rules: ClassVar[dict[Any, Callable[..., Any]]] = {}
    refusal = READ_ONLY
    codes: Tensor
    scale: Tensor
    offset: Tensor | None
    columns: Tensor | None
    cast: Cast
    laid_out: Shape
    encoded_cast: str
    stored_layout: str  # the cast and the shape as one string, which compiled code compares quickly
    is_copy = False  # made by an op such as `clone`, rather than held by a model
    alias_of: FrozenTensor | None = None  # the tensor that this one was detached from, unless that is a parameter

    def __new__(cls, data: Tensor, requires_grad: bool = False, **attributes: Any) -> Any:
        """accelerate moves a parameter by calling its class on the moved tensor."""
        return nn.Parameter(data, requires_grad)

    @classmethod
    def wrap(cls, parts: Mapping[str, Tensor], cast: Cast, shape: Shape, dtype: torch.dtype) -> Any:
        """Return a tensor with these parts, which are named as its attributes. Other keys are ignored."""
        tensor = cls.blank(shape.sizes, dtype, parts["codes"].device)
        for name in _PARTS:
            setattr(tensor, name, parts.get(name))
        tensor.cast, tensor.laid_out, tensor.encoded_cast = cast, shape, _encoded(cast)
        tensor.stored_layout = describe_layout(cast, shape)
        return tensor

    @classmethod
    def of(cls, weight: FrozenWeight, shape: Shape, dtype: torch.dtype) -> FrozenTensor:
        """Return a tensor that shares the memory of `weight`, and computes in `dtype`."""
        cast, tensors = (
            weight.recipe.forward.rhs,
            {key: value.detach().contiguous() for key, value in weight.tensors.items()},
        )
        codes = tensors["data"].view(torch.uint8) if cast.format.is_fp8 else tensors["data"]
        return cls.wrap(tensors | {"codes": codes}, cast, shape, dtype)

    @property
    def named_parts(self) -> dict[str, Tensor]:
        return {name: part for name in _PARTS if (part := getattr(self, name)) is not None}

    @property
    def row_parts(self) -> dict[str, Tensor]:
        """The parts that are cut along with the weight's rows. Any range of rows needs the whole of `columns`."""
        return {name: part for name, part in self.named_parts.items() if name != "columns"}

    @property
    def parts(self) -> list[Tensor]:
        return list(self.named_parts.values())

    @property
    def fields(self) -> dict[str, Tensor]:
        """The parts by their names in a FrozenWeight, with FP8 data in its own dtype."""
        fields = self.named_parts
        return {"data": fields.pop("codes").view(self.cast.format.dtype)} | fields

    def map(self, function: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> Any:
        """Return a tensor like this one, from the results of a function on each part."""
        parts = {name: function(part) for name, part in self.named_parts.items()}
        return self.wrap(parts, self.cast, self.laid_out, dtype or self.dtype)

    def widened_to(self, cast: Cast) -> FrozenTensor:
        """Return the same values under a cast that only adds column factors. Under any other, return this tensor."""
        if cast.columns != "balanced" or self.cast != replace(cast, columns="plain"):
            return self
        ones = unchanged(cast.columns, self.laid_out.matrix[1], self.device)
        return self.wrap(self.named_parts | {"columns": ones}, cast, self.laid_out, self.dtype)

    def has_layout_of(self, other: object) -> bool:
        return type(other) is type(self) and other.stored_layout == self.stored_layout

    def narrowed(self, start: int, stop: int) -> FrozenTensor:
        """Return a range of the first axis, with scales for each row of its own. A lone matrix is not transposed."""
        (length, *rest), transposed = self.laid_out
        rows, group = self.cast.block
        first, last = (index * self.laid_out.matrix[0] // length for index in (start, stop))

        def by_row(name: str, part: Tensor) -> Tensor:
            if name == "codes" or rows == 1:
                return part[first:last]
            blocks = torch.arange(first, last, device=part.device) // (rows or self.laid_out.matrix[0])
            return torch.atleast_2d(part)[blocks]

        cast, shape = replace(self.cast, block=(1, group), scaling="dynamic"), Shape((stop - start, *rest), transposed)
        parts = {name: by_row(name, part) for name, part in self.row_parts.items()}
        return FrozenTensor.wrap(self.named_parts | parts, cast, shape, self.dtype)

    def compute(self) -> Tensor:
        return dequantized(self)

    def overwrite(self, op: Any, values: Tensor) -> None:
        """Only torch.distributed may write new values. Quantizing an adapter's merge would round most of it away."""
        if op.namespace != "c10d" and not read_only.is_called_under(read_only.DISTRIBUTED_COPIES):
            raise ReadOnlyError(self.refusal)
        if not torch.equal(values, self.compute()):  # its own values would be rounded a second time
            self.quantize_(values)

    def quantize_(self, values: Tensor, columns: Tensor | None = None) -> None:
        weight = freeze(self.laid_out.to_matrix(values), Recipe(Matmul(None, self.cast)), given_columns=columns)
        for mine, new in zip(self.parts, FrozenTensor.of(weight, self.laid_out, self.dtype).parts, strict=True):
            mine.copy_(new)

    @property
    def _is_free(self) -> bool:
        return self.is_copy and not isinstance(self, nn.Parameter)

    def thaw(self, values: Tensor | None = None) -> bool:
        """Become a plain tensor if this is a copy that no model holds, and return whether that happened."""
        if self._is_free:
            self._become(self.compute() if values is None else values)
            return True
        return False

    def _become(self, values: Tensor) -> None:
        """Turn into a plain tensor, along with the tensors that this one was detached from."""
        source = self.alias_of
        torch.utils.swap_tensors(self, values.detach())
        if isinstance(source, FrozenTensor):
            source._become(values)

    @property
    def is_traced(self) -> bool:
        return type(self.codes) is not Tensor

    def set_data(self, value: Any) -> None:
        if self.has_layout_of(value):
            read_only.take_dtype_and_device(self, value)
            vars(self).update(value.named_parts)
        elif self.thaw():
            self.data = value
        elif (value.dtype, value.device) != (self.dtype, self.device) or not torch.equal(value, self):
            raise ReadOnlyError(self.refusal)

    def requires_grad_(self, mode: bool = True, *, requires_grad: bool = True) -> Tensor:  # type: ignore[override]
        if not (mode and requires_grad):
            return self
        if isinstance(self, nn.Parameter) or type(self) is not FrozenTensor:
            raise ReadOnlyError(self.refusal)
        self._become(self.compute())  # as for nn.Parameter(weight.data), which leaves the model's weight frozen
        return self.requires_grad_()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
            return
        super().__setattr__(name, value)
        if name == "_is_param":  # nn.Parameter marks a detached tensor
            self.alias_of = None  # it would keep the old parts alive after the parameter has moved

    def is_floating_point(self) -> bool:
        """Dynamo can trace this, and not torch's own method, on a tensor that it treats as an ordinary object."""
        return True

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(part.nbytes for part in self.parts)

    def element_size(self) -> float:  # type: ignore[override]
        """Return the stored bytes for each value, scales included. Libraries report memory by it."""
        return self.nbytes / max(self.numel(), 1)

    def untyped_storage(self) -> torch.UntypedStorage:
        """Libraries count memory and find shared tensors by it. torch's tracers need the wrapper's own."""
        return super().untyped_storage() if read_only.caller().startswith("torch.") else self.codes.untyped_storage()

    def share_memory_(self) -> FrozenTensor:
        for part in self.parts:
            part.share_memory_()
        return self

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(self.named_parts), (self.cast, self.laid_out, self.dtype)

    @classmethod
    def __tensor_unflatten__(cls, parts: dict[str, Tensor], context: Any, shape: Any, strides: Any) -> FrozenTensor:
        return cls.wrap(parts, *context)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        twin = memo[id(self)] = self.map(lambda part: copy.deepcopy(part, memo))
        for name in vars(self).keys() - vars(twin).keys() - {"alias_of"}:  # such as the mark of a Parameter
            setattr(twin, name, vars(self)[name])
        return twin

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return rebuild, (self.parts, self.stored_layout, self.dtype, isinstance(self, nn.Parameter))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.cast.format}, {self.compute()!r})"


def dequantized(weight: FrozenTensor) -> Tensor:
    """Return a frozen tensor's values. It is a function because Dynamo cannot trace the tensor's methods."""
    stored, kind = (weight.codes, weight.scale, weight.offset, weight.laid_out.matrix[1]), weight.cast.columns
    if kind in ("plain", "balanced"):
        matrix = FROZEN_WEIGHT(*stored, weight.dtype, weight.encoded_cast, weight.columns)
    else:
        matrix = from_stored(FROZEN_WEIGHT(*stored, torch.float32, weight.encoded_cast), kind, weight.columns)
    return weight.laid_out.from_matrix(matrix.to(weight.dtype))


@functools.cache
def describe_layout(cast: Cast, shape: Shape) -> str:
    return json.dumps({"cast": asdict(cast), **shape._asdict()})


def parse_layout(description: str) -> tuple[Cast, Shape]:
    fields = json.loads(description)
    return Cast.from_dict(fields["cast"]), Shape(tuple(fields["sizes"]), fields["transposed"])


def refuse_layout(weight: FrozenTensor, expected: str) -> NoReturn:
    """Raise the error for a module that holds a weight which was frozen for another recipe or shape."""
    found, wanted = (
        f"{cast.format} of shape {shape.sizes}{', transposed,' * shape.transposed} in {cast.blocks_in_words}"
        for cast, shape in map(parse_layout, (weight.stored_layout, expected))
    )
    raise RuntimeError(
        f"this frozen layer's weight must be {wanted}, but it was given {found}; freeze both models with the same "
        "recipe, or pass the weight's values, which are weight.contiguous()"
    )


def rebuild(parts: list[Tensor], description: str, dtype: torch.dtype, is_parameter: bool) -> Tensor:
    """Pickles name this function. Its arguments are ones that `torch.load` accepts with `weights_only=True`."""
    cast, shape = parse_layout(description)
    recipe = Recipe(Matmul(None, cast))
    tensors = dict(zip(layout(shape.matrix, recipe), [parts[0].view(cast.format.dtype), *parts[1:]], strict=True))
    tensor = FrozenTensor.of(FrozenWeight(recipe, shape.matrix, tensors), shape, dtype)
    return nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor


torch.serialization.add_safe_globals([rebuild])


def rule(*ops: Any, of: type[FrozenTensor] = FrozenTensor) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        of.rules.update(dict.fromkeys(ops, function))
        return function

    return register


@rule(aten.detach.default, aten.alias.default)
def _alias(tensor: FrozenTensor) -> Tensor:
    alias = tensor.map(lambda part: part)
    if not isinstance(tensor, nn.Parameter):
        alias.is_copy, alias.alias_of = tensor._is_free, tensor
    return alias


@rule(aten.view.default, aten.as_strided.default)
def _view_as_itself(tensor: FrozenTensor, *geometry: Any) -> Any:
    same = all(got == own for got, own in zip(geometry, (list(tensor.shape), list(tensor.stride()), 0), strict=False))
    return _alias(tensor) if same else NotImplemented


def _copying(op: Any) -> Callable[..., Any]:
    def copy_parts(tensor: FrozenTensor, *args: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
        if not (dtype or tensor.dtype).is_floating_point:
            return NotImplemented
        options.pop("memory_format", None)
        copied = tensor.map(lambda part: op(part, *args, **options), dtype)
        copied.is_copy = True
        if op == aten.empty_like.default and copied.columns is not None:  # a shard rounds new values with its own
            copied.columns = unchanged(copied.cast.columns, len(copied.columns), copied.device)
        return copied

    return copy_parts


for _op in (aten.clone.default, aten.empty_like.default, read_only.TO_COPY, read_only.PIN_MEMORY):
    rule(_op)(_copying(_op))


@rule(aten.is_pinned.default)
def _is_pinned(tensor: FrozenTensor, *args: Any) -> bool:
    return all(part.is_pinned() for part in tensor.parts)


@rule(aten.record_stream.default)
def _record_stream(tensor: FrozenTensor, stream: torch.Stream) -> None:
    for part in tensor.parts:
        part.record_stream(stream)


@rule(aten.copy_.default)
def _copy_bits(tensor: FrozenTensor, source: Any, non_blocking: bool = False) -> Any:
    source = source.widened_to(tensor.cast) if isinstance(source, FrozenTensor) else source
    if not tensor.has_layout_of(source):
        return NotImplemented
    for mine, theirs in zip(tensor.parts, source.parts, strict=True):
        mine.copy_(theirs, non_blocking)
    return tensor


@rule(aten.select.int)
def _one_expert(stack: FrozenTensor, dim: int, index: int) -> Any:
    """Return a view that dequantizes only its own expert, so that a loop over experts reads the stack once."""
    if stack.dim() != 3 or dim != 0 or stack.is_traced:
        return NotImplemented
    like, start = read_only.on_meta(stack)[index], index % len(stack)
    return LazyView.of(stack, like, lambda: stack.narrowed(start, start + 1).compute()[0])


@rule(aten.unbind.int)
def _each_expert(stack: FrozenTensor, dim: int = 0) -> Any:
    experts = [_one_expert(stack, dim, index) for index in range(len(stack))]
    return NotImplemented if experts[0] is NotImplemented else experts
