"""A model's linear layers, their names, and the special roles that its structure gives some of them."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from fp8pass._torch.dynamo import WRAPPER_ATTRIBUTES
from fp8pass.layers.plain_linear import is_plain_linear as is_plain_linear
from fp8pass.layers.plain_linear import plain_forward as plain_forward
from fp8pass.recipes import Recipe

Role = Literal["adapter", "router", "embedder", "head", "experts", "attention"]
SDPA_ATTRIBUTE = "sdpa"  # a module's call of scaled_dot_product_attention is named as if it were this attribute
_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
_ADAPTERS = ("lora_A", "lora_B", "lora_up", "lora_down")
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Layer(NamedTuple):
    name: str
    module: nn.Module | None = None
    role: Role | None = None
    attribute: str = "weight"

    @property
    def frozen_recipe(self) -> Recipe | None:
        slot = _slots(self.module).get(self.attribute)
        return slot and slot.recipe


class Owner(NamedTuple):
    """Where a weight lives: an attribute of a module, or a bare tensor and what the code calls it."""

    holder: nn.Module | Tensor | None
    attribute: str
    source: Any = None  # set if shared code can meet another holder here


def check_model(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{function} takes an nn.Module first, not a {type(model).__name__}; for a pipeline, pass its transformer"
        )


class _Matrix(NamedTuple):
    name: str
    module: nn.Module
    inputs: int
    outputs: int
    attribute: str = "weight"


def _slots(module: nn.Module | None) -> dict[str, Any]:
    """What `quantize_` has frozen in a module, by attribute."""
    return vars(module).get("frozen_slots", {}) if module is not None else {}


def own_weights(module: nn.Module) -> dict[str, Tensor]:
    """A module's own parameters, with a frozen weight as the one tensor that it stands for."""
    slots = _slots(module)
    parts = {name for slot in slots.values() for name in slot.names.values()}
    plain = {key: value for key, value in module.named_parameters(recurse=False) if key not in parts}
    return plain | {key: getattr(module, key) for key in slots}


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def layer_name(module_name: str, attribute: str) -> str:
    """`attn` and `weight` give `attn`; `attn` and `in_proj_weight` give `attn.in_proj`."""
    return join(module_name, "" if attribute == "weight" else attribute.removesuffix("_weight"))


def is_wrapped_by(parent: nn.Module, key: str) -> bool:
    parallel = isinstance(parent, nn.parallel.DistributedDataParallel | nn.DataParallel)
    return key in WRAPPER_ATTRIBUTES or key == "base_layer" or (parallel and key == "module")


def unwrapped(module: nn.Module) -> nn.Module:
    inner = [child for key, child in module.named_children() if is_wrapped_by(module, key) and key != "base_layer"]
    return unwrapped(inner[0]) if inner else module


def named_modules(root: nn.Module) -> dict[nn.Module, str]:
    """`root.named_modules()` less the wrappers. A shared module keeps its first name."""
    names: dict[nn.Module, str] = {}

    def visit(module: nn.Module, name: str) -> None:
        if module not in names:
            names[module] = name
            for key, child in module.named_children():
                visit(child, name if is_wrapped_by(module, key) else join(name, key))

    visit(root, "")
    return names


def uncalled_layers(root: nn.Module) -> set[nn.Module]:
    """nn.MultiheadAttention reads the weight of its `out_proj` directly."""
    return {module.out_proj for module in root.modules() if isinstance(module, nn.MultiheadAttention)}


def in_block(name: str) -> bool:
    """Whether a layer lies inside a block, which is a numbered entry of a list of modules with parts of its own."""
    return any(part.isdecimal() for part in name.split(".")[:-1])


def outermost_blocks(module: nn.Module) -> list[nn.Module]:
    """The blocks that `in_block` speaks of, less those that lie in another."""
    found = []
    for key, child in module.named_children():
        found += [child] if key.isdecimal() and list(child.children()) else outermost_blocks(child)
    return found


def _weights(names: dict[nn.Module, str]) -> Iterator[_Matrix]:
    for module, name in names.items():
        own = own_weights(module)
        if isinstance(module, nn.Linear):
            yield _Matrix(name, module, module.in_features, module.out_features)
        elif isinstance(module, nn.MultiheadAttention):
            for key in _ATTENTION_WEIGHTS:
                if key in own:
                    yield _Matrix(layer_name(name, key), module, own[key].shape[1], own[key].shape[0], key)
        elif "weight" in own and own["weight"].dim() == 2:
            if hasattr(module, "nf"):  # GPT-2's Conv1D
                yield _Matrix(name, module, *own["weight"].shape)
            elif type(module) is nn.Module or _declared_experts(module) is not None:  # the former in exported graphs
                yield _Matrix(name, module, own["weight"].shape[1], own["weight"].shape[0])


def _stacked_experts(names: dict[nn.Module, str]) -> Iterator[Layer]:
    for module, name in names.items():
        for key, weight in own_weights(module).items():
            if weight.dim() == 3 and weight.shape[0] == _declared_experts(module):
                yield Layer(layer_name(name, key), module, "experts", key)


