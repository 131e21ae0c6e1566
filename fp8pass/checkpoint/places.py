"""Where a model keeps its tensors, by the keys that they have in a file: those of its state dict, less the wrappers."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fp8pass._torch.buffers import is_persistent
from fp8pass._torch.tensors import is_plain
from fp8pass.frozen.modules import Frozen
from fp8pass.layers.structure import is_wrapped_by, join, unwrapped


@dataclass(eq=False)
class Place:
    """One tensor. It has several keys if it is tied or its module is shared, and several holders if it is tied."""

    keys: list[str]
    holders: list[tuple[Any, str]]
    persistent: bool
    adapter: bool

    @property
    def tensor(self) -> Tensor:
        return getattr(*self.holders[0])

    @property
    def frozen(self) -> bool:
        module, attribute = self.holders[0]
        return isinstance(module, Frozen) and attribute in module.held_slots

    def put(self, value: Tensor) -> None:
        """Replace a tensor that is not frozen."""
        old = self.tensor
        value = nn.Parameter(value, old.requires_grad) if isinstance(old, nn.Parameter) else value
        for module, attribute in self.holders:
            setattr(module, attribute, value)


def base_model(model: nn.Module) -> Any:
    """Return the model inside the wrappers of torch.compile, DDP and PEFT."""
    inner: Any = unwrapped(model)
    return base_model(inner.get_base_model()) if hasattr(type(inner), "get_base_model") else inner


def walk(root: nn.Module) -> Iterator[tuple[str, Any, bool]]:
    """Yield each module under each of its names, and whether it is part of an adapter."""
    seen = {"": ("", root, False)}
    for path, module in root.named_modules(remove_duplicate=False):
        if path:
            above, _, key = path.rpartition(".")
            name, parent, adapter = seen[above]
            adapter = adapter or key in getattr(type(parent), "adapter_layer_names", ())
            seen[path] = name if is_wrapped_by(parent, key) else join(name, key), module, adapter
        yield seen[path]


def find_places(root: nn.Module) -> dict[str, Place]:
    """Return every parameter and buffer, by each of its keys. The model's state-dict hooks have no say in it."""
    places: dict[str, Place] = {}
    by_identity: dict[object, Place] = {}
    for name, module, adapter in walk(root):
        slots = module.held_slots if isinstance(module, Frozen) else {}
        parts = {part for slot in slots.values() for part in slot.names.values()}
        own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        own |= module.named_buffers(recurse=False, remove_duplicate=False)
        for attribute in [*slots, *(key for key in own if key not in parts and key not in slots)]:
            key, tensor = join(name, attribute), None if attribute in slots else own[attribute]
            if tensor is not None and (not is_plain(tensor) or nn.parameter.is_lazy(tensor)):
                raise ValueError(
                    f"{key!r} is a {type(tensor).__name__}, which is sharded, lazy, or frozen "
                    "under a parametrization or by another library; "
                    "save and load a plain model, or use torch.distributed.checkpoint for a sharded one"
                )
            new = Place([], [], False, adapter)
            place = places[key] = by_identity.setdefault((module, attribute) if tensor is None else id(tensor), new)
            place.keys.append(key)
            place.persistent |= is_persistent(module, attribute)
            if (module, attribute) not in place.holders:
                place.holders.append((module, attribute))
    return places


def left_out_of_state_dict(root: nn.Module, places: dict[str, Place]) -> set[Place]:
    """Return the places that a hook or override drops from the state dict, which a file may rightly lack.

    If it also renames keys, nothing can be said to be dropped.
    """
    names = {
        path: name
        for (path, _), (name, _, _) in zip(root.named_modules(remove_duplicate=False), walk(root), strict=True)
    }
    state = [key.rpartition(".") for key in root.state_dict(keep_vars=True)]
    keys = {join(names.get(path, path), attribute) for path, _, attribute in state}
    frozen = {key.rpartition(".")[0] for key, place in places.items() if place.frozen}
    if any(key not in places and key.rpartition(".")[0] not in frozen for key in keys):
        return set()
    return {place for place in places.values() if not place.frozen and keys.isdisjoint(place.keys)}


def declared_ties(root: nn.Module) -> dict[str, str]:
    """Return the key of each weight that a transformers model declares tied, with the key of its source."""
    return {
        join(name, key): join(name, source)
        for name, module, _ in walk(root)
        for key, source in (vars(module).get("all_tied_weights_keys") or {}).items()
    }


def retie(root: nn.Module, places: dict[str, Place]) -> None:
    """accelerate's init_empty_weights unties weights. This joins their places, and leaves the model as it is."""
    for key, source in declared_ties(root).items():
        one, other = places.get(source), places.get(key)
        if one and other and one is not other and all(p.tensor.is_meta and not p.frozen for p in (one, other)):
            one.keys += other.keys
            one.holders += other.holders
            places |= dict.fromkeys(other.keys, one)


def _initialized(owner: Any, module: nn.Module, attribute: str, fill: int) -> Tensor:
    """Return what the model's initialization writes to a tensor. It runs on a copy of the module without weights."""
    tensors = [*module.parameters(), *module.buffers()]
    blank: Any = copy.deepcopy(module, {id(t): copy.deepcopy(t) if t.is_meta else t.to("meta") for t in tensors})
    for name, value in [*blank.named_buffers(recurse=False), (attribute, getattr(blank, attribute))]:
        setattr(blank, name, torch.full_like(value, fill, device="cpu"))
    with torch.device("cpu"):
        if owner is not None:
            owner._init_weights(blank)
        elif hasattr(blank, "reset_parameters"):
            blank.reset_parameters()
    return getattr(blank, attribute)


def rebuild_buffers(root: nn.Module, places: dict[str, Place]) -> dict[Place, Tensor]:
    """Return values for the meta tensors that no file holds, such as rotary frequencies. The model is not changed."""
    modules = {name: module for name, module, _ in walk(root)}
    blanks = [place for place in dict.fromkeys(places.values()) if not place.persistent and place.tensor.is_meta]
    for name, module in modules.items():
        for attribute, value in vars(module).items():
            derived = any(join(name, attribute + end) in places for end in ("_v", "_orig"))  # as by weight_norm
            if isinstance(value, Tensor) and value.is_meta and not derived:
                blanks.append(Place([join(name, attribute)], [(module, attribute)], False, False))
    owners = {name: module for name, module in modules.items() if hasattr(type(module), "_init_weights")}
    values = {}
    for place in blanks:
        above = [name for name in owners if not name or place.keys[0].startswith(name + ".")]
        owner = owners[max(above, key=len)] if above and hasattr(owners[max(above, key=len)], "config") else None
        first, second = (_initialized(owner, *place.holders[0], fill) for fill in (0, 1))
        if first.is_meta or not torch.equal(first, second):  # nothing wrote to it
            raise ValueError(
                f"{place.keys[0]!r} is on the meta device, and is not a tensor that checkpoints hold. Build the model "
                "under accelerate.init_empty_weights(), which keeps buffers real, or set it in reset_parameters()"
            )
        values[place] = first
    return values
