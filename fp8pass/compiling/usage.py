"""Which modules of a route have been called, which tells a layer that was missed from one that was not needed."""

from __future__ import annotations

from collections.abc import Collection

from torch import nn

from fp8pass.compiling import routes
from fp8pass.layers.structure import Layer
from fp8pass.tracking import reasons


class Usage:
    def __init__(self, model: nn.Module, route: routes.Route) -> None:
        self.called: set[nn.Module] = set()
        self._model, self._blocks = model, set(route.blocks)
        self._compiled = {*route.blocks, *route.outside_blocks, *route.if_called_alone}
        for block in route.blocks:
            self._compiled.update(route.children_with_layers(block), route.layers_in(block))
        if not route.blocks:
            self._compiled.update(route.around_blocks)
        self._remedy = ", or leave `regional` unset" if route.has_faster else ""
        self._parents: dict[nn.Module, tuple[nn.Module, str]] = {}

    def _lineage(self, module: nn.Module) -> list[nn.Module]:
        """A module and those above it, innermost first."""
        if module not in self._parents and module is not self._model:  # adapters may have been added since
            holders = reversed(list(self._model.modules()))
            self._parents = {child: (parent, key) for parent in holders for key, child in parent.named_children()}
        return [module, *self._lineage(self._parents[module][0])] if module in self._parents else [module]

    def why_unreached(self, layer: Layer, whole: Collection[type]) -> str | None:
        """Judge a layer by the innermost module around it that has been called."""
        assert layer.module is not None
        lineage = self._lineage(layer.module)
        caller = next((module for module in lineage if module in self.called), None)
        if caller is None:
            return None
        if caller in self._compiled:
            return None if type(caller) in whole else reasons.BREAK + self._remedy
        if not self._blocks.isdisjoint(lineage):
            some_block_ran = any(caller in self._lineage(block) for block in self._blocks & self.called)
            return None if some_block_ran else reasons.BYPASSED
        names = routes.names_in_forward(caller)
        if caller is layer.module:
            return reasons.BYPASSED
        key = self._parents[lineage[lineage.index(caller) - 1]][1]
        return reasons.BYPASSED if key in names and names & {"weight", "forward"} else None
