"""Catch each linear layer of a running model, in any spelling that the backend knows, and compute it differently."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fp8pass._torch import tracing
from fp8pass._torch.tensors import fake_value, is_plain
from fp8pass.diagnosis.recording import add_call
from fp8pass.diagnosis.sandbox import Sandbox, tensors_in
from fp8pass.frozen.weights import freeze
from fp8pass.kernels import reference
from fp8pass.ops import support
from fp8pass.ops.attention import ATTENTION, SDPA, Arguments, memory_order, why_unsupported
from fp8pass.ops.experts.stacks import GROUPED_LINEAR, why_not_grouped
from fp8pass.ops.library import encode_recipe
from fp8pass.ops.linear.frozen import FROZEN_LINEAR
from fp8pass.ops.linear.trained import LINEAR
from fp8pass.ops.support import MODEL_DTYPES
from fp8pass.passes.pre_grad.expand import SPELLINGS
from fp8pass.passes.pre_grad.match import Origin, Origins, match
from fp8pass.ptq.columns import for_matmul, transform_of
from fp8pass.recipes import Recipe


class LinearCall(NamedTuple):
    """`x @ weight.T + bias`, with its result in `dtype`. With `offsets`, each matrix of a stack takes some rows."""

    name: str
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    offsets: Tensor | None = None

    def _by_expert(self, compute: Callable[[LinearCall], Tensor]) -> Tensor:
        assert self.offsets is not None
        *parts, unused = self.x.tensor_split(self.offsets.tolist())
        pairs = zip(parts, self.weight.unbind(), strict=True)
        results = [compute(LinearCall(self.name, rows, matrix, None, self.dtype)) for rows, matrix in pairs]
        return F.pad(torch.cat(results), (0, 0, 0, len(unused)))

    def plain(self) -> Tensor:
        if self.offsets is not None:
            return self._by_expert(LinearCall.plain)
        bias = None if self.bias is None else self.bias.to(self.dtype)
        return F.linear(self.x.to(self.dtype), self.weight.to(self.dtype), bias)

    def quantized(self, recipe: Recipe, frozen: bool) -> Tensor:
        """Compute the call with the op that would run. On a device that lacks the kernel, use the CPU."""
        device, encoded = self.x.device, encode_recipe(recipe)
        if support.describe(device).why_not(recipe) or (
            self.offsets is not None and not frozen and support.describe(device).why_no_grouped_matmul
        ):
            moved = LinearCall(*(field.cpu() if isinstance(field, Tensor) else field for field in self))  # type: ignore[arg-type]
            return moved.quantized(recipe, frozen).to(device)
        if self.offsets is not None:
            if frozen or why_not_grouped(self.weight.mT, recipe):
                return self._by_expert(lambda call: call.quantized(recipe, frozen))
            return GROUPED_LINEAR(self.x, self.weight.mT, self.offsets, encoded)
        if not frozen:
            return LINEAR(self.x, [self.weight], [self.bias], self.dtype, encoded)[0]
        stored, spec, calibration = freeze(self.weight, recipe).tensors, recipe.forward, None
        if spec.calibrated and spec.lhs is not None:  # on this very input
            amax = self.x.detach().reshape(-1, self.x.shape[-1]).abs().amax(0).float()
            calibration = amax if spec.fixed_outliers else reference.scale_for(amax.amax(), spec.lhs)
        weight = (stored["data"], stored["scale"], stored.get("offset"))
        x, factors = for_matmul(self.x, transform_of(spec), stored.get("columns"))
        return FROZEN_LINEAR(x, *weight, self.bias, calibration, self.dtype, encoded, factors)


class InterceptedAttention(NamedTuple):
    name: str
    arguments: Arguments
    result: Tensor  # in the model's precision

    def quantized(self, recipe: Any, frozen: bool) -> Tensor:
        """A device that has no FP8 borrows the CPU."""
        call, result = self.arguments, self.result
        device = "cpu" if support.describe(result.device).why_no_fp8 else result.device
        operands = (x.detach().to(device) for x in call[:3])
        return ATTENTION(*operands, call.scale, call.is_causal, result.dtype, memory_order(result)).to(result.device)


class _Origin(NamedTuple):
    """The layer behind a tensor that the model's state alone determines. Of several, the greatest counts."""

    trainable: bool = False
    name: str | None = None


