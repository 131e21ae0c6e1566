"""convert_linears_to_fp8: the FP8 op inside nn.Linear itself, for eager code and plain torch.compile."""

from __future__ import annotations

import functools
from typing import Any, SupportsIndex, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fp8pass._torch import inductor, require_supported_version
from fp8pass.layers.selection import Filter, Recipes, Selection
from fp8pass.layers.structure import Structure, is_plain_linear, plain_forward, uncalled_layers
from fp8pass.ops import support
from fp8pass.ops.disabling import is_disabled
from fp8pass.ops.library import decode_recipe, encode_recipe, register_with_inductor
from fp8pass.ops.linear.trained import LINEAR
from fp8pass.recipes import Recipe
from fp8pass.report import abbreviate, warn

Model = TypeVar("Model", bound=nn.Module)


def result_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype that F.linear would give for this input, under autocast too."""
    device = x.device.type
    autocast = device != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocast else x.dtype


class Fp8Linear(nn.Linear):
    """The class of a converted layer. A subclass of nn.Linear gets a class that derives from both."""

    encoded_recipe: str

    @property
    def recipe(self) -> Recipe:
        return decode_recipe(self.encoded_recipe)

    @plain_forward
    def forward(self, input: Tensor) -> Tensor:
        if is_disabled():
            return super().forward(input)
        return LINEAR(input, [self.weight], [self.bias], result_dtype(input), self.encoded_recipe)[0]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe.name}"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        original = next(kind for kind in type(self).__mro__ if not issubclass(kind, Fp8Linear))
        return _blank, (original,), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.encoded_recipe = encode_recipe(self.recipe)  # it holds a hash of the fp8pass that pickled it


@functools.cache
def _converted_class(original: type) -> type:
    if issubclass(original, Fp8Linear):
        return original
    return Fp8Linear if original is nn.Linear else type(f"Fp8{original.__name__}", (Fp8Linear, original), {})


def _blank(original: type) -> object:
    return object.__new__(_converted_class(original))


def reset_compile_caches() -> None:
    """Drop the code that Dynamo has compiled in this process, and the CUDA graphs recorded from it."""
    torch.compiler.reset()
    inductor.reset_cuda_graphs()


def convert_linears_to_fp8(
    model: Model,
    recipe: Recipes = "rowwise_fp8_wgrad",
    filter: Filter = None,
    *,
    exclude: Filter = None,
    protect: bool = True,
    multi_kernel: bool = True,
) -> Model:
    """Make the selected nn.Linear modules of a model compute in FP8, in place, and return the model.

    Parameters and state-dict keys stay as they are. There is no cost model: every selected layer is converted.
    Unless `multi_kernel` is False, this switches Inductor's `triton.multi_kernel` on for the whole process.
    """
    require_supported_version()
    selection = Selection(filter, exclude, recipe, protect)
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert_linears_to_fp8 takes an nn.Module first, not a {type(model).__name__}")
    layers = Structure(model).layers
    chosen = {name: found for name, layer in layers.items() if (found := selection.choose(layer).recipe)}
    uncalled = uncalled_layers(model)
    left, uses = [], set()
    for name, layer_recipe in chosen.items():
        module: Any = layers[name].module
        if not is_plain_linear(module) or module in uncalled or "forward" in vars(module):
            left.append(name)
            continue
        if parametrize.is_parametrized(module):  # its class is its own, and removing the parametrization drops it
            type(module).__bases__ = (_converted_class(type(module).__bases__[0]),)
        else:
            module.__class__ = _converted_class(module.__class__)
        module.encoded_recipe = encode_recipe(layer_recipe)
        uses.add((next(module.parameters()).device, layer_recipe))
    register_with_inductor()
    if multi_kernel:
        inductor.enable_multi_kernel()
    reset_compile_caches()

    if not chosen:
        warn(selection.nothing_matched(list(layers)))
    if left:
        warn(
            f"{len(left)} selected layers do not run nn.Linear's forward and are unchanged ({abbreviate(left)}); "
            "fp8_backend converts more kinds"
        )
    placed = [use for use in uses if use[0].type not in ("cpu", "meta")]  # the others may yet be moved
    for notice in {support.describe(device).notice(recipe) for device, recipe in placed}:
        if notice:
            warn(notice)
    return model
