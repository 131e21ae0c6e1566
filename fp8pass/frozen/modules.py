"""What a module becomes when its weights are frozen. It keeps its identity, its hooks and its class as a base.

The stored tensors are ordinary parameters, so whatever moves or offloads a module moves them. They have integer
dtypes, so whatever casts a model leaves their bits alone.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8pass._torch.modules import Adapting, Computed, put_first
from fp8pass.conversion import result_dtype
from fp8pass.frozen import observing
from fp8pass.frozen.weights import FrozenWeight, freeze, layout
from fp8pass.kernels.codegen.program import is_fp8
from fp8pass.ops.library import encode_recipe, register_with_inductor
from fp8pass.ops.linear_frozen import FROZEN_LINEAR, FROZEN_WEIGHT
from fp8pass.recipes import Recipe

_BITS = {1: torch.uint8, 2: torch.uint8, 4: torch.int32}  # by a float's size; DDP cannot broadcast int16
_CALIBRATION = ("input_scale", "input_amax")
_READ_ONLY = (
    "this weight is frozen by fp8pass and cannot be changed in place, as merging an adapter or rescaling would. "
    "Keep adapters unmerged, leave the layer out with exclude=, or call fp8pass.dequantize_(model) first"
)


class Shape(NamedTuple):
    """How a module lays a weight out. A stack of experts is frozen as one matrix, expert after expert."""

    sizes: tuple[int, ...]
    transposed: bool = False  # (inputs, outputs), as in GPT-2's Conv1D and each of Llama 4's experts

    @property
    def matrix(self) -> tuple[int, int]:
        *stack, rows, columns = self.sizes
        return (math.prod(stack) * columns, rows) if self.transposed else (math.prod(stack) * rows, columns)

    def to_matrix(self, weight: Tensor) -> Tensor:
        return (weight.mT if self.transposed else weight).flatten(0, -2)

    def from_matrix(self, matrix: Tensor) -> Tensor:
        *stack, rows, columns = self.sizes
        return matrix.view(*stack, columns, rows).mT.contiguous() if self.transposed else matrix.view(self.sizes)


class Slot(NamedTuple):
    recipe: Recipe
    encoded_recipe: str
    shape: Shape
    names: dict[str, str]  # of the module's attributes, by the field of a FrozenWeight
    was_trainable: bool


class Frozen(Adapting):
    """A module with frozen weights. Reading one by its old name gives its values in `compute_dtype`."""

    frozen_slots: dict[str, Slot]

    def frozen_weight(self, attribute: str = "weight") -> FrozenWeight:
        """It shares the module's memory."""
        slot = self.frozen_slots[attribute]
        specs = layout(slot.shape.matrix, slot.recipe)
        tensors = {field: getattr(self, name).detach().view(specs[field].dtype) for field, name in slot.names.items()}
        return FrozenWeight(slot.recipe, slot.shape.matrix, tensors)

    def stored(self, attribute: str) -> tuple[Tensor, Tensor, Tensor | None]:
        """Data, scale and offset, as the ops take them."""
        names = self.frozen_slots[attribute].names
        offset = getattr(self, names["offset"]) if "offset" in names else None
        return getattr(self, names["data"]), getattr(self, names["scale"]), offset

    def _dequantized(self, attribute: str) -> Tensor:
        slot = self.frozen_slots[attribute]
        matrix = FROZEN_WEIGHT(*self.stored(attribute), slot.shape.matrix[1], self.compute_dtype, slot.encoded_recipe)
        return slot.shape.from_matrix(matrix)

    def _read(self, attribute: str) -> Tensor:
        if torch.compiler.is_compiling():
            return self._dequantized(attribute)
        sizes, device = self.frozen_slots[attribute].shape.sizes, self.stored(attribute)[0].device
        return Computed(sizes, self.compute_dtype, device, functools.partial(self._dequantized, attribute), _READ_ONLY)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("frozen_slots", ()):
            raise RuntimeError(_READ_ONLY)
        super().__setattr__(name, value)

    def adapt_state(self, state: dict[str, Any], prefix: str, errors: list[str]) -> None:
        for attribute, slot in self.frozen_slots.items():
            key, weight = prefix + attribute, state.pop(prefix + attribute, None)
            if weight is None:
                continue
            current = {field: getattr(self, name) for field, name in slot.names.items()}
            replacements = dict(current)  # the calibration stays, and so does all the rest after an error
            if tuple(weight.shape) != slot.shape.sizes:
                errors.append(f"{key} has shape {tuple(weight.shape)}, but the frozen layer's is {slot.shape.sizes}")
            elif not weight.is_floating_point() or (is_fp8(weight.dtype) and slot.recipe.forward.rhs.scaling != "unit"):
                errors.append(f"{key} is {weight.dtype}, so it is quantized already; read its file with fp8pass.load_")
            else:
                device = weight.device if current["data"].is_meta else current["data"].device
                for field, value in freeze(slot.shape.to_matrix(weight), slot.recipe, device).tensors.items():
                    if field not in _CALIBRATION or self.calibrating:
                        replacements[field] = _as_bits(value)
            state |= {prefix + slot.names[field]: value for field, value in replacements.items()}

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (original_class(self), tuple(self.frozen_slots)), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        slots = self.frozen_slots.items()  # an encoded recipe holds a hash of the fp8pass that pickled it
        self.frozen_slots = {key: slot._replace(encoded_recipe=encode_recipe(slot.recipe)) for key, slot in slots}
        register_with_inductor()


