"""Programs: the arithmetic that a kernel does on its way to FP8, and what that arithmetic means in PyTorch.

Every value is a matrix with one row per token, and either a static width or one column that broadcasts. Each step
computes in fp32 and rounds to its own dtype, as eager PyTorch does. So where a kernel starts or ends moves a result
only by its last bits: on the GPU, division and tanh are approximate, and a sum's order follows the tiling.
"""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fp8pass._torch.tensors import count_rows


class Operation(NamedTuple):
    reference: Callable[..., Tensor]
    triton: str


OPERATIONS = {
    "copy": Operation(lambda x: x, "{0}"),
    "add": Operation(operator.add, "{0} + {1}"),
    "sub": Operation(operator.sub, "{0} - {1}"),
    "mul": Operation(operator.mul, "{0} * {1}"),
    "div": Operation(operator.truediv, "{0} * reciprocal({1})"),
    "neg": Operation(operator.neg, "{0} * -1.0"),
    "reciprocal": Operation(torch.reciprocal, "reciprocal({0})"),
    "square": Operation(torch.square, "{0} * {0}"),
    "cube": Operation(lambda x: x * x * x, "{0} * {0} * {0}"),
    "sqrt": Operation(torch.sqrt, "tl.sqrt({0})"),
    "rsqrt": Operation(torch.rsqrt, "tl.rsqrt({0})"),
    "exp": Operation(torch.exp, "exp({0})"),
    "sigmoid": Operation(torch.sigmoid, "reciprocal(1.0 + exp({0} * -1.0))"),
    "tanh": Operation(torch.tanh, "tanh({0})"),
    "erf": Operation(torch.erf, "tl.erf({0})"),
    "relu": Operation(torch.relu, "tl.where({0} < 0, 0.0, {0})"),
    "le": Operation(operator.le, "{0} <= {1}"),
    "gt": Operation(operator.gt, "{0} > {1}"),
    "where": Operation(lambda mask, a, b: torch.where(mask != 0, a, b), "tl.where({0} != 0, {1}, {2})"),
}


# Steps that read the next input. An "input" has every row. The others have fewer: "repeat" gives each to a run of
# consecutive rows (a per-sample modulation), and "tile" cycles through them (a norm's weight).
LOADS = ("input", "repeat", "tile")


class Step(NamedTuple):
    """`op` is one of LOADS, "constant" (`value`), "sum" (over a row) or a key of OPERATIONS."""

    op: str
    args: tuple[int, ...]
    width: int
    dtype: torch.dtype
    value: float = 0.0


class Output(NamedTuple):
    """What a kernel writes.

    "store": one step, as `dtype`. "quantize": its steps side by side, as data and then row scales.
    "column_sum": partial fp32 sums of one step over the rows, which the caller adds up.
    `overwrites` is the position of an input that nothing reads afterwards, and whose memory a stored value may take.
    """

    kind: Literal["store", "quantize", "column_sum"]
    steps: tuple[int, ...]
    dtype: torch.dtype
    exact_scale: bool = False
    overwrites: int | None = None


class Program(NamedTuple):
    steps: tuple[Step, ...]
    outputs: tuple[Output, ...]

    def width(self, output: Output) -> int:
        return sum(self.steps[index].width for index in output.steps)

    def has(self, kind: str) -> bool:
        """Whether there is a step or an output of this kind."""
        return any(step.op == kind for step in self.steps) or any(output.kind == kind for output in self.outputs)

    def loads(self) -> list[str]:
        return [step.op for step in self.steps if step.op in LOADS]

    def rows(self, inputs: Sequence[Any]) -> Any:
        return count_rows(inputs[self.loads().index("input")])

    def encode(self) -> str:
        return json.dumps(self, default=lambda dtype: str(dtype).removeprefix("torch."), separators=(",", ":"))


@functools.cache
def decode(text: str) -> Program:
    steps, outputs = json.loads(text)
    return Program(
        tuple(Step(op, tuple(args), width, getattr(torch, dtype), value) for op, args, width, dtype, value in steps),
        tuple(Output(kind, tuple(indices), getattr(torch, dtype), *rest) for kind, indices, dtype, *rest in outputs),
    )


def input_step(tensor: Any) -> Step:
    return Step("input", (), int(tensor.shape[-1]), tensor.dtype)


def evaluate(program: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return the fp32 value of every step. The inputs' leading dimensions together are the rows."""
    rows, device = program.rows(inputs), inputs[0].device
    remaining = iter(inputs)
    values: list[Tensor] = []
    for step in program.steps:
        args = [values[index] for index in step.args]
        if step.op in LOADS:
            source = next(remaining)
            value = source.reshape(count_rows(source), step.width)
            if len(value) not in (1, rows):
                times = rows // len(value)
                value = value.repeat_interleave(times, 0) if step.op == "repeat" else value.repeat(times, 1)
        elif step.op == "constant":
            value = torch.tensor(step.value, dtype=torch.float32, device=device)
        elif step.op == "sum":
            value = args[0].sum(1, keepdim=True)
        else:
            value = OPERATIONS[step.op].reference(*args)
        values.append(value.to(step.dtype).float().expand(rows, step.width))
    return values
