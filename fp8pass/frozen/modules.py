"""What a module becomes when its weights are frozen. It keeps its identity, its hooks and its class as a base.

Each frozen weight stays a parameter under its own name, as a FrozenTensor. A layer's calibration is a buffer.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, SupportsIndex

import torch
from torch import Tensor, nn

from fp8pass._torch import read_only
from fp8pass._torch.distributed import local_part
from fp8pass._torch.modules import Conversion, SelfConvertingModule, own_parameter, put_parameter
from fp8pass._torch.replay import runs_eagerly
from fp8pass.conversion import result_dtype
from fp8pass.formats import Columns
from fp8pass.frozen import device_maps, experts, observing, states, upgrades
from fp8pass.frozen.sharding import FrozenShard
from fp8pass.frozen.tensor import READ_ONLY, FrozenTensor, dequantized, describe_layout, refuse_layout
from fp8pass.frozen.weights import CALIBRATION, FrozenWeight, Shape, blank
from fp8pass.ops.library import encode_recipe, register_with_inductor
from fp8pass.ops.linear import eager_frozen
from fp8pass.ops.linear.frozen import FROZEN_LINEAR
from fp8pass.passes.pipeline import extend_plain_compiles
from fp8pass.ptq.columns import for_matmul, transform_of
from fp8pass.recipes import Recipe

__all__ = ["Frozen", "FrozenLinear", "Shape", "Slot", "install", "original_class", "restore"]  # pickles name Shape here
_ATTRIBUTES = ("frozen_slots", "frozen_call", "experts_call", "calibrating", "calls_left", "observer_key", "watch")


class Slot(NamedTuple):
    """What a module records about one of its frozen weights."""

    recipe: Recipe
    encoded_recipe: str
    shape: Shape
    names: dict[str, str]  # of the calibration's buffer if there is one, by the field of a FrozenWeight
    was_trainable: bool

    @property
    def layout(self) -> str:
        return describe_layout(self.recipe.forward.rhs, self.shape)


class Frozen(SelfConvertingModule):
    """A module with frozen weights.

    A parametrization takes a weight out of the module, and PEFT's for experts puts it back after each call. The slot
    stays meanwhile, and the module computes with whatever the attribute gives.
    """

    frozen_slots: dict[str, Slot]

    @property
    def compute_dtype(self) -> torch.dtype:
        return getattr(self, next(iter(self.frozen_slots))).dtype

    @property
    def held_slots(self) -> dict[str, Slot]:
        """The slots whose weights are parameters of the module now."""
        return {name: slot for name, slot in self.frozen_slots.items() if own_parameter(self, name) is not None}

    def frozen_weight(self, attribute: str = "weight") -> FrozenWeight:
        """Return a frozen weight with its calibration. It shares the module's memory."""
        slot, weight = self.frozen_slots[attribute], own_parameter(self, attribute)
        if weight is None:
            raise ValueError(
                f"the frozen {attribute} of this {original_class(self).__name__} is parametrized; undo that"
            )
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
        """Return the parameter. Dynamo cannot put a frozen tensor in a graph, so it gets the values instead."""
        weight = own_parameter(self, attribute)
        if weight is None:
            raise AttributeError(attribute)
        if type(weight) is not FrozenTensor:
            return weight
        if not torch.compiler.is_dynamo_compiling():
            return read_only.fit_to_parametrize(weight)
        return dequantized(weight)

    def _thaws_for(self, name: str, value: object) -> bool:
        """Check a value that is about to be set, and return whether the module gave up that slot for it.

        A frozen weight gives way only to another of its format, or to FSDP2's shard of one. Once pruning or a
        parametrization has taken the weight out, a refusal would lose it, so anything may take its place.
        """
        if (slot := vars(self).get("frozen_slots", {}).get(name)) is None:
            return False
        local = local_part(value)
        found = isinstance(local, FrozenTensor) and (local.cast, local.laid_out)
        found = local.unsharded if isinstance(local, FrozenShard) else found
        if isinstance(value, nn.Parameter) and found == (slot.recipe.forward.rhs, slot.shape):
            return False
        if own_parameter(self, name) is not None:
            raise RuntimeError(READ_ONLY)
        forget(self, name)
        return True

    def __setattr__(self, name: str, value: Any) -> None:
        (self if self._thaws_for(name, value) else super()).__setattr__(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        (self if self._thaws_for(name, param) else super()).register_parameter(name, param)  # type: ignore[union-attr]

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        (self if self._thaws_for(name, tensor) else super()).register_buffer(name, tensor, persistent)  # type: ignore[union-attr]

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

    def adapt_state(self, state: dict[str, Tensor], prefix: str, errors: list[str], assign: bool) -> None:
        for attribute, slot in self.held_slots.items():
            key, current = prefix + attribute, own_parameter(self, attribute)
            if type(current) is FrozenTensor and (former := upgrades.former_recipe(state, key, slot)):
                install(self, attribute, slot.shape, blank(slot.shape.matrix, former, current.device), current.dtype)
                slot, current = self.frozen_slots[attribute], own_parameter(self, attribute)
            upgrades.join_integer_keys(state, key, slot, current.dtype)
            if key not in state:
                continue
            try:
                if states.is_packed(state[key].shape, state[key].dtype):
                    weight = states.unpack_without_config(state[key], slot.recipe, slot.shape)
                    state[key] = FrozenTensor.of(weight, slot.shape, current.dtype)
                    state |= {prefix + name: weight.tensors[field] for field, name in slot.names.items()}
                state[key] = states.fitted(state[key], current, slot.recipe, slot.shape, assign)
            except ValueError as error:
                errors.append(f"{key} {error}")
                state[key] = current
            for name in slot.names.values():  # a state dict of plain weights leaves the calibration as it is
                own = getattr(self, name)
                own = torch.zeros_like(own, device=state[key].device) if own.is_meta else own
                state[prefix + name] = state.get(prefix + name, own).float()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return _blank, (original_class(self), tuple(self.frozen_slots)), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.frozen_slots = dict(self.frozen_slots)
        upgrades.upgrade_pickled_module(self)
        for attribute, slot in self.frozen_slots.items():  # an encoded recipe holds a hash of the code that pickled it
            self.frozen_slots[attribute] = slot._replace(encoded_recipe=encode_recipe(slot.recipe))
        _prepare_compilers()


def _linear_eagerly(x: Tensor, operands: tuple[Any, ...], needs_gradient: bool) -> Tensor:
    """Run `frozen_linear` outside any compiler, through its prepared launches if autograd has nothing to record."""
    if runs_eagerly(x):
        if not needs_gradient and (result := eager_frozen.linear(x, *operands)) is not None:
            return result
    elif device_maps.is_on_another_gpu(x):
        with torch.cuda.device(x.device):
            return _linear_eagerly(x, operands, needs_gradient)
    return FROZEN_LINEAR(x, *operands)


class FrozenLinear(Frozen):
    """A frozen nn.Linear or Conv1D. It also quantizes its input, if its recipe says so."""

    calibrating: bool
    calls_left: float
    frozen_call: tuple[int, str, str, Columns | None, str | None]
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
            transform_of(slot.recipe.forward),
            next(iter(slot.names.values()), None),
        )
        self.observer_key = observing.register(self)
        vars(self).setdefault("watch", observing.Watch())

    def resume(self, calibration: Tensor | None) -> None:
        """Start calibrating if the layer's calibration is all zeros, and otherwise take it as finished."""
        self.calibrating = calibration is not None and (calibration.is_meta or not bool(calibration.any()))
        self.calls_left = self.recipe.calibration_calls if self.calibrating else 0

    def forward(self, input: Tensor) -> Tensor:
        weight, (width, layout, recipe, transform, calibrated) = own_parameter(self, "weight"), self.frozen_call
        if type(weight) is not FrozenTensor:  # as under a parametrization, or functional_call with plain weights
            return super().forward(input)
        if weight.stored_layout != layout:
            refuse_layout(weight, layout)
        codes, compiling = weight.codes, torch.compiler.is_compiling()
        if not input.is_floating_point() or input.shape[-1] != width or input.device != codes.device:
            raise RuntimeError(
                f"this frozen layer takes {width} floating-point features on {codes.device}, "
                f"but got {input.dtype} of shape {tuple(input.shape)} on {input.device}"
            )
        dtype, calibration = result_dtype(input), None
        input, factors = for_matmul(input, transform, weight.columns)
        if self.calibrating:
            calibration = observing.OBSERVE(input.detach(), self.observer_key, calibrated == "weight_input_amax")
        elif calibrated is not None:
            calibration = getattr(self, calibrated).float()
            if calibrated == "weight_input_scale" and not compiling:
                self.watch.check_saturation(input, calibration, self.recipe)
        bias: Any = self.bias
        operands = (codes, weight.scale, weight.offset, bias, calibration, dtype, recipe, factors)
        if compiling:
            return FROZEN_LINEAR(input, *operands)
        recorded = torch.is_grad_enabled() and (input.requires_grad or (bias is not None and bias.requires_grad))
        return _linear_eagerly(input, operands, recorded)

    def amend_saved_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """Store an unfinished calibration as zeros. Any other values would be loaded as a finished one."""
        if self.calibrating and (key := f"{prefix}{self.frozen_call[-1]}") in state:
            state[key] = torch.zeros_like(state[key])

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe.name}".removeprefix(", ")

    def adapt_state(self, state: dict[str, Tensor], prefix: str, errors: list[str], assign: bool) -> None:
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

    def adapt_state(self, state: dict[str, Tensor], prefix: str, errors: list[str], assign: bool) -> None:
        if self.experts_call:
            upgrades.dequantize_transposed_experts(state, prefix, self)
        super().adapt_state(state, prefix, errors, assign)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.experts_call = experts.prepare(self)