class FrozenLinear(Frozen):
    """A frozen nn.Linear or Conv1D. It also quantizes its input, if its recipe says so."""

    calibrating: bool
    calls_left: float
    frozen_call: tuple[Any, ...]

    @property
    def recipe(self) -> Recipe:
        return self.frozen_slots["weight"].recipe

    @property
    def calibration(self) -> Tensor | None:
        name = self.frozen_call[-1]
        return None if name is None else getattr(self, name)

    def prepare_calls(self) -> None:
        """Flattens what `forward` needs of the slot. Compiled code checks one tuple far sooner than a tree of them."""
        slot = self.frozen_slots["weight"]
        names = [slot.names.get(field) for field in ("data", "scale", "offset")]
        calibration = slot.names.get("input_scale", slot.names.get("input_amax"))
        self.frozen_call = (slot.shape.matrix[1], slot.encoded_recipe, *names, calibration)
        self.observer_key = observing.register(self)

    def resume(self, calibration: Tensor | None) -> None:
        """Calibrate over the next calls, unless this is the result of calibration."""
        self.calibrating = calibration is not None and (calibration.is_meta or not bool(calibration.any()))
        self.calls_left = self.recipe.calibration_calls if self.calibrating else 0

    def forward(self, input: Tensor) -> Tensor:
        width, recipe, *names = self.frozen_call
        data, scale, offset, calibration = [None if name is None else getattr(self, name) for name in names]
        assert data is not None
        if not input.is_floating_point() or input.shape[-1] != width or input.device != data.device:
            raise RuntimeError(
                f"this frozen layer takes {width} floating-point features on {data.device}, "
                f"but got {input.dtype} of shape {tuple(input.shape)} on {input.device}"
            )
        if self.calibrating:
            per_column = "input_amax" in self.frozen_slots["weight"].names
            calibration = observing.OBSERVE(input.detach(), self.observer_key, per_column)
        return FROZEN_LINEAR(input, data, scale, offset, self.bias, calibration, result_dtype(input), recipe)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe.name}".removeprefix(", ")

    def adapt_state(self, state: dict[str, Any], prefix: str, errors: list[str]) -> None:
        super().adapt_state(state, prefix, errors)
        for field, name in self.frozen_slots["weight"].names.items():
            if field in _CALIBRATION and prefix + name in state:
                self.resume(state[prefix + name])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.prepare_calls()


def _as_bits(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(_BITS[tensor.dtype.itemsize] if tensor.is_floating_point() else tensor.dtype)


def original_class(module: nn.Module) -> type:
    return type(module).__bases__[1] if isinstance(module, Frozen) else type(module)


@functools.cache
def _frozen_class(original: type, attributes: tuple[str, ...]) -> type:
    def reader(attribute: str) -> property:
        return property(lambda self: self._read(attribute))

    base = FrozenLinear if attributes == ("weight",) else Frozen
    return type(f"Frozen{original.__name__}", (base, original), {name: reader(name) for name in attributes})


def _blank(original: type, attributes: tuple[str, ...]) -> Any:
    return object.__new__(_frozen_class(original, attributes))


def _take_out(module: Any, attribute: str) -> bool:
    """Remove a weight, plain or frozen, and tell whether it was trainable. `_set_class` must follow."""
    if attribute not in vars(module).get("frozen_slots", ()):
        trainable = getattr(module, attribute).requires_grad
        delattr(module, attribute)
        return trainable
    slot = module.frozen_slots.pop(attribute)
    for name in slot.names.values():
        delattr(module, name)
    return slot.was_trainable


def _set_class(module: Any) -> None:
    original = original_class(module)
    module.__class__ = _frozen_class(original, tuple(module.frozen_slots)) if module.frozen_slots else original


@torch.inference_mode(False)
def install(module: Any, attribute: str, shape: Shape, weight: FrozenWeight, dtype: torch.dtype) -> None:
    """Put a frozen weight in place of a module's plain or frozen one. `dtype` is what the model computes in.

    The caller must then call `freezing.finish_conversion`.
    """
    assert weight.shape == shape.matrix
    names = {field: f"{attribute}_{field}_bits" for field in weight.tensors}
    names["data"] = f"{attribute}_{weight.recipe.forward.rhs.format}"  # so that no other format's state dict loads
    slot = Slot(weight.recipe, encode_recipe(weight.recipe), shape, names, _take_out(module, attribute))
    for field, value in weight.tensors.items():
        bits = _as_bits(value.clone() if value.is_inference() else value)
        if field in _CALIBRATION:  # not a parameter, since offloading would drop what a forward wrote to it
            module.register_buffer(names[field], bits)
        else:
            module.register_parameter(names[field], nn.Parameter(bits, requires_grad=False))
    module.frozen_slots = {**vars(module).get("frozen_slots", {}), attribute: slot}
    module.compute_dtype = dtype
    _set_class(module)
    if isinstance(module, FrozenLinear):
        module.prepare_calls()
        module.resume(module.calibration)
    register_with_inductor()


@torch.inference_mode(False)
def restore(module: Any, attribute: str, weight: Tensor) -> None:
    """Put a plain weight, laid out as the module has it, in place of a frozen one."""
    trainable = _take_out(module, attribute)
    _set_class(module)
    module.register_parameter(attribute, nn.Parameter(weight.clone() if weight.is_inference() else weight, trainable))
    put_first(module, attribute)
    if not module.frozen_slots:
        for name in ("frozen_slots", "frozen_call", "compute_dtype", "calibrating", "calls_left", "observer_key"):
            vars(module).pop(name, None)
