"""fp8pass::batch: independent calls of our generated kernels, made with as few launches as their warps allow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fp8pass._torch import encoding
from fp8pass._torch.tensors import Op
from fp8pass.kernels.codegen.batch import Batch
from fp8pass.kernels.launch import EAGER, Runtime
from fp8pass.ops.library import define, launcher_of


def encode_calls(nodes: Sequence[Any]) -> tuple[str, list[fx.Node]]:
    """Return the arguments of a batch that stands for some nodes: their calls as text, and their inputs."""
    calls = [[node.target.name().partition("::")[2], *node.args] for node in nodes]
    return encoding.encode(calls, lambda value: isinstance(value, fx.Node))[:2]


def decode_calls(calls: str, inputs: Sequence[Any]) -> list[tuple[Op, list[Any]]]:
    """Return each call's op and arguments."""
    return [(getattr(torch.ops.fp8pass, name).default, args) for name, *args in encoding.decode(calls, inputs)]


def _results(calls: str, inputs: Sequence[Any], bind: Callable[[Any], Callable[..., Any]] = lambda op: op) -> list[Any]:
    results = [bind(op)(*args) for op, args in decode_calls(calls, inputs)]
    return [tensor for result in results for tensor in (result if isinstance(result, list) else [result])]


def _launch(calls: str, inputs: Sequence[Tensor], runtime: Runtime = EAGER) -> list[Any]:
    batch = Batch(runtime)
    results = _results(calls, inputs, lambda op: lambda *args: launcher_of(op)(*args, batch))
    batch.flush()
    return results


BATCH = define("batch(str calls, Tensor[] inputs) -> Tensor[]", _results, _launch, _results)
