"""Read the ATen nodes that produce a matrix as a kernel Program.

After autograd, every spelling of a norm or an activation is the same few pointwise ops and row sums, so there are no
patterns here: `Producers` takes in whatever it can compute from one token's values, and the rest become its inputs.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, fx

from fp8pass._torch.tensors import UNSAFE_VIEW, count_rows, fake_value, static_size, statically_known_true
from fp8pass.kernels.codegen.emit import TRITON_TYPES
from fp8pass.kernels.codegen.program import Output, Program, Step
from fp8pass.kernels.quantize_rows import WIDEST_ROW_SUM

aten, prims = torch.ops.aten, torch.ops.prims
CONVERT = prims.convert_element_type.default
POINTWISE = {
    **{getattr(aten, op).default: op for op in ("neg", "reciprocal", "sqrt", "rsqrt", "exp", "sigmoid", "tanh", "erf")},
    **{getattr(aten, op).Tensor: op for op in ("add", "sub", "mul", "div")},
    **{getattr(aten, op).Scalar: op for op in ("add", "sub", "mul", "div", "le", "gt")},
    aten.relu.default: "relu",
    aten.where.self: "where",
}
POWERS = {1: "copy", 2: "square", 3: "cube"}
COPIES = (CONVERT, aten.clone.default, aten.alias.default, aten.expand.default)
VIEWS = (aten.view.default, aten.reshape.default, UNSAFE_VIEW, aten.unsqueeze.default, aten.squeeze.dim)
CONSTANTS = {aten.full.default: 1, aten.scalar_tensor.default: 0}  # the position of the value
ROW_SUMS = (aten.sum.dim_IntList, aten.mean.dim, aten.var_mean.correction)
GENERATORS = ("prims.inductor_random.default", "aten.full.default")
# Steps compute in fp32, which neither holds fp64 nor wraps around as integers do.
COMPUTED_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.bool)
# Bounds the recursion, and the size of a kernel.
DEEPEST = 64

Lead = tuple[Any, ...]  # the leading dimensions that a value is broadcast to; their product is the number of rows


def width_of(node: fx.Node) -> int | None:
    value = fake_value(node)
    return static_size(value.shape[-1]) if value.dim() else 1


def is_elementwise(node: fx.Node) -> bool:
    """Return whether Inductor can compute this node's inputs inside its kernel, rather than read them from memory."""
    return node.target in ROW_SUMS or torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target == CONVERT


def keeps_rows(node: fx.Node) -> bool:
    """Return whether a node is a view that only regroups the leading dimensions."""
    return node.target in VIEWS and width_of(node) is not None and width_of(node) == width_of(node.args[0])  # type: ignore[arg-type]


def without_views(node: Any) -> fx.Node:
    while keeps_rows(node):
        node = node.args[0]
    return node


def readers(node: fx.Node) -> list[fx.Node]:
    """Return a node's users, looking through views that keep its rows."""
    return [reader for user in node.users for reader in (readers(user) if keeps_rows(user) else [user])]


def side_by_side(node: fx.Node) -> list[Any]:
    """Return the pieces of a concatenation along the columns, as in a fused gate_up's gradient; else the node."""
    source = without_views(node)
    if source.target == aten.cat.default and len(source.args) == 2 and len(readers(source)) == 1:
        pieces: Any = source.args[0]
        along_columns = source.args[1] in (-1, fake_value(source).dim() - 1)
        if along_columns and all(
            (width_of(p) or 0) > 1 and fake_value(p).dtype == fake_value(source).dtype for p in pieces
        ):
            return list(pieces)
    return [node]


