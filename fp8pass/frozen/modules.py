"""What a module becomes when its weights are frozen. It keeps its identity, its hooks and its class as a base.

Each frozen weight stays a parameter under its own name, as a FrozenTensor. A layer's calibration is a buffer.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8pass._torch import read_only
from fp8pass._torch.distributed import local_part
from fp8pass._torch.modules import Conversion, SelfConvertingModule, own_parameter, put_first, put_parameter
from fp8pass._torch.replay import runs_eagerly
from fp8pass.conversion import result_dtype
from fp8pass.frozen import experts, observing, states
from fp8pass.frozen.sharding import FrozenShard
from fp8pass.frozen.tensor import READ_ONLY, FrozenTensor, describe_layout, refuse_layout
from fp8pass.frozen.weights import CALIBRATION, FrozenWeight, Shape
from fp8pass.ops.library import encode_recipe, register_with_inductor
from fp8pass.ops.linear import eager_frozen
from fp8pass.ops.linear.frozen import FROZEN_LINEAR, FROZEN_WEIGHT
from fp8pass.passes.pipeline import extend_plain_compiles
from fp8pass.recipes import Recipe

__all__ = ["Frozen", "FrozenLinear", "Shape", "Slot", "install", "original_class", "restore"]  # pickles name Shape here
_ATTRIBUTES = ("frozen_slots", "frozen_call", "experts_call", "calibrating", "calls_left", "observer_key", "watch")


class Slot(NamedTuple):
    recipe: Recipe
    encoded_recipe: str
    shape: Shape
    names: dict[str, str]  # of the calibration's buffer if there is one, by the field of a FrozenWeight
    was_trainable: bool

    @property
    def layout(self) -> str:
        return describe_layout(self.recipe.forward.rhs, self.shape)


class Frozen(SelfConvertingModule):
    """A module with frozen weights."""

    frozen_slots: dict[str, Slot]

    @property
    def compute_dtype(self) -> torch.dtype:
        return own_parameter(self, next(iter(self.frozen_slots))).dtype

    def frozen_weight(self, attribute: str = "weight") -> FrozenWeight:
        """It shares the module's memory."""
        slot, weight = self.frozen_slots[attribute], own_parameter(self, attribute)
        if type(weight) is not FrozenTensor:
            raise ValueError(
                f"the frozen {attribute} of this {original_class(self).__name__} is now a {type(weight).__name__}; "
                "do this before sharding the model, or use torch.distributed.checkpoint for a sharded one"
            )
        if weight.stored_layout != slot.layout:
            refuse_layout(weight, slot.layout)
        calibration = {field: getattr(self, name).float() for field, name in slot.names.items()}
        return FrozenWeight(slot.recipe, slot.shape.matrix, weight.fields | calibration)

    def _read(self, attribute: str) -> Tensor:
        """Return the parameter, or to Dynamo, which cannot put that in a graph, its values."""
        weight = own_parameter(self, attribute)
        if not torch.compiler.is_dynamo_compiling() or type(weight) is not FrozenTensor:
            return weight
        shape, stored = weight.laid_out, (weight.codes, weight.scale, weight.offset)
        return shape.from_matrix(FROZEN_WEIGHT(*stored, shape.matrix[1], weight.dtype, weight.encoded_cast))

    def __setattr__(self, name: str, value: Any) -> None:
        """A frozen weight gives way only to another of its format, or to FSDP2's shard of one."""
        if slot := vars(self).get("frozen_slots", {}).get(name):
            local = local_part(value)
            found = isinstance(local, FrozenTensor) and (local.cast, local.laid_out)
            if (local.whole if isinstance(local, FrozenShard) else found) != (slot.recipe.forward.rhs, slot.shape):
                raise RuntimeError(READ_ONLY)
        super().__setattr__(name, value)

    def converted(self, conversion: Conversion) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for attribute, slot in self.frozen_slots.items():
            if type(weight := own_parameter(self, attribute)) is FrozenTensor:
                if not weight.has_layout_of(new := conversion(weight)):
                    raise RuntimeError(READ_ONLY)
                if keeps_identity := read_only.can_take_device(weight, new):
                    weight.data = new
                found[attribute] = weight if keeps_identity else nn.Parameter(new, requires_grad=False)
            for name in slot.names.values():  # it follows the device, and stays in fp32
                old = getattr(self, name)
                new = conversion(old)
                found[name] = new if new.dtype == old.dtype else old.to(new.device)
        return found

    def adapt_state(self, state: dict[str, Any], prefix: str, errors: list[str], assign: bool) -> None:
        for attribute, slot in self.frozen_slots.items():
            key, current = prefix + attribute, own_parameter(self, attribute)
            states.join_released_keys(state, prefix, attribute, slot.recipe, slot.shape, current.dtype)
            if key not in state:
                continue
            try:
                state[key] = states.fitted(state[key], current, slot.recipe, slot.shape, assign)
            except ValueError as error:
                errors.append(f"{key} {error}")
                state[key] = current
            for name in slot.names.values():  # a state dict of plain weights leaves the calibration as it is
                own = getattr(self, name)
                own = torch.zeros_like(own, device=state[key].device) if own.is_meta else own
                state[prefix + name] = state.get(prefix + name, own).float()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (original_class(self), tuple(self.frozen_slots)), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.frozen_slots = dict(self.frozen_slots)
        released_dtype = vars(self).pop("compute_dtype", None)
        for attribute, slot in reversed(list(self.frozen_slots.items())):
            if released_dtype is not None:
                slot = slot._replace(names=self._upgrade(attribute, slot, released_dtype))
            # An encoded recipe holds a hash of the fp8pass that pickled it.
            self.frozen_slots[attribute] = slot._replace(encoded_recipe=encode_recipe(slot.recipe))
        _prepare_compilers()

    def _upgrade(self, attribute: str, slot: Slot, dtype: torch.dtype) -> dict[str, str]:
        """Replace the integer tensors of a module that release e95edcd pickled, and return its slot's new names."""
        state = {name: getattr(self, name).detach() for name in slot.names.values()}
        for name in state:
            delattr(self, name)
        states.join_released_keys(state, "", attribute, slot.recipe, slot.shape, dtype)
        put_parameter(self, attribute, nn.Parameter(state.pop(attribute), requires_grad=False))
        put_first(self, attribute)
        for name, value in state.items():
            self.register_buffer(name, value)
        return {name.removeprefix(f"{attribute}_"): name for name in state}


