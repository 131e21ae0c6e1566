"""Which of a model's modules are compiled, and which stay eager. Nothing here changes the model."""

from __future__ import annotations

import dis
import inspect
import re
from collections import Counter
from collections.abc import Collection, Iterator
from types import CodeType
from typing import NamedTuple

from torch import nn

from fp8pass.layers.structure import outermost_blocks

_CONTAINERS = nn.ModuleList | nn.ModuleDict
_LOSS = re.compile("loss|cross_?entropy|criterion", re.IGNORECASE)
_CROSS_ENTROPY = re.compile("cross_?entropy|nll_?loss|criterion|loss_f", re.IGNORECASE)


class Route(NamedTuple):
    """Every module listed here gets a call of ours, as do the model's `generators`."""

    blocks: Collection[nn.Module] = ()  # compiled one by one; equal ones share their code
    outside_blocks: Collection[nn.Module] = ()  # such as the final norm; each is compiled by itself
    around_blocks: Collection[nn.Module] = ()  # compiled, with a graph break at each eager module
    eager: Collection[nn.Module] = ()  # they hold blocks, and run their own code eagerly
    # Modules inside a whole compile, which compile alone if a caller goes straight to them, as Lightning's steps do.
    if_called_alone: Collection[nn.Module] = ()
    layers: Collection[nn.Module] = ()  # the modules that hold selected or frozen weights
    has_faster: bool = False  # `fastest` would choose another route

    def children_with_layers(self, block: nn.Module) -> list[nn.Module]:
        """Return the modules that a block calls and that hold a selected layer, such as its attention and its MLP."""
        children = dict.fromkeys(child for child in _callees(block) if child not in self.blocks)
        return [child for child in children if any(module in self.layers for module in child.modules())]

    def layers_in(self, block: nn.Module) -> list[nn.Module]:
        return [module for module in block.modules() if module in self.layers and module is not block]


def generators(model: nn.Module) -> list[nn.Module]:
    """The model, and those inside it whose `generate()` calls them directly, as PEFT's base model does."""
    return [module for module in model.modules() if module is model or hasattr(type(module), "generate")]


def _holders(model: nn.Module, held: Collection[nn.Module]) -> dict[nn.Module, None]:
    """The modules that have one of `held` below them, innermost first."""
    found: dict[nn.Module, None] = {}

    def visit(module: nn.Module) -> bool:
        if [child for child in module.children() if visit(child)]:
            found[module] = None
        return module in held or module in found

    visit(model)
    return found


def _regions(model: nn.Module, blocks: set[nn.Module], wanted: set[nn.Module]) -> list[nn.Module]:
    """The blocks, and the largest modules outside them that hold the wanted ones."""
    above_blocks, above_wanted = _holders(model, blocks), _holders(model, wanted)

    def visit(module: nn.Module) -> Iterator[nn.Module]:
        if isinstance(module, _CONTAINERS) or (module not in blocks and module in above_blocks):
            for child in module.children():
                yield from visit(child)
        elif module in blocks or module in wanted or module in above_wanted:
            yield module

    return list(dict.fromkeys(visit(model)))


def whole(model: nn.Module, layers: set[nn.Module], by_choice: bool = False) -> Route:
    """One graph for the whole forward, and one for an encoder, which `generate()` calls by itself."""
    owners = generators(model)
    seq2seq = [module for module in owners if getattr(getattr(module, "config", None), "is_encoder_decoder", False)]
    outer = [*owners, *(owner.get_encoder() for owner in seq2seq)]  # type: ignore[operator]
    inside = {module for block in _candidates(model) for module in block.modules() if module is not block}
    holders = [module for module in {**_holders(model, layers), **dict.fromkeys(layers)} if module not in inside]
    alone = [module for module in holders if module not in outer and not isinstance(module, _CONTAINERS)]
    has_faster = by_choice and bool(repeated_blocks(model))
    return Route(around_blocks=outer, if_called_alone=alone, layers=layers, has_faster=has_faster)


