"""rewrite: the pass alone, for graphs from torch.export and make_fx."""

from __future__ import annotations

import operator
from typing import Literal

from torch import fx, nn

from fp8pass._torch import require_supported_version
from fp8pass._torch.tensors import fake_value
from fp8pass.layers.selection import Filter, Recipes, Selection, check_option
from fp8pass.layers.structure import SDPA_ATTRIBUTE, Layer, Owner, Structure, layer_name
from fp8pass.passes.pre_grad.decide import Policy, device_notices
from fp8pass.passes.pre_grad.match import Origin, stored_origin
from fp8pass.passes.pre_grad.rewrite import rewrite_graph
from fp8pass.report import Report, warn


class _StoredNamer:
    """Names layers by the paths stored in a graph. These can be trusted, as the graph was traced for one model."""

    def __init__(self, gm: fx.GraphModule, model: nn.Module | None) -> None:
        self._structure = Structure(gm if model is None else model)
        self._modules = {name: module for module, name in self._structure.names.items()}
        self._paths = {
            id(tensor): (name, attribute)
            for module, name in reversed(self._structure.names.items())
            for attribute, tensor in module.named_parameters(recurse=False)
        }

    def _value(self, node: fx.Node) -> object:
        return (
            operator.attrgetter(str(node.target))(node.graph.owning_module)
            if node.op == "get_attr"
            else fake_value(node)
        )

    def origin(self, node: fx.Node) -> Origin | None:
        origin = stored_origin(node, self._value(node), node.op == "get_attr" or node.name.startswith(("p_", "b_")))
        lifted_parameter = node.op == "placeholder" and node.name.startswith("p_")  # torch.export's convention
        return Origin(origin.matrix, True) if origin and lifted_parameter else origin

    def identify(self, node: fx.Node, matrix: fx.Node) -> tuple[Owner, Layer]:
        caller, kind = next(reversed((node.meta.get("nn_module_stack") or {}).values()), ("", ""))
        path, _, attribute = str(matrix.target).rpartition(".")
        path, attribute = self._paths.get(id(self._value(matrix)), (path, attribute))
        if str(kind).strip("'>").endswith(("Linear", "Conv1D")):  # right for tied and lifted weights too
            path, attribute = caller, "weight"
        elif matrix.op == "placeholder":
            path, attribute = caller, attribute.removeprefix(f"p_{caller.replace('.', '_')}").strip("_")
        module = self._modules.get(path)
        layer = Layer(layer_name(path, attribute)) if module is None else self._structure.layer(module, attribute)
        return Owner(None, attribute), layer

    def identify_attention(self, node: fx.Node) -> tuple[Owner, Layer]:
        """Name a call of attention after its module. `rewrite` converts one only if a plan asks for that."""
        caller, _ = next(reversed((node.meta.get("nn_module_stack") or {}).values()), ("", ""))
        layer = Layer(layer_name(caller, SDPA_ATTRIBUTE), self._modules.get(caller), "attention")
        return Owner(None, SDPA_ATTRIBUTE), layer


def rewrite(
    graph_module: fx.GraphModule,
    filter: Filter = None,
    *,
    recipe: Recipes = "rowwise_fp8_wgrad",
    exclude: Filter = None,
    when: Literal["faster", "always"] = "faster",
    model: nn.Module | None = None,
    plan: Report | str | None = None,
    protect: bool = True,
    share: bool = True,
) -> fx.GraphModule:
    """Replace the selected linears of a graph with the FP8 op, in place, and return the graph module.

    The graph comes from `torch.export.export(...).module()` or `make_fx(..., pre_dispatch=True)`. The result runs
    eagerly or under any compiler, forward and backward. Its Report is `graph_module.meta["fp8pass"]`. The options
    are those of `fp8_backend`; make_fx renames parameters, so give it `model`.
    """
    require_supported_version()
    selection = Selection(filter, exclude, recipe, protect, plan)
    check_option("when", when, ("faster", "always"))
    if not isinstance(graph_module, fx.GraphModule):
        raise TypeError(
            f"rewrite takes a GraphModule, not a {type(graph_module).__name__}; for an ExportedProgram, pass .module()"
        )
    if all(fake_value(node) is None for node in graph_module.graph.nodes):
        raise ValueError("this graph records no shapes, as with symbolic_trace; trace it with torch.export or make_fx")
    outcome = rewrite_graph(graph_module, _StoredNamer(graph_module, model), selection, Policy(when == "always", share))
    decisions = [decision for verdicts in (outcome.verdicts, outcome.attention) for _, decision in verdicts]
    notes = device_notices(candidate for candidate, _ in outcome.verdicts)
    if not any(decision.recipe or decision.attention for decision in decisions):
        notes.append(selection.nothing_matched([decision.name for decision in decisions]))
    graph_module.meta["fp8pass"] = Report(decisions, notes)
    for note in notes:
        warn(note)
    return graph_module
