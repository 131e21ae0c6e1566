"""Compile the end of a `forward` that loops over its blocks and then computes a loss, as nanoGPT's does.

Dynamo gives up on a whole function at a graph break inside a loop, so it cannot compile the head and the loss of such
a model without also unrolling the blocks. Here the function is cut in two at the end of the loop, and the second half
is compiled. Both halves are made from the source file, and only if that still compiles to the code that is running.
"""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import re
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

_LOOPS = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp)
_SCOPED = (ast.Global, ast.Nonlocal, ast.Yield, ast.YieldFrom)
_TAIL = "fp8pass_tail"
CROSS_ENTROPY = re.compile("cross_?entropy|nll_?loss|criterion|loss_f", re.IGNORECASE)


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _names(statements: Sequence[ast.AST]) -> list[ast.Name]:
    return [node for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Name)]


def _mentions_loss(statement: ast.stmt) -> bool:
    words = (getattr(node, "id", None) or getattr(node, "attr", "") for node in ast.walk(statement))
    return any(map(CROSS_ENTROPY.search, words))


def _has_loop(statement: ast.stmt) -> bool:
    return any(isinstance(node, _LOOPS) for node in ast.walk(statement))


class Source(NamedTuple):
    """A function and the text of its file."""

    function: Any  # a plain function, which mypy would take for a method here
    text: str

    def parse(self) -> tuple[ast.Module, ast.FunctionDef | None]:
        """The file's tree, and the function's definition in it. A decorated definition is not found."""
        code, tree = self.function.__code__, ast.parse(self.text)
        definitions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
        return tree, next((d for d in definitions if (d.name, d.lineno) == (code.co_name, code.co_firstlineno)), None)

    def code_in(self, tree: ast.Module) -> types.CodeType:
        """Compile the file without running it, so that the function has its true scopes, and pick the function out."""
        own = self.function.__code__
        file = compile(ast.fix_missing_locations(tree), own.co_filename, "exec", dont_inherit=True)
        return next(c for c in _codes(file) if (c.co_name, c.co_firstlineno) == (own.co_name, own.co_firstlineno))

    def function_in(self, tree: ast.Module) -> types.FunctionType:
        code, own = self.code_in(tree), self.function
        cells = dict(zip(own.__code__.co_freevars, own.__closure__ or (), strict=True))
        return types.FunctionType(code, own.__globals__, closure=tuple(cells[name] for name in code.co_freevars))


class Split(NamedTuple):
    """A `forward`, and how many of its statements come before its tail."""

    source: Source
    cut: int

    def _tail(self, parameters: Sequence[str]) -> types.FunctionType:
        tree, definition = self.source.parse()
        assert definition is not None
        definition.args = ast.arguments([], [ast.arg(name) for name in parameters], None, [], [], None, [])
        definition.body = definition.body[self.cut :]
        return self.source.function_in(tree)

    def forward(self, compiler: Callable[..., Any]) -> types.FunctionType:
        """A function that does what `forward` does, with its tail compiled."""
        tree, definition = self.source.parse()
        assert definition is not None
        own = self.source.function
        first = own.__code__.co_varnames[0]  # `super()` reads it without naming it
        mentioned = dict.fromkeys([first, *(name.id for name in _names(definition.body[self.cut :]))])
        shared = [name for name in mentioned if name in (*own.__code__.co_varnames, *own.__code__.co_cellvars)]
        compiled = functools.cache(lambda parameters: compiler(self._tail(parameters)))

        def run_tail(variables: dict[str, Any]) -> Any:
            bound = tuple(name for name in shared if name in variables)  # which can depend on the branches taken
            return compiled(bound)(*(variables[name] for name in bound))

        handover = ast.parse(f"return {_TAIL}(locals())").body[0]
        for node in ast.walk(handover):
            ast.copy_location(node, definition.body[self.cut])
        definition.body.insert(self.cut, handover)  # the rest stays, so that its variables are still local
        definition.args.kwonlyargs.append(ast.arg(_TAIL))
        definition.args.kw_defaults.append(None)
        function = self.source.function_in(tree)
        function.__defaults__ = own.__defaults__
        function.__kwdefaults__ = {**(own.__kwdefaults__ or {}), _TAIL: run_tail}
        return function


def _definition(forward: Any) -> tuple[Source, ast.FunctionDef] | None:
    """The definition of a plain function, if its file is at hand and has not changed."""
    if not inspect.isfunction(forward) or hasattr(forward, "__wrapped__"):
        return None
    source = Source(forward, "".join(linecache.getlines(forward.__code__.co_filename, forward.__globals__)))
    try:
        tree, definition = source.parse()
        unchanged = definition is not None and source.code_in(tree) == forward.__code__
    except SyntaxError:
        return None
    return (source, definition) if unchanged and definition is not None else None


def has_loop(forward: Any) -> bool:
    """Whether a function may have a loop of its own. If its loops are all in helpers, Dynamo needs no cut."""
    found = _definition(forward)
    return found is None or any(map(_has_loop, found[1].body))


def split(forward: Any) -> Split | None:
    """Cut a function after the last loop that comes before its cross-entropy, if that cannot change what it does."""
    if (found := _definition(forward)) is None:
        return None
    source, definition = found
    body, code = definition.body, forward.__code__
    loss = max((index for index, statement in enumerate(body) if _mentions_loss(statement)), default=0)
    cut = max((index + 1 for index, statement in enumerate(body[:loss]) if _has_loop(statement)), default=0)
    rebinds_cell = any(
        name.id in code.co_cellvars and not isinstance(name.ctx, ast.Load) for name in _names(body[cut:])
    )
    reads_scope = any(name.id in ("locals", "vars", "eval", "exec") or name.id[:2] == "__" for name in _names(body))
    scoped = any(isinstance(node, _SCOPED) for node in ast.walk(definition))
    return Split(source, cut) if cut and code.co_argcount and not (rebinds_cell or reads_scope or scoped) else None
