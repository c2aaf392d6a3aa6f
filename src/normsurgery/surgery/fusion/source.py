"""The syntax tree of a running function, and a function from a changed copy of that tree."""

from __future__ import annotations
import __future__

import ast
import functools
import inspect
import linecache
import warnings
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

# A new keyword parameter, since neither the class nor the globals may change.
RUNTIME = "_normsurgery"
# These see or set local variables behind the tree's back.
_INTROSPECTIVE = {"locals", "vars", "eval", "exec", "dir", "breakpoint", "f_locals", RUNTIME}


class Source(NamedTuple):
    function: Any  # under any decorators
    tree: ast.FunctionDef
    nodes: list[ast.AST]  # as `ast.walk` gives them, so that a position names a node in any copy
    class_name: str  # that private names are mangled with


@functools.cache
def source_of(decorated: Callable) -> Source | None:
    """None unless the text on file compiles to the very code that is running."""
    function = inspect.unwrap(decorated) if type(decorated) is FunctionType else None
    if type(function) is not FunctionType:
        return None
    code = function.__code__
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        return None
    module = _parsed("".join(linecache.getlines(code.co_filename, function.__globals__)))
    for top in module.body if module else ():
        if _first_line(top) <= code.co_firstlineno <= (top.end_lineno or 0):
            # A notebook compiles each statement on its own.
            if code in _codes(module, code.co_filename, _future(code)) or code in _codes(
                top, code.co_filename, _future(code)
            ):
                return _find(top, function, "_")
    return None


def can_rewrite(source: Source) -> bool:
    return not any(
        getattr(node, "id", None) in _INTROSPECTIVE or getattr(node, "attr", None) == "f_locals"
        for node in source.nodes
    )


def rebuilt(decorated: Callable, source: Source, tree: ast.FunctionDef, runtime: Any) -> Callable | None:
    """A copy of the function and its decorators, with `tree` at the centre and `runtime` as a default."""
    function, old = source.function, source.function.__code__
    tree.args.kwonlyargs.append(ast.arg(RUNTIME))
    tree.args.kw_defaults.append(None)
    free = [name for name in old.co_freevars if name != "__class__"]
    # Scopes like those that it was written in. They are compiled, never run.
    declared = "pass" if source.class_name in free else f"global {source.class_name}"
    scopes: Any = ast.parse(f"def outer({', '.join(free)}):\n {declared}\n class {source.class_name}: pass")
    scopes.body[0].body[1].body = [tree]
    code = list(_within(_compile(ast.fix_missing_locations(scopes), old.co_filename, _future(old))))
    new = next(
        each
        for each in code
        if (each.co_name, each.co_firstlineno) == (old.co_name, old.co_firstlineno)
        and RUNTIME in each.co_varnames
    )
    cells = dict(zip(old.co_freevars, function.__closure__ or ()))
    if not cells.keys() >= set(new.co_freevars):
        return None
    inner = FunctionType(
        new, function.__globals__, None, function.__defaults__, tuple(cells[n] for n in new.co_freevars)
    )
    inner.__kwdefaults__ = {**(function.__kwdefaults__ or {}), RUNTIME: runtime}
    return _decorated_like(decorated, inner)


def _decorated_like(function: Any, inner: FunctionType) -> Callable | None:
    """Each decorator's wrapper is copied, with the next copy in its closure."""
    wrapped = getattr(function, "__wrapped__", None)
    if wrapped is None:
        return inner
    if type(function) is not FunctionType or (replacement := _decorated_like(wrapped, inner)) is None:
        return None
    holds = [CellType() != cell and cell.cell_contents is wrapped for cell in function.__closure__ or ()]
    if not any(holds):
        return None
    closure = tuple(
        CellType(replacement) if held else cell for cell, held in zip(function.__closure__ or (), holds)
    )
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@functools.lru_cache(maxsize=32)
def _parsed(text: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the import has given them
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return None


@functools.lru_cache(maxsize=32)
def _codes(tree: Any, filename: str, flags: int) -> list[CodeType]:
    try:
        return list(
            _within(
                _compile(tree if isinstance(tree, ast.Module) else ast.Module([tree], []), filename, flags)
            )
        )
    except SyntaxError:
        return []


def _compile(tree: ast.Module, filename: str, flags: int) -> CodeType:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return compile(tree, filename, "exec", flags, dont_inherit=True)


def _future(code: CodeType) -> int:
    return code.co_flags & __future__.annotations.compiler_flag


def _within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _within(constant)


def _first_line(node: Any) -> int:
    return min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", ()))])


def _find(node: ast.AST, function: FunctionType, class_name: str) -> Source | None:
    code = function.__code__
    if isinstance(node, ast.FunctionDef) and (node.name, _first_line(node)) == (
        code.co_name,
        code.co_firstlineno,
    ):
        return Source(function, node, list(ast.walk(node)), class_name)
    class_name = node.name if isinstance(node, ast.ClassDef) else class_name
    children = (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr))
    return next(filter(None, (_find(child, function, class_name) for child in children)), None)