def by_blocks(model: nn.Module, layers: set[nn.Module]) -> Route:
    """The outermost blocks, and what holds the selected `layers` outside them. All other code stays eager."""
    blocks = set(outermost_blocks(model))
    regions = _regions(model, blocks, layers)
    eager = [module for module in _holders(model, set(regions)) if not isinstance(module, _CONTAINERS)]
    others = [module for module in regions if module not in blocks]
    return Route([module for module in regions if module in blocks], others, eager=eager, layers=layers)


def _candidates(module: nn.Module) -> list[nn.Module]:
    """The outermost blocks that can be called. A list of lists, such as (attention, MLP) pairs, gives its entries."""
    found = []
    for block in outermost_blocks(module):
        found += _candidates(block) if isinstance(block, _CONTAINERS) else [block]
    return found


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The model's blocks if any class of them repeats. A block that is one of a kind gives way to those it holds."""
    blocks = _candidates(model)
    counts = Counter(map(type, blocks))
    inner = {block: repeated_blocks(block) for block in blocks if counts[type(block)] == 1}
    if len(inner) == len(blocks) and not any(inner.values()):
        return []
    return [found for block in blocks for found in inner.get(block) or [block]]


def _code_of_forward(module: nn.Module) -> CodeType | None:
    return getattr(inspect.unwrap(type(module).forward), "__code__", None)


def _has_loop(code: CodeType | None) -> bool:
    """Whether a function has a `for` loop of its own. Dynamo can break the graph around a helper that has one."""
    return code is not None and any(instruction.opname == "FOR_ITER" for instruction in dis.get_instructions(code))


def names_in_forward(module: nn.Module) -> set[str]:
    """The variables, attributes and globals that a module's `forward` mentions, below any decorators."""
    code = _code_of_forward(module)
    return {*code.co_names, *code.co_varnames} if code else set()


def computes_loss(module: nn.Module) -> bool:
    """Whether the names in a module's `forward` suggest a loss. A wrong guess costs speed and changes no result."""
    return any(map(_LOSS.search, names_in_forward(module)))


def _callees(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _callees(child) if isinstance(child, _CONTAINERS) else [child]


def _is_composite_norm(module: nn.Module) -> bool:
    """A norm that is written as several ops, and so gains from being compiled by itself."""
    return "norm" in type(module).__name__.lower() and not type(module).forward.__module__.startswith("torch.")


def _is_head_with_loss(module: nn.Module) -> bool:
    return computes_loss(module) and any(True for _ in module.parameters())


def fastest(model: nn.Module, layers: set[nn.Module]) -> Route:
    """Compile repeated blocks once, and the head with its loss, and leave the code around the blocks eager.

    That code builds masks and positions. It is cheap, and transformers builds a dense attention mask whenever it is
    traced, which takes attention off its causal kernel. A module that computes a loss from what an inner model
    returns is compiled around a graph break at that inner model, so that its head and its loss share a graph. The
    modules above it are compiled too, since a wrapper such as PEFT's calls its `forward` directly.

    Dynamo gives up on a function that has a graph break inside a loop. So if one `forward` has both the loop over the
    blocks and the loss, as nanoGPT's does, the whole model is compiled: an eager loss would cost every step more than
    the longer compile costs once.
    """
    blocks = set(repeated_blocks(model))
    if not blocks:
        return whole(model, layers)
    holders = [module for module in _holders(model, blocks) if not isinstance(module, _CONTAINERS)]
    loops = {module for module in holders if not blocks.isdisjoint(_callees(module))}
    with_loss = {module for module in loops if any(map(_CROSS_ENTROPY.search, names_in_forward(module)))}
    loops -= {module for module in with_loss if not _has_loop(_code_of_forward(module))}
    if with_loss & loops:
        return whole(model, layers)
    losses = {module for module in holders if module not in loops and computes_loss(module)}
    outer = (losses | set(_holders(model, losses))) - loops
    callees = {child for module in holders for child in _callees(module)} - set(holders)
    worthwhile = {child for child in callees if _is_composite_norm(child) or _is_head_with_loss(child)}
    regions = _regions(model, blocks, layers | worthwhile)
    return Route(
        blocks=[module for module in regions if module in blocks],
        outside_blocks=[module for module in regions if module not in blocks],
        around_blocks=[module for module in holders if module in outer],
        eager=[module for module in holders if module not in outer],
        layers=layers,
    )
