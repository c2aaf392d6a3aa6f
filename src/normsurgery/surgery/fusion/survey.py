"""What the calls in a function would call, for one module. This only says where fusion is worth a try."""

from __future__ import annotations

import ast
import dis
import functools
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from normsurgery._compat import members
from normsurgery.surgery.activations import activation_of, is_sigmoid
from normsurgery.surgery.fusion.deferred import function_of
from normsurgery.surgery.fusion.source import Source, can_rewrite, source_of
from normsurgery.surgery.recognise import kind_of

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict, list, tuple)
DEEPEST = 3  # helpers in helpers, or methods in methods
Path = tuple[int, ...]  # of a node, and then of nodes in what that one calls


class Role(NamedTuple):
    kind: str  # "rows", "groups", "activation", "sigmoid", "identity", "sequence", "helper", "method" or "other"
    function: Callable | None = None
    is_bound: bool = False
    inner: Roles = ()


Roles = tuple[tuple[int, Role], ...]  # by a node's position in `Source.nodes`, or a module's in a Sequential


class Survey:
    """`roles` is the same for equal blocks. `callees` has the objects themselves."""

    def __init__(self, module: nn.Module, forward: Callable | None) -> None:
        """With no `forward`, it is a Sequential's."""
        self.callees: dict[Path, list[Any]] = {}
        self.roles = self._sequence(module, ()) if forward is None else self._function(forward, module, ())

    def _function(self, function: Callable, owner: Any, path: Path) -> Roles:
        source = source_of(function)
        if source is None or len(path) > DEEPEST:
            return ()
        names, found = _Names(source, owner), []
        for index, callee, methods in _calls(function):
            objects = names.resolve(callee)
            if objects and (role := self._role(objects, (*path, index))).kind != "other":
                found.append((index, role))
            for position, name in methods:
                method = getattr(type(owner), name, None)
                if type(method) is FunctionType and method is not function and _may_call_norms(method, owner):
                    inner = self._function(method, owner, (*path, position))
                    found += [(position, Role("method", method, True, inner))] * has_norms(inner)
        return tuple(found)

    def _sequence(self, modules: Any, path: Path) -> Roles:
        return tuple((index, self._role([module], (*path, index))) for index, module in enumerate(modules))

    def _role(self, objects: list[Any], path: Path) -> Role:
        self.callees[path] = objects
        for callee in objects:
            if isinstance(callee, nn.Module) and (kind := kind_of(callee)):
                return Role("rows" if kind in ("layernorm", "rmsnorm") else "groups")
            if activation_of(callee) is not None:
                return Role("activation")
            if is_sigmoid(callee):
                return Role("sigmoid")
            if type(callee) is nn.Identity:
                return Role("identity")
            if type(callee) is nn.Sequential and len(objects) == 1:
                return Role("sequence", inner=self._sequence(callee, path))
            function, owner = function_of(callee)
            if type(function) is FunctionType and _is_one_expression(function):
                return Role("helper", function, owner is not None, self._function(function, owner, path))
        return Role("other")


def has_norms(roles: Roles) -> bool:
    return any(
        role.kind in ("rows", "groups", "method") or (role.kind == "sequence" and has_norms(role.inner))
        for _, role in roles
    )


def holds_norms(module: Any) -> bool:
    """As children, or in containers that are."""
    children = members(module, "modules").values()
    return any(
        c is not None and (holds_norms(c) if isinstance(c, _CONTAINERS) else kind_of(c)) for c in children
    )


def _may_call_norms(method: FunctionType, owner: Any) -> bool:
    return (
        isinstance(owner, nn.Module)
        and not method.__module__.startswith("torch.")
        and source_of(method) is not None
    )


@functools.cache
def _is_one_expression(function: FunctionType) -> bool:
    if hasattr(function, "__wrapped__") or str(function.__module__).startswith("torch."):
        return False
    # The bytecode first, which saves parsing most files.
    if any("STORE" in op.opname or "JUMP" in op.opname for op in dis.get_instructions(function)):
        return False
    source = source_of(function)
    body = [] if source is None else source.tree.body[ast.get_docstring(source.tree) is not None :]
    return len(body) == 1 and isinstance(body[0], ast.Return) and body[0].value is not None


@functools.cache
def _calls(function: Callable) -> list[tuple[int, ast.expr, list[tuple[int, str]]]]:
    """Each call's position and callee, and the attributes of `self` that it calls or passes on."""
    source = source_of(function)
    if source is None or not can_rewrite(source):
        return []
    positions, first = {node: index for index, node in enumerate(source.nodes)}, _first_parameter(source)
    return [
        (
            index,
            node.func,
            [
                (positions[part], part.attr)
                for part in (node.func, *node.args)
                if isinstance(part, ast.Attribute) and getattr(part.value, "id", None) == first
            ],
        )
        for index, node in enumerate(source.nodes)
        if isinstance(node, ast.Call)
    ]


