"""Private APIs of tensor subclasses: tensors whose values are computed from something else for each op."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
TO_COPY, PIN_MEMORY = aten._to_copy.default, aten._pin_memory.default
FSDP2_PARAMETERS = "torch.distributed.fsdp._fully_shard._fsdp_param"
# The modules in which DDP gives every rank the first one's weights, and in which a sharded checkpoint is loaded.
DISTRIBUTED_COPIES = ("torch.distributed.utils", "torch.distributed.checkpoint")
_READ_THE_STORAGE = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__)


class ReadOnlyError(RuntimeError):
    pass


class ReadOnlyTensor(Tensor):
    """A tensor with no storage. An op that has no entry in `rules` reads the values that `compute` returns.

    An op may write to it if that leaves its values as they were, as an average with itself or a broadcast from an
    equal rank does. Other writes go to `overwrite`. Views are read-only too, so that no write is lost.
    """

    rules: ClassVar[dict[Any, Callable[..., Any]]] = {}  # a rule may return NotImplemented
    refusal: str

    @classmethod
    def blank(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device, strides: Any = None) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)

    def compute(self) -> Tensor:
        raise NotImplementedError

    def overwrite(self, op: Any, values: Tensor) -> None:
        raise ReadOnlyError(self.refusal)

    def thaw(self) -> bool:
        """Become a plain tensor if that harms nothing, after a refused write, and tell whether it did."""
        return False

    @property
    def is_traced(self) -> bool:
        """Whether a tracer must see its ops at once, rather than when a view of it is read."""
        return False

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having this also keeps torch.nn's fused fast paths, which would bypass a module, away from the tensor."""
        with torch._C.DisableTorchFunctionSubclass():
            if function in _READ_THE_STORAGE:
                args = (args[0].compute(), *args[1:])
            try:
                return function(*args, **(kwargs or {}))
            except ReadOnlyError as error:
                first = args[0] if args else (kwargs or {}).get("tensor")  # as torch.nn.init passes it
                if not (isinstance(first, ReadOnlyTensor) and first.thaw()):
                    raise error.with_traceback(None) from None
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            return op.decompose(*args, **kwargs)  # in inference mode such ops arrive whole
        if isinstance(first, ReadOnlyTensor):
            # A view shares its base's version counter, so it must be an inference tensor exactly if its base is.
            switch = op.is_view and first.is_inference() != torch.is_inference_mode_enabled()
            with torch.inference_mode(first.is_inference()) if switch else contextlib.nullcontext():
                result = first.rules[op](*args, **kwargs) if op in first.rules else NotImplemented
                if result is NotImplemented and op.is_view and not first.is_traced:
                    result = _view(op, first, args[1:], kwargs)
            if result is not NotImplemented:
                return result
        return _on_values(op, args, kwargs)

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        """Return the values. Code calls this before it hands a tensor's memory to a kernel, a file or another rank."""
        return self if self.is_traced else self.compute().contiguous(memory_format=memory_format)

    def data_ptr(self) -> int:
        """accelerate and this package tell tied tensors by their addresses. Others may go on to read the memory."""
        if caller().startswith(("accelerate.", "fp8pass.")):
            return -id(self)
        return self.storage()

    def storage(self) -> Any:  # type: ignore[override]
        raise RuntimeError(
            "this weight is frozen by fp8pass, so its values are nowhere in memory for a kernel or a file to read. "
            "Save the whole model with save_pretrained, fp8pass.save or torch.save; take the values with "
            ".contiguous(); leave the layer out with exclude=; or call fp8pass.dequantize_(model) first"
        )

    @property  # type: ignore[misc]
    def data(self) -> Tensor:  # type: ignore[override]
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.set_data(value)

    def set_data(self, value: Tensor) -> None:
        raise ReadOnlyError(self.refusal)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.compute()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.compute().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.compute())


class LazyView(ReadOnlyTensor):
    """A view of a read-only tensor."""

    @classmethod
    def of(cls, base: ReadOnlyTensor, like: Tensor, compute: Callable[[], Tensor]) -> LazyView:
        view = cls.blank(like.shape, like.dtype, base.device, like.stride())
        view.compute, view.refusal = compute, base.refusal
        return view

    def overwrite(self, op: Any, values: Tensor) -> None:
        """DDP broadcasts into a flat view of a large weight, and then copies that view to the weight."""
        if op.namespace != "c10d" or not is_called_under(DISTRIBUTED_COPIES):
            raise ReadOnlyError(self.refusal)
        self.compute = values.clone  # type: ignore[method-assign]


