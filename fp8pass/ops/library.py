"""How every op of the `fp8pass` namespace is registered, and what keeps torch's compile caches from going stale."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fp8pass._torch import inductor, untested_version, wrapper
from fp8pass._torch.tensors import Op, outside_tracing
from fp8pass.recipes import Recipe
from fp8pass.report import warn

LIBRARY = torch.library.Library("fp8pass", "DEF")
_LAUNCHERS: dict[Op, Callable[..., Any]] = {}
_UNREGISTERED: list[Op] = []
# The tensor subclasses of frozen/ and distributed/ are among these, because the compiler traces through them.
_GENERATORS = ("formats", "recipes", "_torch/*", "kernels/**/*", "ops/**/*", "passes/**/*", "frozen/*", "distributed/*")


@functools.cache
def source_hash() -> str:
    """Return a hash of the version, and of the files that decide what code a graph compiles to.

    torch's compile caches see an op's arguments but not its body, so the hash is passed as an argument.
    """
    digest, package = hashlib.sha256(), Path(__file__).parents[1]
    for path in sorted(path for pattern in ("_version", *_GENERATORS) for path in package.glob(f"{pattern}.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def encode_recipe(recipe: Recipe) -> str:
    return json.dumps({"recipe": recipe.to_dict(), "source": source_hash()}, separators=(",", ":"))


@functools.cache
def decode_recipe(text: str) -> Recipe:
    return Recipe.from_dict(json.loads(text)["recipe"])


def define(
    schema: str,
    reference: Callable[..., Any],
    launcher: Callable[..., Any] | None = None,
    fake: Callable[..., Any] | None = None,
    *tags: torch.Tag,
    cuda: Callable[..., Any] | None = None,
    keeps_results: bool = False,
) -> Op:
    """Register `fp8pass::<schema>`, and return the op.

    An op with a `fake` is opaque to the compiler, so the partitioner saves or recomputes its data and scales together.
    An op without one is made of other ops, and autograd traces through `reference`.

    Args:
        reference: Computes the op on the CPU, and on every device if neither `launcher` nor `cuda` is given.
        launcher: Computes it on a GPU through a `Runtime`. Inductor writes its launches into the generated code.
        fake: Allocates its results, for tracing.
        tags: Say which strides it needs. By default it takes any.
        cuda: Computes it on a GPU in place of a launcher. Compiled code calls it through Python.
        keeps_results: It returns the same tensors again, so compiled code must not use their memory for anything else.
    """
    name = LIBRARY.define(schema, tags=(*(tags or [torch.Tag.flexible_layout]), torch.Tag.pt2_compliant_tag))
    op = getattr(torch.ops.fp8pass, name).default
    if fake is None:
        LIBRARY.impl(name, reference, "CompositeImplicitAutograd")
        return op
    if on_gpu := launcher or cuda:
        LIBRARY.impl(name, on_gpu, "CUDA")
    LIBRARY.impl(name, reference, "CPU" if on_gpu else "CompositeExplicitAutograd")

    def traced(*args: Any, **kwargs: Any) -> Any:
        """Whatever compiles an op traces it first, even a saved graph that none of our functions has seen."""
        register_with_inductor()
        if keeps_results:
            wrapper.never_overwrite_results(op)
        return fake(*args, **kwargs)

    torch.library.register_fake(op, traced, lib=LIBRARY)
    if launcher is not None:
        _LAUNCHERS[op] = launcher
    if launcher is not None or "ScalarType " in schema:  # an AOTInductor package garbles a dtype without our lowering
        _UNREGISTERED.append(op)
    return op


def launcher_of(op: Op) -> Callable[..., Any]:
    return _LAUNCHERS[op]


@functools.cache
def _first_use_of_inductor() -> None:
    inductor.add_to_cache_keys(source_hash())
    if note := untested_version():
        warn(note)


def register_with_inductor() -> None:
    """From now on compiled code launches the kernels of every op defined so far directly, with no Python dispatch."""
    while _UNREGISTERED:
        op = _UNREGISTERED.pop()
        with outside_tracing():  # this may be what imports Inductor
            wrapper.launch_from_wrapper(op, _LAUNCHERS.get(op), warn)
            _first_use_of_inductor()