class FrozenLinear(Frozen):
    """A frozen nn.Linear or Conv1D. It also quantizes its input, if its recipe says so."""

    calibrating: bool
    calls_left: float
    frozen_call: tuple[int, str, str, str | None]
    watch: observing.Watch

    @property
    def recipe(self) -> Recipe:
        return self.frozen_slots["weight"].recipe

    @property
    def calibration(self) -> Tensor | None:
        name = self.frozen_call[-1]
        return None if name is None else getattr(self, name)

    def prepare_calls(self) -> None:
        """Flatten what `forward` needs of the slot. Compiled code checks one tuple far sooner than a tree of them."""
        slot = self.frozen_slots["weight"]
        self.frozen_call = (
            slot.shape.matrix[1],
            slot.layout,
            slot.encoded_recipe,
            next(iter(slot.names.values()), None),
        )
        self.observer_key = observing.register(self)
        vars(self).setdefault("watch", observing.Watch())

    def resume(self, calibration: Tensor | None) -> None:
        """Calibrate over the next calls, unless this is the result of calibration."""
        self.calibrating = calibration is not None and (calibration.is_meta or not bool(calibration.any()))
        self.calls_left = self.recipe.calibration_calls if self.calibrating else 0

    def forward(self, input: Tensor) -> Tensor:
        weight, (width, layout, recipe, calibrated) = own_parameter(self, "weight"), self.frozen_call
        if type(weight) is not FrozenTensor:  # as under functional_call with other weights
            return super().forward(input)
        if weight.stored_layout != layout:
            refuse_layout(weight, layout)
        codes, compiling = weight.codes, torch.compiler.is_compiling()
        if not input.is_floating_point() or input.shape[-1] != width or input.device != codes.device:
            raise RuntimeError(
                f"this frozen layer takes {width} floating-point features on {codes.device}, "
                f"but got {input.dtype} of shape {tuple(input.shape)} on {input.device}"
            )
        calibration = None
        if self.calibrating:
            calibration = observing.OBSERVE(input.detach(), self.observer_key, calibrated == "weight_input_amax")
        elif calibrated is not None:
            calibration = getattr(self, calibrated).float()
            if calibrated == "weight_input_scale" and not compiling:
                self.watch.check_saturation(input, calibration, self.recipe)
        bias: Any = self.bias
        operands = (input, codes, weight.scale, weight.offset, bias, calibration, result_dtype(input), recipe)
        if not compiling and runs_eagerly(input):
            recorded = torch.is_grad_enabled() and (input.requires_grad or (bias is not None and bias.requires_grad))
            if not recorded and (result := eager_frozen.linear(*operands)) is not None:
                return result
        return FROZEN_LINEAR(*operands)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe.name}".removeprefix(", ")

    def adapt_state(self, state: dict[str, Any], prefix: str, errors: list[str], assign: bool) -> None:
        super().adapt_state(state, prefix, errors, assign)
        for name in self.frozen_slots["weight"].names.values():
            if prefix + name in state:
                self.resume(state[prefix + name])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.prepare_calls()


