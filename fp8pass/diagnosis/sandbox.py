"""Run a model on a batch so that neither of them, nor anything else in the process, is changed by it."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fp8pass._torch import graph_capture, tracing
from fp8pass.layers.structure import SDPA_ATTRIBUTE, Layer, Structure, layer_name
from fp8pass.tracking.names import REPARAMETRIZED
from fp8pass.tracking.stack import running_modules


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, field.name, None) for field in dataclasses.fields(value)])


class Outputs(NamedTuple):
    """A model's floating-point results. Errors are measured on `values`, which is the loss if there is nothing else."""

    values: list[Tensor]
    loss: Tensor | None


def split_outputs(result: Any) -> Outputs:
    floats = [tensor for tensor in tensors_in(result) if tensor.is_floating_point() and tensor.numel()]
    if not floats:
        raise ValueError(
            f"the model returned a {type(result).__name__} with no floating-point tensor, so it has no error to "
            "measure; explain the module that computes the logits or features"
        )
    loss = next((tensor for tensor in floats if tensor.dim() == 0), None)
    return Outputs([tensor for tensor in floats if tensor.dim()] or floats[:1], loss)


class Inputs(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def copied(self, stand_in: Callable[[Tensor], Tensor]) -> Inputs:
        """Return a copy of the inputs, since a model may write to them, as it does to a key-value cache."""
        memo: dict[int, Any] = {id(tensor): stand_in(tensor) for tensor in tensors_in(self)}

        def duplicate(value: Any) -> Any:
            try:
                return value if isinstance(value, nn.Module) else copy.deepcopy(value, memo)
            except (TypeError, RuntimeError) as error:
                raise TypeError(
                    f"explain runs the model on copies of its inputs, and cannot copy a {type(value).__name__} "
                    f"({error}); leave that input out, or make it under torch.no_grad()"
                ) from error

        return Inputs(tuple(map(duplicate, self.args)), {key: duplicate(value) for key, value in self.kwargs.items()})


def has_values(*holders: nn.Module | Inputs) -> bool:
    found = (h.parameters() if isinstance(h, nn.Module) else tensors_in(h) for h in holders)
    return not any(tensor.is_meta or tracing.is_fake(tensor) for tensor in itertools.chain(*found))


@contextmanager
def _same_random_numbers() -> Iterator[None]:
    """Restore the random state afterwards, so that each run also draws the same dropout masks as the last."""
    generators = [random, *([sys.modules["numpy.random"]] if "numpy.random" in sys.modules else [])]
    states = [random.getstate(), *(generator.get_state() for generator in generators[1:])]
    accelerator = "mps" if torch.backends.mps.is_available() else "cuda"
    count = 1 if accelerator == "mps" else torch.cuda.device_count() * torch.cuda.is_initialized()
    try:
        with torch.random.fork_rng(range(count), device_type=accelerator):
            yield
    finally:
        random.setstate(states[0])
        for generator, state in zip(generators[1:], states[1:], strict=True):
            generator.set_state(state)


class Sandbox:
    """Inside `enter`, the model holds stand-ins: aliases of its weights, and copies of its other tensors."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.structure = model, Structure(model)
        self.state: dict[int, tuple[nn.Module, str]] = {}  # where each stand-in is, by its id
        # Ops take a quantized weight as views of it or as the tensors inside it, so it is known by its addresses.
        self._quantized: dict[int, tuple[nn.Module, str]] = {}
        self._parametrized = {
            originals: (module, attribute)
            for module in self.structure.names
            if parametrize.is_parametrized(module)
            for attribute, originals in module.parametrizations.items()  # type: ignore[union-attr,operator]
        }

    def layer(self, matrix: Tensor) -> Layer | None:
        """Return a stand-in's layer. A tied weight has a stand-in for each module, so this is the one that ran."""
        place = self.state.get(id(matrix))
        if place is None and self._quantized and not tracing.is_fake(matrix) and matrix.layout == torch.strided:
            place = next(map(self._quantized.get, graph_capture.storage_addresses(matrix.detach())), None)
        if place is None:
            return None
        module, attribute = place
        module, attribute = self._parametrized.get(module, (module, attribute))
        return self.structure.layer(module, "weight" if attribute in REPARAMETRIZED else attribute)

    def attention_layer(self) -> Layer:
        """Return the layer to which a call of attention made at this moment belongs."""
        module = next((module for module in reversed(running_modules()) if module in self.structure.names), self.model)
        return Layer(layer_name(self.structure.names.get(module, ""), SDPA_ATTRIBUTE), module, "attention")

    @contextmanager
    def enter(self, batch: Inputs, gradients: bool = False, fake_mode: Any = None) -> Iterator[Callable[[], Any]]:
        """Yields the call of the model. With `gradients`, stand-ins require them if the originals do."""
        kept = []

        def like(tensor: Tensor, shared: bool = False) -> Tensor:
            if fake_mode is not None:
                with fake_mode:
                    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
            return tensor.detach() if shared else tensor.detach().clone()

        def stand_in(module: nn.Module, attribute: str, tensor: Tensor) -> Tensor:
            if isinstance(tensor, nn.Parameter):
                shared = tensor.dim() > 1 and getattr(module, "max_norm", None) is None  # which rescales in place
                value: Tensor = nn.Parameter(like(tensor, shared), gradients and tensor.requires_grad)
                is_quantized = hasattr(tensor, "quant_state") or Layer("", module, None, attribute).frozen_recipe
                if is_quantized and fake_mode is None:
                    addresses = graph_capture.storage_addresses(value)
                    self._quantized.update(dict.fromkeys(filter(None, addresses), (module, attribute)))
            else:
                value = like(tensor)
            kept.append(value)
            self.state[id(value)] = (module, attribute)
            return value

        def given(tensor: Tensor) -> Tensor:
            return like(tensor).requires_grad_().clone() if gradients and tensor.requires_grad else like(tensor)

        try:
            with (
                torch.inference_mode(False),
                torch.compiler.set_stance("force_eager"),
                _same_random_numbers(),
                tracing.swapped_state(self.model, stand_in),
            ):
                args, kwargs = batch.copied(given)
                yield lambda: self.model(*args, **kwargs)
        finally:
            self.state.clear()
            self._quantized.clear()
