"""The time, saved memory and fusions of a recorded graph, read from what the compiler would generate code for."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from statistics import geometric_mean
from typing import Any

from torch import fx

from fp8pass._torch.tensors import fake_value
from fp8pass.cost.cards import Rates
from fp8pass.diagnosis.forecast import roofline
from fp8pass.diagnosis.forecast.lowering import Lowered, Subgraph, base_of, lower, segments
from fp8pass.kernels.codegen.program import decode
from fp8pass.ops.head.softmax_gradient import SOFTMAX_GRADIENT
from fp8pass.ops.matmul.low_rank import PACK_ADAPTERS
from fp8pass.ops.matmul.scaled_mm import RESCALE
from fp8pass.ops.quantize import FUSED_ROWS, QUANTIZE_ROWS, QUANTIZE_ROWS_EXACT
from fp8pass.passes.editing import copy_graph
from fp8pass.passes.post_grad.batch_launches import batch_launches
from fp8pass.passes.producers import aten

# Hosts, as multiples of the cost model's launch times: a fast one, the cost model's own and a slow one.
_HOSTS = (0.6, 1.0, 2.0)
_WIDE_RANGE = 1.1  # the ratio of two speed-ups from which one figure would mislead
_CALL_SECONDS = (3e-5, 1.5e-3)  # to enter compiled code, and to start a backward pass too
_ACTIVATIONS = ("sigmoid", "tanh", "erf", "exp", "relu", "where")
# Besides matmuls, the ops past which a weight or a bias is not followed.
_USES = (RESCALE, SOFTMAX_GRADIENT, PACK_ADAPTERS, aten.embedding.default, aten.add.Tensor)


def _kernel_behind(operand: Any) -> fx.Node | None:
    node: Any = base_of(operand)
    node = node.args[0] if node.target is operator.getitem else node
    return node if node.target in (FUSED_ROWS, QUANTIZE_ROWS, QUANTIZE_ROWS_EXACT) else None


def _fused_with(kernel: Any) -> str | None:
    if kernel.target != FUSED_ROWS:
        return None
    program = decode(kernel.args[0])
    if program.has("sum"):
        return "norm"
    if any(map(program.has, _ACTIVATIONS)):
        return "activation"
    if {step.op for step in program.steps} - {"input", "copy"}:
        return "pointwise op"
    return "bias sum" if any(output.kind == "column_sum" for output in program.outputs) else None


def _host_seconds(graph: fx.Graph, card: Rates) -> float:
    batched = copy_graph(graph)
    batch_launches(batched)
    return sum(time.host for time in roofline.node_times(batched, card).values())


class _Reading:
    """The times, fusions and saved values of one lowered segment. A layer is known by its weight's input position."""

    def __init__(self, lowered: Lowered, weights: set[int], card: Rates | None) -> None:
        inputs = {node: index for index, node in enumerate(lowered.forward.find_nodes(op="placeholder"))}
        self.saved = [
            (inputs.get(node), roofline.count_bytes(fake_value(node))) for node in dict.fromkeys(lowered.saved)
        ]
        self.gpu = self.host = 0.0
        self.seconds: list[tuple[frozenset[int], float]] = []
        self.fusions: list[tuple[frozenset[int], str]] = []
        self.sharing: dict[fx.Node, set[int]] = defaultdict(set)
        owners = {node.name: frozenset({index} & weights) for node, index in inputs.items()}
        for graph, operand in ((lowered.forward, "X"), (lowered.backward, "G")):
            if graph is not None:
                owners = self._read(graph, owners, operand, roofline.node_times(graph, card) if card else {})
                self.host += _host_seconds(graph, card) if card else 0

    def _read(
        self, graph: fx.Graph, given: dict[str, frozenset[int]], operand: str, times: dict[fx.Node, roofline.Time]
    ) -> dict[str, frozenset[int]]:
        """Follows each weight as far as its matmuls. A saved value has the same name in both graphs."""
        owners: dict[str, frozenset[int]] = {}
        quantized_for: dict[fx.Node, frozenset[int]] = {}
        for node in graph.nodes:
            sources = (owners[source.name] for source in node.all_input_nodes)
            layers = frozenset[int]().union(given.get(node.name, ()) if node.op == "placeholder" else (), *sources)
            owners[node.name] = frozenset() if roofline.is_matmul(node) or node.target in _USES else layers
            # A frozen weight's scales enter its gradient's kernel.
            if node in times and layers and not _fused_with(node):
                self.seconds.append((layers, times[node].gpu))
            if roofline.is_matmul(node) and layers:
                kernels = (_kernel_behind(source) for source in node.all_input_nodes if not owners[source.name])
                for kernel in dict.fromkeys(filter(None, kernels)):
                    quantized_for[kernel] = quantized_for.get(kernel, frozenset()) | layers
        for kernel, layers in quantized_for.items():
            if operand == "X":
                self.sharing[kernel] |= layers
            if producer := _fused_with(kernel):
                self.fusions.append((layers, f"{operand} in {producer}"))
            elif kernel in times:
                self.seconds.append((layers, times[kernel].gpu))
        self.gpu += sum(time.gpu for time in times.values())
        return owners