class Producers:
    """The steps by which one kernel computes some nodes, a row at a time, and the nodes that it reads to do so.

    The kernel has as many rows as `like`. Each call of `add` walks back from a node through the ops that a Program can
    express. A node that is anything else, or is in `barrier`, becomes an input and stays with Inductor.
    """

    def __init__(self, like: fx.Node, barrier: Collection[fx.Node] = (), row_sums: bool = True) -> None:
        self.rows, self.device = count_rows(fake_value(like)), fake_value(like).device
        self.barrier, self.row_sums = barrier, row_sums
        self.steps: list[Step] = []
        self.inputs: dict[int, fx.Node] = {}
        self.computed: dict[fx.Node, int] = {}  # the nodes computed here that have a value for every row
        self.absorbed: set[fx.Node] = set()  # every node computed here
        self._visited: dict[tuple[fx.Node, str], int] = {}
        self._depth = 0

    def add(self, node: fx.Node) -> int:
        """Return the step that holds the value of a node, which must have all the kernel's rows."""
        return self._visit(node, tuple(fake_value(node).shape[:-1]))

    def step(
        self, op: str, args: Iterable[int], width: int, dtype: torch.dtype = torch.float32, value: float = 0
    ) -> int:
        self.steps.append(Step(op, tuple(args), width, dtype, float(value)))
        return len(self.steps) - 1

    def has_all_rows(self, node: fx.Node) -> bool:
        return fake_value(node).dim() > 0 and statically_known_true(count_rows(fake_value(node)) == self.rows)

    def matrices(self) -> dict[fx.Node, int]:
        """Return the inputs that cost memory traffic, with their bytes per row."""
        return {
            without_views(node): self.bytes_per_row(index)
            for index, node in self.inputs.items()
            if self.steps[index].width > 1 and self.has_all_rows(node)
        }

    def bytes_per_row(self, index: int) -> int:
        return self.steps[index].width * self.steps[index].dtype.itemsize

    def cheapest_sources(self) -> list[frozenset[int]]:
        """Return, for each step, the steps from which another kernel gets its value by reading the fewest bytes."""
        storable = {index for node, index in self.computed.items() if fake_value(node).is_contiguous()}
        sources: list[frozenset[int]] = []
        for index, step in enumerate(self.steps):
            if index in self.inputs:
                best = frozenset([index] if self.has_all_rows(self.inputs[index]) else [])
            else:
                best = frozenset().union(*(sources[arg] for arg in step.args))
                read = sum(self.bytes_per_row(source) for source in best if self.steps[source].width > 1)
                if index in storable and (step.width == 1 or self.bytes_per_row(index) < read):
                    best = frozenset([index])
            sources.append(best)
        return sources

    def detours(self) -> set[fx.Node]:
        """Return the nodes at which the walk should have stopped, because going further back costs memory traffic.

        Take `softplus(x.float()).to(bfloat16)`. The walk stops at the softplus, which it does not know, so Inductor
        would write that out in fp32 for this kernel alone. Stopping at the first narrower value halves those bytes.
        """
        wide: set[int] = set()
        for node in self.matrices():
            inlined = (is_elementwise(node) or str(node.target) in GENERATORS) and self.absorbed.issuperset(
                readers(node)
            )
            if inlined and fake_value(node).dtype.itemsize == 4 and node not in self.barrier:
                wide |= {index for index, source in self.inputs.items() if without_views(source) is node}
        for index, step in enumerate(self.steps):
            if step.dtype.itemsize == 4 and not wide.isdisjoint(step.args):
                wide.add(index)
        return {
            node
            for node, index in self.computed.items()
            if not wide.isdisjoint(self.steps[index].args) and index not in wide
        }

    def why_read(self, node: fx.Node) -> str:
        """Return why the kernel reads one of its inputs from memory instead of computing it."""
        if node.op != "call_function":
            return "it is an input of the graph"
        if node in self.barrier:
            return "it has to be in memory first, or is cheaper to read than its own inputs"
        op = node.args[0].target if node.target is operator.getitem else node.target  # type: ignore[union-attr]
        if op not in (*POINTWISE, *COPIES, *VIEWS, *CONSTANTS, *ROW_SUMS, aten.pow.Tensor_Scalar):
            return f"the kernels do not compute {op}"
        return f"the kernels do not compute {op} with these shapes, strides, dtypes or arguments, or this far back"

    def program(self, outputs: Iterable[Output]) -> Program:
        return Program(tuple(self.steps), tuple(outputs))

    def _load(self, node: fx.Node, lead: Lead) -> str | None:
        """Return which of the LOADS finds a node's row for each row of the kernel, or None if none does."""
        if self.has_all_rows(node):
            return "input"
        sizes = fake_value(node).shape[:-1]
        if len(sizes) > len(lead):
            return None
        sizes = (1,) * (len(lead) - len(sizes)) + tuple(sizes)
        pattern = "".join(
            "b" if statically_known_true(mine == 1) else "x"
            for mine, all_ in zip(sizes, lead, strict=True)
            if not statically_known_true(all_ == 1)
        )
        return "tile" if "xb" not in pattern else "repeat" if "bx" not in pattern else None

    def _visit(self, node: Any, lead: Lead) -> int:
        if not isinstance(node, fx.Node):
            return self.step("constant", (), 1, value=node)
        full = self.has_all_rows(node)
        if full:
            lead = tuple(fake_value(node).shape[:-1])
        key = (node, "" if full else str(lead))
        if key not in self._visited:
            self._depth += 1
            index = self._compute(node, lead) if self._can_compute(node) else None
            self._depth -= 1
            if index is None:
                index = self.step(self._load(node, lead) or "", (), width_of(node) or 0, fake_value(node).dtype)
                self.inputs[index] = node
            else:
                self.absorbed.add(node)
                if full:
                    self.computed[node] = index
            self._visited[key] = index
        return self._visited[key]

    def _can_read(self, arg: Any, lead: Lead) -> bool:
        if not isinstance(arg, fx.Node):
            return isinstance(arg, int | float)
        value = fake_value(arg)
        if not isinstance(value, Tensor) or value.dtype not in TRITON_TYPES or value.device != self.device:
            return False
        coalesced = width_of(arg) == 1 or statically_known_true(value.stride(-1) <= 1)
        return bool(width_of(arg)) and coalesced and self._load(arg, lead) is not None

    def _can_compute(self, node: fx.Node) -> bool:
        return (
            node.op == "call_function"
            and node not in self.barrier
            and self._depth < DEEPEST
            and fake_value(node).dtype in COMPUTED_DTYPES
        )

    def _compute(self, node: Any, lead: Lead) -> int | None:
        """Add the steps of a node and return the last, or return None if a Program cannot express the node."""
        target, args, width, dtype = node.target, node.args, width_of(node) or 0, fake_value(node).dtype
        if target in CONSTANTS:
            value = args[CONSTANTS[target]]
            return self.step("constant", (), 1, dtype, value) if width == 1 and isinstance(value, int | float) else None
        if target is operator.getitem and args[0].target == aten.var_mean.correction:
            return self._row_statistic(node, args[0], lead, variance=args[1] == 0)
        if target in ROW_SUMS:
            return self._row_statistic(node, node, lead, variance=False)
        if target in VIEWS:
            readable = keeps_rows(node) and self.has_all_rows(args[0]) and self._can_read(args[0], lead)
            return self._visit(args[0], lead) if readable else None
        if target in COPIES:
            op, args = "copy", args[:1]
        elif target == aten.pow.Tensor_Scalar and args[1] in POWERS:
            op, args = POWERS[args[1]], args[:1]
        elif target in POINTWISE and not node.kwargs and (len(args) < 3 or target == aten.where.self):  # no `alpha`
            op = POINTWISE[target]
        else:
            return None
        if dtype == torch.bool and op not in ("copy", "le", "gt"):
            return None
        if not all(self._can_read(arg, lead) for arg in args):
            return None
        return self.step(op, [self._visit(arg, lead) for arg in args], width, dtype)

    def _row_statistic(self, node: fx.Node, reduction: Any, lead: Lead, variance: bool) -> int | None:
        """Add the steps of a sum, mean or variance over the last axis that keeps that axis; decline any other."""
        source = reduction.args[0]
        if not (
            self.row_sums and self.has_all_rows(source) and self.has_all_rows(node) and self._can_read(source, lead)
        ):
            return None
        width = width_of(source) or 0
        last_axis = len(reduction.args) > 1 and list(reduction.args[1] or ()) in ([-1], [fake_value(source).dim() - 1])
        if not last_axis or fake_value(node).dim() != fake_value(source).dim() or not 1 < width <= WIDEST_ROW_SUM:
            return None
        if reduction.kwargs.get("dtype") not in (None, torch.float32):
            return None
        self.absorbed.add(reduction)
        dtype, values = fake_value(node).dtype, self._visit(source, lead)
        if reduction.target == aten.sum.dim_IntList:
            return self.step("sum", [values], 1, dtype)
        if not variance:
            return self._average(values, width, dtype)
        centred = self.step("sub", [values, self._average(values, width, torch.float32)], width)
        correction = reduction.kwargs.get("correction")
        return self._average(
            self.step("square", [centred], width), width - (1 if correction is None else correction), dtype
        )

    def _average(self, values: int, count: float, dtype: torch.dtype) -> int:
        return self.step("div", [self.step("sum", [values], 1), self.step("constant", (), 1, value=count)], 1, dtype)
