"""Private APIs for running a model on stand-ins, and for taking a function as far as Inductor's code generator."""

from __future__ import annotations

import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn

_CONTAINERS = (dict, OrderedDict, defaultdict, list, set)


def _contents(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, dict) else ((None, item) for item in container))


def _refill(container: Any, contents: list[tuple[Any, Any]]) -> None:
    if [(key, id(item)) for key, item in _contents(container)] == [(key, id(item)) for key, item in contents]:
        return
    container.clear()
    for key, item in contents:
        if isinstance(container, dict):
            container[key] = item
        else:
            (container.add if isinstance(container, set) else container.append)(item)


@contextmanager
def swapped_state(model: nn.Module, stand_in: Callable[[nn.Module, str, Tensor], Tensor]) -> Iterator[None]:
    """Replace each tensor that a module holds. Afterwards every attribute and hook of every module is as it was."""
    originals = {module: dict(vars(module)) for module in model.modules()}
    values = [value for attributes in originals.values() for value in attributes.values()]
    # A subclass, such as diffusers' config, may not survive `copy`. It stays in place, and is refilled if it changes.
    subclassed = [(v, _contents(v)) for v in values if isinstance(v, _CONTAINERS) and type(v) not in _CONTAINERS]
    try:
        for module, attributes in originals.items():
            own = vars(module)
            own |= {key: value.copy() for key, value in attributes.items() if type(value) in _CONTAINERS}
            for tensors in (own, module._parameters, module._buffers):
                tensors |= {key: stand_in(module, key, t) for key, t in tensors.items() if isinstance(t, Tensor)}
        yield
    finally:
        for module, attributes in originals.items():
            vars(module).clear()
            vars(module).update(attributes)
        for container, contents in subclassed:
            _refill(container, contents)


def with_visible_body(function: Any) -> Callable[..., Any]:
    """Return a copy of one of torch's Python functions whose inner calls a TorchFunctionMode can see.

    torch.overrides.redispatch_function can replace this once 2.11 is dropped.
    """
    scope = {**function.__globals__, "has_torch_function": lambda values: False}
    copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def unobserved() -> AbstractContextManager[Any]:
    """Return a context in which no TorchFunctionMode sees any call."""
    return torch._C.DisableTorchFunction()


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def new_fake_mode() -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def is_fake(tensor: Tensor) -> bool:
    from torch._subclasses.fake_tensor import FakeTensor

    return isinstance(tensor, FakeTensor)


def needs_values() -> tuple[type[Exception], ...]:
    """Return the errors that an op raises on fake tensors if its result depends on their values."""
    from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException

    return DataDependentOutputException, DynamicOutputShapeException


class _Captured(BaseException):
    """Carries the graphs out of the compiler. It is not an Exception, which AOTAutograd would log as a failure."""


def lower(
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    weights: list[int],
    before_partition: Callable[[fx.Graph], None],
) -> tuple[fx.Graph, fx.Graph | None, list[fx.Node]]:
    """Return the two graphs that Inductor would be given, and what the forward saves. No cache is used.

    `weights` are the positions of the inputs that cost nothing to save.
    """
    from torch._functorch.aot_autograd import aot_function
    from torch._functorch.partitioners import min_cut_rematerialization_partition
    from torch._inductor.decomposition import select_decomp_table

    def partition(joint: fx.GraphModule, joint_inputs: Any, *, num_fwd_outputs: int, **options: Any) -> Any:
        before_partition(joint.graph)
        joint.recompile()
        options["static_lifetime_input_indices"] = weights
        forward, backward = min_cut_rematerialization_partition(
            joint, joint_inputs, "inductor", num_fwd_outputs=num_fwd_outputs, **options
        )
        outputs: Any = forward.graph.output_node().args[0]
        raise _Captured(forward.graph, backward.graph, list(outputs[num_fwd_outputs:]))

    def infer(gm: fx.GraphModule, example_inputs: Any) -> Any:
        before_partition(gm.graph)
        raise _Captured(gm.graph, None, [])

    traced = aot_function(
        function,
        infer,
        partition_fn=partition,
        decompositions=select_decomp_table(),
        keep_inference_input_mutations=True,
    )
    try:
        with torch.enable_grad():
            traced(*inputs)
    except _Captured as captured:
        return captured.args
    raise AssertionError("AOTAutograd called no compiler")