def _declared_experts(module: nn.Module) -> int | None:
    return getattr(module, "num_experts", None) or getattr(module, "n_routed_experts", None)


def _expert_counts(module: nn.Module) -> set[int]:
    """How many parallel experts a module's children hold, as a list of modules or as 3-D weights."""
    counts = {weight.shape[0] for weight in own_weights(module).values() if weight.dim() == 3}
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            counts.add(len(child))
        elif not isinstance(child, _EMBEDDINGS):
            counts |= {weight.shape[0] for weight in own_weights(child).values() if weight.dim() == 3}
    return counts - {0, 1}


def _routed_counts(module: nn.Module) -> set[int]:
    """A classifier with as many classes as the model has blocks is no router: that model has an embedding."""
    return set() if any(isinstance(child, _EMBEDDINGS) for child in module.children()) else _expert_counts(module)


def _has_experts(module: nn.Module) -> bool:
    return any(map(_declared_experts, module.children()))


class Structure:
    """Roles are told from shapes and positions, since `proj_out` and `gate` also name ordinary layers."""

    def __init__(self, root: nn.Module) -> None:
        names = named_modules(root)
        self.names = names
        self._modules = {name: module for module, name in reversed(names.items())}
        self._weights = list(_weights(names))
        self._embeddings = [module for module in names if isinstance(module, _EMBEDDINGS)]
        self._positions = {name: index for index, name in enumerate(names.values())}
        self._tables = {id(weight) for embedding in self._embeddings for weight in embedding.parameters(recurse=False)}
        self._blocks = sorted(self._position(weight) for weight in self._weights if in_block(weight.name))
        self._unadapted = [weight for weight in self._weights if set(weight.name.split(".")).isdisjoint(_ADAPTERS)]
        self._head = self._head_module()
        # A parent may have thousands of children, each of which asks about it.
        self._routed_counts, self._has_experts = functools.cache(_routed_counts), functools.cache(_has_experts)
        self.layers = {w.name: Layer(w.name, w.module, self._role(w), w.attribute) for w in self._weights}
        self.layers |= {layer.name: layer for layer in _stacked_experts(names)}

    def layer(self, module: nn.Module, attribute: str) -> Layer:
        name = layer_name(self.names[module], attribute)
        if name in self.layers:
            return self.layers[name]
        weight = dict(module.named_parameters(recurse=False)).get(attribute)
        if isinstance(module, nn.Embedding):
            return Layer(name, module, "head")
        if weight is None or weight.dim() != 2:
            return Layer(name, module)
        return Layer(name, module, self._protected_role(_Matrix(name, module, max(weight.shape), min(weight.shape))))

    def _position(self, weight: _Matrix) -> int:
        return self._positions[self.names[weight.module]]

    def _head_module(self) -> nn.Module | None:
        """The largest module after the blocks that holds the last layer, such as RoBERTa's `classifier` of two."""
        if not self._blocks or not self._unadapted:
            return None
        above = [parent for parent, _ in self._ancestors(self._unadapted[-1].name)]
        after = [parent for parent in above if self._positions[self.names[parent]] > self._blocks[-1]]
        return after[-1] if after else None

    def _ancestors(self, name: str) -> Iterator[tuple[nn.Module, str]]:
        """Each module above a layer, innermost first, with the name of its child on the way."""
        while name:
            name, _, key = name.rpartition(".")
            if name in self._modules:
                yield self._modules[name], key

    def _protected_role(self, weight: _Matrix) -> Role | None:
        ancestors = list(self._ancestors(weight.name))
        if any(
            key in _ADAPTERS or key in getattr(type(parent), "adapter_layer_names", ()) for parent, key in ancestors
        ):
            return "adapter"
        for parent, _ in ancestors[:2]:
            if weight.outputs < weight.inputs and weight.outputs in self._routed_counts(parent):
                return "router"
        if weight.outputs == 1 and in_block(weight.name):  # Qwen-MoE weighs its shared expert with one
            return "router" if any(self._has_experts(parent) for parent, _ in ancestors[:1]) else None
        return None

    def _role(self, weight: _Matrix) -> Role | None:
        if role := self._protected_role(weight):
            return role
        if in_block(weight.name):
            return None
        ancestors = list(self._ancestors(weight.name))
        stored = dict(weight.module.named_parameters(recurse=False)).get("weight")
        if id(stored) in self._tables:
            return "head"
        if "embed" in " ".join([weight.name, *(type(parent).__name__ for parent, _ in ancestors[:-1])]).lower():
            return "embedder"
        layers = self._unadapted
        if not self._blocks:
            # Without blocks, a stack that maps a width onto itself is a block, and its last layer is no head.
            changes_width = layers[0].inputs != weight.outputs and len(layers) > 1
            return "head" if weight is layers[-1] and (changes_width or bool(self._embeddings)) else None
        position = self._position(weight)
        in_head = weight is layers[-1] or len(ancestors) == 1 or any(parent is self._head for parent, _ in ancestors)
        if position > self._blocks[-1] and in_head:
            return "head"
        if position < self._blocks[0] and weight is layers[0] and not self._embeddings:
            return "embedder"
        return None
