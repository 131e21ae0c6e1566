"""Separates compiling a model from running it, which `torch.compile` does in one call."""

from collections.abc import Callable
from contextlib import suppress
from unittest import mock

from torch._functorch import config as autograd_config
from torch._inductor.output_code import CompiledFxGraph


class _ReachedCompiledCode(Exception):
    pass


def _interrupt(*_: object) -> None:
    raise _ReachedCompiledCode


def compile_only(forward: Callable[[], object]) -> None:
    """Compiles the first graph that `forward` reaches, and its backward, and stops before either runs."""
    with (
        autograd_config.patch(force_non_lazy_backward_lowering=True),
        mock.patch.object(CompiledFxGraph, "__call__", _interrupt),
        suppress(_ReachedCompiledCode),
    ):
        forward()
