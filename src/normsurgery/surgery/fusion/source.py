"""The syntax tree of a running function, and a function from another tree in the same surroundings."""

from __future__ import annotations
import __future__

import ast
import functools
import inspect
import linecache
import warnings
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from normsurgery.surgery.fusion.flow import Flow

RUN = "_normsurgery"  # the one name that is added to the model's code
# These see or set local variables behind the tree's back.
_INTROSPECTIVE = {"locals", "vars", "eval", "exec", "dir", "breakpoint", "f_locals", RUN}
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Source(NamedTuple):
    tree: ast.FunctionDef
    flow: Flow
    class_name: str  # that private names are mangled with


def source_of(function: Any) -> Source | None:
    """None unless the text on file compiles to the very code that is running."""
    if type(function) is not FunctionType:
        return None
    linecache.lazycache(function.__code__.co_filename, function.__globals__)
    return _source(function.__code__, function.__code__.co_filename)


def can_rewrite(function: Any) -> bool:
    if type(function) is not FunctionType or function.__code__.co_flags & _SUSPENDS:
        return False
    is_introspective = any(
        _INTROSPECTIVE.intersection(code.co_names) for code in codes_within(function.__code__)
    )
    return not is_introspective and source_of(function) is not None


def function_like(original: FunctionType, tree: ast.FunctionDef, class_name: str = "_", **added: Any) -> Any:
    """A function from `tree`, with the globals, the closure and the defaults of `original`, and `added` variables."""
    old = original.__code__
    cells = dict(zip(old.co_freevars, original.__closure__ or ()))
    cells |= {name: CellType(value) for name, value in added.items()}
    free = [name for name in cells if name != "__class__"]
    # Scopes like those that it was written in. They are compiled, never run.
    declared = "pass" if class_name in free else f"global {class_name}"
    scopes: Any = ast.parse(f"def outer({', '.join(free)}):\n {declared}\n class {class_name}: pass")
    scopes.body[0].body[1].body = [tree]
    tree.decorator_list = []
    compiled = _compile(ast.fix_missing_locations(scopes), old.co_filename, _future(old))
    place = tree.name, tree.lineno
    new = next(code for code in codes_within(compiled) if (code.co_name, code.co_firstlineno) == place)
    closure = tuple(cells[name] for name in new.co_freevars)
    function = FunctionType(new, original.__globals__, None, original.__defaults__, closure)
    function.__kwdefaults__ = original.__kwdefaults__
    return function


@functools.lru_cache(maxsize=4096)
def _source(code: CodeType, filename: str) -> Source | None:
    """Code objects refer to no class and no variable, so this cache keeps no model alive."""
    linecache.checkcache(filename)
    module = _parsed("".join(linecache.getlines(filename)))
    for top in module.body if module else ():
        if _first_line(top) <= code.co_firstlineno <= (top.end_lineno or 0):
            # A notebook compiles each statement on its own.
            if any(code in _codes(tree, filename, _future(code)) for tree in (module, top)):
                return _find(top, code, "_")
    return None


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
    module = tree if isinstance(tree, ast.Module) else ast.Module([tree], [])
    try:
        return list(codes_within(_compile(module, filename, flags)))
    except SyntaxError:
        return []


def _compile(tree: ast.Module, filename: str, flags: int) -> CodeType:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return compile(tree, filename, "exec", flags, dont_inherit=True)


def _future(code: CodeType) -> int:
    return code.co_flags & __future__.annotations.compiler_flag


def codes_within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_within(constant)


def _first_line(node: Any) -> int:
    return min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", ()))])


def _find(node: ast.AST, code: CodeType, class_name: str) -> Source | None:
    place = code.co_name, code.co_firstlineno
    if isinstance(node, ast.FunctionDef) and (node.name, _first_line(node)) == place:
        return Source(node, Flow(node), class_name)
    class_name = node.name if isinstance(node, ast.ClassDef) else class_name
    children = (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr))
    return next(filter(None, (_find(child, code, class_name) for child in children)), None)
