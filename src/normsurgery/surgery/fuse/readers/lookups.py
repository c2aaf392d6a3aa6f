"""Finding the objects that a function names, and telling later whether they are still the same.

No module is held, since the model may replace it. Each is found again from the root, by the names that led to it.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from normsurgery._compat import members

UNKNOWN, END = object(), object()
CONSTANTS = (str, int, float, torch.dtype, type(None))
_LASTING = (FunctionType, BuiltinFunctionType, ModuleType, type, *CONSTANTS)
_MISSING = object()
_IN_ORDER = (nn.Sequential, nn.ModuleList)
_Fact = tuple[Any, str, object]  # a holder, a name in it, and its value


@dataclass(frozen=True)
class Child:
    index: int  # among the modules that were found, of which the root is the first
    after: type | None = None  # the class that `super()` was called in


@dataclass(frozen=True)
class Method:
    function: FunctionType
    owner: Child


@dataclass(frozen=True)
class Setting:
    """An attribute of a module whose value is read on every call, such as a dropout's rate or a weight."""

    index: int
    name: str

    def value(self, modules: list[Any]) -> object:
        module = modules[self.index]
        parameters = members(module, "parameters")
        return parameters[self.name] if self.name in parameters else module.__dict__.get(self.name, UNKNOWN)


@dataclass
class _Found:
    holder: int
    key: str | int  # its name or its position among the holder's children
    cls: type
    attributes: dict[str, object] = field(default_factory=dict)  # of the instance


class Lookups:
    """While the source is read, `modules` has the objects themselves."""

    def __init__(self, root: object) -> None:
        self.modules: list[Any] = [root]
        self.names: set[str] = set()  # of all attributes that were looked up on modules
        self._found = [_Found(0, "", type(root))]
        self._attributes: list[_Fact] = []
        self._variables: list[_Fact] = []  # here each holder is a dict

    def find_again(self, root: object) -> list[Any] | None:
        """Return the modules that the same names lead to now, or None if anything differs from what was read."""
        modules: list[Any] = []
        for found in self._found:
            module = _child_at(modules[found.holder], found.key) if modules else root
            if type(module) is not found.cls:
                return None
            for name, value in found.attributes.items():
                if module.__dict__.get(name, _MISSING) is not value:
                    return None
            modules.append(module)
        for holder, name, value in self._attributes:
            if getattr(holder, name, _MISSING) is not value:
                return None
        for variables, name, value in self._variables:
            if variables.get(name, _MISSING) is not value:
                return None
        return modules

    def variable(self, function: FunctionType, name: str) -> object:
        """Look up a name that is not local to the function."""
        free = function.__code__.co_freevars
        if name in free:
            try:
                return self.of_class((function.__closure__ or ())[free.index(name)], "cell_contents")
            except ValueError:  # it has no value yet
                return UNKNOWN
        found = self._entry(function.__globals__, name)
        return found if name in function.__globals__ else self._entry(function.__builtins__, name)  # type: ignore[attr-defined]

    def attribute(self, holder: object, name: str) -> object:
        if isinstance(holder, ModuleType):
            return self._entry(vars(holder), name)
        if isinstance(holder, Child) and isinstance(self.modules[holder.index], nn.Module):
            return self._of_module(holder, name)
        return self.of_class(holder, name) if isinstance(holder, type) else UNKNOWN

    def item(self, holder: object, position: int) -> object:
        """Return a child of one of torch's containers, or `END` if it has no more."""
        cls = type(self.modules[holder.index]) if isinstance(holder, Child) else object
        walkers = [container.__iter__ for container in _IN_ORDER]
        if not isinstance(holder, Child) or getattr(cls, "__iter__", None) not in walkers:
            return UNKNOWN
        return self._child(holder.index, position)

    def of_class(self, holder: object, name: str) -> Any:
        """Look up an attribute of a class, or of anything else that is no part of one model."""
        return _noted(self._attributes, holder, name, getattr(holder, name, _MISSING))

    def _entry(self, variables: dict[str, object], name: str) -> object:
        return _noted(self._variables, variables, name, variables.get(name, _MISSING))

    def _of_module(self, holder: Child, name: str) -> object:
        module, found = self.modules[holder.index], self._found[holder.index]
        self.names.add(name)
        classes = found.cls.__mro__[found.cls.__mro__.index(holder.after) + 1 if holder.after else 0 :]
        owner = next((cls for cls in classes if name in vars(cls)), None)
        if holder.after is None and name in vars(module):
            value = vars(module)[name]
            if value is None or isinstance(value, FunctionType | BuiltinFunctionType):
                found.attributes[name] = value
                return value
            return Setting(holder.index, name)
        if holder.after is None:
            found.attributes[name] = _MISSING
        if owner is None:
            is_weight = name in members(module, "parameters")
            return Setting(holder.index, name) if is_weight else self._child(holder.index, name)
        member, function = (
            vars(owner)[name],
            self.of_class(classes[0] if holder.after is None else owner, name),
        )
        if isinstance(member, FunctionType):
            return Method(member, Child(holder.index))
        return function if isinstance(member, staticmethod) else UNKNOWN

    def _child(self, holder: int, key: str | int) -> object:
        child = _child_at(self.modules[holder], key)
        places = [(found.holder, found.key) for found in self._found]
        if (holder, key) not in places:
            places.append((holder, key))
            self._found.append(_Found(holder, key, type(child)))
            self.modules.append(child)
        if child is _MISSING:
            return UNKNOWN if isinstance(key, str) else END
        return None if child is None else Child(places.index((holder, key)))


def _child_at(module: nn.Module, key: str | int) -> object:
    children = members(module, "modules")
    if isinstance(key, str):
        return children.get(key, _MISSING)
    return next(itertools.islice(children.values(), key, None), _MISSING)


def _noted(facts: list[_Fact], holder: object, name: str, value: object) -> object:
    """Any other kind of value could keep a model alive, and nothing is concluded from one."""
    is_code = name == "__code__"
    if not (value is _MISSING or is_code or isinstance(value, _LASTING)):
        return UNKNOWN
    if not any(known is holder and named == name for known, named, _ in facts):
        facts.append((holder, name, value))
    return UNKNOWN if value is _MISSING else value