class Interceptor(TorchFunctionMode):
    """Calls `compute(call, original)` in place of each of the named layers."""

    def __init__(
        self, sandbox: Sandbox, names: Collection[str], compute: Callable[[Any, Callable[[], Tensor]], Tensor]
    ) -> None:
        super().__init__()
        self._sandbox, self._names, self._compute = sandbox, names, compute
        self._derived = WeakIdKeyDictionary()

    def _source(self, tensor: Tensor) -> _Origin | None:
        if tensor not in self._derived and (layer := self._sandbox.layer(tensor)):
            matrix = tensor.dim() > 1
            self._derived[tensor] = _Origin(isinstance(tensor, nn.Parameter), layer.name) if matrix else _Origin()
        return self._derived.get(tensor)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        sources = [self._source(tensor) for tensor in tensors_in((args, kwargs))]
        known = [source for source in sources if source is not None]
        attends = (function in SDPA or function in SPELLINGS) and self._sandbox.attention_layer().name in self._names
        if attends and function in SDPA:
            result = self._attending(function(*args, **kwargs), Arguments(*args, **kwargs))
        elif attends or any(source.name in self._names for source in known):
            result = self._reading_a_weight(function, args, kwargs)
        else:
            result = function(*args, **kwargs)
        if len(known) == len(sources):
            source = max(known, key=lambda source: (source.trainable, source.name is not None), default=_Origin())
            self._derived.update((tensor, source) for tensor in tensors_in(result))
        return result

    def _attending(self, result: Tensor, arguments: Arguments) -> Tensor:
        if why_unsupported(arguments):
            return result
        return self._compute(
            InterceptedAttention(self._sandbox.attention_layer().name, arguments, result), lambda: result
        )

    def _batched(
        self, name: str, x: Tensor, stack: Tensor, dtype: torch.dtype, original: Callable[[], Tensor]
    ) -> Tensor:
        """A `bmm` is a grouped matmul whose experts have equally many rows."""
        offsets = torch.arange(1, len(x) + 1, dtype=torch.int32, device=x.device) * x.shape[1]
        call = LinearCall(name, x.flatten(0, 1).to(dtype), stack, None, dtype, offsets)
        return self._compute(call, lambda: original().flatten(0, 1)).unflatten(0, x.shape[:2])

    def _reading_a_weight(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Match a call as a linear. The matchers read graphs, so they are shown a graph of this call alone."""
        graph = fx.Graph()
        origins: Origins = {}

        def node_of(tensor: Tensor) -> fx.Node:
            node = graph.placeholder("operand")
            node.meta["example_value"] = tensor
            if (source := self._source(tensor)) is not None:
                origins[node] = Origin(None if source.name is None else node, source.trainable)
            return node

        node = add_call(graph, function, args, kwargs, node_of)
        node.meta["example_value"] = next(tensors_in((args, kwargs)))  # only its type matters
        if function in SPELLINGS and (spelled := SPELLINGS[function](node, origins)):
            with self:
                return (tracing.with_visible_body(function) if spelled is function else spelled)(*args, **kwargs)
        site = match(node, origins)
        source = self._source(fake_value(site.weight)) if site else None
        if site and source and source.name is not None and source.name in self._names:
            x, weight, device = fake_value(site.x), fake_value(site.weight), fake_value(site.x).device.type
            if x.numel() and all(is_plain(tensor) and tensor.dtype in MODEL_DTYPES for tensor in (x, weight)):
                autocast = site.offsets is None and torch.is_autocast_enabled(device)
                dtype = torch.get_autocast_dtype(device) if autocast else x.dtype
                weight = weight.mT if site.transposed else weight
                if site.stacked and site.offsets is None:
                    return self._batched(source.name, x, weight, dtype, lambda: function(*args, **kwargs))
                call = LinearCall(source.name, x, weight, fake_value(site.bias), dtype, fake_value(site.offsets))
                return self._compute(call, lambda: function(*args, **kwargs))
        return function(*args, **kwargs)
