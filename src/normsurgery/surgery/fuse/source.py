"""The syntax tree of a running function."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from normsurgery.notices import silenced
from normsurgery.surgery.functions import RUN, codes_within, compiled, future_flags
from normsurgery.surgery.fuse.flow import Flow

# These see or set local variables behind the tree's back.
_INTROSPECTIVE = {"locals", "vars", "eval", "exec", "dir", "breakpoint", "f_locals", RUN}
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Source(NamedTuple):
    tree: ast.FunctionDef
    flow: Flow
    class_name: str  # that private names are mangled with


def source_of(function: object) -> Source | None:
    """Return None unless the text on file compiles to the very code that is running."""
    if type(function) is not FunctionType:
        return None
    linecache.lazycache(function.__code__.co_filename, function.__globals__)
    return _source(function.__code__, function.__code__.co_filename)


def can_rewrite(function: object) -> bool:
    if type(function) is not FunctionType or function.__code__.co_flags & _SUSPENDS:
        return False
    is_introspective = any(
        _INTROSPECTIVE.intersection(code.co_names) for code in codes_within(function.__code__)
    )
    return not is_introspective and source_of(function) is not None


@functools.lru_cache(maxsize=4096)
def _source(code: CodeType, filename: str) -> Source | None:
    """Code objects refer to no class and no variable, so this cache keeps no model alive."""
    linecache.checkcache(filename)
    module = _parsed("".join(linecache.getlines(filename)))
    for top in module.body if module else ():
        if _first_line(top) <= code.co_firstlineno <= (top.end_lineno or 0):
            # A notebook compiles each statement on its own.
            if any(code in _codes(tree, filename, future_flags(code)) for tree in (module, top)):
                return _find(top, code, "_")
    return None


@functools.lru_cache(maxsize=32)
def _parsed(text: str) -> ast.Module | None:
    try:
        with silenced():  # the import has given any warnings
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return None


@functools.lru_cache(maxsize=32)
def _codes(tree: ast.Module, filename: str, flags: int) -> list[CodeType]:
    module = tree if isinstance(tree, ast.Module) else ast.Module([tree], [])
    try:
        return list(codes_within(compiled(module, filename, flags)))
    except SyntaxError:
        return []


def _first_line(node: Any) -> int:
    return min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", ()))])


def _find(node: ast.AST, code: CodeType, class_name: str) -> Source | None:
    place = code.co_name, code.co_firstlineno
    if isinstance(node, ast.FunctionDef) and (node.name, _first_line(node)) == place:
        return Source(node, Flow(node), class_name)
    class_name = node.name if isinstance(node, ast.ClassDef) else class_name
    children = (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr))
    return next(filter(None, (_find(child, code, class_name) for child in children)), None)
