"""A layer's true name.

The names in a Dynamo graph are relative to the frame being compiled, and blocks that share code share them. So a
layer is found by the identity of its module, in an index of the model that holds it.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection
from typing import NamedTuple

from torch import Tensor, fx, nn
from torch.nn.utils.parametrize import ParametrizationList

from fp8pass._torch import dynamo, graph_capture
from fp8pass.layers.bitsandbytes import with_quantization_state
from fp8pass.layers.structure import SDPA_ATTRIBUTE, Layer, Owner, Role, Structure, layer_name, unwrapped
from fp8pass.tracking.stack import running_modules

# What torch's hook-based weight norm, spectral norm and pruning call the parameters behind `weight`.
REPARAMETRIZED = ("weight_g", "weight_v", "weight_orig")


def find_owner(node: fx.Node, placeholder: fx.Node) -> Owner:
    """The owner of the weight that a node of the frame being compiled takes from a graph input."""
    path = dynamo.access_path(placeholder)
    if not path:
        return Owner(None, placeholder.name)
    if len(path) > 1 and isinstance(path[1].value, nn.Parameter):  # a frozen weight holds the tensors that ops take
        path = path[1:]
    tensor, caller = path[0], dynamo.calling_module(node)
    # A tied weight's path leads to whichever module used it first, so the caller goes first.
    if caller and dict(caller.value.named_parameters(recurse=False)).get("weight") is tensor.value:
        return Owner(caller.value, "weight", caller.source)
    modules = list({id(step.value): step for step in reversed(path) if isinstance(step.value, nn.Module)}.values())
    for depth, step in enumerate(modules):
        if isinstance(step.value, ParametrizationList) and depth >= 2:
            key = next(key for key, entry in modules[depth - 1].value.items() if entry is step.value)
            return Owner(modules[depth - 2].value, key, modules[depth - 2].source)
    attribute = dynamo.label(tensor.source)
    if modules:
        return Owner(modules[-1].value, "weight" if attribute in REPARAMETRIZED else attribute, modules[-1].source)
    if isinstance(tensor.value, nn.Parameter):
        return Owner(tensor.value, attribute, tensor.source)
    return Owner(None, attribute)


def contains(root: nn.Module, holder: nn.Module | Tensor) -> bool:
    return any(item is holder for item in (root.modules() if isinstance(holder, nn.Module) else root.parameters()))


class _Place(NamedTuple):
    root: weakref.ref[nn.Module]
    name: str
    roles: dict[str, Role | None]  # by the name of a layer


class Names:
    """Remembers no model: every reference to a module is weak."""

    def __init__(self, model: nn.Module | None) -> None:
        self._places: weakref.WeakKeyDictionary[nn.Module, _Place] = weakref.WeakKeyDictionary()
        self._holders: dict[int, tuple[weakref.ref[nn.Module], str]] = {}  # by the id of a parameter
        self._models: list[weakref.ref[nn.Module]] = []
        self.renamed: set[str] = set()  # the present names of modules that first ran under another
        self.generation = 0  # changes when modules may have been renamed
        if model is not None:
            self.add(model)

    def add(self, model: nn.Module) -> None:
        """Name the layers of this model after it, wherever they are called from."""
        if unwrapped(model) not in self.models:
            self._models.append(weakref.ref(unwrapped(model)))

    @property
    def models(self) -> list[nn.Module]:
        return [model for reference in self._models if (model := reference()) is not None]

    def state_addresses(self) -> set[int]:
        """Return where the storages of the models' parameters, buffers and quantization states begin."""
        state = (tensor for model in self.models for tensor in (*model.parameters(), *model.buffers()))
        parts = (part for tensor in state for part in with_quantization_state(tensor))
        return {address for part in parts for address in graph_capture.storage_addresses(part)}

    def layer(self, owner: Owner, traced: Collection[nn.Module] = ()) -> tuple[Layer, nn.Module | None]:
        """The layer, and the model that names it."""
        holder, attribute, _ = owner
        if isinstance(holder, Tensor):
            holder, attribute = self._module_of(holder, traced) or (None, attribute)
        role: Role | None = "attention" if attribute == SDPA_ATTRIBUTE else None
        if holder is None:
            return Layer(layer_name("", attribute) or attribute, role=role), None
        if holder not in self._places or self._places[holder].root() is None:
            found = self._find_root(holder, traced)
            self._index(holder if found is None else found)
        place = self._places[holder]
        name, root = layer_name(place.name, attribute), place.root()
        assert root is not None
        if name not in place.roles:  # it is no parameter of the model as it was indexed
            is_matrix = getattr(getattr(holder, attribute, None), "ndim", 0) > 1 and contains(root, holder)
            place.roles[name] = Structure(root).layer(holder, attribute).role if is_matrix else None
        return Layer(name, holder, role or place.roles[name]), root

    def _find_root(self, holder: nn.Module | Tensor, traced: Collection[nn.Module]) -> nn.Module | None:
        for candidates in (lambda: self.models, running_modules):
            for root in candidates():
                if contains(root, holder):
                    return unwrapped(root)
        holders = [module for module in traced if contains(module, holder)]
        return unwrapped(max(holders, key=lambda module: len(list(module.modules())))) if holders else None

    def _module_of(self, weight: Tensor, traced: Collection[nn.Module]) -> tuple[nn.Module, str] | None:
        def indexed() -> tuple[nn.Module, str] | None:
            reference, attribute = self._holders.get(id(weight), (None, ""))
            module = None if reference is None else reference()
            return (module, attribute) if module is not None and getattr(module, attribute, None) is weight else None

        if indexed() is None and (root := self._find_root(weight, traced)) is not None:
            self._index(root)
        return indexed()

    def _index(self, root: nn.Module) -> None:
        """Name the modules of a model. Names from a part of it give way; names from anywhere else stay."""
        structure, given = Structure(root), self.models
        roles = {name: layer.role for name, layer in structure.layers.items()}
        for module, name in reversed(structure.names.items()):  # so that a tied weight stays with its first module
            for attribute, parameter in module.named_parameters(recurse=False):
                self._holders[id(parameter)] = weakref.ref(module), attribute
                if not nn.parameter.is_lazy(parameter):
                    roles.setdefault(layer_name(name, attribute), structure.layer(module, attribute).role)
            earlier = self._places[module].root() if module in self._places else None
            if earlier is None or (earlier in structure.names and (earlier is root or earlier not in given)):
                if earlier is not None and self._places[module].name != name:
                    self.renamed.add(name)
                self._places[module] = _Place(weakref.ref(root), name, roles)
        self.generation += 1