def _first_parameter(source: Source) -> str:
    return source.function.__code__.co_varnames[0] if source.function.__code__.co_argcount else ""


@functools.cache
def _bindings(function: FunctionType) -> dict[str, list[tuple[ast.expr, bool]]]:
    """For each local name, the expressions that it is given, and whether it gets their items."""
    found: dict[str, list[tuple[ast.expr, bool]]] = {}

    def bind(target: ast.expr, value: ast.expr, itemwise: bool) -> None:
        match target, value:
            case ast.Name(name), _:
                found.setdefault(name, []).append((value, itemwise))
            case ast.Tuple(targets), ast.Tuple(values) if not itemwise:
                for pair in zip(targets, values):
                    bind(*pair, False)
            case ast.Tuple(targets), ast.Call(ast.Name("zip"), values) if itemwise:
                for pair in zip(targets, values):
                    bind(*pair, True)
            case ast.Tuple([_, item]), ast.Call(ast.Name("enumerate"), [values, *_]) if itemwise:
                bind(item, values, True)
            case ast.Tuple(targets), _:
                items = ast.Subscript(value, ast.Name("")) if itemwise else value
                for index, item in enumerate(targets):
                    bind(item, ast.Subscript(items, ast.Constant(index)), False)

    for node in source_of(function).nodes:  # type: ignore[union-attr]
        if isinstance(node, ast.Assign):
            bind(node.targets[0], node.value, False)
        elif isinstance(node, ast.For):
            bind(node.target, node.iter, True)
    return found


class _Names:
    """Looks expressions up without running any of the model's code."""

    def __init__(self, source: Source, owner: Any) -> None:
        self.function, self.owner, self.first = source.function, owner, _first_parameter(source)
        self.class_name = source.class_name

    def resolve(self, node: ast.expr, seen: tuple[str, ...] = ()) -> list[Any]:
        """Every object that it may stand for, as far as can be told."""
        match node:
            case ast.Name(name) if name not in seen:
                return self._name(name, (*seen, name))
            case ast.Attribute(value, name):
                if name.startswith("__") and not name.endswith("__"):
                    name = f"_{self.class_name.lstrip('_')}{name}"
                return [found for each in self.resolve(value, seen) for found in _attribute(each, name)]
            case ast.Subscript(value, index):
                return [found for each in self.resolve(value, seen) for found in _items(each, index)]
            case ast.Call(ast.Name("reversed" | "list" | "tuple"), [value]):
                return self.resolve(value, seen)
        return []

    def _name(self, name: str, seen: tuple[str, ...]) -> list[Any]:
        code = self.function.__code__
        if name == self.first and self.owner is not None:
            return [self.owner]
        if name in code.co_varnames or name in code.co_cellvars:
            return [
                found
                for value, itemwise in _bindings(self.function).get(name, ())
                for each in self.resolve(value, seen)
                for found in (_items(each, None) if itemwise else [each])
            ]
        if name in code.co_freevars:
            cell = (self.function.__closure__ or ())[code.co_freevars.index(name)]
            return [] if cell == type(cell)() else [cell.cell_contents]
        return [self.function.__globals__[name]] if name in self.function.__globals__ else []


def _attribute(holder: Any, name: str) -> Iterator[Any]:
    if isinstance(holder, nn.Module) and name in members(holder, "modules"):
        yield members(holder, "modules")[name]
    elif isinstance(holder, nn.Module | ModuleType) and name in vars(holder):
        yield vars(holder)[name]
    elif isinstance(holder, nn.Module | type):
        cls = holder if isinstance(holder, type) else type(holder)
        found = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
        if isinstance(found, staticmethod):
            yield found.__func__
        elif type(found) is FunctionType:
            yield found if holder is cls else MethodType(found, holder)


def _items(holder: Any, index: Any) -> list[Any]:
    if not isinstance(holder, _CONTAINERS):
        return []
    items: Any = members(holder, "modules") if isinstance(holder, nn.Module) else holder
    try:
        if isinstance(index, ast.Slice):
            bounds = (
                None if part is None else ast.literal_eval(part)
                for part in (index.lower, index.upper, index.step)
            )
            chosen: Any = list(holder)[slice(*bounds)]
            return [nn.Sequential(*chosen) if type(holder) is nn.Sequential else chosen]
        key = ast.literal_eval(index)
        return [items[key] if isinstance(key, str) else list(holder)[key]]
    except (ValueError, TypeError):  # not a constant, so it may be any of them
        return (
            [holder]
            if isinstance(index, ast.Slice)
            else list(items.values() if isinstance(items, dict) else items)
        )
    except LookupError:
        return []
