"""What the names in a function stand for in one model, found without running any of the model's code.

The answers are guesses, which only say where fusion is worth a try.
"""

from __future__ import annotations

import ast
import functools
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from normsurgery.surgery.fuse.source import Source
from normsurgery.surgery.swap.parents import children_of

CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict, list, tuple)


def resolve(
    node: ast.expr, function: FunctionType, source: Source, given: dict[str, list[object]]
) -> list[object]:
    """Every object that the expression may stand for. `given` has those of some local variables."""

    def candidates(node: ast.expr, seen: tuple[str, ...]) -> list[object]:
        match node:
            case ast.Name(name) if name in given:
                return given[name]
            case ast.Name(name) if name in _bindings(source.tree):
                values = _bindings(source.tree)[name] if name not in seen else []
                return [each for value in values for each in candidates(value, (*seen, name))]
            case ast.Name(name):
                return _outer_variable(function, name)
            case ast.Attribute(value, name):
                if name.startswith("__") and not name.endswith("__"):
                    name = f"_{source.class_name.lstrip('_')}{name}"
                return [each for holder in candidates(value, seen) for each in _attribute(holder, name)]
            case ast.Subscript(value, index):
                return [each for holder in candidates(value, seen) for each in items(holder, index)]
            case ast.Call(ast.Name("reversed" | "list" | "tuple" as name), [value]):
                direction = -1 if name == "reversed" else 1
                return [items(holder)[::direction] for holder in candidates(value, seen)]
        return []

    return candidates(node, ())


def items(holder: object, index: Any = None) -> list[object]:
    """Return the items of a container that the expression `index` may select."""
    if not isinstance(holder, CONTAINERS):
        return []
    named = children_of(holder) if isinstance(holder, nn.Module) else {}
    every = list(named.values() if isinstance(holder, nn.Module) else holder)
    try:
        if isinstance(index, ast.Slice):
            bounds = [part and ast.literal_eval(part) for part in (index.lower, index.upper, index.step)]
            chosen = every[slice(*bounds)]  # type: ignore[arg-type]
            return [nn.Sequential(*chosen) if type(holder) is nn.Sequential else chosen]
        key = ast.literal_eval(index)
        return [named[key] if isinstance(key, str) else every[key]]
    except (ValueError, TypeError):  # not a constant, so it may be any of them
        return [holder] if isinstance(index, ast.Slice) else every
    except LookupError:
        return []


@functools.lru_cache(maxsize=1024)
def _bindings(tree: ast.FunctionDef) -> dict[str, list[ast.expr]]:
    """Return the expressions that each local variable is given."""
    bindings: dict[str, list[ast.expr]] = {}

    def bind(target: ast.expr, value: ast.expr) -> None:
        match target, value:
            case ast.Name(name), _:
                bindings.setdefault(name, []).append(value)
            case ast.Tuple(targets), ast.Tuple(values):
                for pair in zip(targets, values):
                    bind(*pair)
            case ast.Tuple(targets), _:
                for index, item in enumerate(targets):
                    bind(item, ast.Subscript(value, ast.Constant(index)))

    def any_item(iterable: ast.expr) -> ast.expr:
        match iterable:
            case ast.Call(ast.Name("zip"), values):
                return ast.Tuple([any_item(value) for value in values])
            case ast.Call(ast.Name("enumerate"), [values, *_]):
                return ast.Tuple([ast.Constant(0), any_item(values)])
        return ast.Subscript(iterable, ast.Name("any"))

    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            bind(node.targets[0], node.value)
        elif isinstance(node, ast.For):
            bind(node.target, any_item(node.iter))
    return bindings


def _outer_variable(function: FunctionType, name: str) -> list[object]:
    code = function.__code__
    if name in code.co_freevars:
        try:
            return [(function.__closure__ or ())[code.co_freevars.index(name)].cell_contents]
        except ValueError:  # it has no value yet
            return []
    is_global = name not in code.co_varnames + code.co_cellvars and name in function.__globals__
    return [function.__globals__[name]] if is_global else []


def _attribute(holder: object, name: str) -> list[object]:
    if isinstance(holder, nn.Module) and name in children_of(holder):
        return [children_of(holder)[name]]
    if isinstance(holder, nn.Module | ModuleType) and name in vars(holder):
        return [vars(holder)[name]]
    if not isinstance(holder, nn.Module | type):
        return []
    cls = holder if isinstance(holder, type) else type(holder)
    member = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
    if type(member) is FunctionType:
        return [member if holder is cls else MethodType(member, holder)]
    return [member.__func__] if isinstance(member, staticmethod) else []