def on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _view(op: Any, base: ReadOnlyTensor, args: Any, kwargs: Any) -> Any:
    like = op(on_meta(base), *args, **kwargs)
    if isinstance(like, Tensor):
        return LazyView.of(base, like, lambda: op(base.compute(), *args, **kwargs))
    return [
        LazyView.of(base, part, lambda index=index: op(base.compute(), *args, **kwargs)[index])  # type: ignore[misc]
        for index, part in enumerate(like)
    ]


def _written(op: Any, args: Any, kwargs: Any) -> list[ReadOnlyTensor]:
    values = [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    if op.namespace == "c10d" and op.overloadpacket.__name__.endswith("_"):  # their schemas do not say so
        values.append(args[0])
    return [value for value in tree_leaves(values) if isinstance(value, ReadOnlyTensor)]


def _on_values(op: Any, args: Any, kwargs: Any) -> Any:
    written = _written(op, args, kwargs)
    if written and op.overloadpacket.__name__.startswith("_foreach") and len(args[0]) > 1:
        for index in range(len(args[0])):  # so that a whole model's values are never in memory at once
            op(*[arg[index : index + 1] if isinstance(arg, list | tuple) else arg for arg in args], **kwargs)
        return None
    values = {
        id(tensor): tensor.compute() for tensor in tree_leaves((args, kwargs)) if isinstance(tensor, ReadOnlyTensor)
    }
    plain_args, plain_kwargs = tree_map_only(ReadOnlyTensor, lambda tensor: values[id(tensor)], (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    if written and op.namespace == "c10d":
        tree_leaves(result)[-1].wait()
    for tensor in written:
        if not tensor.is_meta and not torch.equal(values[id(tensor)], tensor.compute()):
            tensor.overwrite(op, values[id(tensor)])
    return written[0] if written and result is values[id(written[0])] else result


def take_dtype_and_device(tensor: Tensor, source: Tensor) -> None:
    """Do what `tensor.data = source` does for a plain tensor, which moves none of a subclass's attributes."""
    with torch._C.DisableTorchFunctionSubclass():
        torch._C.TensorBase.data.__set__(tensor, source)  # type: ignore[attr-defined]


def can_take_device(tensor: Tensor, source: Tensor) -> bool:
    """Return whether `take_dtype_and_device` works, which it does not between the meta device and another."""
    return torch._has_compatible_shallow_copy_type(tensor, source)


def caller() -> str:
    """Return the name of the module that called the function which calls this."""
    return sys._getframe(2).f_globals.get("__name__", "")


def is_called_under(module: str | tuple[str, ...]) -> bool:
    """Return whether the stack holds a function from a module whose name begins with `module`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not frame.f_globals.get("__name__", "").startswith(module):
        frame = frame.f_back
    return frame is not None


def hide_from_dynamo(subclass: type) -> None:
    """Have Dynamo treat a tensor subclass as an ordinary object, whose inner tensors are plain graph inputs.

    It would otherwise guard on the subclass, and unwrap it, in Python at every call of the compiled code.
    """
    from torch._dynamo import config

    config.nontraceable_tensor_subclasses.add(subclass)


def compile_only_inline(*functions: Callable[..., Any]) -> None:
    """Keep Dynamo from compiling these when eager code calls them after a graph break. It still traces into them."""
    from torch._dynamo.eval_frame import skip_code

    for function in functions:
        skip_code(function.__code__)


def fit_to_parametrize(parameter: Tensor) -> Tensor:
    """Return a parameter, or another on the same memory if `register_parametrization` asks and would fail on it.

    That function swaps a tensor subclass with itself, which torch refuses for one that has a weak reference, as any
    tensor has once Dynamo has guarded on it. PEFT calls it at every forward of adapted experts.
    """
    if weakref.getweakrefcount(parameter) and is_called_under("torch.nn.utils.parametrize"):
        return torch.nn.Parameter(parameter, requires_grad=False)
    return parameter