def original_class(module: nn.Module) -> type:
    """Return the class that a module had before it was frozen. FSDP2 and parametrizations subclass ours."""
    ours = [
        kind for kind in type(module).__mro__ if kind.__bases__[:1] in ((Frozen,), (FrozenLinear,), (FrozenExperts,))
    ]
    return ours[0].__bases__[1] if ours else type(module)


def _reader(attribute: str) -> property:
    def read(module: Frozen) -> Tensor:
        return module._read(attribute)

    read_only.compile_only_inline(read, Frozen._read)  # eager code must get the parameter itself, and not its values
    return property(read)


@functools.cache
def _frozen_class(original: type, attributes: tuple[str, ...]) -> type:
    base = (
        FrozenLinear if attributes == ("weight",) else FrozenExperts if {*attributes} == {*experts.STACKS} else Frozen
    )
    return type(f"Frozen{original.__name__}", (base, original), {name: _reader(name) for name in attributes})


def _blank(original: type, attributes: tuple[str, ...]) -> Frozen:
    return object.__new__(_frozen_class(original, attributes))


def _prepare_compilers() -> None:
    register_with_inductor()
    extend_plain_compiles()
    read_only.hide_from_dynamo(FrozenTensor)


def _release_slot(module: Any, attribute: str) -> bool:
    """Drop a weight's slot if it has one, and return whether the weight was trainable. `_set_class` must follow."""
    if attribute not in vars(module).get("frozen_slots", ()):
        return getattr(module, attribute).requires_grad
    slots = dict(module.frozen_slots)
    slot, module.frozen_slots = slots.pop(attribute), slots
    for name in slot.names.values():
        delattr(module, name)
    return slot.was_trainable


def _set_class(module: Any) -> None:
    """Give a module the class that suits its slots."""
    current = type(module)
    parametrized = isinstance(getattr(module, "parametrizations", None), nn.ModuleDict)  # even while it is empty
    kind = original_class(module) if isinstance(module, Frozen) or not parametrized else current.__bases__[0]
    if module.frozen_slots:
        kind = _frozen_class(kind, tuple(module.frozen_slots))
    if parametrized:  # torch's subclass has a property for each parametrized tensor, and must stay on top
        kind = type(f"Parametrized{kind.__name__}", (kind,), dict(vars(current)))
    device_maps.change_class(module, kind)


def forget(module: Any, attribute: str) -> bool:
    """Stop treating an attribute as a frozen weight, and return whether it was trainable before it was frozen."""
    trainable = _release_slot(module, attribute)
    _set_class(module)
    if not module.frozen_slots:
        for name in _ATTRIBUTES:
            vars(module).pop(name, None)
    return trainable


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
    trainable = forget(module, attribute)
    put_parameter(module, attribute, nn.Parameter(weight.clone() if weight.is_inference() else weight, trainable))