class FrozenExperts(Frozen):
    """A module whose two stacks of experts are frozen. They multiply in FP8 if its form and their recipe allow."""

    experts_call: experts.Call | None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        result = None if self.experts_call is None else experts.forward(self, self.experts_call, *args, **kwargs)
        return super().forward(*args, **kwargs) if result is None else result

    def adapt_state(self, state: dict[str, Any], prefix: str, errors: list[str], assign: bool) -> None:
        """Release e95edcd froze transposed experts along their last axis, so their values are quantized afresh."""
        former = {name: slot._replace(shape=Shape(slot.shape.sizes)) for name, slot in self.frozen_slots.items()}
        if self.experts_call and former != self.frozen_slots:
            joined, keys = dict(state), [prefix + name for name in former]
            for name, slot in former.items():
                states.join_released_keys(joined, prefix, name, slot.recipe, slot.shape, self.compute_dtype)
            if all(key in joined and key not in state for key in keys):  # a square stack alone would fit either way
                state.clear()
                state |= joined | {key: joined[key].compute() for key in keys}
        super().adapt_state(state, prefix, errors, assign)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.experts_call = experts.prepare(self)


def original_class(module: nn.Module) -> type:
    """FSDP2 puts a class of its own above ours."""
    ours = [
        kind for kind in type(module).__mro__ if kind.__bases__[:1] in ((Frozen,), (FrozenLinear,), (FrozenExperts,))
    ]
    return ours[0].__bases__[1] if ours else type(module)


@functools.cache
def _frozen_class(original: type, attributes: tuple[str, ...]) -> type:
    def reader(attribute: str) -> property:
        return property(lambda self: self._read(attribute))

    base = (
        FrozenLinear if attributes == ("weight",) else FrozenExperts if {*attributes} == {*experts.STACKS} else Frozen
    )
    return type(f"Frozen{original.__name__}", (base, original), {name: reader(name) for name in attributes})


def _blank(original: type, attributes: tuple[str, ...]) -> Any:
    return object.__new__(_frozen_class(original, attributes))


def _prepare_compilers() -> None:
    register_with_inductor()
    extend_plain_compiles()
    read_only.hide_from_dynamo(FrozenTensor)


def _release_slot(module: Any, attribute: str) -> bool:
    """Forget that a weight is frozen, if it is, and tell whether it was trainable. `_set_class` must follow."""
    if attribute not in vars(module).get("frozen_slots", ()):
        return getattr(module, attribute).requires_grad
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
    tensors = {field: value.clone() if value.is_inference() else value for field, value in weight.tensors.items()}
    tensor = FrozenTensor.of(FrozenWeight(weight.recipe, weight.shape, tensors), shape, dtype)
    names = {field: f"{attribute}_{field}" for field in CALIBRATION if field in tensors}
    slot = Slot(weight.recipe, encode_recipe(weight.recipe), shape, names, _release_slot(module, attribute))
    put_parameter(module, attribute, nn.Parameter(tensor, requires_grad=False))
    for field, name in names.items():  # not part of the parameter, since offloading would drop what a forward wrote
        module.register_buffer(name, tensors[field])
    module.frozen_slots = {**vars(module).get("frozen_slots", {}), attribute: slot}
    _set_class(module)
    if isinstance(module, FrozenLinear):
        module.prepare_calls()
        module.resume(module.calibration)
    elif isinstance(module, FrozenExperts):
        module.experts_call = experts.prepare(module)
    _prepare_compilers()


@torch.inference_mode(False)
def restore(module: Any, attribute: str, weight: Tensor) -> None:
    """Put a plain weight, laid out as the module has it, in place of a frozen one."""
    trainable = _release_slot(module, attribute)
    _set_class(module)
    put_parameter(module, attribute, nn.Parameter(weight.clone() if weight.is_inference() else weight, trainable))
    if not module.frozen_slots:
        for name in _ATTRIBUTES:
            vars(module).pop(name, None)