class Forecast:
    """The predicted time and memory of one call of a model, and with `backward` of its backward too."""

    def __init__(self, card: Rates | None, narrow: bool, backward: bool, cuda_graphs: bool) -> None:
        self._card, self._narrow, self._backward, self._cuda_graphs = card, narrow, backward, cuda_graphs
        self._gpu, self._host = 0.0, _CALL_SECONDS[backward]
        self._saved: dict[Any, int] = {}
        self.layer_seconds: Counter[str] = Counter()
        self.fusions: dict[str, dict[str, None]] = defaultdict(dict)

    def seconds(self, hosts: Sequence[float] = _HOSTS) -> float:
        """Return the step's time. The host launches while the GPU computes, so the slower of them sets the pace.

        This is the mean over hosts: if the middle one keeps up with the GPU, it alone would give the best case.
        """
        return self._gpu if self._cuda_graphs else geometric_mean(max(self._gpu, host * self._host) for host in hosts)

    @property
    def saved_bytes(self) -> int:
        return sum(self._saved.values())

    def add_graph(self, graph: fx.Graph, names: set[str], settings: dict[str, Any], known: dict[Any, Any]) -> None:
        """Add a graph's segments. `known` holds the readings of earlier ones, which may be another Forecast's."""
        for segment in segments(graph):
            layers = {index: node.meta.get("layer") for index, node in enumerate(segment.inputs)}
            weights = {index: layer.name for index, layer in layers.items() if layer and layer.name in names}
            key = (segment.fingerprint(), *weights)
            if key not in known:
                known[key] = _Reading(lower(segment, settings, self._narrow, self._backward), set(weights), self._card)
            self._add(segment, known[key], lambda found, weights=weights: sorted({weights[index] for index in found}))  # type: ignore[misc]

    def _add(self, segment: Subgraph, reading: _Reading, named: Callable[[Any], list[str]]) -> None:
        self._gpu += reading.gpu
        self._host += reading.host
        for index, size in reading.saved:
            if index is None or segment.inputs[index].meta.get("layer") is None:
                self._saved[object() if index is None else segment.inputs[index]] = size
        for layers, seconds in reading.seconds:
            self.layer_seconds.update(dict.fromkeys(named(layers), seconds / len(named(layers))))
        for layers, text in reading.fusions:
            for name in named(layers):
                self.fusions[name][text] = None
        for group in map(named, reading.sharing.values()):
            for name in group if len(group) > 1 else ():
                self.fusions[name][f"X shared by {len(group)}"] = None


def host_notes(before: Forecast, after: Forecast) -> list[str]:
    """Return a note with the range of the speed-up, if that depends on how fast the host launches kernels."""
    fast, slow = (before.seconds([host]) / after.seconds([host]) for host in (min(_HOSTS), max(_HOSTS)))
    if max(fast, slow) < _WIDE_RANGE * min(fast, slow):
        return []
    return [
        f"The speed-up depends on the CPU: {fast:.2f}x with one that launches kernels fast, {slow:.2f}x with a slow "
        "one. A larger batch or CUDA graphs remove the difference."
    ]
